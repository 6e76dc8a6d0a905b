"""Turn a frame and a formula into the X and y that a fit call would take without a formula.

For "log(price) ~ area + town", y is the log of the price, and X is the frame cut down to the
columns area and town. `workflows/arguments.py` calls `resolved` for that. The right side becomes
features later, when the frame is encoded with the schema from `Resolved.schema`.

The formula language itself is in `tables/formulas/`.
"""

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
    """The data that a formula selects from a frame."""

    X: Frame  # Only the columns that the right side uses.
    y: Targets
    formula: Formula  # The right side.
    weights: np.ndarray
    target_names: list[str]

    def schema(self, plain: Schema, all_levels: bool) -> FormulaSchema:
        """Return the schema that makes the formula's features from the columns of X.

        `plain` describes those columns as they would be encoded without a formula. With
        `all_levels`, each level of a category gets a feature, and none is left out as the base.
        """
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
    """Parse the formula `text`, and return the columns and the target that it selects from X.

    `others` holds the call's remaining per-row arguments, such as the offset. A "." in the formula
    leaves out any column that an argument names, but the formula may still name such a column.
    """
    if not is_frame(X):
        raise ValueError("A formula needs X to be a data frame in memory, whose columns it names.")
    target_names = by_name.names_of(X, y)
    dot_columns, (y, weights, *_) = by_name.split_off(X, y, weights, *others)
    assert is_frame(dot_columns)

    left, right = parsed(text, list(series_of(X)), list(series_of(dot_columns)))
    operators.check_ratios(text, partial(_is_category, X))
    weights = inputs.as_weights(weights, X.shape[0])

    if (left is None) == (y is None):
        raise ValueError(
            "Give the target once: on the left of the formula, as in 'y ~ a + b', or as y. "
            "With a formula, pass lam by name, so that it is not taken for y."
        )
    if left is not None:
        _check_target(left, right)
        y = target_values(left, X, weights > 0)
        target_names = [label(term) for term in left.terms]

    if not intercept:
        right = right.without_intercept()
    if not right.terms:
        raise ValueError(f"The formula {text!r} has no terms and no intercept. Add a term.")

    X = with_categories(_select_columns(X, right.columns), right.coded_columns)
    return Resolved(X=X, y=y, formula=right, weights=weights, target_names=target_names)


def target_values(left: Formula, X: Frame, used: np.ndarray) -> np.ndarray:
    """Evaluate the left side of a formula. Returns shape (rows,) or (rows, targets).

    `used` marks the rows of positive weight. The others may hold anything.
    """
    if left.plain:
        names = left.columns if len(left.columns) > 1 else left.columns[0]
        return by_name.values_of(X, names)

    # The encoding below would fill in a missing value as for a feature, so refuse one first.
    position = np.flatnonzero(used)
    for name in left.columns:
        targets.check_column_present(by_name.values_of(X, name)[used], position, name)

    X = _select_columns(X, left.columns)
    survey = Survey()
    survey.add(X, used.astype(float))
    schema = FormulaSchema.learned(left, survey.schema(), X, used, all_levels=False)
    y, _ = schema.encode(X, used)
    return np.asarray(y[:, 0] if y.shape[1] == 1 else y)


def _check_target(left: Formula, right: Formula) -> None:
    """Refuse a left side that uses no column, or whose column is also a predictor."""
    if not left.columns:
        raise ValueError(f"The left of the formula {left.text!r} names no column. Name the target.")

    # A term of several columns, such as I(after - before), may well be predicted from one of them.
    one_column_terms = [term for term in left.terms if len(values_named([term])) == 1]
    on_both_sides = set(values_named(one_column_terms)) & set(right.columns)
    if on_both_sides:
        raise ValueError(
            f"The target {min(on_both_sides)!r} is on both sides of the formula, and would predict "
            "itself. Remove it from the right side."
        )


def _is_category(X: Frame, name: str) -> bool:
    columns = series_of(X)
    return name in columns and kind_of(columns[name]) in ("category", "text")


def _select_columns(X: Frame, names: list[str]) -> Frame:
    """Return a frame with only the named columns, and with as many rows as X."""
    unwanted = [name for name in series_of(X) if name not in names]
    selected = without_columns(X, unwanted)
    if selected.shape[0] == X.shape[0]:
        return selected
    # A formula such as "y ~ 1" selects no column. Only pandas is sure to keep the row count then.
    pandas = require("pandas", "formulas")
    return pandas.DataFrame(index=range(X.shape[0]))
