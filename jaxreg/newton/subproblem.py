"""The proximal Newton step: the minimum of the penalty plus a quadratic model of the loss.

With the loss's gradient g and Hessian H at theta, `newton_step` returns the d that minimizes

    g'd + d'Hd / 2 + penalty(theta + d, lam).

Under a ridge that is one linear solve. Other penalties need an inner iteration, whose steps are
called *rounds* here. A round has three parts (Bareilles, Iutzeler and Malick, 2023):

1. A proximal gradient step, which lets coefficients leave their kinks and bounds.
2. A Newton system among the active coefficients, where the penalty is smooth.
3. A projected search along its solution, which stops coefficients at the kinks that they meet.

For an elastic net this is an active-set method with projected searches (Nocedal and Wright,
Numerical Optimization, 16.5 and 16.7). Each round lowers the model, so under a penalty that is not
convex the rounds end at a nearby local minimum.

Parts 1 and 3 are in `quadratic_model.py`, and part 2 is in `hessians/`.
"""

from dataclasses import replace
from typing import NamedTuple, cast

import jax
import numpy as np

from jaxreg.linalg.arrays import Array, absolute, largest, namespace
from jaxreg.linalg.loops import repeat
from jaxreg.newton.hessians.matrices import Matrices
from jaxreg.newton.hessians.protocol import Hessian, MultiplyingHessian, NewtonSystem, Step
from jaxreg.newton.line_search import DAMPING_AFTER_REJECTION, step_bound
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.quadratic_model import Iterate, QuadraticModel, projected_search, proximal_step
from jaxreg.newton.state import Point

# One Newton step does not solve a penalty that is curved between its kinks, such as the group
# lasso. Rounds go on until one of them cuts the KKT violation to this fraction, which is the
# forcing term of an inexact Newton method.
_FORCING = 0.2

# The active set is accepted if the inactive entries violate their conditions by at most this
# multiple of what the active ones do. So small a violation may be only the error of the solve.
_INACTIVE_VIOLATION_RATIO = 2

# A round that moves x by this fraction of the fit's tolerance, or less, is the last.
_NEGLIGIBLE_MOVE = 0.1

# The limit on the rounds is a fixed allowance, and two for each entry: to enter, and to leave.
_BASE_ROUNDS = 30
_ROUNDS_PER_ENTRY = 2

# If each product with H is a pass over the rows, an early model is not worth solving exactly. A
# fit then starts with this many rounds, and gains one more after every so many Newton steps.
_INITIAL_COSTLY_ROUNDS = 2
_STEPS_PER_EXTRA_ROUND = 3

# A computed gradient is taken to be wrong by this many rounding errors of its terms.
_GRADIENT_ROUNDING_ERRORS = 4


class _Round(NamedTuple):
    """The state of the inner iteration after a round. Each array has a row for each fit."""

    iterate: Iterate
    going: Array  # whether the fit needs another round
    needs_proximal_step: Array  # whether that round starts with one
    blocked: Array  # whether a kink or bound cut this round's Newton step short
    floor: Array  # from the fit's last Newton system; see `Step`
    singular: Array  # likewise
    rounds: Array  # how many the fit has taken


def newton_step(
    problem: ScaledProblem, hessian: Hessian, point: Point, running: Array, steps: Array
) -> Step:
    """Return the proximal Newton step from `point`, for the fits that are `running`.

    `steps` counts the Newton steps that each fit has taken so far.
    """
    mean_curvature = hessian.diagonal.mean(1, keepdims=True)
    noise = _gradient_noise(problem, point.theta, mean_curvature)

    if problem.penalty.traits.ridge:
        start = Iterate(point.theta, point.gradient)
        system = _newton_system(problem, start, problem.live & running, noise)
        return hessian.solve(problem, system)

    hessian = cast(MultiplyingHessian, hessian)
    return _active_set_step(problem, hessian, point, running, steps, noise)


def _gradient_noise(problem: ScaledProblem, theta: Array, mean_curvature: Array) -> Array:
    """Estimate the rounding error in each fit's gradient, below which a violation is ignored.

    It uses float64's eps in any precision. The larger errors of float32 must not be ignored,
    because they have to show in the residual.
    """
    eta_size = problem.unit + absolute(problem.effects(theta)).sum(1, keepdims=True)
    float64_eps = float(np.finfo(float).eps)
    return _GRADIENT_ROUNDING_ERRORS * float64_eps * mean_curvature**0.5 * eta_size


def _newton_system(problem: ScaledProblem, at: Iterate, free: Array, noise: Array) -> NewtonSystem:
    """Return the Newton system on the `free` entries. Its right side is minus the gradient of J."""
    rhs = -problem.penalty.violation(at.x, at.gradient, problem.lam) * free
    noise = namespace(rhs, noise).broadcast_to(noise, rhs.shape)
    return NewtonSystem(at.x, at.gradient, free=free, rhs=rhs, noise=problem.effects(noise))


def _active_set_step(
    problem: ScaledProblem,
    hessian: MultiplyingHessian,
    point: Point,
    running: Array,
    steps: Array,
    noise: Array,
) -> Step:
    """Minimize the model by rounds, starting from `point`."""
    theta = point.theta
    xp = namespace(theta)
    traits = problem.penalty.traits

    # If the penalty is not convex, the model's minimum may lie beyond a hill, and no shorter step
    # towards it would lower J. So after a rejection a convex upper bound stands in for the penalty.
    # A rejection shows in the damping, which the line search has then raised.
    recently_rejected = point.damping.max() > DAMPING_AFTER_REJECTION / 2
    penalty, extra_gradient = problem.penalty.convexified(theta, problem.lam, recently_rejected)
    model = QuadraticModel(
        problem=replace(problem, penalty=penalty),
        hessian=hessian,
        noise=noise,
        error_scale=problem.error_scale(theta),
    )

    start = Iterate(theta, point.gradient + extra_gradient)
    _, inactive_violation = model.kkt_violations(start)
    all_false = running & False
    first = _Round(
        iterate=start,
        going=running,
        needs_proximal_step=(inactive_violation > noise) | traits.known_by_prox,
        blocked=all_false,
        floor=0 * noise,
        singular=all_false,
        rounds=0 * steps,
    )
    end = repeat(
        lambda last: _may_continue(model, last, theta, steps),
        lambda last: _round_of_unfinished_fits(model, last),
        first,
    )

    # An unfinished step says nothing of the error. A floor of 1 keeps its fit from converging.
    floor = xp.where(end.going, 1, end.floor)
    step = end.iterate.x - theta
    if not hessian.is_matrix:
        # A matrix has added curvature along a common shift of the classes, but products have none.
        step = problem.centring()(step)

    # Kinks and bounds can make the optimum unique although a Newton system is singular.
    return Step(step, floor=floor, singular=end.singular & (not traits.kinked))


def _may_continue(model: QuadraticModel, last: _Round, theta: Array, steps: Array) -> Array:
    """Mark the unfinished fits that are allowed another round."""
    problem = model.problem
    x = last.iterate.x
    max_rounds = _BASE_ROUNDS + _ROUNDS_PER_ENTRY * problem.size
    going = last.going & (last.rounds < max_rounds)

    # Where the curvature has vanished the model may fall without end. The line search would cut
    # such a step short in any case.
    going &= largest(x - theta) <= step_bound(problem, theta)
    if model.hessian.is_matrix:
        return going

    # A step within the tolerance may be the fit's last, so it is worth finishing at any cost.
    may_converge = largest((x - theta) / model.error_scale) <= problem.goal
    budget = _INITIAL_COSTLY_ROUNDS + steps // _STEPS_PER_EXTRA_ROUND
    return going & (may_converge | (last.rounds < budget))


def _round_of_unfinished_fits(model: QuadraticModel, last: _Round) -> _Round:
    """Take one round. The host leaves out the finished fits, once they are half of the batch."""
    can_select = namespace(last.going) is np and model.hessian.is_matrix
    if not can_select or 2 * last.going.mean() > 1:
        return _one_round(model, last)

    fits = np.flatnonzero(last.going)
    smaller_model = QuadraticModel(
        problem=model.problem.select(fits),
        hessian=cast(Matrices, model.hessian).select(fits),
        noise=model.noise[fits],
        error_scale=model.error_scale[fits],
    )
    smaller_round = _one_round(smaller_model, jax.tree.map(lambda array: array[fits], last))

    def merge(whole: np.ndarray, part: np.ndarray) -> np.ndarray:
        whole = whole.copy()
        whole[fits] = part
        return whole

    return jax.tree.map(merge, last, smaller_round)


def _one_round(model: QuadraticModel, last: _Round) -> _Round:
    """Take a proximal step, solve a Newton system, and search along its solution."""
    xp = namespace(*last.iterate)
    problem = model.problem
    penalty = problem.penalty

    start = last.iterate
    if penalty.traits.kinked:
        start = proximal_step(model, start, last.going & last.needs_proximal_step)

    free = penalty.active(start.x, problem.lam) & problem.live & last.going
    system = _newton_system(problem, start, free, model.noise)
    step = model.hessian.solve(problem, system)

    end, blocked = projected_search(model, start, step.direction)

    # A round that follows a blocked one may lack its proximal step, so a small move proves nothing.
    move = absolute(start.x - last.iterate.x) + absolute(step.direction)
    still_moving = largest(move / model.error_scale) > _NEGLIGIBLE_MOVE * problem.goal
    at_rest = ~last.blocked & ~still_moving
    hessian_failed = xp.isnan(step.floor)
    done = _is_solved(model, system, end, blocked) | at_rest | hessian_failed

    return _Round(
        iterate=end,
        going=last.going & ~done,
        # Nothing may enter until a Newton step has gone through unblocked. Otherwise the same
        # coefficient could enter and leave in every round.
        needs_proximal_step=~blocked,
        blocked=blocked,
        floor=xp.where(last.going, step.floor, last.floor),
        singular=xp.where(last.going, step.singular, last.singular),
        rounds=last.rounds + last.going,
    )


def _is_solved(model: QuadraticModel, system: NewtonSystem, end: Iterate, blocked: Array) -> Array:
    """Mark the fits whose round, which solved `system` and ended at `end`, met the KKT conditions.

    The tests ask what is too large and negate that, so that a NaN ends the rounds too.
    """
    xp = namespace(*end)
    problem = model.problem
    active_violation, inactive_violation = model.kkt_violations(end)

    allowed = xp.maximum(_INACTIVE_VIOLATION_RATIO * active_violation, model.noise)
    wants_to_enter = inactive_violation > allowed
    solved = ~blocked & ~wants_to_enter

    # An elastic net is quadratic between its kinks, so there an unblocked Newton step is enough.
    if not problem.penalty.traits.elastic:
        violation_before = largest(problem.gradient_in_effects(system.rhs))
        fell_too_little = active_violation > xp.maximum(_FORCING * violation_before, model.noise)
        solved &= ~fell_too_little
    return solved
