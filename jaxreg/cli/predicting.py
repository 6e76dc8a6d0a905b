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
from jaxreg.cli.reading import BATCH_ROWS, log_exposure, named_columns, opened
from jaxreg.cli.report import check_outputs, note
from jaxreg.extras import require
from jaxreg.tables.cells import Spelling, quoted
from jaxreg.tables.files import PARQUET, TableFile
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.text import printable, replacing
from jaxreg.workflows.results.model import Model, load

if TYPE_CHECKING:
    from pyarrow import Table

_SUFFIXES = ("", ".csv", ".txt", ".tsv", *PARQUET)
_SIGNED = re.compile(r" *[-+]\d+[.,]?\d*([eE][-+]?\d+)? *")  # a number, which is no formula


def _columns(model: Model, X: "Table", offset: np.ndarray | None) -> dict[str, np.ndarray]:
    mean = np.asarray(model.predict(X, offset=offset))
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


def _opened(
    model: Model, options: SimpleNamespace, kinds: dict[str, str]
) -> tuple[TableFile, dict[str, str]]:
    """The file, and SQL for the model's columns. Spellings default to the training file's."""
    before = Spelling(**model._context.notes.get("spelling", {}))
    spelling = Spelling(
        [*before.na, *(options.na or [])], options.decimal or before.decimal, options.date_format
    )
    file = opened(options, spelling, next(iter(kinds), ""))
    found = {name: file.find(name) for name in kinds}
    file.check_unrepeated(found.values(), known=found.values())
    spelling.dates = {found[name]: form for name, form in before.dates.items() if name in found}
    labels = [found[name] for name, kind in kinds.items() if kind == "category"]
    sql = file.typed(found.values(), labels, set(found.values()) - set(labels))
    for name in kinds:
        old, new = before.units.get(name, ""), spelling.units.get(found[name], "")
        # A bare number may well be in the currency, but could be a share or a percentage.
        if old != new and ((old and new) or "%" in (old, new)):
            raise ValueError(
                f"The column {name!r} has {new or 'no unit'} here, but had {old or 'no unit'} in "
                "training. Write it as it was then."
            )
    return file, {name: sql[found[name]] for name in kinds}


def _predictions(model: Model, options: SimpleNamespace) -> Iterator["Table"]:
    arrow, context = require("pyarrow", "files"), model._context
    exposure, shift = context.notes.get("exposure"), context.notes.get("offset")
    if context.schema is None or (context.offset and not (exposure or shift)):
        raise ValueError(
            "This model was fitted to arrays or an offset in Python. Use Model.predict there."
        )
    kinds = {column.name: column.kind for column in context.schema.columns}
    file, sql = _opened(
        model, options, kinds | dict.fromkeys(filter(None, (exposure, shift)), "number")
    )
    # Columns that are not the model's get names that are longer than any of its own.
    marker, rows, blanks = max(sql, key=len, default="") + "?", 0, 0
    kept = named_columns(file, options.keep)
    others = {marker: file.blank} | {marker + name: quoted(name) for name in kept}
    for table in file.tables(sql | others, "true", BATCH_ROWS):
        blank, copied = table[marker].to_numpy(), {name: table[marker + name] for name in kept}
        table, rows, blanks = table.filter(~blank), rows + len(blank), blanks + blank.sum()
        offset = log_exposure(exposure, table[exposure].to_numpy()) if exposure else None
        place = arrow.array((~blank).cumsum() - 1, mask=blank)
        made = arrow.table(_columns(model, table, offset)).take(place)
        if clash := copied.keys() & made.column_names:
            raise ValueError(f"--keep {clash.pop()!r} has the name of an output column. Rename it.")
        yield arrow.table(copied | dict(zip(made.column_names, made.columns, strict=True)))
    if not rows:
        raise ValueError(f"{str(options.file)!r} has a header but no rows.")
    if blanks:
        note(f"{blanks:,} empty row(s) have empty predictions.")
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


def run(options: SimpleNamespace) -> None:
    check_outputs([options.model, options.file], [options.output])
    if options.output and options.output.suffix.lower() not in _SUFFIXES:
        raise ValueError("Predictions are written as .csv, .tsv or .parquet. Name such a file.")
    tables = _predictions(load(options.model), options)
    if options.output is not None:
        with replacing(options.output) as path:
            _write(tables, path)
        return
    with tempfile.TemporaryDirectory() as folder:  # so that a failure prints no partial table
        _write(tables, path := pathlib.Path(folder, "predictions.csv"))
        with open(path, encoding="utf-8", newline="\n") as file:
            sys.stdout.writelines(printable(line[:-1]) + "\n" for line in file)
