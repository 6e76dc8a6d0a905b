"""Find a file's header among its first rows, and give each column a distinct name.

A title or notes may stand above the header, and a file may have no header at all. A row of data
that was taken for a header would be lost without notice, so a header that looks like data is an
error, which the user settles with --header or --no-header. Numbers that form a sequence, such as
years or 1, 2, 3, are taken for names. `staging.py` is the caller.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxreg.tables.files.delimited import COMMENT, MAX_TITLE_ROWS, Row, holds_name
from jaxreg.tables.text import listing

# A plain number with either decimal mark: "12", "-1,5", ".5" or "1e-3".
_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")
# A cell that may mark a gap: "", "-", "?", "NA", "#N/A", "nan" or "null".
_GAP = re.compile(r"\s*(\W*|#?n/?a|nan|null)\s*", re.IGNORECASE)
# A year from 1900 to 2099.
_YEAR = re.compile(r"\s*(19|20)\d\d\s*")

# In a column with a smaller share of distinct cells than this, any real value would occur again. So
# a first cell that does not recur is a name. The exact value is a tuning choice.
_FEW_DISTINCT_SHARE = 0.2
# Six numbers in a row of data are in rising order by chance only once in 720 times. From this many
# on, a rising row is taken for names, however uneven its steps.
_MIN_UNEVEN_SEQUENCE = 6


class Header(NamedTuple):
    """A table's header, and the names that it gives the columns."""

    line: int  # The table's rows start after this line.
    cells: list[str]  # as they were written, or empty if the file has no header
    names: list[str]  # one for each column, distinct in any letter case
    renamed: dict[str, str]  # for each repeated name, from the new name to the written one
    min_cells: int  # A row may stop after this many cells, since the later columns have no names.

    def is_body_row(self, row: Row) -> bool:
        """Return whether the row is below the header, and is not the header again.

        Files that were joined end to end repeat their header. But if the last name is a number,
        an equal row may be data.
        """
        if row.line <= self.line:
            return False
        if not self.cells or row.cells != self.cells:
            return True
        return _is_number(self.names[-1])

    def is_ragged(self, cells: list[str]) -> bool:
        """Return whether a row has too few cells or too many. A blank row has neither."""
        width = len(self.names)
        if len(cells) == width or _count_filled(cells) == 0:
            return False
        return len(cells) < self.min_cells or _count_filled(cells[width:]) > 0


def find_header(
    sample: list[Row], expected: str | None, present: bool | None, may_have_title: bool
) -> Header:
    """Return the header of a table whose first rows are `sample`.

    `expected` is a name that the header should hold. `present` is whether the file has a header, or
    None if the user has not said. Without a header, the columns are named 0, 1, 2 and so on.
    `may_have_title` is False if the user has said how many lines to skip.
    """
    rows = [row for row in sample if not row.is_blank]
    if not rows:
        raise ValueError("The file is empty. Give one that holds a table.")

    start = _start_of_table(rows, expected) if may_have_title else 0
    line, cells = rows[start]
    below = rows[start + 1 :]
    if present is False:
        names = [str(index) for index in range(len(cells))]
        return Header(line=line - 1, cells=[], names=names, renamed={}, min_cells=len(names))

    written_names = ["", *cells] if _has_row_labels(cells, below) else cells
    data_rows = [row for row in below if row.cells != cells]
    if present is None and _looks_like_data(written_names, data_rows):
        raise ValueError(
            f"The header looks like data: {listing(cells)}. If the file has no header, pass "
            f"--no-header, which names the columns 0 to {len(cells) - 1}. If these are names, "
            "pass --header."
        )

    names, renamed = _distinct_names(written_names)
    last_named = max(index for index, name in enumerate(written_names) if name.strip())
    return Header(line=line, cells=cells, names=names, renamed=renamed, min_cells=last_named + 1)


def cells_at_full_width(header: Header, rows: Iterable[Row]) -> Iterator[list[str]]:
    """Yield each row's cells, padded or cut to the header's width. A ragged row is an error."""
    width = len(header.names)
    for line, cells in rows:
        if len(cells) == width:
            yield cells
            continue
        if header.is_ragged(cells):
            raise ValueError(
                f"Line {line} has {len(cells)} cell(s), but the table has {width} columns. If rows "
                "differ in length, correct them; if a title stands above the header, pass --skip."
            )

        # An empty line is skipped, except in a table of one column, where it is a gap.
        is_empty_line = len(cells) <= 1 and _count_filled(cells) == 0
        if width == 1 or not is_empty_line:
            padded = cells + [""] * width
            yield padded[:width]


def _count_filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _start_of_table(rows: list[Row], expected: str | None) -> int:
    """Return the index of the first row that is not part of a title.

    A title is narrower than the table, or is padded to its width with empty cells.
    """
    widths = Counter(len(row.cells) for row in rows)
    [(usual_width, _)] = widths.most_common(1)
    most_filled = max(_count_filled(row.cells) for row in rows)

    # A header may be one cell short: see `_has_row_labels`.
    candidates = rows[:MAX_TITLE_ROWS]
    wide = [index for index, row in enumerate(candidates) if len(row.cells) >= usual_width - 1]
    # A full row has at least two filled cells, and over half as many as the fullest row.
    full = [index for index in wide if _count_filled(rows[index].cells) > max(most_filled / 2, 1)]

    # A name that is a number could match a cell of data, so it is no guide.
    named = []
    if expected is not None and not _is_number(expected):
        named = [index for index in wide if holds_name(rows[index].cells, expected)]
        # A comment may mention the name too, so comments are moved to the end.
        named.sort(key=lambda index: bool(COMMENT.match(rows[index].cells[0])))

    named_and_full = [index for index in named if index in full]
    best = named_and_full or named or full
    return best[0] if best else 0


def _has_row_labels(names: list[str], rows: list[Row]) -> bool:
    """Return whether the rows start with a label for which the header has no cell at all.

    R's write.table writes that. Most rows are then one cell longer than the header, and their first
    cells are distinct words or counts.
    """
    longer = [row.cells for row in rows if len(row.cells) == len(names) + 1]
    if 2 * len(longer) <= len(rows):
        return False

    labels = [cells[0] for cells in longer]
    are_distinct = len(set(labels)) == len(labels)
    are_measurements = any(_is_number(cell) and not cell.strip().isdecimal() for cell in labels)
    # A separator at the end of each line also makes the rows one cell longer.
    last_column_is_filled = any(cells[-1].strip() for cells in longer)
    return are_distinct and not are_measurements and last_column_is_filled


def _looks_like_data(names: list[str], rows: list[Row]) -> bool:
    """Return whether the supposed header is more likely the first row of data.

    One word that could not be a value of its column proves a header. Failing that, the row is data
    if it holds numbers that form no sequence, or if it holds none and a word recurs in its column.
    """
    columns = zip(*(row.cells for row in rows), strict=False)
    numbers = []
    some_name_recurs = False
    for name, cells in zip(names, columns, strict=False):
        values = [cell.strip() for cell in cells if cell.strip()]
        if _is_number(name):
            numbers.append(name)
        elif _GAP.fullmatch(name):
            continue
        elif name.strip() in values:
            some_name_recurs = True
        elif _admits_no_new_word(values):
            return False

    if numbers:
        return not _is_sequence(numbers)
    return some_name_recurs


def _admits_no_new_word(values: list[str]) -> bool:
    """Return whether a column is mostly numbers, or repeats a few labels."""
    mostly_numbers = 2 * sum(_is_number(value) for value in values) > len(values)
    return mostly_numbers or len(set(values)) < _FEW_DISTINCT_SHARE * len(values)


def _is_sequence(names: list[str]) -> bool:
    """Return whether numbers increase as names would: years, wavelengths, or pandas' 0, 1, 2."""
    steps = np.diff([float(name.replace(",", ".")) for name in names])
    if len(steps) == 0 or (steps <= 0).any():
        return False

    are_years = all(_YEAR.fullmatch(name) for name in names)
    are_consecutive = (steps == 1).all()
    are_evenly_spaced = len(steps) > 1 and np.ptp(steps) == 0
    are_many = len(names) >= _MIN_UNEVEN_SEQUENCE
    return bool(are_years or are_consecutive or are_evenly_spaced or are_many)


def _distinct_names(cells: list[str]) -> tuple[list[str], dict[str, str]]:
    """Return a name for each column, and the written name of each that had to be renamed.

    An unnamed column is named by its index, as in "column03". A second "age" becomes "age_1".
    Names are compared in lower case, because DuckDB ignores their case.
    """
    digits = len(str(len(cells) - 1))
    taken = {cell.strip().lower() for cell in cells}  # These include the names yet to come.
    seen = set()
    names = []
    renamed = {}

    for index, cell in enumerate(cells):
        name = cell.strip() or f"column{index:0{digits}}"
        if name.lower() in seen:
            name = _with_free_suffix(name, taken)
            renamed[name] = cell.strip()
        taken.add(name.lower())
        seen.add(name.lower())
        names.append(name)
    return names, renamed


def _with_free_suffix(name: str, taken: set[str]) -> str:
    candidates = (f"{name}_{number}" for number in itertools.count(1))
    return next(candidate for candidate in candidates if candidate.lower() not in taken)
