"""Which of a file's first rows is its header, and the names that it gives."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxreg.tables.files.delimited import COMMENT, TITLE_ROWS, Row
from jaxreg.tables.labels import appearance
from jaxreg.tables.text import listing

_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")
_GAP = re.compile(r"\s*(\W*|#?n/?a|nan|null)\s*", re.IGNORECASE)
_YEAR = re.compile(r"\s*(19|20)\d\d\s*")
_FEW_VALUES = 0.2  # text with this share of distinct cells would have shown its first one again


class Header(NamedTuple):
    line: int  # the rows start after it
    cells: list[str]  # as they were written
    names: list[str]  # one for each column, distinct in any letter case
    renamed: dict[str, str]  # each repeat's new name, and its name as written
    needed: int  # a row may leave out the unnamed columns after so many

    def stands_above(self, row: Row) -> bool:
        """Whether the row belongs to the table, as a repeat of the header does not."""
        is_repeat = row.cells == self.cells and not _NUMBER.fullmatch(self.names[-1])
        return row.line > self.line and not (is_repeat and self.cells)

    def is_ragged(self, cells: list[str]) -> bool:
        """Whether they are too few or too many. An empty row is neither."""
        width = len(self.names)
        if len(cells) == width:
            return False
        return bool(_filled(cells) and (len(cells) < self.needed or _filled(cells[width:])))


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _first_of_table(rows: list[Row], expected: str | None) -> int:
    """A title is narrower than the table, or is padded with empty cells."""
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    widest = max(_filled(row.cells) for row in rows)
    wide = [at for at, row in enumerate(rows[:TITLE_ROWS]) if len(row.cells) >= width - 1]
    full = [at for at in wide if _filled(rows[at].cells) > max(widest / 2, 1)]
    if expected is not None and not _NUMBER.fullmatch(expected):
        named = [at for at in wide if appearance(expected) in map(appearance, rows[at].cells)]
        named.sort(key=lambda at: bool(COMMENT.match(rows[at].cells[0])))  # comments come last
        full = [at for at in named if at in full] or named or full
    return full[0] if full else 0


def _is_sequence(names: list[str]) -> bool:
    """As years or wavelengths are, and the names that pandas gives."""
    steps = np.diff([float(name.replace(",", ".")) for name in names])
    if not len(steps) or (steps <= 0).any():
        return False
    if all(map(_YEAR.fullmatch, names)):
        return True
    return bool((steps == 1).all() or len(steps) > 4 or (len(steps) > 1 and not np.ptp(steps)))


def _looks_like_data(names: list[str], rows: list[Row]) -> bool:
    numbers, repeats = [], False
    for name, cells in zip(names, zip(*(row.cells for row in rows), strict=False), strict=False):
        values = [cell.strip() for cell in cells if cell.strip()]
        if _NUMBER.fullmatch(name):
            numbers.append(name)
        elif _GAP.fullmatch(name):
            continue
        elif name.strip() in values:
            repeats = True
        elif 2 * sum(1 for value in values if _NUMBER.fullmatch(value)) > len(values) or len(
            set(values)
        ) < _FEW_VALUES * len(values):
            return False
    return not _is_sequence(numbers) if numbers else repeats


def _has_row_labels(names: list[str], rows: list[Row]) -> bool:
    """R's write.table gives its first column no name, not even an empty one."""
    longer = [row.cells for row in rows if len(row.cells) == len(names) + 1]
    firsts = [cells[0] for cells in longer]
    measured = any(_NUMBER.fullmatch(cell) and not cell.strip().isdecimal() for cell in firsts)
    distinct = len(set(firsts)) == len(firsts) and not measured
    return 2 * len(longer) > len(rows) and distinct and any(cells[-1].strip() for cells in longer)


def _distinct(cells: list[str]) -> tuple[list[str], dict[str, str]]:
    digits, taken = len(str(len(cells) - 1)), {cell.strip().lower() for cell in cells}
    names, renamed, seen = [], {}, set()
    for at, cell in enumerate(cells):
        name = cell.strip() or f"column{at:0{digits}}"
        if name.lower() in seen:
            free = (f"{name}_{n}" for n in itertools.count(1) if f"{name}_{n}".lower() not in taken)
            renamed[name := next(free)] = cell.strip()
        taken.add(name.lower())
        seen.add(name.lower())
        names.append(name)
    return names, renamed


def find_header(
    sample: list[Row], expected: str | None, present: bool | None, fixed: bool
) -> Header:
    """`present` is None if the user has not said. If `fixed`, no title stands above the table."""
    rows = [row for row in sample if _filled(row.cells)]
    if not rows:
        raise ValueError("The file is empty. Give one that holds a table.")
    (line, cells), *below = rows[0 if fixed else _first_of_table(rows, expected) :]
    if present is False:
        names = [str(at) for at in range(len(cells))]
        return Header(line=line - 1, cells=[], names=names, renamed={}, needed=len(names))
    columns = [""] * _has_row_labels(cells, below) + cells
    if present is None and _looks_like_data(columns, [row for row in below if row.cells != cells]):
        raise ValueError(
            f"The header looks like data: {listing(cells)}. If the file has no header, pass "
            f"--no-header, which names the columns 0 to {len(cells) - 1}. If these are names, "
            "pass --header."
        )
    names, renamed = _distinct(columns)
    needed = max(at + 1 for at, cell in enumerate(columns) if cell.strip())
    return Header(line=line, cells=cells, names=names, renamed=renamed, needed=needed)


def body(header: Header, rows: Iterable[Row]) -> Iterator[list[str]]:
    """The rows that stand below the header, all of its width."""
    width = len(header.names)
    for line, cells in rows:
        if len(cells) == width:
            yield cells
        elif header.is_ragged(cells):
            raise ValueError(
                f"Line {line} has {len(cells)} cell(s), but the table has {width} columns. If rows "
                "differ in length, mend them; if a title stands above the header, pass --skip."
            )
        elif len(cells) > 1 or _filled(cells) or width == 1:
            yield (cells + [""] * width)[:width]
