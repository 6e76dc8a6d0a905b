"""`jaxreg predict`: apply a saved model to a file, a batch of rows at a time.

The output has exactly one row for each row of the input, so that the two can be laid side by side.
A row that cannot be predicted, such as a footnote, therefore stays, with empty predictions.
`new_tables.py` reads the input, and `writing.py` writes the output.
"""

import pathlib
import sys
import tempfile
from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from jaxreg.cli.formulas import transformed_target
from jaxreg.cli.new_tables import needed_columns, open_new_table, rows_to_predict, sql_for_columns
from jaxreg.cli.reading import BATCH_ROWS, named_columns
from jaxreg.cli.report import check_outputs, note
from jaxreg.cli.writing import check_output_format, write_tables
from jaxreg.extras import require
from jaxreg.model.model import Model, load
from jaxreg.objective.metrics import predicts_a_quantity
from jaxreg.tables.files.sql import quoted
from jaxreg.tables.files.table_file import TableFile
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.text import printable, replacing
from jaxreg.workflows.progress import Bar, progress

if TYPE_CHECKING:
    from pyarrow import ChunkedArray, Table


def run(options: SimpleNamespace) -> None:
    """Predict each row of `options.file`, and write the result to --output or to stdout."""
    check_outputs([options.model, options.file], [options.output])
    if options.output:
        check_output_format(options.output)
    if options.of and options.interval is None:
        raise ValueError("--of says what --interval covers. Add one, as in --interval 0.9.")
    model = load(options.model)

    if options.output is not None:
        with replacing(options.output) as path:
            _predict_to(path, model, options)
        return

    # The table goes to a temporary file first, so that a failure prints no part of it.
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "predictions.csv")
        _predict_to(path, model, options)
        with open(path, encoding="utf-8", newline="\n") as file:
            for line in file:
                sys.stdout.write(printable(line.removesuffix("\n")) + "\n")


def _predict_to(path: pathlib.Path, model: Model, options: SimpleNamespace) -> None:
    with progress("Predicting") as bar:
        write_tables(_output_batches(model, options, bar), path)


def _output_batches(model: Model, options: SimpleNamespace, bar: Bar) -> Iterator["Table"]:
    """Yield the output for each batch of the file's rows."""
    file, model_sql, skip_sql = _open_input(model, options)
    kept_names = named_columns(file, options.keep)
    [bar.total] = file.aggregate("count(*)")

    # One query fetches the model's columns, the rows to skip, and the --keep columns as they were
    # written. The last two get a prefix that is longer than any of the model's column names, so
    # that their names cannot clash with those.
    prefix = max(model_sql, key=len, default="") + "?"
    skip_column = prefix
    sql = model_sql | {skip_column: skip_sql}
    sql |= {prefix + name: quoted(name) for name in kept_names}

    rows = 0
    skipped_rows = 0
    for table in file.tables(sql, where="true", rows=BATCH_ROWS):
        is_skipped = table[skip_column].to_numpy()
        kept = {name: table[prefix + name] for name in kept_names}
        table = table.filter(~is_skipped)
        results = _predictions(model, table) | _interval_limits(model, table, options)
        yield _output_table(kept, results, is_skipped)

        rows += len(is_skipped)
        skipped_rows += is_skipped.sum()
        bar.advance(len(is_skipped))

    if not rows:
        raise ValueError(f"{str(options.file)!r} has a header but no rows.")
    _print_notes(model, skipped_rows)


def _open_input(model: Model, options: SimpleNamespace) -> tuple[TableFile, dict[str, str], str]:
    """Return the file, SQL for each column that the model needs, and SQL for the rows to skip."""
    kinds = needed_columns(model) | _weights_for_interval(model, options)
    first_column = next(iter(kinds), "")
    file = open_new_table(model, options, expected_column=first_column)

    # Footnotes must not affect how the columns are read, but they keep their rows in the output.
    has_data = rows_to_predict(model, file)
    file.keep_rows(has_data)
    model_sql = sql_for_columns(model, file, kinds)
    file.restore_rows()

    skip_sql = f"(NOT {has_data})"
    exposure = model._context.roles.column("exposure")
    if exposure:
        skip_sql = f"({skip_sql} OR {model_sql[exposure]} IS NULL)"
    return file, model_sql, skip_sql


def _weights_for_interval(model: Model, options: SimpleNamespace) -> dict[str, str]:
    """Return {column of weights: its kind} if the interval depends on the weights, and else {}.

    With precision weights, a new observation with a larger weight has a narrower interval.
    """
    roles = model._context.roles
    covers_observation = options.of != "mean" and predicts_a_quantity(model.family)
    if options.interval is None or not covers_observation or not roles.has_precisions:
        return {}

    name = roles.column("weights")
    if name is None:
        raise ValueError(
            "This model's intervals depend on its weights, which were not given as a column. "
            "Find its intervals in Python."
        )
    return {name: "number"}


def _predictions(model: Model, X: "Table") -> dict[str, np.ndarray]:
    """Return the output's columns of predictions, by name. A classifier adds probabilities."""
    mean = np.asarray(model.predict(X))
    classes = model.classes

    is_multinomial = model._context.family.n_outputs > 1
    if is_multinomial and classes is not None:
        columns = {"prediction": classes[mean.argmax(axis=1)]}
        for label, probability in zip(classes, mean.T, strict=True):
            columns[f"probability_{label}"] = probability
        return columns

    has_several_targets = mean.ndim == 2
    if has_several_targets:
        return {f"prediction_{index}": column for index, column in enumerate(mean.T)}

    if classes is None:
        return {"prediction": mean}

    # With two classes, the mean is the probability of the second.
    likelier_class = np.where(mean > 0.5, 1, 0)
    return {"prediction": classes[likelier_class], f"probability_{classes[1]}": mean}


def _interval_limits(model: Model, X: "Table", options: SimpleNamespace) -> dict[str, np.ndarray]:
    """Return the output's columns of lower and upper limits, by name, if --interval was given."""
    if options.interval is None:
        return {}

    default_of = "observation" if predicts_a_quantity(model.family) else "mean"
    lower, upper = model.interval(X, level=options.interval, of=options.of or default_of)
    if lower.ndim == 1:
        return {"lower": lower, "upper": upper}

    # Each class or target has a pair of limits.
    columns = {}
    for index, name in enumerate(model._context.outputs(model.theta)):
        columns[f"lower_{name}"] = lower[:, index]
        columns[f"upper_{name}"] = upper[:, index]
    return columns


def _output_table(
    kept: dict[str, "ChunkedArray"], results: dict[str, np.ndarray], is_skipped: np.ndarray
) -> "Table":
    """Return the --keep columns followed by the results, with empty cells in the skipped rows.

    `kept` and `is_skipped` cover every row of the batch, and `results` only those not skipped.
    """
    for name in kept:
        if name in results:
            raise ValueError(f"--keep {name!r} has the name of an output column. Rename it.")

    arrow = require("pyarrow", "files")
    # This is each row's position among the results. It is null for a skipped row, and `take` gives
    # a null result at a null position.
    positions = arrow.array(np.cumsum(~is_skipped) - 1, mask=is_skipped)

    columns = dict(kept)
    for name, values in results.items():
        # from_pandas turns NaN into a null, which is written as an empty cell.
        columns[name] = arrow.array(values, from_pandas=True).take(positions)
    return arrow.table(columns)


def _print_notes(model: Model, skipped_rows: int) -> None:
    """Tell the user of any skipped rows, and of predictions that are on a transformed scale."""
    context = model._context
    if skipped_rows:
        lack = "no data or no exposure" if context.roles.column("exposure") else "no data"
        note(f"{skipped_rows:,} row(s) hold {lack}, and have empty predictions.")

    if isinstance(context.schema, FormulaSchema):
        target = transformed_target(context.schema.formula.text)
        if target:
            note(f"The predictions are of {target}, as in the formula.")
