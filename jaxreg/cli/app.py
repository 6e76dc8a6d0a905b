"""The commands and their options, declared for typer. The texts here are what `--help` prints.

typer makes an option of each parameter, and takes a command's description from its docstring. Each
command gathers its parameters into one namespace, `options`, and passes that to the module that
does the work. So wherever `options` appears in this folder, its attributes are the parameters here.

Those modules import JAX, which is slow. They are therefore imported inside the commands.
"""

from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import typer
from typer import Argument, Option
from typer.models import OptionInfo

from jaxreg import __version__

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _takes(placeholder: str, help_text: str, *flags: str) -> OptionInfo:
    """Return an option that takes a value, which the help shows as `placeholder`.

    If no `flags` are given, the option is named after its parameter.
    """
    return Option(*flags, metavar=placeholder, help=help_text)


# The arguments and options that several commands share.
DataFile = Annotated[
    Path, Argument(metavar="FILE", help="The table to read: a CSV, TSV, Parquet or .xlsx file.")
]
ModelFile = Annotated[
    Path, Argument(metavar="MODEL", help="A model that was saved by `jaxreg fit -o`.")
]
MissingMarks = Annotated[
    list[str] | None,
    _takes("TEXT", "Text that marks a missing value, such as '?'. Repeat the option for more."),
]
DecimalMark = Annotated[str | None, _takes("MARK", "The decimal mark: '.' or ','.")]
DateFormat = Annotated[str | None, _takes("FORMAT", "The format of the dates, such as %d/%m/%Y.")]
LinesToSkip = Annotated[
    int | None, Option(min=0, metavar="N", help="The number of lines to skip above the header.")
]
HasHeader = Annotated[
    bool | None,
    Option(
        "--header/--no-header",
        help="Whether the first row holds the names of the columns. With --no-header, they are "
        "named 0, 1, 2 and so on.",
    ),
]
Sheet = Annotated[str | None, _takes("NAME", "The sheet to read, if the workbook has several.")]
Encoding = Annotated[str | None, _takes("NAME", "The encoding of a text file, such as cp1251.")]
AsJson = Annotated[bool, Option("--json", help="Print the results as JSON.")]
Top = Annotated[int, Option(min=0, metavar="N", help="The maximum number of coefficients to list.")]


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """Regularized linear and logistic regression in JAX.

    Add --help after a command to see its options, as in: jaxreg fit --help
    """
    if version:
        print(f"jaxreg {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
        raise typer.Exit


@app.command(epilog="Example: jaxreg fit homes.csv --target price --penalty lasso -o homes.jaxreg")
def fit(
    file: DataFile,
    target: Annotated[str | None, _takes("COLUMN", "The column to predict.")] = None,
    formula: Annotated[
        str | None,
        _takes(
            "TEXT",
            "The model as a formula, such as 'price ~ bs(area, df=4) + town * type'. Its left "
            "side takes the place of --target.",
        ),
    ] = None,
    output: Annotated[
        Path | None, _takes("MODEL", "The file in which to save the model.", "--output", "-o")
    ] = None,
    # The family and the penalty.
    family: Annotated[
        str | None,
        _takes(
            "NAME",
            "The kind of model: gaussian (linear), binomial (logistic), multinomial, poisson, "
            "gamma, negative-binomial or cox. By default, it is inferred from the target.",
        ),
    ] = None,
    penalty: Annotated[
        str | None,
        _takes(
            "NAME",
            "The penalty: l2 (ridge, the default), l1 (lasso), elasticnet, group, banded, mcp or "
            "scad. Given a list such as l1,l2, cross-validation chooses among them.",
        ),
    ] = None,
    l1_ratio: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            metavar="SHARE",
            help="The share of L1 in the elasticnet or group penalty. Without --penalty, this "
            "selects elasticnet.",
        ),
    ] = None,
    gamma: Annotated[
        float | None,
        _takes("NUMBER", "The gamma of the mcp or scad penalty. A larger one is nearer the lasso."),
    ] = None,
    joint: Annotated[
        bool,
        Option("--joint", help="With the group penalty, make all classes select the same groups."),
    ] = False,
    dispersion: Annotated[
        float | None,
        _takes(
            "NUMBER", "The dispersion of the negative-binomial family. By default, it is estimated."
        ),
    ] = None,
    event: Annotated[
        str | None,
        _takes(
            "COLUMN",
            "The column that says whether the event happened, for a cox model whose target is the "
            "time. Write COLUMN=VALUE to say which value means that it happened.",
        ),
    ] = None,
    ties: Annotated[
        str | None,
        _takes("NAME", "The method for tied times in a cox model: efron (the default) or breslow."),
    ] = None,
    strata: Annotated[
        str | None,
        _takes("COLUMN", "The column of strata in a cox model. Each has its own baseline hazard."),
    ] = None,
    entry: Annotated[
        str | None,
        _takes("COLUMN", "The column of times after which each row is at risk, in a cox model."),
    ] = None,
    standardize: Annotated[
        bool | None,
        Option(
            help="Penalize all the columns, or none of them, as if they had a standard deviation "
            "of 1. By default, only numeric columns are scaled in this way."
        ),
    ] = None,
    lam: Annotated[
        float | None,
        _takes("NUMBER", "The strength of the penalty. By default, cross-validation chooses it."),
    ] = None,
    # Standard errors.
    errors: Annotated[
        bool,
        Option(
            "--errors",
            help="Report standard errors, p-values and confidence intervals. Rows with missing "
            "values are dropped. The fit has no penalty, unless you give an option for a penalty "
            "or for cross-validation.",
        ),
    ] = False,
    covariance: Annotated[
        str | None,
        _takes(
            "NAME",
            "The kind of standard errors: model, sandwich or hc0. This implies --errors. The "
            "default is sandwich for poisson, for proportions and with --groups, and otherwise "
            "model.",
        ),
    ] = None,
    max_steps: Annotated[
        int | None, Option(min=1, metavar="N", help="The maximum number of Newton steps.")
    ] = None,
    # Cross-validation.
    folds: Annotated[
        str | None,
        _takes(
            "N", "The number of cross-validation folds (5 by default), or loo for leave-one-out."
        ),
    ] = None,
    rule: Annotated[
        str,
        _takes(
            "NAME",
            "The rule for choosing lam: min for the best score, or 1se for the largest lam within "
            "one standard error of the best, which gives a simpler model.",
        ),
    ] = "min",
    metric: Annotated[
        str,
        _takes(
            "NAME",
            "The metric that scores the held-out rows: deviance, mae, error_rate, auc, r2, "
            "correlation, concordance, or the name of a scikit-learn scorer.",
        ),
    ] = "deviance",
    relax: Annotated[
        bool,
        Option(
            "--relax",
            help="Blend the penalized fit with an unpenalized fit to the features that it "
            "selected, as in the relaxed lasso.",
        ),
    ] = False,
    scale_lam: Annotated[
        bool,
        Option("--scale-lam", help="Scale lam in each fold by the fold's size, as glmnet does."),
    ] = False,
    seed: Annotated[
        int, Option(min=0, metavar="N", help="The seed for assigning rows to folds at random.")
    ] = 0,
    # The roles of other columns.
    groups: Annotated[
        str | None,
        _takes(
            "COLUMN",
            "The column of groups, such as patients. The rows of a group are kept in the same "
            "fold, and standard errors are clustered by group.",
        ),
    ] = None,
    weights: Annotated[str | None, _takes("COLUMN", "The column of row weights.")] = None,
    weight_kind: Annotated[
        str | None,
        _takes(
            "NAME",
            "What a weight means: frequency (a count of identical rows), sampling (the number of "
            "population members that the row represents) or precision (the number of "
            "observations that the target is a mean of).",
        ),
    ] = None,
    exposure: Annotated[
        str | None,
        _takes(
            "COLUMN",
            "The column of exposures, such as years at risk. Each row's mean is proportional to "
            "its exposure.",
        ),
    ] = None,
    drop: Annotated[
        list[str] | None,
        _takes("COLUMNS", "The columns to leave out. Write A,B or repeat the option."),
    ] = None,
    categorical: Annotated[
        list[str] | None,
        _takes(
            "COLUMNS",
            "The columns to treat as categories even if they hold numbers, such as postcodes. "
            "Write A,B or repeat the option.",
        ),
    ] = None,
    # How the file is read.
    na: MissingMarks = None,
    decimal: DecimalMark = None,
    date_format: DateFormat = None,
    skip: LinesToSkip = None,
    header: HasHeader = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    stream: Annotated[
        bool,
        Option("--stream", help="Read the file in batches, for a table too large for memory."),
    ] = False,
    # What is reported.
    plot: Annotated[
        Path | None,
        _takes("PICTURE", "The file in which to draw the cross-validation curve, such as cv.png."),
    ] = None,
    as_json: AsJson = False,
    top: Top = 30,
) -> None:
    """Fit a model to a table, choosing lam by cross-validation.

    Name the column to predict with --target. The other columns are the predictors, unless a
    --formula chooses among them. lam is the strength of the penalty. The first lines of the output
    say what was assumed about the table, so check them.
    """
    options = SimpleNamespace(**locals())
    from jaxreg.cli import fitting

    fitting.run(options)


@app.command(epilog="Example: jaxreg predict homes.jaxreg new.csv --keep id -o prices.csv")
def predict(
    model: ModelFile,
    file: DataFile,
    output: Annotated[
        Path | None,
        _takes(
            "FILE",
            "The CSV, TSV or Parquet file to write. By default, the predictions are printed.",
            "--output",
            "-o",
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        _takes(
            "COLUMNS",
            "The columns to copy into the output, such as an id. Write A,B or repeat the option.",
        ),
    ] = None,
    interval: Annotated[
        float | None,
        _takes("LEVEL", "Add the lower and upper limits of an interval, at a level such as 0.9."),
    ] = None,
    of: Annotated[
        str | None,
        _takes(
            "NAME",
            "What the interval covers: observation (a new value of the target) or mean. The "
            "default is mean for classifiers and cox models, and otherwise observation.",
        ),
    ] = None,
    na: MissingMarks = None,
    decimal: DecimalMark = None,
    date_format: DateFormat = None,
    skip: LinesToSkip = None,
    header: HasHeader = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
) -> None:
    """Write one prediction for each row of a table."""
    options = SimpleNamespace(**locals())
    from jaxreg.cli import predicting

    predicting.run(options)


@app.command(epilog="Example: jaxreg score homes.jaxreg test.csv --plot calibration.png")
def score(
    model: ModelFile,
    file: DataFile,
    target: Annotated[
        str | None, _takes("COLUMN", "The column of outcomes, if it is not named as in the fit.")
    ] = None,
    event: Annotated[
        str | None,
        _takes("COLUMN", "The column of events for a cox model, if it is not named as in the fit."),
    ] = None,
    weights: Annotated[
        str | None, _takes("COLUMN", "The column of row weights, if it is not named as in the fit.")
    ] = None,
    plot: Annotated[
        Path | None,
        _takes("PICTURE", "The file in which to draw the outcomes against the predictions."),
    ] = None,
    na: MissingMarks = None,
    decimal: DecimalMark = None,
    date_format: DateFormat = None,
    skip: LinesToSkip = None,
    header: HasHeader = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    as_json: AsJson = False,
) -> None:
    """Score a saved model on a table that holds the outcomes."""
    options = SimpleNamespace(**locals())
    from jaxreg.cli import scoring

    scoring.run(options)


@app.command(epilog="Example: jaxreg show homes.jaxreg --effects effects.png")
def show(
    model: ModelFile,
    effects: Annotated[
        Path | None,
        _takes("PICTURE", "The file in which to draw each column's effect on the prediction."),
    ] = None,
    as_json: AsJson = False,
    top: Top = 30,
) -> None:
    """Print the summary of a saved model."""
    options = SimpleNamespace(**locals())
    from jaxreg.cli import showing

    showing.run(options)


@app.command()
def demo() -> None:
    """Fit a linear and a logistic model to scikit-learn's sample data."""
    from jaxreg.cli import tour

    tour.run()
