"""`python -m jaxreg`, and the `jaxreg` command."""

import io
import sys
import warnings

from jaxreg.cli.interrupts import INTERRUPTED, ended_by_ctrl_c
from jaxreg.extras import require
from jaxreg.tables.text import printable
from jaxreg.wording import for_the_command_line


def _run() -> int | None:
    """The exit status of the command."""
    with ended_by_ctrl_c():
        require("typer", "cli")
        from jaxreg.cli.app import app

        return app(prog_name="jaxreg", standalone_mode=False)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal lacks is spelled out
        sys.stdout.reconfigure(errors="backslashreplace")
    said: set[str] = set()

    def say(message: object, *_: object, kind: str = "warning", **__: object) -> None:
        line = f"{kind}: {printable(' '.join(str(message).splitlines()))}"
        if line not in said:
            said.add(line)
            print(line, file=sys.stderr)

    with warnings.catch_warnings(), for_the_command_line():
        warnings.showwarning = say
        try:
            sys.exit(_run())
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)
        except (ValueError, OSError, ImportError, MemoryError) as error:
            say(str(error) or "Out of memory. Try --stream.", kind="error")
            sys.exit(1)
        except Exception as error:
            if not hasattr(error, "format_message"):  # typer's errors of usage have it
                raise
            say(f"{error.format_message()} See jaxreg --help.", kind="error")
            sys.exit(2)


if __name__ == "__main__":
    main()
