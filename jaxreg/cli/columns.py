"""Give each column of a training file its role and its type.

Options such as --target and --weights name the columns that have special roles. Every other column
is a feature, unless it is dropped, is empty, holds row labels, or is not in the formula.
`training_table.py` calls `read_columns`, and goes on to choose the rows.
"""

import re
from dataclasses import dataclass
from types import SimpleNamespace

from jaxreg.cli.formulas import FormulaColumns
from jaxreg.cli.reading import MAX_LISTED, named_columns, open_table, parse_event
from jaxreg.cli.rows import has_target
from jaxreg.tables.files.cells import Spelling
from jaxreg.tables.files.sql import as_code, literal
from jaxreg.tables.files.table_file import TableFile
from jaxreg.tables.text import listing

# pandas and R save their row labels as a first column with no name, which is read as "column0".
# In a Parquet file, pandas calls it "__index_level_0__".
_ROW_LABELS = r"column0+|__index_level_\d+__"

# Values of the event column that may mark a missing value: "unknown", or text such as "?" that has
# no letter (\pL, in DuckDB's patterns) and no digit (\pN).
_UNKNOWN_EVENT = r"[^\pL\pN]+|unknown"


@dataclass(frozen=True, kw_only=True)
class RoleColumns:
    """The file's name for the column in each special role, or None if no column has that role."""

    target: str
    weights: str | None
    exposure: str | None
    groups: str | None
    event: str | None
    strata: str | None
    entry: str | None

    def besides_target(self) -> list[str]:
        """Return the columns that have any role but the target's."""
        return _given(self.weights, self.exposure, self.groups, self.event, self.strata, self.entry)


@dataclass(frozen=True, kw_only=True)
class Columns:
    """What each column of a training file is. Columns go by the names that the file gives them.

    Attributes:
        roles: The columns with special roles.
        event_value: The value that means that the event happened, from --event COLUMN=VALUE.
        features: The columns that make up X.
        sql: The SQL for each column that is fetched. `TrainingTable` edits it to merge spellings.
        group_sql: The SQL for the --groups column as labels, if there is one. It is kept apart
            from `sql`, since a formula may also use that column as a number.
        categorical: The columns that were passed to --categorical.
        declared_levels: The levels, in order, of each column that a Parquet file stores as a
            category. It also holds the other `categorical` columns, with no levels.
        target_is_plain_text: Whether the target is text and was not passed to --categorical. A
            word such as NA is then a missing value.
        formula: The columns in --formula, if one was given.
        formula_names: The formula's name for each column that it uses.
        ignored_as_empty: The columns that are left out because they hold no values.
        ignored_as_row_labels: The columns that are left out because they label the rows.
    """

    roles: RoleColumns
    event_value: str | None
    features: list[str]
    sql: dict[str, str]
    group_sql: dict[str, str]
    categorical: list[str]
    declared_levels: dict[str, list[str]]
    target_is_plain_text: bool
    formula: FormulaColumns | None
    formula_names: dict[str, str]
    ignored_as_empty: list[str]
    ignored_as_row_labels: list[str]


def read_columns(options: SimpleNamespace) -> tuple[TableFile, Columns]:
    """Open the training file, set aside its rows that have no target, and describe its columns."""
    spelling = Spelling(options.na or [], options.decimal, options.date_format)

    formula = None
    if options.formula is not None:
        formula = FormulaColumns.of(options.formula)
        target, event = formula.target_and_event(options.target, options.event)
    elif options.target is not None:
        target = options.target
        event = options.event
    else:
        raise ValueError("Name the column to predict, by --target or in a --formula.")

    file = open_table(options, spelling, expected_column=target)
    spelling.renamed = list(file.renamed)
    event, event_value = parse_event(event, file.types)
    roles = _find_roles(file, options, target, event)
    return file, _describe_columns(file, options, roles, event_value, formula)


def _given(*names: str | None) -> list[str]:
    """Return the names that are not None or empty."""
    return [name for name in names if name]


def _find_roles(
    file: TableFile, options: SimpleNamespace, target: str, event: str | None
) -> RoleColumns:
    """Return the file's names for the columns that the user gave special roles."""

    def find_if_given(name: str | None) -> str | None:
        return file.find(name) if name else name

    roles = RoleColumns(
        target=file.find(target),
        weights=find_if_given(options.weights),
        exposure=find_if_given(options.exposure),
        groups=find_if_given(options.groups),
        event=find_if_given(event),
        strata=find_if_given(options.strata),
        entry=find_if_given(options.entry),
    )
    if roles.target in roles.besides_target():
        raise ValueError(
            f"The target {roles.target!r} cannot also be the column of another option."
        )
    return roles


def _describe_columns(
    file: TableFile,
    options: SimpleNamespace,
    roles: RoleColumns,
    event_value: str | None,
    formula: FormulaColumns | None,
) -> Columns:
    """Choose the features, and find the SQL that gives each column its type."""
    dropped = named_columns(file, options.drop)
    categorical = named_columns(file, options.categorical)
    with_roles = [roles.target, *roles.besides_target()]
    file.check_unrepeated(with_roles, known=dropped)

    # Footnotes must be set aside before the cells decide the columns' types.
    target_is_categorical = roles.target in categorical
    file.keep_rows(has_target(file, roles.target, is_label=target_is_categorical))

    declared_levels: dict[str, list[str]] = {name: [] for name in categorical}
    declared_levels.update(file.declared_levels())

    # The candidates are the columns that will be features unless they turn out to be empty.
    unassigned = [name for name in file.types if name not in with_roles and name not in dropped]
    row_labels = [
        name for name in unassigned if re.fullmatch(_ROW_LABELS, name) and name not in categorical
    ]
    candidates = [name for name in unassigned if name not in row_labels]
    formula_names = {}
    if formula is not None:
        formula_names = _formula_names(file, formula, dropped)
        named = [name for name in formula_names if name not in (roles.target, roles.event)]
        from_dot = candidates if formula.has_dot else []
        candidates = list(dict.fromkeys([*from_dot, *named]))

    sql = _typed_sql(file, roles, candidates, categorical, formula)
    if roles.event:
        sql[roles.event] = _event_sql(file, roles.event, event_value)
    group_sql = {name: as_code(file.spelling.text(name)) for name in _given(roles.groups)}

    # The formula could not be evaluated without a column that it names, even an empty one.
    empty = [name for name in candidates if name in file.empty and name not in formula_names]

    return Columns(
        roles=roles,
        event_value=event_value,
        features=[name for name in candidates if name not in empty],
        sql=sql,
        group_sql=group_sql,
        categorical=categorical,
        declared_levels=declared_levels,
        target_is_plain_text=file.is_text(sql[roles.target]) and not target_is_categorical,
        formula=formula,
        formula_names=formula_names,
        ignored_as_empty=empty,
        ignored_as_row_labels=row_labels,
    )


def _formula_names(file: TableFile, formula: FormulaColumns, dropped: list[str]) -> dict[str, str]:
    """Return a map from the file's name for each column in the formula to the formula's name."""
    names = {file.find(name): name for name in (*formula.targets, *formula.features)}
    for name in names:
        if name in dropped:
            raise ValueError(f"{name!r} is both in --formula and in --drop. Take it out of one.")
    file.check_unrepeated(names, known=dropped)
    return names


def _typed_sql(
    file: TableFile,
    roles: RoleColumns,
    features: list[str],
    categorical: list[str],
    formula: FormulaColumns | None,
) -> dict[str, str]:
    """Return the SQL for each column that the fit needs, apart from the event and the groups."""
    must_be_numbers = _given(roles.weights, roles.exposure, roles.entry)
    names = [roles.target, *must_be_numbers, *_given(roles.strata), *features]
    may_be_codes = [file.find(name) for name in formula.categorical] if formula else []
    return file.typed(names, labels=categorical, numbers=must_be_numbers, codes=may_be_codes)


def _event_sql(file: TableFile, column: str, event_value: str | None) -> str:
    """Return SQL for whether the event column equals `event_value`.

    If `event_value` is None, return SQL for the column's text in lower case. The fit then
    interprets values such as "1" and "yes".
    """
    text = as_code(f"lower({file.spelling.value(column)})")

    is_unknown = f"regexp_full_match({text}, '{_UNKNOWN_EVENT}')"
    [unknown] = file.aggregate(f"first({text}) FILTER ({is_unknown})")
    if unknown:
        raise ValueError(
            f"The event {column!r} holds {unknown!r}. To drop those rows, pass it to --na."
        )
    if event_value is None:
        return text

    is_event = f"{text} = {literal(event_value)}"
    [has_events] = file.aggregate(f"bool_or({is_event})")
    if not has_events:
        [commonest] = file.aggregate(f"approx_top_k({text}, {MAX_LISTED})")
        choices = listing(commonest or [], MAX_LISTED)
        raise ValueError(f"No {column!r} is {event_value!r}. Choose the event from {choices}.")
    return f"({is_event})"
