"""A delimited text file, such as CSV or TSV, as rows of text cells.

The encoding, the separator and the style of quoting are found from the start of the file, and
Python's csv module then splits the lines. `staging.py` is the caller. The "expected" name is one
that the header should hold, such as the target's. It helps to tell the header from a title.
"""

import codecs
import csv
import io
import itertools
import math
import pathlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

from jaxreg.extras import require
from jaxreg.tables.labels import appearance

# This many rows are read to find the separator and the header. The header must be among the first
# half of them, so that the table's rows outnumber those of any title.
SAMPLE_ROWS = 200
MAX_TITLE_ROWS = 100

# Of two separators that fit equally well the earlier wins, as it is less likely to be in a cell.
_SEPARATORS = "\t;|, "
# The csv module's limit, 2**17 characters, would refuse a file for one long cell of free text.
_MAX_CELL_LENGTH = 2**24
# Excel saves text in these. Almost any bytes are valid Windows-1252, so that comes last.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# Only this much of a file is read to find its encoding, which bounds the time that it takes.
_ENCODING_SAMPLE_BYTES = 2**23

# The start of a comment, such as "# exported on Monday", perhaps after a quote. A line is part of
# the table if a digit follows the "#", as in "#12", or if further cells do, as in "#id,age".
COMMENT = re.compile(r'"?#(?!\d|\w*"?[,;\t|].*\w)')


class Row(NamedTuple):
    """One row of a text file or a sheet."""

    line: int  # the line on which it starts, counted from 1
    cells: list[str]

    @property
    def is_blank(self) -> bool:
        return not any(map(str.strip, self.cells))


class _SeparatorScore(NamedTuple):
    """How well a separator fits. Scores compare as tuples, so the earlier fields matter more."""

    shows_expected_name: bool
    gives_several_columns: bool
    fits_most_rows: bool  # never so for a space, which occurs inside cells too
    share_of_usual_width: float


def encoding_of(path: pathlib.Path) -> str:
    """Return the first of UTF-8, UTF-16 and Windows-1252 in which the file's start is valid."""
    with _opened(path) as stream:
        head = stream.read(_ENCODING_SAMPLE_BYTES)
    if len(head) == _ENCODING_SAMPLE_BYTES:
        # The sample must end with a whole character: at a line's end, and for UTF-16 at an even
        # number of bytes.
        line_end = head.rfind(b"\n") + 1
        head = head[: line_end - line_end % 2]

    # An infinite threshold accepts each encoding that can decode the bytes, however odd the text.
    normalizer = require("charset_normalizer", "files")
    matches = normalizer.from_bytes(
        head, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    valid = [name for match in matches for name in match.could_be_from_charset]
    return min(valid, key=_ENCODINGS.index, default="utf_8")


def text_rows(
    path: pathlib.Path, encoding: str, expected: str | None, skip: int | None
) -> Iterator[Row]:
    """Yield the file's rows after `skip` lines, or if that is None, after any leading comments."""
    csv.field_size_limit(_MAX_CELL_LENGTH)
    with _opened(path) as stream:
        if codecs.lookup(encoding).name == "utf-8":
            encoding = "utf-8-sig"  # This drops the byte order mark that Excel writes.

        with io.TextIOWrapper(stream, encoding) as file:
            lines: Iterator[str] = itertools.islice(file, skip, None)
            if skip is None:
                skip, lines = _skip_comments(lines)

            sample = list(itertools.islice(lines, SAMPLE_ROWS))
            separator = max(_SEPARATORS, key=lambda each: _score(each, sample, expected))
            sample_text = "".join(sample)
            yield from _split(
                itertools.chain(sample, lines),
                separator,
                lines_above=skip,
                strict=separator == " " or not _has_padded_quotes(sample_text, separator),
                escape="\\" if _has_escaped_quotes(sample_text, separator) else None,
            )


@contextmanager
def _opened(path: pathlib.Path) -> Iterator[BinaryIO]:
    """Yield the file's bytes, and explain any error in reading or decoding them.

    Arrow opens it, because Arrow also decompresses a file such as data.csv.gz.
    """
    try:
        with require("pyarrow", "files").input_stream(path) as stream:
            yield stream
    except (UnicodeError, OSError, LookupError) as error:
        raise ValueError(
            f"Cannot read {str(path)!r} ({str(error)[:100]}). "
            "Pass its --encoding, or save it as UTF-8 text, Parquet or .xlsx."
        ) from error


def _skip_comments(lines: Iterator[str]) -> tuple[int, Iterator[str]]:
    """Return how many leading lines to skip as comments, and the lines after those.

    The last comment is kept, because NumPy's savetxt writes its header as a comment.
    """
    consumed = []
    last_comment = 0
    for line in lines:
        consumed.append(line)
        if COMMENT.match(line):
            last_comment = len(consumed) - 1
        elif line.strip():
            break
    return last_comment, itertools.chain(consumed[last_comment:], lines)


def _score(separator: str, sample: list[str], expected: str | None) -> _SeparatorScore:
    """Return how well the separator splits the sample's lines into a table."""
    rows = [row.cells for row in _split(sample, separator) if not row.is_blank]
    widths = Counter(len(cells) for cells in rows or [[]])
    [(usual_width, count)] = widths.most_common(1)
    share = count / max(len(rows), 1)

    # A header may be one cell short, since R gives its column of row names no name.
    possible_headers = (cells for cells in rows[:MAX_TITLE_ROWS] if len(cells) >= usual_width - 1)
    shows_name = expected is not None and any(
        holds_name(cells, expected) for cells in possible_headers
    )
    return _SeparatorScore(
        shows_expected_name=shows_name,
        gives_several_columns=usual_width > 1,
        fits_most_rows=separator != " " and share > 0.5,
        share_of_usual_width=share,
    )


def holds_name(cells: Iterable[str], name: str) -> bool:
    """Return whether one of the cells is that name, apart from letter case and spacing."""
    return appearance(name) in map(appearance, cells)


def _has_padded_quotes(text: str, separator: str) -> bool:
    """Return whether spaces follow a closing quote, as in `"a" ,1`, which strict CSV forbids."""
    return re.search(rf'" +({re.escape(separator)}|\n)', text) is not None


def _has_escaped_quotes(text: str, separator: str) -> bool:
    r"""Return whether quotes inside a cell are written as R writes them: `"a \"big\" dog"`.

    A backslash and a quote do not count at the end of a cell, as in the path `"C:\data\"`. Nor do
    they count if the text has `\""`, which may be a backslash before an ordinary doubled quote.
    """
    inside_a_cell = re.search(rf'\\"[^{re.escape(separator)}\n]', text)
    return inside_a_cell is not None and '\\""' not in text


def _split(
    lines: Iterable[str],
    separator: str,
    lines_above: int = 0,
    strict: bool = False,
    escape: str | None = None,
) -> Iterator[Row]:
    """Yield the rows in these lines. `lines_above` counts the file's lines before them."""
    if separator == " ":
        # Spaces that only align the columns would otherwise add an empty cell at a line's end.
        lines = (line.strip(" \n") + "\n" for line in lines)
    reader = csv.reader(
        lines, delimiter=separator, skipinitialspace=True, strict=strict, escapechar=escape
    )

    # A quoted cell may span several lines, so the reader is asked how many it has consumed.
    line = lines_above + 1
    try:
        for cells in reader:
            yield Row(line, cells)
            line = lines_above + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"Line {line} cannot be read ({error}). Close its quotes, and double any inside."
        ) from error
