"""A text file as rows of text cells."""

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

SAMPLE = 200  # rows that are read to find the separator and the header
TITLE_ROWS = 100  # of those, how many may stand above the header
_SEPARATORS = "\t;|, "  # of two that fit equally, the earlier is less likely to be part of a cell
_LONGEST_CELL = 2**24
# Excel saves these. Almost any bytes are valid Windows-1252, so that comes last.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_HEAD = 2**23  # bytes that are read to tell which
# A first cell such as #, #id or #12 belongs to the table.
COMMENT = re.compile(r'"?#(?!\d|\w*"?[,;\t|].*\w)')


class Row(NamedTuple):
    line: int
    cells: list[str]


def _split(
    lines: Iterable[str], separator: str, above: int = 0, **dialect: object
) -> Iterator[Row]:
    """`above` counts the file's lines before these."""
    lines = (line.strip(" \n") + "\n" for line in lines) if separator == " " else lines
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, **dialect)  # type: ignore[arg-type]
    line = above
    try:
        for cells in reader:
            yield Row(line + 1, cells)
            line = above + reader.line_num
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
            for cells in rows[:TITLE_ROWS]
        )
        share = count / max(len(rows), 1)
        return named, width > 1, separator != " " and share > 0.5, share

    return max(_SEPARATORS, key=fitness)


def encoding_of(path: pathlib.Path) -> str:
    """The first of the encodings in which the start of the file is valid."""
    with _reading(path) as stream:
        head = stream.read(_HEAD)
    if len(head) == _HEAD:  # it must end with a whole character, in UTF-16 too
        head = head[: (head.rfind(b"\n") + 1) // 2 * 2]
    normalizer = require("charset_normalizer", "files")
    matches = normalizer.from_bytes(
        head, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    valid = [name for match in matches for name in match.could_be_from_charset]
    return min(valid, key=_ENCODINGS.index, default="utf_8")


@contextmanager
def _reading(path: pathlib.Path) -> Iterator[BinaryIO]:
    try:
        with require("pyarrow", "files").input_stream(path) as stream:
            yield stream
    except (UnicodeError, OSError, LookupError) as error:
        raise ValueError(
            f"Cannot read {str(path)!r} ({str(error)[:100]}). "
            "Pass its --encoding, or save it as UTF-8 text, Parquet or .xlsx."
        ) from error


def _past_comments(lines: Iterator[str]) -> tuple[int, Iterator[str]]:
    """How many lines of comments come first, and the rest. The last stays, as NumPy's header."""
    block = []
    last_comment = 0
    for line in lines:
        block.append(line)
        if COMMENT.match(line):
            last_comment = len(block) - 1
        elif line.strip():
            break
    return last_comment, itertools.chain(block[last_comment:], lines)


def text_rows(
    path: pathlib.Path, encoding: str, expected: str | None, skip: int | None
) -> Iterator[Row]:
    """The rows after `skip` lines, or if that is None, after any comments."""
    csv.field_size_limit(_LONGEST_CELL)
    with _reading(path) as stream:
        is_utf_8 = codecs.lookup(encoding).name == "utf-8"
        with io.TextIOWrapper(stream, "utf-8-sig" if is_utf_8 else encoding) as file:
            lines: Iterator[str] = itertools.islice(file, skip, None)
            if skip is None:
                skip, lines = _past_comments(lines)
            sample = list(itertools.islice(lines, SAMPLE))
            separator, text = _separator(sample, expected), "".join(sample)
            mark = re.escape(separator)
            escaped = re.search(rf'\\"[^{mark}\n]', text) and '\\""' not in text  # as R writes
            rows = _split(
                itertools.chain(sample, lines),
                separator,
                above=skip,
                strict=separator == " " or not re.search(rf'" +({mark}|\n)', text),
                escapechar="\\" if escaped else None,
            )
            yield from rows
