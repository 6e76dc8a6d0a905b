"""`jaxreg predict`."""

import csv
import itertools
import pathlib
import re
import sys
import tempfile
from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from jaxreg.cli.formulas import transformed_target
from jaxreg.cli.new_tables import needed_columns, opened_for, rows_to_predict, typed_for
from jaxreg.cli.reading import BATCH_ROWS, named_columns
from jaxreg.cli.report import check_outputs, note
from jaxreg.extras import require
from jaxreg.model.model import Model, load
from jaxreg.objective.metrics import predicts_a_quantity
from jaxreg.tables.files.sql import quoted
from jaxreg.tables.files.table_file import PARQUET
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.text import printable, replacing
from jaxreg.workflows.progress import Bar, progress

if TYPE_CHECKING:
    from pyarrow import Table

_SUFFIXES = ("", ".csv", ".txt", ".tsv", *PARQUET)
_SIGNED = re.compile(r" *[-+]\d+[.,]?\d*([eE][-+]?\d+)? *")  # a number, which is no formula


def _limits(model: Model, X: "Table", options: SimpleNamespace) -> dict[str, np.ndarray]:
    if options.interval is None:
        return {}
    of = options.of or ("observation" if predicts_a_quantity(model.family) else "mean")
    lower, upper = model.interval(X, level=options.interval, of=of)
    if lower.ndim == 1:
        return {"lower": lower, "upper": upper}
    names = model._context.outputs(model.theta)
    sides = {"lower": lower, "upper": upper}
    return {
        f"{side}_{name}": a[:, at] for at, name in enumerate(names) for side, a in sides.items()
    }


def _precision_column(model: Model, options: SimpleNamespace) -> dict[str, str]:
    """The column of weights and its kind, if the limits of a new y depend on it."""
    roles = model._context.roles
    of_new_y = options.of != "mean" and predicts_a_quantity(model.family)
    if options.interval is None or not (of_new_y and roles.has_precisions):
        return {}
    if (name := roles.column("weights")) is None:
        raise ValueError("This model's weights were no column. Find its intervals in Python.")
    return {name: "number"}


def _columns(model: Model, X: "Table") -> dict[str, np.ndarray]:
    mean = np.asarray(model.predict(X))
    if model._context.family.n_outputs > 1 and model.classes is not None:
        probabilities = {
            f"probability_{label}": p for label, p in zip(model.classes, mean.T, strict=True)
        }
        return {"prediction": model.classes[mean.argmax(1)], **probabilities}
    if mean.ndim == 2:
        return {f"prediction_{k}": column for k, column in enumerate(mean.T)}
    if model.classes is None:
        return {"prediction": mean}
    return {"prediction": model.classes[1 * (mean > 0.5)], f"probability_{model.classes[1]}": mean}


def _predictions(model: Model, options: SimpleNamespace, bar: Bar) -> Iterator["Table"]:
    arrow, context = require("pyarrow", "files"), model._context
    kinds = needed_columns(model) | _precision_column(model, options)
    file = opened_for(model, options, next(iter(kinds), ""))
    has_data = rows_to_predict(model, file)
    file.keep_rows(has_data)
    sql = typed_for(model, file, kinds)
    file.restore_rows()
    # Columns that are not the model's get names that are longer than any of its own.
    marker, rows, blanks = max(sql, key=len, default="") + "?", 0, 0
    kept = named_columns(file, options.keep)
    lacks_data = f"(NOT {has_data})"
    if exposure := context.roles.column("exposure"):
        lacks_data = f"({lacks_data} OR {sql[exposure]} IS NULL)"
    [bar.total] = file.aggregate("count(*)")
    others = {marker: lacks_data} | {marker + name: quoted(name) for name in kept}
    for table in file.tables(sql | others, "true", BATCH_ROWS):
        blank, copied = table[marker].to_numpy(), {name: table[marker + name] for name in kept}
        table, rows, blanks = table.filter(~blank), rows + len(blank), blanks + blank.sum()
        place = arrow.array((~blank).cumsum() - 1, mask=blank)
        results = _columns(model, table) | _limits(model, table, options)
        # from_pandas makes NaN a null, which is written as an empty cell.
        arrays = [arrow.array(values, from_pandas=True) for values in results.values()]
        made = arrow.table(arrays, names=list(results)).take(place)
        if clash := copied.keys() & made.column_names:
            raise ValueError(f"--keep {clash.pop()!r} has the name of an output column. Rename it.")
        yield arrow.table(copied | dict(zip(made.column_names, made.columns, strict=True)))
        bar.advance(len(blank))
    if not rows:
        raise ValueError(f"{str(options.file)!r} has a header but no rows.")
    if blanks:
        lack = "no data or no exposure" if exposure else "no data"
        note(f"{blanks:,} row(s) hold {lack}, and have empty predictions.")
    schema = context.schema
    if isinstance(schema, FormulaSchema) and (target := transformed_target(schema.formula.text)):
        note(f"The predictions are of {target}, as in the formula.")


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    # A spreadsheet would run such text as a formula.
    risky = value.lstrip().startswith(("=", "+", "-", "@")) and not _SIGNED.fullmatch(value)
    return "'" * risky + value


def _write(tables: Iterator["Table"], path: pathlib.Path) -> None:
    first = next(tables)
    if path.suffix.lower() in PARQUET:
        with require("pyarrow.parquet", "files").ParquetWriter(path, first.schema) as parquet:
            parquet.write_table(first)
            for table in tables:
                parquet.write_table(table)
        return
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(
            file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",", lineterminator="\n"
        )
        writer.writerow(map(_cell, first.column_names))
        for table in itertools.chain([first], tables):
            writer.writerows(zip(*(map(_cell, c.to_pylist()) for c in table.columns), strict=True))


def _predict_to(path: pathlib.Path, model: Model, options: SimpleNamespace) -> None:
    with progress("Predicting") as bar:
        _write(_predictions(model, options, bar), path)


def run(options: SimpleNamespace) -> None:
    check_outputs([options.model, options.file], [options.output])
    if options.output and options.output.suffix.lower() not in _SUFFIXES:
        raise ValueError("Predictions are written as .csv, .tsv or .parquet. Name such a file.")
    if options.of and options.interval is None:
        raise ValueError("--of says what --interval covers. Add one, as in --interval 0.9.")
    model = load(options.model)
    if options.output is not None:
        with replacing(options.output) as path:
            _predict_to(path, model, options)
        return
    with tempfile.TemporaryDirectory() as folder:  # so that a failure prints no partial table
        path = pathlib.Path(folder, "predictions.csv")
        _predict_to(path, model, options)
        with open(path, encoding="utf-8", newline="\n") as file:
            sys.stdout.writelines(printable(line[:-1]) + "\n" for line in file)
