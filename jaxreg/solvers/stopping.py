"""When Newton's method ends: at the optimum, at the limit of rounding, or on an endless ray."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxreg.linalg.arrays import SQUARE_LIMIT, Array, epsilon
from jaxreg.objective.status import RUNNING, SEPARABLE, Status, Tolerances
from jaxreg.solvers.scaled import ScaledProblem, dot

# So many exact steps in a row must gain nothing, or follow a ray, before a lane gives up.
_MAX_STALLS, _MAX_RAY_STEPS = 4, 3
# Steps on a ray keep their direction, to this cosine, and more than this share of their size.
_SAME_DIRECTION, _SAME_SIZE = 0.9, 0.6
# A penalty that takes back this share of a step's gain will end the ray.
_RESISTED = 0.5e-4


class Progress(NamedTuple):
    """How each lane fared the last times that it had an exact Hessian."""

    direction: Array
    cost: Array
    stalls: Array
    ray_steps: Array

    def after(self, direction: Array, cost: Array, idle: Array) -> "Progress":
        size, before = (dot(a, a) ** 0.5 for a in (direction, self.direction))
        shrank = size < _SAME_SIZE * before
        on_ray = idle & ~shrank & (dot(direction, self.direction) > _SAME_DIRECTION * size * before)
        fell = self.cost - cost > 100 * epsilon(cost) * jnp.abs(cost)
        return Progress(
            direction=direction,
            cost=cost,
            stalls=(self.stalls + 1) * ~(fell | shrank | on_ray),
            ray_steps=(self.ray_steps + 1) * on_ray,
        )


def is_idle(
    problem: ScaledProblem,
    lam: Array,
    theta: Array,
    direction: Array,
    decrease: Array,
    first_cost: Array,
) -> Array:
    """Whether a step that no penalty resists gains next to nothing, as with separable classes."""
    penalty = problem.penalty
    # Only a whitened Hessian resolves the curvature that is left far out on a ray.
    digits = 0.75 if penalty.smooth and penalty.size <= SQUARE_LIMIT else 0.5
    negligible = decrease < epsilon(lam) ** digits * jnp.abs(first_cost)
    resisted = penalty.resistance(theta, direction, lam)[:, None] > _RESISTED * jnp.abs(decrease)
    return negligible & ~resisted & (not problem.family.shift_invariant)


def verdict(
    residual: Array, progress: Progress, stuck: Array, singular: Array, limits: Tolerances
) -> tuple[Array, Array]:
    """Each lane's code, and whether its residual has met the tolerance."""
    stuck |= progress.stalls >= _MAX_STALLS
    met = residual <= jnp.where(stuck | (progress.stalls > 0), limits.tol, limits.inner_tol)
    success = jnp.where(singular, int(Status.ILL_POSED), int(Status.CONVERGED))
    failure = jnp.where(stuck, int(Status.MAX_STEPS), RUNNING)
    failure = jnp.where(progress.ray_steps >= _MAX_RAY_STEPS, SEPARABLE, failure)
    return jnp.where(met, success, failure).astype(jnp.int32), met
