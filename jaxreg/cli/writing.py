"""Write the predictions of `jaxreg predict` as CSV, TSV or Parquet.

They arrive as a series of Arrow tables with the same columns. Each is written as it comes, so the
output need not fit in memory.
"""

import csv
import itertools
import pathlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxreg.extras import require
from jaxreg.tables.files.table_file import PARQUET

if TYPE_CHECKING:
    from pyarrow import Table

_SUFFIXES = ("", ".csv", ".txt", ".tsv", *PARQUET)

# A spreadsheet runs a cell as a formula if it starts with one of these, unless it is a number.
_FORMULA_STARTS = ("=", "+", "-", "@")
_SIGNED_NUMBER = re.compile(r" *[-+]\d+[.,]?\d*([eE][-+]?\d+)? *")


def check_output_format(path: pathlib.Path) -> None:
    """Raise an error if the path's suffix is not that of a format which can be written."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError("Predictions are written as .csv, .tsv or .parquet. Name such a file.")


def write_tables(tables: Iterator["Table"], path: pathlib.Path) -> None:
    """Write one or more tables to a single file, in the format that its suffix names."""
    first = next(tables)
    all_tables = itertools.chain([first], tables)
    suffix = path.suffix.lower()

    if suffix in PARQUET:
        parquet = require("pyarrow.parquet", "files")
        with parquet.ParquetWriter(path, first.schema) as parquet_writer:
            for table in all_tables:
                parquet_writer.write_table(table)
        return

    delimiter = "\t" if suffix == ".tsv" else ","
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        writer.writerow(map(_safe_for_spreadsheets, first.column_names))
        for table in all_tables:
            writer.writerows(_rows_of(table))


def _rows_of(table: "Table") -> Iterator[tuple]:
    """Return the table's rows, as the cells that are to be written."""
    columns = [map(_safe_for_spreadsheets, column.to_pylist()) for column in table.columns]
    return zip(*columns, strict=True)


def _safe_for_spreadsheets(cell: object) -> object:
    """Return the cell, with an apostrophe in front if a spreadsheet would run it as a formula."""
    if not isinstance(cell, str):
        return cell
    if cell.lstrip().startswith(_FORMULA_STARTS) and not _SIGNED_NUMBER.fullmatch(cell):
        return "'" + cell
    return cell
