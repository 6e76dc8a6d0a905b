"""The estimate that a model's covariance is of, and which of its contrasts the data decide."""

from typing import NamedTuple, Self, TypeAlias

import numpy as np
from scipy.sparse import csr_array

from jaxreg.model.assessment import Assessment

Contrasts: TypeAlias = np.ndarray | csr_array  # (contrasts, n + 1)


class Estimate(NamedTuple):
    """Each has a first axis of targets."""

    theta: np.ndarray  # (targets, classes, n + 1)
    covariance: np.ndarray  # with 0 where it is not known
    unknown: np.ndarray  # as theta: whether nothing at all is known of the coefficient
    undecided: np.ndarray  # (targets, mixtures, classes, n + 1)
    tolerance: float
    dof: np.ndarray  # of Student's t, which is the normal distribution at infinity

    @classmethod
    def of(cls, theta: np.ndarray, found: Assessment, classes: int) -> Self:
        """For a model with that theta, and with a covariance."""
        size = len(theta)
        targets = theta[0].size // classes
        estimate = theta.T if found.unpenalized is None else found.unpenalized
        covariance = found.covariance
        undecided = np.zeros(0)
        tolerance = 0.0
        if found.solution is not None:
            estimate = found.solution
            covariance = found.solution_covariance
            undecided = np.asarray(found.undecided)
            tolerance = float(np.max(np.asarray(found.undecided_tolerance)))
        covariance = np.asarray(covariance).reshape(targets, classes * size, classes * size)
        return cls(
            theta=np.nan_to_num(estimate).reshape(targets, classes, size),
            covariance=np.nan_to_num(covariance),
            unknown=np.isnan(covariance.diagonal(0, 1, 2)).reshape(targets, classes, size),
            undecided=undecided.reshape(targets, -1, classes, size),
            tolerance=tolerance,
            dof=np.broadcast_to(np.inf if found.dof is None else found.dof, targets),
        )

    def is_estimable(self, contrasts: Contrasts) -> np.ndarray:
        """Of shape (contrasts, targets, classes)."""
        sizes = abs(contrasts)
        along = abs(_applied(contrasts, self.undecided))
        rounding = self.tolerance * _applied(sizes, abs(self.undecided))
        needs_unknown = _applied(sizes, self.unknown.astype(float)) > 0
        return np.asarray((along <= rounding).all(2) & ~needs_unknown)

    def of_contrasts(self, contrasts: csr_array) -> tuple[np.ndarray, np.ndarray]:
        """Their values and variances, of shape (contrasts, targets, classes), or else NaN."""
        targets, classes, size = self.theta.shape
        blocks = self.covariance.reshape(targets, classes, size, classes, size)
        variances = np.zeros((contrasts.shape[0], targets, classes))
        for target, k in np.ndindex(targets, classes):
            products = contrasts @ blocks[target, k, :, k]
            variances[:, target, k] = contrasts.multiply(products).sum(1)
        mark = np.where(self.is_estimable(contrasts), 1, np.nan)
        return _applied(contrasts, self.theta) * mark, variances * mark


def _applied(contrasts: Contrasts, vectors: np.ndarray) -> np.ndarray:
    """Each contrast of each vector. The vectors lie along the last axis."""
    products = contrasts @ vectors.reshape(-1, vectors.shape[-1]).T
    return np.asarray(products).reshape(contrasts.shape[0], *vectors.shape[:-1])
