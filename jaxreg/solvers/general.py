"""Newton steps for one lane under a general penalty, from its own Hessian."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxreg.linalg import lapack
from jaxreg.linalg.arrays import SQUARE_LIMIT, Array, epsilon
from jaxreg.linalg.dense import diagonal_of
from jaxreg.linalg.products import matmul
from jaxreg.objective.local_model import LocalModel, Point, minimize
from jaxreg.objective.penalties import GeneralPenalty
from jaxreg.solvers.control import choose
from jaxreg.solvers.linear import ActiveSystem, conjugate_gradients
from jaxreg.solvers.local_model import Step, StepRequest, gap_noise
from jaxreg.solvers.scaled import ScaledProblem, largest

_MOST_FACTORED = 512  # where the penalty selects; a factor takes no advantage of the zeros
_LONG_RUN = 1000  # of conjugate gradients
_REDUCTION = 1e-4  # in their remainder
_MARGIN = 0.1  # the model is solved to this share of the tolerance


def is_factored(problem: ScaledProblem) -> bool:
    penalty = problem.penalty
    if penalty.known_by_prox and penalty.size > SQUARE_LIMIT:
        raise ValueError(
            f"A Penalty with a prox serves up to {SQUARE_LIMIT:,} coefficients; this model has "
            f"{penalty.size:,}. Use a built-in penalty, or fewer columns."
        )
    return penalty.size <= (_MOST_FACTORED if penalty.selects else SQUARE_LIMIT)


def with_jitter(hessian: Array) -> Array:
    """So that an LU factorization can cross a flat direction."""
    return hessian + jnp.diag(epsilon(hessian) ** 0.75 * diagonal_of(hessian).clip(1e-3))


class _Factored(NamedTuple):
    penalty: GeneralPenalty
    hessian: Array
    live: Array
    lam: Array
    noise: Array

    def times(self, v: Array) -> Array:
        return matmul(v, self.hessian)

    def system(self, x: Array, active: Array) -> ActiveSystem:
        jitter = 2 * (10 + len(x)) * epsilon(x)
        whole = self.hessian + self.penalty.hessian(x, self.lam)
        system = ActiveSystem.of(whole, diagonal_of(whole), active, jitter)
        if self.penalty.convex:
            return system
        # Where the model curves down, the step takes the penalty to be linear.
        plain = ActiveSystem.of(self.hessian, diagonal_of(self.hessian), active, jitter)
        sound = jnp.isfinite(system.pivots).all() & ((diagonal_of(whole) > 0) | ~active).all()
        return choose(sound, system, plain)

    def __call__(self, point: Point, active: Array, rhs: Array) -> tuple[Array, Array]:
        x, gradient, zero = point.x[0], point.gradient[0], 0 * rhs[:, :1]
        if self.penalty.known_by_prox:
            matrix = self.penalty.condition_jacobian(
                x, gradient, with_jitter(self.hessian), self.lam
            )
            return lapack.solve(matrix, rhs[0])[None], zero
        system = self.system(x, active[0] & self.live)
        return jnp.nan_to_num(system.solve(rhs[0], self.noise))[None], zero + system.error()


class _MatrixFree(NamedTuple):
    penalty: GeneralPenalty
    problem: ScaledProblem
    request: StepRequest
    diagonal: Array

    def times(self, v: Array) -> Array:
        problem, request = self.problem, self.request
        pin = request.loss.mean_curvature * problem.nullspace_term(v)
        return problem.hvp(request.theta, v, request.damping) + pin

    def __call__(self, point: Point, active: Array, rhs: Array) -> tuple[Array, Array]:
        lam, noise = self.request.lam, gap_noise(self.problem, self.request)
        bend = self.penalty.hessian_operator(point.x, lam)
        diagonal = self.diagonal + self.penalty.hessian_diagonal(point.x, lam)

        def product(v: Array) -> Array:
            return active * (self.times(v) + bend(v))

        first = largest(rhs * diagonal**-0.5)
        goal = jnp.maximum(max(_REDUCTION, 100 * epsilon(rhs)) * first, noise)
        step = conjugate_gradients(product, diagonal, rhs, goal, _LONG_RUN)
        failed = largest((rhs - product(step)) * diagonal**-0.5) > 10 * goal
        return step, failed.astype(step.dtype)


class OwnHessian(NamedTuple):
    def rebuilt(self, problem: ScaledProblem, request: StepRequest, anchor: Array) -> "OwnHessian":
        return self

    def step(self, problem: ScaledProblem, request: StepRequest) -> Step:
        penalty, theta, curvature = problem.penalty, request.theta, request.loss.mean_curvature
        assert isinstance(penalty, GeneralPenalty)
        penalty, slope = penalty.for_step(theta, request.lam, request.length.min() < 1)
        diagonal = problem.hessian_diagonal(theta, request.damping) + curvature * ~problem.live
        diagonal, singular = jnp.maximum(diagonal, epsilon(theta) * curvature), jnp.array(False)
        solver: _Factored | _MatrixFree = _MatrixFree(penalty, problem, request, diagonal)
        if is_factored(problem):
            hessian = (
                problem.hessian(theta[0], request.damping) + curvature * problem.nullspace_matrix()
            )
            noise = 10 * gap_noise(problem, request)[0]
            solver = _Factored(penalty, hessian, problem.live, request.lam[0], noise)
            if not penalty.has_kinks:
                singular = jnp.any(solver.system(theta[0], problem.live).dependent)
        model = LocalModel(
            start=Point(x=theta, gradient=request.loss.gradient + slope),
            times=solver.times,
            diagonal=diagonal,
            solve=solver,
            penalty=penalty,
            lam=request.lam,
            error_scale=problem.error_scale(theta),
            tol=_MARGIN * request.tol,
        )
        x, error = minimize(model)
        running = request.running
        return Step(x - theta, trusted=running, exact=running, error_floor=error, singular=singular)
