"""A calibration plot: the observed outcomes against the predicted, for `jaxreg score --plot`.

The rows are sorted by their predictions and cut into bins. Each bin gives one point, whose two
coordinates are its predicted total and its observed total, each divided by its total exposure.
In a Cox model a row's exposure is its time at risk, and in a model with no exposure it is 1. The
points of a well calibrated model lie on the diagonal.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from jaxreg.model.fitted import Fitted
from jaxreg.model.scoring import Outcomes
from jaxreg.model.survival_curves import baseline_of
from jaxreg.objective.families.cox import strata_and_entries
from jaxreg.plots import predictions as plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# More bins show more of the curve, and fewer make each point less noisy. Deciles are customary,
# and the least number of rows in the average bin is a tuning choice.
_MAX_BINS = 10
_LEAST_ROWS_PER_BIN = 25
# Single rows are thinned to at most this many, so that the plot stays legible and quick to draw.
_MAX_SCATTERED_ROWS = 3000


def draw(model: Fitted, outcomes: Outcomes, ax: "Axes") -> None:
    """Draw a calibration curve for each of the first few targets or classes."""
    context = model._context
    if context.family.is_survival:
        curve = _survival_curve(model, outcomes)
        plots.calibration({"": curve}, "events per unit of time", None, ax)
        return

    mean = np.asarray(context.inverse_link(outcomes.eta))
    exposure = np.ones(len(mean)) if outcomes.exposure is None else outcomes.exposure
    labels = context.outputs(model.theta)[: plots.MAX_LINES]
    curves = {}
    for label, predicted, observed in zip(labels, mean.T, outcomes.y.T, strict=False):
        rate = predicted / exposure
        curves[str(label)] = _binned(rate, predicted, observed, exposure, outcomes.weights)

    # If y is the prediction plus noise, as in least squares, single rows are worth showing too.
    scattered = None
    if context.family.shift_invariant and len(curves) == 1:
        step = math.ceil(len(mean) / _MAX_SCATTERED_ROWS)
        scattered = (mean[::step], outcomes.y[::step])
    plots.calibration(curves, _axis_quantity(model, outcomes), scattered, ax)


def _axis_quantity(model: Fitted, outcomes: Outcomes) -> str:
    if model._context.classes is not None:
        return "probability"
    return "mean" if outcomes.exposure is None else "rate"


def _survival_curve(model: Fitted, outcomes: Outcomes) -> plots.Calibration:
    """Return the observed against the expected events, per unit of time at risk.

    A row's expected number of events is its cumulative hazard from its entry to its exit.
    """
    baseline = baseline_of(model)
    eta = outcomes.eta[:, 0]
    time, event = outcomes.y[:, -2:].T
    stratum, entry = strata_and_entries(outcomes.y)

    # The hazard is unknown past the end of the training rows' follow-up, so censor the rows there.
    event = event * baseline.is_followed(stratum, time)
    time = np.minimum(time, baseline.follow_up(stratum))
    time = np.maximum(time, entry)

    hazard_at_entry = np.exp(baseline.at(stratum, entry) + eta)
    hazard_at_exit = np.exp(baseline.at(stratum, time) + eta)
    expected = hazard_at_exit - hazard_at_entry
    # A negative entry marks a row that is at risk from the start.
    time_at_risk = time - entry.clip(0)
    return _binned(eta, expected, event, time_at_risk, outcomes.weights)


def _binned(
    sort_key: np.ndarray,
    predicted: np.ndarray,
    observed: np.ndarray,
    exposure: np.ndarray,
    weights: np.ndarray,
) -> plots.Calibration:
    """Return each bin's predicted and observed rate, and the standard error of their difference.

    Every argument has one value for each row. The bins hold about equal weighted exposure, and rows
    with the same `sort_key` stay together.
    """
    bin_count = np.clip(len(weights) // _LEAST_ROWS_PER_BIN, 1, _MAX_BINS)
    shares = np.arange(1, bin_count) / bin_count
    edges = np.quantile(sort_key, shares, weights=weights * exposure, method="inverted_cdf")
    # Ties can leave a bin empty, so the bins in use are numbered afresh.
    _, bin_of_row = np.unique(edges.searchsorted(sort_key), return_inverse=True)

    total_exposure = np.bincount(bin_of_row, weights * exposure)
    predicted_rate = np.bincount(bin_of_row, weights * predicted) / total_exposure
    observed_rate = np.bincount(bin_of_row, weights * observed) / total_exposure

    # The standard error comes from the scatter of the rows' residuals about their bin's own bias.
    bias = observed_rate - predicted_rate
    residuals = observed - predicted - bias[bin_of_row] * exposure
    se = np.bincount(bin_of_row, (weights * residuals) ** 2) ** 0.5 / total_exposure

    order = predicted_rate.argsort()
    return plots.Calibration(
        predicted=predicted_rate[order], observed=observed_rate[order], se=se[order]
    )
