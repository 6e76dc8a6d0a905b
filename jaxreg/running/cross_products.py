"""Penalized least squares, written in terms of the centred cross products X'X, X'y and y'y.

With X and y centred on their weighted means the intercept drops out, and the slopes b minimize

    (y'y - 2 b'X'y + b'X'X b) / 2 + lam penalty(b)

All products are weighted. Many lams and targets are solved at once: throughout this folder, slopes
have shape (lams, targets, n), and lam has shape (lams, 1 or targets, 1).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.design.device import DeviceRows
from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array, epsilon, ratio
from jaxreg.linalg.products import matmul
from jaxreg.objective.penalties import PenaltyTerm
from jaxreg.running.sums import Sums, outer

# The rounding error assumed for a sum, in units of eps times the size of its terms. A sum goes
# through a few roundings, and the exact value is a tuning choice.
SUM_ERROR_IN_EPS = 4


class CrossProducts(NamedTuple):
    """The total weight, and the weighted products of the centred X and y."""

    weight: jax.Array  # ()
    xx: jax.Array  # (n, n)
    xy: jax.Array  # (targets, n)
    yy: jax.Array  # (targets,)

    @classmethod
    def of(cls, sums: Sums) -> "CrossProducts":
        """Centre the sums on the means. `Sums` holds them about pivots that are only near those."""
        weight = sums.weight.value
        x_shift = ratio(sums.x.total, weight)
        y_shift = ratio(sums.y.total, weight)

        xx = sums.xx.value - outer(x_shift, sums.x.total)
        xy = sums.xy.value - outer(x_shift, sums.y.total)
        yy = sums.yy.value - y_shift * sums.y.total
        return cls(weight=weight, xx=xx, xy=xy.reshape(len(xy), -1).T, yy=yy.ravel())

    @property
    def diagonal(self) -> jax.Array:
        """The diagonal of X'X, with 0 where rounding has made an entry negative."""
        diagonal = dense.diagonal_of(self.xx)
        return jnp.where(diagonal < 0, 0, diagonal)

    def valid(self) -> jax.Array:
        """Return whether all the sums are finite, and the rows have some weight.

        A weight that has decayed to near underflow counts as none, since such sums have lost their
        accuracy.
        """
        is_finite = jnp.stack([jnp.isfinite(part).all() for part in self]).all()
        min_weight = jnp.finfo(self.xx.dtype).tiny ** 0.5
        return is_finite & (self.weight > min_weight)

    def gradient(self, slopes: Array) -> jax.Array:
        """Return X'X b - X'y, the gradient of half the squared error."""
        return jnp.asarray(matmul(slopes, self.xx) - self.xy)

    def squared_error(self, slopes: Array) -> jax.Array:
        """Return the residual sum of squares, of shape (lams, targets)."""
        error = self.yy + (slopes * (self.gradient(slopes) - self.xy)).sum(-1)
        # The error of a nearly exact fit may round below 0. Raise it to 0, but keep its derivative.
        return error - jax.lax.stop_gradient(jnp.minimum(error, 0))

    def as_rows(self) -> DeviceRows:
        """Return n artificial rows with the same X'X and X'y, for solvers that need rows.

        Write X'X = D V S V' D, where D holds the columns' norms and V S V' is the
        eigendecomposition of their correlations. The rows are then

            x = S^(1/2) V' D        y = S^(-1/2) V' D^-1 X'y
        """
        norms = jnp.sqrt(self.diagonal)
        inverse_norms = ratio(1.0, norms)
        correlations = self.xx * inverse_norms * inverse_norms[:, None]
        eigenvalues, eigenvectors = dense.eigh(correlations)
        rotated_xy = matmul(self.xy * inverse_norms, eigenvectors)

        # A direction in which both X'X and X'y hold only rounding gets a row of zeros, so that a
        # solver sees that the columns are collinear.
        rounding = SUM_ERROR_IN_EPS * epsilon(norms) * jnp.maximum(eigenvalues[-1], 1)
        xx_is_rounding = eigenvalues < rounding
        xy_is_rounding = jnp.abs(rotated_xy) <= rounding * self.yy[:, None] ** 0.5
        is_null = xx_is_rounding & xy_is_rounding.all(0)
        singular_values = jnp.where(is_null, 0, jnp.sqrt(jnp.maximum(eigenvalues, rounding)))

        return DeviceRows(
            x=(eigenvectors * singular_values).T * norms,
            y=ratio(rotated_xy, singular_values).T,
            weights=jnp.ones_like(norms),
            offset=None,
        )


class CentredProblem(NamedTuple):
    """Everything that determines the optimal slopes."""

    products: CrossProducts
    penalty: PenaltyTerm  # an elastic net on the n slopes
    lam: Array  # (lams, 1 or targets, 1), not divided by the total weight
