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
from jaxreg.tables.labels import code_of, plain_form, refuse_lookalikes
from jaxreg.tables.schema import Column, Schema
from jaxreg.tables.suspects import Suspects
from jaxreg.tables.text import listing
from jaxreg.wording import either

if TYPE_CHECKING:
    from narwhals import Series

MOST_LEVELS = 20_000
_FEW_LEVELS = 20  # so few are never taken for ids, however few the rows
NUMBER = r"\s*[-+(]?[$€£¥]?\s?-?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?\s?[%$€£¥)]?\s*"
ERROR_CELL = r"#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!)"  # of a spreadsheet
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = rf"\d\d?(\d\d)?[-/]\d\d?[-/]\d\d?(\d\d)?|\d\d?[- ]{MONTH}[- ,]+\d+|{MONTH} \d+,? \d{{4}}"
# What other text may stand for, and how many distinct values it takes to be sure.
_QUANTITIES = {
    "dates": (rf"({_DAY})([ T]\d.*)?|\d\d\.\d\d\.\d{{4}}( \d.*)?", 1),
    "months": (rf"(19|20)\d\d[-/](0\d|1[012])|{MONTH}[- ]\d+", 2),
    "times or durations": (
        r"(-?\d+ days?,? \+?)?\d+:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?|\d+h ?\d+m(in)?",
        1,
    ),
    "numbers": (
        r"-?[\d.,]+ [^\W\d][\w/]{0,7}|(usd|eur|gbp|chf|[₹₩₽]) ?[\d.,]+|\d+([ ']\d{3})*([.,]\d+)?",
        11,
    ),
}
_MOSTLY = 0.8  # of a column's cells
FEW_WORDS = 3


def holds_numbers(share: float, distinct: int, words: list[str]) -> bool:
    """Whether text is numbers with marks for gaps, and so must not pass for categories.

    `share` of its cells are numbers, with `distinct` values. `words` are the other values.
    """
    marks = len(words) <= FEW_WORDS and (distinct > 10 or not any(map(str.isalnum, "".join(words))))
    return share >= _MOSTLY or (distinct > 0 and marks)


def _as_codes() -> str:
    return either("give it a categorical type", "pass it to --categorical")


def is_id_like(distinct: int, rows: int) -> bool:
    return distinct > min(max(rows / 2, _FEW_LEVELS), MOST_LEVELS)


@dataclass
class _Tally:
    kind: Kind | None = None  # None until a value is seen
    counts: Counter[str] = field(default_factory=Counter)
    order: list[str] = field(default_factory=list)  # as declared, unless that is alphabetical
    missing: int = 0
    mean: float = 0.0
    weight: float = 0.0
    shares: Counter[str | None] = field(default_factory=Counter)  # each label's weight
    marks: list[float] = field(default_factory=list)  # the least number, any between, the greatest

    @classmethod
    def of_labels(cls, kind: Kind, series: "Series", weights: np.ndarray) -> Self:
        tally, (labels, codes), used = cls(), as_labels(series), weights > 0
        for label, weight in zip(labels, np.bincount(codes, weights).tolist(), strict=True):
            tally.shares[label] += weight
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
        values, weights = values[known], weights[known]
        base = values[0]  # about one of the values, so that a constant stays exact
        low, high = values.min(), values.max()
        between = values[((values > low) & (values < high)).argmax()]
        return cls(
            kind,
            missing=int((~known).sum()),
            mean=float(base + np.average(values - base, weights=weights)),
            weight=float(weights.sum()),
            marks=sorted({float(low), float(between), float(high)}),
        )

    def absorb(self, name: str, other: "_Tally") -> None:
        if len({self.kind, other.kind} - {None}) > 1:
            raise ValueError(
                f"The column {name!r} is {self.kind} in some rows and {other.kind} in others."
            )
        self.kind, self.missing = self.kind or other.kind, self.missing + other.missing
        if len(self.counts) <= MOST_LEVELS:  # past that it will be refused, so memory is spared
            self.counts.update(other.counts)
            self.shares.update(other.shares)
            self.order = list(dict.fromkeys(self.order + other.order))
        if other.weight:
            marks = sorted({*self.marks, *other.marks})
            self.marks = marks[:2] + marks[2:][-1:]
            self.weight += other.weight
            self.mean += (other.mean - self.mean) * (other.weight / self.weight)

    @property
    def id_like(self) -> bool:
        rows = 2 * MOST_LEVELS if self.kind == "category" else self.counts.total() + self.missing
        return is_id_like(len(self.counts), rows)

    def _share(self, labels: list[str]) -> float:
        return sum(self.counts[label] for label in labels) / self.counts.total()

    def _matching(self, pattern: str) -> list[str]:
        compiled = re.compile(pattern, re.IGNORECASE)
        return [label for label in self.counts if compiled.fullmatch(plain_form(label))]

    def check_labels(self, name: str) -> None:
        """Text that stands for a quantity must not pass for categories."""

        def refusal(what: str, examples: Iterable[str]) -> ValueError:
            return ValueError(
                f"The column {name!r} is text, but seems to hold {what} (see "
                f"{listing(examples, 3)}). Convert it, or if they are codes, {_as_codes()}."
            )

        for error in self._matching(ERROR_CELL):
            cure = either("make it a gap", f"pass --na {error!r}")
            raise ValueError(f"The column {name!r} holds the error {error!r}. Mend it, or {cure}.")
        for what, (pattern, fewest) in _QUANTITIES.items():
            if len(found := self._matching(pattern)) >= fewest and self._share(found) >= _MOSTLY:
                raise refusal(what, found)
        odd = [label for label in self.counts if not re.fullmatch(NUMBER, label)]
        if holds_numbers(1 - self._share(odd), len(self.counts) - len(odd), odd):
            raise refusal("numbers", odd or self.counts)

    def column(self, name: str) -> Column:
        if self.kind not in ("text", "category"):
            return self._of_numbers(name)
        by_code: dict[str, str] = {}
        for label in (*self.order, *sorted(self.counts, key=plain_form)):
            if label in self.counts:
                key = code_of(plain_form(label))  # of its spellings, the commonest names it
                by_code[key] = max(by_code.get(key, label), label, key=self.counts.__getitem__)
        if self.kind == "text":
            refuse_lookalikes(f"The column {name!r}", by_code.values(), _as_codes())
        levels: list[str | None] = [*by_code.values(), *[None] * bool(self.missing)]
        shares = dict.fromkeys([*by_code, None], 0.0)
        for spelling, weight in (+self.shares).items():
            shares[spelling and code_of(plain_form(spelling))] += weight
        commonest = int(np.argmax(list(shares.values())))
        return Column(
            name, "category", self.missing, levels=levels, lenient=True, typical=commonest
        )

    def _of_numbers(self, name: str) -> Column:
        marks = self.marks or [self.mean]
        nearest, two_valued = min(marks, key=lambda mark: abs(mark - self.mean)), len(marks) <= 2
        return Column(
            name, self.kind or "number", self.missing, fill=self.mean, lenient=True,
            span=[marks[0], marks[-1]], values=marks if two_valued else None,
            typical=nearest if two_valued else self.mean,
        )  # fmt: skip


class Survey:
    def __init__(self) -> None:
        self.tallies: dict[str, _Tally] = {}
        self.suspects = Suspects()

    def add(self, frame: Frame, weights: np.ndarray) -> None:
        used = weights > 0
        for name, series in series_of(frame).items():
            if (kind := kind_of(series)) in ("text", "category"):
                tally = _Tally.of_labels(kind, series, weights)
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
                tally.check_labels(name)
        self._check_ids()
        return Schema([tally.column(name) for name, tally in self.tallies.items()])

    def refuse_suspects(self, schema: Schema | None) -> None:
        self.suspects.refuse_totals({name: tally.counts for name, tally in self.tallies.items()})
        if schema is not None:
            names = [name for name in self.tallies if not schema.was_asked_for(name)]
            self.suspects.refuse_indexes(names, alone=len(self.tallies) == 1)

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
            f"{described}. {either('Drop each such column', 'Pass each to --drop')}, or group its "
            f"values. To keep one with up to {MOST_LEVELS:,} levels, {_as_codes()}."
        )
