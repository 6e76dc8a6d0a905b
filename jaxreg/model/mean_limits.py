"""Limits for the mean of y, from the covariance of the unpenalized estimate."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit, logsumexp, softmax, stdtrit

from jaxreg.model.assessment import tail
from jaxreg.model.estimate import Estimate
from jaxreg.model.new_rows import NewRows
from jaxreg.model.summary import Fitted
from jaxreg.wording import either

_NUMBERS_AT_ONCE = 2**21


def lack_of_covariance(model: Fitted) -> str:
    """Why the model has no limits for its mean, or nothing if it has."""
    found = model._assessment
    if found.covariance is None:
        cure = either("covariance='model' or 'sandwich'", "--errors")
        return f"Limits for the mean need a covariance. Fit the model again with {cure}."
    if not found.has_errors:
        return "This model has no standard errors: see its summary. Fit it with fewer columns."
    if found.unpenalized is None and np.any(model.lam):
        return (
            "This model is from an older file, whose errors are those of a penalized estimate and "
            "would miss the true mean. Fit it again."
        )
    return ""


class Band(NamedTuple):
    """The unpenalized estimate, and how far its limits reach."""

    estimate: Estimate
    reach: np.ndarray  # each target's half-width, in standard errors

    @classmethod
    def of(cls, model: Fitted, level: float) -> Self:
        if lack := lack_of_covariance(model):
            raise ValueError(lack)
        estimate = Estimate.of(model.theta, model._assessment, model._context.family.n_outputs)
        return cls(estimate=estimate, reach=-stdtrit(estimate.dof, tail(level)))

    def at(self, z: np.ndarray, offset: np.ndarray | float = 0) -> tuple[np.ndarray, np.ndarray]:
        """eta and its variance, (rows, targets or classes), for rows with the intercept's column.

        With many classes they are of each one's log-odds against the rest, by the delta method.
        Both are NaN for a row whose eta is not estimable.
        """
        targets, classes, size = self.estimate.theta.shape
        eta = z @ self.estimate.theta.reshape(-1, size).T + offset
        products = z @ self.estimate.covariance.reshape(targets, classes, size, -1)
        products = products.reshape(targets, classes, len(z), classes, size)
        among = np.einsum("taibj,ij->itab", products, z)
        if classes > 1:
            rest = np.where(np.eye(classes), -np.inf, eta[:, None])
            eta, slopes = eta - logsumexp(rest, -1), np.eye(classes) - softmax(rest, -1)
            variance = (slopes @ among[:, 0] * slopes).sum(-1)
        else:
            variance = among[..., 0, 0]
        mark = np.where(self.estimate.is_estimable(z).all(-1), 1, np.nan)
        return eta * mark, variance.clip(0) * mark


def blocks(model: Fitted, rows: NewRows) -> Iterator[slice]:
    """So many rows as `Band.at` has room for. With none, there is one empty block."""
    size = max(_NUMBERS_AT_ONCE // (model.theta.size * model._context.family.n_outputs), 1)
    return (slice(start, start + size) for start in range(0, max(rows.matrix.shape[0], 1), size))


def of_mean(
    model: Fitted, rows: NewRows, level: float, noise: np.ndarray | float = 0
) -> np.ndarray:
    """The lower limit, the unpenalized estimate and the upper limit. `noise` adds a variance."""
    band, family, found = Band.of(model, level), model._context.family, []
    origin, means = np.zeros(len(model.theta)), model._context.mean
    if not family.has_intercept:  # It predicts relative to the training means.
        origin[0], origin[1:] = 1, 0 if means is None else means
    for part in blocks(model, rows):
        eta, variance = band.at(
            rows.dense(part) - origin, 0 if rows.offset is None else rows.offset[part]
        )
        reach = band.reach * np.sqrt(variance + noise)
        found.append([eta - reach, eta, eta + reach])
    eta = np.concatenate(found, 1)
    # The mean of a family of your own may fall as eta rises.
    return np.sort(expit(eta) if family.n_outputs > 1 else model._context.means(eta), 0)
