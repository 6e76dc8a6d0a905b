"""`Moments.solve` and `Moments.cost` on checked arguments.

The intercept is not penalized, so the slopes are those of the centred problem, and the intercept
is the mean of y less that of X times the slopes. theta is (lams, targets, n + 1), and lam is
(lams, 1 or targets, 1).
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
from jaxreg.running.optimum import optimum
from jaxreg.running.sensitivity import Inputs, differentiable
from jaxreg.running.squares import Squares
from jaxreg.running.sums import Sums
from jaxreg.solvers.results import Solution
from jaxreg.solvers.unpenalized import Unpenalized


def _checked(
    sums: Sums, penalty: PenaltyTerm, lam: Array, standardize: bool
) -> tuple[Inputs, Array]:
    """The inputs, and whether each lam's are valid.

    Bad values get harmless stand-ins, so that they cost no time and spoil no other lam.
    """
    squares = Squares.of(sums)
    has_sums = squares.valid()
    nothing = jax.tree.map(jnp.zeros_like, squares)._replace(weight=jnp.ones_like(squares.weight))
    squares = choose(has_sums, squares, nothing)
    has_penalty = penalty.valid()
    penalty = jax.tree.map(lambda part: jnp.where(has_penalty, part, 0), penalty)
    if standardize:
        x = Spread(mean=sums.x.pivot, variance=ratio(squares.diagonal, squares.weight))
        penalty = ColumnScales.of(x, intercept=True).on_raw_columns(penalty)
    has_lam = (lam >= 0) & (lam < jnp.inf)
    inputs = Inputs(squares, penalty, jnp.where(has_lam, lam, 1))
    return inputs, has_sums & has_penalty & has_lam.all((1, 2))


def _best_intercept(sums: Sums, slopes: Array) -> Array:
    weight = sums.weight.value
    return sums.y.mean(weight).ravel() - matmul(slopes, sums.x.mean(weight))


def _at_best_intercept(inputs: Inputs, slopes: Array) -> Array:
    """J for each lam, summed over the targets."""
    squares, penalty, lam = inputs
    total = squares.squared_error(slopes) / 2 + penalty.value(slopes, lam)
    return total.sum(1) / squares.weight


def cost(
    sums: Sums, theta: Array, penalty: PenaltyTerm, lam: Array, standardize: bool
) -> jax.Array:
    inputs, valid = _checked(sums, penalty, lam, standardize)
    slopes = theta[..., 1:]
    bias = theta[..., 0] - _best_intercept(sums, slopes)
    value = _at_best_intercept(inputs, slopes) + (bias**2).sum(1) / 2
    if penalty.traits.bounded:
        value += jnp.where((penalty.clip(slopes) != slopes).any((1, 2)), jnp.inf, 0)
    return jnp.where(valid, 1, jnp.nan) * value


def solve(
    sums: Sums, penalty: PenaltyTerm, lam: Array, standardize: bool, unpenalized: Unpenalized
) -> Solution:
    inputs, valid = _checked(sums, penalty, lam, standardize)
    found = optimum(inputs, unpenalized)
    slopes = differentiable(found.slopes, inputs)
    theta = jnp.concatenate([_best_intercept(sums, slopes)[..., None], slopes], -1)
    return Solution(
        theta=jnp.where(valid[:, None, None], theta, jnp.nan),
        cost=jnp.where(valid, _at_best_intercept(inputs, slopes), jnp.nan),
        residual=jnp.where(valid, found.residual, jnp.nan),
        steps=jnp.asarray(found.steps),
        status=jnp.where(valid, found.status, int(Status.INVALID_INPUT)),
    )
