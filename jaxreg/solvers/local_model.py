"""The quadratic model that a Newton step minimizes: its trust region, accuracy and solvers."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.linalg.lanes import map_lanes
from jaxreg.linalg.programs import room_for
from jaxreg.solvers.linear import ActiveSystem, conjugate_gradients
from jaxreg.solvers.scaled import Loss, ScaledProblem, dot, largest
from jaxreg.solvers.subproblem import ActiveSolver, Point, Subproblem

# Far from the optimum, the model deserves only this relative accuracy.
_FORCING = 0.02
# Near it, the gap must be this share of the tolerance, which leaves room for bad conditioning.
_MARGIN = 1e-4
# The trust region shrinks with the line search, down to this share of its size.
_LEAST_RADIUS = 1 / 64


class Secant(NamedTuple):
    """A lane's last step, and the change that it made in the gradient of J. Both may be 0."""

    step: Array
    change: Array


def with_secant(
    newton_step: Callable[[Array], Array], gradient: Array, pair: Secant | None
) -> Array:
    """The step after one BFGS update, which fits a borrowed Hessian to the lane's own last step.

    Nocedal and Wright, Numerical Optimization, algorithm 7.4.
    """
    if pair is None:
        return newton_step(gradient)
    curvature = dot(pair.step, pair.change)
    rho = jnp.where(curvature > jnp.finfo(gradient.dtype).tiny ** 0.5, 1 / curvature, 0)
    along = rho * dot(pair.step, gradient)
    step = newton_step(gradient - along * pair.change)
    return step - (along + rho * dot(pair.change, step)) * pair.step


class Step(NamedTuple):
    direction: Array
    trusted: Array  # whether its size may be taken for the error
    exact: Array  # whether a Hessian built at this lane would give the same step
    error_floor: Array  # an error that the step cannot show
    singular: Array


class StepRequest(NamedTuple):
    theta: Array
    loss: Loss
    lam: Array
    running: Array
    length: Array  # the share of a step that the line search allows
    damping: Array | None  # one number for all lanes, if the family needs any
    secant: Secant | None
    tol: Array | float


def gap_noise(problem: ScaledProblem, request: StepRequest) -> Array:
    """float64's rounding in a gap. float32 must show its own as a residual, and not hide it."""
    size = problem.unit + jnp.abs(request.theta).sum(-1, keepdims=True)
    return 4 * float(np.finfo(float).eps) * request.loss.mean_curvature**0.5 * size


def quadratic_model(
    problem: ScaledProblem,
    request: StepRequest,
    hvp: Callable[[Array], Array],
    diagonal: Array,
    index: Array | slice,
) -> Subproblem:
    """The subproblem on the coefficients of `index`."""
    family, curvature = problem.family, request.loss.mean_curvature
    start = Point(x=request.theta[:, index], gradient=request.loss.gradient[:, index])
    penalty, scale = (
        jax.tree.map(lambda a: a[index], problem.penalty),
        problem.error_scale(request.theta),
    )
    if not (penalty.smooth or family.shift_invariant or family.needs_damping):
        # A column whose rows have lost their curvature would run away and spoil the whole step.
        radius = jnp.maximum(scale[:, index], problem.unit) * jnp.maximum(
            request.length, _LEAST_RADIUS
        )
        penalty = penalty.confined(start.x - radius, start.x + radius)
    diagonal = jnp.maximum(diagonal, epsilon(diagonal) * curvature) + penalty.curvature(request.lam)
    tolerated = request.tol * scale.min(-1, keepdims=True)
    tight, leeway = _MARGIN * tolerated * curvature**0.5, None
    if penalty.selects and 2 * problem.penalty.size > problem.shape[0]:
        leeway = penalty.leeway(start.x, request.lam, problem.shape[0])
        tight = jnp.minimum(tight, request.tol * leeway / 2)
    tight = jnp.maximum(gap_noise(problem, request), tight)
    first_gap = largest(penalty.violation(*start, request.lam) * diagonal**-0.5)

    def goal(x: Array) -> Array:
        far = (largest(x - start.x) > tolerated) & (not family.quadratic)
        return jnp.where(request.running, jnp.maximum(tight, _FORCING * first_gap * far), jnp.inf)

    return Subproblem(
        start=start,
        hvp=hvp,
        diagonal=diagonal,
        penalty=penalty,
        lam=request.lam,
        goal=goal,
        leeway=leeway,
    )


def by_cholesky(model: Subproblem, matrix: Array, ratio: Array, noise: Array) -> ActiveSolver:
    """A batch of factorizations, where a lane's Hessian is ratio * matrix off the diagonal."""
    size = len(matrix)
    jitter = 2 * (10 + size) * epsilon(matrix)  # the rounding in a Cholesky factor

    def one(lane: tuple[Array, ...]) -> tuple[Array, Array]:
        diagonal, ratio, noise, active, b = lane
        system = ActiveSystem.of(ratio * matrix, diagonal, active, jitter)
        return jnp.nan_to_num(system.solve(b, noise)), system.error()[None]

    def solver(active: Array, b: Array, pending: Array) -> tuple[Array, Array]:
        lanes = model.diagonal, ratio, noise, active, b * pending
        return map_lanes(one, lanes, width=room_for(3 * size**2, b.dtype))

    return solver


def by_conjugate_gradients(model: Subproblem, limit: int) -> ActiveSolver:
    def solver(active: Array, b: Array, pending: Array) -> tuple[Array, Array]:
        def product(d: Array) -> Array:
            return active * (model.hvp(d) + model.penalty.curvature(model.lam) * d)

        rounding = epsilon(b) * largest(b * model.diagonal**-0.5)
        goal = jnp.maximum(model.goal(model.start.x + b / model.diagonal) / 2, rounding)
        goal = jnp.where(pending, goal, jnp.inf)
        return conjugate_gradients(product, model.diagonal, b, goal, limit), 0 * model.lam

    return solver
