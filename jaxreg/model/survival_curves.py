"""The survival curves of a Cox model, for `Model.survival`.

A row with the linear predictor eta survives past the time t with the probability

    S(t) = exp(-H(t) exp(eta)),

where H is the cumulative baseline hazard of the row's stratum. `inference/baseline.py` estimates H
during the fit, and the model keeps its log as a step function.
"""

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.data import inputs, survival
from jaxreg.data.inputs import Features, PerRow
from jaxreg.inference.baseline import Baseline
from jaxreg.model import new_rows
from jaxreg.model.fitted import Fitted


def baseline_of(model: Fitted) -> Baseline:
    """Return the model's baseline hazard, or raise an error that says why it has none."""
    family = model._context.family
    if not family.is_survival:
        raise ValueError(f"Survival curves need family='cox', and this model is {family.name}.")
    steps = model._assessment.baseline
    if steps is None:
        raise ValueError(
            "This model has no baseline hazard: it is from an older file, or from a path. Fit it "
            "again with fit or fit_cv."
        )
    return Baseline._make(steps)


def survival_curves(
    model: Fitted, X: Features, times: ArrayLike, strata: PerRow, offset: PerRow
) -> np.ndarray:
    """Return S(t) for each row and time, in the shape (*X's leading axes, *times.shape)."""
    context = model._context
    baseline = baseline_of(model)
    times = inputs.numbers("times", survival.as_times("times", np.asarray(times)))
    is_invalid = ~(times >= 0)  # Unlike times < 0, this catches NaN.
    inputs.refuse_marked("times", times, is_invalid, "A time must be 0 or more.")

    X, [strata] = new_rows.split_off_roles(context, X, strata=strata)
    rows = new_rows.encode(context, X, offset, exposure=None, theta=model.theta)
    eta = rows.eta(context, model.theta)
    stratum = new_rows.stratum_numbers(context, strata, len(eta), np.arange(len(eta)))
    if stratum is None:
        stratum = np.zeros(len(eta), int)

    # H is looked up once for each stratum. It is unknown past the end of the stratum's follow-up.
    distinct_strata, index_of_row = np.unique(stratum, return_inverse=True)
    is_followed = baseline.is_followed(distinct_strata[:, None], times.ravel())
    log_baseline = baseline.at(distinct_strata[:, None], times.ravel())
    log_baseline = np.where(is_followed, log_baseline, np.nan)

    with np.errstate(over="ignore"):
        cumulative_hazard = np.exp(log_baseline[index_of_row] + eta)
    return np.exp(-cumulative_hazard).reshape(rows.axes + times.shape)[()]
