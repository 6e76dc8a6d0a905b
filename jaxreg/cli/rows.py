"""SQL conditions that tell a file's rows of data from its footnotes and section titles.

The callers set the other rows aside before they infer the columns' types. Otherwise one footnote,
such as "Source: our survey", would turn a column of numbers into text.

`fit` and `score` keep the rows that have a target. `predict` has no target to go by, so it keeps
the rows that hold anything like data. docs/details/command-line.md gives these rules for users.
"""

from collections.abc import Collection, Mapping

from jaxreg.tables.files.footnotes import NOTE_MARK
from jaxreg.tables.files.sql import as_code, literal, quoted
from jaxreg.tables.files.table_file import TableFile
from jaxreg.tables.labels import appearance, code_of
from jaxreg.tables.survey import MONTH

# These patterns are for DuckDB, in which \pL matches a letter and \PL anything else.
# Beside its digits, a number, date or time may have any character that is no letter, and these few
# words. The letters e, t and z are those in "1e5" and "2024-01-31T12:00Z".
_BESIDE_DIGITS = rf"(\PL|{MONTH}|[ap]m|utc|days?|[etz])*"
_SHORT_UNIT = r"\pL{0,3}"
# A "quantity" is a number, a date, a time or a truth value.
_QUANTITY = rf"{_BESIDE_DIGITS}\d{_BESIDE_DIGITS}{_SHORT_UNIT}|true|false|-?inf"
# A note has a letter or a run of dashes, as a ruled line has.
_PROSE = r"\pL|--"


def _has_quantity(columns: Collection[str]) -> str:
    """Return SQL for whether any of those cells of a row is a quantity."""
    # A pattern for each column would be slow to compile, so the cells become the lines of one
    # text. The flags ignore case, and make ^ and $ match at the ends of each line.
    cells = ", ".join(f"{quoted(name)}::VARCHAR" for name in columns)
    pattern = literal(rf"(?im)^ *({_QUANTITY}) *$")
    return f"regexp_matches(concat_ws(chr(10), {cells}), {pattern})"


def _is_among(sql: str, labels: Collection[str]) -> str:
    """Return SQL for whether the value of `sql` is one of the labels."""
    if not labels:
        return "false"  # SQL has no empty list for IN.
    listed = ", ".join(literal(label) for label in labels)
    return f"{sql} IN ({listed})"


def has_target(file: TableFile, target: str, is_label: bool) -> str:
    """Return SQL for whether a row has a value in the column `target`.

    If `is_label` is true, a word such as NA is a class, and not a missing value.
    """
    value = file.spelling.text(target) if is_label else file.spelling.value(target)
    is_present = f"{value} IS NOT NULL"

    # A note lands in the first column, so only there can it be mistaken for a target.
    first_column, *other_columns = file.types
    if target != first_column or not other_columns:
        return is_present

    is_prose = f"regexp_matches({value}, '{_PROSE}') AND NOT {_has_quantity([target])}"
    [has_prose] = file.aggregate(f"bool_or({is_prose})")
    if not has_prose:
        return is_present

    notes = _notes(file, value, is_prose, other_columns)
    return f"({is_present} AND NOT {_is_among(value, notes)})"


def _notes(file: TableFile, value: str, is_prose: str, other_columns: list[str]) -> set[str]:
    """Return the texts in the first column that are notes. `value` is SQL for that column.

    A note stands alone in its row. But if the same text also begins a row with other cells filled,
    it is a class label, and the lone one is a row whose features are all missing.
    """
    is_alone = file.lacks(other_columns)
    [lone_texts] = file.aggregate(f"list(DISTINCT {value}) FILTER ({is_alone} AND {is_prose})")
    candidates = set(lone_texts or [])
    if not candidates:
        return candidates

    begins_fuller_row = f"{_is_among(value, candidates)} AND NOT {is_alone}"
    [class_labels] = file.aggregate(f"list(DISTINCT {value}) FILTER ({begins_fuller_row})")
    return candidates - set(class_labels or [])


def has_data(file: TableFile, levels: Mapping[str, list[str | None] | None]) -> str:
    """Return SQL for whether a row holds data that a model can predict from.

    `levels` maps each of the model's columns to its levels, or to None if it is not a category.
    A level of None stands for the missing values. A row holds data if it has a quantity in any
    column, or a label that the model knows.
    """
    categories = {name: known for name, known in levels.items() if known is not None}

    signs_of_data = [_has_quantity(file.types)]
    for name, known in categories.items():
        text = file.spelling.text(name)
        labels = [level for level in known if level]
        normalized_labels = {code_of(appearance(label)) for label in labels}
        signs_of_data.append(_is_among(text, labels))
        # A label also counts if it differs in letter case, or as 1.0 differs from 1.
        signs_of_data.append(_is_among(as_code(f"lower({text})"), normalized_labels))

    # If the model has only categories, a true row of data may hold nothing but new labels.
    if len(categories) == len(levels):
        signs_of_data.append(_has_all_labels(file, categories))

    # CASE turns NULL into false, so that the condition can be negated.
    return f"(CASE WHEN {' OR '.join(signs_of_data)} THEN true ELSE false END)"


def _has_all_labels(file: TableFile, columns: Collection[str]) -> str:
    """Return SQL for whether each of those cells has a label that is not marked as a note."""
    if not columns:
        return f"(NOT {file.blank})"
    # For an empty cell the test is NULL, which counts as false.
    note_mark = literal(NOTE_MARK)
    tests = (f"NOT regexp_matches({file.spelling.text(name)}, {note_mark})" for name in columns)
    return f"({' AND '.join(tests)})"
