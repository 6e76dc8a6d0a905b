"""The commands and their options. JAX is imported only once a command runs."""

from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import typer
from typer import Argument, Option
from typer.models import OptionInfo

from jaxreg import __version__

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _takes(value: str, text: str, *flags: str) -> OptionInfo:
    return Option(*flags, metavar=value, help=text)


File = Annotated[Path, Argument(help="A CSV, TSV, Parquet or .xlsx file.", metavar="FILE")]
Saved = Annotated[Path, Argument(help="A file written by `jaxreg fit -o`.", metavar="MODEL")]
Gaps = Annotated[list[str] | None, _takes("TEXT", "A mark for a missing value. Repeat for more.")]
Decimal = Annotated[str | None, _takes("MARK", "The decimal mark: '.' or ','.")]
Dates = Annotated[str | None, _takes("FORMAT", "How dates are spelled, as in %d/%m/%Y.")]
Skip = Annotated[int | None, Option(min=0, metavar="N", help="Lines above the header.")]
Header = Annotated[
    bool | None,
    Option("--header/--no-header", help="With none, the columns are named 0, 1, 2 and so on."),
]
Sheet = Annotated[str | None, _takes("NAME", "The workbook's sheet, if it has several.")]
Encoding = Annotated[str | None, _takes("NAME", "That of the text, such as cp1251.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Top = Annotated[int, Option(min=0, metavar="N", help="How many effects to list.")]
Columns = list[str] | None


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """Regularized linear and logistic regression in JAX."""
    if version or context.invoked_subcommand is None:
        print(f"jaxreg {__version__}" if version else context.get_help())
        raise typer.Exit


@app.command(epilog="Example: jaxreg fit homes.csv --target price --penalty lasso -o homes.jaxreg")
def fit(
    file: File,
    target: Annotated[str | None, _takes("COLUMN", "The column to predict.")] = None,
    formula: Annotated[
        str | None, _takes("TEXT", "The model, as in 'price ~ bs(area, df=4) + town * type'.")
    ] = None,
    output: Annotated[
        Path | None, _takes("MODEL", "Where to save the model.", "--output", "-o")
    ] = None,
    family: Annotated[
        str | None,
        _takes(
            "NAME",
            "gaussian (linear), binomial (logistic), multinomial, poisson, gamma, "
            "negative-binomial or cox. Inferred if left out.",
        ),
    ] = None,
    penalty: Annotated[
        str | None,
        _takes(
            "NAME",
            "l2 (ridge, the default), l1 (lasso), elasticnet, group, banded, mcp or scad. "
            "A,B chooses between two.",
        ),
    ] = None,
    l1_ratio: Annotated[
        float | None,
        Option(min=0, max=1, metavar="SHARE", help="The share of L1 in elasticnet or group."),
    ] = None,
    gamma: Annotated[float | None, _takes("NUMBER", "That of mcp or scad.")] = None,
    joint: Annotated[bool, Option("--joint", help="With group: tie the classes together.")] = False,
    dispersion: Annotated[
        float | None, _takes("NUMBER", "The negative binomial's. Estimated if left out.")
    ] = None,
    event: Annotated[
        str | None,
        _takes(
            "COLUMN", "For cox, whose target is the time. COLUMN=VALUE says which is the event."
        ),
    ] = None,
    ties: Annotated[str | None, _takes("NAME", "For cox: efron (the default) or breslow.")] = None,
    strata: Annotated[
        str | None, _takes("COLUMN", "For cox: each of its labels has its own baseline hazard.")
    ] = None,
    entry: Annotated[
        str | None, _takes("COLUMN", "For cox: the time after which each row is at risk.")
    ] = None,
    standardize: Annotated[
        bool | None,
        Option(help="Penalize all columns, or none, as if they had unit sd. By default, numbers."),
    ] = None,
    lam: Annotated[
        float | None, _takes("NUMBER", "Fit at this lam, with no cross-validation.")
    ] = None,
    errors: Annotated[
        bool, Option("--errors", help="Give errors, p-values and intervals, from complete rows.")
    ] = False,
    covariance: Annotated[
        str | None,
        _takes(
            "NAME",
            "That of the errors: model, sandwich (the default for poisson or --groups) or hc0.",
        ),
    ] = None,
    max_steps: Annotated[
        int | None, Option(min=1, metavar="N", help="The most Newton steps.")
    ] = None,
    folds: Annotated[str | None, _takes("N", "A number of folds (5 by default), or loo.")] = None,
    rule: Annotated[str, _takes("NAME", "min, or 1se for a simpler model.")] = "min",
    metric: Annotated[
        str,
        _takes("NAME", "deviance, mae, error_rate, auc, r2, correlation, concordance or a scorer."),
    ] = "deviance",
    relax: Annotated[bool, Option("--relax", help="Blend in the unpenalized refit.")] = False,
    scale_lam: Annotated[
        bool, Option("--scale-lam", help="Scale lam to each fold's size.")
    ] = False,
    seed: Annotated[int, Option(min=0, metavar="N", help="Shuffles the folds.")] = 0,
    groups: Annotated[
        str | None, _takes("COLUMN", "Its groups stay within one fold, and cluster the errors.")
    ] = None,
    weights: Annotated[str | None, _takes("COLUMN", "The rows' weights.")] = None,
    weight_kind: Annotated[
        str | None, _takes("NAME", "What they stand for: frequency, sampling or precision.")
    ] = None,
    exposure: Annotated[str | None, _takes("COLUMN", "Its log is the offset.")] = None,
    drop: Annotated[Columns, _takes("COLUMNS", "Columns to leave out: A,B or repeated.")] = None,
    categorical: Annotated[Columns, _takes("COLUMNS", "Columns whose values are codes.")] = None,
    na: Gaps = None,
    decimal: Decimal = None,
    date_format: Dates = None,
    skip: Skip = None,
    header: Header = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    stream: Annotated[
        bool, Option("--stream", help="Read the file in passes, not into memory.")
    ] = False,
    plot: Annotated[Path | None, _takes("PICTURE", "Save the cross-validation curve.")] = None,
    as_json: Json = False,
    top: Top = 30,
) -> None:
    """Fit a model to a table, choosing lam by cross-validation."""
    options = SimpleNamespace(**locals())
    from jaxreg.cli import fitting

    fitting.run(options)


@app.command(epilog="Example: jaxreg predict homes.jaxreg new.csv --keep id -o prices.csv")
def predict(
    model: Saved,
    file: File,
    output: Annotated[
        Path | None, _takes("FILE", "A CSV, TSV or Parquet file to write.", "--output", "-o")
    ] = None,
    keep: Annotated[Columns, _takes("COLUMNS", "Columns to copy beside the predictions.")] = None,
    interval: Annotated[
        float | None, _takes("LEVEL", "Add lower and upper limits, at a level such as 0.9.")
    ] = None,
    of: Annotated[
        str | None,
        _takes("NAME", "What they cover: observation, or mean (the default for classes and cox)."),
    ] = None,
    na: Gaps = None,
    decimal: Decimal = None,
    date_format: Dates = None,
    skip: Skip = None,
    header: Header = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
) -> None:
    """Write one prediction for each row of a table."""
    options = SimpleNamespace(**locals())
    from jaxreg.cli import predicting

    predicting.run(options)


@app.command(epilog="Example: jaxreg score homes.jaxreg test.csv --plot calibration.png")
def score(
    model: Saved,
    file: File,
    target: Annotated[
        str | None, _takes("COLUMN", "The outcome, if it is not as in the fit.")
    ] = None,
    event: Annotated[str | None, _takes("COLUMN", "The same for cox's event.")] = None,
    weights: Annotated[str | None, _takes("COLUMN", "The same for the rows' weights.")] = None,
    plot: Annotated[Path | None, _takes("PICTURE", "Save observed against predicted.")] = None,
    na: Gaps = None,
    decimal: Decimal = None,
    date_format: Dates = None,
    skip: Skip = None,
    header: Header = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    as_json: Json = False,
) -> None:
    """Score a saved model on a table that holds the outcomes."""
    options = SimpleNamespace(**locals())
    from jaxreg.cli import scoring

    scoring.run(options)


@app.command(epilog="Example: jaxreg show homes.jaxreg --effects effects.png")
def show(
    model: Saved,
    effects: Annotated[
        Path | None, _takes("PICTURE", "Save a page with each column's effect.")
    ] = None,
    as_json: Json = False,
    top: Top = 30,
) -> None:
    """Describe a saved model."""
    options = SimpleNamespace(**locals())
    from jaxreg.cli import showing

    showing.run(options)


@app.command()
def demo() -> None:
    """Fit a linear and a logistic model to scikit-learn's sample data."""
    from jaxreg.cli import tour

    tour.run()
