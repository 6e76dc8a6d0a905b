"""Observed against predicted, in groups of rows with like predictions."""

from typing import TYPE_CHECKING

import numpy as np

from jaxreg.model.curves import baseline_of
from jaxreg.model.scoring import Outcomes
from jaxreg.model.summary import Fitted
from jaxreg.objective.families.cox import strata_and_entries
from jaxreg.plots import predictions as plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GROUPS, _LEAST_ROWS = 10, 25
_MOST_POINTS = 3000


def _curve(
    order_by: np.ndarray,
    predicted: np.ndarray,
    observed: np.ndarray,
    size: np.ndarray,
    weights: np.ndarray,
) -> plots.Calibration:
    """Each group's totals over its total size. Groups are about equal, and keep ties together."""
    count = np.clip(len(weights) // _LEAST_ROWS, 1, _GROUPS)
    shares = np.arange(1, count) / count
    edges = np.quantile(order_by, shares, weights=weights * size, method="inverted_cdf")
    group = np.unique(edges.searchsorted(order_by), return_inverse=True)[1]
    total = np.bincount(group, weights * size)
    fit, mean = (np.bincount(group, weights * each) / total for each in (predicted, observed))
    errors = observed - predicted - (mean - fit)[group] * size
    se, order = np.bincount(group, (weights * errors) ** 2) ** 0.5 / total, fit.argsort()
    return plots.Calibration(predicted=fit[order], observed=mean[order], se=se[order])


def _for_survival(model: Fitted, found: Outcomes) -> plots.Calibration:
    """Events against those expected, each over the time at risk, while the hazard is known."""
    (time, event), eta, baseline = found.y[:, -2:].T, found.eta[:, 0], baseline_of(model)
    stratum, entry = strata_and_entries(found.y)
    event = event * baseline.is_followed(stratum, time)
    time = np.maximum(np.minimum(time, baseline.follow_up(stratum)), entry)
    start, end = (np.exp(baseline.at(stratum, each) + eta) for each in (entry, time))
    return _curve(eta, end - start, event, time - entry.clip(0), found.weights)


def draw(model: Fitted, found: Outcomes, ax: "Axes") -> None:
    context, family = model._context, model._context.family
    if family.is_survival:
        return plots.calibration(
            {"": _for_survival(model, found)}, "events per unit of time", None, ax
        )
    mean = np.asarray(context.means(found.eta))
    size = np.ones(len(mean)) if found.exposure is None else found.exposure
    names = context.outputs(model.theta)[: plots.MOST_LINES]
    curves = {
        str(name): _curve(fit / size, fit, y, size, found.weights)
        for name, fit, y in zip(names, mean.T, found.y.T, strict=False)
    }
    what = (
        "probability"
        if context.classes is not None
        else "mean"
        if found.exposure is None
        else "rate"
    )
    step = -(-len(mean) // _MOST_POINTS)
    scattered = family.shift_invariant and len(curves) == 1
    return plots.calibration(
        curves, what, (mean[::step], found.y[::step]) if scattered else None, ax
    )
