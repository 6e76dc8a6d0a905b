"""What a table may hold besides its data: a row of totals, and columns of row numbers."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from jaxreg.objective.notices import warn
from jaxreg.tables.text import listing

TARGET = None  # y's key among the columns
TOTAL_LABEL = r"(grand |sub)?(totals?|sum|average|mean):?"
_INDEX_NAME = r"row[._ ]?names?|unnamed: \d+(\.\d+)?|__index_level_\d+__"
_ROUNDING = 1e-3  # a printed total may be off by this share
# In fewer rows than these, chance can make two columns add up, or make one add up or count.
_FEW_ROWS, _ENOUGH_ROWS = 4, 10
_FOOTER = 3  # rows
_MOST_SKIPPED = 0.2  # the share of row numbers that may be missing, as when rows were dropped


@dataclass
class _Run:
    """What is kept of a column of numbers, whose gaps count as 0."""

    rows: int = 0
    total: float = 0.0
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
        self.last = values[-1]

    @property
    def has_total(self) -> bool:
        """In the first or the last few rows, with or without a row of means."""
        if self.non_zeros < _FEW_ROWS or 0 < self.place < self.rows - _FOOTER:
            return False
        rest = self.total / self.largest - 2
        return min(abs(rest), abs(rest - 1 / (self.rows - 2))) <= _ROUNDING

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

    def warn(self, counts: dict[str, Counter[str]]) -> None:
        """`counts` has each of a frame's columns, with how often each label occurs in it."""
        if sign := self._sign_of_totals(counts):
            warn(
                f"There seems to be a row of totals: {sign}. It was fitted as data. "
                "If it is a total, remove that row.",
                UserWarning,
            )
        # A lone column is there on purpose, as for a trend.
        numbering = [name for name in counts if self._numbers_rows(name) and len(counts) > 1]
        if numbering:
            warn(
                f"These columns look like row numbers, but were fitted as predictors: "
                f"{listing(numbering)}. Drop each such column, unless the order of rows matters.",
                UserWarning,
            )

    def _numbers_rows(self, name: str) -> bool:
        named = re.fullmatch(_INDEX_NAME, name, re.IGNORECASE) is not None
        return named or (name in self.runs and self.runs[name].counts_rows)

    def _sign_of_totals(self, counts: dict[str, Counter[str]]) -> str | None:
        for name, label in self.last_labels.items():
            if re.fullmatch(TOTAL_LABEL, label.strip(), re.IGNORECASE) and counts[name][label] == 1:
                return f"the last row is labelled {label!r}"
        sums = [name for name, run in self.runs.items() if run.has_total]
        if not sums or self.runs[sums[0]].non_zeros < (
            _FEW_ROWS if len(sums) > 1 else _ENOUGH_ROWS
        ):
            return None
        where = ", ".join("the target" if name is TARGET else repr(name) for name in sums[:5])
        return f"row {self.runs[sums[0]].place + 1:,} (from 1) is the sum of the others in {where}"
