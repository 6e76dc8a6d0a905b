"""Solve A x = b on an active set, with x = 0 elsewhere: by Cholesky, or from products with A."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.linalg import lapack
from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.linalg.dense import diagonal_of
from jaxreg.solvers.scaled import dot, largest

# A pivot within this factor of the jitter belongs to a column that depends on earlier ones.
_DEPENDENT = 100


class ActiveSystem(NamedTuple):
    """The Cholesky factor of A, scaled to a diagonal of 1 + jitter so that A may be singular."""

    root: Array
    scale: Array  # 0 off the active set
    pivots: Array  # the diagonal of root
    dependent: Array

    @classmethod
    def of(cls, matrix: Array, diagonal: Array, active: Array, jitter: float) -> "ActiveSystem":
        """A has this diagonal, and is `matrix` off it."""
        active &= diagonal > 0
        scale = active * jax.lax.rsqrt(jnp.where(active, diagonal, 1))
        eye = jnp.eye(len(matrix), dtype=bool)
        scaled = jnp.where(eye, 1 + jitter, matrix * scale * scale[:, None])
        root = lapack.cholesky(scaled)
        pivots = diagonal_of(root)
        return cls(root=root, scale=scale, pivots=pivots, dependent=pivots**2 < _DEPENDENT * jitter)

    def solve(self, b: Array, noise: Array | None = None) -> Array:
        """A part of b below `noise` is rounding, and moves no dependent column."""
        half = lapack.solve_forward(self.root, b * self.scale)
        if noise is not None:
            half = jnp.where(self.dependent & (abs(half) * self.pivots < noise), 0, half)
        return self.scale * lapack.solve_backward(self.root, half)

    def error(self) -> Array:
        """The relative error that rounding leaves in a solve."""
        return epsilon(self.root) / jnp.where(self.dependent, 1, self.pivots**2).min()


class _Search(NamedTuple):
    steps: int
    x: Array
    remainder: Array  # b - A x
    direction: Array


def conjugate_gradients(
    product: Callable[[Array], Array], diagonal: Array, b: Array, goal: Array | float, limit: int
) -> Array:
    """For each lane, with the diagonal as preconditioner (Hestenes and Stiefel, 1952).

    b and the products must be 0 off the active set. A lane stops when no entry of its remainder
    is above goal * sqrt(diagonal).
    """

    def unsolved(remainder: Array) -> Array:
        return largest(remainder * diagonal**-0.5) > goal

    def step(search: _Search) -> _Search:
        steps, x, remainder, direction = search
        image, before = product(direction), dot(remainder, remainder / diagonal)
        curvature = dot(direction, image + epsilon(b) * diagonal * direction)
        length = jnp.where(unsolved(remainder) & (curvature > 0), before / curvature, 0)
        remainder = remainder - length * image
        momentum = jnp.where(length > 0, dot(remainder, remainder / diagonal) / before, 0)
        return _Search(
            steps=steps + 1,
            x=x + length * direction,
            remainder=remainder,
            direction=remainder / diagonal + momentum * direction,
        )

    start = _Search(steps=0, x=jnp.zeros_like(b), remainder=b, direction=b / diagonal)
    return jax.lax.while_loop(
        lambda search: (search.steps < limit) & unsolved(search.remainder).any(), step, start
    ).x
