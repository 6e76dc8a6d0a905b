"""The deviance of a fit, its scale and its log-likelihood, as statsmodels defines them.

With the scale phi, the log-likelihood is that of the saturated model less deviance / (2 phi). Most
families have phi = 1. The gamma and Tweedie families take Pearson's estimate of it, and the
Gaussian takes the variance of maximum likelihood. `data/weighting.py` explains the three kinds of
weight. Each result has one value for each target.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.data.weighting import require_kind
from jaxreg.inference import held_out
from jaxreg.objective.families import BaseFamily

# A deviance from X'X loses digits when the fit is nearly exact. If its relative error may be above
# this, rows in memory are read again.
_LARGEST_ROUNDING = 1e-10


class Misfit(NamedTuple):
    """Weighted sums over the rows."""

    deviance: np.ndarray
    pearson: np.ndarray  # Squared residuals over their variances, if the family has a scale.
    saturated: np.ndarray  # The saturated model's log-likelihood, if the family has no scale.


def _by_target(data: Dataset, sums: np.ndarray) -> np.ndarray:
    """Add up the classes of a multinomial target."""
    return sums.reshape(data.targets, -1).sum(1)


def misfit(data: Dataset, family: BaseFamily, theta: np.ndarray) -> Misfit:
    """Return the sums for a theta of shape (targets or classes, n + 1)."""
    if data.plan.gram:
        estimate = held_out.of_fits(theta[None], data.moments, data.eps)
        if estimate.rounding <= _LARGEST_ROUNDING or data.plan.streamed:
            mean_square = np.asarray(estimate.moments.squared_error)[0].clip(0)
            squares = mean_square * data.moments.weight
            return Misfit(deviance=squares, pearson=squares, saturated=0 * squares)
    return _misfit_from_rows(data, family, theta)


def _misfit_from_rows(data: Dataset, family: BaseFamily, theta: np.ndarray) -> Misfit:
    """Return the sums from one pass over the rows."""
    on_rows = data.family_on_rows(family)
    theta = theta.astype(data.encoding.dtype)
    sums = np.zeros((3, len(theta)))
    deviance, pearson, saturated = sums
    for batch in data.batches():
        # In a float32 fit, a large offset would otherwise round away digits of eta.
        offset = None if batch.offset is None else batch.offset.astype(float)
        eta = np.asarray(batch._replace(offset=offset).eta(theta), float)
        y = np.asarray(family.solver_y(batch.y), float)
        weights = batch.weights[:, None].astype(float)
        deviance += (weights * on_rows.deviance(eta, y)).sum(0)
        if on_rows.has_scale:
            # At the expected y the Hessian is Fisher's information, so this is Pearson's residual.
            variance = on_rows.hessian_diagonal(eta, on_rows.expected_y(eta, y))
            pearson += (weights * on_rows.gradient(eta, y) ** 2 / variance).sum(0)
        else:
            saturated += on_rows.saturated_log_likelihood(y, weights, np.ones(1)).sum(0)
    return Misfit._make(_by_target(data, row) for row in data.sum_over_processes(sums))


def scale(data: Dataset, misfit: Misfit, df: np.ndarray) -> np.ndarray:
    """Return Pearson's estimate of phi. It is NaN if no degrees of freedom are left for it."""
    weighting = require_kind(data.weighting)
    residual_df = weighting.observations - df
    pearson = misfit.pearson
    if weighting.kind == "sampling":  # Only the ratios of such weights matter.
        pearson = pearson / (weighting.sums.total / weighting.sums.rows)
    return np.asarray(pearson / np.where(residual_df > 0, residual_df, np.nan))


def r_squared(data: Dataset, misfit: Misfit) -> np.ndarray:
    """Return the share of the squares of y, less any offset, that the fit explains.

    As in R's `lm`, the squares are about the mean, or about 0 if there is no intercept.
    """
    columns_of_y = slice(data.features, None)
    mean_square = np.asarray(data.moments.variance[columns_of_y], float)
    if not data.intercept:
        mean_square = mean_square + np.asarray(data.moments.mean[columns_of_y], float) ** 2
    total = mean_square * float(data.moments.weight)
    return np.asarray(1 - misfit.deviance / np.where(total > 0, total, np.nan))


def log_likelihood(data: Dataset, family: BaseFamily, misfit: Misfit, df: np.ndarray) -> np.ndarray:
    """Return the log-likelihood of the fit.

    Sampling weights define no true likelihood, so their weighted sum is rescaled to Kish's
    effective sample size.
    """
    weighting = require_kind(data.weighting)
    if family.quadratic:
        return _gaussian_log_likelihood(data, misfit)

    are_precisions = weighting.kind == "precision"
    phi = scale(data, misfit, df) if family.has_scale else np.ones(1)
    saturated = misfit.saturated
    if family.has_scale or are_precisions:
        saturated = _saturated(data, family, phi, are_precisions)
    total = saturated - misfit.deviance / (2 * phi)
    if are_precisions:
        return total
    return total * (weighting.effective_size / weighting.sums.total)


def _gaussian_log_likelihood(data: Dataset, misfit: Misfit) -> np.ndarray:
    """Return the normal log-likelihood at the most likely variance."""
    weighting = require_kind(data.weighting)
    size = weighting.effective_size
    are_precisions = weighting.kind == "precision"
    variance = misfit.deviance / (size if are_precisions else weighting.sums.total)
    total = -size / 2 * (np.log(2 * np.pi * variance) + 1)
    if are_precisions:  # Each row's variance is the common one over its weight.
        return total + weighting.sums.logs / 2
    return total


def _saturated(
    data: Dataset, family: BaseFamily, phi: np.ndarray, are_precisions: bool
) -> np.ndarray:
    """Return the saturated model's log-likelihood at this scale, from a pass over y."""
    of_rows = (
        family.saturated_log_likelihood_of_means
        if are_precisions
        else family.saturated_log_likelihood
    )
    sums = []
    for batch in data.batches():
        y = np.asarray(family.solver_y(batch.y), float)
        sums.append(of_rows(y, batch.weights[:, None], phi).sum(0))
    return _by_target(data, data.sum_over_processes(np.asarray(sum(sums))))


def bic_sample_size(data: Dataset) -> float:
    """Return the number of observations. A Cox model counts the events in y's last column."""
    share = data.family.informative_share(float(data.moments.mean[-1]))
    return float(require_kind(data.weighting).effective_size * share)
