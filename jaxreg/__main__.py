"""`python -m jaxreg`, and the `jaxreg` command."""

import io
import sys
import warnings

from jaxreg.extras import require
from jaxreg.tables.text import printable
from jaxreg.wording import for_the_command_line


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal lacks is spelled out
        sys.stdout.reconfigure(errors="backslashreplace")
    said: set[str] = set()

    def say(message: object, *_: object, kind: str = "warning", **__: object) -> None:
        line = f"{kind}: {printable(' '.join(str(message).splitlines()))}"
        if line not in said:
            said.add(line)
            print(line, file=sys.stderr)

    try:
        typer = require("typer", "cli")
    except ImportError as error:
        sys.exit(f"error: {error}")
    from jaxreg.cli.app import app

    with warnings.catch_warnings(), for_the_command_line():
        warnings.showwarning = say
        try:
            sys.exit(app(prog_name="jaxreg", standalone_mode=False))
        except (KeyboardInterrupt, typer.Abort):
            sys.exit(130)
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
