"""The deviance of a fit, its scale and its information criteria, as statsmodels defines them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxreg.design.predictor import predictor
from jaxreg.inference.held_out import of_fits
from jaxreg.workflows.data import cluster
from jaxreg.workflows.data.weighting import known
from jaxreg.workflows.prepared import PreparedFit

_ROUNDING = 1e-10  # in a deviance from X'X, beyond which rows in memory are read again


class Misfit(NamedTuple):
    """Weighted sums over the rows, for each target."""

    deviance: np.ndarray
    pearson: np.ndarray  # of squared residuals over their variances, if the family has a scale
    saturated: np.ndarray  # the log-likelihood at a deviance of 0, if it has none


def _by_target(job: PreparedFit, sums: np.ndarray) -> np.ndarray:
    return sums.reshape(job.targets, -1).sum(1)


def misfit(job: PreparedFit, theta: np.ndarray) -> Misfit:
    """For theta of shape (targets or classes, n + 1)."""
    if job.plan.gram:
        moments, rounding, *_ = of_fits(theta[None], job.moments, job.eps)
        if rounding <= _ROUNDING or job.plan.streamed:
            squares = np.asarray(moments.squared_error)[0].clip(0) * job.moments.weight
            return Misfit(deviance=squares, pearson=squares, saturated=0 * squares)
    family, sums = job.family_on_rows, np.zeros((3, len(theta)))
    for X, given, weights, offset, *_ in job.source.batches():
        eta = np.asarray(predictor(X, theta.astype(given.dtype)), float)
        eta = eta if offset is None else eta + offset
        y, w = np.asarray(job.family.fitted_part(given), float), weights[:, None].astype(float)
        sums[0] += (w * family.deviance(eta, y)).sum(0)
        if family.has_scale:
            variance = family.hessian_diagonal(eta, family.expected_y(eta, y))
            sums[1] += (w * family.gradient(eta, y) ** 2 / variance).sum(0)
        else:
            sums[2] += family.saturated(y, w, np.ones(1)).sum(0)
    return Misfit._make(_by_target(job, row) for row in cluster.total(job.mesh, sums))


def scale(job: PreparedFit, found: Misfit, df: np.ndarray) -> np.ndarray:
    """Pearson's estimate of the factor in the variance of y. A precision divides it."""
    weighting = known(job.weighting)
    spare = weighting.observations - df
    mean_weight = weighting.sums.total / weighting.sums.rows if weighting.kind == "sampling" else 1
    return np.asarray(found.pearson / mean_weight / np.where(spare > 0, spare, np.nan))


def r_squared(job: PreparedFit, found: Misfit) -> np.ndarray:
    """The share that is explained of the squares of y less any offset.

    As in R's `lm`, the squares are about the mean, or about 0 if there is no intercept.
    """
    columns_of_y = slice(job.encoding.features, None)
    mean_square = np.asarray(job.moments.variance[columns_of_y], float)
    if not job.options.intercept:
        mean_square = mean_square + np.asarray(job.moments.mean[columns_of_y], float) ** 2
    total = mean_square * float(job.moments.weight)
    return np.asarray(1 - found.deviance / np.where(total > 0, total, np.nan))


def maximum(job: PreparedFit, found: Misfit, df: np.ndarray) -> np.ndarray:
    """The log-likelihood. Sampling weights have none, and are scaled to their effective size."""
    weighting, family = known(job.weighting), job.family
    size, total, precise = (
        weighting.effective_size,
        weighting.sums.total,
        weighting.kind == "precision",
    )
    if family.quadratic:  # at the most likely variance
        variance = found.deviance / (size if precise else total)
        return -size / 2 * (np.log(2 * np.pi * variance) + 1) + precise * weighting.sums.logs / 2
    factor = scale(job, found, df) if family.has_scale else np.ones(1)
    saturated = found.saturated
    if family.has_scale or precise:
        each = family.saturated_mean if precise else family.saturated
        sums = (each(y.astype(float), w[:, None], factor).sum(0) for y, w in _targets(job))
        saturated = _by_target(job, cluster.total(job.mesh, np.asarray(sum(sums))))
    return (saturated - found.deviance / (2 * factor)) * (1 if precise else size / total)


def _targets(job: PreparedFit) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    return ((np.asarray(job.family.fitted_part(b.y)), b.weights) for b in job.source.batches())


def observations(job: PreparedFit) -> float:
    """What BIC counts: the rows, or for survival the events."""
    share = job.moments.mean[-1] if job.family.couples_rows else 1
    return float(known(job.weighting).effective_size * share)
