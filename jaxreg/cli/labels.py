"""The text columns of a file: labels with several spellings, and words for a gap."""

from collections import defaultdict
from collections.abc import Collection

from jaxreg.tables.files.sql import literal
from jaxreg.tables.files.table_file import TableFile
from jaxreg.tables.labels import GAP_WORDS, appearance, code_of, plain_form
from jaxreg.tables.survey import MOST_LEVELS

# The count is approximate, and a level may have a few spellings. More than this is no category.
_MOST_SPELLINGS = 4 * MOST_LEVELS
_SHORTEST_WORD = 3  # letters; in shorter codes, such as the genotypes AA and Aa, case has a meaning
_INITIALS = ({"y", "n"}, {"m", "f"})  # in a column of just these, it has none


def count_labels(file: TableFile, sql: dict[str, str], where: str) -> dict[str, dict[str, int]]:
    """How often each label occurs in the chosen rows, for those columns that hold categories."""
    names = file.texts(sql)
    if not names:
        return {}
    sizes = file.aggregate(*(f"approx_count_distinct({sql[name]})" for name in names))
    names = [name for name, size in zip(names, sizes, strict=True) if size <= _MOST_SPELLINGS]
    if not names:
        return {}
    counts = file.aggregate(*(f"histogram({sql[name]}) FILTER ({where})" for name in names))
    return {name: found or {} for name, found in zip(names, counts, strict=True)}


def _is_word(look: str) -> bool:
    """Ids hold digits, and ratings such as AAA repeat one letter."""
    letters = [character for character in look if character.isalpha()]
    is_code = any(map(str.isdigit, look)) or len(set(letters)) == 1
    return look == "no" or (len(letters) >= _SHORTEST_WORD and not is_code)


def _are_one_label(spellings: list[str], are_initials: bool) -> bool:
    """Whether they differ only in spacing, or are a word in lower, Title and UPPER case."""
    forms = {code_of(plain_form(spelling)) for spelling in spellings}
    word = min(forms).lower()
    cases = {word, word.capitalize(), word.title(), word.upper()}
    return len(forms) == 1 or (forms <= cases and (are_initials or _is_word(word)))


def usual_spellings(counts: dict[str, int]) -> dict[str, str]:
    """For each label that is beyond doubt a commoner one, as "Sun" is beside "sun", that one."""
    alike = defaultdict(list)
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        alike[appearance(label)].append(label)
    are_initials = set(alike) in _INITIALS
    same = (labels for labels in alike.values() if _are_one_label(labels, are_initials))
    return {rarer: usual for usual, *others in same for rarer in others}


def respelled(sql: str, spellings: dict[str, str]) -> str:
    """SQL for the column with those labels replaced."""
    pairs = ", ".join(f"{literal(old)}: {literal(new)}" for old, new in spellings.items())
    return f"coalesce(MAP {{{pairs}}}[{sql}], {sql})"


def refuse_gap_words(name: str, labels: Collection[str], declared: bool) -> None:
    """R writes NA for a gap. As a level, it would leave those rows unadjusted for the column.

    A column that is `declared` categorical keeps it, unless that was said for the sake of numbers.
    """
    words = [label for label in labels if label.lower() in GAP_WORDS]
    has_codes = any(label.lstrip("-")[:1].isdigit() for label in labels)
    if not words or (declared and not has_codes):
        return
    keep = "give it another name" if has_codes else f"pass --categorical {name!r}"
    raise ValueError(
        f"The column {name!r} holds {words[0]!r}, and the errors depend on what that means. "
        f"If it marks a gap, pass --na {words[0]!r}; if it is a level, {keep}."
    )
