"""SQL for which of a file's rows are data. The others have no say in the types of the columns."""

from collections.abc import Collection, Mapping

from jaxreg.tables.files.footnotes import NOTE_MARK
from jaxreg.tables.files.sql import as_code, literal, quoted
from jaxreg.tables.files.table_file import TableFile
from jaxreg.tables.labels import appearance, code_of
from jaxreg.tables.survey import MONTH

# A number, date, time or truth value: digits, and no words but a date's or a short unit.
_FILLER = rf"(\PL|{MONTH}|[ap]m|utc|days?|[etz])*"
_QUANTITY = rf"{_FILLER}\d{_FILLER}\pL{{0,3}}|true|false|-?inf"


def _has_quantity(names: Collection[str]) -> str:
    """The cells are searched as one text, since a pattern for each column is slow to compile."""
    cells = ", ".join(f"{quoted(name)}::VARCHAR" for name in names)
    pattern = literal(rf"(?im)^ *({_QUANTITY}) *$")
    return f"regexp_matches(concat_ws(chr(10), {cells}), {pattern})"


def _is_among(text: str, labels: Collection[str]) -> str:
    return f"{text} IN ({', '.join(map(literal, labels))})" if labels else "false"


def has_target(file: TableFile, target: str, is_label: bool) -> str:
    """If the target `is_label`, a word such as NA is one of its values."""
    value = file.spelling.text(target) if is_label else file.spelling.value(target)
    words = f"regexp_matches({value}, '\\pL|--') AND NOT {_has_quantity([target])}"
    first, *others = file.types
    if target != first or not others or not file.aggregate(f"bool_or({words})")[0]:
        return f"{value} IS NOT NULL"
    # A note lands in the first column. It stands alone, and no fuller row has the same words.
    is_alone = file.lacks(others)
    [lone] = file.aggregate(f"list(DISTINCT {value}) FILTER ({is_alone} AND {words})")
    notes = set(lone or [])
    if notes:
        is_fuller = f"{_is_among(value, notes)} AND NOT {is_alone}"
        [shared] = file.aggregate(f"list(DISTINCT {value}) FILTER ({is_fuller})")
        notes -= set(shared or [])
    return f"({value} IS NOT NULL AND NOT {_is_among(value, notes)})"


def has_data(file: TableFile, levels: Mapping[str, list[str | None] | None]) -> str:
    """Whether a row holds a quantity or a known label, or else a label for each column in use.

    `levels` has those of each of the model's columns, or None for one that holds numbers.
    """
    signs = [_has_quantity(file.types)]
    categories = {name: known for name, known in levels.items() if known is not None}
    labelled = []
    for name, known in categories.items():
        text = file.spelling.text(name)
        labels = {code_of(appearance(level)) for level in known if level}
        signs.append(_is_among(text, [level for level in known if level]))
        signs.append(_is_among(as_code(f"lower({text})"), labels))
        labelled.append(f"NOT regexp_matches({text}, {literal(NOTE_MARK)})")
    if len(categories) == len(levels):
        signs.append(f"({' AND '.join(labelled) or f'NOT {file.blank}'})")
    return f"(CASE WHEN {' OR '.join(signs)} THEN true ELSE false END)"
