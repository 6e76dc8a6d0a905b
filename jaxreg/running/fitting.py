"""The computations behind `Moments.solve` and `Moments.cost`, once their shapes are checked.

The intercept is not penalized. So the slopes b are those of the centred problem in
`cross_products.py`, and the best intercept for any slopes is mean(y) - mean(X) b.

theta has shape (lams, targets, n + 1), and lam has shape (lams, 1 or targets, 1).
"""

import jax
import jax.numpy as jnp

from jaxreg.design.standardization import Spread
from jaxreg.linalg.arrays import Array, ratio
from jaxreg.linalg.loops import choose
from jaxreg.linalg.products import matmul
from jaxreg.objective.column_scales import ColumnScales
from jaxreg.objective.penalties import PenaltyTerm
from jaxreg.objective.status import Status
from jaxreg.running.cross_products import CentredProblem, CrossProducts
from jaxreg.running.optimum import optimum
from jaxreg.running.sensitivity import with_implicit_derivatives
from jaxreg.running.sums import Sums
from jaxreg.solvers.results import Solution
from jaxreg.solvers.unpenalized import Unpenalized


def solve(
    sums: Sums, penalty: PenaltyTerm, lam: Array, standardize: bool, unpenalized: Unpenalized
) -> Solution:
    """Return the fit for each lam. A fit with invalid inputs is NaN, with status INVALID_INPUT."""
    problem, is_valid = _centred_problem(sums, penalty, lam, standardize)
    fits = optimum(problem, unpenalized)
    slopes = with_implicit_derivatives(fits.slopes, problem)

    intercept = _best_intercept(sums, slopes)
    theta = jnp.concatenate([intercept[..., None], slopes], -1)
    return Solution(
        theta=jnp.where(is_valid[:, None, None], theta, jnp.nan),
        cost=jnp.where(is_valid, _cost_at_best_intercept(problem, slopes), jnp.nan),
        residual=jnp.where(is_valid, fits.residual, jnp.nan),
        steps=jnp.asarray(fits.steps),
        status=jnp.where(is_valid, fits.status, int(Status.INVALID_INPUT)),
    )


def cost(
    sums: Sums, theta: Array, penalty: PenaltyTerm, lam: Array, standardize: bool
) -> jax.Array:
    """Return J for each theta: infinite outside the bounds, and NaN for invalid inputs."""
    problem, is_valid = _centred_problem(sums, penalty, lam, standardize)
    slopes = theta[..., 1:]

    # An intercept that misses the best one adds its squared miss to the mean squared error.
    bias = theta[..., 0] - _best_intercept(sums, slopes)
    value = _cost_at_best_intercept(problem, slopes) + (bias**2).sum(1) / 2

    if penalty.traits.bounded:
        out_of_bounds = (penalty.clip(slopes) != slopes).any((1, 2))
        value += jnp.where(out_of_bounds, jnp.inf, 0)
    # Multiplying by NaN makes the derivatives NaN too, which selecting NaN would not.
    return jnp.where(is_valid, 1, jnp.nan) * value


def _centred_problem(
    sums: Sums, penalty: PenaltyTerm, lam: Array, standardize: bool
) -> tuple[CentredProblem, Array]:
    """Return the problem for the slopes, and for each lam whether its inputs are valid.

    Compiled code cannot raise an error. Invalid values are replaced by harmless ones, so that they
    neither keep a solver running nor spoil the fits at other lams.
    """
    products = CrossProducts.of(sums)
    sums_are_valid = products.valid()
    placeholder = jax.tree.map(jnp.zeros_like, products)
    placeholder = placeholder._replace(weight=jnp.ones_like(products.weight))
    products = choose(sums_are_valid, products, placeholder)

    penalty_is_valid = penalty.valid()
    penalty = jax.tree.map(lambda part: jnp.where(penalty_is_valid, part, 0), penalty)
    if standardize:
        variance = ratio(products.diagonal, products.weight)
        scales = ColumnScales.of(Spread(mean=sums.x.pivot, variance=variance), intercept=True)
        penalty = scales.on_raw_columns(penalty)

    lam_is_valid = (lam >= 0) & (lam < jnp.inf)
    lam = jnp.where(lam_is_valid, lam, 1)

    is_valid = sums_are_valid & penalty_is_valid & lam_is_valid.all((1, 2))
    return CentredProblem(products, penalty, lam), is_valid


def _best_intercept(sums: Sums, slopes: Array) -> Array:
    """Return mean(y) - mean(X) b, of shape (lams, targets)."""
    weight = sums.weight.value
    return sums.y.mean(weight).ravel() - matmul(slopes, sums.x.mean(weight))


def _cost_at_best_intercept(problem: CentredProblem, slopes: Array) -> Array:
    """Return J for each lam, summed over the targets."""
    products, penalty, lam = problem
    by_target = products.squared_error(slopes) / 2 + penalty.value(slopes, lam)
    return by_target.sum(1) / products.weight
