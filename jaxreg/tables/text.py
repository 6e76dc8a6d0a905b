"""Helpers for output: users' text in messages and terminals, and files that are written whole."""

import difflib
import os
import pathlib
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# One character that is unsafe to print, such as the escape that starts a terminal's colour code.
_CONTROL_CHARACTER = re.compile(
    "["
    r"\x00-\x1f\x7f-\x9f"  # control characters, among them newline and escape
    r"\u2028-\u202e\u2066-\u2069"  # those that break a line, or reorder its characters
    r"\ud800-\udfff"  # halves of surrogate pairs, which UTF-8 cannot encode
    r"\ufffe\uffff"  # those that XML forbids, and so an SVG picture does too
    "]"
)

# These two limits keep a message to a few lines.
_MAX_VALUE_LENGTH = 60
_MAX_COLUMNS_SHOWN = 8


def printable(text: object) -> str:
    """Return the text with its control characters escaped, so that no terminal obeys them."""
    return _CONTROL_CHARACTER.sub(_escaped, str(text))


def _escaped(match: re.Match[str]) -> str:
    """Return the matched character as Python's repr writes it, without the quotes."""
    return repr(match[0])[1:-1]


def listing(values: Iterable[object], most: int = 5) -> str:
    """Return at most `most` of the values for a message, as in "'a', 'b' and 3 more"."""
    values = list(values)
    shown = ", ".join(repr(value)[:_MAX_VALUE_LENGTH] for value in values[:most])
    if len(values) > most:
        return f"{shown} and {len(values) - most:,} more"
    return shown


def no_such_column(name: str, names: Iterable[object]) -> ValueError:
    """Return the error for a column that is not among `names`, with a hint at what was meant."""
    by_folded_name = {str(other).casefold(): other for other in names}
    closest = difflib.get_close_matches(name.casefold(), by_folded_name, n=1)

    if "~" in name:
        hint = "If that is a formula, pass it as formula=."
    elif closest:
        hint = f"Did you mean {by_folded_name[closest[0]]!r}?"
    else:
        hint = f"The table has {listing(by_folded_name.values(), _MAX_COLUMNS_SHOWN)}."
    return ValueError(f"The column {name!r} is missing from the table. {hint}")


@contextmanager
def replacing(path: str | os.PathLike) -> Iterator[pathlib.Path]:
    """Yield a temporary path to write to, which replaces `path` only if the block succeeds.

    A failure or an interrupt therefore never leaves half a file in the place of a good one.
    """
    path = pathlib.Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {str(path.parent)!r} does not exist. Create it first.")
    if path.exists() and not path.is_file():
        raise ValueError(f"{str(path)!r} is not a regular file. Name a file to write.")

    # A rename is atomic only within one file system, so the temporary file is in the same folder.
    temporary = path.with_name(f".{secrets.token_hex(6)}{path.suffix}")
    try:
        yield temporary
        with open(temporary, "rb+") as written:
            os.fsync(written.fileno())
        if path.exists():
            temporary.chmod(path.stat().st_mode)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
