"""The least-squares cost from X'X, which makes a step of descent cost n^2 instead of m n.

The mean squared loss is a quadratic in theta, so its second-order Taylor expansion about any point
is exact. With d = theta - origin, and g the gradient at the origin,

    loss(theta) = loss(origin) + g'd + ((d_0 + mean(X)'d_1..n)^2 + d_1..n' cov(X) d_1..n) / 2.

Two choices avoid cancellation. The origin is the unpenalized minimum, so the small loss of a nearly
exact fit is not a difference of large terms. And the means of X are kept apart from its
covariances, so a column whose mean is far from 0 keeps its digits.

`first_order.py` calls `from_gram` when there are enough steps to repay forming X'X. The iterates
are the same, up to rounding.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.descent.steps import SplitCost
from jaxreg.design.block import Block
from jaxreg.design.device_moments import device_gram, summarize
from jaxreg.design.scaled_rows import ScaledRows, sum_blocks
from jaxreg.design.standardization import Gram, Standardization
from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.linalg.batching import chunked_under_vmap
from jaxreg.linalg.cholesky import Factors
from jaxreg.linalg.dense import diagonal_of
from jaxreg.linalg.modes import in_standard_modes
from jaxreg.linalg.products import matmul
from jaxreg.objective.problem import Problem
from jaxreg.solvers.memory import fits_at_once

# Cholesky's rounding error grows as size * eps. So that collinear columns can be factored too, the
# diagonal is raised by the share _JITTER_FACTOR * (size + _JITTER_EXTRA_SIZE) * eps. The exact
# values are a tuning choice: they move the origin, about which the expansion is exact anyway.
_JITTER_FACTOR = 16
_JITTER_EXTRA_SIZE = 10


class _Expansion(NamedTuple):
    """The terms of the expansion in the module's docstring, in the units of X."""

    origin: Array  # (targets, n + 1), close to the unpenalized minimum
    loss: Array  # at the origin
    gradient: Array  # of the loss, at the origin
    column_means: Array  # (n + 1,), with 0 in the intercept's place
    # (n + 1, n + 1). The first entry of d @ moments is the change that d makes in the mean of eta.
    # The other entries are cov(X) d_1..n.
    moments: Array


_CostArguments = tuple[Array, _Expansion, Array]


def from_gram(cost: SplitCost, problem: Problem) -> SplitCost:
    """Return the same cost in a form that does not read the rows.

    The loss must be least squares, and the smooth part of the penalty a ridge.
    """
    expansion = chunked_under_vmap(_expand, problem, fits_at_once(problem))
    ridge = cost.lam * problem.masked_penalty.l2

    def smooth(theta: Array) -> Array:
        return _smooth_cost(problem.hold_intercept(theta), expansion, ridge)

    return cost._replace(smooth=smooth)


def _expand(problem: Problem) -> _Expansion:
    """Return the expansion of the problem's loss. It is differentiable in X, y and the weights."""
    rows = problem.rows.net_of_offset()

    # The centre and the origin are only reference points, so autodiff holds them constant.
    x_spread, y_spread, *_ = summarize(jax.lax.stop_gradient(rows))
    centring = Standardization.centring(x_spread.mean, y_spread.mean)
    centring = centring._replace(weight=rows.weights.sum())
    centred_rows = ScaledRows(rows, centring)
    centre = jnp.pad(x_spread.mean, (1, 0))

    gram = device_gram(centred_rows)
    origin = _approximate_minimum(jax.lax.stop_gradient(gram))
    loss, gradient = sum_blocks(_loss_and_gradient, centred_rows, origin, outputs=len(origin))

    # The means of [1, X - centre] are 1 and then zeros, but they carry the derivative of mean(X).
    centred_means = jnp.asarray(gram.zz[0])
    covariance = jnp.subtract(gram.zz, centred_means * centred_means[:, None])

    # The origin and the gradient go from the centred columns back to those of X.
    origin = centring.to_original(origin)
    gradient = gradient + gradient[:, :1] * centre

    column_means = (centre + centred_means).at[0].set(0)
    moments = covariance.at[:, 0].set(centre + centred_means)
    moments = moments.at[0, 1:].set(0)
    return _Expansion(origin, loss, gradient, column_means, moments)


def _approximate_minimum(gram: Gram) -> Array:
    """Solve each target's unpenalized normal equation by Cholesky. Returns (targets, n + 1)."""
    jitter = _JITTER_FACTOR * (len(gram.zz) + _JITTER_EXTRA_SIZE) * epsilon(gram.zz)
    matrices = gram.zz[None]
    diagonal = diagonal_of(gram.zz)
    has_nonzero_column = diagonal_of(gram.zz[None]) > 0
    factors = Factors.of(matrices, diagonal, has_nonzero_column, jitter)

    solutions = jax.vmap(factors.solve)(gram.zy[:, None])
    # If the factorization has failed, 0 is still a valid origin.
    return jnp.nan_to_num(solutions[:, 0])


def _loss_and_gradient(block: Block, theta: Array) -> tuple[Array, Array]:
    """Return what one block of rows contributes to the loss and to its gradient."""
    errors = block.X.matvec(theta) - block.y
    loss = matmul(block.weights, errors**2).sum() / 2
    gradient = block.X.rmatvec(block.weights[:, None] * errors)
    return loss, gradient


def _value_and_gradient(theta: Array, expansion: _Expansion, ridge: Array) -> tuple[Array, Array]:
    """Return the loss plus sum_j ridge_j theta_j^2 / 2, and the gradient of that."""
    move = theta - expansion.origin
    is_intercept = jnp.arange(theta.shape[1]) == 0
    product = matmul(move, expansion.moments)

    # The first term squares the change in the mean of eta. The rest add up to d' cov(X) d.
    terms = jnp.where(is_intercept, product, move) * product / 2
    terms += move * expansion.gradient + ridge * theta**2 / 2

    # XLA runs a product with ones more quickly than a sum along the axis.
    ones = jnp.ones_like(expansion.column_means)
    value = expansion.loss + matmul(terms, ones).sum()

    gradient = expansion.gradient + product
    gradient += product[:, :1] * expansion.column_means
    gradient += ridge * theta
    return value, gradient


@jax.custom_jvp
def _smooth_cost(theta: Array, expansion: _Expansion, ridge: Array) -> Array:
    value, _ = _value_and_gradient(theta, expansion, ridge)
    return value


@_smooth_cost.defjvp
@in_standard_modes
def _smooth_cost_jvp(primals: _CostArguments, tangents: _CostArguments) -> tuple[Array, Array]:
    """Let the value and its gradient in theta share one matrix product. Autodiff would make two."""
    theta, *parameters = primals
    theta_tangent, *parameter_tangents = tangents

    at_theta = partial(_value_and_gradient, theta)
    (value, gradient), (value_tangent, _) = jax.jvp(at_theta, parameters, parameter_tangents)
    return value, value_tangent + (gradient * theta_tangent).sum()
