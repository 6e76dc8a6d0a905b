"""A problem in scaled coordinates, and the one stopping rule."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreg.objective.coordinates import Coordinates
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.moments import Moments
from jaxreg.objective.numerics import Array, epsilon, kernel
from jaxreg.objective.penalties import Terms


class Limits(NamedTuple):
    """A residual of `tol` earns CONVERGED. Solvers go on to `aim` while they still gain."""

    tol: Array
    aim: Array
    max_steps: Array

    @classmethod
    def of(cls, dtype: Any, path: bool, tol: Any = None, max_steps: Any = None) -> "Limits":
        double = dtype == np.float64
        tol = (1e-6 if double else 1e-3) if tol is None else tol
        aim = tol * ((1.0 if path else 0.01) if double else 0.1)
        return cls(tol, aim, (1000 if path else 200) if max_steps is None else max_steps)


class Task(NamedTuple):
    """Minimize the mean loss + lam * terms, over vectors of width * (n + 1) coefficients."""

    family: BaseFamily
    coordinates: Coordinates
    terms: Terms
    limits: Limits

    def live(self) -> Array:
        return jnp.tile(self.coordinates.inverse > 0, self.family.width)

    def unit(self, target: Array) -> Array:
        return self.family.unit(self.coordinates.spread[target])

    def null(self, target: Array) -> Array:
        """The intercept-only start for each lane, shape (lanes, coefficients)."""
        start, p = self.coordinates.start, len(self.coordinates.inverse)
        first = jnp.tile(start, (len(target), 1)) if self.family.width > 1 else start[target, None]
        theta = jnp.pad(first[..., None], ((0, 0), (0, 0), (0, p - 1)))
        return self.terms.clip(theta.reshape(len(target), -1))

    def scale(self, theta: Array, target: Array) -> Array:
        """What each coefficient's error is measured against: the largest standardized slope."""
        slope = jnp.arange(theta.shape[-1]) % len(self.coordinates.inverse) > 0
        unit = self.unit(target)[..., None]
        largest = jnp.where(slope, abs(theta), 0).max(-1, keepdims=True)
        largest = jnp.maximum(largest, epsilon(theta) ** 0.25 * unit + jnp.finfo(theta.dtype).tiny)
        return jnp.where(slope, largest, largest + unit + abs(theta))

    def residual(self, step: Array, theta: Array, target: Array) -> Array:
        """The relative size of the Newton step that remains, which has no units."""
        return (abs(step) / self.scale(theta, target)).max(-1)

    def shift(self, v: Array) -> Array:
        """The part of v that moves all classes alike, where no L1 term or bound resists that.

        The loss cannot see it, so it is 0 at the optimum.
        """
        width, (_, l1, lower, upper) = self.family.width, self.terms
        if width == 1:
            return jnp.zeros_like(v)
        free = self.live() if l1 is None else self.live() & (l1 == 0)
        if lower is not None:
            free &= (lower == -np.inf) & (upper == np.inf)
        return jnp.where(free, jnp.tile(v.reshape(*v.shape[:-1], width, -1).mean(-2), width), 0)

    def pin(self, v: Array) -> Array:
        """A product with a matrix that curves just the directions which the loss cannot see."""
        return jnp.where(self.live(), self.shift(v), v)


@kernel()
def make_task(
    moments: Moments, family: BaseFamily, terms: Terms, intercept: Array, limits: Limits
) -> Task:
    coordinates = Coordinates.of(moments, family, len(terms.l2), intercept)
    dtype = moments.pivot.dtype
    tol, aim = jnp.asarray(limits.tol, dtype), jnp.asarray(limits.aim, dtype)
    limits = Limits(tol, aim, jnp.asarray(limits.max_steps, jnp.int32))
    return Task(family, coordinates, coordinates.terms(terms, family.width), limits)
