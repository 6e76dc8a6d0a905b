"""The centred and scaled coordinates that solvers work in. They never change the objective."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxreg.objective.families import BaseFamily
from jaxreg.objective.moments import Moments
from jaxreg.objective.numerics import Array, matmul
from jaxreg.objective.penalties import Terms
from jaxreg.objective.rows import Rows


class Coordinates(NamedTuple):
    """Z = [1, X - centre] * inverse, y - shift, and weights that sum to 1.

    `inverse` holds powers of two, so scaling rounds nothing. It is 0 for a dead coefficient:
    that of a constant column, or of an intercept that is switched off.
    """

    centre: Array  # (n,)
    inverse: Array  # (n + 1,)
    shift: Array  # (targets,)
    weight: Array
    start: Array  # (targets,) the null model's intercept
    spread: Array  # (targets,) root mean square of y - shift

    @classmethod
    def of(cls, moments: Moments, family: BaseFamily, n: int, intercept: Array) -> "Coordinates":
        mean = moments.mean
        centre = jnp.where(intercept, mean, 0)
        size = jnp.sqrt(moments.variance + (mean - centre) ** 2)
        power = jnp.frexp(size[:n] * 2**-0.5)[1]
        inverse = jnp.where(size[:n] > 0, jnp.ldexp(jnp.ones_like(size[:n]), -power), 0)
        inverse = jnp.concatenate([jnp.asarray(intercept, mean.dtype)[None], inverse])
        zero = jnp.zeros_like(mean[n:])
        if family.location:
            return cls(centre[:n], inverse, centre[n:], moments.weight, zero, size[n:])
        start = family.link(mean[n:]) - moments.offset / moments.weight
        start = start - start.mean() if family.width > 1 else start
        start = jnp.where(intercept & jnp.isfinite(start), start, 0)
        return cls(centre[:n], inverse, zero, moments.weight, start, size[n:])

    def rows(self, block: Rows, family: BaseFamily) -> Rows:
        y, offset = block.y, block.offset
        if family.location:
            y, offset = (y if offset is None else y - offset) - self.shift, None
        return Rows(
            block.X.scaled(self.centre, self.inverse), y, block.weights / self.weight, offset
        )

    def terms(self, terms: Terms, width: int) -> Terms:
        """The penalty on the scaled coefficients, repeated for each of `width` classes."""
        l2, l1, lower, upper = terms.masked(True)
        live = self.inverse > 0
        scale = 1 / jnp.where(live, self.inverse, 1)
        if lower is not None:
            lower, upper = (jnp.where(live, bound * scale, 0) for bound in (lower, upper))
        scaled = Terms(
            l2 * self.inverse**2, None if l1 is None else l1 * self.inverse, lower, upper
        )
        return scaled.each(lambda part: jnp.tile(part, width))

    def restore(self, theta: Array, terms: Terms) -> Array:
        """(..., targets, n + 1) in the units of X and y."""
        slopes = terms.clip(theta[..., 1:] * self.inverse[1:]) + 0.0  # no negative zeros
        first = theta[..., 0] * self.inverse[0] - matmul(slopes, self.centre) + self.shift
        return jnp.concatenate([first[..., None], slopes], axis=-1)

    def express(self, theta: Array) -> Array:
        """The inverse of `restore`."""
        first = theta[..., 0] - self.shift + matmul(theta[..., 1:], self.centre)
        live = self.inverse > 0
        scale = jnp.where(live, 1 / jnp.where(live, self.inverse, 1), 0)
        return jnp.concatenate([first[..., None], theta[..., 1:]], axis=-1) * scale
