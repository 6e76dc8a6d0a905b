"""What a table may hold besides its data: a row of totals, and columns of row numbers."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from jaxreg.tables.text import listing
from jaxreg.wording import either

TARGET = None  # y's key among the columns
TOTAL_LABEL = r"(grand |sub)?(totals?|sum|average|mean):?"
_INDEX_NAME = r"row[._ ]?names?|unnamed: 0(\.\d+)?|__index_level_\d+__"
# A column that counts up under such a name is there on purpose. R calls its row numbers X.
_TIME = "trend|time|step|period|hour|day|week|month|quarter|year|yr|trial|dose|rank"
_TREND_NAME = rf"[xt]|x?\d+|.*({_TIME}|\bage).*"
_ROUNDING = 1e-3  # a printed total may be off by this share
# In fewer rows than these, chance can make several columns add up, or y, or any one column.
_FEW_ROWS, _ENOUGH_ROWS, _MANY_ROWS = 4, 10, 30
# Values that keep doubling add up to the last. Their squared shares of it add up to a third.
_DOUBLING = (0.33, 0.34)
_EVEN = 0.2  # in a column that is more concentrated, a few large values may add up by chance
_NEAR = 0.01  # a printed mean may be off by this share of the range
_FOOTER = 3  # rows
_MOST_SKIPPED = 0.2  # the share of row numbers that may be missing, as when rows were dropped


@dataclass
class _Run:
    """What is kept of a column of numbers, whose gaps count as 0."""

    rows: int = 0
    total: float = 0.0
    squares: float = 0.0
    last: float = -np.inf
    largest: float = 0.0  # the value of the greatest magnitude
    place: int = 0  # and its row
    non_zeros: int = 0
    low: float = np.inf
    high: float = -np.inf
    whole: bool = True
    rising: bool = True

    def add(self, values: np.ndarray) -> None:
        values = np.where(np.isfinite(values), values, 0)
        at = int(abs(values).argmax())
        if abs(values[at]) > abs(self.largest):
            self.largest, self.place = values[at], self.rows + at
        self.non_zeros += int(np.count_nonzero(values))
        self.low, self.high = min(self.low, values.min()), max(self.high, values.max())
        self.whole = self.whole and bool((values == values.round()).all())
        self.rising = self.rising and bool((np.diff(values, prepend=self.last) > 0).all())
        self.rows, self.total = self.rows + len(values), self.total + values.sum()
        self.last, self.squares = values[-1], self.squares + values @ values

    @property
    def has_total(self) -> bool:
        """With or without a row of means. In a short table it must be at an end."""
        if self.non_zeros < (_FEW_ROWS if self.at_an_end else _ENOUGH_ROWS):
            return False
        rest = self.total / self.largest - 2
        adds_up = min(abs(rest), abs(rest - 1 / (self.rows - 2))) <= _ROUNDING
        doubles = _DOUBLING[0] < self.concentration < _DOUBLING[1]
        return adds_up and (self.non_zeros < _ENOUGH_ROWS or not doubles)

    @property
    def at_an_end(self) -> bool:
        return not 0 < self.place < self.rows - _FOOTER

    @property
    def concentration(self) -> float:
        """The sum of the other values' squared shares of the largest."""
        return self.squares / self.largest**2 - 1

    def shows_total_alone(self, rows: int) -> bool:
        """Values of both signs add up to the largest far more often by chance."""
        one_sign, even = self.low * self.high >= 0, self.concentration < _EVEN
        return self.at_an_end and self.non_zeros >= rows and one_sign and even

    @property
    def ends_with_its_mean(self) -> bool:
        mean = self.total / self.rows
        return self.low < self.high and abs(self.last - mean) <= _NEAR * (self.high - self.low)

    @property
    def counts_rows(self) -> bool:
        """From 0 or 1: in order with few skipped, or in any order with none."""
        if self.rows < _ENOUGH_ROWS or not self.whole or self.low < 0:
            return False
        complete = self.low <= 1 and self.high - self.low + 1 == self.rows
        complete = complete and 2 * self.total == self.rows * (self.low + self.high)
        return complete or (self.rising and self.high * (1 - _MOST_SKIPPED) <= self.rows)


def has_total(values: np.ndarray) -> bool:
    run = _Run()
    run.add(values)
    return run.has_total


class Suspects:
    def __init__(self) -> None:
        self.runs: dict[str | None, _Run] = {}
        self.last_labels: dict[str, str] = {}

    def add_numbers(self, name: str | None, values: np.ndarray) -> None:
        if len(values):
            self.runs.setdefault(name, _Run()).add(values)

    def add_labels(self, name: str, last: object) -> None:
        self.last_labels[name] = str(last)

    def refuse_totals(self, counts: dict[str, Counter[str]]) -> None:
        """`counts` has each of a frame's columns, with how often each label occurs in it."""
        if sign := self._sign_of_totals(counts):
            raise ValueError(
                f"There seems to be a row of totals, which would outweigh all the others: {sign}. "
                "Remove that row."
            )

    def refuse_indexes(self, names: list[str], alone: bool) -> None:
        """A column that is `alone` is there on purpose, as for a trend."""
        if found := [name for name in names if self._numbers_rows(name) and not alone]:
            raise ValueError(
                f"These columns look like row numbers, which give y away if the rows are sorted: "
                f"{listing(found)}. {either('Drop them', 'Pass them to --drop')}. To fit a trend, "
                "call the column 'trend', or name it in a formula."
            )

    def _numbers_rows(self, name: str) -> bool:
        if re.fullmatch(_INDEX_NAME, name, re.IGNORECASE):
            return True
        counts = name in self.runs and self.runs[name].counts_rows
        return counts and (name == "X" or not re.fullmatch(_TREND_NAME, name, re.IGNORECASE))

    def _sign_of_totals(self, counts: dict[str, Counter[str]]) -> str | None:
        runs = self.runs.values()
        has_means = 2 * sum(run.ends_with_its_mean or run.has_total for run in runs) > len(runs)
        for name, label in self.last_labels.items():
            is_rating = label.strip().lower() == "average" and not has_means
            is_total = re.fullmatch(TOTAL_LABEL, label.strip(), re.IGNORECASE) and not is_rating
            if is_total and counts[name][label] == 1:
                return f"the last row is labelled {label!r}"
        by_row: dict[int, list[str | None]] = {}
        for column, run in self.runs.items():
            if run.has_total:
                by_row.setdefault(run.place, []).append(column)
        for place, sums in by_row.items():
            if self._is_no_chance(sums):
                where = ", ".join("the target" if n is TARGET else repr(n) for n in sums[:5])
                return f"row {place + 1:,} (from 1) is the sum of the others in {where}"
        return None

    def _is_no_chance(self, sums: list[str | None]) -> bool:
        """That these columns have a total in one row."""
        if len(sums) > 1 and (TARGET in sums or 2 * len(sums) >= len(self.runs)):
            return True
        fewest = {name: _ENOUGH_ROWS if name is TARGET else _MANY_ROWS for name in sums}
        return any(self.runs[name].shows_total_alone(rows) for name, rows in fewest.items())
