"""Ways to hold the Hessian, each of which turns gradients into Newton steps.

A stored Hessian is built at one lane, the anchor. The others share it, rescaled by their mean
curvature.
"""

from typing import NamedTuple, Protocol, Self

import jax.numpy as jnp

from jaxreg.linalg.arrays import SQUARE_LIMIT, Array
from jaxreg.linalg.dense import diagonal_of
from jaxreg.linalg.pencil import Pencil
from jaxreg.linalg.products import matmul
from jaxreg.solvers.control import choose, lazy_cond
from jaxreg.solvers.general import OwnHessian
from jaxreg.solvers.local_model import (
    Step,
    StepRequest,
    by_cholesky,
    by_conjugate_gradients,
    gap_noise,
    quadratic_model,
    with_secant,
)
from jaxreg.solvers.scaled import ScaledProblem
from jaxreg.solvers.subproblem import Point, minimize
from jaxreg.solvers.whitening import TRUSTED_SHARE, Factorization, factorize
from jaxreg.solvers.working_set import capacity, is_crowded, missed, select

# Up to this size a Cholesky factor costs less than the proximal steps that could avoid it.
_SMALL = 96
# Conjugate gradients: one long run for a smooth penalty, or short ones as the active set changes.
_LONG_RUN, _SHORT_RUN = 2000, 100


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
        gradient = loss.gradient + problem.penalty.gradient(theta, lam)
        step = with_secant(lambda g: factors.step(theta, g, divisors), gradient, request.secant)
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
    working_set: Array | None
    lam: Array
    mean_curvature: Array

    def rebuilt(
        self, problem: ScaledProblem, request: StepRequest, anchor: Array
    ) -> "DenseHessian":
        theta, loss, lam, running = request.theta, request.loss, request.lam, request.running
        index, curvature = self.working_set, loss.mean_curvature[anchor, 0]
        if index is not None:
            index = select(problem, Point(theta, loss.gradient), lam, running, anchor, len(index))
        nullspace = problem.nullspace_matrix(index)
        matrix = problem.hessian(theta[anchor], request.damping, index) + curvature * nullspace
        return DenseHessian(matrix, working_set=index, lam=lam[anchor, 0], mean_curvature=curvature)

    def step(self, problem: ScaledProblem, request: StepRequest) -> Step:
        index = self.working_set
        if index is None:
            return self._step_among(slice(None), problem, request)
        point = Point(x=request.theta, gradient=request.loss.gradient)
        crowded = request.running & is_crowded(problem, point, request.lam, index)
        uncrowded = request._replace(running=request.running & ~crowded)
        step = self._step_among(index, problem, uncrowded)
        complete = ~missed(problem, point, request.lam, index)
        step = step._replace(trusted=step.trusted & complete, exact=step.exact & complete)

        def without_matrix() -> Step:
            free = MatrixFreeHessian().step(problem, request._replace(running=crowded))
            return choose(crowded, free, step)._replace(singular=step.singular)

        return lazy_cond(jnp.any(crowded), without_matrix, step)

    def _step_among(
        self, index: Array | slice, problem: ScaledProblem, request: StepRequest
    ) -> Step:
        size, ratio = len(self.matrix), request.loss.mean_curvature / self.mean_curvature

        def hvp(d: Array) -> Array:
            return ratio * matmul(d, self.matrix)

        model = quadratic_model(problem, request, hvp, ratio * diagonal_of(self.matrix), index)
        x, error = minimize(
            model,
            by_cholesky(model, self.matrix, ratio, 10 * gap_noise(problem, request)),
            fista_steps=16 if size <= _SMALL else size // 2,
            newton_steps=size,
            always=request.running & (size <= _SMALL),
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
        model = quadratic_model(problem, request, hvp, diagonal, slice(None))
        running, no = request.running, jnp.array(False)
        if problem.penalty.smooth:
            solver = by_conjugate_gradients(model, _LONG_RUN)
            step, _ = solver(problem.live, -model.violation(model.start), running)
            error = model.unsolved(model.at(theta + step)).astype(step.dtype)
        else:
            solver = by_conjugate_gradients(model, _SHORT_RUN)
            x, error = minimize(model, solver, fista_steps=32, newton_steps=3, always=no)
            step = x - theta
        return Step(direction=step, trusted=running, exact=running, error_floor=error, singular=no)


def blank_hessian(problem: ScaledProblem) -> Hessian:
    """The kind that suits the problem, before it has been built."""
    if not problem.penalty.separable:
        return OwnHessian()
    size = capacity(problem)
    if size > SQUARE_LIMIT:
        return MatrixFreeHessian()
    matrix = jnp.zeros((size, size), problem.dtype)
    zero = matrix[0, 0]
    if problem.penalty.smooth:
        pencil = Pencil(basis=matrix, spectrum=matrix[0], lam=zero)
        factors = Factorization(pencil, projector=matrix, singular=jnp.array(False))
        return PencilHessian(factors, mean_curvature=zero)
    index = jnp.arange(size, dtype=jnp.int32) if size < problem.penalty.size else None
    return DenseHessian(matrix, working_set=index, lam=zero, mean_curvature=zero)
