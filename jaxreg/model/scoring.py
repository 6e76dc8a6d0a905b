"""New rows with their outcomes, and a model's score on them."""

from numbers import Real
from typing import NamedTuple

import numpy as np

from jaxreg import wording
from jaxreg.data import by_formula, by_name, inputs, strata, survival, targets
from jaxreg.data import exposure as exposures
from jaxreg.data.inputs import Features, PerRow, Targets
from jaxreg.data.sources import count_rows
from jaxreg.data.weighting import are_repeats
from jaxreg.model.context import Context
from jaxreg.model.summary import Fitted
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.problem import check_y_columns
from jaxreg.scoring.metrics import MetricRule, as_metric, comparable
from jaxreg.scoring.scorer import Scorer
from jaxreg.tables.formulas.formula import Formula, left_side
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.frames import Frame, column_values, is_frame, names_a_column, series_of, spelled
from jaxreg.tables.labels import looks_of
from jaxreg.tables.text import listing


class Given(NamedTuple):
    """What a caller passes beside X."""

    y: Targets = None
    weights: PerRow = None
    offset: PerRow = None
    exposure: PerRow = None
    strata: PerRow = None
    entry: PerRow = None


class Outcomes(NamedTuple):
    """The rows that have weight."""

    eta: np.ndarray  # (rows, targets or classes)
    y: np.ndarray  # as the family takes it
    weights: np.ndarray
    exposure: np.ndarray | None


def _is_untransformed(X: Frame, y: Targets, columns: list[str]) -> bool:
    """Whether y is just the columns on a formula's left, which must then go through it."""
    if names_a_column(X, y):
        return [spelled(y)] == columns
    if isinstance(y, list | tuple) and len(y) != X.shape[0]:
        return list(map(spelled, y)) == columns
    present = len(columns) == 1 and columns[0] in series_of(X)
    return present and np.array_equal(np.asarray(y), column_values(X, columns[0]))


def _is_transformed(X: Frame, y: Targets, left: Formula, used: np.ndarray) -> bool:
    """Whether y is what the formula's left makes of the frame's own columns."""
    if not set(left.columns) <= set(series_of(X)):
        return False
    given = inputs.numbers("y", by_name.split_off(X, y)[1][0])
    made = by_formula.target_values(left, X, used)
    return given.shape == made.shape and np.allclose(given[used], made[used])


def _through_formula(left: Formula, X: Frame, y: Targets, used: np.ndarray) -> np.ndarray:
    """The values of a formula's left. Numbers given apart might be on either of two scales."""
    if not left.is_repeatable():
        raise ValueError(
            "The left of the formula learns from its rows, or calls code of your own, so new rows "
            "cannot be scored by it. Fit a column that holds the transformed target."
        )
    if not (
        y is None or _is_untransformed(X, y, left.columns) or _is_transformed(X, y, left, used)
    ):
        raise ValueError(
            f"The formula {left.text!r} transforms its target, and y could be the values before or "
            f"after that. Leave out y, and put the raw values in X as {listing(left.columns)}."
        )
    return by_formula.target_values(left, X, used)


def _target(context: Context, X: Features, y: Targets, used: np.ndarray) -> Targets:
    """y's values. By default they come from where the fit took them."""
    if not is_frame(X):
        return y
    roles, schema = context.roles, context.schema
    if isinstance(schema, FormulaSchema):
        left = left_side(schema.formula.text, series_of(X))
        if left is not None and (y is None or not left.plain):
            return _through_formula(left, X, y, used)
    if y is None and (names := roles.outcome):
        values = by_name.values_of(X, names if len(names) > 1 else names[0])
        return survival.with_event(values, roles.event_value) if roles.event_value else values
    if context.family.is_survival:
        survival.check_event_name(by_name.names_of(X, y))
    return by_name.split_off(X, y)[1][0]


def _as_classes(y: np.ndarray, classes: np.ndarray, position: np.ndarray) -> np.ndarray:
    """With each label as the class that it looks like. Proportions stay as they are."""
    if y.dtype.kind in "biuf" and classes.tolist() == [0, 1]:
        return y
    labels, exact = y.ravel().tolist(), {own: at for at, own in enumerate(classes.tolist())}
    similar = {looks_of(own): at for own, at in exact.items()}
    found = {label: exact.get(label, similar.get(looks_of(label), -1)) for label in set(labels)}
    places = np.array([found[label] for label in labels]).reshape(y.shape)
    for at in np.argwhere(places < 0)[:1]:
        label = y.item(*at)
        raise ValueError(
            f"{wording.argument('y')} holds {label!r:.60} at {wording.row(position[at[0]])}, "
            f"which is none of the model's classes, {listing(classes.tolist(), 8)}. Correct it."
        )
    return classes[places]


def _encoded(model: Fitted, y: np.ndarray, position: np.ndarray) -> np.ndarray:
    family, classes = model._context.family, model._context.classes
    targets.check_present(y, position)
    check_y_columns(family, y.shape)
    columns = len(family.y_columns) or model.theta[0].size // family.n_outputs
    if y[:1].size != columns:
        raise ValueError(f"y has {y[:1].size} column(s), and the model was fitted to {columns}.")
    return targets.encode(
        y if classes is None else _as_classes(y, classes, position), family, classes, position
    )


def outcomes(model: Fitted, X: Features, given: Given) -> Outcomes:
    context, table = model._context, X
    strata.check_family(context.family, given.strata, given.entry)
    check_aligned(X=X, y=given.y)
    if context.schema is None:  # a model of an array would take y's column for a feature
        X = by_name.split_off(X, given.y)[0]
    X, [weights, labels, entry] = context.columns(
        X, weights=given.weights, strata=given.strata, entry=given.entry
    )
    if context.roles.entry and entry is None:
        raise ValueError("This model was fitted with late entry. Pass entry= for these rows too.")
    X, offset, exposure = context.shifts(X, given.offset, given.exposure)
    if isinstance(weights, Real):
        weights = np.full(count_rows(X) or 0, weights)
    if weights is not None and exposure is not None:  # rows of weight 0 may hold any exposure
        used = inputs.as_weights(weights, count_rows(X) or 0) > 0
        exposure = exposures.of_outcomes(exposure, used)
    rows = context.new_rows(X, offset, exposure, model.theta)
    if len(rows.axes) != 1:
        raise ValueError("To be scored, X must have the shape (rows, columns).")
    [m] = rows.axes
    weights = inputs.as_weights(weights, m)
    if rows.exposure is not None:
        exposures.of_outcomes(rows.exposure, weights > 0)
    if not len(position := np.flatnonzero(weights)):
        raise ValueError("There are no rows with weight to score. Pass some.")
    if (values := _target(context, table, given.y, weights > 0)) is None:
        raise ValueError("y is missing, and the model knows no column of X that holds it. Pass y.")
    y = _encoded(model, targets.as_target(values, m)[position], position)
    return Outcomes(
        eta=rows.predictors(context.centred(model.theta[None]))[0, position],
        y=strata.joined(y, context.strata_of(labels, m, position), entry, m, position),
        weights=weights[position],
        exposure=None if rows.exposure is None else rows.exposure[position],
    )


def score(model: Fitted, found: Outcomes, metric: MetricRule) -> float:
    """Cox's deviance is that of these rows' own risk sets."""
    context, (eta, y, weights, _) = model._context, found
    metric = comparable(metric, context.notes.delta_was_estimated)
    rule = as_metric(metric, context.family, context.classes)
    with np.errstate(all="ignore"):
        if context.family.couples_rows and rule.name == "deviance":
            if not y[:, -1].any():
                raise ValueError("These rows have no event, and so nothing to score. Pass more.")
            copies = weights if are_repeats(context.roles.weight_kind, weights) else weights > 0
            losses = context.family.for_rows(y, weights, copies).loss(eta, y)
            return float(np.average(2 * losses[:, 0], weights=weights))
        # No lam is chosen here, so a function of the user's may be a score as well as a loss.
        scorer = Scorer(rule._replace(check=None), context.family, mesh=None)
        scorer.add(eta[:, None], y, weights)
        return float(scorer.result().mean.mean())
