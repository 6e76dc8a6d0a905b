"""A workbook's sheet as rows of text cells, such as a CSV file of it would hold."""

import datetime
import pathlib
import re
import zipfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeAlias
from xml.etree import ElementTree

from jaxreg.extras import require
from jaxreg.tables.files.delimited import TITLE_ROWS, Row
from jaxreg.tables.labels import appearance
from jaxreg.tables.text import listing

if TYPE_CHECKING:
    from python_calamine import CalamineWorkbook

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_Place: TypeAlias = tuple[int, int]  # a row and a column, from 0
_ERROR = re.compile(
    rb'<(?:\w+:)?c (?=[^>]*\bt="e")[^>]*\br="([A-Z]+)(\d+)".*?v>(#[^<]*)<', re.DOTALL
)


class Sheet(NamedTuple):
    rows: list[Row]
    with_fractions: set[int]  # the columns in which a stored number has been given a decimal mark
    with_dates: set[int]  # those in which a stored date has been written in ISO's form


def _cell_text(value: object, decimal: str) -> str:
    """A stored number gets the decimal mark that it will be read by, and so keeps its value."""
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", decimal)
    if isinstance(value, datetime.timedelta) and value.days >= 0:
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")
    return str(value)


def _error_cells(path: pathlib.Path, sheet: str) -> Iterator[tuple[_Place, str]]:
    """calamine gives an empty cell for one such as #DIV/0!."""
    with zipfile.ZipFile(path) as book:
        links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
        sheets = ElementTree.fromstring(book.read("xl/workbook.xml")).findall(".//{*}sheet")
        [own] = (each for each in sheets if each.get("name") == sheet)
        [key] = (value for name, value in own.items() if name.endswith("}id"))
        [target] = (link.attrib["Target"] for link in links if link.get("Id") == key)
        cells = book.read(target[1:] if target.startswith("/") else f"xl/{target}")
    for letters, row, text in _ERROR.findall(cells) if b't="e"' in cells else ():
        column = sum((c - ord("A") + 1) * 26**at for at, c in enumerate(reversed(letters)))
        yield (int(row) - 1, column - 1), text.decode()


def _unmerge(cells: list[list[object]], first: _Place, last: _Place) -> None:
    """A value that is merged down holds for each row. One merged across belongs to no column."""
    (top, left), (bottom, right) = first, last
    rows = [row for row in cells[top : bottom + 1] if left < len(row)]
    for row in rows if left == right else ():
        row[left] = rows[0][left]
    # A title or a footnote has no numbers beside it.
    if left != right and any(isinstance(cell, float) for row in rows for cell in row):
        raise ValueError(
            f"Line {top + 1} has cells merged across columns {left + 1} to {right + 1}. Unmerge "
            "them and give each its value, or if that is a title, pass --skip."
        )


def _likely_sheets(book: "CalamineWorkbook", given: str | None, expected: str | None) -> list[str]:
    """Those that are not empty. If some have the expected column, the others are set aside."""
    filled = []
    with_column = []
    for name in book.sheet_names:
        if given is not None and appearance(name) != appearance(given):
            continue
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
        if not sheet.height:
            continue
        filled.append(name)
        top = {appearance(str(cell)) for row in sheet.to_python(nrows=TITLE_ROWS) for cell in row}
        if expected and appearance(expected) in top:
            with_column.append(name)
    return with_column or filled


def read(
    path: pathlib.Path, sheet: str | None, expected: str | None, skip: int, decimal: str
) -> Sheet:
    calamine = require("python_calamine", "files")
    try:
        with calamine.CalamineWorkbook.from_path(path) as book:
            names = _likely_sheets(book, sheet, expected)
            if len(names) != 1:
                raise ValueError(
                    f"{str(path)!r} has the sheets {listing(book.sheet_names, 12)}. "
                    "Name one that holds a table with --sheet."
                )
            # calamine cannot read the merged cells of an OpenDocument file, and refuses to try.
            knows_merges = path.suffix.lower() != ".ods"
            found = book.get_sheet_by_name(names[0], load_merged_cells=knows_merges)
            cells = found.to_python(skip_empty_area=False)
            merged = found.merged_cell_ranges if knows_merges else []
        is_xml = path.suffix.lower() in (".xlsx", ".xlsm")
        for (row, column), text in _error_cells(path, names[0]) if is_xml else ():
            cells[row][column] = text
    except (calamine.CalamineError, zipfile.BadZipFile, LookupError) as error:
        raise ValueError(
            f"Cannot read the workbook {str(path)!r}: {error}. Save it again."
        ) from error
    for first, last in merged:
        if first[0] >= skip:
            _unmerge(cells, first, last)
    rows = []
    with_fractions: set[int] = set()
    with_dates: set[int] = set()
    for line, values in enumerate(cells[skip:], skip + 1):
        rows.append(Row(line, [_cell_text(value, decimal) for value in values]))
        for column, value in enumerate(values):
            if isinstance(value, datetime.date):
                with_dates.add(column)
            elif isinstance(value, float) and not value.is_integer():
                with_fractions.add(column)
    return Sheet(rows, with_fractions, with_dates)
