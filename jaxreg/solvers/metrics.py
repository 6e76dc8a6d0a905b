"""The curvature that turns gradients into Newton steps.

Lanes share one Hessian, rescaled by their mean curvature, until it serves them badly.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreg.objective.numerics import SQUARE_LIMIT, Array, epsilon, matmul
from jaxreg.objective.rows import Rows, total
from jaxreg.solvers import subproblem
from jaxreg.solvers.losses import Point, block_diagonal, block_product
from jaxreg.solvers.pencil import Pencil, by_cholesky, factorize
from jaxreg.solvers.task import Task

# Up to this size a Cholesky factor costs less than the iterations that could avoid it.
_SMALL = 96


class Ask(NamedTuple):
    """The lanes that want a step. `gradient` includes the L2 term."""

    point: Point
    lam: Array
    gradient: Array
    kappa: Array
    running: Array
    length: Array  # the share of a step that the line search allows


class Answer(NamedTuple):
    step: Array
    trusted: Array  # whether the step's size may be taken for the error
    doubt: Array  # an error that the step cannot show
    singular: Array


class Origin(NamedTuple):
    """The lane that a shared Hessian was built at."""

    lam: Array
    kappa: Array
    target: Array


class Factored(NamedTuple):
    """For a smooth penalty: a step is two matrix products."""

    origin: Origin
    pencil: Pencil

    def rebuilt(self, loss: Any, task: Task, at: Point, origin: Origin, shared: bool) -> "Factored":
        if (rough := loss.rough_hessian(task, at)) is not None:
            # Gradients stay exact, so a rough Hessian of good condition costs no accuracy.
            pencil, growth = by_cholesky(rough, task, *origin[:2], shared)
            if float(growth) < 1e3:
                return Factored(origin, pencil)
        pencil = factorize(lambda b: loss.hessian(task, at, b), task, *origin[:2], shared)
        return Factored(origin, pencil)

    def answer(self, task: Task, ask: Ask) -> Answer:
        pencil, theta, reach = self.pencil, ask.point.theta, epsilon(ask.lam) ** 0.5
        divisors = pencil.divisors(ask.lam[:, None], (ask.kappa / self.origin.kappa)[:, None])
        step = -pencil.solve(ask.gradient, divisors)
        step += jnp.where(pencil.singular, matmul(theta, pencil.projector.T) - theta, 0)
        near = (ask.lam >= pencil.lam * reach) & (ask.lam <= pencil.lam / reach)
        usable = (ask.lam == pencil.lam) | (near & ~pencil.singular)
        trusted = usable & (ask.lam >= pencil.lam * 1e-3)
        step = jnp.where(usable[:, None] & task.live(), step, 0)
        return Answer(step, trusted, jnp.zeros_like(ask.lam), pencil.singular)


def _subproblem(task: Task, ask: Ask, times: Any, diagonal: Array) -> tuple[Any, Array]:
    """The subproblem for the loss's Hessian products, and the rounding noise in its gap."""
    theta, target, _ = ask.point
    lam, kappa, (l2, l1, lower, upper) = ask.lam[:, None], ask.kappa[:, None], task.terms
    l1 = 0 if l1 is None else lam * l1
    lower, upper = (-np.inf, np.inf) if lower is None else (lower - theta, upper - theta)
    if not (task.terms.smooth or task.family.location or task.family.flat):
        # A column whose rows have lost their curvature would run away and spoil the whole step.
        radius = jnp.maximum(task.scale(theta, target), task.unit(target)[:, None])
        radius *= jnp.maximum(ask.length, 1 / 64)[:, None]
        lower, upper = jnp.maximum(lower, -radius), jnp.minimum(upper, radius)
    size = task.unit(target)[:, None] + abs(theta).sum(-1, keepdims=True)
    # float64's rounding in either dtype: float32 must show its noise as a residual, not hide it.
    noise = 4 * np.finfo(float).eps.item() * kappa**0.5 * size
    aim = task.limits.aim * task.scale(theta, target).min(-1, keepdims=True)
    floor = jnp.maximum(noise, 1e-4 * aim * kappa**0.5)

    def goal(d: Array) -> Array:
        # Far from the optimum the quadratic model does not deserve an exact solution.
        rough = 0 if task.family.quadratic else 0.02 * first * (abs(d).max(-1, keepdims=True) > aim)
        return jnp.where(ask.running[:, None], jnp.maximum(floor, rough), jnp.inf)

    q = subproblem.Subproblem(
        lambda d: times(d) + lam * l2 * d + kappa * task.pin(d),
        jnp.maximum(diagonal, epsilon(theta) * kappa) + lam * l2,
        ask.gradient + l1, ask.gradient - l1, -theta, lower, upper, goal,
    )  # fmt: skip
    first = q.gap(0 * theta, 0 * theta)
    return q, noise


class Stored(NamedTuple):
    """For L1 or bounds: the Hessian as a matrix."""

    origin: Origin
    hessian: Array

    def rebuilt(self, loss: Any, task: Task, at: Point, origin: Origin, shared: bool) -> "Stored":
        return Stored(origin, loss.hessian(task, at))

    def answer(self, task: Task, ask: Ask) -> Answer:
        size, theta = len(self.hessian), ask.point.theta
        ratio = (ask.kappa / self.origin.kappa)[:, None]
        matrix = self.hessian + self.origin.kappa * task.pin(jnp.eye(size, dtype=theta.dtype))
        q, noise = _subproblem(
            task, ask, lambda d: ratio * matmul(d, self.hessian), ratio * matrix.diagonal()
        )
        solver = subproblem.by_factoring(q, matrix, ratio, 10 * noise)
        small = size <= _SMALL
        step, unsolved, pivot = subproblem.minimize(
            q, solver, 2 if small else size // 16, size, ask.running[:, None] & small
        )
        trusted = task.family.quadratic | (ask.lam >= self.origin.lam * 1e-3)
        doubt = jnp.where(unsolved, 1, epsilon(theta) / pivot)
        return Answer(step, trusted, doubt, jnp.array(False))


class Unstored(NamedTuple):
    """For too many coefficients to square: each lane's own Hessian, by products with the rows."""

    rows: Rows

    def answer(self, task: Task, ask: Ask) -> Answer:
        diagonal = total(block_diagonal, self.rows, task, ask.point)
        diagonal += ask.kappa[:, None] * ~task.live()
        q, _ = _subproblem(
            task, ask, lambda d: total(block_product, self.rows, task, ask.point, d), diagonal
        )
        smooth = task.terms.smooth
        solver = subproblem.by_gradients(q, 2000 if smooth else 100)
        step, unsolved, _ = subproblem.minimize(q, solver, 0 if smooth else 4, 3, jnp.array(False))
        return Answer(step, ask.running, unsolved.astype(step.dtype), jnp.array(False))


Metric = Factored | Stored | Unstored


def blank_metric(task: Task, data: Any, storable: bool) -> Metric:
    """The kind of metric that suits the problem, before any Hessian has been built."""
    size, dtype = len(task.terms.l2), task.terms.l2.dtype
    if not storable or size > SQUARE_LIMIT:
        return Unstored(data)
    zero, square = np.zeros((), dtype), np.zeros((size, size), dtype)
    origin = Origin(zero, zero, np.int32(-1))
    if task.terms.smooth:
        return Factored(origin, Pencil(square, np.zeros(size, dtype), zero, square, np.False_))
    return Stored(origin, square)
