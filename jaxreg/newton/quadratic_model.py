"""The quadratic model that proximal Newton minimizes, and two moves that lower it.

About the current theta, with the loss's gradient g and Hessian H, the model of J at x is

    g'(x - theta) + (x - theta)' H (x - theta) / 2 + penalty(x, lam).

`subproblem.py` minimizes it by taking turns at the two moves here. `proximal_step` changes which
coefficients are active. `projected_search` follows a Newton step among the active ones. Neither
evaluates the loss itself: each length that they try costs one product with H.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxreg.linalg.arrays import Array, dot, largest, namespace
from jaxreg.linalg.loops import choose, choose_lazily, repeat
from jaxreg.linalg.programs import on_cpu
from jaxreg.newton.hessians.protocol import MultiplyingHessian
from jaxreg.newton.problem import ScaledProblem

# A proximal step lowers the model if the true curvature along it is under twice the curvature that
# its length assumed. A limit below 2 leaves a margin.
_MAX_CURVATURE_RATIO = 1.5

# A projected search multiplies its length by this after each failure.
_BACKTRACK_FACTOR = 0.25

# Once the whole step has failed, the search goes at most this many times as far as the first kink.
# That bounds the number of tries, however near the kink is.
_MAX_KINK_MULTIPLE = 16

# So for an elastic net the tries are at most the whole step, and 16, 4 and 1 times that distance.
_MAX_TRIES = 2 + round(math.log(_MAX_KINK_MULTIPLE, 1 / _BACKTRACK_FACTOR))


class Iterate(NamedTuple):
    """A point of the inner iteration, with a row for each fit."""

    x: Array
    gradient: Array  # of the quadratic part of the model: g + H (x - theta)


class QuadraticModel(NamedTuple):
    """The model of each fit. It need not store theta or g, since each `Iterate` has a gradient."""

    problem: ScaledProblem
    hessian: MultiplyingHessian
    noise: Array  # (fits, 1) the rounding error in the gradient
    error_scale: Array  # `problem.error_scale` at theta

    def move(self, start: Iterate, x: Array) -> Iterate:
        """Return the iterate at x, updating the gradient by one product with H."""
        return Iterate(x, start.gradient + self.hessian.times(x - start.x))

    def increase(self, old: Iterate, new: Iterate) -> Array:
        """Return the model's value at `new` less its value at `old`."""
        penalty_change = self.problem.penalty.change(old.x, new.x - old.x, self.problem.lam)
        # The trapezoid rule on the gradients is exact for a quadratic.
        loss_change = dot(new.x - old.x, old.gradient + new.gradient) / 2
        return loss_change + penalty_change[:, None]

    def kkt_violations(self, at: Iterate) -> tuple[Array, Array]:
        """Return each fit's largest KKT violation among its active entries, and among the rest.

        A violation is the subgradient of least size, so all of them are 0 at the minimum.
        """
        problem = self.problem
        violation = problem.live * problem.penalty.violation(at.x, at.gradient, problem.lam)
        violation = problem.gradient_in_effects(violation)
        active = problem.penalty.active(at.x, problem.lam)
        return largest(violation * active), largest(violation * ~active)


class _Backtracking(NamedTuple):
    """The state of a search for a step length."""

    retry: Array  # whether the fit has yet to find an acceptable length
    length: Array  # the one to try next, or the one that was accepted
    iterate: Iterate  # where the last try led


def proximal_step(model: QuadraticModel, start: Iterate, wanted: Array) -> Iterate:
    """Take one proximal gradient step in each fit that is `wanted`, and leave the others.

    For the lasso this is a gradient step followed by soft thresholding. Each coefficient's step
    size is `length` over its diagonal entry of H, and `length` backtracks from 1.
    """
    xp = namespace(*start)
    problem = model.problem
    lam = problem.lam

    # The smooth part of the penalty joins the loss. The prox deals with kinks and bounds.
    smooth, nonsmooth = problem.penalty.split()
    metric = problem.penalty.prox_metric(model.hessian.diagonal + lam * smooth.l2)
    gradient = problem.live * (start.gradient + smooth.gradient(start.x, lam))

    def attempt(last: _Backtracking) -> _Backtracking:
        """Try one length, and shorten it if the model curves too much along the move."""
        step_size = last.length / metric
        x = nonsmooth.prox(start.x - step_size * gradient, step_size * lam)
        x = xp.where(wanted, x, start.x)
        new = model.move(start, x)

        move = x - start.x
        true_curvature = dot(move, new.gradient - start.gradient)
        assumed_curvature = dot(move, move / step_size)
        overshoots = true_curvature > _MAX_CURVATURE_RATIO * assumed_curvature
        retry = overshoots & (last.length > problem.eps)

        # At this length the two curvatures would have been equal.
        shorter = last.length * assumed_curvature / true_curvature
        return _Backtracking(retry, xp.where(retry, shorter, last.length), new)

    first = _Backtracking(retry=wanted, length=_whole_length(model), iterate=start)
    return _backtrack(model, attempt, first, bounded=False).iterate


def projected_search(model: QuadraticModel, start: Iterate, step: Array) -> tuple[Iterate, Array]:
    """Backtrack along a Newton step, stopping each coefficient at any kink or bound that it meets.

    Return the new iterate, and a mask of the fits in which some coefficient was stopped. The search
    first tries to go beyond the nearest kink, since that can drop many coefficients at once.
    """
    xp = namespace(step)
    problem = model.problem
    traits = problem.penalty.traits

    kink_lengths, kink_values = problem.penalty.breakpoints(start.x, step, problem.lam)
    first_kink = kink_lengths.min(1, keepdims=True)
    relative_size = largest(step / model.error_scale)

    def attempt(last: _Backtracking) -> _Backtracking:
        """Try one length, and shorten it if the model has risen."""
        length = last.length
        x = xp.where(kink_lengths <= length, kink_values, start.x + length * step)
        new = model.move(start, x)
        if traits.known_by_prox:
            # Such a penalty cannot list its kinks. A proximal step lands on those that are near.
            new = proximal_step(model, new, relative_size > 0)

        if traits.elastic:
            # Up to the first kink the model is a quadratic, along which a Newton step must fall.
            needs_check = length > first_kink
        else:
            # The model changes with the square of a step, so below sqrt(eps) that is all rounding.
            needs_check = length * relative_size > problem.eps**0.5
        retry = choose_lazily(needs_check, lambda: model.increase(start, new) > 0, needs_check)

        # Backtracking does not skip over the first kink.
        shorter = xp.minimum(length * _BACKTRACK_FACTOR, _MAX_KINK_MULTIPLE * first_kink)
        shorter = xp.maximum(shorter, xp.where(length > first_kink, first_kink, 0))
        return _Backtracking(retry, xp.where(retry, shorter, length), new)

    first = _Backtracking(retry=relative_size > 0, length=_whole_length(model), iterate=start)
    end = _backtrack(model, attempt, first, bounded=traits.elastic)
    return end.iterate, first_kink <= end.length


def _whole_length(model: QuadraticModel) -> Array:
    """Return a column of ones, with a row for each fit."""
    return 1 + 0 * model.noise


def _backtrack(
    model: QuadraticModel,
    attempt: Callable[[_Backtracking], _Backtracking],
    first: _Backtracking,
    bounded: bool,
) -> _Backtracking:
    """Repeat `attempt` until no fit asks to retry. If `bounded`, `_MAX_TRIES` tries are enough."""
    on_accelerator = namespace(*first.iterate) is not np and not on_cpu()
    if not (on_accelerator and model.hessian.is_matrix):
        return repeat(lambda last: last.retry, attempt, first)

    # A GPU waits for the host each time that a loop asks whether to go on. Products with a matrix
    # are cheap, so it is quicker to make a fixed number of tries without asking.
    def attempt_if_needed(_: Array, last: _Backtracking) -> _Backtracking:
        return choose(last.retry, attempt(last), last)

    def several_attempts(last: _Backtracking) -> _Backtracking:
        return jax.lax.fori_loop(0, _MAX_TRIES, attempt_if_needed, last)

    if bounded:
        return several_attempts(first)
    return repeat(lambda last: last.retry, several_attempts, first)
