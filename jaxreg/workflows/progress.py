"""A progress bar that appears once work has run for a while on a terminal."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from jaxreg.paths.progress import listener

if TYPE_CHECKING:
    from rich.progress import Progress

_PATIENCE = 2.0  # seconds


class Bar:
    """Counts finished fits. `total` is set once it is known."""

    def __init__(self, stack: ExitStack) -> None:
        self.total: int | None = None
        self._stack, self._done, self._since = stack, 0, time.monotonic()
        self._shown: Progress | None = None

    def advance(self, fits: int) -> None:
        self._done += fits
        if self._shown is None and time.monotonic() - self._since > _PATIENCE:
            from rich.console import Console
            from rich.progress import Progress

            display = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._shown = self._stack.enter_context(display)
            self._shown.add_task("Fitting")
        if self._shown is not None:
            total = self.total if self.total and self._done < self.total > 1 else None
            self._shown.update(self._shown.task_ids[0], completed=self._done, total=total)


@contextmanager
def progress() -> Iterator[Bar]:
    with ExitStack() as stack:
        bar = Bar(stack)
        if sys.stderr is not None and sys.stderr.isatty() and find_spec("rich"):
            stack.callback(listener.reset, listener.set(bar.advance))
        yield bar
