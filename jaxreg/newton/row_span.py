"""A ridge with far more columns than rows, as exactly the same problem in few columns.

At the optimum, the penalized coefficients lie in the span of the rows, whatever the loss (Hastie
and Tibshirani, 2004, "Efficient quadratic regularization for expression arrays"). Let Z have m
rows and n columns, let D hold the ridge's factors, and take the QR factorization

    (Z D^(-1/2))' = Q R,    with Q of shape (n, m).

With theta = D^(-1/2) Q b, the predictions are Z theta = R' b, and the penalty is theta' D theta =
b' b. So a plain ridge on the m columns of R' gives b, and b gives theta.

A column whose factor is 0, or nearly so, cannot be divided by it. Such columns are *kept* as they
are, beside those of R'. Together they are the *narrow* columns.

Both drivers make a `RowSpan`, fit its `x` as they would any data, and `expand` the answer.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxreg.design.standardization import Standardization
from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array, absolute, largest, namespace, ratio
from jaxreg.linalg.products import matmul

# The host keeps a column whose factor is at most this fraction of the (m + 1)-th smallest. Divided
# by the root of so small a factor, the column would swamp the others in the QR factorization.
_WEAK_PENALTY_FRACTION = 1e-2

# A row of R counts as 0 if, relative to R's largest entry, it is below m times this many rounding
# errors. Centring leaves one such row, and repeated rows of Z leave more.
_RANK_ROUNDING_ERRORS = 10


def weakest_columns(ridge: Array, live: Array, rows: int) -> Array:
    """Return the indices of the columns to keep: at most `rows`, with the smallest factors.

    The host keeps only those that are far below the rest, such as the unpenalized. A compiled
    program needs a fixed count, so it always keeps `rows` of them.
    """
    xp = namespace(ridge, live)
    strength = xp.where(live, ridge, np.inf)
    if xp is not np:
        # On a CPU, top_k is quick only in float32. The log keeps the factors within its range.
        _, weakest = jax.lax.top_k(-xp.log(strength).astype(np.float32), rows)
        return weakest

    order = np.argsort(strength)
    candidates = order[:rows]
    next_weakest = order[min(rows, len(order) - 1)]
    is_weak = strength[candidates] <= _WEAK_PENALTY_FRACTION * strength[next_weakest]
    return order[: np.count_nonzero(is_weak & live[candidates])]


def priors(ridge: Array, inv_scale: Array, kept: Array, eps: float) -> Array:
    """Return each column's prior variance, 1 / ridge, or 0 if the column is `kept`.

    If more columns are unpenalized than can be kept, the others get a ridge the size of rounding.
    Such a problem has no unique optimum, and the fit will find its kept columns singular.
    """
    is_kept = (kept[:, None] == np.arange(len(ridge))).any(0)
    positive_ridge = namespace(ridge).where(ridge > 0, ridge, eps * inv_scale**2)
    return ratio(1.0, ~is_kept * positive_ridge)


class RowSpan(NamedTuple):
    """The narrow problem, and the map between its coefficients and those of X."""

    x: Array  # (m, narrow) the kept columns of Z, and then R'
    ridge: Array  # (narrow,) their penalty factors
    lift: Array  # (narrow, n) turns their coefficients into those of Z
    metric: Array  # (n,) the diagonal inner product under which the rows of `lift` are orthonormal
    scaling: Standardization  # of X

    @classmethod
    def of(cls, z: Array, factors: Array, scaling: Standardization, eps: float) -> "RowSpan":
        """Narrow the standardized columns z, of shape (m, n). `factors` are in the units of X."""
        xp = namespace(z)
        rows = len(z)
        inv_scale = scaling.inv_scale[1:]
        ridge = factors * inv_scale**2
        kept = weakest_columns(ridge, inv_scale > 0, rows)
        prior = priors(ridge, inv_scale, kept, eps)

        q, r = dense.qr((z * prior**0.5).T)

        # A narrow column of pure rounding would be standardized like any other, so it becomes 0.
        rounding = _RANK_ROUNDING_ERRORS * rows * eps * absolute(r).max()
        above_rounding = largest(r) > rounding

        picks_kept = kept[:, None] == np.arange(len(ridge))
        return cls(
            x=xp.concatenate([z[:, kept], (r * above_rounding).T], axis=1),
            ridge=namespace(ridge).pad(ridge[kept], (0, len(r)), constant_values=1),
            lift=xp.concatenate([picks_kept, q.T * prior**0.5]),
            metric=ratio(1.0, prior) + (prior == 0),  # the ridge, or 1 for a kept column
            # The narrow problem is fitted to y itself, so its intercept includes the centre of y.
            scaling=scaling._replace(y_centre=0 * scaling.y_centre),
        )

    def expand(self, theta: Array) -> Array:
        """Turn coefficients of the narrow columns into those of X, of shape (..., n + 1)."""
        xp = namespace(theta)
        scaling = self.scaling
        slopes = xp.asarray(matmul(theta[..., 1:], self.lift * scaling.inv_scale[1:]))
        intercept = theta[..., :1] - matmul(slopes, scaling.centre)[..., None]
        intercept = intercept * scaling.inv_scale[0]  # 0 if the model has no intercept
        return xp.concatenate([intercept, slopes], axis=-1)

    def narrowed(self, theta: Array) -> Array:
        """Turn a fit's coefficients of X into those of the narrow columns, undoing `expand`."""
        xp = namespace(theta)
        standardized = self.scaling.to_scaled(theta)
        intercept = theta[..., :1] + matmul(theta[..., 1:], self.scaling.centre)[..., None]
        slopes = xp.asarray(matmul(standardized[..., 1:] * self.metric, self.lift.T))
        return xp.concatenate([intercept, slopes], axis=-1)
