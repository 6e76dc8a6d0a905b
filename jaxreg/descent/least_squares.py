"""The least-squares cost from X'X: the same iterates, at n^2 a step instead of m n.

The quadratic is expanded about its minimum, so that a nearly exact fit keeps its digits.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.descent.steps import SplitCost
from jaxreg.design.block import Block
from jaxreg.design.device_moments import device_gram, summarize
from jaxreg.design.scaled_rows import ScaledRows, sum_blocks
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.linalg.batching import in_turns
from jaxreg.linalg.cholesky import Factors
from jaxreg.linalg.dense import diagonal_of
from jaxreg.linalg.modes import in_standard_modes
from jaxreg.linalg.products import matmul
from jaxreg.objective.problem import Problem
from jaxreg.solvers.memory import fits_at_once


class _Expansion(NamedTuple):
    """The mean loss to second order, which is exact."""

    best: Array  # theta at about the minimum
    least: Array  # the loss there
    gradient: Array
    mean: Array  # of [0, X]
    # Turns a move from `best` into the change in the mean of eta, then its covariances with X.
    # Keeping the two apart keeps the digits of a column whose mean is far from 0.
    response: Array


_Arguments = tuple[Array, _Expansion, Array]


def _at_point(block: Block, theta: Array) -> tuple[Array, Array]:
    errors, w = block.X.matvec(theta) - block.y, block.weights
    return matmul(w, errors**2).sum() / 2, block.X.rmatvec(w[:, None] * errors)


def _expand(problem: Problem) -> _Expansion:
    rows = problem.rows.net_of_offset()
    x, y, *_ = summarize(jax.lax.stop_gradient(rows))
    scaling = Standardization.centring(x.mean, y.mean)._replace(weight=rows.weights.sum())
    centred, pivot = ScaledRows(rows, scaling), jnp.pad(x.mean, (1, 0))
    gram = device_gram(centred)
    zz, zy, _ = jax.lax.stop_gradient(gram)
    jitter = 16 * (len(zz) + 10) * epsilon(zz)
    system = Factors.of(zz[None], diagonal_of(zz), diagonal_of(zz[None]) > 0, jitter)
    best = jnp.nan_to_num(jax.vmap(system.solve)(zy[:, None])[:, 0])
    least, gradient = sum_blocks(_at_point, centred, best, outputs=len(best))
    drift = jnp.asarray(gram.zz[0])  # 1, then 0s, but with the derivative of the means
    covariance = jnp.subtract(gram.zz, drift * drift[:, None])
    return _Expansion(
        best=scaling.to_original(best),
        least=least,
        gradient=gradient + gradient[:, :1] * pivot,
        mean=(pivot + drift).at[0].set(0),
        response=covariance.at[:, 0].set(pivot + drift).at[0, 1:].set(0),
    )


def _value_and_gradient(theta: Array, about: _Expansion, ridge: Array) -> tuple[Array, Array]:
    away, is_intercept = theta - about.best, jnp.arange(theta.shape[1]) == 0
    change = matmul(away, about.response)
    terms = jnp.where(is_intercept, change, away) * change / 2
    terms += away * about.gradient + ridge * theta**2 / 2
    value = about.least + matmul(terms, jnp.ones_like(about.mean)).sum()  # XLA's quickest sum
    return value, about.gradient + change + change[:, :1] * about.mean + ridge * theta


@jax.custom_jvp
def _cost(theta: Array, about: _Expansion, ridge: Array) -> Array:
    return _value_and_gradient(theta, about, ridge)[0]


@_cost.defjvp
@in_standard_modes
def _cost_jvp(primals: _Arguments, tangents: _Arguments) -> tuple[Array, Array]:
    """Value and gradient share one product, where `jax.grad` would make two."""
    (theta, *rest), (dtheta, *drest) = primals, tangents
    (value, gradient), (change, _) = jax.jvp(partial(_value_and_gradient, theta), rest, drest)
    return value, change + (gradient * dtheta).sum()


def from_gram(cost: SplitCost, problem: Problem) -> SplitCost:
    """The same cost, with no pass over the rows."""
    about = in_turns(_expand, problem, fits_at_once(problem))
    ridge = cost.lam * problem.masked_penalty.l2
    return cost._replace(smooth=lambda theta: _cost(problem.hold_intercept(theta), about, ridge))
