"""How far descent is from the optimum, by the stopping rule of `solve`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import Status, Tolerances
from jaxreg.solvers.general import OwnHessian
from jaxreg.solvers.linear import conjugate_gradients
from jaxreg.solvers.local_model import StepRequest
from jaxreg.solvers.scaled import ScaledProblem

# So few steps of conjugate gradients may understate the residual, so it must beat tol by a margin.
_STEPS, _MARGIN = 20, 10


class Endpoint(NamedTuple):
    problem: Problem
    lam: Array  # over the total weight
    theta: Array
    gradient: Array  # of the smooth part of J


def _status(problem: ScaledProblem, near: Array) -> Array:
    status = jnp.where(near, int(Status.CONVERGED), int(Status.MAX_STEPS))
    return jnp.where(problem.finite, status, int(Status.INVALID_INPUT))


def _general_residual(problem: ScaledProblem, thetas: Array, lam: Array, tol: float) -> Array:
    """The size of the step that `solve` would take from each target's theta."""

    def one(lane: tuple[Array, Array, Array]) -> Array:
        target, theta, lam = lane[0], lane[1][None], lane[2][None]
        own = problem.target(target) if problem.n_targets > 1 else problem
        request = StepRequest(
            theta=theta, loss=own.loss(theta), lam=lam, running=lam >= 0, length=1 + 0 * lam,
            damping=None, secant=None, tol=tol,
        )  # fmt: skip
        step = OwnHessian().step(own, request)
        return jnp.maximum(own.residual(step.direction, theta), step.error_floor)

    lanes = jnp.arange(len(thetas)), thetas, jnp.broadcast_to(lam, (len(thetas), 1))
    return jax.lax.map(one, lanes).max()


def status_at(end: Endpoint, with_gram: bool) -> Array:
    """CONVERGED, MAX_STEPS or INVALID_INPUT. Conjugate gradients stand in for a factorization."""
    problem, lam, tol = (
        ScaledProblem.of(end.problem),
        end.lam,
        Tolerances.of(end.lam.dtype, False).tol,
    )
    problem = problem.for_solving(with_gram=True) if with_gram else problem
    scaling, penalty, shape = problem.standardization, problem.penalty, (1, problem.n_targets, -1)
    theta = scaling.to_scaled(end.theta).reshape(shape)
    if not penalty.separable:
        return _status(problem, _general_residual(problem, theta[0], lam, tol) <= tol)
    centred = end.gradient - end.gradient[:, :1] * jnp.pad(scaling.centre, (1, 0))
    slope = penalty.kinks().violation(theta, (centred * scaling.inv_scale).reshape(shape), lam)
    free = problem.live & (penalty.smooth | (slope != 0))
    diagonal = problem.hessian_diagonal(theta) + penalty.curvature(lam)
    diagonal = jnp.maximum(diagonal, jnp.finfo(theta.dtype).tiny ** 0.5)
    # Enough that rounding in the gradient does not pass for a step along a flat direction.
    ridge = penalty.curvature(lam) + 20 * epsilon(theta) / tol * diagonal

    def product(v: Array) -> Array:
        return free * (problem.hvp(theta, v) + ridge * v)

    # A Newton step is at least the diagonal's step over the number of coefficients.
    far = problem.residual(free * slope / diagonal, theta).max() > tol * penalty.size
    enough = jnp.where(far, jnp.full_like(lam, jnp.inf), jnp.zeros_like(lam))
    step = conjugate_gradients(product, diagonal, free * slope, enough, _STEPS)
    near = ~far & (problem.residual(step, theta).max() <= tol / _MARGIN)
    return _status(problem, near)
