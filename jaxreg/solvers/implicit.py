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
from jaxreg.design.scaled_rows import ScaledRows
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import SQUARE_LIMIT, Array, Operator
from jaxreg.linalg.batching import map_in_chunks
from jaxreg.linalg.cholesky import Factors
from jaxreg.linalg.dense import diagonal_of
from jaxreg.linalg.modes import in_standard_modes
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import room_for
from jaxreg.newton.derivatives import Response, as_columns, predictor
from jaxreg.newton.methods import hessian_by_products
from jaxreg.newton.problem import ScaledData, ScaledProblem
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.families.guarded import Guarded
from jaxreg.objective.penalties.elastic import PenaltyTerm, least_norm
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import Tolerances
from jaxreg.solvers import dual
from jaxreg.solvers.routes import is_wide
from jaxreg.solvers.scaling import fitted_rows, for_solving, scaled

# With more coefficients than this, and far fewer rows, conjugate gradients are quick.
_ALWAYS_FACTORED = 512


def _losses_and_gradients(block: Block, family: BaseFamily, thetas: Array) -> tuple[Array, Array]:
    """Unlike a solver's, these have a derivative in a weight of 0."""
    family, w = Guarded(family, block.weights), block.weights
    eta = predictor(block, Response(family, target=None, spread=1.0), thetas)
    gradient = block.X.rmatvec(as_columns(w[:, None] * family.gradient(eta, block.y)))
    return matmul(w, family.loss(eta, block.y)).sum(1), gradient.reshape(thetas.shape)


def _conditions(
    scaling: Standardization, thetas: Array, problem: Problem, lam: Array
) -> tuple[Array, Array]:
    """Each J, and what is 0 for its active coefficients, in coordinates that do not move."""
    rows, outputs = ScaledRows(fitted_rows(problem), scaling), thetas[..., 0].size
    loss, gradient = rows.sum(_losses_and_gradients, problem.family, thetas, outputs=outputs)
    penalty, weight = (
        problem.masked_penalty.reweighted(scaling.inv_scale),
        problem.rows.weights.sum(),
    )
    share, lam = scaling.weight / weight, lam / weight
    cost = loss * share + penalty.value(thetas, lam).sum(-1)
    if penalty.traits.known_by_prox:
        return cost, penalty.violation(thetas, gradient * share, lam)
    return cost, gradient * share + penalty.gradient(thetas, lam)


def _by_cholesky(problem: ScaledProblem, theta: Array, active: Array, b: Array) -> Array:
    """H^-1 b on the active set, for each row of b and a single fit's H."""
    _, gradient, hessians = problem.loss.evaluate(theta, 0 * problem.lam)
    assert hessians is not None
    curvature, system = (
        problem.penalty.curvature(theta, gradient, problem.lam),
        problem.pinned(hessians),
    )
    if curvature.jacobians is not None:
        jitter = problem.eps**0.75 * diagonal_of(system[0]).clip(1e-3) + ~problem.live[0]
        [jacobian] = curvature.jacobians(system + jnp.diag(jitter))
        times = partial(matmul, b=jacobian.T)
        return dual.linear_solver(times, b)(times, b)
    system += (
        jnp.diag(curvature.diagonal[0]) if curvature.matrices is None else curvature.matrices()
    )
    fixed = jax.lax.stop_gradient(system)
    diagonal = diagonal_of(fixed)
    factors = Factors.of(fixed, diagonal, active & (diagonal > 0), problem.eps**0.75)
    inverse = jax.vmap(lambda row: factors.solve(row[None])[0])

    def by_factor(times: Operator, b: Array) -> Array:
        """The jitter picks one solution among dependent columns. Solving again removes its bias."""
        first = inverse(b)
        return first + inverse(b - times(first))

    return jax.lax.custom_linear_solve(lambda x: matmul(x, system[0]), b, by_factor, symmetric=True)


def _by_products(problem: ScaledProblem, theta: Array, active: Array, b: Array) -> Array:
    """The same, by conjugate gradients."""
    times, inverse = hessian_by_products(problem, theta, active, accuracy=problem.eps**0.75)
    return jax.lax.custom_linear_solve(times, active * b, lambda _, b: inverse(b), symmetric=True)


def _for_each_fit(
    function: Callable[..., Array], data: ScaledData, numbers: int, lam: Array, *arrays: Array
) -> Array:
    """`function(target, lam, *parts)`, holding so many numbers, for arrays shaped as theta."""
    count, targets = len(lam), data.problems
    fits = (
        jnp.tile(jnp.arange(targets), count),
        jnp.broadcast_to(lam, (count, targets, 1)).ravel(),
        *(a.reshape(count * targets, 1, -1) for a in arrays),
    )
    found = map_in_chunks(lambda fit: function(*fit), fits, room_for(numbers, lam.dtype))
    return found.reshape(arrays[0].shape)


def _solve_active(
    data: ScaledData, m: int, lam: Array, thetas: Array, active: Array, b: Array
) -> Array:
    """H^-1 b for each lam and target."""
    size, traits = data.classes * thetas.shape[-1], data.penalty.traits
    factored = size <= min(SQUARE_LIMIT, max(4 * m * data.classes, _ALWAYS_FACTORED))
    factored |= traits.known_by_prox
    data = for_solving(data, with_gram=factored and data.family.quadratic)
    numbers = (
        4 * size * (size + m * (data.gram is None)) if factored else 4 * (size + m * data.classes)
    )
    if data.gram is not None and traits.ridge and lam.shape[1] == 1:  # the targets share a Hessian

        def all_targets(fit: tuple[Array, Array, Array]) -> Array:
            return _by_cholesky(
                data.problem().at(fit[0]), fit[1][:1], data.scaling.live[None], fit[2]
            )

        return map_in_chunks(all_targets, (lam, thetas, b), room_for(numbers, b.dtype))

    def one(target: Array, lam: Array, *parts: Array) -> Array:
        return (_by_cholesky if factored else _by_products)(data.problem(target).at(lam), *parts)

    return _for_each_fit(one, data, numbers, lam, thetas, active, b)


def _by_multipliers(data: ScaledData, thetas: Array, problem: Problem, lam: Array) -> Array:
    """A wide ridge's optima, as functions of the problem and lam."""
    scaling, block = data.scaling, ScaledRows(fitted_rows(problem), data.scaling).as_block()
    ridge = least_norm(problem.penalty).with_intercept().reweighted(scaling.inv_scale).l2
    lam = jnp.where(problem.penalty.penalized.any(), lam, 0) / scaling.weight

    def one(target: Array, lam: Array, theta: Array) -> Array:
        column = Response(problem.family, target, spread=1.0).column
        own = block._replace(y=column(block.y), offset=jax.tree.map(column, block.offset))
        theta = theta.reshape(data.classes, -1)
        system = dual.DualSystem.at(own, problem.family, ridge, scaling.inv_scale, lam, theta)
        return system.coefficients(system.root)

    if problem.family.quadratic and len(lam) == lam.size == 1:  # the targets share a system
        each = jax.vmap(one, (0, None, 0))
        return each(jnp.arange(data.problems), lam.reshape(()), thetas[0]).reshape(thetas.shape)
    numbers = 4 * (2 * len(block.y) * data.classes) ** 2 + thetas.shape[-1] * data.classes
    return _for_each_fit(one, data, numbers, lam, thetas)


def _bound_motion(slopes: Array, penalty: PenaltyTerm, tangent: PenaltyTerm, lam: Array) -> Array:
    """How the slopes that a bound holds move with it."""
    if penalty.bounds is None or tangent.bounds is None:
        return jnp.zeros_like(slopes)
    (lower, upper), (dlower, dupper) = penalty.bounds, tangent.bounds
    motion = jnp.where(slopes <= lower, dlower, jnp.where(slopes >= upper, dupper, 0))
    return jnp.where((slopes == 0) & (lam * penalty.kink > 0), 0, motion)


@jax.custom_jvp
def differentiable(theta: Array, cost: Array, problem: Problem, lam: Array) -> tuple[Array, Array]:
    """theta (lams, targets, n + 1) and cost (lams,), as functions of the problem and lam."""
    return theta, cost


Arguments = tuple[Array, Array, Problem, Array]


@differentiable.defjvp
@in_standard_modes
def _differentiable_jvp(
    primals: Arguments, tangents: Arguments
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (_, _, problem, lam), (_, _, dproblem, dlam) = primals, tangents
    thetas, costs = differentiable(*primals)
    # A constant column's coefficient is 0, but would not stay so if X moved.
    data, _ = scaled(problem, Tolerances.of(lam.dtype, path=False), revive=True)
    scaling, m = data.scaling, problem.rows.shape[0]
    forced = _bound_motion(thetas[..., 1:], problem.penalty, dproblem.penalty, lam)
    point = scaling.to_scaled(thetas)
    push = jnp.pad(forced / scaling.inv_scale[1:], ((0, 0), (0, 0), (1, 0)))
    _, (dcost, dgradient) = jax.jvp(
        partial(_conditions, scaling), (point, problem, lam), (push, dproblem, dlam)
    )
    if problem.penalty.traits.ridge and is_wide(problem):
        _, free = jax.jvp(partial(_by_multipliers, data, point), (problem, lam), (dproblem, dlam))
    else:
        active = problem.masked_penalty.active(thetas, lam) & scaling.live
        free = _solve_active(data, m, lam / scaling.weight, point, active, -dgradient)
    dslopes = forced + (free * scaling.inv_scale)[..., 1:]
    dintercept = free[..., :1] * scaling.inv_scale[0] - matmul(dslopes, scaling.centre[:, None])
    if problem.family.n_outputs > 1:  # their intercepts sum to 0
        dintercept -= dintercept.mean(1, keepdims=True)
    return (thetas, costs), (jnp.concatenate([dintercept, dslopes], axis=-1), dcost)
