"""Which rows below a header are footnotes or section titles, and so hold no data."""

import re
from collections.abc import Collection
from typing import NamedTuple

from jaxreg.tables.header import Header
from jaxreg.tables.labels import GAP_WORDS, appearance
from jaxreg.tables.sheets import Row
from jaxreg.tables.survey import MONTH

_WORD = re.compile(r"[^\W\d_]{2,}|[-=*_]{4,}|```")  # a ruled line counts as one
# These words are part of a date, a time or a truth value.
_WORD_OF_A_QUANTITY = re.compile(rf"{MONTH}|[ap]m|utc|days?|inf|true|false", re.IGNORECASE)


def _has_words(cell: str) -> bool:
    return not all(map(_WORD_OF_A_QUANTITY.fullmatch, _WORD.findall(cell)))


def _is_quantity(cell: str) -> bool:
    has_value = any(map(str.isdigit, cell)) or cell.strip().lower() in ("true", "false")
    return has_value and not _has_words(cell)


class _Column(NamedTuple):
    """What the first rows of data show of a column."""

    is_numeric: bool  # whether most of its values are numbers or dates
    is_target: bool  # whether it has the target's name, and some values
    labels: set[str]


class Footnotes:
    """A note starts with words that do not belong in their column.

    `gaps` are the user's marks for a missing value. `lines` lists the notes that have been found.
    """

    def __init__(
        self, header: Header, sample: list[Row], target: str | None, gaps: Collection[str]
    ) -> None:
        self.lines: list[int] = []
        self._width = len(header.names)
        self._needed = header.needed
        self._gaps = {"", *GAP_WORDS, *(mark.strip().lower() for mark in gaps)}
        rows = self._rows_of_data([cells for line, cells in sample if line > header.line])
        self._columns = []
        for at, name in enumerate(header.names):
            cells = [row[at] for row in rows if at < len(row)]
            is_named = target is not None and appearance(name) == appearance(target)
            self._columns.append(self._column_of(cells, is_named))

    def blanked(self, row: Row) -> Row:
        """The row itself, or an empty one in the place of a note."""
        if self._is_plainly_data(row.cells) or not self._is_note(row.cells):
            return row
        self.lines.append(row.line)
        return Row(row.line, [""] * self._width)

    def _rows_of_data(self, rows: list[list[str]]) -> list[list[str]]:
        """Those with a quantity, or in a table of text alone, those with no empty cell."""
        rows = [cells for cells in rows if not self._is_ragged(cells)]
        with_quantities = [cells for cells in rows if any(map(_is_quantity, cells))]
        return with_quantities or [cells for cells in rows if all(cells)]

    def _column_of(self, cells: list[str], is_named: bool) -> _Column:
        values = [cell for cell in cells if not self._is_gap(cell)]
        labels = [value for value in values if not _is_quantity(value)]
        is_numeric = 2 * len(labels) < len(values)
        return _Column(
            is_numeric=is_numeric,
            is_target=is_named and bool(values),
            labels=set() if is_numeric else set(map(appearance, labels)),
        )

    def _is_gap(self, cell: str) -> bool:
        return cell.strip().lower() in self._gaps

    def _is_ragged(self, cells: list[str]) -> bool:
        return len(cells) < self._needed or any(map(str.strip, cells[self._width :]))

    def _is_plainly_data(self, cells: list[str]) -> bool:
        """A quick test that passes nearly every row. Only a sentence with commas fills a row."""
        if len(cells) != self._width or "" in cells:
            return False
        return not (self._width > 1 and self._columns[0].is_numeric and " " in cells[0])

    def _is_new_text(self, column: _Column, cell: str) -> bool:
        """Whether it has words, and is neither a gap nor one of the column's labels."""
        return _has_words(cell) and not self._is_gap(cell) and appearance(cell) not in column.labels

    def _is_note(self, cells: list[str]) -> bool:
        pairs = list(zip(self._columns, cells, strict=False))
        filled = [(column, cell) for column, cell in pairs if cell.strip()]
        if not filled or not self._is_new_text(*filled[0]):
            return False
        first_column = filled[0][0]
        if self._is_ragged(cells):
            # The commas of a sentence split it, so a year in it may be a cell of its own.
            return first_column.is_numeric or not any(map(_is_quantity, cells))
        lacks_target = any(column.is_target and self._is_gap(cell) for column, cell in pairs)
        if first_column.is_numeric:
            return lacks_target or all(self._is_new_text(*pair) for pair in filled)
        # With the target as the only other column, a lone label is a whole row to predict.
        return len(filled) == 1 and (first_column.is_target or (lacks_target and self._needed > 2))
