"""Three ways to hold the Hessian, each of which turns gradients into Newton steps.

A stored Hessian is built at one lane, the anchor. The others share it, rescaled by their mean
curvature.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.linalg.arrays import SQUARE_LIMIT, Array, epsilon
from jaxreg.linalg.pencil import Pencil
from jaxreg.linalg.products import matmul
from jaxreg.solvers.control import choose, lazy_cond
from jaxreg.solvers.linear import ActiveSystem, conjugate_gradients
from jaxreg.solvers.scaled import Loss, ScaledProblem, largest
from jaxreg.solvers.subproblem import Point, Subproblem, minimize
from jaxreg.solvers.whitening import TRUSTED_SHARE, Factorization, factorize
from jaxreg.solvers.working_set import capacity, is_crowded, missed, select

# Up to this size a Cholesky factor costs less than the proximal steps that could avoid it.
_SMALL = 96
# Far from the optimum, the model deserves only this relative accuracy.
_FORCING = 0.02
# Near it, the gap must be this share of the tolerance, which leaves room for bad conditioning.
_MARGIN = 1e-4
# Conjugate gradients: one long run for a smooth penalty, or short ones as the active set changes.
_LONG_RUN, _SHORT_RUN = 2000, 100


class StepRequest(NamedTuple):
    theta: Array
    loss: Loss
    lam: Array
    running: Array
    length: Array  # the share of a step that the line search allows
    damping: Array  # one number for all lanes
    tol: Array | float


class Step(NamedTuple):
    direction: Array
    trusted: Array  # whether its size may be taken for the error
    exact: Array  # whether a Hessian built at this lane would give the same step
    error_floor: Array  # an error that the step cannot show
    singular: Array


class Hessian(Protocol):
    def rebuilt(self, problem: ScaledProblem, request: StepRequest, anchor: Array) -> Self: ...

    def step(self, problem: ScaledProblem, request: StepRequest) -> Step: ...


class PencilHessian(NamedTuple):
    """For a smooth penalty. A step is two matrix products, at any lam."""

    factors: Factorization
    mean_curvature: Array

    def rebuilt(
        self, problem: ScaledProblem, request: StepRequest, anchor: Array
    ) -> "PencilHessian":
        theta, lam = request.theta[anchor], request.lam[anchor, 0]
        curvature, many = request.loss.mean_curvature[anchor, 0], len(request.lam) > 1
        factors = factorize(problem, theta, lam, curvature, request.damping, many)
        return PencilHessian(factors=factors, mean_curvature=curvature)

    def step(self, problem: ScaledProblem, request: StepRequest) -> Step:
        factors, theta, loss, lam = self.factors, request.theta, request.loss, request.lam
        divisors = factors.pencil.divisors(lam, loss.mean_curvature / self.mean_curvature)
        step = factors.step(theta, loss.gradient + problem.penalty.gradient(theta, lam), divisors)
        return Step(
            direction=jnp.where(factors.reaches(lam) & problem.live, step, 0),
            trusted=factors.serves(lam),
            exact=factors.serves(lam) & problem.family.quadratic,
            error_floor=jnp.zeros_like(lam),
            singular=factors.singular,
        )


class DenseHessian(NamedTuple):
    """For L1 or bounds. A matrix, among all coefficients or those of a working set."""

    matrix: Array
    index: Array | None
    lam: Array
    mean_curvature: Array

    def rebuilt(
        self, problem: ScaledProblem, request: StepRequest, anchor: Array
    ) -> "DenseHessian":
        theta, loss, lam, running = request.theta, request.loss, request.lam, request.running
        index, curvature = self.index, loss.mean_curvature[anchor, 0]
        if index is not None:
            index = select(problem, Point(theta, loss.gradient), lam, running, anchor, len(index))
        nullspace = problem.nullspace_matrix(jnp.arange(len(theta[0])) if index is None else index)
        matrix = problem.hessian(theta[anchor], request.damping, index) + curvature * nullspace
        return DenseHessian(matrix, index=index, lam=lam[anchor, 0], mean_curvature=curvature)

    def step(self, problem: ScaledProblem, request: StepRequest) -> Step:
        if self.index is None:
            return self._step(problem, request, slice(None))
        # A support that outgrows the working set goes on without a matrix.
        crowded = request.running & is_crowded(problem, request.theta, request.lam, len(self.index))
        step = self._step(problem, request._replace(running=request.running & ~crowded), self.index)
        complete = ~missed(
            problem, Point(request.theta, request.loss.gradient), request.lam, self.index
        )
        step = step._replace(trusted=step.trusted & complete, exact=step.exact & complete)

        def matrix_free() -> Step:
            free = MatrixFreeHessian().step(problem, request._replace(running=crowded))
            return choose(crowded, free, step)._replace(singular=step.singular)

        return lazy_cond(crowded.any(), matrix_free, step)

    def _step(self, problem: ScaledProblem, request: StepRequest, index: Array | slice) -> Step:
        size, ratio = len(self.matrix), request.loss.mean_curvature / self.mean_curvature
        diagonal, noise = ratio * self.matrix.diagonal(), 10 * _noise(problem, request)
        model = _model(problem, request, lambda d: ratio * matmul(d, self.matrix), diagonal, index)
        jitter = 2 * (10 + size) * epsilon(ratio)  # the rounding in a Cholesky factor

        def solve_lane(active: Array, b: Array, lane: Array) -> tuple[Array, Array]:
            eye = jnp.eye(size, dtype=bool)
            matrix = jnp.where(eye, model.diagonal[lane], ratio[lane] * self.matrix)
            system = ActiveSystem.of(matrix, active, jitter)
            return jnp.nan_to_num(system.solve(b, noise[lane])), system.error()[None]

        def solver(active: Array, b: Array, pending: Array) -> tuple[Array, Array]:
            def if_pending(lane: Array) -> tuple[Array, Array]:
                skipped = 0 * b[lane], 0 * ratio[lane]
                return lazy_cond(
                    pending[lane, 0], lambda: solve_lane(active[lane], b[lane], lane), skipped
                )

            return jax.lax.map(if_pending, jnp.arange(len(b)))

        small = size <= _SMALL
        x, error = minimize(
            model, solver, 16 if small else size // 2, size, request.running & small
        )
        trusted = problem.family.quadratic | (request.lam >= self.lam * TRUSTED_SHARE)
        return Step(
            direction=jnp.zeros_like(request.theta).at[:, index].set(x - model.start.x),
            trusted=trusted,
            exact=trusted & problem.family.quadratic,
            error_floor=error,
            singular=jnp.array(False),
        )


class MatrixFreeHessian(NamedTuple):
    """For too many coefficients to square. Each lane's own Hessian, by products with the rows."""

    def rebuilt(
        self, problem: ScaledProblem, request: StepRequest, anchor: Array
    ) -> "MatrixFreeHessian":
        return self

    def step(self, problem: ScaledProblem, request: StepRequest) -> Step:
        theta, damping, curvature = request.theta, request.damping, request.loss.mean_curvature

        def hvp(d: Array) -> Array:
            return problem.hvp(theta, d, damping) + curvature * problem.nullspace_term(d)

        diagonal = problem.hessian_diagonal(theta, damping) + curvature * ~problem.live
        model, smooth = _model(problem, request, hvp, diagonal, slice(None)), problem.penalty.smooth

        def solver(active: Array, b: Array, pending: Array) -> tuple[Array, Array]:
            def product(d: Array) -> Array:
                return active * (hvp(d) + problem.penalty.curvature(request.lam) * d)

            goal = jnp.maximum(
                model.goal(theta + b / model.diagonal),
                epsilon(b) * largest(b * model.diagonal**-0.5),
            )
            goal, limit = jnp.where(pending, goal / 2, jnp.inf), _LONG_RUN if smooth else _SHORT_RUN
            return conjugate_gradients(product, model.diagonal, b, goal, limit), 0 * curvature

        no = jnp.array(False)
        if smooth:
            step, _ = solver(problem.live, -model.violation(model.start), request.running)
            error = model.unsolved(model.at(theta + step)).astype(step.dtype)
        else:
            x, error = minimize(model, solver, fista_steps=32, newton_steps=3, always=no)
            step = x - theta
        return Step(
            step, trusted=request.running, exact=request.running, error_floor=error, singular=no
        )


def _noise(problem: ScaledProblem, request: StepRequest) -> Array:
    """float64's rounding in a gap. float32 must show its own as a residual, and not hide it."""
    size = problem.unit + abs(request.theta).sum(-1, keepdims=True)
    return 4 * float(np.finfo(float).eps) * request.loss.mean_curvature**0.5 * size


def _model(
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
        radius = jnp.maximum(scale[:, index], problem.unit) * jnp.maximum(request.length, 1 / 64)
        penalty = penalty.confined(start.x - radius, start.x + radius)
    diagonal = jnp.maximum(diagonal, epsilon(diagonal) * curvature) + penalty.curvature(request.lam)
    tolerated = request.tol * scale.min(-1, keepdims=True)
    tight = jnp.maximum(_noise(problem, request), _MARGIN * tolerated * curvature**0.5)
    first_gap = largest(penalty.violation(*start, request.lam) * diagonal**-0.5)

    def goal(x: Array) -> Array:
        far = (largest(x - start.x) > tolerated) & (not family.quadratic)
        return jnp.where(request.running, jnp.maximum(tight, _FORCING * first_gap * far), jnp.inf)

    return Subproblem(
        start=start, hvp=hvp, diagonal=diagonal, penalty=penalty, lam=request.lam, goal=goal
    )


def blank_hessian(problem: ScaledProblem) -> Hessian:
    """The kind that suits the problem, before it has been built."""
    size = capacity(problem)
    if size > SQUARE_LIMIT:
        return MatrixFreeHessian()
    matrix = jnp.zeros((size, size), problem.rows.y.dtype)
    zero = matrix[0, 0]
    if problem.penalty.smooth:
        pencil = Pencil(basis=matrix, spectrum=matrix[0], lam=zero)
        factors = Factorization(pencil, projector=matrix, singular=jnp.array(False))
        return PencilHessian(factors, mean_curvature=zero)
    index = jnp.arange(size, dtype=jnp.int32) if size < problem.penalty.size else None
    return DenseHessian(matrix, index=index, lam=zero, mean_curvature=zero)
