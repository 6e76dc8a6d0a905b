"""The reader's first stage: a text file or a workbook becomes a Parquet file of text cells.

Finding the header and the footnotes takes Python code that looks at each row, which is slow. So it
is done once. The many queries of the second stage, in `table_file.py`, then run in DuckDB on a
regular table, and need not hold it in memory.
"""

import itertools
import pathlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jaxreg.extras import require
from jaxreg.tables.files import delimited, workbooks
from jaxreg.tables.files.delimited import Row
from jaxreg.tables.files.footnotes import with_footnotes_joined
from jaxreg.tables.files.header import cells_at_full_width, find_header

# About this many cells are held as Python strings at once. It trades memory against overhead.
CELLS_PER_BATCH = 2**20


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What the user has said about where the table is in its file. None leaves it to be found."""

    skip: int | None  # the number of lines above the table
    header: bool | None  # whether the table has a header
    sheet: str | None
    encoding: str | None


class Staged(NamedTuple):
    """A temporary Parquet file with a text column for each of a table's columns."""

    path: pathlib.Path
    folder: tempfile.TemporaryDirectory  # The file is deleted once nothing refers to this.
    encoding: str  # the source's, or empty for a workbook
    renamed: dict[str, str]  # as in `Header`
    with_fractions: set[str]  # a workbook's columns that store fractions (see `workbooks.Sheet`)
    with_dates: set[str]  # a workbook's columns that store dates


def stage(path: pathlib.Path, layout: Layout, expected: str, decimal: str) -> Staged:
    """Split the file into cells, and store those below its header.

    `expected` is a name that the header should hold. A workbook's numbers are written with the mark
    `decimal`.
    """
    expected_name = None if layout.header is False else expected

    rows: Iterator[Row]
    if path.suffix.lower() in workbooks.SUFFIXES:
        encoding = ""
        sheet = workbooks.read(path, layout.sheet, expected_name, layout.skip or 0, decimal)
        rows = iter(sheet.rows)
        with_fractions = sheet.with_fractions
        with_dates = sheet.with_dates
    else:
        encoding = layout.encoding or delimited.encoding_of(path)
        rows = delimited.text_rows(path, encoding, expected_name, layout.skip)
        with_fractions = set()
        with_dates = set()

    sample = list(itertools.islice(rows, delimited.SAMPLE_ROWS))
    header = find_header(sample, expected_name, layout.header, may_have_title=layout.skip is None)
    body = with_footnotes_joined(header, itertools.chain(sample, rows))

    folder = tempfile.TemporaryDirectory()
    stored = pathlib.Path(folder.name, "cells.parquet")
    _write_parquet(stored, header.names, cells_at_full_width(header, body))

    return Staged(
        path=stored,
        folder=folder,
        encoding=encoding,
        renamed=header.renamed,
        with_fractions={header.names[column] for column in with_fractions},
        with_dates={header.names[column] for column in with_dates},
    )


def _write_parquet(path: pathlib.Path, names: list[str], rows: Iterator[list[str]]) -> None:
    """Write the rows a batch at a time. Each row has one cell for each name."""
    arrow = require("pyarrow", "files")
    parquet = require("pyarrow.parquet", "files")
    schema = arrow.schema([(name, arrow.string()) for name in names])
    width = len(names)
    rows_per_batch = CELLS_PER_BATCH // width + 1

    with parquet.ParquetWriter(path, schema, write_statistics=False) as writer:
        while True:
            batch = itertools.islice(rows, rows_per_batch)
            cells = list(itertools.chain.from_iterable(batch))
            if not cells:
                break
            # The cells are in row-major order, so a column is every width-th one.
            columns = [cells[column::width] for column in range(width)]
            writer.write_table(arrow.table(columns, schema=schema))
