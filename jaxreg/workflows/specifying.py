"""From the `family=`, `penalty=` and `standardize=` of a call to its `Spec`.

A penalty is written for the user's columns, which may be named, and may be categories or the terms
of a formula. Here it is checked and applied to the n numeric features that those became.
"""

from copy import copy
from dataclasses import replace

import numpy as np

from jaxreg.data.by_name import TableColumns
from jaxreg.data.encoding import Encoding
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import BasePenalty, PenaltyTerm, as_penalty
from jaxreg.objective.penalties.elastic import unbounded
from jaxreg.tables.schema import Schema
from jaxreg.workflows.options import Options
from jaxreg.workflows.spec import Spec


def specify(options: Options, encoding: Encoding) -> Spec:
    """Return the spec for these options, on the features that the encoding makes."""
    given = as_penalty(options.penalty)
    columns = TableColumns(encoding.schema, encoding.features)
    penalty, excluded = _on_features(given.for_columns(columns), encoding)
    return Spec(
        family=encoding.family,
        parameter_is_estimated=encoding.family.lacks_parameter,
        given_penalty=given,
        penalty=penalty,
        excluded=excluded,
        lam_groups=given.lam_groups(columns),
        standardize=_standardize(options.standardize, encoding, given),
        tol=options.tol,
        max_steps=options.max_steps,
    )


def _standardize(asked: bool | None, encoding: Encoding, penalty: BasePenalty) -> bool | None:
    """By default a frame's numbers are scaled, unless the penalty is written in their units."""
    if asked is not None:
        return bool(asked)
    if encoding.schema is None or penalty.has_units:
        return False
    return None


def _on_features(penalty: BasePenalty, encoding: Encoding) -> tuple[PenaltyTerm, np.ndarray]:
    """Return the penalty on the features, and which of them an infinite factor holds at 0."""
    n = encoding.features
    schema = encoding.schema
    if schema is not None and schema.nonnegative.any():
        penalty = _with_monotone_bounds(penalty, schema.nonnegative, encoding.family)
    finite, excluded = penalty.without_infinite_factors(n)
    term = finite.bind(n, np.float64, np)
    if not term.valid() or term.clip(np.zeros(n))[excluded].any():
        raise ValueError(
            f"The penalty {penalty} is invalid. Each factor must be 0 or more, l1_ratio must be "
            "from 0 to 1, and each lower bound must be at most its upper bound. An infinite factor "
            "holds a coefficient at 0, which its bounds must allow."
        )
    return _simplified(term), excluded


def _with_monotone_bounds(
    penalty: BasePenalty, nonnegative: np.ndarray, family: BaseFamily
) -> BasePenalty:
    """A formula's curve is monotone if the coefficients of its features are 0 or more."""
    if "lower" not in vars(penalty) or family.n_outputs > 1:
        raise ValueError(
            "increasing() and decreasing() need bounds, which the l2, l1 and elasticnet penalties "
            "have, and a family other than multinomial. Use those, or write bs() for a free curve."
        )
    lower = np.where(nonnegative, 0, -np.inf)
    given_bounds = penalty.bind(len(nonnegative), np.float64, np).bounds
    if given_bounds is not None:
        lower = np.maximum(lower, given_bounds[0])
    return copy(penalty).set_params(lower=lower)


def _simplified(penalty: PenaltyTerm) -> PenaltyTerm:
    """Drop the parts of an elastic net that do nothing, so that a simpler solver can serve it."""
    if not penalty.traits.elastic:
        return penalty
    l1 = penalty.l1 if penalty.kink.any() else None
    bounds = None if unbounded(penalty).all() else penalty.bounds
    return replace(penalty, l1=l1, bounds=bounds)


def without_base_levels(options: Options, schema: Schema) -> Schema:
    """Return the schema for a fit with no penalty, in which a category drops its first level.

    That level would be collinear with the intercept. It stays if bounds tell it from the others,
    and in one category if there is no intercept.
    """
    n = len(schema.names)
    penalty = as_penalty(options.penalty).for_columns(TableColumns(schema, n))
    is_bounded = np.zeros(n, bool)
    for side in ("lower", "upper"):
        bound = vars(penalty).get(side)
        # A bound of another shape is refused later, by `specify`.
        if bound is not None and np.shape(bound) in ((), (n,)):
            is_bounded |= np.isfinite(bound)

    names = [
        column.name
        for column in schema.columns
        if column.levels and not is_bounded[schema.features[column.name]].any()
    ]
    with_base = set(names if options.intercept else names[1:])
    columns = [replace(column, reference=column.name in with_base) for column in schema.columns]
    return Schema(columns)
