"""SQL for which of a file's rows are data. The others have no say in the types of the columns."""

from collections.abc import Collection, Mapping

from jaxreg.tables.cells import as_code, literal
from jaxreg.tables.files import TableFile
from jaxreg.tables.footnotes import NOTE_MARK
from jaxreg.tables.labels import appearance, code_of
from jaxreg.tables.survey import MONTH

# A number, date, time or truth value: digits, and no words but a date's or a short unit.
_FILLER = rf"(\PL|{MONTH}|[ap]m|utc|days?|[etz])*"
_QUANTITY = literal(rf"(?i){_FILLER}\d{_FILLER}\pL{{0,3}}|true|false|-?inf")


def _is_quantity(text: str) -> str:
    return f"regexp_full_match({text}, {_QUANTITY})"


def _is_among(text: str, labels: Collection[str]) -> str:
    return f"{text} IN ({', '.join(map(literal, labels))})" if labels else "false"


def has_target(file: TableFile, target: str, is_label: bool) -> str:
    """If the target `is_label`, a word such as NA is one of its values."""
    value = file.spelling.text(target) if is_label else file.spelling.value(target)
    first, *others = file.types
    if target != first or not others:
        return f"{value} IS NOT NULL"
    # A note lands in the first column. It stands alone, and no fuller row has the same words.
    words = f"regexp_matches({value}, '\\pL|--') AND NOT {_is_quantity(value)}"
    lone = f"list(DISTINCT {value}) FILTER ({file.lacks(others)} AND {words})"
    notes = set(file.aggregate(lone)[0] or [])
    fuller = (
        f"list(DISTINCT {value}) FILTER ({_is_among(value, notes)} AND NOT {file.lacks(others)})"
    )
    if notes:
        notes -= set(file.aggregate(fuller)[0] or [])
    return f"({value} IS NOT NULL AND NOT {_is_among(value, notes)})"


def has_data(file: TableFile, levels: Mapping[str, list[str | None] | None]) -> str:
    """Whether a row holds a quantity or a known label, or else a label for each column in use.

    `levels` has those of each of the model's columns, or None for one that holds numbers.
    """
    signs = [_is_quantity(file.spelling.text(name)) for name in file.types]
    labelled = []
    for name, known in levels.items():
        text = file.spelling.text(name)
        if known is None:
            labelled.append("false")
            continue
        labels = {code_of(appearance(level)) for level in known if level}
        signs.append(_is_among(text, [level for level in known if level]))
        signs.append(_is_among(as_code(f"lower({text})"), labels))
        labelled.append(f"NOT regexp_matches({text}, {literal(NOTE_MARK)})")
    signs.append(f"({' AND '.join(labelled) or f'NOT {file.blank}'})")
    return f"(CASE WHEN {' OR '.join(signs)} THEN true ELSE false END)"
