"""When two labels are the same, and when they only look the same.

A label is the text of a value in a column of categories, classes, groups or strata. Real tables
spell one label in several ways, so labels are compared in one of these normal forms:

    code_of      ignores a needless decimal point        "1.0"         ->  "1"
    plain_form   ignores spacing and invisible marks     " New  York"  ->  "New York"
    appearance   ignores those, case and homoglyphs      " New  York"  ->  "new york"
    label_key    ignores all of these, for any value     1.0           ->  "1"

Labels with the same plain form are one label. Labels with only the same appearance are
"lookalikes". They may be a slip ("Paris" and "paris") or may truly differ (the genotypes "AA" and
"Aa"), so `refuse_lookalikes` asks the user. The command line first merges the clearest slips, in
`cli/labels.py`.
"""

import re
import unicodedata
from collections.abc import Iterable
from numbers import Number

# Matches "12.0" and "-3.00", and captures "12" and "-3". A column of integer codes is written like
# that once it has had a gap, because pandas then stores it as floats.
WHOLE_NUMBER = r"^(-?\d+)\.0+$"

# These words mark a gap (a missing value) in a column of numbers. In a column of text they are
# kept, since they may be real values: NA is Namibia's country code.
GAP_WORDS = ("na", "n/a", "#n/a", "nan", "null")

# Homoglyphs are characters that print as others do. This maps the common ones to ASCII.
_HOMOGLYPHS_TO_ASCII = str.maketrans(
    "\u0430\u0435\u043e\u0440\u0441\u0445"  # Cyrillic letters
    "\u03bf"  # the Greek omicron
    "\u2018\u2019"  # curly quotes
    "\u2010\u2013\u2212",  # the hyphen, en dash and minus sign
    "aeopcxo''---",
)

# Unicode's category of invisible formatting characters, such as the zero-width space.
_INVISIBLE = "Cf"


def label_of(value: object) -> str:
    """Return a value as a label. The numbers 1 and 1.0 both give "1"."""
    if isinstance(value, Number):
        return code_of(str(value))
    return str(value)


def code_of(label: str) -> str:
    """Return "1" for "1.0". A label that is not such a whole number is returned unchanged."""
    return re.sub(WHOLE_NUMBER, r"\1", label)


def plain_form(text: str) -> str:
    """Return the text with single spaces, no invisible marks, and one encoding of each accent."""
    if not text.isascii():
        composed = unicodedata.normalize("NFC", text)
        text = "".join(char for char in composed if unicodedata.category(char) != _INVISIBLE)
    return " ".join(text.split())


def appearance(text: str) -> str:
    """Return the plain form in lower case, with homoglyphs replaced by ASCII."""
    if not text.isascii():
        folded = unicodedata.normalize("NFKC", text).casefold()
        text = folded.translate(_HOMOGLYPHS_TO_ASCII)
    return plain_form(text).lower()


def label_key(value: object) -> str:
    """Return a key that is shared by all values that print as one label, as 1, 1.0 and " 1" do."""
    return code_of(appearance(label_of(value)))


def refuse_lookalikes(owner: str, labels: Iterable[object], cure: str = "rename one") -> None:
    """Raise an error if two different labels have the same appearance.

    `owner` begins the message, as in "The column 'city'". `cure` says how to keep the two apart.
    """
    first_spellings: dict[str, str] = {}
    for label in labels:
        if not isinstance(label, str):
            continue
        first = first_spellings.setdefault(appearance(label), label)
        if first != label:
            raise ValueError(
                f"{owner} has labels that differ only in letter case, spaces or Unicode form: "
                f"{first!a} and {label!a}. Spell them one way if they are the same, and else "
                f"{cure}."
            )
