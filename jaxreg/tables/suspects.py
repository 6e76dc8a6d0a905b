"""Two things that an exported table may hold besides its data, and that would ruin a fit.

A row of totals is an outlier that outweighs all the other rows. It shows as a last row with a label
such as "Total", or as a row whose value in some columns is the sum of all the other rows' values.

A column of row numbers predicts y whenever the rows were sorted by y. It shows by its name, or by
counting up from 0 or 1.

`survey.Survey` feeds each batch of rows to `Suspects`, which keeps only running statistics. The
thresholds below are tuning choices: each trades a missed fault against a good table that is
refused.
"""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from jaxreg.tables.patterns import TOTAL_LABEL
from jaxreg.tables.text import listing
from jaxreg.wording import either

# The key under which y is kept among the columns. No column can have this name.
TARGET = None

# The names under which R and pandas save an index: "row.names", "Unnamed: 0", "__index_level_0__".
_INDEX_NAME = r"row[._ ]?names?|unnamed: 0(\.\d+)?|__index_level_\d+__"
# A column that counts up under a name like these is there on purpose: "t", "x1", "3", "week_no" or
# "patient age". The word boundary keeps "page" from matching.
_TREND_WORDS = "trend|time|step|period|hour|day|week|month|quarter|year|yr|trial|dose|rank"
_TREND_NAME = rf"[xt]|x?\d+|.*({_TREND_WORDS}|\bage).*"
# R's read.csv gives this name to a column of row numbers, so a capital X is no trend.
_R_INDEX_NAME = "X"

# A printed total may be off by this share of itself, from rounding.
_TOTAL_TOLERANCE = 1e-3
# A printed mean may be off by this share of the column's range.
_MEAN_TOLERANCE = 0.01
# Summary rows are expected in the first row, or among this many last rows.
_FOOTER_ROWS = 3

# Among few values, one may be the sum of the others by chance. So a sum counts only in a column
# with enough nonzero values. Fewer are needed if it is at an end: in the first row or the footer.
_MIN_VALUES_AT_AN_END = 4
_MIN_VALUES_ANYWHERE = 10
# For a sum in y to be evidence enough, without one in any other column, y needs this many nonzero
# values. `total_is_conclusive` has the other conditions.
_MIN_VALUES_IN_TARGET_ALONE = 10
# A feature needs more, since each of the many features has its own chance to add up.
_MIN_VALUES_IN_FEATURE_ALONE = 30
# Above this `_ColumnStatistics.concentration`, a few large values dominate a column, and may add up
# to its largest by chance.
_MAX_CONCENTRATION = 0.2
# In 1, 2, 4, 8, ... the last value is nearly the sum of the others, and yet is no total. The
# concentration of such a column is 1/4 + 1/16 + ... = 1/3, which these two values bracket.
_DOUBLING_CONCENTRATION = (0.33, 0.34)

# A shorter column may well count up by chance.
_MIN_NUMBERED_ROWS = 10
# This share of the row numbers may be absent, as when some rows were deleted.
_MAX_SKIPPED_SHARE = 0.2


@dataclass
class _ColumnStatistics:
    """Running statistics of a column of numbers, in which gaps count as 0."""

    rows: int = 0
    nonzeros: int = 0
    total: float = 0.0
    sum_of_squares: float = 0.0
    low: float = np.inf
    high: float = -np.inf
    last: float = -np.inf
    largest: float = 0.0  # the value of the greatest magnitude, which is the candidate for a total
    largest_row: int = 0
    all_whole: bool = True
    increasing: bool = True

    def add(self, values: np.ndarray) -> None:
        """Take in the column's next values, of which there must be at least one."""
        values = np.where(np.isfinite(values), values, 0)

        row = int(abs(values).argmax())
        if abs(values[row]) > abs(self.largest):
            self.largest = values[row]
            self.largest_row = self.rows + row

        if self.all_whole:
            self.all_whole = bool((values == values.round()).all())
        if self.increasing:
            self.increasing = bool((np.diff(values, prepend=self.last) > 0).all())

        self.rows += len(values)
        self.nonzeros += int(np.count_nonzero(values))
        self.total += values.sum()
        self.sum_of_squares += values @ values
        self.low = min(self.low, values.min())
        self.high = max(self.high, values.max())
        self.last = values[-1]

    @property
    def has_total(self) -> bool:
        """Whether the largest value is the sum of the others, apart from any row of means."""
        min_values = _MIN_VALUES_AT_AN_END if self.largest_is_at_an_end else _MIN_VALUES_ANYWHERE
        if self.nonzeros < min_values:
            return False

        # Data with the sum S, and a row that holds S, add up to 2 S. A row of means adds a further
        # S / (rows - 2).
        excess = self.total / self.largest - 2
        excess_beside_means = excess - 1 / (self.rows - 2)
        adds_up = min(abs(excess), abs(excess_beside_means)) <= _TOTAL_TOLERANCE

        lower, upper = _DOUBLING_CONCENTRATION
        keeps_doubling = lower < self.concentration < upper
        return adds_up and (self.nonzeros < _MIN_VALUES_ANYWHERE or not keeps_doubling)

    @property
    def largest_is_at_an_end(self) -> bool:
        return self.largest_row == 0 or self.largest_row >= self.rows - _FOOTER_ROWS

    @property
    def concentration(self) -> float:
        """The sum of (value / largest)^2 over the other values: 1/k if k equal values add up."""
        return self.sum_of_squares / self.largest**2 - 1

    def total_is_conclusive(self, min_values: int) -> bool:
        """Return whether this column's total is evidence enough, without any other column's."""
        # Values of both signs add up to the largest far more often by chance.
        has_one_sign = self.low * self.high >= 0
        is_even = self.concentration < _MAX_CONCENTRATION
        is_long = self.nonzeros >= min_values
        return self.largest_is_at_an_end and is_long and has_one_sign and is_even

    @property
    def ends_with_its_mean(self) -> bool:
        mean = self.total / self.rows
        tolerance = _MEAN_TOLERANCE * (self.high - self.low)
        return self.low < self.high and abs(self.last - mean) <= tolerance

    @property
    def counts_rows(self) -> bool:
        """Whether the values number the rows: in any order, or in order with a few skipped."""
        if self.rows < _MIN_NUMBERED_ROWS or not self.all_whole or self.low < 0:
            return False

        # Shuffled row numbers have the range and the sum of the arithmetic series low, ..., high.
        is_permutation = (
            self.low <= 1
            and self.high - self.low + 1 == self.rows
            and 2 * self.total == self.rows * (self.low + self.high)
        )
        skips_few = self.high * (1 - _MAX_SKIPPED_SHARE) <= self.rows
        return is_permutation or (self.increasing and skips_few)


def has_total(values: np.ndarray) -> bool:
    """Return whether one of the values seems to be the sum of the others."""
    statistics = _ColumnStatistics()
    statistics.add(values)
    return statistics.has_total


class Suspects:
    """The evidence for totals and row numbers, gathered one batch of rows at a time."""

    def __init__(self) -> None:
        self.statistics: dict[str | None, _ColumnStatistics] = {}
        self.last_labels: dict[str, str] = {}

    def add_numbers(self, name: str | None, values: np.ndarray) -> None:
        """Take in the next values of a column of numbers, or of y if the name is `TARGET`."""
        if len(values):
            self.statistics.setdefault(name, _ColumnStatistics()).add(values)

    def set_last_label(self, name: str, label: object) -> None:
        self.last_labels[name] = str(label)

    def refuse_totals(self, counts: dict[str, Counter[str]]) -> None:
        """Raise an error for a row of totals. `counts` has each column's counts of its labels."""
        evidence = self._evidence_from_labels(counts) or self._evidence_from_sums()
        if evidence:
            raise ValueError(
                "There seems to be a row of totals, which would outweigh all the others: "
                f"{evidence}. Remove that row."
            )

    def refuse_row_numbers(self, names: list[str]) -> None:
        """Raise an error if any of the named columns seems to number the rows."""
        indexes = [name for name in names if self._holds_row_numbers(name)]
        if indexes:
            drop = either("Drop them", "Pass them to --drop")
            raise ValueError(
                f"These columns look like row numbers: {listing(indexes)}. If the rows are sorted "
                f"by y, such a column leaks y into the model. {drop}. To fit a trend, call the "
                "column 'trend', or name it in a formula."
            )

    def _holds_row_numbers(self, name: str) -> bool:
        if re.fullmatch(_INDEX_NAME, name, re.IGNORECASE):
            return True
        if name not in self.statistics or not self.statistics[name].counts_rows:
            return False
        return name == _R_INDEX_NAME or not re.fullmatch(_TREND_NAME, name, re.IGNORECASE)

    def _evidence_from_labels(self, counts: dict[str, Counter[str]]) -> str | None:
        """Return a phrase for the message if the last row has a total's label that occurs once."""
        columns = self.statistics.values()
        summarized = sum(column.ends_with_its_mean or column.has_total for column in columns)
        most_are_summarized = 2 * summarized > len(columns)

        for name, label in self.last_labels.items():
            # "Average" is also a common rating, so it counts only if the numbers bear it out.
            if label.strip().lower() == "average" and not most_are_summarized:
                continue
            if re.fullmatch(TOTAL_LABEL, label.strip(), re.IGNORECASE) and counts[name][label] == 1:
                return f"the last row is labelled {label!r}"
        return None

    def _evidence_from_sums(self) -> str | None:
        """Return a phrase for the message if one row holds sums that chance would not explain."""
        names_by_row: dict[int, list[str | None]] = {}
        for name, column in self.statistics.items():
            if column.has_total:
                names_by_row.setdefault(column.largest_row, []).append(name)

        for row, names in names_by_row.items():
            if self._are_conclusive(names):
                shown = ["the target" if name is TARGET else repr(name) for name in names[:5]]
                return f"row {row + 1:,} (from 1) is the sum of the others in {', '.join(shown)}"
        return None

    def _are_conclusive(self, names: list[str | None]) -> bool:
        """Return whether totals in the same row of these columns are too much for chance."""
        at_least_half = 2 * len(names) >= len(self.statistics)
        if len(names) > 1 and (TARGET in names or at_least_half):
            return True

        for name in names:
            needed = _MIN_VALUES_IN_TARGET_ALONE if name is TARGET else _MIN_VALUES_IN_FEATURE_ALONE
            if self.statistics[name].total_is_conclusive(needed):
                return True
        return False
