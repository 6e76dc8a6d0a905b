"""The commands and their options. JAX is imported only once a command runs."""

from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import typer
from typer import Argument, Option

from jaxreg import __version__

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

File = Annotated[Path, Argument(help="A CSV, TSV or Parquet file with a header.", metavar="FILE")]
Saved = Annotated[Path, Argument(help="A file written by `jaxreg fit -o`.", metavar="MODEL")]
Gaps = Annotated[list[str] | None, Option(help="Text that marks a missing value. Repeat for more.")]
Decimal = Annotated[str | None, Option(help="The decimal mark: '.' or ','.")]
Dates = Annotated[str | None, Option(help="How dates are spelled, as in %d/%m/%Y.")]
Skip = Annotated[int | None, Option(min=0, help="The number of lines above the header.")]
Json = Annotated[bool, Option("--json", help="Print the model as JSON.")]
Top = Annotated[int, Option(min=0, help="How many of the largest effects to list.")]


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """Regularized linear and logistic regression in JAX."""
    if version or context.invoked_subcommand is None:
        print(f"jaxreg {__version__}" if version else context.get_help())
        raise typer.Exit


@app.command()
def fit(
    file: File,
    target: Annotated[str, Option(help="The column to predict.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Where to save the model.")
    ] = None,
    family: Annotated[
        str | None,
        Option(help="gaussian, binomial, multinomial, poisson or gamma. Inferred if left out."),
    ] = None,
    penalty: Annotated[str | None, Option(help="l2 (the default), l1 or elasticnet.")] = None,
    l1_ratio: Annotated[
        float | None, Option(min=0, max=1, help="The elastic net's share of L1.")
    ] = None,
    lam: Annotated[
        float | None, Option(help="Fit at this lam instead of cross-validating.")
    ] = None,
    folds: Annotated[str | None, Option(help="A number of folds (5 by default), or loo.")] = None,
    rule: Annotated[str, Option(help="min, or 1se for a simpler model.")] = "min",
    metric: Annotated[str, Option(help="deviance, mae, error_rate or auc.")] = "deviance",
    seed: Annotated[int, Option(min=0, help="Shuffles the folds.")] = 0,
    standardize: Annotated[bool, Option(help="Penalize columns as if they had unit sd.")] = True,
    groups: Annotated[
        str | None, Option(help="A column whose groups stay within one fold.")
    ] = None,
    weights: Annotated[str | None, Option(help="A column of row weights.")] = None,
    exposure: Annotated[str | None, Option(help="A column whose log is the offset.")] = None,
    drop: Annotated[list[str] | None, Option(help="Columns to leave out: A,B or repeated.")] = None,
    categorical: Annotated[list[str] | None, Option(help="Columns whose values are codes.")] = None,
    na: Gaps = None,
    decimal: Decimal = None,
    date_format: Dates = None,
    skip: Skip = None,
    stream: Annotated[
        bool, Option("--stream", help="Read the file in passes, not into memory.")
    ] = False,
    plot: Annotated[
        Path | None, Option(help="Save the cross-validation curve as a picture.")
    ] = None,
    as_json: Json = False,
    top: Top = 30,
) -> None:
    """Fit a model to a table, choosing lam by cross-validation."""
    options = SimpleNamespace(**locals())
    from jaxreg.cli import fitting

    fitting.run(options)


@app.command()
def predict(
    model: Saved,
    file: File,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A CSV, TSV or Parquet file to write.")
    ] = None,
    na: Gaps = None,
    decimal: Decimal = None,
    date_format: Dates = None,
    skip: Skip = None,
) -> None:
    """Write one prediction for each row of a table."""
    options = SimpleNamespace(**locals())
    from jaxreg.cli import predicting

    predicting.run(options)


@app.command()
def show(model: Saved, as_json: Json = False, top: Top = 30) -> None:
    """Describe a saved model."""
    from jaxreg import load
    from jaxreg.cli.report import print_model

    print_model(load(model), as_json, top)


@app.command()
def demo() -> None:
    """Fit a linear and a logistic model to scikit-learn's sample data."""
    from jaxreg.cli import tour

    tour.run()
