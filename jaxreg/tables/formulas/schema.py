"""A table's columns through a formula. Gaps, dates and levels are read as for any frame."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from scipy.sparse import csr_array

from jaxreg.extras import require
from jaxreg.tables.formulas.expressions import alias, as_written
from jaxreg.tables.formulas.formula import INTERCEPT, Factor, Formula, label
from jaxreg.tables.formulas.state import packed, unpacked
from jaxreg.tables.formulas.transforms import added
from jaxreg.tables.frames import Frame, series_of
from jaxreg.tables.schema import Column, Notify, Schema, is_worth_sparse
from jaxreg.tables.text import listing, no_such_column, printable

if TYPE_CHECKING:
    from formulaic import ModelMatrix
    from pandas import DataFrame

Record: TypeAlias = dict[str, Any]  # JSON


@dataclass
class FormulaSchema(Schema):
    """`columns` are those of the table. The features are made from them, term by term."""

    formula: Formula
    made: dict[str, list[str]]  # each term's features
    transforms: object  # what they have learned, packed
    levels: object  # those of each categorical factor, packed

    @classmethod
    def learned(cls, formula: Formula, plain: Schema, frame: Frame, used: np.ndarray) -> Self:
        """From the rows that are `used`. `plain` has the formula's columns."""
        columns = [
            replace(column, reference=bool(column.levels))
            for column in plain.columns
            if column.name in formula.columns
        ]
        for column in columns:
            if column.name in formula.coded_columns and column.missing and column.levels is None:
                raise ValueError(
                    f"The column {column.name!r} has gaps, and a mean is no level for C(). Give it "
                    "a categorical type, which makes the gap a level of its own."
                )
        blank = cls(columns, formula, made={}, transforms=packed({}), levels=packed({}))
        spec = blank._evaluated(frame, used, None).model_spec
        states = {name: state for name, (_, state) in spec.encoder_state.items()}
        return replace(
            blank,
            made={
                label(term): [as_written(spec.column_names[j]) for j in spec.term_indices[theirs]]
                for term, theirs in zip(formula.terms, spec.terms, strict=True)
                if term != INTERCEPT
            },
            transforms=packed(spec.transform_state),
            levels=packed({k: s["categories"] for k, s in states.items() if "categories" in s}),
        )

    def record(self) -> Record:
        """With `columns`, all that `restored` needs."""
        learned = {"features": self.made, "transforms": self.transforms, "levels": self.levels}
        return {"text": self.formula.text, "terms": self.formula.terms, **learned}

    @classmethod
    def restored(cls, columns: list[Column], record: Record, scope: dict[str, object]) -> Self:
        formula = Formula(
            text=record["text"],
            terms=[tuple(Factor(*factor) for factor in term) for term in record["terms"]],
            columns=[column.name for column in columns],
            scope=scope,
        )
        return cls(columns, formula, record["features"], record["transforms"], record["levels"])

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

    @cached_property
    def complete_categories(self) -> list[np.ndarray]:
        """A formula leaves out base levels itself."""
        return []

    def encode(
        self, frame: Frame, used: np.ndarray | bool = True, unseen: Notify | None = None
    ) -> tuple[np.ndarray | csr_array, None]:
        rows = np.broadcast_to(used, frame.shape[0])
        if not rows.any():
            return np.zeros((len(rows), len(self.names))), None
        result = self._evaluated(frame, rows, unseen)
        names = [as_written(name) for name in result.model_spec.column_names]
        if names[self.formula.has_intercept :] != self.names:
            raise ValueError(
                "The formula now gives other features than it did in training. Check that each of "
                "its functions treats new rows as it treated those."
            )
        X = result.__wrapped__
        X = np.asarray(X, float) if isinstance(X, np.ndarray) else csr_array(X, dtype=float)
        X = X[:, int(self.formula.has_intercept) :]
        self._check_finite(X, np.flatnonzero(rows))
        # A row of weight 0 may hold anything, so another stands in until it is dropped.
        X = X if rows.all() else X[rows.cumsum() - 1]
        return np.ascontiguousarray(X) if isinstance(X, np.ndarray) else X, None

    def _check_finite(self, X: np.ndarray | csr_array, position: np.ndarray) -> None:
        for j in np.flatnonzero(~np.isfinite(X.sum(0)))[:1]:
            values = X[:, j] if isinstance(X, np.ndarray) else X[:, [j]].toarray()[:, 0]
            row = np.isfinite(values).argmin()
            raise ValueError(
                f"The formula's {self.names[j]!r} is {values[row]} at row {position[row]}. Correct "
                "the row, or use a transform that suits all the values, such as log1p."
            )

    def _cleaned(self, frame: Frame, rows: np.ndarray, unseen: Notify | None) -> "DataFrame":
        pandas, series, clean = require("pandas", "formulas"), series_of(frame), {}
        for column in self.columns:
            if column.name not in series:
                raise no_such_column(column.name, series)
            if column.levels is None:
                values = column.numbers(series[column.name], rows)[rows]
                values[np.isnan(values)] = np.nan if column.fill is None else column.fill
                clean[alias(column.name)] = values
                if column.name in self.formula.coded_columns:
                    clean[alias(column.name, coded=True)] = self._as_codes(column, values, unseen)
            else:
                codes = column.indicators(series[column.name], unseen)[rows] + column.reference
                levels = ["(missing)" if level is None else level for level in column.levels]
                clean[alias(column.name)] = pandas.Categorical.from_codes(codes.clip(0), levels)
        return pandas.DataFrame(clean, index=range(rows.sum()), copy=False)

    def _as_codes(self, column: Column, values: np.ndarray, unseen: Notify | None) -> np.ndarray:
        """Numbers for C(). One that is no level counts as the first, as unseen text does."""
        levels = self._known_levels.get(self.formula.coded_columns[column.name])
        if levels and (new := ~np.isin(values, levels)).any():
            if unseen is not None:
                shown = listing(f"{value:g}" for value in np.unique(values[new]))
                unseen(
                    f"The column {column.name!r} has values unseen in training: {shown}. "
                    f"They count as {levels[0]}."
                )
            values = np.where(new, levels[0], values)
        return values.astype(int) if (values % 1 == 0).all() else values

    @property
    def _known_levels(self) -> dict[str, list[float | str]]:
        levels = unpacked(self.levels)
        assert isinstance(levels, dict)
        return levels

    def _evaluated(self, frame: Frame, rows: np.ndarray, unseen: Notify | None) -> "ModelMatrix":
        formulaic, data = require("formulaic", "formulas"), self._cleaned(frame, rows, unseen)
        kind, levels = formulaic.parser.types.Factor.Kind.CATEGORICAL, self._known_levels
        labelled = [column.name for column in self.columns if column.levels is not None]
        width = len(Schema(self.columns).names)
        spec = formulaic.ModelSpec(
            formula=self.formula.for_formulaic(labelled),
            na_action="ignore",
            output="sparse" if is_worth_sparse(len(data), width, len(self.columns)) else "numpy",
            transform_state=unpacked(self.transforms),
            encoder_state={name: (kind, {"categories": each}) for name, each in levels.items()},
        )
        try:
            with np.errstate(all="ignore"):
                return spec.get_model_matrix(data, context=added() | self.formula.scope)
        except (formulaic.errors.FormulaicError, TypeError) as error:
            cause = printable(as_written(str(error)))
            raise ValueError(f"The formula {self.formula.text!r} fails. {cause}") from error
