"""A frame and a formula as the arguments that the fit calls take without one."""

from functools import partial
from typing import NamedTuple

import numpy as np

from jaxreg.data import by_name, inputs, targets
from jaxreg.data.inputs import Features, PerRow, Targets
from jaxreg.extras import require
from jaxreg.tables.formulas import operators
from jaxreg.tables.formulas.formula import Formula, label, parsed, values_named
from jaxreg.tables.formulas.pitfalls import check_monotone, check_transformed, refuse_pitfalls
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.frames import (
    Frame,
    is_frame,
    kind_of,
    series_of,
    with_categories,
    without_columns,
)
from jaxreg.tables.schema import Schema
from jaxreg.tables.survey import Survey


class Resolved(NamedTuple):
    X: Frame  # the columns that the right side uses
    y: Targets
    formula: Formula  # the right side
    weights: np.ndarray
    target_names: list[str]

    def schema(self, plain: Schema, all_levels: bool) -> FormulaSchema:
        check_transformed(self.formula, plain)
        check_monotone(self.formula, plain)
        schema = FormulaSchema.learned(self.formula, plain, self.X, self.weights, all_levels)
        refuse_pitfalls(schema, self.X, self.weights > 0)
        return schema


def resolved(
    text: str,
    X: Features,
    y: Targets,
    weights: PerRow,
    others: list[PerRow],
    intercept: bool,
) -> Resolved:
    """A column that another argument names is no part of a dot, but may be written out."""
    if not is_frame(X):
        raise ValueError("A formula needs X to be a data frame in memory, whose columns it names.")
    names = by_name.names_of(X, y)
    spare, (y, weights, *_) = by_name.split_off(X, y, weights, *others)
    assert is_frame(spare)
    left, right = parsed(text, list(series_of(X)), list(series_of(spare)))
    operators.check_ratios(text, partial(_is_category, X))
    weights = inputs.as_weights(weights, X.shape[0])
    if (left is None) == (y is None):
        raise ValueError(
            "Give the target once: on the left of the formula, as in 'y ~ a + b', or as y. "
            "Beside a formula, pass lam by name."
        )
    if left is not None:
        _check_target(left, right)
        y, names = target_values(left, X, weights > 0), list(map(label, left.terms))
    right = right if intercept else right.without_intercept()
    if not right.terms:
        raise ValueError(f"The formula {text!r} has no terms and no intercept. Add some.")
    X = with_categories(_only(X, right.columns), right.coded_columns)
    return Resolved(X=X, y=y, formula=right, weights=weights, target_names=names)


def _is_category(X: Frame, name: str) -> bool:
    series = series_of(X)
    return name in series and kind_of(series[name]) in ("category", "text")


def _only(X: Frame, columns: list[str]) -> Frame:
    """With no columns, as for 'y ~ 1', only a pandas frame is sure to remember its rows."""
    kept = without_columns(X, [name for name in series_of(X) if name not in columns])
    if kept.shape[0] == X.shape[0]:
        return kept
    return require("pandas", "formulas").DataFrame(index=range(X.shape[0]))


def target_values(left: Formula, X: Frame, used: np.ndarray) -> np.ndarray:
    """The left side's values. Its gaps are refused, where those of a feature are filled."""
    if left.plain:
        return by_name.values_of(X, left.columns if len(left.columns) > 1 else left.columns[0])
    for name in left.columns:
        targets.check_present(by_name.values_of(X, name)[used], np.flatnonzero(used), name)
    X, survey = _only(X, left.columns), Survey()
    survey.add(X, 1.0 * used)
    y = FormulaSchema.learned(left, survey.schema(), X, used, False).encode(X, used)[0]
    return np.asarray(y[:, 0] if y.shape[1] == 1 else y)


def _check_target(left: Formula, right: Formula) -> None:
    if not left.columns:
        raise ValueError(f"The left of the formula {left.text!r} names no column. Name the target.")
    # A difference, such as I(after - before), may well be predicted from one of its parts.
    alone = [term for term in left.terms if len(values_named([term])) == 1]
    for name in set(values_named(alone)) & set(right.columns):
        raise ValueError(
            f"The target {name!r} is on both sides of the formula, and would predict "
            "itself. Take it out of the right."
        )
