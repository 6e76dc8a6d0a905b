"""How the optimal slopes respond to the sums: their derivatives, and their error from rounding.

The *active* slopes are those at no kink and no bound of the penalty. At the optimum they satisfy

    X'X b - X'y + lam penalty'(b) = 0

By the implicit function theorem, a change in any input moves them by -H^-1 times the change that it
makes in the left side, where H = X'X + lam diag(l2) on the active set. `with_implicit_derivatives`
gives that rule to autodiff. Rounding in the sums is such a change too: `cancellation` estimates its
size, and `solve_error` how much H^-1 magnifies it. The shapes are those of `cross_products.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.linalg import dense, lapack
from jaxreg.linalg.arrays import Array, Operator, epsilon, ratio
from jaxreg.linalg.batching import map_in_chunks
from jaxreg.linalg.meshes import varying_like
from jaxreg.linalg.modes import in_standard_modes
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import room_for
from jaxreg.objective.status import error_scale
from jaxreg.running.cross_products import SUM_ERROR_IN_EPS, CentredProblem, CrossProducts
from jaxreg.solvers.implicit import bound_motion

# One fit holds about this many n x n matrices, which decides how many fits are handled at once.
_MATRICES_PER_FIT = 4
# The number of random right sides that estimate the norm of H^-1. One of them may be nearly
# orthogonal to the weakest direction of H by chance, but this many are unlikely all to be.
_PROBES = 4


class _Hessian(NamedTuple):
    """H on the active set, scaled to a unit diagonal.

    Shapes are fixed in compiled code, so the rows and columns of inactive slopes are not removed.
    They are replaced by those of the identity.
    """

    matrix: Array  # (n, n)
    inv_scale: Array  # (n,): diag(H)^(-1/2) for active slopes, and 0 for the others

    @classmethod
    def of(cls, problem: CentredProblem, active: Array) -> "_Hessian":
        """Build it for a problem with a single lam, and one target's active set."""
        products, penalty, lam = problem
        hessian = products.xx + jnp.diag(lam * penalty.l2)
        scale = jnp.sqrt(jax.lax.stop_gradient(dense.diagonal_of(hessian)))
        inv_scale = ratio(1.0, scale) * active

        scaled = hessian * inv_scale * inv_scale[:, None]
        return cls(scaled + jnp.diag(inv_scale == 0), inv_scale)

    def solver(self) -> Operator:
        """Return a function that solves for each column of its argument, by Cholesky.

        The solutions are NaN if the matrix is singular, or rounding has made it indefinite.
        """
        factor = lapack.cholesky(jax.lax.stop_gradient(self.matrix))
        return lambda b: lapack.solve_backward(factor, lapack.solve_forward(factor, b))


def _for_each_hessian(
    function: Callable[[_Hessian, Array], Array],
    problem: CentredProblem,
    active: Array,
    values: Array,
) -> Array:
    """Apply `function(hessian, rows)` to each set of rows of `values` that share a Hessian.

    `values` and the result are shaped as the slopes are, and `active` broadcasts to that shape.
    A row here is a vector of n values, for one lam and one target. Each row has its own Hessian,
    except that the targets of a ridge share one if they have the same lam.
    """
    lam_count, targets, n = values.shape
    targets_share_hessian = problem.penalty.traits.ridge and problem.lam.shape[1] == 1
    if targets_share_hessian:
        lams = problem.lam.ravel()
    else:
        lams = jnp.broadcast_to(problem.lam, (lam_count, targets, 1)).ravel()

    # With a checkpoint, reverse mode builds each factor when it needs it, and stores none.
    @jax.checkpoint
    def apply_one(arguments: tuple[Array, Array, Array]) -> Array:
        lam, active, rows = arguments
        hessian = _Hessian.of(problem._replace(lam=lam), active[0])
        return function(hessian, rows)

    by_hessian = (len(lams), -1, n)
    active = jnp.broadcast_to(active, values.shape)
    arguments = (lams, active.reshape(by_hessian), values.reshape(by_hessian))
    chunk_size = room_for(_MATRICES_PER_FIT * n * n, values.dtype)
    return map_in_chunks(apply_one, arguments, chunk_size).reshape(values.shape)


# The error from rounding.


def cancellation(problem: CentredProblem, slopes: Array) -> jax.Array:
    """Return, for each lam, how many times larger the gradient's terms are than the largest slope.

    Rounding in the gradient is proportional to those terms, and the error of a fit is measured
    against the largest slope. Both are in the scaled units of `_Hessian`. The result is at least 1.
    """
    products, penalty, lam = problem
    scale = jnp.sqrt(products.diagonal + lam * penalty.l2)

    # In those units a column of X has a norm of at most 1, as the penalty makes up the rest.
    scaled_norms = ratio(jnp.sqrt(products.diagonal), scale)
    terms = scaled_norms.max(-1, keepdims=True) * _size_of_gradient_terms(products, slopes)

    all_are_slopes = np.ones((), bool)
    largest_slope = error_scale(slopes * scale, all_are_slopes, terms, epsilon(slopes))
    return (terms / largest_slope).max((1, 2)).clip(1)


def solve_error(problem: CentredProblem, slopes: Array) -> jax.Array:
    """Estimate, for each lam, the error in solving with H if the right side is wrong by eps.

    That is eps times the norm of H^-1, which is estimated by solving for a few random right sides.
    The result is at most 1, and is 1 where H is singular. `newton/ridge.py` makes the same estimate
    within its one solve. This one also serves an active set, and many lams.
    """
    n = slopes.shape[-1]
    probes = np.random.default_rng(0).normal(size=(n, _PROBES))

    def magnification(hessian: _Hessian, rows: Array) -> Array:
        solve = hessian.solver()
        solved = solve(varying_like(jnp.asarray(probes, rows.dtype), rows))
        return jnp.broadcast_to(jnp.abs(solved).max(1), rows.shape)

    active = _may_be_active(problem, slopes)
    inverse_norm = _for_each_hessian(magnification, problem, active, slopes).max((1, 2))
    error = jnp.nan_to_num(epsilon(slopes) * inverse_norm, nan=1)
    return error.clip(max=1)


def _size_of_gradient_terms(products: CrossProducts, slopes: Array) -> Array:
    """Return the size of the terms that cancel in X'X b - X'y, for a column of norm 1."""
    squared_effects = (slopes**2 * products.diagonal).sum(-1, keepdims=True)
    return jnp.sqrt(products.yy[:, None] + squared_effects)


def _may_be_active(problem: CentredProblem, slopes: Array) -> Array:
    """Mark the active slopes, and those that rounding could move off a kink or a bound."""
    products, penalty, lam = problem
    terms = jnp.sqrt(products.diagonal) * _size_of_gradient_terms(products, slopes)
    rounding = SUM_ERROR_IN_EPS * epsilon(slopes) * terms

    gradient = products.gradient(slopes)
    may_rise = penalty.violation(slopes, gradient - rounding, lam) != 0
    may_fall = penalty.violation(slopes, gradient + rounding, lam) != 0
    return penalty.active(slopes, lam) | may_rise | may_fall


# The derivatives.


@jax.custom_jvp
def with_implicit_derivatives(slopes: Array, problem: CentredProblem) -> Array:
    """Return the optimal slopes unchanged, but make autodiff see how they depend on the problem."""
    return slopes


@with_implicit_derivatives.defjvp
@in_standard_modes
def _implicit_jvp(
    primals: tuple[Array, CentredProblem], tangents: tuple[Array, CentredProblem]
) -> tuple[Array, Array]:
    """Return the slopes, and their change for a given change in the problem."""
    _, problem = primals
    _, problem_change = tangents
    # Calling the function again gives higher derivatives the same rule.
    slopes = with_implicit_derivatives(*primals)

    # A slope that is held at a bound moves with that bound.
    held_change = bound_motion(slopes, problem.penalty, problem_change.penalty, problem.lam)

    # The active slopes then move so as to keep their gradient at 0.
    _, gradient_change = jax.jvp(_cost_gradient, (slopes, problem), (held_change, problem_change))
    active = problem.penalty.active(slopes, problem.lam)
    correction = _for_each_hessian(_times_inverse, problem, active, gradient_change)
    return slopes, held_change - correction


def _cost_gradient(slopes: Array, problem: CentredProblem) -> Array:
    return problem.products.gradient(slopes) + problem.penalty.gradient(slopes, problem.lam)


def _times_inverse(hessian: _Hessian, rows: Array) -> Array:
    """Return H^-1 times each row.

    A singular H gives 0 and not NaN, so that it does not spoil the derivatives at other lams.
    """
    solve = hessian.solver()

    def solve_or_zero(_: Operator, b: Array) -> Array:
        # Testing on zeros does not depend on b, so the result stays linear in b for reverse mode.
        is_singular = jnp.isnan(solve(jnp.zeros_like(b[:, :1]))).any()
        return jnp.where(is_singular, 0, solve(b))

    solved = jax.lax.custom_linear_solve(
        lambda b: matmul(hessian.matrix, b),
        (rows * hessian.inv_scale).T,
        solve_or_zero,
        symmetric=True,
    )
    return solved.T * hessian.inv_scale
