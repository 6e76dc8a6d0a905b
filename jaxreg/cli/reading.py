"""Open the user's file, and interpret the options that name its columns.

`fit`, `predict` and `score` all start here.
"""

from collections.abc import Iterable
from types import SimpleNamespace

from jaxreg.data.survival import check_event_name
from jaxreg.tables.files.cells import Spelling
from jaxreg.tables.files.staging import Layout
from jaxreg.tables.files.table_file import TableFile
from jaxreg.tables.labels import code_of

# The number of rows that are fetched at once by `predict` and `fit --stream`. Larger batches have
# less overhead but take more memory, and the exact value is a tuning choice.
BATCH_ROWS = 65_536

# A message lists at most this many columns or values, so that it stays readable.
MAX_LISTED = 8


def open_table(options: SimpleNamespace, spelling: Spelling, expected_column: str) -> TableFile:
    """Open `options.file`. Knowing one column's name helps the reader to find the header."""
    layout = Layout(
        skip=options.skip, header=options.header, sheet=options.sheet, encoding=options.encoding
    )
    return TableFile(options.file, spelling, layout, expected_column)


def named_columns(file: TableFile, option_values: list[str] | None) -> list[str]:
    """Return the file's names for the columns in an option such as `--drop a,b --drop c`."""
    known_names = {name.casefold() for name in file.types}
    names = []
    for value in option_values or []:
        # A column's name may itself contain a comma.
        if value.casefold() in known_names:
            names.append(value)
        else:
            names += value.split(",")
    return [file.find(name) for name in names]


def parse_event(text: str | None, columns: Iterable[str]) -> tuple[str | None, str | None]:
    """Split the text of --event, which is COLUMN or COLUMN=VALUE, into the column and the value.

    The value is returned in lower case, or is None if there is none. `columns` are the file's,
    whose names may themselves contain "=".
    """
    if not text:
        return text, None

    known_names = {name.casefold() for name in columns}
    if "=" not in text or text.casefold() in known_names:
        # In a column with a name such as "censored", 1 may well mean that there was no event. The
        # check takes the names of the time and the event, and looks only at the second.
        check_event_name(["time", text])
        return text, None

    column, _, value = text.partition("=")
    value = value.lstrip("=").strip()  # COLUMN==VALUE is accepted too.
    return column.strip(), code_of(value.lower())
