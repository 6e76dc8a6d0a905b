"""A text file or a workbook as rows of text cells."""

import csv
import io
import itertools
import pathlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxreg.extras import require
from jaxreg.tables.labels import appearance
from jaxreg.tables.text import listing

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SAMPLE = 200  # rows that are read to find the separator and the header
_SEPARATORS = "\t;|, "  # of two that fit equally, the earlier is less likely to be part of a cell
_LONGEST_CELL = 2**24


class Row(NamedTuple):
    line: int
    cells: list[str]


def _split(lines: Iterable[str], separator: str, **dialect: object) -> Iterator[Row]:
    lines = (line.strip(" \n") + "\n" for line in lines) if separator == " " else lines
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, **dialect)  # type: ignore[arg-type]
    line = 0
    try:
        for cells in reader:
            yield Row(line + 1, cells)
            line = reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"Line {line + 1} cannot be read ({error}). Close its quotes, and double any inside."
        ) from error


def _separator(sample: list[str], expected: str | None) -> str:
    """The one that shows the expected name as a cell, and gives most rows one width."""

    def fitness(separator: str) -> tuple[bool, bool, bool, float]:
        rows = [row.cells for row in _split(sample, separator) if "".join(row.cells).strip()]
        [(width, count)] = Counter(map(len, rows or [[]])).most_common(1)
        named = expected is not None and any(
            appearance(expected) in map(appearance, cells) and len(cells) >= width - 1
            for cells in rows[:30]
        )
        share = count / max(len(rows), 1)
        return named, width > 1, separator != " " and share > 0.5, share

    return max(_SEPARATORS, key=fitness)


def text_rows(path: pathlib.Path, expected: str | None, skip: int) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_CELL)
    try:
        with io.TextIOWrapper(require("pyarrow", "files").input_stream(path), "utf-8-sig") as file:
            sample = list(itertools.islice(file, skip, skip + SAMPLE))
            separator, text = _separator(sample, expected), "".join(sample)
            mark = re.escape(separator)
            escaped = re.search(rf'\\"[^{mark}\n]', text) and '\\""' not in text  # as R writes
            rows = _split(
                itertools.chain(["\n"] * skip, sample, file),
                separator,
                strict=separator == " " or not re.search(rf'" +({mark}|\n)', text),
                escapechar="\\" if escaped else None,
            )
            yield from rows
    except (UnicodeError, OSError) as error:
        raise ValueError(
            f"Cannot read {str(path)!r} ({str(error)[:100]}). "
            "Save it as UTF-8 text, Parquet or .xlsx."
        ) from error


def _cell_text(value: object) -> str:
    """A workbook stores every number as a float."""
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def workbook_rows(path: pathlib.Path, sheet: str | None, skip: int) -> Iterator[Row]:
    calamine = require("python_calamine", "files")
    try:
        with calamine.CalamineWorkbook.from_path(path) as book:
            names = [
                name
                for name in book.sheet_names
                if appearance(name) == appearance(sheet or name)
                and book.get_sheet_by_name(name).height
            ]
            if len(names) != 1:
                raise ValueError(
                    f"{str(path)!r} has the sheets {listing(book.sheet_names, 12)}. "
                    "Name one that holds a table with --sheet."
                )
            rows = book.get_sheet_by_name(names[0]).to_python(skip_empty_area=False)
    except calamine.CalamineError as error:
        raise ValueError(
            f"Cannot read the workbook {str(path)!r}: {error}. Save it again."
        ) from error
    for line, cells in enumerate(rows[skip:], skip + 1):
        yield Row(line, list(map(_cell_text, cells)))
