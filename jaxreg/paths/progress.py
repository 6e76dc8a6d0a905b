"""How the solvers report finished fits, without knowing of any progress bar.

A solver calls `listener.get()(count)` whenever it has finished `count` fits. By default that does
nothing. `workflows/progress.py` sets a listener for the length of a call that shows its progress.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


def _ignore(count: int) -> None:
    """Do nothing with a count of finished fits."""


# A context variable keeps the counts of calls in different threads apart.
listener: ContextVar[Callable[[int], None]] = ContextVar("listener", default=_ignore)


@contextmanager
def uncounted() -> Iterator[Callable[[int], None]]:
    """Ignore the solvers' reports inside the block, and yield the listener that was in place.

    The caller can then count in its own units, such as draws, or not count at all.
    """
    outer_listener = listener.get()
    token = listener.set(_ignore)
    try:
        yield outer_listener
    finally:
        listener.reset(token)
