"""Who is told of progress."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Called with the number of fits that have just finished.
listener: ContextVar[Callable[[int], None]] = ContextVar("listener", default=lambda fits: None)


@contextmanager
def uncounted() -> Iterator[Callable[[int], None]]:
    """Solvers are not heard. The caller counts, with the function that it is given."""
    count = listener.get()
    token = listener.set(lambda _: None)
    try:
        yield count
    finally:
        listener.reset(token)
