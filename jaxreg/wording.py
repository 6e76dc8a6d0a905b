"""How a message names a parameter, a row or the target: as in Python, or as on the command line.

A message asks here as it is made, so no text, and least of all a user's own, is ever rewritten.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_command_line: ContextVar[bool] = ContextVar("command_line", default=False)
_FLAGS = {"cv": "folds"}  # the others are named as their parameters are


@contextmanager
def for_the_command_line() -> Iterator[None]:
    token = _command_line.set(True)
    try:
        yield
    finally:
        _command_line.reset(token)


def either(python: str, command_line: str) -> str:
    """For a cure that differs in more than a name."""
    return command_line if _command_line.get() else python


def option(name: str, value: str | bool | None = None) -> str:
    """A parameter, with a value if one is given.

    >>> option("cv", "loo")
    "cv='loo'"
    >>> with for_the_command_line():
    ...     option("cv", "loo")
    '--folds loo'
    """
    flag = "--" + _FLAGS.get(name, name).replace("_", "-")
    if value is None:
        return either(name, flag)
    return either(f"{name}={value!r}", flag if value is True else f"{flag} {value}")


def argument(name: str) -> str:
    """What holds a bad value."""
    columns = {"y": "the target", "X": "the table", "weights": "the --weights column"}
    return either(name, columns.get(name, option(name) if name == "lam" else name))


def row(index: int) -> str:
    """Rows are counted from 0 in Python, and from 1 by everyone else."""
    return either(f"row {index}", f"data row {index + 1}")
