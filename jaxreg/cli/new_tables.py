"""Read a file of new rows in the way that a model's training file was read.

`predict` and `score` use this. A column's type comes from the model and is not inferred afresh,
since a few new rows could suggest another type. The model also remembers the training file's
`Spelling`: its marks for missing values, its decimal mark, its date formats and its units.

The functions here pass around `kinds`, a dict from the model's name for each column to its kind:

    "category"            The column is read as text.
    "any"                 The cells decide the column's type.
    "number" or "date"    The column must not be text.
"""

from types import SimpleNamespace

from jaxreg.cli.reading import open_table
from jaxreg.cli.rows import has_data
from jaxreg.model.model import Model
from jaxreg.tables.files import workbooks
from jaxreg.tables.files.cells import Spelling
from jaxreg.tables.files.table_file import TableFile


def needed_columns(model: Model) -> dict[str, str]:
    """Return the kind of each column that a prediction needs."""
    context = model._context
    # Each of these is a column's name, True if the fit was given values, or False if it had none.
    offset_origins = (context.roles.exposure, context.roles.offset)
    if context.schema is None or True in offset_origins:
        raise ValueError(
            "This model was fitted in Python to arrays, or with an offset or exposure that was not "
            "a column, so its inputs cannot be found in a file. Use it in Python."
        )

    kinds: dict[str, str] = {column.name: column.kind for column in context.schema.columns}
    for origin in offset_origins:
        if isinstance(origin, str):
            kinds[origin] = "number"
    return kinds


def rows_to_predict(model: Model, file: TableFile) -> str:
    """Return SQL for whether a row holds data, and is not a footnote, a title or an empty row."""
    schema = model._context.schema
    columns = schema.columns if schema else []
    levels = {file.find(column.name): column.levels for column in columns}
    return has_data(file, levels)


def _training_spelling(model: Model) -> Spelling:
    """Return the training file's spelling, or the default one for a model fitted in Python."""
    return model._context.notes.spelling or Spelling()


def open_new_table(model: Model, options: SimpleNamespace, expected_column: str) -> TableFile:
    """Open `options.file`. --na adds to the model's marks, and --decimal overrides its mark."""
    training = _training_spelling(model)
    spelling = Spelling(
        na=[*training.na, *(options.na or [])],
        decimal=options.decimal or training.decimal,
        date_format=options.date_format,
    )
    return open_table(options, spelling, expected_column)


def sql_for_columns(model: Model, file: TableFile, kinds: dict[str, str]) -> dict[str, str]:
    """Return the SQL that reads each column in `kinds`, under the model's name for the column."""
    training = _training_spelling(model)
    name_in_file = {name: file.find(name) for name in kinds}
    file_names = list(name_in_file.values())
    file.check_unrepeated(file_names, known=[*file_names, *training.renamed])

    # A few new dates may not show whether the day or the month comes first.
    file.spelling.dates = {
        name_in_file[name]: pattern for name, pattern in training.dates.items() if name in kinds
    }

    labels = []
    numbers = []
    for name, kind in kinds.items():
        if kind == "category":
            labels.append(name_in_file[name])
        elif kind != "any":
            numbers.append(name_in_file[name])
    sql = file.typed(file_names, labels, numbers)

    # Typing the columns has also found their units.
    for name in kinds:
        training_unit = training.units.get(name, "")
        new_unit = file.spelling.units.get(name_in_file[name], "")
        _check_units_agree(file, name, training_unit, new_unit)
    return {name: sql[name_in_file[name]] for name in kinds}


def _check_units_agree(file: TableFile, name: str, training_unit: str, new_unit: str) -> None:
    """Raise an error if a column's unit has changed. A unit is a currency, "%", or "" for none."""
    if training_unit == new_unit:
        return

    # A bare number is very likely in the other file's currency. But beside percentages, a bare 5
    # could mean either 5% or 500%.
    one_is_bare = not training_unit or not new_unit
    if one_is_bare and "%" not in (training_unit, new_unit):
        return

    cure = "Write it as it was in the training file."
    if training_unit == "%" and file.path.suffix.lower() in workbooks.SUFFIXES:
        cure = "A stored number does not say whether it is a share. Save the sheet as CSV."
    raise ValueError(
        f"The column {name!r} has {new_unit or 'no unit'} here, but had "
        f"{training_unit or 'no unit'} in training. {cure}"
    )
