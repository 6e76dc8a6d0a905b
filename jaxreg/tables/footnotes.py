"""Which rows below a header are footnotes or section titles, and so hold no data."""

import re
from collections.abc import Collection

from jaxreg.tables.header import Header
from jaxreg.tables.labels import GAP_WORDS, appearance
from jaxreg.tables.sheets import Row
from jaxreg.tables.survey import MONTH

_WORD = re.compile(r"[^\W\d_]{2,}")
# These words are part of a date, a time or a truth value.
_WORD_OF_A_QUANTITY = re.compile(rf"{MONTH}|[ap]m|utc|days?|inf|true|false", re.IGNORECASE)


def _has_words(cell: str) -> bool:
    return not all(map(_WORD_OF_A_QUANTITY.fullmatch, _WORD.findall(cell)))


def _is_quantity(cell: str) -> bool:
    has_value = any(map(str.isdigit, cell)) or cell.lower() in ("true", "false")
    return has_value and not _has_words(cell)


class Footnotes:
    """The first rows show what each column holds. A note starts with words that do not fit there.

    `gaps` are the user's marks for a missing value. `lines` lists the notes that have been found.
    """

    def __init__(
        self, header: Header, sample: list[Row], target: str | None, gaps: Collection[str]
    ) -> None:
        self.lines: list[int] = []
        self._width = len(header.names)
        self._needed = header.needed
        self._gaps = {"", *GAP_WORDS, *(mark.strip().lower() for mark in gaps)}
        self._is_target = [appearance(name) == appearance(target or "") for name in header.names]
        rows = [cells for line, cells in sample if line > header.line and self._is_data(cells)]
        self._is_numeric: list[bool] = []
        self._labels: list[set[str]] = []
        for at in range(self._width):
            values = [cells[at].strip() for cells in rows if at < len(cells)]
            values = [value for value in values if value.lower() not in self._gaps]
            labels = [value for value in values if not _is_quantity(value)]
            self._is_numeric.append(2 * len(labels) < len(values))
            self._labels.append(set(map(appearance, labels)))

    def blanked(self, row: Row) -> Row:
        """The row itself, or an empty one in the place of a note."""
        if self._is_full(row.cells) or not self._is_note(row.cells):
            return row
        self.lines.append(row.line)
        return Row(row.line, [""] * self._width)

    def _is_ragged(self, cells: list[str]) -> bool:
        return len(cells) < self._needed or any(map(str.strip, cells[self._width :]))

    def _is_full(self, cells: list[str]) -> bool:
        return len(cells) == self._width and "" not in cells

    def _is_data(self, cells: list[str]) -> bool:
        """Whether the row is sure to be no note, whatever its columns hold."""
        if self._is_ragged(cells):
            return False
        return self._is_full(cells) or any(map(_is_quantity, cells))

    def _is_note(self, cells: list[str]) -> bool:
        start = next((at for at in range(len(cells)) if cells[at].strip()), self._width)
        if start >= self._width or not self._is_new_text(start, cells[start]):
            return False
        if self._is_ragged(cells):
            # The commas of a sentence split it, so a year in it may be a cell of its own.
            return self._is_numeric[start] or not any(map(_is_quantity, cells))
        rest = {at: cell for at, cell in enumerate(cells) if at > start and cell.strip()}
        if self._is_target[start] and not rest:
            return True
        return self._is_numeric[start] and all(self._is_new_text(*cell) for cell in rest.items())

    def _is_new_text(self, column: int, cell: str) -> bool:
        """Whether it has words, and is neither a gap nor one of the column's labels."""
        if not _has_words(cell) or cell.strip().lower() in self._gaps:
            return False
        return appearance(cell) not in self._labels[column]
