"""Who is told of progress."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Called with the number of fits that have just finished; 0 means that work goes on.
listener: ContextVar[Callable[[int], None]] = ContextVar("listener", default=lambda fits: None)


@contextmanager
def uncounted() -> Iterator[Callable[[int], None]]:
    """Solvers only keep the bar moving. The caller counts, with the function that it is given."""
    count = listener.get()
    token = listener.set(lambda _: count(0))
    try:
        yield count
    finally:
        listener.reset(token)
