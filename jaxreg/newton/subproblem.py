"""The proximal Newton step: the minimum of the penalty plus a quadratic model of the loss.

A proximal gradient step lets coefficients enter, and a Newton step on those in use does the rest
(Bareilles, Iutzeler and Malick, 2023). For an elastic net that is an active-set method with
projected searches (Nocedal and Wright, Numerical Optimization, 16.5 and 16.7). Each step lowers the
model, so a penalty that is not convex ends at a nearby minimum.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

import jax
import numpy as np

from jaxreg.linalg.arrays import Array, absolute, dot, largest, namespace
from jaxreg.linalg.loops import choose, chosen_lazily, repeat
from jaxreg.linalg.programs import on_cpu
from jaxreg.newton.hessians.matrices import Matrices
from jaxreg.newton.hessians.protocol import Hessian, Multiplying, NewtonSystem, Step
from jaxreg.newton.line_search import LEAST_DAMPING, longest_step
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point

_FORCING = 0.2  # a penalty that curves is solved until its KKT violation has fallen to this share
_MARGIN = 0.1  # a step of this share of the tolerance ends the search
_OVERSHOOT = 1.5  # a proximal step lowers the model while this is under 2
_BACKTRACK = 0.25
_FURTHEST = 16  # after the whole step, a search goes at most so many times as far as the first kink
# So an elastic net's search tries no more lengths than the whole step and 16, 4 and 1 such kinks.
_MOST_TRIES = 2 + round(math.log(_FURTHEST, 1 / _BACKTRACK))
_LEAST_ROUNDS, _ROUNDS_AN_ENTRY = 30, 2  # each may have to enter, and to leave


class _Place(NamedTuple):
    x: Array
    gradient: Array  # of the model of the loss


class _Length(NamedTuple):
    again: Array
    length: Array
    place: _Place


class _Round(NamedTuple):
    place: _Place
    going: Array
    proximal: Array  # whether it starts with a proximal step
    blocked: Array  # by a kink, last time. Nothing may enter until a Newton step has gone through.
    floor: Array
    singular: Array
    number: Array


class _Model(NamedTuple):
    problem: ScaledProblem
    hessian: Multiplying
    noise: Array
    scale: Array  # of errors

    def moved(self, place: _Place, x: Array) -> _Place:
        return _Place(x, place.gradient + self.hessian.times(x - place.x))

    def rise(self, old: _Place, new: _Place) -> Array:
        change = self.problem.penalty.change(old.x, new.x - old.x, self.problem.lam)
        return dot(new.x - old.x, old.gradient + new.gradient) / 2 + change[:, None]

    def violations(self, place: _Place) -> tuple[Array, Array]:
        """The largest among the coefficients in use, and among those at a kink."""
        penalty, lam = self.problem.penalty, self.problem.lam
        slope = self.problem.per_effect(self.problem.live * penalty.violation(*place, lam))
        active = penalty.active(place.x, lam)
        return largest(slope * active), largest(slope * ~active)


def _backtracked(
    model: _Model, attempt: Callable[[_Length], _Length], start: _Length, bounded: bool
) -> _Length:
    """The first attempt that asks for no other. If `bounded`, that is within `_MOST_TRIES`.

    A card waits for the host whenever it asks whether to go on. If the tries are cheap, it takes
    several without asking.
    """
    if namespace(*start.place) is np or on_cpu() or not model.hessian.cheap:
        return repeat(lambda last: last.again, attempt, start)

    def if_wanted(_: Array, last: _Length) -> _Length:
        return choose(last.again, attempt(last), last)

    def several(last: _Length) -> _Length:
        return jax.lax.fori_loop(0, _MOST_TRIES, if_wanted, last)

    return several(start) if bounded else repeat(lambda last: last.again, several, start)


def _proximal_step(model: _Model, place: _Place, wanted: Array) -> _Place:
    xp, (problem, hessian, *_) = namespace(*place), model
    (smooth, kinks), lam = problem.penalty.split(), problem.lam
    metric = problem.penalty.prox_metric(hessian.diagonal + lam * smooth.l2)
    slope = problem.live * (place.gradient + smooth.gradient(place.x, lam))

    def attempt(last: _Length) -> _Length:
        rate = last.length / metric
        x = xp.where(wanted, kinks.prox(place.x - rate * slope, rate * lam), place.x)
        new, move = model.moved(place, x), x - place.x
        bend, room = dot(move, new.gradient - place.gradient), dot(move, move / rate)
        again = (bend > _OVERSHOOT * room) & (last.length > problem.eps)
        return _Length(again, xp.where(again, last.length * room / bend, last.length), new)

    start = _Length(again=wanted, length=1 + 0 * model.noise, place=place)
    return _backtracked(model, attempt, start, bounded=False).place


def _projected_search(model: _Model, place: _Place, step: Array) -> tuple[_Place, Array]:
    """Backtrack along a Newton step, with coefficients stopped at their kinks. Say if any were.

    Going past the first kink may drop many coefficients at once.
    """
    xp, problem, traits = namespace(step), model.problem, model.problem.penalty.traits
    reach, stop = problem.penalty.breakpoints(place.x, step, problem.lam)
    first, size = reach.min(1, keepdims=True), largest(step / model.scale)

    def attempt(last: _Length) -> _Length:
        length = last.length
        new = model.moved(place, xp.where(reach <= length, stop, place.x + length * step))
        new = _proximal_step(model, new, size > 0) if traits.known_by_prox else new
        # An elastic net is sure to fall up to the first kink. A tiny change is all rounding.
        doubtful = length > first if traits.elastic else length * size > problem.eps**0.5
        again = chosen_lazily(doubtful, lambda: model.rise(place, new) > 0, doubtful)
        shorter = xp.minimum(length * _BACKTRACK, _FURTHEST * first)
        shorter = xp.maximum(shorter, xp.where(length > first, first, 0))
        return _Length(again, xp.where(again, shorter, length), new)

    start = _Length(again=size > 0, length=1 + 0 * model.noise, place=place)
    end = _backtracked(model, attempt, start, bounded=traits.elastic)
    return end.place, first <= end.length


def _system(problem: ScaledProblem, place: _Place, free: Array, noise: Array) -> NewtonSystem:
    rhs = -problem.penalty.violation(*place, problem.lam) * free
    each = problem.effects(namespace(rhs, noise).broadcast_to(noise, rhs.shape))
    return NewtonSystem(*place, free=free, rhs=rhs, noise=each)


def _one_round(model: _Model, last: _Round) -> _Round:
    xp, (problem, hessian, noise, scale) = namespace(*last.place), model
    penalty, place = problem.penalty, last.place
    if penalty.traits.kinked:
        place = _proximal_step(model, place, last.going & last.proximal)
    free = penalty.active(place.x, problem.lam) & problem.live & last.going
    system = _system(problem, place, free, noise)
    step = hessian.solve(problem, system)
    end, blocked = _projected_search(model, place, step.direction)

    inside, outside = model.violations(end)
    settled = ~blocked & ~(outside > xp.maximum(2 * inside, noise))
    if not penalty.traits.elastic:
        before = largest(problem.per_effect(system.rhs))
        settled &= ~(inside > xp.maximum(_FORCING * before, noise))
    size = largest((absolute(place.x - last.place.x) + absolute(step.direction)) / scale)
    done = settled | (~last.blocked & ~(size > _MARGIN * problem.goal)) | xp.isnan(step.floor)
    return _Round(
        place=end,
        going=last.going & ~done,
        proximal=~blocked,
        blocked=blocked,
        floor=xp.where(last.going, step.floor, last.floor),
        singular=xp.where(last.going, step.singular, last.singular),
        number=last.number + last.going,
    )


def _round_of_those_going(model: _Model, last: _Round) -> _Round:
    """The host leaves the others out, once they are most of the batch."""
    if namespace(last.going) is not np or not model.hessian.cheap or 2 * last.going.mean() > 1:
        return _one_round(model, last)
    rows, (problem, hessian, noise, scale) = np.flatnonzero(last.going), model
    part = _Model(
        problem.select(rows), cast(Matrices, hessian).select(rows), noise[rows], scale[rows]
    )

    def placed(whole: np.ndarray, new: np.ndarray) -> np.ndarray:
        whole = whole.copy()
        whole[rows] = new
        return whole

    return jax.tree.map(placed, last, _one_round(part, jax.tree.map(lambda a: a[rows], last)))


def _noise(problem: ScaledProblem, theta: Array, level: Array | float) -> Array:
    """float64's rounding in a gradient. float32's must show as a residual, and not be hidden."""
    size = problem.unit + absolute(problem.effects(theta)).sum(1, keepdims=True)
    return 4 * float(np.finfo(float).eps) * level**0.5 * size


def newton_step(
    problem: ScaledProblem, hessian: Hessian, point: Point, running: Array, steps: Array
) -> Step:
    """For the fits that are `running`, which have taken so many steps."""
    noise = _noise(problem, point.theta, level=hessian.diagonal.mean(1, keepdims=True))
    if not problem.penalty.traits.ridge:
        return _by_rounds(problem, cast(Multiplying, hessian), point, running, steps, noise)
    place = _Place(point.theta, point.gradient)
    return hessian.solve(problem, _system(problem, place, problem.live & running, noise))


def _by_rounds(
    problem: ScaledProblem,
    hessian: Multiplying,
    point: Point,
    running: Array,
    steps: Array,
    noise: Array,
) -> Step:
    (theta, _, gradient, damping, _), traits = point, problem.penalty.traits
    # After a rejected step, the model's minimum may lie beyond a hill in the penalty.
    penalty, slope = problem.penalty.convexified(
        theta, problem.lam, damping.max() > LEAST_DAMPING / 2
    )
    model = _Model(replace(problem, penalty=penalty), hessian, noise, problem.error_scale(theta))
    start = _Place(theta, gradient + slope)
    entering = (model.violations(start)[1] > noise) | traits.known_by_prox

    def going(last: _Round) -> Array:
        going = last.going & (last.number < _LEAST_ROUNDS + _ROUNDS_AN_ENTRY * problem.size)
        # Where curvature has faded, the model may fall without end. The line search would cut that.
        going &= largest(last.place.x - theta) <= longest_step(problem, theta)
        if hessian.cheap:
            return going
        # Rounds that read the rows are few, until the model is worth solving.
        near = largest((last.place.x - theta) / model.scale) <= problem.goal
        return going & (near | (last.number < 2 + steps // 3))

    never = running & False
    first = _Round(
        start, running, entering, blocked=never, floor=0 * noise, singular=never, number=0 * steps
    )
    end = repeat(going, lambda last: _round_of_those_going(model, last), first)
    floor, step = namespace(theta).where(end.going, 1, end.floor), end.place.x - theta
    return Step(
        step if hessian.cheap else problem.centring()(step),
        floor=floor,
        singular=end.singular & (not traits.kinked),
    )
