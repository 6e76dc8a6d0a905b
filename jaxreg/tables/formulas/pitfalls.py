"""Terms that would run without an error, yet are unlikely to mean what their writer meant.

These checks look at the table, and `data/by_formula.py` runs them when a model is fitted. The
argument `plain` is the schema that the formula's columns would have without a formula. "Unlisted"
code is any outside the grammar in `safety.py`, such as a call of the user's own function.
"""

import re

import numpy as np
from scipy.sparse import csr_array

from jaxreg.tables.formulas.expressions import has_contrasts, transformed_columns
from jaxreg.tables.formulas.formula import (
    Factor,
    Formula,
    Term,
    calls,
    factors_of,
    is_monotone_curve,
    label,
    values_named,
)
from jaxreg.tables.formulas.monotone import SIGNS
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.frames import Frame
from jaxreg.tables.patterns import NUMBER
from jaxreg.tables.schema import Schema
from jaxreg.tables.text import listing

_COMPARISONS = ("==", "!=", "<", ">")
# A feature has changed if it moves by more than this share of its largest value. That is far above
# float64's rounding, and the exact value is a tuning choice.
_CHANGE_TOLERANCE = 1e-9


def check_transformed(formula: Formula, plain: Schema) -> None:
    """Raise an error if a function of numbers, such as a spline, is given a category of words.

    Even an ordered category does not say how far apart its levels are.
    """
    functions: dict[str, str] = {}
    for factor in factors_of(formula.terms):
        if factor.kind == "python":
            functions |= transformed_columns(factor.text)

    for column in plain.columns:
        function = functions.get(column.name)
        if function is None or function in formula.scope:
            continue
        words = [level for level in column.level_labels if not re.fullmatch(NUMBER, level)]
        if words:
            raise ValueError(
                f"{function}() takes numbers, but the column {column.name!r} holds the levels "
                f"{listing(words)}. Number its levels in their order, as 1, 2, 3, or write the "
                "column alone to give each level its own effect."
            )


def check_monotone(formula: Formula, plain: Schema) -> None:
    """Raise an error if something in the formula could keep a monotone curve from being monotone.

    The bounds on the curve's coefficients guarantee its shape only if it enters the fit unchanged,
    and if no other term uses its column.
    """
    categories = [column.name for column in plain.categories]
    for term in formula.terms:
        _refuse_nested_curve(term)
        curves = [factor for factor in term if is_monotone_curve(factor)]
        if curves:
            _refuse_signed_partners(term, curves[0], categories)
            _refuse_shared_column(term, curves[0], formula)


def _refuse_nested_curve(term: Term) -> None:
    """Refuse a term such as `I(-increasing(x))`."""
    inner_calls = [name for factor in term for name in calls(factor)[1:]]
    if any(name in SIGNS for name in inner_calls):
        raise ValueError(
            f"In {label(term)!r} a monotone curve is part of an expression. Put the expression "
            "inside it, as in increasing(log(x))."
        )


def _refuse_signed_partners(term: Term, curve: Factor, categories: list[str]) -> None:
    """Refuse a curve that is multiplied by anything but indicators, which are never negative."""
    for factor in term:
        if factor is curve or factor.text in categories:
            continue
        if calls(factor)[0] != "C" or has_contrasts(factor.text):
            raise ValueError(
                f"{label(term)!r} need not be monotone. A monotone curve may be crossed only with "
                "categories, as in increasing(x):g + g."
            )


def _refuse_shared_column(term: Term, curve: Factor, formula: Formula) -> None:
    """Refuse a formula such as `increasing(x) + x`."""
    curve_columns = set(values_named([(curve,)])) & set(formula.columns)
    for other in formula.terms:
        if other != term and curve_columns & set(values_named([other])):
            raise ValueError(
                f"{label(other)!r} could undo the shape of {label(term)!r}. Keep its column to one "
                "term: write '. - x + increasing(x)', or 'increasing(x):g + g' for one in each g."
            )


def refuse_pitfalls(schema: FormulaSchema, frame: Frame, used: np.ndarray) -> None:
    """Raise an error for a comparison that never varies, or a term that depends on other rows.

    Both checks evaluate the formula on the rows in the mask `used`, so they are skipped unless it
    has a comparison or unlisted code.
    """
    terms = [label(term) for term in schema.formula.terms]
    comparisons = [term for term in terms if any(sign in term for sign in _COMPARISONS)]
    unlisted = schema.formula.unlisted()
    if not comparisons and not unlisted:
        return

    X = _features_of(schema, frame, used)
    varies = (X.max(axis=0) - X.min(axis=0)).toarray().ravel() > 0
    constant = [term for term in comparisons if not varies[schema.features[term]].any()]
    if constant:
        raise ValueError(
            f"The formula's {listing(constant)} is the same in every row. Check the spelling of "
            "what it compares with: text goes in quotes, and numbers do not. If it is right, leave "
            "the term out."
        )

    dependent = _terms_that_depend_on_other_rows(schema, frame, used, X) if unlisted else []
    if dependent:
        raise ValueError(
            f"The formula's {listing(dependent)} depends on the other rows that are given with a "
            "row, so predictions for new rows would be wrong. Use center, scale or bs, which keep "
            "what they learn in training, or add the result to the table as a column."
        )


def _terms_that_depend_on_other_rows(
    schema: FormulaSchema, frame: Frame, used: np.ndarray, X: csr_array
) -> list[str]:
    """Return the terms, such as `I(x - x.mean())`, that change when only some rows are given.

    X holds the features of the `used` rows. The subsets that are tried are every second row, and
    each row alone in which an unlisted term is least or greatest. Those single rows expose a term
    that changes only the extremes, as clipping at a quantile does.
    """
    unlisted = schema.formula.unlisted()
    first_features = [
        features[0]
        for term, features in schema.features.items()
        if any(factor in term for factor in unlisted)
    ]
    values = X[:, first_features].toarray()
    extreme_rows = np.union1d(values.argmin(axis=0), values.argmax(axis=0))

    row_in_X = used.cumsum() - 1
    subsets = [used & (row_in_X % 2 == 0)]
    subsets += [used & (row_in_X == row) for row in extreme_rows]

    tolerance = _CHANGE_TOLERANCE * _largest_magnitudes(X)
    changed = np.zeros(X.shape[1], bool)
    for subset in subsets:
        try:
            again = _features_of(schema, frame, subset)
        except ValueError:  # A term that fails on few rows, as the sd of one does, depends on them.
            return unlisted
        changed |= _largest_magnitudes(again - X[subset[used]]) > tolerance
    return [term for term, features in schema.features.items() if changed[features].any()]


def _features_of(schema: FormulaSchema, frame: Frame, rows: np.ndarray) -> csr_array:
    """Return the features of the rows in a mask, made without sight of the other rows."""
    X, _ = schema.encode(frame, rows)
    return csr_array(X)[rows]


def _largest_magnitudes(X: csr_array) -> np.ndarray:
    """Return the greatest absolute value in each column."""
    return abs(X).max(axis=0).toarray().ravel()
