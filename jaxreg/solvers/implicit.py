"""Derivatives of an optimum by the implicit function theorem, whichever solver found it.

The solvers' loops are never differentiated. They pass their result through `differentiable`, whose
rule uses only the conditions for an optimum. On the active coefficients (`newton/at_fit.py`) the
objective's gradient g(theta, inputs) stays 0 as the inputs move, and so

    H dtheta = -(dg / dinputs) dinputs.

The other coefficients stay at 0, or move with the bound that holds them (Bertrand and others, 2022,
"Implicit differentiation for fast hyperparameter selection in non-smooth convex learning").

A name such as `dlam` is the *tangent* of `lam`: its change to first order, as in `jax.jvp`. The
rule is linear in the tangents, so JAX derives reverse mode from it. There are three routes:

    `_by_multipliers`   a wide ridge, through one unknown for each row (`dual.py`)
    `_by_prox`          a user's penalty that is known only by its proximal map
    `_by_conditions`    everything else (`tangent.py`)

`thetas` has the shape (lams, targets or classes, n + 1), and lam (lams, 1 or targets, 1). The rule
takes and returns coefficients in the units of X, but `thetas` is always in standardized
coordinates. The centres and scales are constants to autodiff, which is right because they change
the coordinates and not the optimum.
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
from jaxreg.solvers.unpenalized import MAX_FACTORED_CLASS_SIZE

# The Hessian of up to this many coefficients is always factored.
_ALWAYS_FACTORED = 512
# A larger one is left to conjugate gradients if it has more columns than this for each row of X.
# The loss's Hessian then has a low rank, so they need few steps. Both values are tuning choices.
_MAX_FACTORED_COLUMNS_PER_ROW = 4

# These estimate the memory of one fit's tangent, and so set how many fits are done at once.
_MATRIX_COPIES = 8  # arrays of the size of the Hessian or of Z, in `_by_conditions`
_VECTOR_COPIES = 8  # arrays of the size of theta or of eta, in `_by_conditions`
_DENSE_SOLVE_COPIES = 4  # arrays of the size of the system, in the other two routes

# `_by_prox` raises the Hessian's diagonal by eps to this power, as a share of itself, so that
# collinear columns leave it invertible. A diagonal entry counts as no less than the floor.
_JITTER_POWER = 0.75
_JITTER_FLOOR = 1e-3
# Where a lam of 0 is taken as a limit, it becomes eps to this power times a typical lam. The power
# is above 1, so the penalty is lost to rounding in every direction that changes some row's eta.
_ZERO_LAM_POWER = 1.25

Arguments = tuple[Array, Array, Problem, Array]  # those of `differentiable`, or their tangents


@jax.custom_jvp
def differentiable(theta: Array, cost: Array, problem: Problem, lam: Array) -> tuple[Array, Array]:
    """Return the optima and their costs unchanged, but with derivatives in the problem and lam.

    theta has the shape (lams, targets or classes, n + 1) in the units of X, and cost (lams,).
    """
    return theta, cost


@differentiable.defjvp
@in_standard_modes
def _differentiable_jvp(
    primals: Arguments, tangents: Arguments
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Return theta and the cost, and their tangents. The incoming tangents of both are ignored."""
    _, _, problem, lam = primals
    _, _, dproblem, dlam = tangents
    # Going through `differentiable` again lets this rule be differentiated in its turn.
    original_thetas, costs = differentiable(*primals)

    # The fit holds a constant column's coefficient at 0, but it would not stay so if X moved. So
    # such columns are "revived": they get an inverse scale of 1 in place of 0.
    tolerances = Tolerances.of(lam.dtype, path=False)
    data, _ = scaled(jax.lax.stop_gradient(problem).with_constant_weights(), tolerances)
    scaling = data.scaling.with_constant_columns()
    thetas = scaling.to_scaled(original_thetas)

    # First move the inputs, and the coefficients that bounds hold. That already gives the cost's
    # tangent, since the cost is stationary in the active coefficients.
    dheld_slopes = bound_motion(original_thetas[..., 1:], problem.penalty, dproblem.penalty, lam)
    dheld = jnp.pad(dheld_slopes / scaling.inv_scale[1:], ((0, 0), (0, 0), (1, 0)))
    _, (dcost, dconditions) = jax.jvp(
        partial(_costs_and_conditions, scaling), (thetas, problem, lam), (dheld, dproblem, dlam)
    )

    # Then find how the active coefficients must move to stay optimal.
    if problem.penalty.traits.ridge and is_wide(problem):
        optima = partial(_by_multipliers, replace(data, scaling=scaling), thetas)
        _, dactive = jax.jvp(optima, (problem, lam), (dproblem, dlam))
    elif problem.penalty.traits.known_by_prox:
        data, _ = scaled(problem, tolerances, keep_constant_columns=True)
        dactive = _by_prox(data, problem.rows.shape[0], lam / scaling.weight, thetas, -dconditions)
    else:
        # The checkpoint keeps reverse mode from storing a standardized copy of X for each fold.
        by_conditions = jax.checkpoint(partial(_by_conditions, data), prevent_cse=False)
        dactive = by_conditions(
            (thetas, lam / scaling.weight, problem), (dheld, dlam / scaling.weight, dproblem)
        )

    # Last, go back to the units of X.
    dslopes = dheld_slopes + (dactive * scaling.inv_scale)[..., 1:]
    dintercept = dactive[..., :1] * scaling.inv_scale[0] - matmul(dslopes, scaling.centre[:, None])
    if problem.family.n_outputs > 1:
        dintercept -= dintercept.mean(1, keepdims=True)  # The classes' intercepts sum to 0.
    dthetas = jnp.concatenate([dintercept, dslopes], axis=-1)
    return (original_thetas, costs), (dthetas, dcost)


def bound_motion(slopes: Array, penalty: PenaltyTerm, dpenalty: PenaltyTerm, lam: Array) -> Array:
    """Return the bound's tangent for each slope that sits at a bound, and 0 for the others."""
    if penalty.bounds is None or dpenalty.bounds is None:
        return jnp.zeros_like(slopes)
    lower, upper = penalty.bounds
    dlower, dupper = dpenalty.bounds
    motion = jnp.where(slopes >= upper, dupper, 0)
    motion = jnp.where(slopes <= lower, dlower, motion)

    # Where a bound of 0 meets the kink of an L1 penalty, the kink is taken to hold the slope.
    at_kink = (slopes == 0) & (lam * penalty.kink > 0)
    return jnp.where(at_kink, 0, motion)


def _costs_and_conditions(
    scaling: Standardization, thetas: Array, problem: Problem, lam: Array
) -> tuple[Array, Array]:
    """Return the cost at each lam, and the left side of the optimality conditions.

    That is the objective's gradient, which is 0 on the active coefficients of an optimum. For a
    penalty known by its prox, it is the residual of the proximal gradient step's fixed point.
    """
    rows = ScaledRows(fitted_rows(problem), scaling)
    outputs = thetas[..., 0].size
    loss, gradient = rows.sum(_losses_and_gradients, problem.family, thetas, outputs=outputs)
    penalty = problem.masked_penalty.reweighted(scaling.inv_scale)

    # The weights were divided by their total as a constant. This factor of 1 has its derivative.
    total_weight = problem.rows.weights.sum()
    rescale = scaling.weight / total_weight
    lam = lam / total_weight

    cost = loss * rescale + penalty.value(thetas, lam).sum(-1)
    if penalty.traits.known_by_prox:
        return cost, penalty.violation(thetas, gradient * rescale, lam)
    return cost, gradient * rescale + penalty.gradient(thetas, lam)


def _losses_and_gradients(block: Block, family: BaseFamily, thetas: Array) -> tuple[Array, Array]:
    """Return a block's loss at each lam, and its gradient.

    The solvers mask rows of weight 0. This does not, so that it has a derivative in such a weight.
    """
    family = Guarded(family, block.weights)
    eta = predictor(block, Response(family, target=None, spread=1.0), thetas)
    row_gradients = block.weights[:, None] * family.gradient(eta, block.y)
    gradient = block.X.rmatvec(as_columns(row_gradients)).reshape(thetas.shape)
    loss = matmul(block.weights, family.loss(eta, block.y)).sum(1)
    return loss, gradient


def _for_each_fit(
    function: Callable[..., Array], data: ScaledData, numbers: int, lam: Array, *arrays: Array
) -> Array:
    """Call `function(target, lam, *rows)` for each lam and target, and stack the results.

    Each of `arrays` is shaped as `thetas`, and `rows` holds one fit's part of each, with the shape
    (1, size). The results are shaped as `thetas` too. One call holds about `numbers` temporary
    numbers, and as many calls run at once as memory allows.
    """
    n_lams = len(lam)
    n_targets = data.problems
    targets = jnp.tile(jnp.arange(n_targets), n_lams)
    lams = jnp.broadcast_to(lam, (n_lams, n_targets, 1)).ravel()
    rows = [array.reshape(n_lams * n_targets, 1, -1) for array in arrays]

    at_once = room_for(numbers, lam.dtype)
    results = map_in_chunks(lambda fit: function(*fit), (targets, lams, *rows), at_once)
    return results.reshape(arrays[0].shape)


def rows_of_target(block: Block, family: BaseFamily, target: Array | None) -> Block:
    """Return the block with only this target's y and offset. A `target` of None keeps them all."""
    column = Response(family, target, spread=1.0).column
    return block._replace(y=column(block.y), offset=jax.tree.map(column, block.offset))


# The general route.


def _by_conditions(
    data: ScaledData, primals: tuple[Array, Array, Problem], tangents: tuple[Array, Array, Problem]
) -> Array:
    """Return the tangents of the active coefficients, from (thetas, lam, problem) and theirs.

    lam is divided by the total weight. The tangent given for `thetas` is the motion of the bounds.
    """
    thetas, lam, problem = primals
    dheld, dlam, dproblem = tangents
    m = problem.rows.shape[0]
    factored = _is_factored(data, m)
    lam = _raised_from_zero(data, lam)
    data = _ready_for_hessians(data, problem, factored)
    inputs, dinputs = jax.jvp(partial(_scaled_inputs, data.scaling), (problem,), (dproblem,))

    # With the checkpoint, reverse mode stores no factors, but builds each when it is needed.
    one_fit = jax.checkpoint(
        partial(_tangent_of_fit, data, inputs, dinputs, factored), prevent_cse=False
    )
    numbers = _numbers_held(data, m, factored)

    # The targets of a linear ridge have the same Hessian, if they have the same lam.
    share_hessian = data.gram is not None and data.penalty.traits.ridge and lam.shape[1] == 1
    if data.problems == 1 or share_hessian:
        by_lam = (lam, thetas, dheld, dlam)
        return map_in_chunks(lambda fit: one_fit(None, *fit), by_lam, room_for(numbers, lam.dtype))

    dlam = jnp.broadcast_to(dlam, (len(lam), data.problems, 1))
    return _for_each_fit(one_fit, data, numbers, lam, thetas, dheld, dlam)


def _tangent_of_fit(
    data: ScaledData,
    inputs: tangent.Inputs,
    dinputs: tangent.Inputs,
    factored: bool,
    target: Array | None,
    lam: Array,
    theta: Array,
    dheld: Array,
    dlam: Array,
) -> Array:
    """Return the tangent at one lam, for one target, or with None for all that share a Hessian."""
    width = data.penalty.size + 1
    theta = theta.reshape(-1, width)
    dheld = dheld.reshape(-1, width)

    # The inverse only guides a refinement, so it needs no derivatives of its own.
    problem = data.problem(0 if target is None else target).at(jax.lax.stop_gradient(lam))
    fixed_theta = jax.lax.stop_gradient(theta).reshape(-1, problem.size)[:1]
    active = active_mask(problem, fixed_theta)
    inverse = inverse_hessians.at_optimum(problem, fixed_theta, active, factored)

    inputs = inputs._replace(block=rows_of_target(inputs.block, data.family, target))
    dinputs = dinputs._replace(block=rows_of_target(dinputs.block, data.family, target))
    return tangent.tangent(
        primals=(theta, lam.reshape(()), inputs),
        tangents=(dheld, dlam.reshape(()), dinputs),
        active=active.reshape(-1, width),
        inverse=inverse,
    )


def _is_factored(data: ScaledData, m: int) -> bool:
    """Return whether to factor the Hessian as a matrix. If not, conjugate gradients are used."""
    size = data.classes * (data.penalty.size + 1)
    if data.classes > 1 and data.penalty.traits.ridge and size > MAX_FACTORED_CLASS_SIZE:
        return False
    limit = max(_MAX_FACTORED_COLUMNS_PER_ROW * m * data.classes, _ALWAYS_FACTORED)
    return size <= min(SQUARE_LIMIT, limit)


def _numbers_held(data: ScaledData, m: int, factored: bool) -> int:
    """Return about how many numbers one call of `_tangent_of_fit` holds."""
    size = data.classes * (data.penalty.size + 1)
    numbers = _VECTOR_COPIES * (size + m * data.classes) * data.problems
    if factored:
        rows_held = m if data.gram is None else 0
        numbers += _MATRIX_COPIES * size * (size + rows_held)
    return numbers


def _raised_from_zero(data: ScaledData, lam: Array) -> Array:
    """Return lam, with a tiny one in place of 0 for a ridge that has more columns than rows.

    Its fit at lam 0 is the one of least norm, which is the limit of its fits as lam falls to 0.
    """
    if not data.penalty.traits.ridge:
        return lam
    l2 = data.penalty.l2 * data.scaling.inv_scale[1:] ** 2
    too_few_rows = data.rows < data.scaling.live.sum()
    is_a_limit = (lam == 0) & too_few_rows
    return lam + is_a_limit * data.eps**_ZERO_LAM_POWER * typical_lam(l2)


def _ready_for_hessians(data: ScaledData, problem: Problem, factored: bool) -> ScaledData:
    """Return the data with its constant columns revived, and with Z'Z or, given room, Z stored."""
    revived = data.scaling.with_constant_columns()
    if factored and data.family.quadratic:
        # Z'Z is summed just as the fit summed it, so XLA computes it once for both.
        return replace(for_solving(data, with_gram=True), scaling=revived)
    rows = ScaledRows(jax.lax.stop_gradient(fitted_rows(problem)), revived).held()
    return replace(data, read=lambda: rows, scaling=revived)


def _scaled_inputs(scaling: Standardization, problem: Problem) -> tangent.Inputs:
    block = ScaledRows(fitted_rows(problem), scaling).as_block()
    penalty = problem.masked_penalty.reweighted(scaling.inv_scale)
    return tangent.Inputs(block, problem.family, penalty)


# The route for a wide ridge.


def _by_multipliers(data: ScaledData, thetas: Array, problem: Problem, lam: Array) -> Array:
    """Return `thetas` again, as a function of the problem and lam that JAX can differentiate."""
    scaling = data.scaling
    block = ScaledRows(fitted_rows(problem), scaling).as_block()
    ridge, lam = dual_ridge(problem, scaling.inv_scale, lam)
    lam = lam / scaling.weight

    def one_fit(target: Array, lam: Array, theta: Array) -> Array:
        rows = rows_of_target(block, problem.family, target)
        theta = theta.reshape(data.classes, -1)
        system = dual.DualSystem.at(rows, problem.family, ridge, scaling.inv_scale, lam, theta)
        return system.coefficients(system.root)

    # At a single lam, the targets of least squares have the same system, which `vmap` solves once.
    if problem.family.quadratic and lam.size == 1:
        all_targets = jax.vmap(one_fit, (0, None, 0))
        optima = all_targets(jnp.arange(data.problems), lam.reshape(()), thetas[0])
        return optima.reshape(thetas.shape)

    unknowns = 2 * len(block.y) * data.classes
    numbers = _DENSE_SOLVE_COPIES * unknowns**2 + thetas.shape[-1] * data.classes
    return _for_each_fit(one_fit, data, numbers, lam, thetas)


def dual_ridge(problem: Problem, inv_scale: Array, lam: Array) -> tuple[Array, Array]:
    """Return the ridge's standardized factors and the lam that `dual.DualSystem` is to be given.

    The dual divides by the factors. If all are 0, it gets factors of 1 and a lam of 0 instead.
    """
    ridge = least_norm(problem.penalty).with_intercept().reweighted(inv_scale).l2
    return ridge, jnp.where(problem.penalty.penalized.any(), lam, 0)


# The route for a penalty that is known by its proximal map.


def _by_prox(data: ScaledData, m: int, lam: Array, thetas: Array, rhs: Array) -> Array:
    """Solve A dtheta = rhs for each fit, where A is the Jacobian of the conditions in theta.

    Such a penalty does not say which coefficients are active. Its conditions are that theta is a
    fixed point of the proximal gradient step. A covers all the coefficients, and is not symmetric.
    """
    data = for_solving(data, with_gram=data.family.quadratic)

    def one_fit(target: Array, lam: Array, theta: Array, rhs: Array) -> Array:
        problem = data.problem(target).at(lam)
        no_damping = 0 * problem.lam
        _, gradient, hessians = problem.loss.evaluate(theta, no_damping)
        jacobians_from = problem.penalty.curvature(theta, gradient, problem.lam).jacobians
        assert hessians is not None and jacobians_from is not None

        # A coefficient that is held at 0 has a row of zeros, and gets a 1 on the diagonal.
        hessians = problem.with_shift_curvature(hessians)
        jitter = problem.eps**_JITTER_POWER * diagonal_of(hessians[0]).clip(_JITTER_FLOOR)
        [jacobian] = jacobians_from(hessians + jnp.diag(jitter + ~problem.live[0]))

        times_jacobian = partial(matmul, b=jacobian.T)
        solve = dual.linear_solver(times_jacobian, rhs)
        return solve(times_jacobian, rhs)

    size = data.classes * thetas.shape[-1]
    numbers = _DENSE_SOLVE_COPIES * size * (size + m)
    return _for_each_fit(one_fit, data, numbers, lam, thetas, rhs)
