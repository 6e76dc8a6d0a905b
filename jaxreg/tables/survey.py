"""Learn a table's `Schema` from its training rows.

A large table may arrive in batches, and on several processes. So a `Survey` keeps a small summary
of each column, its tally, and tallies can be merged. Rows of weight 0 count as deleted.

    survey = Survey()
    for frame, weights in batches:
        survey.add(frame, weights)
    schema = survey.schema()

Text becomes a category, unless it seems to be something else: ids, or numbers or dates that were
read as text. Those would give a useless fit without any error, so they are refused. The user can
overrule the checks by giving the column a categorical type. `data/encoding.py` is the main caller.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Self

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
from jaxreg.tables.patterns import ERROR_CELL, MIN_QUANTITY_SHARE, NUMBER, holds_numbers
from jaxreg.tables.schema import Column, Schema
from jaxreg.tables.suspects import Suspects
from jaxreg.tables.text import listing
from jaxreg.wording import either

if TYPE_CHECKING:
    from narwhals import Series

# No category may have more levels than this. It bounds the memory that a column of ids can take.
MAX_LEVELS = 20_000
# A column with at most this many levels is never taken for ids. Both limits are tuning choices.
_FEW_LEVELS = 20

# A month's name or its abbreviation, such as "jan" or "january".
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = (
    r"\d\d?(\d\d)?[-/]\d\d?[-/]\d\d?(\d\d)?"  # 2024-01-31 or 1/31/24
    rf"|\d\d?[- ]{MONTH}[- ,]+\d+"  # 31 Jan 2024
    rf"|{MONTH} \d+,? \d{{4}}"  # January 31, 2024
)
_DATE = (
    rf"({_DAY})([ T]\d.*)?"  # any of those, perhaps with a time, as in 2024-01-31T09:30
    r"|\d\d\.\d\d\.\d{4}( \d.*)?"  # 31.01.2024 or 31.01.2024 09:30
)
_MONTH_OF_A_YEAR = (
    r"(19|20)\d\d[-/](0\d|1[012])"  # 2024-01
    rf"|{MONTH}[- ]\d+"  # Jan-24
)
_TIME_OR_DURATION = (
    r"(-?\d+ days?,? \+?)?\d+:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?"  # 9:30 pm or 2 days, 03:15:00.5
    r"|\d+h ?\d+m(in)?"  # 1h 30min
)
_NUMBER_WITH_UNIT = (
    r"-?[\d.,]+ [^\W\d][\w/]{0,7}"  # 72.5 kg or 50 km/h
    r"|(usd|eur|gbp|chf|[₹₩₽]) ?[\d.,]+"  # EUR 1,200
    r"|\d+([ ']\d{3})*([.,]\d+)?"  # 1 200 or 1'200.50
)


class _Quantity(NamedTuple):
    """Something other than labels that a text column may hold."""

    description: str
    pattern: str  # matched against a whole label, in any letter case
    min_distinct: int  # how many distinct labels must match before the column is refused


_QUANTITIES = (
    _Quantity("dates", _DATE, min_distinct=1),
    _Quantity("months", _MONTH_OF_A_YEAR, min_distinct=2),
    _Quantity("times or durations", _TIME_OR_DURATION, min_distinct=1),
    # A few values such as "36 months" and "60 months" make a reasonable category.
    _Quantity("numbers", _NUMBER_WITH_UNIT, min_distinct=11),
)


def is_id_like(distinct: int, rows: int) -> bool:
    """Return whether a column has so many distinct values that it seems to hold ids.

    It has if there are over `MAX_LEVELS`, or over `_FEW_LEVELS` with under two rows for each.
    """
    allowed = max(rows / 2, _FEW_LEVELS)
    return distinct > min(allowed, MAX_LEVELS)


def _how_to_declare_a_category() -> str:
    return either("give it a categorical type", "pass it to --categorical")


def _level_key(label: str) -> str:
    """Return the form that all the spellings of one level share, as " 1" and "1.0" share "1"."""
    return code_of(plain_form(label))


@dataclass
class _Tally:
    """A summary of one column, over the rows that have been seen so far."""

    kind: Kind | None = None  # None until a value other than a gap has been seen
    missing: int = 0  # the number of gaps

    # For a column of labels:
    counts: Counter[str] = field(default_factory=Counter)  # each label's number of rows
    label_weights: Counter[str | None] = field(default_factory=Counter)  # None stands for the gaps
    # The levels that a categorical type declares. This is empty if they are in sorted order.
    declared_order: list[str] = field(default_factory=list)

    # For a column of numbers:
    mean: float = 0.0
    weight: float = 0.0  # the total weight of the rows in that mean
    # The least value, one between if there is any, and the greatest. These give the range, and show
    # whether the column has more than two values.
    landmarks: list[float] = field(default_factory=list)

    @classmethod
    def of_labels(cls, kind: Kind, series: "Series", weights: np.ndarray) -> Self:
        """Return the tally of one batch of labels, whose weights may include zeros."""
        tally = cls()
        labels, label_of_row = as_labels(series)

        label_weights = np.bincount(label_of_row, weights).tolist()
        for label, weight in zip(labels, label_weights, strict=True):
            tally.label_weights[label] += weight

        # This list stops short if the last labels occur only in rows of weight 0.
        counts = np.bincount(label_of_row[weights > 0]).tolist()
        for label, count in zip(labels, counts, strict=False):
            if label is None:
                tally.missing += count
            elif count:
                tally.counts[label] += count

        if kind == "category":
            order = declared_levels(series)
            if order != sorted(order):
                tally.declared_order = order
        if tally.counts:
            tally.kind = kind
        return tally

    @classmethod
    def of_numbers(cls, kind: Kind, values: np.ndarray, weights: np.ndarray) -> Self:
        """Return the tally of one batch of numbers, whose weights are all positive."""
        finite = np.isfinite(values)
        if not finite.any():
            return cls(missing=len(values))
        values = values[finite]
        weights = weights[finite]

        # Averaging the differences from one of the values keeps a constant column's mean exact.
        pivot = values[0]
        mean = pivot + np.average(values - pivot, weights=weights)

        low = values.min()
        high = values.max()
        is_between = (values > low) & (values < high)
        between = values[is_between.argmax()]  # If none is between, this repeats low or high.

        return cls(
            kind=kind,
            missing=int((~finite).sum()),
            mean=float(mean),
            weight=float(weights.sum()),
            landmarks=sorted({float(low), float(between), float(high)}),
        )

    def absorb(self, name: str, other: "_Tally") -> None:
        """Merge in, in place, the tally of further rows of the column `name`."""
        if self.kind and other.kind and self.kind != other.kind:
            raise ValueError(
                f"The column {name!r} is {self.kind} in some rows and {other.kind} in others."
            )
        self.kind = self.kind or other.kind
        self.missing += other.missing

        # A column that is past the limit will be refused, so its further labels need no memory.
        if len(self.counts) <= MAX_LEVELS:
            self.counts.update(other.counts)
            self.label_weights.update(other.label_weights)
            self.declared_order = list(dict.fromkeys(self.declared_order + other.declared_order))

        if other.weight:
            self.landmarks = sorted({*self.landmarks, *other.landmarks})
            del self.landmarks[2:-1]
            self.weight += other.weight
            self.mean += (other.mean - self.mean) * (other.weight / self.weight)

    @property
    def id_like(self) -> bool:
        """Whether the column has too many levels. A declared category may have `MAX_LEVELS`."""
        if self.kind == "category":
            return len(self.counts) > MAX_LEVELS
        return is_id_like(len(self.counts), rows=self.counts.total() + self.missing)

    def check_labels(self, name: str) -> None:
        """Raise an error if the text holds a spreadsheet's errors, or stands for a quantity."""
        errors = self._labels_matching(ERROR_CELL)
        if errors:
            cure = either("make it a gap", f"pass --na {errors[0]!r}")
            raise ValueError(
                f"The column {name!r} holds the error {errors[0]!r}. Correct it, or {cure}."
            )

        for description, pattern, min_distinct in _QUANTITIES:
            matches = self._labels_matching(pattern)
            if len(matches) >= min_distinct and self._share_of_rows(matches) >= MIN_QUANTITY_SHARE:
                raise _quantity_error(name, description, matches)

        words = [label for label in self.counts if not re.fullmatch(NUMBER, label)]
        number_share = 1 - self._share_of_rows(words)
        distinct_numbers = len(self.counts) - len(words)
        if holds_numbers(number_share, distinct_numbers, words):
            raise _quantity_error(name, "numbers", words or self.counts)

    def _share_of_rows(self, labels: list[str]) -> float:
        return sum(self.counts[label] for label in labels) / self.counts.total()

    def _labels_matching(self, pattern: str) -> list[str]:
        compiled = re.compile(pattern, re.IGNORECASE)
        return [label for label in self.counts if compiled.fullmatch(plain_form(label))]

    def column(self, name: str) -> Column:
        """Return what the model is to remember of the column."""
        if self.kind in ("text", "category"):
            return self._category_column(name)
        return self._number_column(name)

    def _category_column(self, name: str) -> Column:
        """Return a column with one level for each label, and a last one for any gaps."""
        spellings = self._commonest_spellings()
        if self.kind == "text":
            owner = f"The column {name!r}"
            refuse_lookalikes(owner, spellings.values(), _how_to_declare_a_category())

        levels: list[str | None] = list(spellings.values())
        if self.missing:
            levels.append(None)

        level_weights = dict.fromkeys([*spellings, None], 0.0)
        for label, weight in self.label_weights.items():
            if weight > 0:
                key = None if label is None else _level_key(label)
                level_weights[key] += weight
        commonest = int(np.argmax(list(level_weights.values())))

        return Column(
            name,
            kind="category",
            missing=self.missing,
            levels=levels,
            lenient=True,
            typical=commonest,
        )

    def _commonest_spellings(self) -> dict[str, str]:
        """Return each level's commonest spelling by its key, in declared or else sorted order."""
        spellings: dict[str, str] = {}
        for label in (*self.declared_order, *sorted(self.counts, key=plain_form)):
            if label not in self.counts:  # A declared level need not occur.
                continue
            key = _level_key(label)
            if key not in spellings or self.counts[label] > self.counts[spellings[key]]:
                spellings[key] = label
        return spellings

    def _number_column(self, name: str) -> Column:
        """Return a column of numbers or dates. One that held only gaps is the constant 0."""
        landmarks = self.landmarks or [self.mean]
        if len(landmarks) <= 2:
            # A column such as a 0/1 flag never takes its mean, so the nearer value is typical.
            values = landmarks
            typical = min(landmarks, key=lambda value: abs(value - self.mean))
        else:
            values = None
            typical = self.mean

        return Column(
            name,
            kind=self.kind or "number",
            missing=self.missing,
            fill=self.mean,
            lenient=True,
            span=[landmarks[0], landmarks[-1]],
            values=values,
            typical=typical,
        )


def _quantity_error(name: str, description: str, examples: Iterable[str]) -> ValueError:
    return ValueError(
        f"The column {name!r} is text, but seems to hold {description} (see "
        f"{listing(examples, 3)}). Convert it, or if they are codes, "
        f"{_how_to_declare_a_category()}."
    )


class Survey:
    """A summary of each column of a table, built up one batch of rows at a time."""

    def __init__(self) -> None:
        self.tallies: dict[str, _Tally] = {}
        self.suspects = Suspects()

    def add(self, frame: Frame, weights: np.ndarray) -> None:
        """Take in the next batch of rows, with a weight for each."""
        used = weights > 0
        for name, series in series_of(frame).items():
            kind = kind_of(series)
            if kind in ("text", "category"):
                tally = _Tally.of_labels(kind, series, weights)
                if used.any():
                    last_row = int(np.flatnonzero(used)[-1])
                    self.suspects.set_last_label(name, series[last_row])
            else:
                values = as_numbers(series)[used]
                tally = _Tally.of_numbers(kind, values, weights[used])
                self.suspects.add_numbers(name, values)
            self._absorb(name, tally)

    def _absorb(self, name: str, tally: _Tally) -> None:
        self.tallies.setdefault(name, _Tally()).absorb(name, tally)

    @classmethod
    def merged(cls, surveys: Iterable["Survey"]) -> "Survey":
        """Return the survey of a whole table, from those of the processes that hold its parts."""
        whole = cls()
        for survey in surveys:
            # The last process holds the last row, where totals usually stand, so its record wins.
            whole.suspects = survey.suspects
            for name, tally in survey.tallies.items():
                whole._absorb(name, tally)
        return whole

    def schema(self) -> Schema:
        """Return the schema, after checking that each text column can serve as a category."""
        for name, tally in self.tallies.items():
            if tally.kind == "text":
                tally.check_labels(name)
        self._refuse_ids()
        return Schema([tally.column(name) for name, tally in self.tallies.items()])

    def refuse_suspects(self, schema: Schema | None) -> None:
        """Raise an error for a row of totals, or for row numbers. An array has no `schema`."""
        self.suspects.refuse_totals({name: tally.counts for name, tally in self.tallies.items()})

        # A table's only column is there on purpose, as is one that a formula names.
        if schema is not None and len(self.tallies) > 1:
            names = [name for name in self.tallies if not schema.was_asked_for(name)]
            self.suspects.refuse_row_numbers(names)

    def _refuse_ids(self) -> None:
        """Raise one error that names every column with too many levels."""
        descriptions = []
        for name, tally in self.tallies.items():
            if tally.id_like:
                levels = len(tally.counts)
                size = f"over {MAX_LEVELS:,}" if levels > MAX_LEVELS else f"{levels:,}"
                descriptions.append(f"{name!r} ({size})")
        if not descriptions:
            return

        drop = either("Drop each such column", "Pass each to --drop")
        raise ValueError(
            "Some text has so many distinct values that it looks like an id or free text: "
            f"{', '.join(descriptions)}. {drop}, or group its values. To keep one with up to "
            f"{MAX_LEVELS:,} levels, {_how_to_declare_a_category()}."
        )
