"""Footnotes whose commas have split them into cells, where they could pass for data."""

import itertools
import re
from collections.abc import Iterator

from jaxreg.tables.files.delimited import Row
from jaxreg.tables.files.header import Header
from jaxreg.tables.labels import appearance
from jaxreg.tables.survey import NUMBER

NOTE_MARK = r"^[*†]|:([ ,]|$)"  # as in "* rounded" and "Source: our survey"
_MOST_FOOTNOTES = 20  # more rows than this below a blank line are a part of the table
_MOST_LABELS = 20_000  # that are remembered of the first column, which may hold ids


def rejoined(header: Header, rows: Iterator[Row]) -> Iterator[Row]:
    """The rows below the header, with all of each footnote in its first cell."""
    rows = (row for row in rows if header.stands_above(row))
    labels: set[str] = set()
    for row, is_at_foot in _with_places(rows):
        cells = row.cells
        if not is_at_foot and not header.is_ragged(cells):
            if cells and len(labels) < _MOST_LABELS:
                labels.add(appearance(cells[0]))
        elif _starts_with_new_words(cells, labels) and _is_note(header, row, is_at_foot):
            text = ", ".join(filter(str.strip, cells))
            row = Row(row.line, [text] + [""] * (len(header.names) - 1))
        yield row


def _is_blank(row: Row) -> bool:
    return not any(map(str.strip, row.cells))


def _with_places(rows: Iterator[Row]) -> Iterator[tuple[Row, bool]]:
    """Each row, and whether it is one of a few that follow the table's first blank line."""
    has_begun = False
    for row in rows:
        yield row, False
        if not _is_blank(row):
            has_begun = True
        elif has_begun:
            break
    held = []
    filled = 0
    for row in rows:
        held.append(row)
        filled += not _is_blank(row)
        if filled > _MOST_FOOTNOTES:
            break
    for row in itertools.chain(held, rows):
        yield row, filled <= _MOST_FOOTNOTES


def _starts_with_new_words(cells: list[str], labels: set[str]) -> bool:
    """An id such as AB4 is no word."""
    first = appearance(cells[0]) if cells else ""
    is_id = " " not in first and any(map(str.isdigit, first))
    return any(map(str.isalpha, first)) and not is_id and first not in labels


def _is_note(header: Header, row: Row, is_at_foot: bool) -> bool:
    """For a row that starts with new words, and is ragged or at the foot of the table."""
    if re.search(NOTE_MARK, row.cells[0]):
        return True
    has_number = any(re.fullmatch(NUMBER, cell) for cell in row.cells)
    if header.is_ragged(row.cells):
        return is_at_foot or not has_number
    if has_number or all(row.cells):
        raise ValueError(
            f"Line {row.line} follows a blank line and starts with {row.cells[0]!r}, so it may be "
            "a footnote. If it is, delete it; if it is data, delete the blank line."
        )
    return False
