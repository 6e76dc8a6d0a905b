"""The proximal Newton step: minimize a quadratic model of the loss, plus the penalty itself.

Accelerated proximal gradient finds the active set by matrix products, for all lanes together.
Newton steps on that set finish the job, however bad its condition.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.objective.penalties import BoundPenalty
from jaxreg.solvers.scaled import dot, largest

_MAX_ROUNDS = 20
# Proximal steps between two tests of the gap, each of which makes a GPU wait for the host.
_STEPS_PER_TEST = 8
# FISTA guesses the curvature, relative to the diagonal, and raises it above any that it meets.
_FIRST_LIPSCHITZ, _HEADROOM = 1.5, 1.2
# Below this length a projected step gives up, and goes only as far as the first kink or bound.
_SHORTEST_PROJECTION = 1e-3

# (active set, right side, lanes to solve) -> (solution, its relative error)
ActiveSolver = Callable[[Array, Array, Array], tuple[Array, Array]]


class Point(NamedTuple):
    x: Array
    gradient: Array  # of the model of the loss


class Subproblem(NamedTuple):
    """Minimize g'd + d'H d / 2 + penalty(x) over x = start.x + d, where g = start.gradient."""

    start: Point
    hvp: Callable[[Array], Array]
    diagonal: Array  # of H plus the penalty's curvature
    penalty: BoundPenalty
    lam: Array
    goal: Callable[[Array], Array]  # x -> the gap that is small enough
    leeway: Array | None  # the penalty's, where the support could crowd the rows

    def at(self, x: Array) -> Point:
        return Point(x=x, gradient=self.start.gradient + self.hvp(x - self.start.x))

    def violation(self, point: Point) -> Array:
        return self.penalty.violation(point.x, point.gradient, self.lam)

    def gap(self, point: Point) -> Array:
        return largest(self.violation(point) * self.diagonal**-0.5)

    def support_error(self, point: Point) -> Array | float:
        """What the gap and its rounding leave of the penalty's say in which columns are used."""
        if self.leeway is None:
            return 0.0
        rounding = epsilon(point.x) * dot(jnp.abs(point.x), self.diagonal)
        return (largest(self.violation(point)) + rounding) / self.leeway

    def unsolved(self, point: Point) -> Array:
        rounding = 8 * epsilon(point.x) * dot(jnp.abs(point.x), self.diagonal**0.5)
        return self.gap(point) > jnp.maximum(self.goal(point.x), rounding)


class _Momentum(NamedTuple):
    point: Point
    ahead: Point  # where the next step starts
    age: Array  # steps since the last restart
    lipschitz: Array  # the largest curvature met, relative to the diagonal


def _fista_step(model: Subproblem, state: _Momentum) -> _Momentum:
    """Beck and Teboulle (2009), with the restarts of O'Donoghue and Candes (2015)."""
    point, ahead, age, lipschitz = state
    rate, ridge = 1 / (lipschitz * model.diagonal), model.penalty.curvature(model.lam)
    descended = ahead.x - rate * (ahead.gradient + ridge * ahead.x)
    new = model.at(model.penalty.prox(descended, rate * model.lam))
    move = new.x - ahead.x
    rounding = (100 * epsilon(move) * new.x) ** 2
    met = dot(move, new.gradient - ahead.gradient + ridge * move)
    met /= dot(move**2 + rounding, model.diagonal)
    too_long, uphill = met > lipschitz, dot(move * model.diagonal, new.x - point.x) < 0
    age = jnp.where(too_long | uphill, 0, age + 1)
    new = jax.tree.map(lambda a, b: jnp.where(too_long, b, a), new, point)
    return _Momentum(
        point=new,
        ahead=jax.tree.map(lambda a, b: a + age / (age + 3) * (a - b), new, point),
        age=age,
        lipschitz=jnp.where(too_long, _HEADROOM * jnp.minimum(met, move.shape[1]), lipschitz),
    )


def _fista(model: Subproblem, point: Point, limit: int) -> Point:
    def steps(carry: tuple[int, _Momentum]) -> tuple[int, _Momentum]:
        state = jax.lax.fori_loop(0, _STEPS_PER_TEST, lambda _, s: _fista_step(model, s), carry[1])
        return carry[0] + _STEPS_PER_TEST, state

    zero = jnp.zeros_like(model.lam)
    start = _Momentum(point=point, ahead=point, age=zero, lipschitz=zero + _FIRST_LIPSCHITZ)
    return jax.lax.while_loop(
        lambda carry: (carry[0] < limit) & model.unsolved(carry[1].point).any(), steps, (0, start)
    )[1].point


def _projected_search(
    model: Subproblem, point: Point, slope: Array, step: Array
) -> tuple[Point, Array]:
    """Follow a Newton step, and say whether it met a kink or bound (More and Toraldo, 1991).

    Going past the first one may drop many coefficients at once, and is kept if it gains more.
    """
    stop = model.penalty.project(point.x + step, point.x, slope, model.lam)
    room = jnp.where((stop != point.x + step) & (step != 0), (stop - point.x) / step, 1)
    first = room.min(-1, keepdims=True)
    sure_change = dot(slope, step) * first * (1 - first / 2)

    def attempt(search: tuple[Array, Array, Point]) -> tuple[Array, Array, Point]:
        length = search[1]
        new = model.at(jnp.where(room <= length, stop, point.x + length * step))
        move = new.x - point.x
        bend = new.gradient - point.gradient + model.penalty.curvature(model.lam) * move
        worse = (length > first) & ~(dot(move, slope + bend / 2) <= sure_change)
        shorter = jnp.where(length > _SHORTEST_PROJECTION, jnp.maximum(length / 4, first), first)
        return jnp.any(worse), jnp.where(worse, shorter, length), new

    start: tuple[Array, Array, Point] = jnp.array(True), jnp.ones_like(first), point
    return jax.lax.while_loop(lambda search: search[0], attempt, start)[2], first < 1


class _Progress(NamedTuple):
    steps: int
    point: Point
    pending: Array  # the lanes that need more
    error: Array  # of each lane's last linear solve


def minimize(
    model: Subproblem, solver: ActiveSolver, fista_steps: int, newton_steps: int, always: Array
) -> tuple[Array, Array]:
    """The minimum, and a floor under its relative error, which is 1 where it was not reached.

    A round has up to so many steps of each kind. Lanes marked `always` take a Newton step even
    if they seem solved.
    """

    def newton_step(state: _Progress) -> _Progress:
        active = model.penalty.active(state.point.x, model.lam)
        slope = jnp.where(active, model.violation(state.point), 0)
        step, error = solver(active, -slope, state.pending)
        point, blocked = _projected_search(model, state.point, slope, step)
        error = jnp.where(state.pending, error, state.error)
        return _Progress(state.steps + 1, point, pending=state.pending & blocked, error=error)

    def one_round(state: _Progress) -> _Progress:
        point = _fista(model, state.point, fista_steps)
        pending = always | (model.gap(point) > model.goal(point.x))
        end = repeat(newton_step, newton_steps, _Progress(0, point, pending, state.error))
        return end._replace(steps=state.steps + 1, pending=model.unsolved(end.point))

    def repeat(body: Callable[[_Progress], _Progress], limit: int, state: _Progress) -> _Progress:
        return jax.lax.while_loop(lambda s: (s.steps < limit) & s.pending.any(), body, state)

    zero = jnp.zeros_like(model.lam)
    end = repeat(one_round, _MAX_ROUNDS, _Progress(0, model.start, pending=zero == 0, error=zero))
    return end.point.x, jnp.where(
        end.pending, 1, jnp.maximum(end.error, model.support_error(end.point))
    )
