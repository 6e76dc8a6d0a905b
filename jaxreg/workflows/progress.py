"""A progress bar that appears on a terminal once work has run for a while.

The workflows and the command line wrap their work in `with progress() as bar`. The solvers know
nothing of the bar. They report finished fits to the `listener` of `paths/progress.py`, which this
module connects to it. Nothing is shown unless stderr is a terminal and `rich` is installed.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from threading import Timer
from typing import TYPE_CHECKING

from jaxreg.paths.progress import listener

if TYPE_CHECKING:
    from rich.progress import Progress

# Work that ends sooner shows no bar, which would only flicker.
_DELAY_SECONDS = 2.0


class Bar:
    """A count of finished fits or rows. The caller sets `total` once that is known."""

    def __init__(self, activity: str) -> None:
        self.total: int | None = None
        self._activity = activity
        self._done = 0
        self._display: Progress | None = None

    def advance(self, count: int) -> None:
        """Count that many more fits or rows as finished."""
        self._done += count
        if self._display is not None:
            task = self._display.task_ids[0]
            self._display.update(task, completed=self._done, total=self._total_to_show())

    def _total_to_show(self) -> int | None:
        """Return the total, or None where a percentage of it would tell the user nothing."""
        if self.total is None or self.total <= 1 or self._done >= self.total:
            return None
        return self.total

    def show(self) -> None:
        from rich.console import Console
        from rich.progress import Progress

        display = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
        display.add_task(self._activity, total=None)
        display.start()
        self._display = display
        # This draws what was counted before the bar appeared.
        self.advance(0)

    def hide(self) -> None:
        if self._display is not None:
            self._display.stop()


def _can_show() -> bool:
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    return on_terminal and find_spec("rich") is not None


@contextmanager
def progress(activity: str = "Fitting") -> Iterator[Bar]:
    """Yield a bar that is labelled with `activity`, and remove it when the block ends."""
    bar = Bar(activity)
    if not _can_show():
        yield bar
        return

    # A timer's thread shows the bar, so that it appears even in the middle of one long step.
    timer = Timer(_DELAY_SECONDS, bar.show)
    token = listener.set(bar.advance)
    timer.start()
    try:
        yield bar
    finally:
        timer.cancel()
        # The timer may be showing the bar just now, and must finish before the bar is hidden.
        timer.join()
        bar.hide()
        listener.reset(token)
