"""A progress bar that appears once work has run for a while on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from threading import Timer
from typing import TYPE_CHECKING

from jaxreg.paths.progress import listener

if TYPE_CHECKING:
    from rich.progress import Progress

_PATIENCE = 2.0  # seconds


class Bar:
    """Counts finished fits or rows. `total` is set once it is known."""

    def __init__(self, activity: str) -> None:
        self._activity = activity
        self.total: int | None = None
        self._done = 0
        self._shown: Progress | None = None

    def advance(self, count: int) -> None:
        self._done += count
        if self._shown is not None:
            total = self.total if self.total and self._done < self.total > 1 else None
            self._shown.update(self._shown.task_ids[0], completed=self._done, total=total)

    def show(self) -> None:
        from rich.console import Console
        from rich.progress import Progress

        display = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
        display.add_task(self._activity, total=None)
        display.start()
        self._shown = display
        self.advance(0)

    def hide(self) -> None:
        if self._shown is not None:
            self._shown.stop()


@contextmanager
def progress(activity: str = "Fitting") -> Iterator[Bar]:
    """A timer shows the bar, so that it also appears during one long step."""
    bar = Bar(activity)
    if not (sys.stderr is not None and sys.stderr.isatty() and find_spec("rich")):
        yield bar
        return
    timer, token = Timer(_PATIENCE, bar.show), listener.set(bar.advance)
    timer.start()
    try:
        yield bar
    finally:
        timer.cancel()
        timer.join()
        bar.hide()
        listener.reset(token)
