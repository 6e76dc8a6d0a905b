"""One sheet of a workbook as rows of text cells, such as a CSV export of it would hold.

The calamine library reads the cells. Turning them into text lets a sheet share the rest of the
reader with text files: the search for the header, the footnotes, and the typing of columns.
`staging.py` is the caller.
"""

import datetime
import pathlib
import re
import zipfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeAlias
from xml.etree import ElementTree

from jaxreg.extras import require
from jaxreg.tables.files.delimited import MAX_TITLE_ROWS, Row, holds_name
from jaxreg.tables.labels import appearance
from jaxreg.tables.text import listing

if TYPE_CHECKING:
    from python_calamine import CalamineWorkbook

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_XLSX_SUFFIXES = (".xlsx", ".xlsm")

_Position: TypeAlias = tuple[int, int]  # a row and a column, each counted from 0
_Cells: TypeAlias = list[list[object]]  # a list of rows

# A cell with an error in a sheet's XML. From `<c r="B7" t="e"><f>A7/0</f><v>#DIV/0!</v></c>` it
# captures "B", "7" and "#DIV/0!".
_ERROR_CELL_XML = re.compile(
    rb"<(?:\w+:)?c "  # the cell's tag, perhaps with a namespace
    rb'(?=[^>]*\bt="e")'  # the type "error", anywhere among its attributes
    rb'[^>]*\br="([A-Z]+)(\d+)"'  # its column and row
    rb".*?v>(#[^<]*)<",  # its value
    re.DOTALL,
)


class Sheet(NamedTuple):
    """A sheet's rows, and the indices of the columns whose text this module wrote.

    That text is in a known form, so the reader's doubts about a user's text do not apply to it.
    """

    rows: list[Row]
    with_fractions: set[int]  # where a stored number was written with a decimal mark
    with_dates: set[int]  # where a stored date was written in ISO's format


def read(
    path: pathlib.Path, sheet: str | None, expected: str | None, skip: int, decimal: str
) -> Sheet:
    """Return the named sheet, or else the only one that holds a table, less its first `skip` rows.

    `expected` is a name that the header should hold, and picks the sheet if several have cells.
    Numbers are written with the mark `decimal`.
    """
    cells, merged_ranges = _load(path, sheet, expected)
    for top_left, bottom_right in merged_ranges:
        if top_left[0] >= skip:
            _unmerge(cells, top_left, bottom_right)

    rows = []
    with_fractions: set[int] = set()
    with_dates: set[int] = set()
    for line, values in enumerate(cells[skip:], start=skip + 1):
        rows.append(Row(line, [_cell_text(value, decimal) for value in values]))
        for column, value in enumerate(values):
            if isinstance(value, datetime.date):
                with_dates.add(column)
            elif isinstance(value, float) and not value.is_integer():
                with_fractions.add(column)
    return Sheet(rows, with_fractions, with_dates)


def _load(
    path: pathlib.Path, sheet: str | None, expected: str | None
) -> tuple[_Cells, list[tuple[_Position, _Position]]]:
    """Return the sheet's values, and the corners of each range of merged cells."""
    calamine = require("python_calamine", "files")
    suffix = path.suffix.lower()
    # calamine cannot read the merged cells of an OpenDocument file, and refuses to try.
    can_read_merges = suffix != ".ods"

    try:
        with calamine.CalamineWorkbook.from_path(path) as book:
            names = _candidate_sheets(book, sheet, expected)
            if len(names) != 1:
                raise ValueError(
                    f"{str(path)!r} has the sheets {listing(book.sheet_names, 12)}. "
                    "Name one that holds a table with --sheet."
                )
            [name] = names
            chosen = book.get_sheet_by_name(name, load_merged_cells=can_read_merges)
            cells = chosen.to_python(skip_empty_area=False)
            merged_ranges = chosen.merged_cell_ranges if can_read_merges else []

        if suffix in _XLSX_SUFFIXES:
            for (row, column), text in _error_cells(path, name):
                cells[row][column] = text
    except (calamine.CalamineError, zipfile.BadZipFile, LookupError) as error:
        raise ValueError(
            f"Cannot read the workbook {str(path)!r}: {error}. Save it again."
        ) from error
    return cells, merged_ranges


def _candidate_sheets(
    book: "CalamineWorkbook", given: str | None, expected: str | None
) -> list[str]:
    """Return the names of the sheets that have the expected column, or else of all that have cells.

    If a name is `given`, only the sheet with that name is considered.
    """
    not_empty = []
    with_expected_column = []
    for name in book.sheet_names:
        if given is not None and appearance(name) != appearance(given):
            continue
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
        if not sheet.height:
            continue

        not_empty.append(name)
        top_cells = [str(cell) for row in sheet.to_python(nrows=MAX_TITLE_ROWS) for cell in row]
        if expected and holds_name(top_cells, expected):
            with_expected_column.append(name)
    return with_expected_column or not_empty


def _error_cells(path: pathlib.Path, sheet: str) -> Iterator[tuple[_Position, str]]:
    """Yield the position and text of each cell that holds an error, such as #DIV/0!.

    calamine gives those as empty cells, which would pass for gaps. So they are read from the XML.
    """
    xml = _sheet_xml(path, sheet)
    if b't="e"' not in xml:  # This spares most sheets the slower search.
        return
    for letters, row_number, text in _ERROR_CELL_XML.findall(xml):
        yield (int(row_number) - 1, _column_number(letters) - 1), text.decode()


def _sheet_xml(path: pathlib.Path, sheet: str) -> bytes:
    """Return a sheet's XML from an .xlsx file, which is a zip archive.

    One member of the archive gives each sheet's name an id, and another gives each id a path.
    """
    with zipfile.ZipFile(path) as archive:
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))

        # ElementTree writes a namespace in braces before a name, and {*} matches any namespace.
        [entry] = (each for each in workbook.findall(".//{*}sheet") if each.get("name") == sheet)
        [link_id] = (value for attribute, value in entry.items() if attribute.endswith("}id"))
        [target] = (link.attrib["Target"] for link in links if link.get("Id") == link_id)

        member = target[1:] if target.startswith("/") else f"xl/{target}"
        return archive.read(member)


def _column_number(letters: bytes) -> int:
    """Return 1 for A, 26 for Z, 27 for AA, and so on."""
    number = 0
    for letter in letters:
        number = 26 * number + (letter - ord("A") + 1)
    return number


def _unmerge(cells: _Cells, top_left: _Position, bottom_right: _Position) -> None:
    """Copy, in place, a value that is merged down a column into each of its rows.

    A value that is merged across columns belongs to none of them. That is harmless in a title or a
    footnote, which has no numbers beside it, and is an error in a row that has numbers.
    """
    top, left = top_left
    bottom, right = bottom_right
    rows = [row for row in cells[top : bottom + 1] if left < len(row)]

    if left == right:
        for row in rows:
            row[left] = rows[0][left]
    elif any(isinstance(cell, float) for row in rows for cell in row):
        raise ValueError(
            f"Line {top + 1} has cells merged across columns {left + 1} to {right + 1}. Unmerge "
            "them and give each its value, or if that is a title, pass --skip."
        )


def _cell_text(value: object, decimal: str) -> str:
    """Return a stored value as text that the reader will turn back into the same value."""
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", decimal)

    if isinstance(value, datetime.timedelta) and value.days >= 0:
        # This writes hours, minutes and seconds, as in 26:30:00 or 0:01:02.500.
        total_minutes, seconds = divmod(value.total_seconds(), 60)
        hours, minutes = divmod(total_minutes, 60)
        return f"{hours:.0f}:{minutes:02.0f}:{seconds:06.3f}".removesuffix(".000")
    return str(value)
