"""When a fit ends: at the optimum, at the limit of rounding, or on the ray of separation."""

from typing import NamedTuple

import numpy as np

from jaxreg.linalg.arrays import Array, absolute, dot, largest, namespace
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point, TrialStep
from jaxreg.objective.status import RUNNING, SEPARABLE, Status

# So many steps in a row must gain nothing, or follow a ray, before a fit gives up.
_MOST_STALLS, _MOST_RAY_STEPS = 4, 3
# Steps on a ray keep their direction, to this cosine, and more than this share of their size.
_SAME_DIRECTION, _SAME_SIZE = 0.9, 0.6
_RESISTED = 0.5e-4  # a penalty that takes back this share of a step's gain will end the ray
_SHORTEST = 1e-14  # a line search that has come down to this length has failed


class Progress(NamedTuple):
    """How each fit fared the last times that it had a Hessian of its own."""

    step: Array
    cost: Array
    stalls: Array
    ray_steps: Array

    def after(self, problem: ScaledProblem, cost: Array, step: Array, idle: Array) -> "Progress":
        size, before = dot(step, step) ** 0.5, dot(self.step, self.step) ** 0.5
        shrank = size < _SAME_SIZE * before
        on_ray = idle & ~shrank & (dot(step, self.step) > _SAME_DIRECTION * size * before)
        fell = self.cost - cost > 100 * problem.eps * absolute(cost)
        return Progress(
            step=step,
            cost=cost,
            stalls=(self.stalls + 1) * ~(fell | shrank | on_ray),
            ray_steps=(self.ray_steps + 1) * on_ray,
        )


def is_idle(problem: ScaledProblem, point: Point, trial: TrialStep, first_cost: Array) -> Array:
    """Whether a step that no penalty resists gains next to nothing, as with separable classes."""
    penalty, step = problem.penalty, trial.step
    negligible = (
        trial.decrease < problem.eps ** (0.75 if penalty.traits.ridge else 0.5) * first_cost
    )
    idle = negligible & (trial.size > problem.tolerances.tol) & (not problem.family.shift_invariant)
    # Other coefficients adjust by about as much as the step gains, and are no part of the ray.
    ray = step * (absolute(step) > problem.eps**0.33 * largest(step))
    resistance = absolute(penalty.change(point.theta, ray, problem.lam))[:, None]
    if penalty.traits.selects:  # where one coefficient gives way to another, a kink ends the ray
        resistance += dot(absolute(penalty.gradient(point.theta, problem.lam)), absolute(ray))
    return idle & (resistance <= _RESISTED * absolute(trial.decrease))


def support_error(problem: ScaledProblem, theta: Array) -> Array | float:
    """With nearly as many coefficients as rows, only the penalty chooses between some columns.

    float32 can lose its slope in the gradient's rounding, which no step would show.
    """
    penalty, xp = problem.penalty, namespace(theta)
    if not penalty.traits.selects or problem.eps <= np.finfo(float).eps:
        return 0.0
    firmness = problem.lam * (penalty.kink + penalty.l2 * largest(theta))
    crowded = 2 * (theta != 0).sum(1, keepdims=True) > problem.rows
    least = xp.where(crowded & (problem.lam * penalty.kink > 0), firmness, np.inf)
    return (
        problem.eps
        * (problem.unit + absolute(theta).sum(1, keepdims=True))
        / least.min(1, keepdims=True)
    )


def verdict(
    problem: ScaledProblem, residual: Array, trial: TrialStep, progress: Progress, steps: Array
) -> Array:
    """Each fit's code. One that has slowed need only meet `tol`."""
    xp, (tol, _, max_steps) = namespace(residual), problem.tolerances
    stuck = (progress.stalls >= _MOST_STALLS) | (trial.length < _SHORTEST) | (steps >= max_steps)
    stuck |= xp.isnan(residual)
    met = residual <= xp.where(stuck | (progress.stalls > 0), tol * problem.slack, problem.goal)
    code = xp.where(stuck, int(Status.MAX_STEPS), RUNNING)
    code = xp.where(progress.ray_steps >= _MOST_RAY_STEPS, SEPARABLE, code)
    return xp.where(met, int(Status.CONVERGED), code).astype(xp.int32)


def last_step(problem: ScaledProblem, theta: Array, step: Array) -> Array:
    """theta after a step that is too small to need a trial."""
    xp, end, penalty = namespace(theta), theta + step, problem.penalty
    if penalty.traits.selects:
        # At a lam where a coefficient is about to enter, rounding must not let it in.
        error = xp.minimum(absolute(step) / 4, problem.tolerances.inner_tol * problem.unit)
        error = largest(error + 16 * problem.eps * (absolute(end) + problem.unit))
        end = xp.where((absolute(end) <= error) & (problem.lam * penalty.kink > 0), 0, end)
    return penalty.clip(end)
