"""A table's columns through a formula. Gaps, dates and levels are read as for any frame."""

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
    is_monotone,
    label,
    values_named,
)
from jaxreg.tables.formulas.state import packed
from jaxreg.tables.formulas.unseen import Unseen, corrections
from jaxreg.tables.frames import Frame, as_numbers, is_frame, series_of
from jaxreg.tables.schema import Column, Correction, Notify, Schema
from jaxreg.tables.survey import is_id_like
from jaxreg.tables.text import listing, no_such_column

if TYPE_CHECKING:
    from pandas import DataFrame

Record: TypeAlias = dict[str, Any]  # JSON
_FEW_VALUES = 12  # so few numbers are shown one by one, as levels are
_LEARNED = ("transforms", "levels", "all_levels", "mended")


@dataclass
class FormulaSchema(Schema):
    """`columns` are those of the table. The features are made from them, term by term."""

    evaluator: Evaluator
    made: dict[str, list[str]]  # each term's features

    @classmethod
    def learned(
        cls, formula: Formula, plain: Schema, frame: Frame, weights: np.ndarray, all_levels: bool
    ) -> Self:
        """From the rows that have weight. `plain` has the formula's columns."""
        used = weights > 0
        columns = [
            replace(column, reference=bool(column.levels))
            for column in plain.columns
            if column.name in formula.columns
        ]
        for column in (column for column in columns if column.levels is None):
            values = as_numbers(series_of(frame)[column.name])[used]
            if coded := column.name in formula.coded_columns:
                _check_codes(column, values)
            _keep_to_real_values(column, values, weights[used], coded)
        blank = Evaluator(
            formula=formula, labelled=_labelled(columns), transforms=packed({}), levels=packed({}),
            all_levels=all_levels, mended=True,
        )  # fmt: skip
        found = blank.of(cls(columns, blank, {})._cleaned(frame, used, None)[0])
        evaluator = replace(blank, transforms=found.transforms, levels=found.levels)
        return cls(columns, evaluator, found.made)

    def record(self) -> Record:
        """With `columns`, all that `restored` needs."""
        learned = {name: getattr(self.evaluator, name) for name in _LEARNED}
        formula = self.formula
        return {"text": formula.text, "terms": formula.terms, "features": self.made, **learned}

    @classmethod
    def restored(cls, columns: list[Column], record: Record, scope: dict[str, object]) -> Self:
        formula = Formula(
            text=record["text"],
            terms=[tuple(Factor(*factor) for factor in term) for term in record["terms"]],
            columns=[column.name for column in columns],
            scope=scope,
        )
        record = {"all_levels": False, "mended": False} | record  # formats 1 and 2 lack these
        learned = {name: record[name] for name in _LEARNED}
        evaluator = Evaluator(formula=formula, labelled=_labelled(columns), **learned)
        return cls(columns, evaluator, record["features"])

    def check_sound(self) -> None:
        """That what was restored makes the features that it names, where that can be tried."""
        names = self.names
        self.evaluator.known_levels()
        # A spline that is told to refuse may well refuse the typical row.
        if not importlib.util.find_spec("formulaic") or "raise" in self.formula.text:
            return
        if [n for own in self._names_from(self.evaluator).values() for n in own] != names:
            raise ValueError("its formula does not make its features")

    def _names_from(self, evaluator: Evaluator) -> dict[str, list[str]]:
        """Each term's features, from a row of means and first levels."""
        typical = {c.name: c.levels[:1] if c.levels else [np.nan] for c in self.columns}
        frame = require("pandas", "formulas").DataFrame(typical, index=[0])
        with warnings.catch_warnings(action="ignore"):
            return evaluator.of(self._cleaned(frame, np.ones(1, bool), None)[0]).made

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
        """A filled value passes through the transforms, so folds cannot fill it again."""
        return False

    @property
    def nonnegative(self) -> np.ndarray:
        marks = super().nonnegative
        for term in filter(is_monotone, self.formula.terms):
            marks[self.features[label(term)]] = True
        return marks

    def terms_of(self, column: Column) -> list[str]:
        return [label(term) for term in self.formula.terms if column.name in values_named([term])]

    def along(self, varied: Column, values: np.ndarray) -> np.ndarray | csr_array:
        pandas, columns = require("pandas", "formulas"), {}
        for column in self.columns:
            own = values if column is varied else np.full(len(values), column.typical)
            columns[column.name] = column.as_given(own, gap=None)
        return self.encode(pandas.DataFrame(columns))[0]

    def was_asked_for(self, name: str) -> bool:
        return re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", self.formula.text) is not None

    def spare_features(self, free: np.ndarray, present: np.ndarray, intercept: bool) -> list[int]:
        """Those that the wholly free terms would lack, were they a formula of their own."""
        evaluator, places = self.evaluator, self.features
        terms = [t for t in self.formula.terms if t == INTERCEPT or free[places[label(t)]].all()]
        if not (evaluator.all_levels and evaluator.known_levels() and set(terms) - {INTERCEPT}):
            return []
        spare: list[int] = []
        for term, names in self._names_from(evaluator.reduced(terms)).items():
            kept, own = ([n.replace("[T.", "[") for n in a] for a in (names, self.made[term]))
            if set(kept) <= set(own):
                spare += places[term][~np.isin(own, kept)].tolist()
            elif len(kept) == len(own) - 1:  # the cells of a:b, beside an intercept alone
                spare.append(places[term][0])
        return spare

    def for_new_rows(
        self, frame: Frame, unseen: Notify
    ) -> tuple[np.ndarray | csr_array, list[Correction]]:
        rows = np.ones(frame.shape[0], bool)
        if not rows.any():
            return self.encode(frame)[0], []
        data, new = self._cleaned(frame, rows, unseen)
        X = self._matrix(data, rows)
        return X, list(corrections(self.evaluator, self.features, data, X, new))

    @property
    def categories(self) -> list[Column]:
        coded = self.formula.coded_columns
        return [c for c in self.columns if c.levels or (c.name in coded and self._codes(c))]

    def _places(self, column: Column, frame: Frame) -> np.ndarray:
        """Each row's place among the levels of one of the `categories`, or -1 for none."""
        series = series_of(frame)[column.name]
        if column.levels:
            return column.places(series, None)
        codes = require("pandas", "formulas").Index(self._codes(column))
        return np.asarray(codes.get_indexer(column.numbers(series, False)))

    def guessed_cells(self, frame: Frame, training_rows: int) -> dict[str, np.ndarray]:
        coded = (column for column in self.categories if not column.levels)
        unseen = {column.name: self._places(column, frame) < 0 for column in coded}
        return super().guessed_cells(frame, training_rows) | unseen

    def level_totals(
        self, values: np.ndarray, X: np.ndarray | csr_array, table: object, position: np.ndarray
    ) -> dict[str, np.ndarray]:
        """The levels are read from the table, since the features may code them in any way."""
        assert is_frame(table)
        totals = {}
        for column in self.categories:
            places = self._places(column, table)[position].clip(0)
            count = len(column.levels or self._codes(column))
            totals[column.name] = np.transpose([np.bincount(places, v, count) for v in values.T])
        return totals

    def encode(
        self, frame: Frame, used: np.ndarray | bool = True, unseen: Notify | None = None
    ) -> tuple[np.ndarray | csr_array, None]:
        rows = np.broadcast_to(used, frame.shape[0])
        if not rows.any():
            return np.zeros((len(rows), len(self.names))), None
        return self._matrix(self._cleaned(frame, rows, unseen)[0], rows), None

    def _matrix(self, data: "DataFrame", rows: np.ndarray) -> np.ndarray | csr_array:
        X, made, *_ = self.evaluator.of(data)
        if made != self.made:
            raise ValueError(
                "The formula now gives other features than it did in training. Check that each of "
                "its functions treats new rows as it treated those."
            )
        self._check_finite(X, np.flatnonzero(rows))
        # A row of weight 0 may hold anything, so another stands in until it is dropped.
        X = X if rows.all() else X[rows.cumsum() - 1]
        return np.ascontiguousarray(X) if isinstance(X, np.ndarray) else X

    def _check_finite(self, X: np.ndarray | csr_array, position: np.ndarray) -> None:
        for j in np.flatnonzero(~np.isfinite(X.sum(0)))[:1]:
            values = X[:, j] if isinstance(X, np.ndarray) else X[:, [j]].toarray()[:, 0]
            row = np.isfinite(values).argmin()
            raise ValueError(
                f"The formula's {self.names[j]!r} is {values[row]} at "
                f"{wording.row(position[row])}. Correct the row, or use a transform that suits all "
                "the values, such as log1p."
            )

    def _cleaned(
        self, frame: Frame, rows: np.ndarray, unseen: Notify | None
    ) -> tuple["DataFrame", dict[str, Unseen]]:
        """The columns by their aliases, and where those that are lenient hold no level."""
        pandas, series, clean, new = require("pandas", "formulas"), series_of(frame), {}, {}
        for column in self.columns:
            if column.name not in series:
                raise no_such_column(column.name, series)
            name = alias(column.name)
            if column.levels is not None:
                labels = ["(missing)" if level is None else level for level in column.levels]
                places = column.places(series[column.name], unseen)[rows]
                clean[name] = pandas.Categorical.from_codes(places.clip(0), labels)
                levels, unknown = pandas.Categorical(labels, labels), places < 0
            else:
                clean[name] = values = column.numbers(series[column.name], rows)[rows]
                gaps = np.isnan(values)
                values[gaps] = np.nan if column.fill is None else column.fill
                if column.name not in self.formula.coded_columns:
                    continue
                name = alias(column.name, coded=True)
                clean[name], levels, unknown = self._as_codes(column, values, gaps, unseen)
            if column.lenient and unknown.any():
                new[name] = Unseen(rows=unknown, levels=pandas.Series(levels), column=column)
        return pandas.DataFrame(clean, index=range(rows.sum()), copy=False), new

    def _codes(self, column: Column) -> list[float | str]:
        """The levels of a column of numbers that C() takes for codes."""
        return self.evaluator.known_levels().get(self.formula.coded_columns[column.name], [])

    def _as_codes(
        self, column: Column, values: np.ndarray, gaps: np.ndarray, unseen: Notify | None
    ) -> tuple[np.ndarray, list[float | str], np.ndarray]:
        """Numbers for C(), its levels, and the rows that hold none. The first stands in there."""
        levels = self._codes(column)
        new = (~np.isin(values, levels) | (gaps & column.lenient)) & bool(levels)
        if new.any():
            if unseen is not None:
                found = np.unique(np.where(gaps, np.nan, values)[new])
                shown = listing("(missing)" if np.isnan(v) else f"{v:g}" for v in found)
                unseen(column.unseen_message(shown, levels[0]))
            values = np.where(new, levels[0], values)
        return values.astype(int) if (values % 1 == 0).all() else values, levels, new


def _labelled(columns: list[Column]) -> list[str]:
    return [column.name for column in columns if column.levels is not None]


def _keep_to_real_values(
    column: Column, values: np.ndarray, weights: np.ndarray, coded: bool
) -> None:
    """In place. A term such as I(pools > 0) or I(rooms == 2) would misread a mean or a fraction."""
    if not (known := np.isfinite(values)).any():
        return
    distinct, places = np.unique(values[known], return_inverse=True)
    shares = np.bincount(places, weights[known])
    few = coded or len(distinct) <= _FEW_VALUES
    typical = shares.argmax() if few else shares.cumsum().searchsorted(shares.sum() / 2)
    column.values, column.typical = distinct.tolist() if few else None, float(distinct[typical])
    column.whole = bool((distinct % 1 == 0).all())


def _check_codes(column: Column, values: np.ndarray) -> None:
    """For a column of numbers that C() takes for levels."""
    declare = wording.either("Give it a categorical type", "Pass it to --categorical")
    if column.missing:
        raise ValueError(
            f"The column {column.name!r} has gaps, and a mean is no level for C(). {declare}, "
            "which makes the gap a level of its own."
        )
    if is_id_like(distinct := len(np.unique(values)), len(values)):
        raise ValueError(
            f"C({column.name}) would have {distinct:,} levels for {len(values):,} rows. Leave out "
            f"C() if it is a quantity. {declare} if it does hold codes."
        )
