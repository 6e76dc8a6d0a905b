"""Tidy the labels in a file's text columns.

Tables that were typed by hand spell one label in several ways, such as "sun", "Sun" and "SUN".
Spellings that are beyond doubt the same label are merged into the commonest one. Others that only
look alike, such as the genotypes "AA" and "Aa", are left for the caller to ask the user about.

`tables/labels.py` defines the normal forms that are compared here: `appearance`, `plain_form` and
`code_of`. The callers are `training_table.py` and `scoring.py`.
"""

from collections import defaultdict
from collections.abc import Collection

from jaxreg.tables.files.sql import literal
from jaxreg.tables.files.table_file import TableFile
from jaxreg.tables.labels import GAP_WORDS, appearance, code_of, plain_form
from jaxreg.tables.survey import MAX_LEVELS

# A column with more distinct values than this cannot be a category, so its labels are not counted.
# The factor allows for several spellings of each level, and for the count being approximate.
_MAX_SPELLINGS = 4 * MAX_LEVELS

# In codes with fewer letters than this, such as the genotypes AA and Aa, case may have a meaning.
_MIN_WORD_LETTERS = 3

# But case has no meaning in a column that holds only yes/no or male/female initials.
_PAIRS_OF_INITIALS = ({"y", "n"}, {"m", "f"})


def count_labels(file: TableFile, sql: dict[str, str], where: str) -> dict[str, dict[str, int]]:
    """Return {column: {label: count}} for those columns in `sql` that may be categories.

    Only the rows that meet the SQL condition `where` are counted.
    """
    text_columns = file.texts(sql)
    if not text_columns:
        return {}

    sizes = file.aggregate(*(f"approx_count_distinct({sql[name]})" for name in text_columns))
    names = [name for name, size in zip(text_columns, sizes, strict=True) if size <= _MAX_SPELLINGS]
    if not names:
        return {}

    histograms = file.aggregate(*(f"histogram({sql[name]}) FILTER ({where})" for name in names))
    # The histogram of a column with no values is NULL.
    return {name: counts or {} for name, counts in zip(names, histograms, strict=True)}


def _is_word(label: str) -> bool:
    """Return whether a lower-case label is an ordinary word, whose case has no meaning."""
    if label == "no":  # It is short, but it goes with "yes".
        return True

    letters = [character for character in label if character.isalpha()]
    has_digits = any(character.isdigit() for character in label)  # Ids have digits.
    repeats_one_letter = len(set(letters)) == 1  # The ratings AAA and Aaa differ.
    return len(letters) >= _MIN_WORD_LETTERS and not has_digits and not repeats_one_letter


def _are_one_label(spellings: list[str], are_initials: bool) -> bool:
    """Return whether spellings differ only in spacing, or are one word in its usual cases."""
    forms = {code_of(plain_form(spelling)) for spelling in spellings}
    if len(forms) == 1:
        return True

    word = min(forms).lower()
    usual_cases = {word, word.capitalize(), word.title(), word.upper()}
    return forms <= usual_cases and (are_initials or _is_word(word))


def spelling_corrections(counts: dict[str, int]) -> dict[str, str]:
    """Return a map from each rarer spelling of a label to its commonest spelling.

    >>> spelling_corrections({"sun": 9, "Sun": 2, "AA": 5, "Aa": 4})
    {'Sun': 'sun'}
    """
    commonest_first = sorted(counts, key=lambda label: (-counts[label], label))
    by_appearance = defaultdict(list)
    for label in commonest_first:
        by_appearance[appearance(label)].append(label)
    are_initials = set(by_appearance) in _PAIRS_OF_INITIALS

    corrections = {}
    for spellings in by_appearance.values():
        if _are_one_label(spellings, are_initials):
            commonest, *rarer = spellings
            corrections.update(dict.fromkeys(rarer, commonest))
    return corrections


def respelled(sql: str, corrections: dict[str, str]) -> str:
    """Return SQL for the column `sql` with each label in `corrections` replaced."""
    pairs = ", ".join(f"{literal(old)}: {literal(new)}" for old, new in corrections.items())
    # Looking up any other label gives NULL, and coalesce then keeps that label as it was.
    return f"coalesce(MAP {{{pairs}}}[{sql}], {sql})"


def refuse_missing_value_words(name: str, labels: Collection[str], is_declared: bool) -> None:
    """Raise an error if a column has a label such as "NA", which may mark a missing value.

    R writes a missing value as NA. If that were taken for a level, its rows would not be adjusted
    for the column, and the standard errors would mislead.

    `is_declared` says that the user or the file declared the column categorical, which confirms
    that the word is a level. It confirms nothing if the column also holds numeric codes, since
    those may have been the reason for declaring it.
    """
    words = [label for label in labels if label.lower() in GAP_WORDS]
    if not words:
        return

    has_numeric_codes = any(label.lstrip("-")[:1].isdigit() for label in labels)
    if is_declared and not has_numeric_codes:
        return

    how_to_keep = "give it another name" if has_numeric_codes else f"pass --categorical {name!r}"
    raise ValueError(
        f"The column {name!r} holds {words[0]!r}, and standard errors depend on what that means. "
        f"If it marks a missing value, pass --na {words[0]!r}; if it is a level, {how_to_keep}."
    )
