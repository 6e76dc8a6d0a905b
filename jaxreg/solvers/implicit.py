"""Derivatives of the optimum by the implicit function theorem, whatever solver found it.

On the active set the gradient g(theta, inputs) is 0, so H dtheta = -dg/dinputs there. Other
coefficients stay at 0, or move with the bound that holds them (Bertrand and others, "Implicit
differentiation for fast hyperparameter selection in non-smooth convex learning", 2022).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from jaxreg.design.block import Block
from jaxreg.design.scaled_rows import ScaledRows
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import SQUARE_LIMIT, Array
from jaxreg.linalg.batching import map_in_chunks
from jaxreg.linalg.dense import diagonal_of
from jaxreg.linalg.modes import in_standard_modes
from jaxreg.linalg.pencil import typical_lam
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import room_for
from jaxreg.newton.at_fit import active_mask
from jaxreg.newton.derivatives import Response, as_columns, predictor
from jaxreg.newton.problem import ScaledData
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.families.guarded import Guarded
from jaxreg.objective.penalties.elastic import PenaltyTerm, least_norm
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import Tolerances
from jaxreg.solvers import dual, inverse_hessians, tangent
from jaxreg.solvers.routes import is_wide
from jaxreg.solvers.scaling import fitted_rows, for_solving, scaled

# With more coefficients than this, and far fewer rows, conjugate gradients are quick.
_ALWAYS_FACTORED = 512
# So they are for more than this among many classes, on the principal axes of X.
_MOST_FACTORED_CLASSES = 1024
# One fit's tangent holds about so many arrays of the size of its Hessian, and of its eta or theta.
_SQUARES, _VECTORS = 8, 8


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


def _by_prox(data: ScaledData, m: int, lam: Array, thetas: Array, b: Array) -> Array:
    """The solution for b, with the Jacobian of the conditions of a penalty known by its prox."""
    data = for_solving(data, with_gram=data.family.quadratic)

    def one(target: Array, lam: Array, theta: Array, b: Array) -> Array:
        problem = data.problem(target).at(lam)
        _, gradient, hessians = problem.loss.evaluate(theta, 0 * problem.lam)
        jacobians = problem.penalty.curvature(theta, gradient, problem.lam).jacobians
        assert hessians is not None and jacobians is not None
        system = problem.pinned(hessians)
        jitter = problem.eps**0.75 * diagonal_of(system[0]).clip(1e-3) + ~problem.live[0]
        [jacobian] = jacobians(system + jnp.diag(jitter))
        times = partial(matmul, b=jacobian.T)
        return dual.linear_solver(times, b)(times, b)

    size = data.classes * thetas.shape[-1]
    return _for_each_fit(one, data, 4 * size * (size + m), lam, thetas, b)


def _is_factored(data: ScaledData, m: int) -> bool:
    """Whether the Hessian is built as a matrix."""
    size = data.classes * (data.penalty.size + 1)
    if data.classes > 1 and data.penalty.traits.ridge and size > _MOST_FACTORED_CLASSES:
        return False
    return size <= min(SQUARE_LIMIT, max(4 * m * data.classes, _ALWAYS_FACTORED))


def _inputs(scaling: Standardization, problem: Problem) -> tangent.Inputs:
    block = ScaledRows(fitted_rows(problem), scaling).as_block()
    penalty = problem.masked_penalty.reweighted(scaling.inv_scale)
    return tangent.Inputs(block, problem.family, penalty)


def rows_of_target(block: Block, family: BaseFamily, target: Array | None) -> Block:
    column = Response(family, target, spread=1.0).column
    return block._replace(y=column(block.y), offset=jax.tree.map(column, block.offset))


def dual_ridge(problem: Problem, inv_scale: Array, lam: Array) -> tuple[Array, Array]:
    ridge = least_norm(problem.penalty).with_intercept().reweighted(inv_scale).l2
    return ridge, jnp.where(problem.penalty.penalized.any(), lam, 0)


def _above_zero(data: ScaledData, lam: Array) -> Array:
    """A ridge with too few rows has least norm at lam 0, which is its limit at a tiny lam."""
    if not data.penalty.traits.ridge:
        return lam
    l2 = data.penalty.l2 * data.scaling.inv_scale[1:] ** 2
    too_few_rows = data.rows < data.scaling.live.sum()
    return lam + ((lam == 0) & too_few_rows) * data.eps**1.25 * typical_lam(l2)


def _for_hessians(data: ScaledData, problem: Problem, factored: bool) -> ScaledData:
    """With its constant columns revived, and with Z'Z or else Z at hand."""
    revived = data.scaling.revived()
    if factored and data.family.quadratic:
        # These are the fit's own sums, so XLA forms them once.
        return replace(for_solving(data, with_gram=True), scaling=revived)
    rows = ScaledRows(jax.lax.stop_gradient(fitted_rows(problem)), revived).held()
    return replace(data, read=lambda: rows, scaling=revived)


def _by_conditions(
    data: ScaledData, primals: tuple[Array, Array, Problem], tangents: tuple[Array, Array, Problem]
) -> Array:
    """The tangents of the active coefficients, from (thetas, lam, problem) and their tangents."""
    thetas, lam, problem = primals
    forced, dlam, dproblem = tangents
    m = problem.rows.shape[0]
    factored = _is_factored(data, m)
    lam = _above_zero(data, lam)
    data = _for_hessians(data, problem, factored)
    inputs, dinputs = jax.jvp(partial(_inputs, data.scaling), (problem,), (dproblem,))

    # Reverse mode then keeps no factors, but builds each one when it is needed.
    @partial(jax.checkpoint, prevent_cse=False)
    def one(target: Array | None, lam: Array, dlam: Array, theta: Array, forced: Array) -> Array:
        """A `target` of None is all of them, where they share a Hessian."""
        own = data.problem(0 if target is None else target).at(jax.lax.stop_gradient(lam))
        theta, forced = (a.reshape(-1, problem.penalty.size + 1) for a in (theta, forced))
        fixed = jax.lax.stop_gradient(theta).reshape(-1, own.size)[:1]
        active = active_mask(own, fixed)
        inverse = inverse_hessians.at_optimum(own, fixed, active, factored)
        own_inputs, own_dinputs = (
            a._replace(block=rows_of_target(a.block, data.family, target))
            for a in (inputs, dinputs)
        )
        return tangent.tangent(
            (theta, lam.reshape(()), own_inputs),
            (forced, dlam.reshape(()), own_dinputs),
            active.reshape(-1, theta.shape[1]),
            inverse,
        )

    size = data.classes * thetas.shape[-1]
    numbers = _SQUARES * size * (size + m * (data.gram is None)) * factored
    numbers += _VECTORS * (size + m * data.classes) * data.problems
    one_hessian = data.gram is not None and data.penalty.traits.ridge and lam.shape[1] == 1
    if data.problems == 1 or one_hessian:
        fits = (lam, dlam, thetas, forced)
        return map_in_chunks(lambda fit: one(None, *fit), fits, room_for(numbers, lam.dtype))
    dlam = jnp.broadcast_to(dlam, (len(lam), data.problems, 1))

    def one_target(target: Array, lam: Array, theta: Array, forced: Array, dlam: Array) -> Array:
        return one(target, lam, dlam, theta, forced)

    return _for_each_fit(one_target, data, numbers, lam, thetas, forced, dlam)


def _by_multipliers(data: ScaledData, thetas: Array, problem: Problem, lam: Array) -> Array:
    """A wide ridge's optima, as functions of the problem and lam."""
    scaling, block = data.scaling, ScaledRows(fitted_rows(problem), data.scaling).as_block()
    ridge, lam = dual_ridge(problem, scaling.inv_scale, lam)
    lam = lam / scaling.weight

    def one(target: Array, lam: Array, theta: Array) -> Array:
        own = rows_of_target(block, problem.family, target)
        theta = theta.reshape(data.classes, -1)
        system = dual.DualSystem.at(own, problem.family, ridge, scaling.inv_scale, lam, theta)
        return system.coefficients(system.root)

    if problem.family.quadratic and len(lam) == lam.size == 1:  # the targets share a system
        each = jax.vmap(one, (0, None, 0))
        return each(jnp.arange(data.problems), lam.reshape(()), thetas[0]).reshape(thetas.shape)
    numbers = 4 * (2 * len(block.y) * data.classes) ** 2 + thetas.shape[-1] * data.classes
    return _for_each_fit(one, data, numbers, lam, thetas)


def bound_motion(slopes: Array, penalty: PenaltyTerm, dpenalty: PenaltyTerm, lam: Array) -> Array:
    """How the slopes that a bound holds move with it."""
    if penalty.bounds is None or dpenalty.bounds is None:
        return jnp.zeros_like(slopes)
    (lower, upper), (dlower, dupper) = penalty.bounds, dpenalty.bounds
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
    limits = Tolerances.of(lam.dtype, path=False)
    data, _ = scaled(jax.lax.stop_gradient(problem).folded(), limits)
    # A constant column's coefficient is 0, but would not stay so if X moved.
    scaling = data.scaling.revived()
    forced = bound_motion(thetas[..., 1:], problem.penalty, dproblem.penalty, lam)
    point = scaling.to_scaled(thetas)
    push = jnp.pad(forced / scaling.inv_scale[1:], ((0, 0), (0, 0), (1, 0)))
    _, (dcost, dgradient) = jax.jvp(
        partial(_conditions, scaling), (point, problem, lam), (push, dproblem, dlam)
    )
    if problem.penalty.traits.ridge and is_wide(problem):
        data = replace(data, scaling=scaling)
        _, free = jax.jvp(partial(_by_multipliers, data, point), (problem, lam), (dproblem, dlam))
    elif problem.penalty.traits.known_by_prox:
        data, _ = scaled(problem, limits, revive=True)
        free = _by_prox(data, problem.rows.shape[0], lam / scaling.weight, point, -dgradient)
    else:
        primals_at = (point, lam / scaling.weight, problem)
        # Reverse mode then keeps no standardized copy of X, which would be one for each fold.
        by_conditions = jax.checkpoint(partial(_by_conditions, data), prevent_cse=False)
        free = by_conditions(primals_at, (push, dlam / scaling.weight, dproblem))
    dslopes = forced + (free * scaling.inv_scale)[..., 1:]
    dintercept = free[..., :1] * scaling.inv_scale[0] - matmul(dslopes, scaling.centre[:, None])
    if problem.family.n_outputs > 1:  # their intercepts sum to 0
        dintercept -= dintercept.mean(1, keepdims=True)
    return (thetas, costs), (jnp.concatenate([dintercept, dslopes], axis=-1), dcost)
