"""The limits that `Model.interval` gives: for a new y, or for its mean."""

from typing import NamedTuple

import numpy as np

from jaxreg.data import inputs
from jaxreg.data.inputs import Features, PerRow
from jaxreg.inference import conformal
from jaxreg.model.assessment import tail
from jaxreg.model.mean_limits import lack_of_covariance, of_mean
from jaxreg.model.new_rows import NewRows
from jaxreg.model.summary import Fitted
from jaxreg.objective.metrics import predicts_a_quantity
from jaxreg.tables.frames import is_frame
from jaxreg.wording import either, option

# A guessed cell is harmless if it moves the prediction by under this share of the interval's
# width. For normal errors, that takes under 0.5% from the coverage of a 90% interval.
_HARMLESS_SHARE = 0.05


class Interval(NamedTuple):
    """Each is shaped as the prediction."""

    lower: np.ndarray
    upper: np.ndarray


def _precisions(model: Fitted, weights: PerRow, count: int) -> np.ndarray:
    """Each row's precision, as a column. It is 1 unless the fit's weights were precisions."""
    if not model._context.roles.has_precisions:
        return np.ones((count, 1))
    if weights is None:
        raise ValueError(
            "This model was fitted with precision weights, so the spread of a new y depends on its "
            "weight. Pass weights= for these rows too."
        )
    given = inputs.numbers("weights", weights)
    given = np.full(count, given) if given.ndim == 0 else given.ravel()
    # A row of unknown weight has no limits, like one of weight 0.
    return inputs.as_weights(np.where(np.isnan(given), 0, given), count)[:, None]


def _place_of(kept: np.ndarray, level: float) -> int:
    """That of the level's tail among the kept limits, if the held-out rows support it."""
    place = conformal.place_of(tail(level))
    served = np.isfinite(kept).all((0, 1))
    if place >= 0 and served[place]:
        return place
    most = 1 - 2 * conformal.TAILS[served].min(initial=0.5)
    cause = f"The held-out rows support a level of up to {most:g}, and not {level:g}. Lower it."
    if place < 0:
        raise ValueError(cause)
    needed = np.ceil(1 / conformal.TAILS[place] - 1)
    raise ValueError(f"{cause} That level takes {needed:,.0f} rows, or so many groups of rows.")


def _around(model: Fitted, mean: np.ndarray, precision: np.ndarray, level: float) -> np.ndarray:
    """The conformal limits for rows with these predictions."""
    found, family = model._assessment, model._context.family
    assert found.held_out is not None and found.held_out_sd is not None
    kept = found.held_out.reshape(-1, *found.held_out.shape[-2:])
    place = _place_of(kept, level)
    eta_variance = 0.0 if found.eta_variance is None else found.eta_variance
    sd = conformal.Noise(family, eta_variance).sd(mean, precision)
    lower, upper = mean + sd * kept[..., place].T[:, None]
    if not family.has_log_mean:
        return np.array([lower, upper])
    spread = found.held_out_sd * sd
    chance = conformal.TAILS[place]
    if found.eta_variance is not None:  # the rows differ in the shape of their noise
        least, most = conformal.gamma_limits(mean, spread, chance)
        lower = np.fmin(lower, least)
        upper = np.fmax(upper, most)
    if family.allows(np.zeros(1)):
        lower = np.where(conformal.is_often_zero(mean, spread, chance), 0, lower)
    return np.array([lower, upper]).clip(0)


def _conformal(model: Fitted, rows: NewRows, precision: np.ndarray, level: float) -> np.ndarray:
    """The outer limits of two intervals: around the model, and around the mean of the folds' fits.

    The residuals are those of the folds' fits. The fit to all the rows is close to their mean
    unless it is unstable, as when X is nearly square. It can then be far worse than any of them.
    """
    fold_theta = model._assessment.fold_theta
    thetas = np.array([model.theta] if fold_theta is None else [model.theta, fold_theta.T])
    means = np.asarray(model._context.means(rows.predictors(thetas)))
    both = np.array([_around(model, mean, precision, level) for mean in means])
    return np.array([both[:, 0].min(0), both[:, 1].max(0)])


def _of_observation(
    model: Fitted, X: Features, rows: NewRows, weights: PerRow, level: float
) -> np.ndarray:
    found, family = model._assessment, model._context.family
    if not predicts_a_quantity(family):
        raise ValueError(
            f"A {family.name} model's y has no interval. For that of the "
            f"{family.prediction_name}, pass "
            f"{option('of', 'mean')}. {lack_of_covariance(model)}".strip()
        )
    if found.held_out is None and found.scale is None:
        raise ValueError(_how_to_fit(model))
    precision = _precisions(model, weights, rows.matrix.shape[0])
    with np.errstate(all="ignore"):
        if found.held_out is None:
            assert found.scale is not None
            limits = of_mean(model, rows, level, noise=found.scale)[::2]
        else:
            limits = _conformal(model, rows, precision, level)
        harmful = _guess_in_mean(model, X, rows) > _HARMLESS_SHARE * (limits[1] - limits[0])
    return np.where(harmful | (precision == 0), np.nan, limits)


def _guessed_cells(model: Fitted, X: Features) -> dict[str, np.ndarray]:
    """For each column that has any, the rows with a gap or an unseen label."""
    schema = model._context.schema
    if schema is None or not is_frame(X):
        return {}
    guessed = schema.guessed_cells(X, model._context.rows)
    return {name: rows for name, rows in guessed.items() if rows.any()}


def _guess_in_mean(model: Fitted, X: Features, rows: NewRows) -> np.ndarray | float:
    """How far each prediction may move, were its guessed cells known.

    The sum of |coef| x sd over a column's features bounds the sd of its part in eta.
    """
    context, guessed = model._context, _guessed_cells(model, X)
    if context.schema is None or not guessed:
        return 0.0
    effects = abs(model.theta.reshape(len(model.theta), -1)[1:]) * context.sd[:, None]
    eta = rows.predictors(model.theta[None])[0]
    moved = eta.copy()
    for column in (column for column in context.schema.columns if column.name in guessed):
        for term in context.schema.terms_of(column):
            moved[guessed[column.name]] += effects[context.schema.features[term]].sum(0)
    return np.asarray(abs(context.means(moved) - context.means(eta)))


def _of_mean(model: Fitted, X: Features, rows: NewRows, level: float) -> np.ndarray:
    """The covariance says nothing of the error in a guessed cell, so its row has no limits."""
    limits = of_mean(model, rows, level)[::2]
    for guessed in _guessed_cells(model, X).values():
        limits[:, guessed] = np.nan
    return limits


def _how_to_fit(model: Fitted) -> str:
    cause = "An interval for a new y needs held-out residuals, and this model has none"
    cure = either("Fit it with fit_cv", "Fit it with --folds 5 and no --lam")
    if model.cv is not None:
        cause += ": it is from an older file"
        cure = "Fit it again"
    elif model._context.family.quadratic:
        cure += f", or for normal errors with {option('covariance', 'model')} and no weights"
    other = f" The mean has one: pass {option('of', 'mean')}."
    return f"{cause}. {cure}.{'' if lack_of_covariance(model) else other}"


def interval(
    model: Fitted,
    X: Features,
    level: float,
    of: str,
    *,
    offset: PerRow,
    exposure: PerRow,
    weights: PerRow,
) -> Interval:
    if of not in ("observation", "mean"):
        raise ValueError(f"{option('of')} must be 'observation' or 'mean'; got {of!r}.")
    if weights is not None and not model._context.roles.has_precisions:
        raise ValueError(
            "Only precision weights change an interval, and this model has none. Leave out "
            "weights=, or fit with weight_kind='precision'."
        )
    X, [weights] = model._context.columns(X, weights=weights)
    rows = model._context.new_rows(X, offset, exposure, model.theta)
    if of == "mean":
        limits = _of_mean(model, X, rows, level)
    else:
        limits = _of_observation(model, X, rows, weights, level)
    return Interval._make(side.reshape(rows.axes + model.theta.shape[1:])[()] for side in limits)
