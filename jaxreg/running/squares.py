"""Centred least squares as a function of the slopes b, from its sums of products:

    (y'y - 2 b'X'y + b'X'X b) / 2 + lam penalty(b)

X and y are about their means, and the sums are weighted. Slopes have the shape (lams, targets, n),
and lam has the shape (lams, 1 or targets, 1).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.design.device import DeviceRows
from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array, epsilon, ratio
from jaxreg.linalg.products import matmul
from jaxreg.running.sums import Sums, outer

# The sums are taken to be wrong by so many times eps, as a share of their terms.
ROUNDINGS = 4


class Squares(NamedTuple):
    weight: jax.Array
    xx: jax.Array  # (n, n)
    xy: jax.Array  # (targets, n)
    yy: jax.Array  # (targets,)

    @classmethod
    def of(cls, sums: Sums) -> "Squares":
        """The pivots are the means but for their rounding, which is taken out here."""
        weight = sums.weight.value
        x_shift = ratio(sums.x.total, weight)
        xy = sums.xy.value - outer(x_shift, sums.y.total)
        yy = sums.yy.value - ratio(sums.y.total, weight) * sums.y.total
        return cls(
            weight=weight,
            xx=sums.xx.value - outer(x_shift, sums.x.total),
            xy=xy.reshape(len(xy), -1).T,
            yy=yy.ravel(),
        )

    @property
    def diagonal(self) -> jax.Array:
        """That of X'X, which rounding must not make negative."""
        diagonal = dense.diagonal_of(self.xx)
        return jnp.where(diagonal < 0, 0, diagonal)

    def valid(self) -> jax.Array:
        """Whether all the sums are finite, and have weight. Sums near underflow have no digits."""
        finite = jnp.stack([jnp.isfinite(part).all() for part in self]).all()
        return finite & (self.weight > jnp.finfo(self.xx.dtype).tiny ** 0.5)

    def gradient(self, slopes: Array) -> jax.Array:
        return jnp.asarray(matmul(slopes, self.xx) - self.xy)

    def squared_error(self, slopes: Array) -> jax.Array:
        """That of each target, summed over the rows."""
        error = self.yy + (slopes * (self.gradient(slopes) - self.xy)).sum(-1)
        # The error of a nearly exact fit may round below 0.
        return error - jax.lax.stop_gradient(jnp.minimum(error, 0))

    def as_rows(self) -> DeviceRows:
        """n rows that have the same X'X and X'y, for solvers that read rows.

        They lie along the eigenvectors of the columns' correlations. A direction in which both
        sums hold only rounding gets a row of zeros, so that a solver sees the collinearity.
        """
        size = jnp.sqrt(self.diagonal)
        inverse = ratio(1.0, size)
        spectrum, basis = dense.eigh(self.xx * inverse * inverse[:, None])
        along = matmul(self.xy * inverse, basis)
        rounding = ROUNDINGS * epsilon(size) * jnp.maximum(spectrum[-1], 1)
        is_null = (spectrum < rounding) & (
            jnp.abs(along) <= rounding * self.yy[:, None] ** 0.5
        ).all(0)
        length = jnp.where(is_null, 0, jnp.sqrt(jnp.maximum(spectrum, rounding)))
        return DeviceRows(
            x=(basis * length).T * size,
            y=ratio(along, length).T,
            weights=jnp.ones_like(size),
            offset=None,
        )
