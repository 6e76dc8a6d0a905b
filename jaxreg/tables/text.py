"""Users' text on its way out: to a terminal, a message or a file."""

import difflib
import os
import pathlib
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# With those that break a line or reorder it, halves of surrogate pairs, and what XML forbids.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: object) -> str:
    """With control characters spelled out, so that a terminal shows them instead of obeying."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], str(text))


def listing(values: Iterable[object], most: int = 5) -> str:
    values = list(values)
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(repr(value)[:60] for value in values[:most]) + more


def no_such_column(name: str, names: Iterable[object]) -> ValueError:
    known = {str(other).casefold(): other for other in names}
    close = difflib.get_close_matches(name.casefold(), known, 1)
    hint = (
        f"Did you mean {known[close[0]]!r}?"
        if close
        else f"There are {listing(known.values(), 8)}."
    )
    hint = "If that is a formula, pass it as formula=." if "~" in name else hint
    return ValueError(f"The column {name!r} is missing. {hint}")


@contextmanager
def replacing(path: str | os.PathLike) -> Iterator[pathlib.Path]:
    """A temporary path beside `path`, which takes its place only if the block succeeds."""
    path = pathlib.Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {str(path.parent)!r} does not exist. Create it first.")
    if path.exists() and not path.is_file():
        raise ValueError(f"{str(path)!r} is not a regular file. Name a file to write.")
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
