"""A file of new rows, read as the model's training file was."""

from types import SimpleNamespace

from jaxreg.cli.reading import opened
from jaxreg.cli.rows import has_data
from jaxreg.model.model import Model
from jaxreg.tables.files import workbooks
from jaxreg.tables.files.cells import Spelling
from jaxreg.tables.files.table_file import TableFile


def needed_columns(model: Model) -> dict[str, str]:
    """The kind of each column that a prediction needs."""
    context = model._context
    shifts = context.roles.exposure, context.roles.offset
    if context.schema is None or True in shifts:
        raise ValueError(
            "This model was fitted in Python to arrays, or to an offset or exposure that was no "
            "column. Use it there."
        )
    kinds = {column.name: column.kind for column in context.schema.columns}
    return kinds | {name: "number" for name in shifts if isinstance(name, str)}


def rows_to_predict(model: Model, file: TableFile) -> str:
    """SQL for whether a row holds data, and so is no footnote, section title or empty row."""
    schema = model._context.schema
    columns = schema.columns if schema else []
    return has_data(file, {file.find(column.name): column.levels for column in columns})


def opened_for(model: Model, options: SimpleNamespace, expected: str) -> TableFile:
    """`expected` is one name that the header should hold."""
    before = model._context.notes.spelling or Spelling()
    spelling = Spelling(
        [*before.na, *(options.na or [])], options.decimal or before.decimal, options.date_format
    )
    return opened(options, spelling, expected)


def typed_for(model: Model, file: TableFile, kinds: dict[str, str]) -> dict[str, str]:
    """SQL for the columns. Those of the kind "any" are as the file has them."""
    before = model._context.notes.spelling or Spelling()
    spelling = file.spelling
    found = {name: file.find(name) for name in kinds}
    file.check_unrepeated(found.values(), known=[*found.values(), *before.renamed])
    spelling.dates = {found[name]: form for name, form in before.dates.items() if name in found}
    labels = [found[name] for name, kind in kinds.items() if kind == "category"]
    numbers = [found[name] for name, kind in kinds.items() if kind not in ("category", "any")]
    sql = file.typed(found.values(), labels, numbers)
    for name in kinds:
        old, new = before.units.get(name, ""), spelling.units.get(found[name], "")
        # A bare number may well be in the currency, but could be a share or a percentage.
        if old != new and ((old and new) or "%" in (old, new)):
            cure = "Write it as it was then."
            if old == "%" and file.path.suffix.lower() in workbooks.SUFFIXES:
                cure = "A stored number does not say whether it is a share. Save the sheet as CSV."
            raise ValueError(
                f"The column {name!r} has {new or 'no unit'} here, but had {old or 'no unit'} in "
                f"training. {cure}"
            )
    return {name: sql[found[name]] for name in kinds}
