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
from jaxreg.objective.status import error_scale
from jaxreg.running.squares import ROUNDINGS, Squares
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
    def at(cls, inputs: Inputs, active: Array) -> "_Hessian":
        """For one lam, and one target's active set."""
        squares, penalty, lam = inputs
        hessian = squares.xx + jnp.diag(lam * penalty.l2)
        size = jnp.sqrt(jax.lax.stop_gradient(dense.diagonal_of(hessian)))
        inverse_size = ratio(1.0, size) * active
        matrix = hessian * inverse_size * inverse_size[:, None] + jnp.diag(inverse_size == 0)
        return cls(matrix, inverse_size)

    def solver(self) -> Callable[[Array], Array]:
        """For columns of right sides. It gives NaN if rounding has made the matrix indefinite."""
        root = lapack.cholesky(jax.lax.stop_gradient(self.matrix))
        return lambda b: lapack.solve_backward(root, lapack.solve_forward(root, b))


def _for_each_hessian(
    function: Callable[[_Hessian, Array], Array], inputs: Inputs, active: Array, values: Array
) -> Array:
    """`function(hessian, rows)`, for the rows of values that share a Hessian.

    Both arrays are shaped as the slopes are. A ridge's targets share one, unless their lams differ.
    """
    count, targets, n = values.shape
    lam = inputs.lam
    shared = inputs.penalty.traits.ridge and lam.shape[1] == 1
    lams = lam.ravel() if shared else jnp.broadcast_to(lam, (count, targets, 1)).ravel()

    # Reverse mode then keeps no factors, but builds each one when it is needed.
    @jax.checkpoint
    def one(fit: tuple[Array, Array, Array]) -> Array:
        lam, active, values = fit
        return function(_Hessian.at(inputs._replace(lam=lam), active[0]), values)

    active = jnp.broadcast_to(active, values.shape)
    fits = lams, active.reshape(len(lams), -1, n), values.reshape(len(lams), -1, n)
    found = map_in_chunks(one, fits, room_for(_MATRICES * n * n, values.dtype))
    return found.reshape(values.shape)


def _size_of_terms(squares: Squares, slopes: Array) -> Array:
    """That of the terms which cancel in X'X b - X'y, for a column of length 1."""
    return jnp.sqrt(squares.yy[:, None] + (slopes**2 * squares.diagonal).sum(-1, keepdims=True))


def _may_be_active(inputs: Inputs, slopes: Array) -> Array:
    """The active set, and the slopes that rounding could move off a kink or a bound."""
    squares, penalty, lam = inputs
    terms = jnp.sqrt(squares.diagonal) * _size_of_terms(squares, slopes)
    rounding = ROUNDINGS * epsilon(slopes) * terms
    gradient = squares.gradient(slopes)
    moves_up = penalty.violation(slopes, gradient - rounding, lam) != 0
    moves_down = penalty.violation(slopes, gradient + rounding, lam) != 0
    return penalty.active(slopes, lam) | moves_up | moves_down


def cancellation(inputs: Inputs, slopes: Array) -> jax.Array:
    """For each lam, how many times larger the gradient's terms are than the largest slope.

    Both are in the units of `_Hessian`. The rounding of the sums grows with those terms.
    """
    squares, penalty, lam = inputs
    size = jnp.sqrt(squares.diagonal + lam * penalty.l2)
    share_of_data = ratio(jnp.sqrt(squares.diagonal), size).max(-1, keepdims=True)
    terms = share_of_data * _size_of_terms(squares, slopes)
    largest = error_scale(slopes * size, np.ones((), bool), terms, epsilon(slopes))
    return (terms / largest).max((1, 2)).clip(1)


def solve_error(inputs: Inputs, slopes: Array) -> jax.Array:
    """For each lam, the error that H^-1 makes of an error of eps in its right side."""
    probes = np.random.default_rng(0).normal(size=(slopes.shape[-1], _PROBES))

    def magnified(hessian: _Hessian, rows: Array) -> Array:
        solved = hessian.solver()(varying_like(jnp.asarray(probes, rows.dtype), rows))
        return jnp.broadcast_to(jnp.abs(solved).max(1), rows.shape)

    active = _may_be_active(inputs, slopes)
    growth = _for_each_hessian(magnified, inputs, active, slopes).max((1, 2))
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
    active = inputs.penalty.active(slopes, inputs.lam)
    return slopes, forced - _for_each_hessian(_solved, inputs, active, change)
