"""The proximal Newton step under a general penalty, for the host and the traced solver alike.

It minimizes a quadratic model of the loss plus the penalty itself. A proximal gradient step lets
coefficients enter, and a Newton step on those in use does the rest (Bareilles, Iutzeler and
Malick, 2023). Each lowers the model, so a penalty that is not convex ends at a nearby minimum.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import jax
import numpy as np

from jaxreg.linalg.arrays import Array, epsilon, namespace
from jaxreg.objective.penalties import GeneralPenalty

S = TypeVar("S", bound=tuple)

_FORCING = 0.1  # a step is solved until what is left of it is this share of the whole
_OVERSHOOT = 1.5  # a proximal step lowers the model while this is under 2
_BACKTRACK, _SHORTEST = 0.25, 1e-10
_LEAST_ROUNDS = 30


class Point(NamedTuple):
    x: Array  # (lanes, coefficients)
    gradient: Array  # of the model of the loss


class NewtonSolver(Protocol):
    def __call__(self, point: Point, active: Array, rhs: Array) -> tuple[Array, Array]:
        """The step on the active set, and for each lane a floor under its relative error."""


class LocalModel(NamedTuple):
    start: Point
    times: Callable[[Array], Array]  # the loss's Hessian
    diagonal: Array  # of that, above 0
    solve: NewtonSolver
    penalty: GeneralPenalty
    lam: Array  # (lanes, 1)
    error_scale: Array
    tol: Array | float

    def moved(self, point: Point, x: Array) -> Point:
        return Point(x=x, gradient=point.gradient + self.times(x - point.x))

    def rise(self, old: Point, new: Point) -> Array:
        move = new.x - old.x
        change = self.penalty.change(old.x, move, self.lam)[:, None]
        return _dot(move, old.gradient + new.gradient) / 2 + change

    def size(self, move: Array) -> Array:
        return (namespace(move).abs(move) / self.error_scale).max(-1, keepdims=True)


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum(-1, keepdims=True)


def _chosen(condition: Array, new: Point, old: Point) -> Point:
    return Point._make(namespace(a).where(condition, a, b) for a, b in zip(new, old, strict=True))


def _repeat(body: Callable[[S], S], state: S) -> S:
    """While any lane's flag in the first field is set."""
    if namespace(*state) is not np:
        return jax.lax.while_loop(lambda s: s[0].any(), body, state)
    while state[0].any():
        state = body(state)
    return state


class _Trial(NamedTuple):
    again: Array
    length: Array
    point: Point


def _proximal_step(model: LocalModel, point: Point) -> Point:
    xp, penalty = namespace(point.x), model.penalty
    metric, kinks = penalty.prox_metric(model.diagonal), penalty.kinks()
    pull = point.gradient + penalty.smooth_part().gradient(point.x, model.lam)

    def attempt(trial: _Trial) -> _Trial:
        rate = trial.length / metric
        new = model.moved(point, kinks.prox(point.x - rate * pull, rate * model.lam))
        move = new.x - point.x
        bend, room = _dot(move, new.gradient - point.gradient), _dot(move, move / rate)
        again = (bend > _OVERSHOOT * room) & (trial.length > _SHORTEST)
        return _Trial(again, xp.where(again, trial.length * room / bend, trial.length), new)

    one = xp.ones_like(model.lam)
    return _repeat(attempt, _Trial(again=one > 0, length=one, point=point)).point


def _search(model: LocalModel, point: Point, step: Array) -> tuple[Point, Array]:
    """Backtrack along a Newton step, with coefficients stopped at their kinks. Say if any were."""
    xp, reach = namespace(step), model.penalty.reach(point.x, step, model.lam)
    first, size = reach.min(-1, keepdims=True), model.size(step)

    def attempt(trial: _Trial) -> _Trial:
        length = trial.length
        new = model.moved(point, xp.where(reach <= length, 0, point.x + length * step))
        new = _proximal_step(model, new) if model.penalty.known_by_prox else new
        # The model's change along a very short step is all rounding.
        good = (model.rise(point, new) <= 0) | (length * size < epsilon(step) ** 0.5)
        again = ~good & (length > _SHORTEST)
        shorter = xp.maximum(length * _BACKTRACK, xp.where(length > first, first, 0))
        return _Trial(again, xp.where(again, shorter, length), _chosen(good, new, point))

    one = xp.ones_like(model.lam)
    end = _repeat(attempt, _Trial(again=one > 0, length=one, point=point))
    return end.point, (first <= end.length) & (end.length > _SHORTEST)


class _Round(NamedTuple):
    going: Array
    number: Array
    point: Point
    blocked: Array  # by a kink. Nothing may enter until a Newton step has gone through.
    error: Array


def minimize(model: LocalModel) -> tuple[Array, Array]:
    """Each lane's minimum, and a floor under its relative error: 1 if it was not reached."""
    xp, penalty = namespace(model.start.x), model.penalty

    def one_round(state: _Round) -> _Round:
        point = state.point
        if penalty.has_kinks:
            point = _chosen(state.going & ~state.blocked, _proximal_step(model, point), point)
        active = penalty.active(point.x, model.lam) & state.going
        rhs = -penalty.condition(*point, model.lam) * active
        step, floor = model.solve(point, active, rhs)
        left = xp.maximum(model.size(step), model.size(point.x - state.point.x))
        end, blocked = _search(model, point, step)
        enough = xp.maximum(model.tol, _FORCING * model.size(end.x - model.start.x))
        done = ~state.blocked & (left <= enough)
        return _Round(
            going=state.going & ~done & (state.number < _LEAST_ROUNDS + penalty.size // 4),
            number=state.number + 1,
            point=_chosen(state.going, end, state.point),
            blocked=blocked,
            error=xp.where(state.going & done, floor, state.error),
        )

    one = xp.ones_like(model.lam)
    start = _Round(going=one > 0, number=0 * one, point=model.start, blocked=one < 0, error=one)
    end = _repeat(one_round, start)
    return end.point.x, end.error
