"""When a fit ends: at the optimum, at the limit of rounding, or on the ray of separation."""

from typing import NamedTuple

import numpy as np

from jaxreg.linalg.arrays import Array, absolute, any_in_row, dot, largest, namespace
from jaxreg.newton import wild_rows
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

    def after(self, problem: ScaledProblem, point: Point, step: Array, idle: Array) -> "Progress":
        """Near an optimum Newton's steps shrink quickly.

        While they drive some rows' loss towards 0, they keep their length and their direction. On
        separable data that never ends (Albert and Anderson, 1984).
        """
        size = dot(step, step) ** 0.5
        size_before = dot(self.step, self.step) ** 0.5
        shrank = size < _SAME_SIZE * size_before
        steady = ~shrank & (dot(step, self.step) > _SAME_DIRECTION * size * size_before)
        advances = steady & (problem.relative(step, point.theta) > problem.tolerances.tol)
        fell = self.cost - point.cost > 100 * problem.eps * absolute(point.cost)
        return Progress(
            step=step,
            cost=point.cost,
            stalls=(self.stalls + 1) * ~(fell | shrank | advances),
            ray_steps=(self.ray_steps + 1) * (steady & idle),
        )


def _is_resisted(problem: ScaledProblem, point: Point, step: Array, decrease: Array) -> Array:
    """Whether the penalty will end a ray along this step."""
    penalty, traits = problem.penalty, problem.penalty.traits
    # Other coefficients adjust by about as much as the step gains, and are no part of the ray.
    effects = absolute(problem.effects(step))
    ray = step * (effects > problem.eps**0.33 * largest(effects))
    resistance = absolute(penalty.change(point.theta, ray, problem.lam))[:, None]
    if traits.selects:  # where one coefficient gives way to another, a kink ends the ray
        resistance += dot(absolute(penalty.gradient(point.theta, problem.lam)), absolute(ray))
    resisted = resistance > _RESISTED * absolute(decrease)
    if traits.elastic or (traits.selects and traits.convex):
        # These grow without end in every slope that they penalize, however small lam is.
        held = penalty.penalized & (problem.lam > 0)
        resisted |= any_in_row(held & (ray != 0))
    return resisted


def is_idle(problem: ScaledProblem, point: Point, trial: TrialStep, first_cost: Array) -> Array:
    """Whether a step that no penalty resists gains next to nothing, as with separable classes."""
    share = problem.eps ** (0.75 if problem.penalty.traits.ridge else 0.5)
    negligible = trial.decrease < share * first_cost
    step = wild_rows.without_their_part(problem, trial.step)
    large = problem.relative(step, point.theta) > problem.tolerances.tol
    resisted = _is_resisted(problem, point, trial.step, trial.decrease)
    return negligible & large & ~resisted & (not problem.family.shift_invariant)


def support_error(problem: ScaledProblem, theta: Array) -> Array | float:
    """With nearly as many coefficients as rows, only the penalty chooses between some columns.

    float32 can lose its slope in the gradient's rounding, which no step would show.
    """
    penalty, xp = problem.penalty, namespace(theta)
    if not penalty.traits.selects or problem.eps <= np.finfo(float).eps:
        return 0.0
    theta = problem.effects(theta)
    firmness = problem.lam * (problem.per_effect(penalty.kink) + penalty.l2 * largest(theta))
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
        error = absolute(problem.effects(step)) / 4
        error = xp.minimum(error, problem.tolerances.inner_tol * problem.unit)
        rounding = 16 * problem.eps * (absolute(problem.effects(end)) + problem.unit)
        error = largest(error + rounding)
        end = xp.where((absolute(end) <= error) & (problem.lam * penalty.kink > 0), 0, end)
    return penalty.clip(end)
