"""Ctrl-C ends a command with status 130 and no traceback, wherever it arrives."""

import _thread
import atexit
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

INTERRUPTED = 128 + signal.SIGINT  # the status that a shell gives
_RETRY_SECONDS = 0.01  # long enough for a finalizer to have ended


@contextmanager
def ended_by_ctrl_c() -> Iterator[None]:
    """The signal itself is noted, since libraries turn KeyboardInterrupt into their own errors."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield  # The caller has taken charge of the signal, as a shell does for a background job.
        return
    pressed = threading.Event()
    retries: list[threading.Timer] = []
    usual_hook = sys.unraisablehook

    def on_signal(number: int, frame: FrameType | None) -> None:
        pressed.set()
        raise KeyboardInterrupt

    def on_lost_exception(lost: "sys.UnraisableHookArgs") -> None:
        """Python prints and then ignores what is raised in a finalizer, so it is raised again."""
        if not pressed.is_set():
            usual_hook(lost)
        elif isinstance(lost.exc_value, KeyboardInterrupt):
            retries.append(threading.Timer(_RETRY_SECONDS, _thread.interrupt_main))
            retries[-1].start()

    sys.unraisablehook = on_lost_exception
    signal.signal(signal.SIGINT, on_signal)
    try:
        yield
    finally:
        for retry in retries:
            retry.cancel()
        # Once Python is exiting, all that is left to interrupt is the removal of temporary files.
        atexit.register(signal.signal, signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = usual_hook
        if pressed.is_set():
            raise KeyboardInterrupt
