"""Terms that run without an error, yet are unlikely to mean what their writer meant."""

import re

import numpy as np
from scipy.sparse import csr_array

from jaxreg.tables.formulas.expressions import has_contrasts, transformed_columns
from jaxreg.tables.formulas.formula import Formula, calls, is_monotone, label, values_named
from jaxreg.tables.formulas.monotone import SIGNS
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.frames import Frame
from jaxreg.tables.schema import Schema
from jaxreg.tables.survey import NUMBER
from jaxreg.tables.text import listing

_COMPARISONS = ("==", "!=", "<", ">")
_ROUNDING = 1e-9  # as a share of a feature's largest value


def check_transformed(formula: Formula, plain: Schema) -> None:
    """A spline or a logarithm needs numbers, and the order of a category does not space them."""
    transforms: dict[str, str] = {}
    for term in formula.terms:
        for factor in (factor for factor in term if factor.kind == "python"):
            transforms |= transformed_columns(factor.text)
    for column in plain.columns:
        transform = transforms.get(column.name)
        if transform is None or transform in formula.scope:
            continue
        labels = ["(missing)" if level is None else level for level in column.levels or []]
        if words := [text for text in labels if not re.fullmatch(NUMBER, text)]:
            raise ValueError(
                f"{transform}() takes numbers, but the column {column.name!r} holds the levels "
                f"{listing(words)}. Number its levels in their order, as 1, 2, 3, or write the "
                "column alone to give each level its own effect."
            )


def check_monotone(formula: Formula, plain: Schema) -> None:
    """Bounds make a curve monotone only if nothing else in the formula can bend it."""
    terms, labelled = formula.terms, [column.name for column in plain.columns if column.levels]
    for term in terms:
        if any(name in SIGNS for factor in term for name in calls(factor)[1:]):
            raise ValueError(
                f"In {label(term)!r} a monotone curve is part of an expression. Put the expression "
                "inside it, as in increasing(log(x))."
            )
        if not (curves := [factor for factor in term if is_monotone((factor,))]):
            continue
        partners = [factor for factor in term if factor is not curves[0]]
        if not all(
            f.text in labelled or (calls(f)[0] == "C" and not has_contrasts(f.text))
            for f in partners
        ):
            raise ValueError(
                f"{label(term)!r} need not be monotone. A monotone curve may be crossed only with "
                "categories, as in increasing(x):g + g."
            )
        own = set(values_named([(curves[0],)])) & set(formula.columns)
        for other in (
            other for other in terms if other != term and own & set(values_named([other]))
        ):
            raise ValueError(
                f"{label(other)!r} could undo the shape of {label(term)!r}. Keep its column to one "
                "term: write '. - x + increasing(x)', or 'increasing(x):g + g' for one in each g."
            )


def refuse_pitfalls(schema: FormulaSchema, frame: Frame, used: np.ndarray) -> None:
    """Only formulas with comparisons or unlisted code are evaluated here."""
    terms = [label(term) for term in schema.formula.terms]
    comparing = [term for term in terms if any(sign in term for sign in _COMPARISONS)]
    unlisted = schema.formula.unlisted()
    if not (comparing or unlisted):
        return
    X = csr_array(schema.encode(frame, used)[0])[used]
    varies = (X.max(0) - X.min(0)).toarray().ravel() > 0
    if constant := [term for term in comparing if not varies[schema.features[term]].any()]:
        raise ValueError(
            f"The formula's {listing(constant)} is the same in every row. Check the spelling of "
            "what it compares with: text goes in quotes, and numbers do not. If it is right, leave "
            "the term out."
        )
    if unlisted and (moved := _depend_on_other_rows(schema, frame, used, X)):
        raise ValueError(
            f"The formula's {listing(moved)} depends on the other rows that are given with a row, "
            "so predictions for new rows would be wrong. Use center, scale or bs, which keep what "
            "they learn in training, or add the result to the table as a column."
        )


def _depend_on_other_rows(
    schema: FormulaSchema, frame: Frame, used: np.ndarray, X: csr_array
) -> list[str]:
    """The terms that change when every second row, or one of their extreme rows, is given alone."""
    unlisted, place = schema.formula.unlisted(), used.cumsum() - 1
    firsts = [at[0] for term, at in schema.features.items() if any(f in term for f in unlisted)]
    values = X[:, firsts].toarray()
    extremes = np.union1d(values.argmin(0), values.argmax(0))
    size, moved = abs(X).max(0).toarray().ravel(), np.zeros(X.shape[1], bool)
    for some in (used & (place % 2 == 0), *(used & (place == row) for row in extremes)):
        try:
            again = csr_array(schema.encode(frame, some)[0])[some]
        except ValueError:  # such as the sd of one row
            return unlisted
        moved |= abs(again - X[some[used]]).max(0).toarray().ravel() > _ROUNDING * size
    return [term for term, features in schema.features.items() if moved[features].any()]
