"""Score a model on rows whose outcomes are known, for `Model.score` and `jaxreg score`.

`outcomes` reads the rows: it computes their eta, and finds and encodes their y as the fit did.
`score` then applies a metric, with the same `Scorer` that cross-validation uses.

Rows of weight 0 are dropped, and may hold any y. Below, `is_used` marks the other rows, and
`positions` holds their numbers in X, so that a message can name the row that the user sees.
"""

from numbers import Real
from typing import NamedTuple

import numpy as np

from jaxreg import wording
from jaxreg.data import by_formula, by_name, inputs, strata, survival, targets
from jaxreg.data import exposure as exposures
from jaxreg.data.inputs import Features, PerRow, Targets
from jaxreg.data.sources import count_rows
from jaxreg.data.weighting import are_repeats
from jaxreg.model import new_rows
from jaxreg.model.context import Context
from jaxreg.model.fitted import Fitted
from jaxreg.model.new_rows import NewRows
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.arguments import check_y_columns
from jaxreg.scoring.metrics import MetricRule, as_metric, comparable
from jaxreg.scoring.scorer import Scorer
from jaxreg.tables.formulas.formula import Formula, left_side
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.frames import (
    Frame,
    column_values,
    is_frame,
    name_as_text,
    names_a_column,
    series_of,
)
from jaxreg.tables.labels import label_key
from jaxreg.tables.text import listing

_MAX_CLASSES_LISTED = 8  # This keeps an error message short.


class Given(NamedTuple):
    """What a caller passes beside X. Each is values, a column's name, or None."""

    y: Targets = None
    weights: PerRow = None
    offset: PerRow = None
    exposure: PerRow = None
    strata: PerRow = None
    entry: PerRow = None


class Outcomes(NamedTuple):
    """What was predicted and what was observed, for the rows whose weight is above 0."""

    eta: np.ndarray  # Of shape (rows, outputs).
    y: np.ndarray  # Encoded as the family takes it. Cox's has the time and the event last.
    weights: np.ndarray
    exposure: np.ndarray | None


def score(model: Fitted, observed: Outcomes, metric: MetricRule) -> float:
    """Return the metric on these outcomes, averaged over any targets."""
    context = model._context
    metric = comparable(metric, context.notes.delta_was_estimated)
    rule = as_metric(metric, context.family, context.classes)

    with np.errstate(all="ignore"):
        if context.family.couples_rows and rule.name == "deviance":
            return _cox_deviance(context, observed)
        # Cross-validation checks that a user's metric is a loss, since it picks the lowest value.
        # Nothing is picked here, so that check is dropped.
        scorer = Scorer(rule._replace(check=None), context.family, mesh=None)
        scorer.add(observed.eta[:, None], observed.y, observed.weights)
        return float(scorer.result().mean.mean())


def _cox_deviance(context: Context, observed: Outcomes) -> float:
    """Return the mean deviance of the partial likelihood, with risk sets from these rows alone."""
    eta, y, weights, _ = observed
    event = y[:, -1]
    if not event.any():
        raise ValueError("These rows have no event, and so nothing to score. Pass more rows.")

    # The handling of tied times depends on how many observations each row stands for.
    copies = weights if are_repeats(context.roles.weight_kind, weights) else weights > 0
    losses = context.family.for_rows(y, weights, copies).loss(eta, y)
    return float(np.average(2 * losses[:, 0], weights=weights))


def outcomes(model: Fitted, X: Features, given: Given) -> Outcomes:
    """Return the linear predictor, the encoded y and the weights of the rows to be scored."""
    context = model._context
    strata.check_family(context.family, given.strata, given.entry)
    check_aligned(X=X, y=given.y)

    features = X
    if context.schema is None:
        # A model that was fitted to an array would take y's column for a feature.
        features = by_name.split_off(X, given.y)[0]
    features, [weights, stratum_labels, entry] = new_rows.split_off_roles(
        context, features, weights=given.weights, strata=given.strata, entry=given.entry
    )
    if context.roles.entry and entry is None:
        raise ValueError("This model was fitted with late entry. Pass entry= for these rows too.")

    rows, weights = _rows_and_weights(model, features, weights, given)
    row_count = len(weights)
    positions = np.flatnonzero(weights)
    if len(positions) == 0:
        raise ValueError("There are no rows with weight to score. Pass rows of weight above 0.")

    target = _find_target(context, X, given.y, is_used=weights > 0)
    if target is None:
        raise ValueError("y is missing, and the model knows no column of X that holds it. Pass y.")
    y = _encode_target(model, targets.as_target(target, row_count)[positions], positions)

    eta = rows.eta(context, model.theta)[positions]
    stratum = new_rows.stratum_numbers(context, stratum_labels, row_count, positions)
    return Outcomes(
        eta=eta,
        y=strata.extend_y(y, stratum, entry, row_count, positions),
        weights=weights[positions],
        exposure=None if rows.exposure is None else rows.exposure[positions],
    )


def _rows_and_weights(
    model: Fitted, X: Features, weights: PerRow, given: Given
) -> tuple[NewRows, np.ndarray]:
    """Return the encoded rows and a checked weight for each, including the rows of weight 0."""
    context = model._context
    X, offset, exposure = new_rows.resolve_offset_and_exposure(
        context, X, given.offset, given.exposure
    )
    if isinstance(weights, Real):
        weights = np.full(count_rows(X) or 0, weights)
    if weights is not None and exposure is not None:
        # A row of weight 0 may hold any exposure, which must not fail the checks in `encode`.
        is_used = inputs.as_weights(weights, count_rows(X) or 0) > 0
        exposure = exposures.checked_for_fit(exposure, is_used)

    rows = new_rows.encode(context, X, offset, exposure, model.theta)
    if len(rows.axes) != 1:
        raise ValueError("To be scored, X must have the shape (rows, columns).")

    checked_weights = inputs.as_weights(weights, rows.axes[0])
    if rows.exposure is not None:
        # This raises for an exposure of 0, which a row may have only if it is merely predicted.
        exposures.checked_for_fit(rows.exposure, checked_weights > 0)
    return rows, checked_weights


# Finding y.


def _find_target(context: Context, X: Features, y: Targets, is_used: np.ndarray) -> Targets:
    """Return the values of y. If y is None, they are read from the columns that the fit used."""
    if not is_frame(X):
        return y

    if isinstance(context.schema, FormulaSchema):
        left = left_side(context.schema.formula.text, series_of(X))
        if left is not None and (y is None or not left.plain):
            return _target_of_formula(left, X, y, is_used)

    roles = context.roles
    if y is None and roles.outcome:
        names = roles.outcome
        values = by_name.values_of(X, names if len(names) > 1 else names[0])
        if roles.event_value:
            return survival.with_event(values, roles.event_value)
        return values

    if context.family.is_survival:
        survival.check_event_name(by_name.names_of(X, y))
    return _values_of_y(X, y)


def _values_of_y(X: Frame, y: Targets) -> Targets:
    """Return y itself, or the values of the columns of X that it names."""
    return by_name.split_off(X, y)[1][0]


def _target_of_formula(left: Formula, X: Frame, y: Targets, is_used: np.ndarray) -> np.ndarray:
    """Return the values of a formula's left side, such as log(price), from the columns of X.

    A y that is passed as well could be the prices or their logs, and a wrong guess would give a
    wrong score. So it is accepted only if it matches one of those in X.
    """
    if not left.is_repeatable():
        raise ValueError(
            "The left of the formula learns from its rows, or calls code of your own, so new rows "
            "cannot be scored by it. Fit a column that holds the transformed target."
        )
    is_unambiguous = (
        y is None or _is_raw_target(X, y, left.columns) or _is_transformed(X, y, left, is_used)
    )
    if not is_unambiguous:
        raise ValueError(
            f"The formula {left.text!r} transforms its target, and y could be the values before or "
            f"after that. Leave out y, and put the raw values in X as {listing(left.columns)}."
        )
    return by_formula.target_values(left, X, is_used)


def _is_raw_target(X: Frame, y: Targets, columns: list[str]) -> bool:
    """Return whether y names, or equals, these columns of X."""
    if names_a_column(X, y):
        return [name_as_text(y)] == columns
    if isinstance(y, list | tuple) and len(y) != X.shape[0]:
        # It cannot be a value for each row, so it is a list of names.
        return [name_as_text(name) for name in y] == columns
    if len(columns) != 1 or columns[0] not in series_of(X):
        return False
    return np.array_equal(np.asarray(y), column_values(X, columns[0]))


def _is_transformed(X: Frame, y: Targets, left: Formula, is_used: np.ndarray) -> bool:
    """Return whether y equals what the formula's left side makes of the columns of X."""
    if not set(left.columns).issubset(series_of(X)):
        return False
    given = inputs.numbers("y", _values_of_y(X, y))
    computed = by_formula.target_values(left, X, is_used)
    return given.shape == computed.shape and np.allclose(given[is_used], computed[is_used])


# Encoding y.


def _encode_target(model: Fitted, y: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return y as the family takes it, after checking it against the model."""
    family = model._context.family
    classes = model._context.classes
    targets.check_present(y, positions)
    check_y_columns(family, y.shape)

    # Some families name the columns of their y, as Cox's does. The others have one per target.
    expected = len(family.y_columns) or model.theta[0].size // family.n_outputs
    if y[:1].size != expected:
        raise ValueError(f"y has {y[:1].size} column(s), and the model was fitted to {expected}.")

    if classes is not None:
        y = _match_to_classes(y, classes, positions)
    return targets.encode(y, family, classes, positions)


def _match_to_classes(y: np.ndarray, classes: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return y with each label replaced by the class that it equals, or else that it looks like.

    The same labels may come in another type than they had in training, such as "1" for 1.
    """
    class_list = classes.tolist()
    if y.dtype.kind in "biuf" and class_list == [0, 1]:
        return y  # These may be proportions, which are no class.

    index_by_value = {label: index for index, label in enumerate(class_list)}
    index_by_looks = {label_key(label): index for label, index in index_by_value.items()}
    labels = y.ravel().tolist()
    index_of = {}
    for label in set(labels):
        similar = index_by_looks.get(label_key(label), -1)
        index_of[label] = index_by_value.get(label, similar)
    indices = np.array([index_of[label] for label in labels]).reshape(y.shape)

    unmatched = np.argwhere(indices < 0)
    if len(unmatched):
        first = unmatched[0]
        raise ValueError(
            f"{wording.argument('y')} holds {y.item(*first)!r:.60} at "
            f"{wording.row(positions[first[0]])}, which is none of the model's classes, "
            f"{listing(class_list, _MAX_CLASSES_LISTED)}. Correct it."
        )
    return classes[indices]
