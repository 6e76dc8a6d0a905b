"""A smooth penalty with far more columns than rows: the same problem, exactly, in few columns.

The penalized coefficients lie in the span of the rows (Hastie and Tibshirani, 2004, "Efficient
quadratic regularization for expression arrays").
"""

from typing import NamedTuple

import numpy as np

from jaxreg.design.standardization import Standardization
from jaxreg.linalg import dense
from jaxreg.linalg.products import matmul

# A column whose penalty is under this share of the typical one stays as it is, since it would
# drown the others. That covers unpenalized columns too.
_WEAK = 1e-2


class Compression(NamedTuple):
    x: np.ndarray  # the narrow columns: those kept, then the span of the rest
    ridge: np.ndarray  # their penalty factors
    kept: np.ndarray
    rest: np.ndarray
    basis: np.ndarray  # (len(rest), rank)

    @classmethod
    def of(
        cls, zt: np.ndarray, ridge: np.ndarray, inv_scale: np.ndarray, eps: float
    ) -> "Compression":
        """From the standardized columns as the rows of `zt`, and their penalty factors."""
        m, live = zt.shape[1], np.flatnonzero(inv_scale)
        order = live[np.argsort(ridge[live], kind="stable")]
        typical = ridge[order[m]] if len(order) > m else np.inf
        kept, rest = np.split(order, [np.count_nonzero(ridge[order[:m]] <= _WEAK * typical)])
        # More than m free columns have no unique fit, and the kept ones will be found singular.
        root = np.where(ridge > 0, ridge, eps * inv_scale**2)[rest, None] ** -0.5
        q, r = map(np.asarray, dense.qr(zt[rest] * root)) if len(rest) else (root[:, :0], zt[:0])
        size = abs(r).max(1, initial=0)
        spans = size > 10 * m * eps * size.max(initial=0)
        return cls(
            x=np.concatenate([zt[kept], r[spans]]).T.copy(),
            ridge=np.concatenate([ridge[kept], np.ones(np.count_nonzero(spans))]),
            kept=kept,
            rest=rest,
            basis=q[:, spans] * root,
        )

    def expand(self, theta: np.ndarray, scaling: Standardization) -> np.ndarray:
        """Coefficients of the narrow columns as those of X, of shape (..., n + 1)."""
        lift, count = np.zeros((theta.shape[-1], len(scaling.inv_scale))), len(self.kept) + 1
        lift[np.arange(count), np.append(0, self.kept + 1)] = 1
        lift[count:, self.rest + 1] = self.basis.T
        lift *= scaling.inv_scale
        lift[:, 0] -= matmul(lift[:, 1:], scaling.centre)
        return matmul(theta, lift)
