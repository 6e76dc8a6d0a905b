"""`Estimate`: a model's unpenalized coefficients with their covariance, and contrasts of them.

A contrast is a linear combination c'theta, such as the difference between two levels, or a row's
eta. Its variance is c'Vc, for the covariance V. With collinear columns, or a level that has no
events, the data do not determine theta along some directions. A contrast is then estimable only if
it is orthogonal to them all. `inference/undecided.py` explains why a few random mixtures of those
directions are enough to test that.

`coefficients.py`, `base_levels.py` and `mean_limits.py` use this.
"""

from typing import NamedTuple, Self, TypeAlias

import numpy as np
from scipy.sparse import csr_array

from jaxreg.model.assessment import Assessment

Contrasts: TypeAlias = np.ndarray | csr_array  # Of shape (contrasts, n + 1).


class Estimate(NamedTuple):
    """The arrays of an `Assessment`, in shapes that are the same for every kind of model.

    There is always an axis of targets and an axis of classes, and at most one is longer than 1.
    """

    theta: np.ndarray  # (targets, classes, n + 1)
    covariance: np.ndarray  # (targets, classes * (n + 1), the same), with 0 in place of NaN.
    lacks_variance: np.ndarray  # Shaped as theta: whether the coefficient's variance was NaN.
    undecided: np.ndarray  # The mixtures, of shape (targets, mixtures, classes, n + 1).
    # A contrast's product with a mixture counts as 0 up to this share of the size of its terms.
    tolerance: float
    dof: np.ndarray  # Each target's degrees of freedom for Student's t. Infinity is the normal.

    @classmethod
    def of(cls, theta: np.ndarray, assessment: Assessment, classes: int) -> Self:
        """Return the estimate of the model with this theta. The assessment needs a covariance."""
        size = len(theta)
        targets = theta[0].size // classes
        shape = (targets, classes, size)

        # If the data leave a direction undecided, the assessment keeps one of the many solutions.
        if assessment.solution is None:
            estimate = theta.T if assessment.unpenalized is None else assessment.unpenalized
            covariance = assessment.covariance
            undecided = np.zeros(0)
            tolerance = 0.0
        else:
            # Every solution gives an estimable contrast the same value and the same variance.
            estimate = assessment.solution
            covariance = assessment.solution_covariance
            undecided = np.asarray(assessment.undecided)
            tolerance = float(np.max(np.asarray(assessment.undecided_tolerance)))

        covariance = np.asarray(covariance).reshape(targets, classes * size, classes * size)
        variances = covariance.diagonal(axis1=1, axis2=2)
        dof = np.inf if assessment.dof is None else assessment.dof
        return cls(
            theta=np.nan_to_num(estimate).reshape(shape),
            covariance=np.nan_to_num(covariance),
            lacks_variance=np.isnan(variances).reshape(shape),
            undecided=undecided.reshape(targets, -1, classes, size),
            tolerance=tolerance,
            dof=np.broadcast_to(dof, targets),
        )

    def is_estimable(self, contrasts: Contrasts) -> np.ndarray:
        """Return whether the data determine each contrast, as (contrasts, targets, classes)."""
        magnitudes = abs(contrasts)
        projections = abs(_inner_products(contrasts, self.undecided))
        rounding = self.tolerance * _inner_products(magnitudes, abs(self.undecided))
        is_orthogonal = (projections <= rounding).all(axis=2)

        lacks_variance = _inner_products(magnitudes, self.lacks_variance.astype(float)) > 0
        return np.asarray(is_orthogonal & ~lacks_variance)

    def values_and_variances(self, contrasts: csr_array) -> tuple[np.ndarray, np.ndarray]:
        """Return c'theta and c'Vc for each contrast c, or NaN if it is not estimable.

        Each has the shape (contrasts, targets, classes).
        """
        targets, classes, size = self.theta.shape
        blocks = self.covariance.reshape(targets, classes, size, classes, size)
        variances = np.zeros((contrasts.shape[0], targets, classes))
        for target, k in np.ndindex(targets, classes):
            products = contrasts @ blocks[target, k, :, k]
            variances[:, target, k] = contrasts.multiply(products).sum(axis=1)

        values = _inner_products(contrasts, self.theta)
        one_or_nan = np.where(self.is_estimable(contrasts), 1, np.nan)
        return values * one_or_nan, variances * one_or_nan


def _inner_products(contrasts: Contrasts, vectors: np.ndarray) -> np.ndarray:
    """Return c'v for vectors of shape (..., n + 1), in the shape (contrasts, ...)."""
    products = contrasts @ vectors.reshape(-1, vectors.shape[-1]).T
    return np.asarray(products).reshape(contrasts.shape[0], *vectors.shape[:-1])
