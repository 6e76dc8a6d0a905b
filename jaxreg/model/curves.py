"""A Cox model's survival curves."""

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.data import inputs, survival
from jaxreg.data.inputs import Features, PerRow
from jaxreg.inference.baseline import Baseline
from jaxreg.model.summary import Fitted


def baseline_of(model: Fitted) -> Baseline:
    family, steps = model._context.family, model._assessment.baseline
    if not family.is_survival:
        raise ValueError(f"Survival curves need family='cox', and this model is {family.name}.")
    if steps is None:
        raise ValueError(
            "This model has no baseline hazard: it is from an older file, or from a path. Fit it "
            "again with fit or fit_cv."
        )
    return Baseline._make(steps)


def survival_curves(
    model: Fitted, X: Features, times: ArrayLike, strata: PerRow, offset: PerRow
) -> np.ndarray:
    baseline, context = baseline_of(model), model._context
    times = inputs.numbers("times", survival.as_times("times", np.asarray(times)))
    inputs.complain("times", times, ~(times >= 0), "A time must be 0 or more.")
    X, [strata] = context.columns(X, strata=strata)
    rows = context.new_rows(X, offset, None, model.theta)
    eta = rows.predictors(context.centred(model.theta[None]))[0]
    stratum = context.strata_of(strata, len(eta), np.arange(len(eta)))
    stratum = np.zeros(len(eta), int) if stratum is None else stratum
    used, which = np.unique(stratum, return_inverse=True)
    # Nothing is known of the hazard past the end of a stratum's follow-up.
    followed = baseline.is_followed(used[:, None], times.ravel())
    log_hazard = np.where(followed, baseline.at(used[:, None], times.ravel()), np.nan)
    with np.errstate(over="ignore"):
        hazard = np.exp(log_hazard[which] + eta)
    return np.exp(-hazard).reshape(rows.axes + times.shape)[()]
