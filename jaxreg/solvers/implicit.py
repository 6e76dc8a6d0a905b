"""Derivatives of the optimum by the implicit function theorem, whatever solver found it.

On the active set the gradient g(theta, inputs) is 0, so H dtheta = -dg/dinputs there. Other
coefficients stay at 0, or move with the bound that holds them (Bertrand and others, "Implicit
differentiation for fast hyperparameter selection in non-smooth convex learning", 2022).
"""

from functools import partial

import jax
import jax.numpy as jnp

from jaxreg.linalg.arrays import SQUARE_LIMIT, Array, epsilon
from jaxreg.linalg.products import matmul
from jaxreg.objective.cost import loss_by_autodiff
from jaxreg.objective.penalties import BoundPenalty
from jaxreg.objective.problem import Problem
from jaxreg.solvers.linear import ActiveSystem, conjugate_gradients
from jaxreg.solvers.scaled import ScaledProblem, largest


def _cost_and_gradient(
    scaled: ScaledProblem, theta: Array, problem: Problem, lam: Array
) -> tuple[Array, Array]:
    """J, and a multiple of its gradient, in coordinates that do not move with the problem."""
    rows, scaling = problem.rows, scaled.standardization
    rows = rows.net_of_offset() if problem.family.shift_invariant else rows
    loss, gradient = scaled._replace(rows=rows).sum_blocks(loss_by_autodiff, theta)
    penalty = problem.masked_penalty.reweighted(scaling.inv_scale)
    cost = (loss * scaling.weight + penalty.value(theta, lam).sum()) / rows.weights.sum()
    return cost, gradient + penalty.gradient(theta, lam / scaling.weight)


def _solve_active(
    problem: ScaledProblem, lam: Array, theta: Array, active: Array, b: Array
) -> Array:
    """H^-1 b on the active set, for one lane."""
    ridge, size, eps = problem.penalty.curvature(lam), len(theta), epsilon(theta)
    # With far fewer rows than coefficients, conjugate gradients end in few steps.
    if size <= min(SQUARE_LIMIT, max(4 * problem.rows.y.size, 512)):
        hessian = problem.hessian(theta, 0.0)
        nullspace = hessian.diagonal().mean() * problem.nullspace_matrix(jnp.arange(size))
        hessian += jnp.diag(ridge) + nullspace
        # The jitter picks one solution among dependent columns. A second solve removes its bias.
        system = ActiveSystem.of(hessian, active, jitter=eps**0.75)
        first = system.solve(b)
        return first + system.solve(b - matmul(hessian, first))

    def product(v: Array) -> Array:
        kept = active * v
        image = problem.hvp(theta[None], kept[None])[0] + problem.nullspace_term(kept)
        return jnp.where(active, image + ridge * kept, v)

    diagonal = jnp.where(active, problem.hessian_diagonal(theta[None])[0] + ridge, 1)

    def iterate(_: object, b: Array) -> Array:
        goal = eps**0.75 * largest(b * diagonal**-0.5)
        return conjugate_gradients(product, diagonal, b, goal, limit=10 * size)

    return jax.lax.custom_linear_solve(product, active * b, iterate, symmetric=True)


def _bound_motion(slopes: Array, penalty: BoundPenalty, tangent: BoundPenalty, lam: Array) -> Array:
    """How the slopes that a bound holds move with it."""
    if not penalty.bounded:
        return jnp.zeros_like(slopes)

    def bound(side: int) -> tuple[Array, Array]:
        far = jnp.full_like(slopes, side * jnp.finfo(slopes.dtype).max)
        return jax.jvp(lambda penalty: penalty.clip(far), (penalty,), (tangent,))

    (lower, dlower), (upper, dupper) = bound(-1), bound(1)
    motion = jnp.where(slopes <= lower, dlower, jnp.where(slopes >= upper, dupper, 0))
    return jnp.where((slopes == 0) & (lam * penalty.l1_weights() > 0), 0, motion)


@jax.custom_jvp
def differentiable(theta: Array, cost: Array, problem: Problem, lams: Array) -> tuple[Array, Array]:
    """theta (lams, targets, n + 1) and cost (lams,), as functions of the problem and lams."""
    return theta, cost


Arguments = tuple[Array, Array, Problem, Array]


@differentiable.defjvp
def _differentiable_jvp(
    primals: Arguments, tangents: Arguments
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (_, _, problem, lams), (_, _, dproblem, dlams) = primals, tangents
    thetas, costs = differentiable(*primals)
    scaled = ScaledProblem.of(problem)
    scaling, classes = scaled.standardization, problem.family.n_outputs

    def at_one_lam(args: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        theta, lam, dlam = args
        active = problem.masked_penalty.active(theta, lam) & scaling.live
        forced = _bound_motion(theta[:, 1:], problem.penalty, dproblem.penalty, lam)
        point, push = scaling.to_scaled(theta), jnp.pad(forced, ((0, 0), (1, 0)))
        push *= scaling.live / jnp.where(scaling.live, scaling.inv_scale, 1)
        _, (dcost, dgradient) = jax.jvp(
            partial(_cost_and_gradient, scaled), (point, problem, lam), (push, dproblem, dlam)
        )

        def for_target(lane: tuple[Array, ...]) -> Array:
            one = scaled.target(lane[0]) if scaled.n_targets > 1 else scaled
            return _solve_active(one, lam / scaling.weight, *lane[1:])

        lanes = [a.reshape(scaled.n_targets, -1) for a in (point, active, -dgradient)]
        free = jax.lax.map(for_target, (jnp.arange(scaled.n_targets), *lanes)).reshape(theta.shape)
        dslopes = forced + (free * scaling.inv_scale)[:, 1:]
        dintercept = free[:, :1] - matmul(dslopes, scaling.centre[:, None])
        if classes > 1:  # their intercepts sum to 0
            dintercept -= dintercept.mean()
        return jnp.concatenate([dintercept, dslopes], axis=1), dcost

    return (thetas, costs), jax.lax.map(at_one_lam, (thetas, lams, dlams))
