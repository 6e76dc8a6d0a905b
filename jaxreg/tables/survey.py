"""Learn a table's schema from its rows of positive weight, one frame at a time."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np

from jaxreg.tables.frames import (
    Frame,
    Kind,
    as_labels,
    as_numbers,
    declared_levels,
    kind_of,
    series_of,
)
from jaxreg.tables.labels import code_of, warn_of_lookalikes
from jaxreg.tables.schema import Column, Schema
from jaxreg.tables.suspects import Suspects
from jaxreg.tables.text import listing

if TYPE_CHECKING:
    from narwhals import Series

MOST_LEVELS = 20_000
_FEW_LEVELS = 20  # so few are never taken for ids, however few the rows
NUMBER = r"\s*[-+]?[$€£]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?%?\s*"
FEW_WORDS = 3


def holds_numbers(share: float, distinct: int, words: list[str]) -> bool:
    """Whether text is numbers with marks for gaps, and so must not pass for categories.

    `share` of its cells are numbers, with `distinct` values. `words` are the other values.
    """
    marks = len(words) <= FEW_WORDS and (distinct > 10 or not any(map(str.isalnum, "".join(words))))
    return share >= 0.8 or (distinct > 0 and marks)


@dataclass
class _Tally:
    kind: Kind | None = None  # None until a value is seen
    counts: Counter[str] = field(default_factory=Counter)
    order: list[str] = field(default_factory=list)  # as declared, unless that is alphabetical
    missing: int = 0
    mean: float = 0.0
    weight: float = 0.0

    @classmethod
    def of_labels(cls, kind: Kind, series: "Series", used: np.ndarray) -> Self:
        tally, (labels, codes) = cls(), as_labels(series)
        for label, count in zip(labels, np.bincount(codes[used]).tolist(), strict=False):
            if label is None:
                tally.missing += count
            elif count:
                tally.counts[label] += count
        order = declared_levels(series) if kind == "category" else []
        tally.order = [] if order == sorted(order) else order
        tally.kind = kind if tally.counts else None
        return tally

    @classmethod
    def of_numbers(cls, kind: Kind, values: np.ndarray, weights: np.ndarray) -> Self:
        known = np.isfinite(values)
        if not known.any():
            return cls(missing=len(values))
        base = values[known][0]  # about one of the values, so that a constant stays exact
        mean = float(base + np.average(values[known] - base, weights=weights[known]))
        return cls(kind, missing=int((~known).sum()), mean=mean, weight=float(weights[known].sum()))

    def absorb(self, name: str, other: "_Tally") -> None:
        if len({self.kind, other.kind} - {None}) > 1:
            raise ValueError(
                f"The column {name!r} is {self.kind} in some rows and {other.kind} in others."
            )
        self.kind, self.missing = self.kind or other.kind, self.missing + other.missing
        if len(self.counts) <= MOST_LEVELS:  # past that it will be refused, so memory is spared
            self.counts.update(other.counts)
            self.order = list(dict.fromkeys(self.order + other.order))
        if other.weight:
            self.weight += other.weight
            self.mean += (other.mean - self.mean) * (other.weight / self.weight)

    @property
    def id_like(self) -> bool:
        half = (self.counts.total() + self.missing) / 2
        most = MOST_LEVELS if self.kind == "category" else min(max(half, _FEW_LEVELS), MOST_LEVELS)
        return len(self.counts) > most

    def check_not_numbers(self, name: str) -> None:
        odd = [label for label in self.counts if not re.fullmatch(NUMBER, label)]
        share = 1 - sum(self.counts[label] for label in odd) / self.counts.total()
        if holds_numbers(share, len(self.counts) - len(odd), odd):
            raise ValueError(
                f"The column {name!r} is text, but seems to hold numbers "
                f"(see {listing(odd or self.counts, 3)}). "
                "Convert it to numbers, or to a categorical type if they are codes."
            )

    def column(self, name: str) -> Column:
        if self.kind not in ("text", "category"):
            return Column(name, self.kind or "number", self.missing, fill=self.mean)
        by_code: dict[str, str] = {}
        for label in (*self.order, *sorted(self.counts)):
            if label in self.counts:
                by_code.setdefault(code_of(label), label)
        warn_of_lookalikes(f"The column {name!r}", by_code.values())
        levels: list[str | None] = [*by_code.values(), *[None] * bool(self.missing)]
        return Column(name, "category", self.missing, levels=levels)


class Survey:
    def __init__(self) -> None:
        self.tallies: dict[str, _Tally] = {}
        self.suspects = Suspects()

    def add(self, frame: Frame, weights: np.ndarray) -> None:
        used = weights > 0
        for name, series in series_of(frame).items():
            if (kind := kind_of(series)) in ("text", "category"):
                tally = _Tally.of_labels(kind, series, used)
                if used.any():
                    self.suspects.add_labels(name, series[int(np.flatnonzero(used)[-1])])
            else:
                values = as_numbers(series)[used]
                tally = _Tally.of_numbers(kind, values, weights[used])
                self.suspects.add_numbers(name, values)
            self.tallies.setdefault(name, _Tally()).absorb(name, tally)

    @classmethod
    def merged(cls, surveys: Iterable["Survey"]) -> "Survey":
        whole = cls()
        for survey in surveys:
            whole.suspects = survey.suspects  # the last process has the last row
            for name, tally in survey.tallies.items():
                whole.tallies.setdefault(name, _Tally()).absorb(name, tally)
        return whole

    def schema(self) -> Schema:
        for name, tally in self.tallies.items():
            if tally.kind == "text":
                tally.check_not_numbers(name)
        self._check_ids()
        return Schema([tally.column(name) for name, tally in self.tallies.items()])

    def warn_of_suspects(self) -> None:
        self.suspects.warn({name: tally.counts for name, tally in self.tallies.items()})

    def _check_ids(self) -> None:
        sizes = {name: len(tally.counts) for name, tally in self.tallies.items() if tally.id_like}
        if not sizes:
            return
        described = ", ".join(
            f"{name!r} ({f'over {MOST_LEVELS:,}' if size > MOST_LEVELS else f'{size:,}'})"
            for name, size in sizes.items()
        )
        raise ValueError(
            f"Some text has so many distinct values that it looks like an id or free text: "
            f"{described}. Drop each such column, or group its values. To keep one with up to "
            f"{MOST_LEVELS:,} levels, give it a categorical type."
        )
