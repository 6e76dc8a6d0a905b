"""Make Ctrl-C end a command with status 130 and no traceback, whatever code it interrupts.

Python turns Ctrl-C into a KeyboardInterrupt, but that exception can be lost in two ways:

- A library may catch it and raise an error of its own, as DuckDB does during a query. So the signal
  itself is recorded, and KeyboardInterrupt is raised again at the end.
- If it is raised inside a finalizer (`__del__`), Python prints it and carries on. So in that case
  the signal is sent again a moment later.

`__main__.py` runs each command inside `ended_by_ctrl_c`, and catches the KeyboardInterrupt.
"""

import _thread
import atexit
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# By the shells' convention, a process that a signal ends has the status 128 plus its number.
INTERRUPTED = 128 + signal.SIGINT

# This is long enough for a finalizer to end, and too short for a person to notice.
_RETRY_SECONDS = 0.01


def _may_handle_ctrl_c() -> bool:
    """Return whether a handler can be installed without overriding the caller's wishes.

    Only the main thread can install one. And the caller may have taken charge of the signal, as a
    shell does when it makes a background job ignore Ctrl-C.
    """
    if threading.current_thread() is not threading.main_thread():
        return False
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler


@contextmanager
def ended_by_ctrl_c() -> Iterator[None]:
    """Ensure that the block ends in a KeyboardInterrupt if Ctrl-C is pressed while it runs."""
    if not _may_handle_ctrl_c():
        yield
        return

    pressed = threading.Event()
    retries: list[threading.Timer] = []
    previous_hook = sys.unraisablehook

    def on_signal(number: int, frame: FrameType | None) -> None:
        pressed.set()
        raise KeyboardInterrupt

    def on_error_in_finalizer(unraisable: "sys.UnraisableHookArgs") -> None:
        if not pressed.is_set():
            previous_hook(unraisable)
        elif isinstance(unraisable.exc_value, KeyboardInterrupt):
            retry = threading.Timer(_RETRY_SECONDS, _thread.interrupt_main)
            retries.append(retry)
            retry.start()

    sys.unraisablehook = on_error_in_finalizer
    signal.signal(signal.SIGINT, on_signal)
    try:
        yield
    finally:
        for retry in retries:
            retry.cancel()

        # Once Python is exiting, Ctrl-C could only interrupt the removal of temporary files.
        atexit.register(signal.signal, signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = previous_hook

        if pressed.is_set():
            raise KeyboardInterrupt
