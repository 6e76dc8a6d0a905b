"""A ridge with far more columns than rows: the same problem, exactly, in few columns.

The penalized coefficients lie in the span of the rows (Hastie and Tibshirani, 2004, "Efficient
quadratic regularization for expression arrays").
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxreg.design.standardization import Standardization
from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array, absolute, largest, namespace, ratio
from jaxreg.linalg.products import matmul

# A column whose penalty is under this share of the typical one would drown the others.
_WEAK = 1e-2


def weakest_columns(ridge: Array, live: Array, rows: int) -> Array:
    """Those that stay as they are, such as the unpenalized. A compiled count is the most."""
    xp = namespace(ridge, live)
    strength = xp.where(live, ridge, np.inf)
    if xp is not np:  # on a CPU, top_k is quick in float32 alone
        return jax.lax.top_k(-xp.log(strength).astype(np.float32), rows)[1]
    order = np.argsort(strength)
    typical = strength[order[min(rows, len(order) - 1)]]
    return order[
        : np.count_nonzero((strength[order[:rows]] <= _WEAK * typical) & live[order[:rows]])
    ]


def priors(ridge: Array, inv_scale: Array, kept: Array, eps: float) -> Array:
    """1 / ridge for the columns that are not kept, and else 0.

    More free columns than rows have no unique fit. The kept ones will then be found singular.
    """
    rest = ~(kept[:, None] == np.arange(len(ridge))).any(0)
    return ratio(1.0, rest * namespace(ridge).where(ridge > 0, ridge, eps * inv_scale**2))


class RowSpan(NamedTuple):
    x: Array  # the narrow columns: those kept, then the span of the rest
    ridge: Array  # their penalty factors
    lift: Array  # (narrow columns, n) turns their coefficients into standardized ones
    metric: Array  # (n,) under which the rows of `lift` are orthonormal
    scaling: Standardization

    @classmethod
    def of(cls, z: Array, factors: Array, scaling: Standardization, eps: float) -> "RowSpan":
        """From the standardized columns, and the ridge's factors in the units of X."""
        xp, m, inv_scale = namespace(z), len(z), scaling.inv_scale[1:]
        ridge = factors * inv_scale**2
        kept = weakest_columns(ridge, inv_scale > 0, m)
        prior = priors(ridge, inv_scale, kept, eps)
        q, r = dense.qr((z * prior**0.5).T)
        spans = largest(r) > 10 * m * eps * absolute(r).max()
        return cls(
            x=xp.concatenate([z[:, kept], (r * spans).T], axis=1),
            ridge=namespace(ridge).pad(ridge[kept], (0, len(r)), constant_values=1),
            lift=xp.concatenate([kept[:, None] == np.arange(len(ridge)), q.T * prior**0.5]),
            metric=ratio(1.0, prior) + (prior == 0),
            scaling=scaling._replace(y_centre=0 * scaling.y_centre),
        )

    def expand(self, theta: Array) -> Array:
        """Coefficients of the narrow columns as those of X, of shape (..., n + 1)."""
        xp, scaling = namespace(theta), self.scaling
        slopes = xp.asarray(matmul(theta[..., 1:], self.lift * scaling.inv_scale[1:]))
        first = (theta[..., :1] - matmul(slopes, scaling.centre)[..., None]) * scaling.inv_scale[0]
        return xp.concatenate([first, slopes], axis=-1)

    def narrowed(self, theta: Array) -> Array:
        """The inverse of `expand`, for a fit."""
        xp, scaled = namespace(theta), self.scaling.to_scaled(theta)
        first = theta[..., :1] + matmul(theta[..., 1:], self.scaling.centre)[..., None]
        slopes = xp.asarray(matmul(scaled[..., 1:] * self.metric, self.lift.T))
        return xp.concatenate([first, slopes], axis=-1)
