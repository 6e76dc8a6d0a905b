"""How the optimal slopes respond to the sums: their derivatives, and their error from rounding.

On the active set the optimum has X'X b - X'y + lam penalty'(b) = 0. So a change in any input moves
b by H^-1 times the change in that expression, with H = X'X + lam diag(l2). Shapes are as in
`squares.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.linalg import dense, lapack
from jaxreg.linalg.arrays import Array, epsilon, ratio
from jaxreg.linalg.batching import map_in_chunks
from jaxreg.linalg.meshes import varying_like
from jaxreg.linalg.modes import in_standard_modes
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import room_for
from jaxreg.objective.penalties import PenaltyTerm
from jaxreg.running.squares import Squares
from jaxreg.solvers.implicit import bound_motion

_MATRICES = 4  # that one fit holds, each of the size of H
_PROBES = 4  # Each random right side may miss a weak direction, but so many will not all do so.


class Inputs(NamedTuple):
    squares: Squares
    penalty: PenaltyTerm
    lam: Array


class _Hessian(NamedTuple):
    """H on the active set, scaled to a diagonal of 1. The other rows and columns are those of I."""

    matrix: Array
    inverse_size: Array  # the scale, which is 0 off the active set

    @classmethod
    def at(cls, inputs: Inputs, slopes: Array) -> "_Hessian":
        """For one lam and one target's slopes."""
        squares, penalty, lam = inputs
        hessian = squares.xx + jnp.diag(lam * penalty.l2)
        size = jnp.sqrt(jax.lax.stop_gradient(dense.diagonal_of(hessian)))
        inverse_size = ratio(1.0, size) * penalty.active(slopes, lam)
        matrix = hessian * inverse_size * inverse_size[:, None] + jnp.diag(inverse_size == 0)
        return cls(matrix, inverse_size)

    def solver(self) -> Callable[[Array], Array]:
        """For columns of right sides. It gives NaN if rounding has made the matrix indefinite."""
        root = lapack.cholesky(jax.lax.stop_gradient(self.matrix))
        return lambda b: lapack.solve_backward(root, lapack.solve_forward(root, b))


def _for_each_hessian(
    function: Callable[[_Hessian, Array], Array], inputs: Inputs, slopes: Array, values: Array
) -> Array:
    """`function(hessian, rows)`, for the rows of values that share a Hessian.

    The values are shaped as the slopes are. A ridge's targets share one, unless their lams differ.
    """
    count, targets, n = slopes.shape
    lam = inputs.lam
    shared = inputs.penalty.traits.ridge and lam.shape[1] == 1
    lams = lam.ravel() if shared else jnp.broadcast_to(lam, (count, targets, 1)).ravel()

    # Reverse mode then keeps no factors, but builds each one when it is needed.
    @jax.checkpoint
    def one(fit: tuple[Array, Array, Array]) -> Array:
        lam, slopes, values = fit
        return function(_Hessian.at(inputs._replace(lam=lam), slopes[0]), values)

    fits = lams, slopes.reshape(len(lams), -1, n), values.reshape(len(lams), -1, n)
    found = map_in_chunks(one, fits, room_for(_MATRICES * n * n, slopes.dtype))
    return found.reshape(slopes.shape)


def rounding_error(inputs: Inputs, slopes: Array) -> jax.Array:
    """For each lam, the relative error that an error of eps in the sums causes in the slopes."""
    probes = np.random.default_rng(0).normal(size=(slopes.shape[-1], _PROBES))

    def magnified(hessian: _Hessian, rows: Array) -> Array:
        solved = hessian.solver()(varying_like(jnp.asarray(probes, rows.dtype), rows))
        return jnp.broadcast_to(jnp.abs(solved).max(1), rows.shape)

    growth = _for_each_hessian(magnified, inputs, slopes, slopes).max((1, 2))
    return jnp.nan_to_num(epsilon(slopes) * growth, nan=1).clip(max=1)


def _solved(hessian: _Hessian, rows: Array) -> Array:
    """H^-1 times each row. A singular H gives 0, so that it spoils no other lam's derivative."""
    solve = hessian.solver()
    solved = jax.lax.custom_linear_solve(
        lambda b: matmul(hessian.matrix, b),
        (rows * hessian.inverse_size).T,
        lambda _, b: _zero_if_singular(solve, b),
        symmetric=True,
    )
    return solved.T * hessian.inverse_size


def _zero_if_singular(solve: Callable[[Array], Array], b: Array) -> Array:
    is_singular = jnp.isnan(solve(jnp.zeros_like(b[:, :1]))).any()
    return jnp.where(is_singular, 0, solve(b))


def _conditions(slopes: Array, inputs: Inputs) -> Array:
    return inputs.squares.gradient(slopes) + inputs.penalty.gradient(slopes, inputs.lam)


@jax.custom_jvp
def differentiable(slopes: Array, inputs: Inputs) -> Array:
    """The optimal slopes, as a function of the inputs."""
    return slopes


@differentiable.defjvp
@in_standard_modes
def _differentiable_jvp(
    primals: tuple[Array, Inputs], tangents: tuple[Array, Inputs]
) -> tuple[Array, Array]:
    inputs, dinputs = primals[1], tangents[1]
    slopes = differentiable(*primals)
    forced = bound_motion(slopes, inputs.penalty, dinputs.penalty, inputs.lam)
    _, change = jax.jvp(_conditions, (slopes, inputs), (forced, dinputs))
    return slopes, forced - _for_each_hessian(_solved, inputs, slopes, change)
