"""Derivatives of the optimum by the implicit function theorem, whatever solver found it.

On the active set the gradient g(theta, inputs) is 0, so H dtheta = -dg/dinputs there. Other
coefficients stay at 0, or move with the bound that holds them (Bertrand and others, "Implicit
differentiation for fast hyperparameter selection in non-smooth convex learning", 2022).
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from jaxreg.design.block import Block
from jaxreg.design.scaled_rows import ScaledRows, sum_blocks
from jaxreg.design.standardization import Standardization
from jaxreg.linalg import lapack
from jaxreg.linalg.arrays import SQUARE_LIMIT, Array, epsilon
from jaxreg.linalg.dense import diagonal_of
from jaxreg.linalg.lanes import map_lanes
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import room_for
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.families.guarded import Guarded
from jaxreg.objective.penalties import BoundPenalty
from jaxreg.objective.problem import Problem
from jaxreg.solvers.general import with_jitter
from jaxreg.solvers.linear import ActiveSystem, conjugate_gradients
from jaxreg.solvers.scaled import ScaledProblem, fitted_rows, largest


def _losses_and_gradients(block: Block, family: BaseFamily, thetas: Array) -> tuple[Array, Array]:
    family = Guarded(family, block.weights)

    def one(theta: Array) -> tuple[Array, Array]:
        eta, w = block.predictor(theta), block.weights
        loss = matmul(family.loss(eta, block.y).T, w).sum()
        return loss, block.X.rmatvec(w[:, None] * family.gradient(eta, block.y))

    return jax.vmap(one)(thetas)


def _conditions(
    scaling: Standardization, thetas: Array, problem: Problem, lam: Array
) -> tuple[Array, Array]:
    """Each J, and its gradient, in coordinates that do not move with the problem."""
    source, outputs = ScaledRows(fitted_rows(problem), scaling), thetas[..., 0].size
    loss, gradient = sum_blocks(
        _losses_and_gradients, source, problem.family, thetas, outputs=outputs
    )
    penalty = problem.masked_penalty.reweighted(scaling.inv_scale)
    weight = problem.rows.weights.sum()
    share, lam = scaling.weight / weight, lam / weight
    cost = loss * share + penalty.value(thetas, lam).sum(-1)
    return cost, penalty.condition(thetas, gradient * share, lam)


def _is_factored(problem: Problem) -> bool:
    """With far fewer rows than coefficients, conjugate gradients end in few steps."""
    m, n = problem.rows.shape
    classes = problem.rows.y.shape[1] if problem.penalty.joint else problem.family.n_outputs
    small = (n + 1) * classes <= min(SQUARE_LIMIT, max(4 * m * classes, 512))
    return problem.penalty.known_by_prox or small


def _by_cholesky(
    problem: ScaledProblem, lam: Array, theta: Array, active: Array, b: Array
) -> Array:
    """H^-1 b on the active set, for one lane."""
    hessian = problem.hessian(theta, None)
    if problem.family.n_outputs > 1:
        hessian += diagonal_of(hessian).mean() * problem.nullspace_matrix()
    if problem.penalty.known_by_prox:
        gradient = problem.loss(theta[None]).gradient[0]
        hessian = with_jitter(hessian + jnp.diag(~problem.live))
        jacobian = problem.penalty.condition_jacobian(theta, gradient, hessian, lam)
        return jax.lax.custom_linear_solve(
            partial(matmul, jacobian),
            b,
            solve=lambda _, b: lapack.solve(jacobian, b),
            transpose_solve=lambda _, b: lapack.solve(jacobian.T, b),
        )
    hessian += problem.penalty.hessian(theta, lam)
    fixed = jax.lax.stop_gradient(hessian)
    system = ActiveSystem.of(fixed, diagonal_of(fixed), active, jitter=epsilon(b) ** 0.75)

    def by_factor(product: Callable[[Array], Array], b: Array) -> Array:
        """The jitter picks one solution among dependent columns. Solving again removes its bias."""
        first = system.solve(b)
        return first + system.solve(b - product(first))

    return jax.lax.custom_linear_solve(partial(matmul, hessian), b, by_factor, symmetric=True)


def _by_products(
    problem: ScaledProblem, lam: Array, theta: Array, active: Array, b: Array
) -> Array:
    """The same, by conjugate gradients."""
    bend = problem.penalty.hessian_operator(theta, lam)
    diagonal = problem.hessian_diagonal(theta[None])[0] + problem.penalty.curvature(lam)
    active &= diagonal > 0
    diagonal = jnp.where(active, diagonal, 1)

    def product(v: Array) -> Array:
        kept = active * v
        image = problem.hvp(theta[None], kept[None])[0] + problem.nullspace_term(kept)
        return jnp.where(active, image + bend(kept), v)

    def iterate(_: object, b: Array) -> Array:
        goal = epsilon(b) ** 0.75 * largest(b * diagonal**-0.5)
        return conjugate_gradients(product, diagonal, b, goal, limit=10 * len(theta))

    return jax.lax.custom_linear_solve(product, active * b, iterate, symmetric=True)


def _solve_active(
    problem: Problem, scaled: ScaledProblem, lam: Array, thetas: Array, active: Array, b: Array
) -> Array:
    """H^-1 b for each lam and target."""
    factored, targets, size = _is_factored(problem), scaled.n_targets, scaled.penalty.size
    scaled = scaled.for_solving(with_gram=factored and problem.family.quadratic)

    def one(lane: tuple[Array, ...]) -> Array:
        own = scaled.target(lane[0]) if targets > 1 else scaled
        return (_by_cholesky if factored else _by_products)(own, *lane[1:])

    lanes = (
        jnp.tile(jnp.arange(targets), len(lam)),
        jnp.broadcast_to(lam, (len(lam), targets, 1)).ravel(),
        *(a.reshape(-1, size) for a in (thetas, active, b)),
    )
    rows = 0 if scaled.gram is not None else problem.rows.shape[0]
    numbers = 4 * (size * (size + rows) if factored else size + rows * problem.family.n_outputs)
    return map_lanes(one, lanes, room_for(numbers, b.dtype)).reshape(b.shape)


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
def differentiable(theta: Array, cost: Array, problem: Problem, lam: Array) -> tuple[Array, Array]:
    """theta (lams, targets, n + 1) and cost (lams,), as functions of the problem and lam."""
    return theta, cost


Arguments = tuple[Array, Array, Problem, Array]


@differentiable.defjvp
def _differentiable_jvp(
    primals: Arguments, tangents: Arguments
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (_, _, problem, lam), (_, _, dproblem, dlam) = primals, tangents
    thetas, costs = differentiable(*primals)
    # A constant column's coefficient is 0, but would not stay so if X moved.
    scaled = ScaledProblem.of(problem)
    scaling = scaled.standardization.revived()
    scaled = scaled.rescaled(problem, scaling)

    forced = _bound_motion(thetas[..., 1:], problem.penalty, dproblem.penalty, lam)
    point = scaling.to_scaled(thetas)
    push = jnp.pad(forced / scaling.inv_scale[1:], ((0, 0), (0, 0), (1, 0)))
    _, (dcost, dgradient) = jax.jvp(
        partial(_conditions, scaling), (point, problem, lam), (push, dproblem, dlam)
    )

    active = problem.masked_penalty.active(thetas, lam) & scaling.live
    free = _solve_active(problem, scaled, lam / scaling.weight, point, active, -dgradient)
    dslopes = forced + (free * scaling.inv_scale)[..., 1:]
    dintercept = free[..., :1] - matmul(dslopes, scaling.centre[:, None])
    if problem.family.n_outputs > 1:  # their intercepts sum to 0
        dintercept -= dintercept.mean(1, keepdims=True)
    return (thetas, costs), (jnp.concatenate([dintercept, dslopes], axis=-1), dcost)
