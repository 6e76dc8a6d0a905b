"""Who is told of progress."""

from collections.abc import Callable
from contextvars import ContextVar

# Called with the number of fits that have just finished; 0 means that work goes on.
listener: ContextVar[Callable[[int], None]] = ContextVar("listener", default=lambda fits: None)
