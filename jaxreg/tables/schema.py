"""What a model remembers of a table's columns, and how they become a matrix."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from jaxreg import wording
from jaxreg.tables.frames import Frame, as_labels, as_numbers, kind_of, series_of
from jaxreg.tables.labels import appearance, code_of
from jaxreg.tables.text import listing, no_such_column

if TYPE_CHECKING:
    from narwhals import Series

Notify = Callable[[str], None]
_SECONDS_A_DAY = 86_400
# At about these sizes, a fit takes as long on a sparse matrix as on a dense one.
_FEATURES_AN_ENTRY = 8
_FEW_FEATURES = 64
_FEW_CELLS = 2**17
# Gaps in this share of a category's rows are taken to mean something, such as "no garage". The
# held-out residuals then include enough of those rows to speak for them.
_COMMON_GAPS = 0.1


class _Cells(NamedTuple):
    values: np.ndarray
    rows: np.ndarray
    columns: np.ndarray


class Correction(NamedTuple):
    """What gives the rows with an unseen label the linear predictor of an average level.

    Rows that need the same change in their features are one case. The levels with no events are
    averaged apart, since their coefficients may be as good as minus infinity.
    """

    pick: csr_array  # (rows, cases)
    change: csr_array  # (cases, features), to the average of the levels that have events
    to_empty: csr_array  # (cases, features), from there to the average of those that have none
    empty_share: float  # the part of the training rows that lay in the latter

    def shift(self, coef: np.ndarray) -> np.ndarray:
        """What to add to each row's predictor, for coef of shape (features, outputs).

        The two averages are pooled as rates and not as logs. So levels with no events lower the
        rate by their share of the rows at most.
        """
        contrast = self.to_empty @ coef
        pooled = np.log1p(self.empty_share * np.expm1(-abs(contrast)))
        return np.asarray(self.pick @ (self.change @ coef - np.sign(contrast) * pooled))


@dataclass
class Column:
    name: str
    kind: str  # "number", "date" or "category"
    missing: int  # gaps among the training rows
    fill: float | None = None
    levels: list[str | None] | None = None  # None is the level for a gap
    reference: bool = False  # whether the first level has no indicator
    # Whether a label matches the level that it looks like, and an unseen one gets the average of
    # the levels. In formats 1 and 2, neither sets an indicator.
    lenient: bool = False
    # Formats 1 and 2 lack these. A category's values are given as places among its levels.
    span: list[float] | None = None  # the least and the greatest number in training
    values: list[float] | None = None  # all its numbers, if only those make sense
    whole: bool = False  # whether a formula saw only whole numbers
    typical: float | None = None  # the commonest value, or a quantity's mean or median
    # Formats 1 to 3 lack these: the places of the levels that had no events or lacked a class, and
    # their share of the training rows.
    empty_levels: list[int] | None = None
    empty_share: float = 0.0

    @property
    def names(self) -> list[str]:
        if self.levels is None:
            return [self.name]
        shown = self.levels[self.reference :]
        return [f"{self.name}={'(missing)' if level is None else level}" for level in shown]

    @property
    def discrete(self) -> bool:
        return self.levels is not None or self.values is not None

    def grid(self, points: int) -> np.ndarray:
        """Its levels' places, its few numbers, or up to so many across its span."""
        if self.discrete:
            return np.array(self.values) if self.levels is None else np.arange(len(self.levels))
        low, high = self.span or (0, 0)
        even = np.linspace(low, high, points)
        return np.unique(even.round()) if self.whole else even

    def as_given(self, values: np.ndarray, gap: str | None = "(missing)") -> np.ndarray:
        """Numbers or places, as the table would hold them."""
        if self.levels is not None:
            labels = np.array([gap if level is None else level for level in self.levels], object)
            return labels[values.astype(int)]
        if self.kind == "date":
            return np.rint(values * _SECONDS_A_DAY).astype("datetime64[s]")
        return values

    def numbers(self, series: "Series", used: np.ndarray | bool) -> np.ndarray:
        if kind_of(series) != self.kind and series.null_count() < len(series):
            raise ValueError(
                f"The column {self.name!r} must hold {self.kind}s, but its type is {series.dtype}. "
                "Convert it."
            )
        values = as_numbers(series)
        for row in np.flatnonzero(np.isinf(values) & used)[:1]:
            raise ValueError(
                f"The column {self.name!r} holds {values[row]} at {wording.row(row)}. Correct it."
            )
        return values

    def places(self, series: "Series", unseen: Notify | None) -> np.ndarray:
        """Each row's place among the levels, or -1 for none."""
        (labels, codes), levels = as_labels(series), self.levels or []
        keys = [self._key(level) for level in levels]
        # Levels that look alike, such as AA and Aa, match only their exact spelling.
        counts = Counter(keys)
        known = {key: i for i, key in enumerate(keys) if counts[key] == 1 or not self.lenient}
        exact = {level: i for i, level in enumerate(levels)}
        places = [exact.get(label, known.get(self._key(label), -1)) for label in labels]
        new = [label for label, place in zip(labels, places, strict=True) if place < 0]
        if new and unseen is not None:
            shown = ("(missing)" if label is None else label for label in dict.fromkeys(new))
            unseen(self.unseen_message(listing(shown), levels[0] if self.reference else None))
        return np.array(places, int)[codes]

    def is_guessed(self, series: "Series", training_rows: int) -> np.ndarray:
        """For each row, whether it has an unseen label or a gap, unless such gaps are a level."""
        if self.levels is None:
            return np.isnan(self.numbers(series, False))
        places = self.places(series, None)
        if None in self.levels and self.missing < _COMMON_GAPS * training_rows:
            return (places < 0) | (places == self.levels.index(None))
        return places < 0

    def has_events(self, levels: int) -> np.ndarray:
        """For each of its levels, whether it is none of the empty ones."""
        return ~np.isin(np.arange(levels), self.empty_levels or [])

    def _key(self, label: str | None) -> str | None:
        return label and code_of(appearance(label) if self.lenient else label)

    def unseen_message(self, shown: str, base: object) -> str:
        rule = "count as none of its levels" if base is None else f"count as {base!r}"
        rule = "get the average of its levels" if self.lenient else rule
        return f"The column {self.name!r} has values unseen in training: {shown}. They {rule}."


@dataclass
class Schema:
    columns: list[Column]

    @cached_property
    def terms(self) -> dict[str, list[str]]:
        """The features that belong together: here, those of each column."""
        return {column.name: column.names for column in self.columns}

    @cached_property
    def names(self) -> list[str]:
        return [name for names in self.terms.values() for name in names]

    @property
    def numeric(self) -> bool:
        return all(column.kind == "number" for column in self.columns)

    @property
    def has_gaps(self) -> bool:
        return any(column.missing and column.levels is None for column in self.columns)

    @cached_property
    def features(self) -> dict[str, np.ndarray]:
        """For each term, the numbers of its features."""
        ends = np.cumsum([len(names) for names in self.terms.values()], dtype=int)
        pairs = zip(self.terms.items(), ends, strict=True)
        return {term: np.arange(end - len(names), end) for (term, names), end in pairs}

    def spare_features(self, free: np.ndarray, present: np.ndarray, intercept: bool) -> list[int]:
        """The first indicator of each category that is wholly `free` of penalty and bounds.

        A category's indicators add up to the intercept's column, so one can be held at 0.
        """
        complete = (self.features[c.name] for c in self.columns if c.levels and not c.reference)
        found = (indicators[present[indicators]] for indicators in complete)
        return [own[0] for own in found if len(own) and free[own].all()][not intercept :]

    @property
    def nonnegative(self) -> np.ndarray:
        """For each feature, whether its coefficient must be 0 or more."""
        return np.zeros(len(self.names), bool)

    def terms_of(self, column: Column) -> list[str]:
        return [column.name]

    def along(self, varied: Column, values: np.ndarray) -> np.ndarray | csr_array:
        """The features of rows in which one column has these values, and the others are typical."""
        typical, rows = np.zeros(len(self.names)), np.arange(len(values))
        for column in (column for column in self.columns if column is not varied):
            own, levels = self.features[column.name], np.arange(len(column.levels or []))
            typical[own] = (
                levels[column.reference :] == column.typical if column.levels else column.typical
            )
        places = np.zeros(len(values), int)
        if varied.levels is not None:
            rows = rows[values >= varied.reference]
            places, values = values[rows].astype(int) - varied.reference, np.ones(len(values))
        cells = values[rows], (rows, self.features[varied.name][places])
        same = csr_array(np.ones((len(values), 1))) @ csr_array(typical[None])
        return same + csr_array(cells, shape=same.shape)

    def was_asked_for(self, name: str) -> bool:
        """Whether the user has named that column as a predictor."""
        return False

    def for_new_rows(
        self, frame: Frame, unseen: Notify
    ) -> tuple[np.ndarray | csr_array, list[Correction]]:
        """The matrix, and what gives each unseen label the average of its column's levels."""
        messages: list[str] = []
        X = self.encode(frame, unseen=messages.append)[0]
        if not messages:
            return X, []
        for message in messages:
            unseen(message)
        series, corrections = series_of(frame), []
        for column in self.columns:
            if column.levels and column.lenient:
                new = column.places(series[column.name], None) < 0
                corrections.append(self._correction(column, new))
        return X, corrections

    def _correction(self, column: Column, unseen: np.ndarray) -> Correction:
        has_events = column.has_events(len(column.levels or []))
        change = self._average(column, has_events)
        return Correction(
            pick=csr_array(1.0 * unseen[:, None]),
            change=change,
            to_empty=self._average(column, ~has_events) - change,
            empty_share=column.empty_share,
        )

    def _average(self, column: Column, levels: np.ndarray) -> csr_array:
        """One row of features: the mean of the indicators of the levels that are marked."""
        row = np.zeros((1, len(self.names)))
        row[0, self.features[column.name]] = levels[column.reference :] / max(levels.sum(), 1)
        return csr_array(row)

    def guessed_cells(self, frame: Frame, training_rows: int) -> dict[str, np.ndarray]:
        """For each column, the rows whose value the model does not know."""
        series = series_of(frame)
        return {c.name: c.is_guessed(series[c.name], training_rows) for c in self.columns}

    @property
    def categories(self) -> list[Column]:
        """The columns that have levels."""
        return [column for column in self.columns if column.levels]

    def level_totals(
        self, values: np.ndarray, X: np.ndarray | csr_array, table: object, position: np.ndarray
    ) -> dict[str, np.ndarray]:
        """For each category, the sum of the values in each level, of shape (levels, values).

        The values and X have a row for each of the table's rows at those positions.
        """
        by_feature = np.asarray(X.T @ values)
        totals = {}
        for column in self.categories:
            levels = by_feature[self.features[column.name]]
            base = values.sum(0) - levels.sum(0)
            totals[column.name] = np.vstack([base, levels]) if column.reference else levels
        return totals

    def encode(
        self, frame: Frame, used: np.ndarray | bool = True, unseen: Notify | None = None
    ) -> tuple[np.ndarray | csr_array, csr_array | None]:
        """The matrix, and a sparse mark of its filled cells if the training rows had any.

        Columns are matched by name. The matrix is sparse if it is large and mostly indicators.
        """
        series, m, start = series_of(frame), frame.shape[0], 0
        shape = m, len(self.names)
        sparse = is_worth_sparse(*shape, len(self.columns))
        X, cells, gaps = np.zeros((0, 0) if sparse else shape, order="F"), [], []
        for column in self.columns:
            if column.name not in series:
                raise no_such_column(column.name, series)
            if column.levels is None:
                values = column.numbers(series[column.name], used)
                rows, at, missing = np.arange(m), np.full(m, start), np.isnan(values)
                if column.fill is not None:
                    values[missing] = column.fill
                gaps.append(_Cells(np.ones(missing.sum()), rows[missing], at[missing]))
            else:
                at = column.places(series[column.name], unseen) - column.reference
                rows = np.flatnonzero(at >= 0)
                values, at = np.ones(len(rows)), start + at[rows]
            if sparse:
                cells.append(_Cells(values, rows, at))
            else:
                X[rows, at] = values
            start += len(column.names)

        def assembled(parts: list[_Cells]) -> csr_array:
            values, *places = map(np.concatenate, zip(*parts, strict=True))
            return csr_array((values, tuple(places)), shape=shape)

        matrix = assembled(cells) if sparse else np.ascontiguousarray(X)
        return matrix, assembled(gaps) if self.has_gaps else None


def is_worth_sparse(rows: int, features: int, columns: int) -> bool:
    """Each of the table's columns stores one entry in a row, however many features it makes."""
    mostly_zeros = features > _FEATURES_AN_ENTRY * columns
    return mostly_zeros and features > _FEW_FEATURES and rows * features > _FEW_CELLS


def positional(frame: Frame) -> Schema:
    """For a model that was fitted to an array: the frame's columns as numbers, in their order."""
    return Schema([Column(name, "number", 0) for name in series_of(frame)])


def feature_names(schema: Schema | None, n: int) -> list[str]:
    return [f"x{j}" for j in range(n)] if schema is None else schema.names
