"""A frame and a formula as the arguments that the fit calls take without one."""

from typing import NamedTuple

import numpy as np

from jaxreg.tables.formulas.formula import Formula, parsed
from jaxreg.tables.formulas.schema import FormulaSchema, evaluated
from jaxreg.tables.frames import Frame, is_frame, series_of, without_columns
from jaxreg.tables.schema import Schema
from jaxreg.workflows.data import by_name, inputs
from jaxreg.workflows.data.inputs import Features, PerRow, Targets


class Resolved(NamedTuple):
    X: Frame  # the columns that the right side uses
    y: Targets
    weights: PerRow
    offset: PerRow
    formula: Formula  # the right side
    used: np.ndarray  # the rows that have weight

    def schema(self, plain: Schema) -> FormulaSchema:
        return FormulaSchema.learned(self.formula, plain, self.X, self.used)


def resolved(
    text: str,
    X: Features,
    y: Targets,
    weights: PerRow,
    offset: PerRow,
    groups: PerRow,
    intercept: bool,
) -> Resolved:
    """A column that another argument names is no part of a dot, but may be written out."""
    if not is_frame(X):
        raise ValueError("A formula needs X to be a data frame in memory, whose columns it names.")
    spare, (y, weights, offset, _) = by_name.split_off(X, y, weights, offset, groups)
    assert is_frame(spare)
    columns = list(series_of(X))
    left, right = parsed(text, columns, list(series_of(spare)))
    used = inputs.as_weights(weights, X.shape[0]) > 0
    if (left is None) == (y is None):
        raise ValueError(
            "Give the target once: on the left of the formula, as in 'y ~ a + b', or as y. "
            "Beside a formula, pass lam by name."
        )
    if left is not None:
        _check_target(left, right)
        names = left.columns if len(left.columns) > 1 else left.columns[0]
        y = by_name.values_of(X, names) if left.plain else evaluated(left, X, used)
    right = right if intercept else right.without_intercept()
    if not right.terms:
        raise ValueError(f"The formula {text!r} has no terms and no intercept. Add some.")
    unused = [name for name in columns if name not in right.columns]
    # A frame with no columns may forget its rows, so 'y ~ 1' keeps one that it does not read.
    X = without_columns(X, unused if right.columns else unused[1:])
    return Resolved(X=X, y=y, weights=weights, offset=offset, formula=right, used=used)


def _check_target(left: Formula, right: Formula) -> None:
    if not left.columns:
        raise ValueError(f"The left of the formula {left.text!r} names no column. Name the target.")
    if len(left.columns) == 1 and left.columns[0] in right.columns:
        raise ValueError(
            f"The target {left.columns[0]!r} is on both sides of the formula, and would predict "
            "itself. Take it out of the right."
        )
