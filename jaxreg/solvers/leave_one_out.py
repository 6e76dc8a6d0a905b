"""How far each row's eta moves when that row is left out, as a differentiable function.

It is one Newton step from the full fit, and so exact for ridge. With Q = z' H^-1 z for a row whose
loss has the slope g and the Hessian D, the move is (I - Q D)^-1 Q g, and Q D is the leverage
(Rahnama Rad and Maleki, 2020).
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
from jaxreg.objective.families.guarded import defused
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import Tolerances
from jaxreg.solvers.dual import DualSystem
from jaxreg.solvers.implicit import dual_ridge, rows_of_target
from jaxreg.solvers.scaling import fitted_rows, scaled

_LEAST_COLUMNS = 512  # a penalty that selects has room for so many in use, or for twice the rows
_ROUNDING = 10  # 1 - leverage is wrong by about so many times eps

_einsum = partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


def _by_multipliers(problem: Problem) -> bool:
    """With no more rows than columns, 1 - leverage is tiny, and only the dual keeps its digits."""
    (m, n), classes = problem.rows.shape, problem.family.n_outputs
    return problem.penalty.traits.ridge and n >= m and (2 * m + 1) * classes <= SQUARE_LIMIT


def _width(problem: Problem) -> int:
    """How many columns enter the Hessian, with that of the intercept."""
    m, n = problem.rows.shape
    return min(n + 1, max(2 * m, _LEAST_COLUMNS)) if problem.penalty.traits.selects else n + 1


def _unknowns(problem: Problem) -> int:
    each = 2 * problem.rows.shape[0] + 1 if _by_multipliers(problem) else _width(problem)
    return each * problem.family.n_outputs


def check_size(problem: Problem) -> None:
    leverage.check_size(_unknowns(problem))


def _gram(u: Array, bend: Array) -> Array:
    """sum_i u_i' D_i u_i, for u of shape (rows, classes, size)."""
    size = u.shape[-1]
    bent = multiply_each(bend, u)
    return matmul(u.reshape(-1, size).T, bent.reshape(-1, size))


def _whitening(matrix: Array, jitter: Array | float) -> Array:
    return dense.inverse_root(jax.lax.stop_gradient(matrix + jnp.eye(len(matrix)) * jitter))


def _reach(problem: ScaledProblem, theta: Array, active: Array, z: Array, bend: Array) -> Array:
    """Q for each row, from the Hessian of the coefficients that are `active`."""
    (m, classes, _), eps = bend.shape, problem.eps
    rows = (jnp.eye(classes, dtype=z.dtype)[..., None] * z[:, None, None]).reshape(m, classes, -1)
    rough = jax.lax.stop_gradient(_gram(rows, bend))
    added = HessianAtFit.of(problem, theta, rough).added_to_loss()
    rough = jnp.where(active & active[:, None], rough + added, 0)
    # Forming the Hessian loses its small eigenvalues. Forming it again in this basis finds them.
    diagonal = dense.diagonal_of(rough)
    basis = active[:, None] * _whitening(rough, eps**0.75 * diagonal + (diagonal <= 0))
    u = _einsum("ia,kas->iks", z, basis.reshape(classes, z.shape[1], -1))
    hessian = _gram(u, bend) + matmul(basis.T, matmul(added, basis))
    root = _whitening(hessian, eps)
    inverse = jax.lax.custom_linear_solve(
        partial(matmul, hessian),
        varying_like(jnp.eye(len(hessian), dtype=z.dtype), hessian),
        lambda _, b: matmul(root, matmul(root.T, b)),
        symmetric=True,
    )
    return (matmul(u, inverse)[:, :, None] * u[:, None]).sum(-1)


def _one_fit(
    problem: Problem, data: ScaledData, block: Block, target: Array, lam: Array, theta: Array
) -> tuple[Array, Array]:
    """The moves (rows, classes), and whether they can be trusted. theta is (classes, n + 1)."""
    family, w, (classes, width) = problem.family, block.weights, theta.shape
    z = block.X.explicit()
    block = rows_of_target(block, family, target)
    eta = matmul(z, theta.T) + (0 if block.offset is None else block.offset)
    eta, y = defused(family, eta, block.y, w)
    bend = row_curvatures(family, eta, y, w)
    fits: Array = jnp.array(True)
    ceiling: Array | float = 1 - _ROUNDING * epsilon(z) / data.tolerances.tol
    if _by_multipliers(problem):
        inv_scale, ceiling = data.scaling.inv_scale, jnp.inf
        ridge, lam = dual_ridge(problem, inv_scale, lam)
        alpha, yields, reach = DualSystem.at(
            block, family, ridge, inv_scale, lam, theta
        ).responses()
        move = apply_each(reach, solve_each(yields, alpha))
        leverages = row_leverages(reach, bend)
    else:
        own, theta = data.problem().at(lam), theta.reshape(1, -1)
        active = (own.live if problem.penalty.traits.ridge else active_mask(own, theta))[0]
        if (room := _width(problem)) < width:
            in_use = active.reshape(classes, -1).any(0).at[0].set(True)
            columns, fits = jnp.sort(jnp.argsort(~in_use)[:room]), in_use.sum() <= room
            entries = (width * jnp.arange(classes)[:, None] + columns).ravel()
            own, z = own.restricted(entries), z[:, columns]
            theta, active = theta[:, entries], active[entries]
        reach = _reach(own, theta, active, z, bend)
        leverages = row_leverages(reach, bend)
        move = leave_out_step(reach, leverages, w[:, None] * family.gradient(eta, y))
    if not leverage.is_exact(family, problem.penalty):
        ceiling = leverage.trusted_leverage(data.rows)
    return move, fits & (largest_eigenvalue(jax.lax.stop_gradient(leverages)) <= ceiling).all()


def moves(problem: Problem, lam: Array, theta: Array) -> tuple[Array, Array]:
    """For the optimum at one lam, in the layouts of `Problem`: the moves, and if they are sound."""
    problem = with_scaled_penalty(problem)
    data, _ = scaled(problem, Tolerances.of(problem.dtype, path=True), revive=True)
    block = ScaledRows(fitted_rows(problem), data.scaling).as_block()
    (m, _), classes, size = problem.rows.shape, problem.family.n_outputs, _unknowns(problem)
    theta = data.scaling.to_scaled(theta).reshape(data.problems, classes, -1)
    lam, targets = lam.ravel() / data.scaling.weight, jnp.arange(data.problems)
    one = partial(_one_fit, problem, data, block)
    if lam.size == 1 and (
        len(theta) == 1 or (problem.family.quadratic and problem.penalty.traits.ridge)
    ):
        move, sound = jax.vmap(one, (0, None, 0))(targets, lam[0], theta)  # one system for all
    else:
        fits = targets, jnp.broadcast_to(lam, len(theta)), theta
        width = room_for(8 * size * (size + m * classes), problem.dtype)
        move, sound = map_in_chunks(jax.checkpoint(lambda fit: one(*fit)), fits, width)
    return move.swapaxes(0, 1).reshape(m, -1), jnp.all(sound)
