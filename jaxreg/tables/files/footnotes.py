"""Join the pieces of a footnote that its commas have split into cells.

In a CSV file, the line `Source: our survey, 2023, wave 2` has three cells. It would be refused as a
row of the wrong width, or, in a table of three columns, be read as data. With all its text in the
first cell it has no numbers and no target, and `cli/rows.py` leaves it out.

A row is examined only if it is ragged (it has too few cells or too many) or is in the footer. The
footer is all that follows the table's first blank line, provided that this is only a few rows. The
row must also start with words that no row of data has started with. `staging.py` is the caller.
"""

import itertools
import re
from collections.abc import Iterator

from jaxreg.tables.files.delimited import Row
from jaxreg.tables.files.header import Header
from jaxreg.tables.labels import appearance
from jaxreg.tables.patterns import NUMBER

# A leading star or dagger, as in "* rounded", or a colon that ends a word, as in "Source: our
# survey". The colon of "12:30" does not match.
NOTE_MARK = r"^[*†]|:([ ,]|$)"

# More rows than this below a blank line are a part of the table. The value is a tuning choice.
_MAX_FOOTER_ROWS = 20
# The first column may hold ids, so only this many of its labels are kept in memory.
_MAX_LABELS = 20_000


def with_footnotes_joined(header: Header, rows: Iterator[Row]) -> Iterator[Row]:
    """Yield the rows below the header, with the whole of each footnote in its first cell."""
    body = (row for row in rows if header.is_body_row(row))
    data_labels: set[str] = set()  # the first cells of the rows that are surely data

    for row, in_footer in _mark_footer(body):
        cells = row.cells
        if not in_footer and not header.is_ragged(cells):
            if cells and len(data_labels) < _MAX_LABELS:
                data_labels.add(appearance(cells[0]))
        elif _starts_with_new_words(cells, data_labels) and _is_footnote(header, row, in_footer):
            text = ", ".join(cell for cell in cells if cell.strip())
            padding = [""] * (len(header.names) - 1)
            row = Row(row.line, [text, *padding])
        yield row


def _mark_footer(rows: Iterator[Row]) -> Iterator[tuple[Row, bool]]:
    """Yield each row, and whether it is in the footer."""
    table_has_begun = False
    for row in rows:
        yield row, False
        if not row.is_blank:
            table_has_begun = True
        elif table_has_begun:
            break

    # Read ahead, to learn whether the rest is short enough to be a footer.
    read_ahead = []
    filled_rows = 0
    for row in rows:
        read_ahead.append(row)
        if not row.is_blank:
            filled_rows += 1
        if filled_rows > _MAX_FOOTER_ROWS:
            break

    is_footer = filled_rows <= _MAX_FOOTER_ROWS
    for row in itertools.chain(read_ahead, rows):
        yield row, is_footer


def _starts_with_new_words(cells: list[str], data_labels: set[str]) -> bool:
    """Return whether the first cell has letters, and is not a known label or an id like AB4."""
    first = appearance(cells[0]) if cells else ""
    has_letters = any(char.isalpha() for char in first)
    is_id = " " not in first and any(char.isdigit() for char in first)
    return has_letters and not is_id and first not in data_labels


def _is_footnote(header: Header, row: Row, in_footer: bool) -> bool:
    """Return whether a suspect row is a footnote, and raise an error if that cannot be told."""
    if re.search(NOTE_MARK, row.cells[0]):
        return True

    has_number = any(re.fullmatch(NUMBER, cell) for cell in row.cells)
    if header.is_ragged(row.cells):
        # Inside the table, a ragged row with numbers is damaged data, which is refused later.
        return in_footer or not has_number

    # The row is in the footer and has the table's width, so it could be read as data.
    if has_number or all(row.cells):
        raise ValueError(
            f"Line {row.line} follows a blank line and starts with {row.cells[0]!r}, so it may be "
            "a footnote. If it is, delete it; if it is data, delete the blank line."
        )
    return False
