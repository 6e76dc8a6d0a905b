"""Confidence limits for the mean of y, from the covariance V of the unpenalized estimate.

For a row z = [1, x], the linear predictor is eta = z'theta + offset, with the variance z'Vz. The
limits are eta -/+ t sqrt(z'Vz), passed through the inverse link, where t is the critical value of
Student's t or of the normal. They are centred on the unpenalized estimate, since limits around a
penalized one, which is biased, would miss the truth too often.

`intervals.py` and `effects.py` use this.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit, logsumexp, softmax

from jaxreg.model.assessment import critical_value
from jaxreg.model.estimate import Estimate
from jaxreg.model.fitted import Fitted
from jaxreg.model.new_rows import NewRows
from jaxreg.wording import either

# Rows are taken in blocks, so that their product with V holds at most this many numbers (16 MiB).
# Smaller blocks would save memory and cost time. The exact value is a tuning choice.
_NUMBERS_PER_BLOCK = 2**21


def why_unavailable(model: Fitted) -> str:
    """Return a message that says why the model has no limits for its mean, or "" if it has them."""
    assessment = model._assessment
    if assessment.covariance is None:
        cure = either("covariance='model' or 'sandwich'", "--errors")
        return f"Limits for the mean need a covariance. Fit the model again with {cure}."
    if not assessment.has_errors:
        return "This model has no standard errors: see its summary. Fit it with fewer columns."
    if assessment.unpenalized is None and np.any(model.lam):
        return (
            "This model is from an older file, whose standard errors describe the penalized "
            "estimate. Limits from them would miss the true mean. Fit it again."
        )
    return ""


class ConfidenceBand(NamedTuple):
    """The estimate and the critical value, which give the confidence limits of eta at any row."""

    estimate: Estimate
    critical_value: np.ndarray  # For each target, the limits' half-width in standard errors.

    @classmethod
    def of(cls, model: Fitted, level: float) -> Self:
        """Return the band at this level, or raise if the model has no usable covariance."""
        reason = why_unavailable(model)
        if reason:
            raise ValueError(reason)
        estimate = Estimate.of(model.theta, model._assessment, model._context.family.n_outputs)
        return cls(estimate, critical_value(estimate.dof, level))

    def eta_and_variance(
        self, z: np.ndarray, offset: np.ndarray | float = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return eta and its variance, each of shape (rows, outputs), for z of shape (rows, n + 1).

        For a multinomial model, eta is each class's log-odds against all the others. Both results
        are NaN for a row whose eta is not estimable.
        """
        targets, classes, size = self.estimate.theta.shape
        eta = z @ self.estimate.theta.reshape(-1, size).T + offset

        # z'Vz for each pair of classes a and b, in the shape (rows, targets, classes, classes).
        products = z @ self.estimate.covariance.reshape(targets, classes, size, -1)
        products = products.reshape(targets, classes, len(z), classes, size)
        eta_covariance = np.einsum("taibj,ij->itab", products, z)

        if classes > 1:
            eta, variance = _log_odds_against_rest(eta, eta_covariance[:, 0])
        else:
            variance = eta_covariance[..., 0, 0]

        is_estimable = self.estimate.is_estimable(z).all(axis=-1)
        one_or_nan = np.where(is_estimable, 1, np.nan)
        return eta * one_or_nan, variance.clip(0) * one_or_nan


def _log_odds_against_rest(
    eta: np.ndarray, covariance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return logit(p_k) = eta_k - log sum_{j != k} exp(eta_j) for each class k, and its variance.

    The variance is g'Cg by the delta method, where g is the gradient in eta and C its covariance.
    eta has the shape (rows, classes), and C (rows, classes, classes).
    """
    identity = np.eye(eta.shape[1])
    other_classes = np.where(identity, -np.inf, eta[:, None])
    log_odds = eta - logsumexp(other_classes, axis=-1)
    gradient = identity - softmax(other_classes, axis=-1)
    variance = ((gradient @ covariance) * gradient).sum(axis=-1)
    return log_odds, variance


def row_blocks(model: Fitted, rows: NewRows) -> Iterator[slice]:
    """Yield slices of the rows that are small enough for `ConfidenceBand.eta_and_variance`."""
    numbers_per_row = model.theta.size * model._context.family.n_outputs
    block_size = max(_NUMBERS_PER_BLOCK // numbers_per_row, 1)
    # With no rows there is still one empty block, which gives the result its shape.
    for start in range(0, max(rows.matrix.shape[0], 1), block_size):
        yield slice(start, start + block_size)


def limits_and_estimate(
    model: Fitted, rows: NewRows, level: float, noise_variance: np.ndarray | float = 0
) -> np.ndarray:
    """Return the lower limit, the unpenalized mean and the upper limit, as (3, rows, outputs).

    `noise_variance` is added to the variance of eta. For least squares, the variance of y about
    its mean turns these into the limits of a prediction interval.
    """
    context = model._context
    band = ConfidenceBand.of(model, level)

    # Cox's model has no intercept, and predicts the risk relative to a row at the training means.
    reference_row = np.zeros(len(model.theta))
    if not context.family.has_intercept:
        reference_row[0] = 1
        if context.mean is not None:
            reference_row[1:] = context.mean

    blocks = []
    for block in row_blocks(model, rows):
        offset = 0 if rows.offset is None else rows.offset[block]
        eta, variance = band.eta_and_variance(rows.with_ones(block) - reference_row, offset)
        half_width = band.critical_value * np.sqrt(variance + noise_variance)
        blocks.append([eta - half_width, eta, eta + half_width])
    eta = np.concatenate(blocks, axis=1)

    is_log_odds = context.family.n_outputs > 1
    means = expit(eta) if is_log_odds else context.inverse_link(eta)
    # The mean of a user's own family may fall as eta rises, which would swap the limits.
    return np.sort(means, axis=0)
