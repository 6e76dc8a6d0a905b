"""The words of a message that differ between Python and the command line.

The same check serves both kinds of user, but one should be told to pass `cv='loo'` and the other
`--folds loo`. So the code that builds a message calls these functions for such words. Translating
the finished message would be unsafe, since it may quote the user's own column names and values.

The wording is Python's, except inside `for_the_command_line`, which `__main__.py` enters.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_on_command_line: ContextVar[bool] = ContextVar("command_line", default=False)

# The flags that are not named after their Python parameters.
_FLAG_NAMES = {"cv": "folds"}

# What a user of the command line calls the arguments of a fit.
_ARGUMENT_NAMES = {
    "X": "the table",
    "y": "the target",
    "weights": "the --weights column",
    "lam": "--lam",
}


@contextmanager
def for_the_command_line() -> Iterator[None]:
    """Word the messages that are built inside this block for a user of the command line."""
    token = _on_command_line.set(True)
    try:
        yield
    finally:
        _on_command_line.reset(token)


def either(python: str, command_line: str) -> str:
    """Return whichever of the two texts suits the current user."""
    return command_line if _on_command_line.get() else python


def option(name: str, value: str | bool | None = None) -> str:
    """Return a parameter as the user would type it, with its value if one is given.

    >>> option("cv", "loo")
    "cv='loo'"
    >>> with for_the_command_line():
    ...     option("cv", "loo")
    '--folds loo'
    """
    flag = "--" + _FLAG_NAMES.get(name, name).replace("_", "-")
    if value is None:
        return either(name, flag)
    if value is True:
        return either(f"{name}=True", flag)
    return either(f"{name}={value!r}", f"{flag} {value}")


def argument(name: str) -> str:
    """Return the user's name for an argument of a fit, such as "y" or "the target"."""
    return either(name, _ARGUMENT_NAMES.get(name, name))


def row(index: int) -> str:
    """Return the user's name for a row. Python counts rows from 0, and the command line from 1."""
    return either(f"row {index}", f"data row {index + 1}")
