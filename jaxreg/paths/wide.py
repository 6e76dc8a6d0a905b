"""A smooth penalty with far more columns than rows: the same problem, exactly, in few columns.

The penalized coefficients lie in the span of the rows (Hastie and Tibshirani, 2004, "Efficient
quadratic regularization for expression arrays").
"""

from typing import NamedTuple

import numpy as np

from jaxreg.design.standardization import Standardization
from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.products import matmul

# A column whose penalty is under this share of the typical one stays as it is, since it would
# drown the others. That covers unpenalized columns too.
_WEAK = 1e-2


class ExplicitRows(NamedTuple):
    """The rows that have weight, with their standardized columns as a dense array."""

    z: Array  # (m, n), on the host or a device
    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray | None


class Compression(NamedTuple):
    x: np.ndarray  # the narrow columns: those kept, then the span of the rest
    ridge: np.ndarray  # their penalty factors
    lift: Array  # (narrow columns, n) turns their coefficients into standardized ones
    metric: np.ndarray  # (n,)

    @classmethod
    def of(cls, zt: Array, ridge: np.ndarray, inv_scale: np.ndarray, eps: float) -> "Compression":
        """From the standardized columns as the rows of `zt`, and their penalty factors."""
        m, live = zt.shape[1], np.flatnonzero(inv_scale)
        order = live[np.argsort(ridge[live], kind="stable")]
        typical = ridge[order[m]] if len(order) > m else np.inf
        kept, rest = np.split(order, [np.count_nonzero(ridge[order[:m]] <= _WEAK * typical)])
        # More than m free columns have no unique fit, and the kept ones will be found singular.
        metric = np.where(ridge > 0, ridge, eps * inv_scale**2)
        root = metric[rest, None] ** -0.5
        q, r = dense.qr(zt[rest] * root) if len(rest) else (root[:, :0], zt[:0])
        xp, size = namespace(zt), np.abs(np.asarray(r)).max(1, initial=0)
        spans = size > 10 * m * eps * size.max(initial=0)
        # Each column's row of the basis. One that is kept or constant takes a row of zeros.
        place = np.full(len(zt), len(rest))
        place[rest] = np.arange(len(rest))
        spread = xp.pad(q[:, spans] * root, ((0, 1), (0, 0)))[place]
        return cls(
            x=np.concatenate([zt[kept], r[spans]]).T.copy(),
            ridge=np.concatenate([ridge[kept], np.ones(np.count_nonzero(spans))]),
            lift=xp.concatenate([kept[:, None] == np.arange(len(zt)), spread.T]),
            metric=metric,
        )

    def expand(self, theta: np.ndarray, scaling: Standardization) -> np.ndarray:
        """Coefficients of the narrow columns as those of X, of shape (..., n + 1)."""
        slopes = np.asarray(matmul(theta[..., 1:], self.lift * scaling.inv_scale[1:]))
        first = theta[..., :1] * scaling.inv_scale[0] - matmul(slopes, scaling.centre)[..., None]
        return np.concatenate([first, slopes], axis=-1)

    def narrowed(self, theta: np.ndarray, scaling: Standardization) -> np.ndarray:
        """The inverse of `expand`, for a fit. The rows of `lift` are orthogonal under `metric`."""
        dual, scaled = self.lift * self.metric, scaling.to_scaled(theta)
        slopes = matmul(scaled[..., 1:], dual.T) / (dual * self.lift).sum(1)
        first = theta[..., :1] + matmul(theta[..., 1:], scaling.centre)[..., None]
        return np.concatenate([first, slopes], axis=-1)
