"""The entry point of the `jaxreg` command, and of `python -m jaxreg`.

It runs the commands in `cli/app.py`. Each warning, and each error that a user can put right, is
printed as one line on stderr. Any other exception is a bug, and keeps its traceback.
"""

import io
import sys
import warnings

from jaxreg.cli.interrupts import INTERRUPTED, ended_by_ctrl_c
from jaxreg.extras import require
from jaxreg.tables.text import printable
from jaxreg.wording import for_the_command_line

# Exit statuses.
_FAILED = 1  # The data or the fit has an error.
_BAD_USAGE = 2  # The command itself has a mistake, such as an unknown option.


class _Messages:
    """A printer of errors and warnings, which puts each on one line and never repeats a line."""

    def __init__(self) -> None:
        self._printed: set[str] = set()

    def error(self, message: str) -> None:
        self._print("error", message)

    def warning(self, message: Warning | str, *_: object, **__: object) -> None:
        """Stand in for `warnings.showwarning`, ignoring the category and the place in the code."""
        self._print("warning", str(message))

    def _print(self, kind: str, message: str) -> None:
        one_line = " ".join(message.splitlines())
        line = f"{kind}: {printable(one_line)}"
        if line not in self._printed:
            self._printed.add(line)
            print(line, file=sys.stderr)


def _run_command() -> int | None:
    """Run the command in `sys.argv`, and return its exit status. None means success."""
    with ended_by_ctrl_c():
        require("typer", "cli")
        from jaxreg.cli.app import app

        # Outside its standalone mode, typer raises its errors and leaves the printing to `main`.
        return app(prog_name="jaxreg", standalone_mode=False)


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A column's name may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")

    messages = _Messages()
    with warnings.catch_warnings(), for_the_command_line():
        warnings.showwarning = messages.warning
        try:
            sys.exit(_run_command())
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)
        except (ValueError, OSError, ImportError, MemoryError) as error:
            # A MemoryError often has no text.
            messages.error(str(error) or "Out of memory. Try --stream.")
            sys.exit(_FAILED)
        except Exception as error:
            # typer may not be installed, so its usage errors are known by this method of theirs.
            if not hasattr(error, "format_message"):
                raise
            messages.error(f"{error.format_message()} See jaxreg --help.")
            sys.exit(_BAD_USAGE)


if __name__ == "__main__":
    main()
