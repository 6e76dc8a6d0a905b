"""The schema of a model whose features are made by a formula.

A frame becomes X in two steps. `prepared_columns` reads the formula's columns as `Schema` would:
dates become days, gaps are filled, and labels are matched with the training levels. The `Evaluator`
then runs the formula on those columns. See `tables/schema.py` for the words column, feature, level
and term.

A formula has two kinds of category. A "labelled" column holds labels, and its `Column` has the
levels. A "coded" column holds numbers that `C(column)` takes for the codes of levels. It remains a
column of numbers to the other terms, so its levels are kept by the `Evaluator`.
"""

import importlib.util
import re
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from scipy.sparse import csr_array

from jaxreg import wording
from jaxreg.extras import require
from jaxreg.tables.formulas.evaluation import Evaluator
from jaxreg.tables.formulas.expressions import alias
from jaxreg.tables.formulas.formula import (
    INTERCEPT,
    Factor,
    Formula,
    is_monotone_curve,
    label,
    values_named,
)
from jaxreg.tables.formulas.state import packed
from jaxreg.tables.formulas.unseen import Unseen, corrections
from jaxreg.tables.frames import Frame, as_numbers, is_frame, series_of
from jaxreg.tables.schema import GAP_LABEL, Column, Correction, Notify, Schema
from jaxreg.tables.survey import is_id_like
from jaxreg.tables.text import listing, no_such_column

if TYPE_CHECKING:
    from pandas import DataFrame

Record: TypeAlias = dict[str, Any]  # an object in a model file's JSON

# A column with at most this many distinct numbers has its effect shown at each, as a category has.
# The exact value is a tuning choice.
_MAX_DISCRETE_VALUES = 12


@dataclass
class FormulaSchema(Schema):
    """A schema whose terms are a formula's. Its `columns` are those of the table that they use."""

    evaluator: Evaluator
    made: dict[str, list[str]]  # the names of each term's features

    @classmethod
    def learned(
        cls, formula: Formula, plain: Schema, frame: Frame, weights: np.ndarray, all_levels: bool
    ) -> Self:
        """Return the schema that a formula learns from the frame's rows of positive weight.

        `plain` is the schema that its columns would have without a formula. `all_levels` is as in
        `Evaluator`.
        """
        used = weights > 0
        columns = [
            replace(column, reference=bool(column.levels))
            for column in plain.columns
            if column.name in formula.columns
        ]
        for column in columns:
            if column.levels is not None:
                continue
            values = as_numbers(series_of(frame)[column.name])[used]
            is_coded = column.name in formula.coded_columns
            if is_coded:
                _check_codes(column, values)
            _set_typical_values(column, values, weights[used], is_coded)

        untrained = Evaluator(
            formula=formula,
            labelled=_labelled(columns),
            transforms=packed({}),
            levels=packed({}),
            all_levels=all_levels,
            mended=True,
        )
        data, _ = cls(columns, untrained, made={}).prepared_columns(frame, used, unseen=None)
        evaluated = untrained.of(data)
        trained = replace(untrained, transforms=evaluated.transforms, levels=evaluated.levels)
        return cls(columns, trained, evaluated.made)

    def record(self) -> Record:
        """Return what a model file holds of the schema, besides its columns."""
        return {
            "text": self.formula.text,
            "terms": self.formula.terms,
            "features": self.made,
            "transforms": self.evaluator.transforms,
            "levels": self.evaluator.levels,
            "all_levels": self.evaluator.all_levels,
            "mended": self.evaluator.mended,
        }

    @classmethod
    def restored(cls, columns: list[Column], record: Record, scope: dict[str, object]) -> Self:
        """Return the schema that a `record` describes. `scope` is as in `Formula`."""
        formula = Formula(
            text=record["text"],
            terms=[tuple(Factor(*factor) for factor in term) for term in record["terms"]],
            columns=[column.name for column in columns],
            scope=scope,
        )
        evaluator = Evaluator(
            formula=formula,
            labelled=_labelled(columns),
            transforms=record["transforms"],
            levels=record["levels"],
            # Model files of formats 1 and 2 lack these two.
            all_levels=record.get("all_levels", False),
            mended=record.get("mended", False),
        )
        return cls(columns, evaluator, record["features"])

    def __setstate__(self, state: Record) -> None:
        """Restore a pickled schema. One of format 2 holds the evaluator's fields as its own."""
        if "evaluator" not in state:
            formula = state["formula"]
            record = state | {
                "text": formula.text,
                "terms": formula.terms,
                "features": state["made"],
            }
            state = vars(self.restored(state["columns"], record, formula.scope))
        vars(self).update(state)

    def check_restored(self) -> None:
        """Raise an error if a restored formula does not make the features that its file names."""
        # These two fail if their parts of the file are malformed.
        names = self.names
        self.evaluator.known_levels()

        # A spline with extrapolation="raise" may well refuse the row on which the formula is tried.
        if not importlib.util.find_spec("formulaic") or "raise" in self.formula.text:
            return
        names_by_term = self._feature_names_from(self.evaluator)
        names_made = [name for term_names in names_by_term.values() for name in term_names]
        if names_made != names:
            raise ValueError("its formula does not make its features")

    def _feature_names_from(self, evaluator: Evaluator) -> dict[str, list[str]]:
        """Return the names of each term's features, by evaluating one made-up row."""
        # The row has each category's first level, and gaps that will be filled with the means.
        row = {
            column.name: column.levels[:1] if column.levels else [np.nan] for column in self.columns
        }
        frame = require("pandas", "formulas").DataFrame(row, index=[0])
        with warnings.catch_warnings(action="ignore"):
            data, _ = self.prepared_columns(frame, np.ones(1, bool), unseen=None)
            return evaluator.of(data).made

    @property
    def formula(self) -> Formula:
        return self.evaluator.formula

    @cached_property
    def terms(self) -> dict[str, list[str]]:
        return self.made

    @property
    def numeric(self) -> bool:
        return False

    @property
    def has_gaps(self) -> bool:
        """Always False. Filled gaps have passed through the transforms, so X cannot be refilled."""
        return False

    @property
    def categories(self) -> list[Column]:
        """The labelled columns and the coded ones."""
        coded = self.formula.coded_columns
        return [
            column
            for column in self.columns
            if column.levels or (column.name in coded and self._known_codes(column))
        ]

    @property
    def nonnegative(self) -> np.ndarray:
        """A mask of the features of monotone curves, whose coefficients must be 0 or more."""
        mask = super().nonnegative
        for term in self.formula.terms:
            if any(is_monotone_curve(factor) for factor in term):
                mask[self.features[label(term)]] = True
        return mask

    def terms_of(self, column: Column) -> list[str]:
        return [label(term) for term in self.formula.terms if column.name in values_named([term])]

    def was_asked_for(self, name: str) -> bool:
        """Return whether the formula spells out the name, and does not just include it by a dot."""
        # For the name "id", this matches in "y ~ log(id)", but not in "y ~ width + id.2".
        whole_name = rf"(?<![\w.]){re.escape(name)}(?![\w.])"
        return re.search(whole_name, self.formula.text) is not None

    def encode(
        self, frame: Frame, used: np.ndarray | bool = True, unseen: Notify | None = None
    ) -> tuple[np.ndarray | csr_array, None]:
        """Return X for the frame, and None (see `has_gaps`). Only the `used` rows are evaluated."""
        rows = np.broadcast_to(used, frame.shape[0])
        if not rows.any():
            return np.zeros((len(rows), len(self.names))), None
        data, _ = self.prepared_columns(frame, rows, unseen)
        return self._matrix(data, rows), None

    def for_new_rows(
        self, frame: Frame, unseen: Notify
    ) -> tuple[np.ndarray | csr_array, list[Correction]]:
        """Return X for rows to predict, and the corrections for any unseen labels in them."""
        if frame.shape[0] == 0:
            X, _ = self.encode(frame)
            return X, []

        rows = np.ones(frame.shape[0], bool)
        data, unseen_labels = self.prepared_columns(frame, rows, unseen)
        X = self._matrix(data, rows)
        return X, list(corrections(self.evaluator, self.features, data, X, unseen_labels))

    def prepared_columns(
        self, frame: Frame, rows: np.ndarray, unseen: Notify | None
    ) -> tuple["DataFrame", dict[str, Unseen]]:
        """Return a frame for the `Evaluator`, and an `Unseen` for each column with unseen labels.

        Both results cover the rows that the mask `rows` marks, and are keyed by the columns'
        aliases. In the frame, the first level stands in for an unseen label. The second result has
        only the columns that are `Column.lenient`, since the others get no correction.
        """
        pandas = require("pandas", "formulas")
        series = series_of(frame)
        data = {}
        unseen_labels = {}

        for column in self.columns:
            if column.name not in series:
                raise no_such_column(column.name, series)

            key = alias(column.name)
            if column.levels is not None:
                labels = column.level_labels
                indices = column.places(series[column.name], unseen)[rows]
                data[key] = pandas.Categorical.from_codes(indices.clip(0), labels)
                levels = pandas.Categorical(labels, categories=labels)
                is_unseen = indices < 0
            else:
                values = column.numbers(series[column.name], rows)[rows]
                gaps = np.isnan(values)
                if column.fill is not None:
                    values[gaps] = column.fill
                data[key] = values
                if column.name not in self.formula.coded_columns:
                    continue

                # A coded column appears a second time, under the alias that C() reads.
                key = alias(column.name, coded=True)
                levels = self._known_codes(column)
                data[key], is_unseen = _as_codes(column, values, gaps, levels, unseen)

            if column.lenient and is_unseen.any():
                unseen_labels[key] = Unseen(is_unseen, pandas.Series(levels), column)

        return pandas.DataFrame(data, index=range(rows.sum()), copy=False), unseen_labels

    def _known_codes(self, column: Column) -> list[float | str]:
        """Return the levels of a coded column. The list is empty until they have been learned."""
        factor_code = self.formula.coded_columns[column.name]
        return self.evaluator.known_levels().get(factor_code, [])

    def _matrix(self, data: "DataFrame", rows: np.ndarray) -> np.ndarray | csr_array:
        """Return X with a row for each entry of the mask `rows`. `data` holds the marked rows."""
        evaluated = self.evaluator.of(data)
        if evaluated.made != self.made:
            raise ValueError(
                "The formula gives other features than it did in training. Check that each of its "
                "functions treats new rows as it treated the training rows."
            )
        X = evaluated.X
        del evaluated  # X is copied below, and the original can then be freed.
        self._check_finite(X, np.flatnonzero(rows))

        # An unmarked row has no weight and may hold anything. A copy of a marked row stands in for
        # it until it is dropped.
        if not rows.all():
            X = X[rows.cumsum() - 1]
        return np.ascontiguousarray(X) if isinstance(X, np.ndarray) else X

    def _check_finite(self, X: np.ndarray | csr_array, frame_rows: np.ndarray) -> None:
        """Raise an error for a value such as log(0). X's rows are the frame's at `frame_rows`."""
        bad_features = np.flatnonzero(~np.isfinite(X.sum(0)))
        if not len(bad_features):
            return

        feature = bad_features[0]
        values = X[:, feature] if isinstance(X, np.ndarray) else X[:, [feature]].toarray()[:, 0]
        row = np.isfinite(values).argmin()
        raise ValueError(
            f"The formula's {self.names[feature]!r} is {values[row]} at "
            f"{wording.row(frame_rows[row])}. Correct the row, or use a transform that suits all "
            "the values, such as log1p."
        )

    def along(self, varied: Column, values: np.ndarray) -> np.ndarray | csr_array:
        """Return X for rows in which one column takes these values, and the others are typical."""
        pandas = require("pandas", "formulas")
        columns = {}
        for column in self.columns:
            encoded = values if column is varied else np.full(len(values), column.typical)
            columns[column.name] = column.as_given(encoded, gap=None)
        X, _ = self.encode(pandas.DataFrame(columns))
        return X

    def redundant_features(
        self, free: np.ndarray, present: np.ndarray, intercept: bool
    ) -> list[int]:
        """Return the indices of the redundant features in the terms with no penalty or bounds.

        formulaic knows which levels to drop to give a formula full rank. So those terms are
        evaluated as a formula of their own, and the features that it lacks are the redundant ones.
        """
        free_terms = [
            term
            for term in self.formula.terms
            if term == INTERCEPT or free[self.features[label(term)]].all()
        ]
        has_redundant_levels = self.evaluator.all_levels and self.evaluator.known_levels()
        if not has_redundant_levels or all(term == INTERCEPT for term in free_terms):
            return []

        spare: list[int] = []
        full_rank = self._feature_names_from(self.evaluator.reduced(free_terms))
        for term, full_rank_names in full_rank.items():
            needed = _without_treatment_marks(full_rank_names)
            names = _without_treatment_marks(self.made[term])
            if set(needed) <= set(names):
                spare += self.features[term][~np.isin(names, needed)].tolist()
            elif len(needed) == len(names) - 1:
                # For a:b beside only an intercept, formulaic picks a basis with other names. It has
                # one feature fewer, and any one cell of a:b can go.
                spare.append(self.features[term][0])
        return spare

    def imputed_cells(self, frame: Frame, training_rows: int) -> dict[str, np.ndarray]:
        """Return the masks that `Schema` does, but with unseen codes for each coded column."""
        coded = [column for column in self.categories if not column.levels]
        unseen_codes = {column.name: self._level_indices(column, frame) < 0 for column in coded}
        return super().imputed_cells(frame, training_rows) | unseen_codes

    def level_totals(
        self, values: np.ndarray, X: np.ndarray | csr_array, table: object, position: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return the sums that `Schema` does, but from the table: X may code levels in any way."""
        assert is_frame(table)
        totals = {}
        for column in self.categories:
            indices = self._level_indices(column, table)[position].clip(0)
            level_count = len(column.levels or self._known_codes(column))
            sums = [np.bincount(indices, weights, minlength=level_count) for weights in values.T]
            totals[column.name] = np.transpose(sums)
        return totals

    def _level_indices(self, column: Column, frame: Frame) -> np.ndarray:
        """Return each row's level index in a labelled or coded column, or -1 if it is unseen."""
        series = series_of(frame)[column.name]
        if column.levels:
            return column.places(series, unseen=None)
        codes = require("pandas", "formulas").Index(self._known_codes(column))
        return np.asarray(codes.get_indexer(column.numbers(series, used=False)))


def _labelled(columns: list[Column]) -> list[str]:
    return [column.name for column in columns if column.levels is not None]


def _without_treatment_marks(names: list[str]) -> list[str]:
    """Return "g[b]" for "g[T.b]", formulaic's name for b's indicator beside a reference level."""
    return [name.replace("[T.", "[") for name in names]


def _as_codes(
    column: Column,
    values: np.ndarray,
    gaps: np.ndarray,
    levels: list[float | str],
    unseen: Notify | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a coded column's numbers as C() takes them, and a mask of the unseen ones.

    `values` has been filled at the `gaps`. `levels` is empty in training, when nothing is unseen.
    """
    is_unseen = np.zeros(len(values), bool)
    if levels:
        is_unseen = ~np.isin(values, levels)
        if column.lenient:
            is_unseen |= gaps  # The mean that filled a gap may happen to equal a code.

    if is_unseen.any():
        if unseen is not None:
            new_codes = np.unique(np.where(gaps, np.nan, values)[is_unseen])
            shown = listing(GAP_LABEL if np.isnan(code) else f"{code:g}" for code in new_codes)
            unseen(column.unseen_message(shown, levels[0]))
        values = np.where(is_unseen, levels[0], values)

    # With integers, a feature is named C(zip)[3] and not C(zip)[3.0].
    if (values % 1 == 0).all():
        values = values.astype(int)
    return values, is_unseen


def _set_typical_values(
    column: Column, values: np.ndarray, weights: np.ndarray, is_coded: bool
) -> None:
    """Set, in place, the values at which a column's effect is shown, to numbers that occur.

    A term such as I(pools > 0) or I(rooms == 2) would misread a mean or a fraction. So the typical
    value is the weighted mode if the column is discrete, and else the weighted median.
    """
    finite = np.isfinite(values)
    if not finite.any():
        return
    distinct, index_of_row = np.unique(values[finite], return_inverse=True)
    value_weights = np.bincount(index_of_row, weights[finite])

    if is_coded or len(distinct) <= _MAX_DISCRETE_VALUES:
        column.values = distinct.tolist()
        typical = value_weights.argmax()
    else:
        column.values = None
        typical = value_weights.cumsum().searchsorted(value_weights.sum() / 2)
    column.typical = float(distinct[typical])
    column.whole = bool((distinct % 1 == 0).all())


def _check_codes(column: Column, values: np.ndarray) -> None:
    """Raise an error if a column of numbers cannot serve as the codes of levels in C()."""
    declare = wording.either("Give it a categorical type", "Pass it to --categorical")
    if column.missing:
        raise ValueError(
            f"The column {column.name!r} has gaps, and a mean is no level for C(). {declare}, "
            "which makes the gap a level of its own."
        )

    distinct = len(np.unique(values))
    if is_id_like(distinct, len(values)):
        raise ValueError(
            f"C({column.name}) would have {distinct:,} levels for {len(values):,} rows. Leave out "
            f"C() if it is a quantity. {declare} if it does hold codes."
        )
