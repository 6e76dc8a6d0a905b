"""When two labels are the same, and when they only look it."""

import re
import unicodedata
from collections.abc import Iterable
from numbers import Number

# A whole number with a decimal point, as a column of codes is written once it has had a gap.
WHOLE_NUMBER = r"^(-?\d+)\.0+$"
# In a text column these may be real values, such as Namibia's code, so there they stay.
GAP_WORDS = ("na", "n/a", "#n/a", "nan", "null")
# Cyrillic and Greek letters, and marks of punctuation, that print as ASCII does.
_TWINS = str.maketrans(
    "\u0430\u0435\u043e\u0440\u0441\u0445\u03bf\u2018\u2019\u2010\u2013\u2212", "aeopcxo''---"
)


def label_of(value: object) -> str:
    return code_of(str(value)) if isinstance(value, Number) else str(value)


def code_of(label: str) -> str:
    """ "1" for "1.0"."""
    return re.sub(WHOLE_NUMBER, r"\1", label)


def plain_form(text: str) -> str:
    """The same for texts that differ only in spacing, invisible marks or accents' bytes."""
    if not text.isascii():
        normal = unicodedata.normalize("NFC", text)
        text = "".join(c for c in normal if unicodedata.category(c) != "Cf")
    return " ".join(text.split())


def appearance(text: str) -> str:
    """The same for those that also differ in letter case, or in characters that print alike."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).casefold().translate(_TWINS)
    return plain_form(text).lower()


def looks_of(value: object) -> str:
    """The same for values that print as one label, such as 1, 1.0 and " 1"."""
    return code_of(appearance(label_of(value)))


def lookalikes(labels: Iterable[object]) -> tuple[str, str] | None:
    seen: dict[str, str] = {}
    for label in labels:
        if isinstance(label, str) and (first := seen.setdefault(appearance(label), label)) != label:
            return first, label
    return None


def refuse_lookalikes(owner: str, labels: Iterable[object], cure: str = "rename one") -> None:
    """`cure` says how to keep the labels apart."""
    if pair := lookalikes(labels):
        raise ValueError(
            f"{owner} has labels that differ only in letter case, spaces or Unicode form: "
            f"{pair[0]!a} and {pair[1]!a}. Spell them one way if they are the same, and else "
            f"{cure}."
        )
