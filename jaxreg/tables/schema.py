"""What a model remembers of a table's columns, and how they become the matrix X.

`survey.py` learns a `Schema` from the training rows. The model keeps it, so that new rows are
encoded as the training rows were. These words are used throughout `tables`:

    column    a column of the user's table
    feature   a column of X
    level     one of the values that a category had in training
    term      a set of features that belong together. Here each column is one term.
    gap       a missing value

A column of numbers or dates makes one feature, with its gaps filled by the training mean. A
category makes an indicator for each level, and any gaps in training are a level of their own. So
`age` and `city` might make the features "age", "city=Oslo", "city=Rome" and "city=(missing)".

`formulas.schema.FormulaSchema` is the subclass for features that a formula makes. Pickles name this
module, and pickles and model files hold the fields of `Column` and `Schema`, so those must stay.
"""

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
from jaxreg.tables.matrix import Entries, MatrixBuilder, is_worth_sparse, sparse_matrix
from jaxreg.tables.text import listing, no_such_column

if TYPE_CHECKING:
    from narwhals import Series

# A callback that receives a message about labels that were unseen in training.
Notify = Callable[[str], None]

GAP_LABEL = "(missing)"
_SECONDS_PER_DAY = 86_400
# Gaps in at least this share of a category's rows are taken to mean something, such as "no garage".
# The held-out residuals then include enough of those rows to give them prediction intervals. A row
# with a rarer gap counts as guessed (see `Column.is_guessed`), and may get no interval.
_MIN_MEANINGFUL_GAP_SHARE = 0.1


class Correction(NamedTuple):
    """A shift in the linear predictor that gives rows with an unseen label an average level.

    Rows that need the same change in their features form one "case".

    An "empty" level is one that had no events in training, or that lacked one of the classes. Its
    coefficient may be as good as minus infinity, and would swamp a plain average. So the empty
    levels and the others are averaged separately, and `shift` pools the two averages.
    """

    pick: csr_array  # (rows, cases): 1 where a row belongs to a case
    change: csr_array  # (cases, features): from the row's features to the non-empty levels' average
    to_empty: csr_array  # (cases, features): from that average to the empty levels' average
    empty_share: float  # the share of the training rows' weight that lay in empty levels

    def shift(self, coef: np.ndarray) -> np.ndarray:
        """Return what to add to each row's linear predictor, for coef of shape (features, outputs).

        The two averages are pooled as rates, and not as logs. Let s be `empty_share`, and d the
        empty levels' average predictor minus the other levels'. Where d < 0, the other levels' rate
        is multiplied by (1 - s) + s exp(-|d|), so levels with no events lower it by at most the
        share s. Where d > 0, as for a level with only successes, it is divided by that factor.
        """
        contrast = self.to_empty @ coef
        log_factor = np.log1p(self.empty_share * np.expm1(-abs(contrast)))
        shift_by_case = self.change @ coef - np.sign(contrast) * log_factor
        return np.asarray(self.pick @ shift_by_case)


@dataclass
class Column:
    """What was learned about one column of the training table.

    Attributes:
        name: The column's name.
        kind: "number", "date" or "category".
        missing: The number of gaps among the training rows.
        fill: The number that replaces a gap.
        levels: A category's labels, with None for the level of its gaps. None for other kinds.
        reference: Whether the first level is a reference level, and so has no indicator.
        lenient: Whether a label matches the level that it looks like, and an unseen label gets the
            average of the levels. It is False in model files of formats 1 and 2, where neither
            kind of label sets an indicator.
        span: The least and the greatest number in training.
        values: All the column's numbers, if it has so few that no others make sense.
        whole: Whether the column is in a formula, and held only whole numbers.
        typical: The value at which the column is held while another's effect is shown: the
            commonest value, or a quantity's mean or median. For a category it is a level's index.
        empty_levels: The indices of the levels that had no events, or lacked a class.
        empty_share: The share of the training rows' weight that lay in those levels.

    Model files of formats 1 and 2 lack the fields from `span` on, and format 3 lacks the last two.
    """

    name: str
    kind: str
    missing: int
    fill: float | None = None
    levels: list[str | None] | None = None
    reference: bool = False
    lenient: bool = False
    span: list[float] | None = None
    values: list[float] | None = None
    whole: bool = False
    typical: float | None = None
    empty_levels: list[int] | None = None
    empty_share: float = 0.0

    @property
    def level_labels(self) -> list[str]:
        """The levels as they are shown. The list is empty unless the column is a category."""
        return [GAP_LABEL if level is None else level for level in self.levels or []]

    @property
    def first_indicator(self) -> int:
        """The index of the first level that has an indicator."""
        return 1 if self.reference else 0

    @property
    def names(self) -> list[str]:
        """The names of the features that the column makes."""
        if self.levels is None:
            return [self.name]
        return [f"{self.name}={label}" for label in self.level_labels[self.first_indicator :]]

    @property
    def discrete(self) -> bool:
        """Whether the column takes only a few known values."""
        return self.levels is not None or self.values is not None

    def grid(self, points: int) -> np.ndarray:
        """Return the values at which to show the column's effect.

        These are a category's level indices, a discrete column's numbers, or else up to `points`
        evenly spaced numbers across the training range.
        """
        if self.levels is not None:
            return np.arange(len(self.levels))
        if self.values is not None:
            return np.array(self.values)

        low, high = self.span or (0, 0)
        evenly_spaced = np.linspace(low, high, points)
        return np.unique(evenly_spaced.round()) if self.whole else evenly_spaced

    def as_given(self, values: np.ndarray, gap: str | None = GAP_LABEL) -> np.ndarray:
        """Return encoded values as the table would hold them: as labels, dates or numbers.

        For a category, `values` are level indices, and `gap` is the label for the level of gaps.
        """
        if self.levels is not None:
            labels = np.array([gap if level is None else level for level in self.levels], object)
            return labels[values.astype(int)]
        if self.kind == "date":
            return np.rint(values * _SECONDS_PER_DAY).astype("datetime64[s]")
        return values

    def numbers(self, series: "Series", used: np.ndarray | bool) -> np.ndarray:
        """Return the series as floats with NaN for gaps, and refuse infinities in `used` rows."""
        # A series that holds nothing but gaps may have any dtype.
        if kind_of(series) != self.kind and series.null_count() < len(series):
            raise ValueError(
                f"The column {self.name!r} must hold {self.kind}s, but its type is {series.dtype}. "
                "Convert it."
            )

        values = as_numbers(series)
        infinite_rows = np.flatnonzero(np.isinf(values) & used)
        if len(infinite_rows):
            row = infinite_rows[0]
            raise ValueError(
                f"The column {self.name!r} holds {values[row]} at {wording.row(row)}. Correct it."
            )
        return values

    def places(self, series: "Series", unseen: Notify | None) -> np.ndarray:
        """Return each row's level index, or -1 for an unseen label, and tell `unseen` of those."""
        labels, label_of_row = as_labels(series)
        indices = self._level_indices(labels)

        new_labels = [label for label, index in zip(labels, indices, strict=True) if index < 0]
        if new_labels and unseen is not None:
            shown = [GAP_LABEL if label is None else label for label in dict.fromkeys(new_labels)]
            reference_level = self.levels[0] if self.levels and self.reference else None
            unseen(self.unseen_message(listing(shown), reference_level))
        return np.array(indices, int)[label_of_row]

    def _level_indices(self, labels: list[str | None]) -> list[int]:
        """Return each label's level index, by its exact spelling or else by its `_key`, or -1."""
        levels = self.levels or []
        by_spelling = {level: index for index, level in enumerate(levels)}

        # Levels that look alike, such as AA and Aa, match only their exact spelling.
        keys = [self._key(level) for level in levels]
        counts = Counter(keys)
        by_key = {
            key: index for index, key in enumerate(keys) if counts[key] == 1 or not self.lenient
        }

        return [by_spelling.get(label, by_key.get(self._key(label), -1)) for label in labels]

    def _key(self, label: str | None) -> str | None:
        """Return the normal form in which a label is compared with the levels."""
        if not label:
            return label
        return code_of(appearance(label) if self.lenient else label)

    def is_guessed(self, series: "Series", training_rows: int) -> np.ndarray:
        """Return a mask of the rows whose value the model has to guess.

        In a column of numbers, those are the gaps. In a category, they are the unseen labels, and
        also the gaps unless those were common in training.
        """
        if self.levels is None:
            return np.isnan(self.numbers(series, used=False))

        indices = self.places(series, unseen=None)
        gaps_are_rare = self.missing < _MIN_MEANINGFUL_GAP_SHARE * training_rows
        if None in self.levels and gaps_are_rare:
            return (indices < 0) | (indices == self.levels.index(None))
        return indices < 0

    def has_events(self, levels: int) -> np.ndarray:
        """Return a mask of length `levels` that is False at the `empty_levels`."""
        return ~np.isin(np.arange(levels), self.empty_levels or [])

    def unseen_message(self, shown: str, reference_level: object) -> str:
        """Return the message that lists unseen labels, and says how they are treated."""
        if self.lenient:
            rule = "get the average effect of the known levels"
        elif reference_level is None:
            rule = "count as none of its levels"
        else:
            rule = f"count as {reference_level!r}"
        return f"The column {self.name!r} has values unseen in training: {shown}. They {rule}."


@dataclass
class Schema:
    """The columns that a model was trained on, in the order of their features."""

    columns: list[Column]

    @cached_property
    def terms(self) -> dict[str, list[str]]:
        """The names of each term's features."""
        return {column.name: column.names for column in self.columns}

    @cached_property
    def names(self) -> list[str]:
        """The names of all the features, in the order of X's columns."""
        return [name for names in self.terms.values() for name in names]

    @cached_property
    def features(self) -> dict[str, np.ndarray]:
        """The indices in X of each term's features."""
        indices = {}
        start = 0
        for term, names in self.terms.items():
            indices[term] = np.arange(start, start + len(names))
            start += len(names)
        return indices

    @property
    def numeric(self) -> bool:
        """Whether each feature is a column of numbers, just as the table holds it."""
        return all(column.kind == "number" for column in self.columns)

    @property
    def has_gaps(self) -> bool:
        """Whether X holds filled gaps, which each fold must fill again with its own means."""
        return any(column.missing and column.levels is None for column in self.columns)

    @property
    def categories(self) -> list[Column]:
        """The columns that have levels."""
        return [column for column in self.columns if column.levels]

    @property
    def nonnegative(self) -> np.ndarray:
        """A mask of the features whose coefficients must be 0 or more. Only formulas have any."""
        return np.zeros(len(self.names), bool)

    def terms_of(self, column: Column) -> list[str]:
        """Return the names of the terms that use the column."""
        return [column.name]

    def was_asked_for(self, name: str) -> bool:
        """Return whether the user named that column as a predictor, as only a formula can."""
        return False

    def encode(
        self, frame: Frame, used: np.ndarray | bool = True, unseen: Notify | None = None
    ) -> tuple[np.ndarray | csr_array, csr_array | None]:
        """Return X for the frame, and a sparse matrix with a 1 wherever a gap in X was filled.

        Columns are matched by name. X is sparse if it is large and mostly indicators. The second
        result is None unless the training rows had such gaps. Only the rows in the mask `used`
        must be finite. An unseen label sets no indicator, and is reported to `unseen`.
        """
        series = series_of(frame)
        row_count = frame.shape[0]
        shape = (row_count, len(self.names))
        builder = MatrixBuilder(shape, sparse=is_worth_sparse(*shape, len(self.columns)))
        gaps = []

        first_feature = 0
        for column in self.columns:
            if column.name not in series:
                raise no_such_column(column.name, series)

            if column.levels is None:
                values = column.numbers(series[column.name], used)
                rows = np.arange(row_count)
                features = np.full(row_count, first_feature)
                is_gap = np.isnan(values)
                if column.fill is not None:
                    values[is_gap] = column.fill
                gaps.append(Entries(np.ones(is_gap.sum()), rows[is_gap], features[is_gap]))
            else:
                # This is negative for the reference level, and for an unseen label.
                indicators = column.places(series[column.name], unseen) - column.first_indicator
                rows = np.flatnonzero(indicators >= 0)
                values = np.ones(len(rows))
                features = first_feature + indicators[rows]

            builder.add(Entries(values, rows, features))
            first_feature += len(column.names)

        X = builder.finish()
        filled = sparse_matrix(gaps, shape) if self.has_gaps else None
        return X, filled

    def for_new_rows(
        self, frame: Frame, unseen: Notify
    ) -> tuple[np.ndarray | csr_array, list[Correction]]:
        """Return X for rows to predict, and the corrections for any unseen labels in them."""
        messages: list[str] = []
        X, _ = self.encode(frame, unseen=messages.append)
        if not messages:
            return X, []
        for message in messages:
            unseen(message)

        series = series_of(frame)
        corrections = []
        for column in self.columns:
            if column.levels and column.lenient:
                is_unseen = column.places(series[column.name], unseen=None) < 0
                corrections.append(self._correction(column, is_unseen))
        return X, corrections

    def _correction(self, column: Column, is_unseen: np.ndarray) -> Correction:
        """Return one column's correction. Its unseen rows set no indicator, so are all one case."""
        has_events = column.has_events(len(column.levels or []))
        average = self._average_of_levels(column, has_events)
        return Correction(
            pick=csr_array(is_unseen[:, None].astype(float)),
            change=average,
            to_empty=self._average_of_levels(column, ~has_events) - average,
            empty_share=column.empty_share,
        )

    def _average_of_levels(self, column: Column, chosen: np.ndarray) -> csr_array:
        """Return a row of shape (1, features): the mean of the `chosen` levels' indicators."""
        row = np.zeros((1, len(self.names)))
        count = max(chosen.sum(), 1)
        row[0, self.features[column.name]] = chosen[column.first_indicator :] / count
        return csr_array(row)

    def imputed_cells(self, frame: Frame, training_rows: int) -> dict[str, np.ndarray]:
        """Return, for each column, a mask of the rows whose value the model has to guess."""
        series = series_of(frame)
        return {
            column.name: column.is_guessed(series[column.name], training_rows)
            for column in self.columns
        }

    def along(self, varied: Column, values: np.ndarray) -> np.ndarray | csr_array:
        """Return X for rows in which one column takes these values, and the others are typical.

        For a category, `values` are level indices. The shape is (len(values), features).
        """
        typical_row = csr_array(self._typical_features(omitted=varied)[None])
        typical_rows = csr_array(np.ones((len(values), 1))) @ typical_row

        if varied.levels is None:
            rows = np.arange(len(values))
            offsets = np.zeros(len(values), int)
            entries = values
        else:
            rows = np.flatnonzero(values >= varied.first_indicator)
            offsets = values[rows].astype(int) - varied.first_indicator
            entries = np.ones(len(rows))
        features = self.features[varied.name][offsets]
        return typical_rows + csr_array((entries, (rows, features)), shape=typical_rows.shape)

    def _typical_features(self, omitted: Column) -> np.ndarray:
        """Return the features of a row of typical values, with zeros for the `omitted` column."""
        row = np.zeros(len(self.names))
        for column in self.columns:
            if column is omitted:
                continue
            features = self.features[column.name]
            if column.levels:
                levels = np.arange(column.first_indicator, len(column.levels))
                row[features] = levels == column.typical
            else:
                row[features] = column.typical
        return row

    def redundant_features(
        self, free: np.ndarray, present: np.ndarray, intercept: bool
    ) -> list[int]:
        """Return the indices of the redundant indicators, whose coefficients can be held at 0.

        A category's indicators add up to the intercept's column. A penalty or a bound settles that
        collinearity, but a category with neither must give up its first indicator.

        `free` marks the features with no penalty and no bounds, and `present` marks those that
        occur in the rows.
        """
        spare = []
        for column in self.columns:
            if not column.levels or column.reference:
                continue
            indicators = self.features[column.name]
            indicators = indicators[present[indicators]]
            if len(indicators) and free[indicators].all():
                spare.append(indicators[0])

        # Without an intercept, the first such category takes its place and keeps all its levels.
        return spare if intercept else spare[1:]

    def level_totals(
        self, values: np.ndarray, X: np.ndarray | csr_array, table: object, position: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return, for each category, the sums of `values` by level, of shape (levels, k).

        `values` has shape (rows, k). It and X hold the rows of `table` whose indices are
        `position`. The levels are read from X here, and from the table in `FormulaSchema`.
        """
        by_feature = np.asarray(X.T @ values)
        totals = {}
        for column in self.categories:
            by_level = by_feature[self.features[column.name]]
            if column.reference:
                in_reference_level = values.sum(0) - by_level.sum(0)
                by_level = np.vstack([in_reference_level, by_level])
            totals[column.name] = by_level
        return totals


def positional(frame: Frame) -> Schema:
    """Return a schema that reads all the frame's columns as numbers, in their order.

    It lets a model that was fitted to an array predict from a frame.
    """
    return Schema([Column(name, kind="number", missing=0) for name in series_of(frame)])


def feature_names(schema: Schema | None, n: int) -> list[str]:
    """Return the schema's feature names, or x0, x1, ... for an array with n columns."""
    if schema is None:
        return [f"x{j}" for j in range(n)]
    return schema.names
