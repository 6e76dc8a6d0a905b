"""When two labels are the same, and when they only look it."""

import re
import unicodedata
from collections.abc import Iterable
from numbers import Number

from jaxreg.objective.notices import warn

# A whole number with a decimal point, as a column of codes is written once it has had a gap.
WHOLE_NUMBER = r"^(-?\d+)\.0+$"
# Cyrillic and Greek letters, and marks of punctuation, that print as ASCII does.
_TWINS = str.maketrans(
    "\u0430\u0435\u043e\u0440\u0441\u0445\u03bf\u2018\u2019\u2010\u2013\u2212", "aeopcxo''---"
)


def label_of(value: object) -> str:
    return code_of(str(value)) if isinstance(value, Number) else str(value)


def code_of(label: str) -> str:
    """ "1" for "1.0"."""
    return re.sub(WHOLE_NUMBER, r"\1", label)


def appearance(text: str) -> str:
    """The same for texts that differ only in case, spacing, invisible marks or accents' bytes."""
    if not text.isascii():
        normal = unicodedata.normalize("NFKC", text).casefold().translate(_TWINS)
        text = "".join(c for c in normal if unicodedata.category(c) != "Cf")
    return " ".join(text.lower().split())


def lookalikes(labels: Iterable[object]) -> tuple[str, str] | None:
    seen: dict[str, str] = {}
    for label in labels:
        if isinstance(label, str) and (first := seen.setdefault(appearance(label), label)) != label:
            return first, label
    return None


def warn_of_lookalikes(owner: str, labels: Iterable[object]) -> None:
    if pair := lookalikes(labels):
        warn(
            f"{owner} has labels that look alike but differ in letter case, spaces or Unicode "
            f"form: {pair[0]!a} and {pair[1]!a}. They count as different. If they are the same, "
            "spell them one way.",
            UserWarning,
        )
