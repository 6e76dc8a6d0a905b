"""A Cox model's survival curves."""

import numpy as np
from numpy.typing import ArrayLike

from jaxreg import wording
from jaxreg.inference.baseline import Baseline
from jaxreg.workflows.data import inputs, survival
from jaxreg.workflows.data.inputs import Features, PerRow
from jaxreg.workflows.results.summary import Fitted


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
    stratum = np.zeros(len(eta), int) if stratum is None else stratum
    for row in np.flatnonzero(~baseline.is_followed(stratum, times.max(initial=0)))[:1]:
        raise ValueError(
            f"Follow-up ended at {baseline.follow_up(stratum[row]):g} for rows such as "
            f"{wording.row(row)}, so nothing is known of the time {times.max():g}. Ask for earlier "
            "times, or for each stratum's own."
        )
    used, which = np.unique(stratum, return_inverse=True)
    with np.errstate(over="ignore"):
        hazard = np.exp(baseline.at(used[:, None], times.ravel())[which] + eta)
    return np.exp(-hazard).reshape(rows.axes + times.shape)[()]
