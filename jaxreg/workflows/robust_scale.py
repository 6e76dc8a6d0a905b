"""Huber's delta from the scale of the data, where none is given."""

import numpy as np

from jaxreg.design.predictor import predictor
from jaxreg.objective.families import Huber, as_family
from jaxreg.workflows.data import cluster
from jaxreg.workflows.prepared import PreparedFit

_TUNING = 1.345  # sds, which keep 95% of least squares' efficiency under normal errors
_NORMAL_MAD = 0.6745  # the median absolute error, in sds
_SETTLED, _MOST_TURNS = 1e-3, 20
# The errors of an unpenalized fit give the scale if it has so many rows for each of few columns.
_ROWS_A_COLUMN, _MOST_COLUMNS = 3, 1024
_EXACT = 1e-6  # errors of this share of y's own spread are those of an exact fit


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


def _delta(fit: PreparedFit, theta: np.ndarray | None) -> float:
    """From the errors of theta, or from the spread of y about its median."""
    parts = []
    for X, y, weights, offset, *_ in fit.source.batches():
        eta = 0 if theta is None else np.asarray(predictor(X, theta))
        parts.append(
            np.array([(y - eta - (0 if offset is None else offset))[:, 0], weights], float)
        )
    errors, weights = np.hstack(cluster.total(fit.mesh, parts))
    sizes = abs(errors - (_median(errors, weights) if theta is None else 0))
    # Where over half the errors are 0, their mean stands in.
    return _TUNING * (_median(sizes, weights) or np.average(sizes, weights=weights)) / _NORMAL_MAD


def settled(fit: PreparedFit) -> PreparedFit:
    """With a delta, if its family is `Huber()`. That depends on the data alone, and not on lam."""
    if not isinstance(fit.family, Huber) or fit.family.delta is not None:
        return fit
    if fit.targets > 1:
        raise ValueError(
            "Huber's delta is found for one target. Fit them one at a time, or pass Huber(delta)."
        )
    delta, n, warm_start = _delta(fit, None) or 1.0, fit.encoding.features, None
    if n <= _MOST_COLUMNS and fit.moments.n_rows >= _ROWS_A_COLUMN * (n + 1):
        pilot, least = fit.without_penalty(), _EXACT * delta
        for _ in range(_MOST_TURNS):
            warm_start = (
                pilot.with_family(Huber(delta))
                .optima(np.zeros((1, 1)), warm_start=warm_start)
                .theta
            )
            before, delta = delta, max(_delta(fit, warm_start[0]), least)
            if abs(delta - before) <= _SETTLED * before:
                break
    return fit.with_family(Huber(delta))


def was_estimated(fit: PreparedFit) -> bool:
    return isinstance(fit.family, Huber) and as_family(fit.options.family) != fit.family
