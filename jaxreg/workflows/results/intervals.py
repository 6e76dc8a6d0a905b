"""The limits that `Model.interval` gives: for a new y, or for its mean."""

from typing import NamedTuple

import numpy as np

from jaxreg.inference import conformal
from jaxreg.objective.metrics import predicts_a_quantity
from jaxreg.wording import either, option
from jaxreg.workflows.results.assessment import tail
from jaxreg.workflows.results.mean_limits import lack_of_covariance, of_mean
from jaxreg.workflows.results.new_rows import NewRows
from jaxreg.workflows.results.summary import Fitted


class Interval(NamedTuple):
    """Each is shaped as the prediction."""

    lower: np.ndarray
    upper: np.ndarray


def _of_observation(model: Fitted, rows: NewRows, level: float) -> np.ndarray:
    found, family, place = model._assessment, model._context.family, conformal.place_of(tail(level))
    if not predicts_a_quantity(family):
        raise ValueError(
            f"A {family.name} model's y has no interval. For that of the "
            f"{'relative risk' if family.couples_rows else 'probability'}, pass "
            f"{option('of', 'mean')}. {lack_of_covariance(model)}".strip()
        )
    if found.held_out is None or found.held_out_sd is None:
        if found.scale is None:
            raise ValueError(_how_to_fit(model))
        return of_mean(model, rows, level, noise=found.scale)[::2]
    kept = found.held_out.reshape(-1, *found.held_out.shape[-2:])
    if not (served := np.isfinite(kept).all((0, 1)))[place] or place < 0:
        most = 1 - 2 * conformal.TAILS[served].min(initial=0.5)
        raise ValueError(
            f"The held-out rows support a level of up to {most:g}, and not {level:g}. Lower it."
        )
    mean = model._context.means(rows.predictors(model.theta[None])[0])
    return np.array(conformal.around(family, np.asarray(mean), kept, found.held_out_sd, place))


def _how_to_fit(model: Fitted) -> str:
    cause = "An interval for a new y needs held-out residuals, and this model has none"
    cure = either("Fit it with fit_cv", "Fit it with --folds 5 and no --lam")
    if model.cv is not None:
        cause += ": it is from an older file, or from one pass over a Stream"
        cure = "Fit it again" + either(", with predictions=True for a Stream", "")
    elif model._context.family.quadratic:
        cure += f", or for normal errors with {option('covariance', 'model')} and no weights"
    other = f" The mean has one: pass {option('of', 'mean')}."
    return f"{cause}. {cure}.{'' if lack_of_covariance(model) else other}"


def interval(model: Fitted, rows: NewRows, level: float, of: str) -> Interval:
    if of not in ("observation", "mean"):
        raise ValueError(f"{option('of')} must be 'observation' or 'mean'; got {of!r}.")
    limits = (
        of_mean(model, rows, level)[::2] if of == "mean" else _of_observation(model, rows, level)
    )
    return Interval._make(side.reshape(rows.axes + model.theta.shape[1:])[()] for side in limits)
