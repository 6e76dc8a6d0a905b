"""The smooth part of J in the user's own coordinates, as descent sees it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_factor, cho_solve

from jaxreg.objective.cost import hold_intercept, predictor, summed_loss
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.moments import Moments
from jaxreg.objective.numerics import Array, epsilon, matmul
from jaxreg.objective.problem import Problem
from jaxreg.objective.rows import Rows, total, weighted

# theta of shape (targets, n + 1) -> the mean loss, and its gradient by jax.grad
MeanLoss = Callable[[Array], tuple[Array, Array]]


def _block_loss(block: Rows, family: BaseFamily, theta: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(summed_loss, 2)(block, family, theta)


def from_rows(rows: Rows, family: BaseFamily, weight: Array) -> MeanLoss:
    return lambda theta: jax.tree.map(lambda a: a / weight, total(_block_loss, rows, family, theta))


def _block_errors(block: Rows, moments: Moments, slopes: Array) -> tuple[Array, Array]:
    n, mean = block.shape[1], moments.mean
    X = block.X.scaled(mean[:n], jnp.ones(n + 1, mean.dtype))
    y = (block.y if block.offset is None else block.y - block.offset) - mean[n:]
    error = X.times(jnp.pad(slopes, ((0, 0), (1, 0)))) - y
    pull = block.weights[:, None] * error / moments.weight
    return (pull * error).sum() / 2, X.back(pull)[:, 1:]


def from_moments(rows: Rows, moments: Moments) -> MeanLoss:
    """Least squares at n^2 a step instead of m n, with the same iterates.

    The quadratic is expanded about its minimum, so that a nearly exact fit keeps its digits.
    """
    n, mean = rows.shape[1], moments.mean
    centred = moments.about(mean)
    covariance = centred.xx / moments.weight
    xx, xy = jax.lax.stop_gradient((centred.xx, centred.xy))
    ridge = jnp.where(xx.diagonal() > 0, 16 * (n + 10) * epsilon(xx) * xx.diagonal(), 1)
    best = jnp.nan_to_num(cho_solve(cho_factor(xx + jnp.diag(ridge)), xy).T)
    least, tilt = total(_block_errors, rows, moments, best)

    def mean_loss(theta: Array) -> Array:
        level = theta[:, 0] + matmul(theta[:, 1:], mean[:n]) - mean[n:]
        away = theta[:, 1:] - best
        return least + (level**2).sum() / 2 + (away * (tilt + matmul(away, covariance) / 2)).sum()

    return jax.value_and_grad(mean_loss)


def _curvature(block: Rows, family: BaseFamily, theta: Array) -> Array:
    """A bound on each row's weighted curvature; the present value where there is no bound."""
    if family.steepest is not None:
        return block.weights[:, None] * family.steepest
    curvature = family.curvature(predictor(theta, block), block.y).max(1, keepdims=True)
    return weighted(block.weights, jnp.where(curvature > 0, curvature, 1))


def _block_power(block: Rows, family: BaseFamily, theta: Array, v: Array) -> Array:
    return block.X.back(_curvature(block, family, theta) * block.X.times(v))


def _block_diagonal(block: Rows, family: BaseFamily, theta: Array, centre: Array) -> Array:
    X = block.X.scaled(centre, jnp.ones(len(centre) + 1, centre.dtype))
    return X.squares(weighted(block.weights, family.curvature(predictor(theta, block), block.y)))


def safe_rate(
    problem: Problem, lam: Array, theta: Array, batch: int | None, intercept: bool
) -> Array:
    """1 / L, where L is the largest curvature of the smooth part of J, by power iteration."""
    rows, family, terms = problem

    def multiply(_: Array, v: Array) -> Array:
        v = v / jnp.maximum(jnp.linalg.norm(v), jnp.finfo(v.dtype).tiny)
        return hold_intercept(total(_block_power, rows, family, theta, v), intercept)

    start = hold_intercept(
        1.5 + jnp.cos(jnp.arange(theta.shape[1], dtype=lam.dtype) ** 2), intercept
    )
    steepest = 1.05 * jnp.linalg.norm(jax.lax.fori_loop(0, 20, multiply, start[None]))
    if batch is not None and batch < rows.shape[0]:
        tidy = rows.tidy()
        heaviest = (_curvature(tidy, family, theta)[:, 0] * (1 + (tidy.X.x**2).sum(1))).max()
        steepest += heaviest * rows.shape[0] / batch
    steepest += lam * terms.l2.max(initial=0)
    return rows.weights.sum() / jnp.where(steepest > 0, steepest, 1)


def coordinate_curvature(problem: Problem, theta: Array, centre: Array) -> Array:
    """The diagonal of the summed loss's Hessian, with the columns centred."""
    return total(_block_diagonal, problem.rows, problem.family, theta, centre)
