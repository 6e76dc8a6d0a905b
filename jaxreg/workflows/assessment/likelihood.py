"""The deviance of a fit, its scale and its information criteria, as statsmodels defines them."""

from typing import NamedTuple

import numpy as np

from jaxreg.design.predictor import predictor
from jaxreg.inference.held_out import squared_errors
from jaxreg.workflows.data import cluster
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
        errors, rounding = squared_errors(theta[None], job.moments, job.eps)
        if rounding <= _ROUNDING or job.plan.streamed:
            squares = errors[0].clip(0) * job.moments.weight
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
    """The factor in the variance of y: 1, or Pearson's estimate."""
    spare = job.moments.weight - df
    return (
        np.where(spare > 0, found.pearson / spare, np.nan) if job.family.has_scale else 0 * df + 1
    )


def log_likelihood(job: PreparedFit, found: Misfit, df: np.ndarray) -> np.ndarray:
    weight = job.moments.weight
    if job.family.quadratic:  # at the most likely variance
        return -weight / 2 * (np.log(2 * np.pi * found.deviance / weight) + 1)
    if not job.family.has_scale:
        return found.saturated - found.deviance / 2
    factor = scale(job, found, df)
    saturated = sum(
        job.family.saturated(batch.y.astype(float), batch.weights[:, None], factor).sum(0)
        for batch in job.source.batches()
    )
    return cluster.total(job.mesh, saturated) - found.deviance / (2 * factor)


def observations(job: PreparedFit) -> float:
    """What BIC counts: the rows by their weights, or for survival the events."""
    return float(job.moments.weight * (job.moments.mean[-1] if job.family.couples_rows else 1))
