"""How far each row's eta moves when that row is left out, as a compiled, differentiable function.

The move is the Newton step (I - Q D)^-1 Q g of `newton/leverage.py`, which defines a row's
sensitivity Q, curvature D and gradient g. This module finds Q on fixed shapes, in a way that JAX
can differentiate. `held_out_scores.py` adds the moves to the full fit's eta, and scores that.

There are two routes. The *primal* one inverts the Hessian of the coefficients. The *dual* one, for
a ridge with no more rows than columns, solves for one multiplier for each row (`dual.py`).

Compiled code cannot refit the rows for which one step is not enough, as `fit_cv` does. It only
reports whether every row's step can be trusted.
"""

from functools import partial

import jax
import jax.numpy as jnp

from jaxreg.design.block import Block
from jaxreg.design.scaled_rows import ScaledRows
from jaxreg.linalg import dense
from jaxreg.linalg.arrays import SQUARE_LIMIT, Array, epsilon
from jaxreg.linalg.batching import map_in_chunks
from jaxreg.linalg.meshes import varying_like
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import room_for
from jaxreg.newton.at_fit import HessianAtFit, active_mask
from jaxreg.newton.leverage import (
    apply_each,
    largest_eigenvalue,
    leave_out_step,
    multiply_each,
    row_curvatures,
    row_leverages,
    solve_each,
)
from jaxreg.newton.problem import ScaledData, ScaledProblem
from jaxreg.objective import leverage
from jaxreg.objective.column_scales import with_scaled_penalty
from jaxreg.objective.families.guarded import without_overflow
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import Tolerances
from jaxreg.solvers.dual import DualSystem
from jaxreg.solvers.implicit import dual_ridge, rows_of_target
from jaxreg.solvers.scaling import fitted_rows, scaled

# Under a penalty that selects, the Hessian has room for _COLUMNS_PER_ROW columns for each row, or
# for _MIN_COLUMNS if that is more. A lasso seldom uses more columns than there are rows, but an
# elastic net or a group lasso may.
_MIN_COLUMNS = 512
_COLUMNS_PER_ROW = 2

# On the primal route, 1 - leverage is wrong by about this many times eps.
_LEVERAGE_ROUNDINGS = 10
# In `_sensitivities`, the first Hessian has its diagonal raised by eps to this power, as a share of
# itself. That outweighs the rounding of a singular matrix. The second Hessian is formed without it.
_JITTER_POWER = 0.75
# One fit holds about this many arrays of the size of its Hessian and of its rows together.
_COPIES_HELD = 8


def moves(problem: Problem, lam: Array, theta: Array) -> tuple[Array, Array]:
    """Return the change in each row's eta when it is left out, and whether all can be trusted.

    theta is the optimum, of shape (targets or classes, n + 1) in the units of X. lam is one number,
    or one for each target. The changes have the shape (rows, targets or classes).
    """
    problem = with_scaled_penalty(problem)
    data, _ = scaled(problem, Tolerances.of(problem.dtype, path=True), keep_constant_columns=True)
    block = ScaledRows(fitted_rows(problem), data.scaling).as_block()
    m = problem.rows.shape[0]
    classes = problem.family.n_outputs

    thetas = data.scaling.to_scaled(theta).reshape(data.problems, classes, -1)
    lams = lam.ravel() / data.scaling.weight
    targets = jnp.arange(data.problems)
    one_target = partial(_moves_of_target, problem, data, block)

    is_linear_ridge = problem.family.quadratic and problem.penalty.traits.ridge
    if lams.size == 1 and (data.problems == 1 or is_linear_ridge):
        # There is one Hessian. It does not depend on the target, so `vmap` factors it once.
        steps, trusted = jax.vmap(one_target, (0, None, 0))(targets, lams[0], thetas)
    else:
        size = _n_unknowns(problem)
        at_once = room_for(_COPIES_HELD * size * (size + m * classes), problem.dtype)
        fits = (targets, jnp.broadcast_to(lams, data.problems), thetas)
        steps, trusted = map_in_chunks(jax.checkpoint(lambda fit: one_target(*fit)), fits, at_once)
    return steps.swapaxes(0, 1).reshape(m, -1), jnp.all(trusted)


def check_size(problem: Problem) -> None:
    """Raise a ValueError if `moves` would need too large a matrix."""
    leverage.check_size(_n_unknowns(problem))


def _takes_dual_route(problem: Problem) -> bool:
    """Return whether this is a ridge with no more rows than columns, whose dual is small enough.

    Such a fit nearly interpolates. So 1 - leverage is tiny, and only the dual keeps its digits.
    """
    m, n = problem.rows.shape
    return problem.penalty.traits.ridge and n >= m and _n_dual_unknowns(problem) <= SQUARE_LIMIT


def _n_dual_unknowns(problem: Problem) -> int:
    """Return the size of a `DualSystem`: m multipliers and m + 1 coefficients for each class."""
    return (2 * problem.rows.shape[0] + 1) * problem.family.n_outputs


def _n_columns(problem: Problem) -> int:
    """Return how many columns the primal Hessian has room for, counting the intercept's."""
    m, n = problem.rows.shape
    if not problem.penalty.traits.selects:
        return n + 1
    return min(n + 1, max(_COLUMNS_PER_ROW * m, _MIN_COLUMNS))


def _n_unknowns(problem: Problem) -> int:
    """Return the size of the matrix that one fit inverts."""
    if _takes_dual_route(problem):
        return _n_dual_unknowns(problem)
    return _n_columns(problem) * problem.family.n_outputs


def _moves_of_target(
    problem: Problem, data: ScaledData, block: Block, target: Array, lam: Array, theta: Array
) -> tuple[Array, Array]:
    """Return one target's moves, of shape (rows, classes), and whether all can be trusted.

    theta has the shape (classes, n + 1), in standardized coordinates.
    """
    family = problem.family
    block = rows_of_target(block, family, target)
    z = block.X.explicit()
    eta = matmul(z, theta.T) + (0 if block.offset is None else block.offset)
    eta, y = without_overflow(family, eta, block.y, block.weights)
    curvatures = row_curvatures(family, eta, y, block.weights)

    has_room: Array = jnp.array(True)
    if _takes_dual_route(problem):
        steps, sensitivities = _dual_steps(problem, data, block, lam, theta)
        leverages = row_leverages(sensitivities, curvatures)
    else:
        sensitivities, has_room = _primal_sensitivities(problem, data, lam, theta, z, curvatures)
        leverages = row_leverages(sensitivities, curvatures)
        gradients = block.weights[:, None] * family.gradient(eta, y)
        steps = leave_out_step(sensitivities, leverages, gradients)

    largest = largest_eigenvalue(jax.lax.stop_gradient(leverages))
    return steps, has_room & (largest <= _max_leverage(problem, data, epsilon(z))).all()


def _max_leverage(problem: Problem, data: ScaledData, eps: float) -> Array | float:
    """Return the highest leverage at which a row's step is trusted."""
    if not leverage.is_exact(problem.family, problem.penalty):
        return leverage.trusted_leverage(data.rows)
    if _takes_dual_route(problem):
        return jnp.inf

    # An exact step is limited only by rounding: 1 - leverage must be known to within `tol`.
    return 1 - _LEVERAGE_ROUNDINGS * eps / data.tolerances.tol


def _dual_steps(
    problem: Problem, data: ScaledData, block: Block, lam: Array, theta: Array
) -> tuple[Array, Array]:
    """Return each row's step and its sensitivity Q, from the multipliers of a wide ridge.

    A row's multiplier is alpha = g / lam. If a constant is added to g and the fit is solved again,
    alpha rises at the rate (I - D Q) / lam. The step is Q rate^-1 alpha, in which lam cancels. The
    dual gives that rate directly, with no subtraction from I.
    """
    inv_scale = data.scaling.inv_scale
    ridge, lam = dual_ridge(problem, inv_scale, lam)
    system = DualSystem.at(block, problem.family, ridge, inv_scale, lam, theta)
    multipliers, rates, sensitivities = system.responses()
    return apply_each(sensitivities, solve_each(rates, multipliers)), sensitivities


def _primal_sensitivities(
    problem: Problem, data: ScaledData, lam: Array, theta: Array, z: Array, curvatures: Array
) -> tuple[Array, Array]:
    """Return each row's Q, and whether the Hessian had room for all the active columns."""
    classes, width = theta.shape
    theta = theta.reshape(1, -1)
    fit = data.problem().at(lam)

    # A ridge has no kinks or bounds. With theta left out, its targets share one mask under `vmap`.
    mask = fit.live if problem.penalty.traits.ridge else active_mask(fit, theta)
    active = mask[0]

    room = _n_columns(problem)
    if room == width:
        has_room = jnp.array(True)
        return _sensitivities(fit, theta, active, z, curvatures), has_room

    # Take the intercept and the columns that are active in any class, and fill up with others.
    in_use = active.reshape(classes, -1).any(0).at[0].set(True)
    has_room = in_use.sum() <= room
    columns = jnp.sort(jnp.argsort(~in_use)[:room])
    entries = (width * jnp.arange(classes)[:, None] + columns).ravel()

    sensitivities = _sensitivities(
        fit.restricted(entries), theta[:, entries], active[entries], z[:, columns], curvatures
    )
    return sensitivities, has_room


def _sensitivities(
    problem: ScaledProblem, theta: Array, active: Array, z: Array, curvatures: Array
) -> Array:
    """Return Q = z' H^-1 z for each row, where H is the Hessian of the `active` coefficients.

    Forming H squares the condition number of Z, and in float32 that loses its small eigenvalues. So
    it is formed twice, as in CholeskyQR2. The first gives only a basis in which H is close to I.
    The second is summed from the rows in that basis, which finds those eigenvalues again.
    """
    m, classes, _ = curvatures.shape

    # For each class, a row has z under that class's coefficients and zeros under the others.
    identity = jnp.eye(classes, dtype=z.dtype)
    rows = (identity[..., None] * z[:, None, None]).reshape(m, classes, -1)
    rough_loss = jax.lax.stop_gradient(_loss_hessian(rows, curvatures))
    added = HessianAtFit.of(problem, theta, rough_loss).added_to_loss()
    rough = jnp.where(active & active[:, None], rough_loss + added, 0)

    # A masked coefficient gets a 1 on the diagonal, and then a row of zeros in the basis.
    diagonal = dense.diagonal_of(rough)
    jitter = problem.eps**_JITTER_POWER * diagonal + (diagonal <= 0)
    basis = active[:, None] * _constant_inverse_root(rough, jitter)

    # Q is the same in any basis, so it has its full derivative though this one is a constant.
    basis_by_class = basis.reshape(classes, z.shape[1], -1)
    rows = jnp.einsum("ia,kas->iks", z, basis_by_class, precision=jax.lax.Precision.HIGHEST)
    hessian = _loss_hessian(rows, curvatures) + matmul(basis.T, matmul(added, basis))
    solved_rows = matmul(rows, _differentiable_inverse(hessian, problem.eps))
    return (solved_rows[:, :, None] * rows[:, None]).sum(-1)


def _loss_hessian(rows: Array, curvatures: Array) -> Array:
    """Return sum_i u_i' D_i u_i, for rows u of shape (rows, classes, size).

    The solvers' own Hessian masks rows of weight 0, and so has no derivative in such a weight.
    """
    size = rows.shape[-1]
    weighted = multiply_each(curvatures, rows)
    return matmul(rows.reshape(-1, size).T, weighted.reshape(-1, size))


def _constant_inverse_root(matrix: Array, jitter: Array | float) -> Array:
    """Return B such that B B' inverts matrix + diag(jitter). It is a constant to autodiff."""
    raised = matrix + jnp.eye(len(matrix)) * jitter
    return dense.inverse_root(jax.lax.stop_gradient(raised))


def _differentiable_inverse(matrix: Array, jitter: float) -> Array:
    """Return the inverse of a symmetric matrix, differentiated as a solve and not as a Cholesky."""
    root = _constant_inverse_root(matrix, jitter)
    identity = varying_like(jnp.eye(len(matrix), dtype=matrix.dtype), matrix)
    return jax.lax.custom_linear_solve(
        partial(matmul, matrix),
        identity,
        solve=lambda _, b: matmul(root, matmul(root.T, b)),
        symmetric=True,
    )
