"""A Cox model's survival curves."""

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.inference.baseline import Baseline
from jaxreg.workflows.data import inputs, survival
from jaxreg.workflows.data.inputs import Features, PerRow
from jaxreg.workflows.results.outcomes import warn
from jaxreg.workflows.results.summary import Fitted

_ROUNDING = 1e-6  # as a share of the follow-up


def baseline_of(model: Fitted) -> Baseline:
    family, steps = model._context.family, model._assessment.baseline
    if not family.couples_rows:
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
    used, which = np.unique(
        np.zeros(len(eta), int) if stratum is None else stratum, return_inverse=True
    )
    if times.max(initial=0) > (end := baseline.follow_up(used).min(initial=np.inf)) * (
        1 + _ROUNDING
    ):
        warn(
            f"Follow-up ended at {end:g}{' in some stratum' * (stratum is not None)}. Nothing is "
            "known of later times, where the curves stay level and so are too hopeful.",
            UserWarning,
        )
    with np.errstate(over="ignore"):
        hazard = np.exp(baseline.at(used[:, None], times.ravel())[which] + eta)
    return np.exp(-hazard).reshape(rows.axes + times.shape)[()]
