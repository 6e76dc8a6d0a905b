"""The loss in the user's own coordinates, as descent sees it, and a safe rate to descend it at."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxreg.design.block import Block, weighted
from jaxreg.design.device import DeviceRows, sum_blocks
from jaxreg.design.moments import Moments
from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.linalg.products import matmul
from jaxreg.objective.cost import loss_by_autodiff
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.problem import Problem
from jaxreg.solvers.linear import ActiveSystem

# theta of shape (targets, n + 1) -> the mean loss, and its gradient by jax.grad
MeanLoss = Callable[[Array], tuple[Array, Array]]

# Power iteration approaches the largest curvature from below, so its estimate is raised a little.
_POWER_STEPS, _POWER_MARGIN = 20, 1.05


def from_rows(rows: DeviceRows, family: BaseFamily, weight: Array) -> MeanLoss:
    def mean_loss(theta: Array) -> tuple[Array, Array]:
        value, gradient = sum_blocks(loss_by_autodiff, rows, family, theta)
        return value / weight, gradient / weight

    return mean_loss


def _centred_loss(
    block: Block, family: BaseFamily, mean: Array, theta: Array
) -> tuple[Array, Array]:
    n = block.X.shape[1]
    X = block.X.scaled(mean[:n], jnp.ones(n + 1, mean.dtype))
    return loss_by_autodiff(block._replace(X=X, y=block.y - mean[n:]), family, theta)


def from_moments(rows: DeviceRows, family: BaseFamily, moments: Moments) -> MeanLoss:
    """Least squares at n^2 a step instead of m n, with the same iterates.

    The quadratic is expanded about its minimum, so that a nearly exact fit keeps its digits.
    """
    n, mean, weight = rows.shape[1], moments.mean, moments.weight
    centred = moments.about(mean)
    assert centred.xx is not None and centred.xy is not None
    covariance, (xx, xy) = centred.xx / weight, jax.lax.stop_gradient((centred.xx, centred.xy))
    system = ActiveSystem.of(xx, jnp.ones(n, bool), jitter=16 * (n + 10) * epsilon(xx))
    best = jnp.nan_to_num(jax.vmap(system.solve, in_axes=1)(xy))
    least, tilt = sum_blocks(_centred_loss, rows, family, mean, jnp.pad(best, ((0, 0), (1, 0))))

    def mean_loss(theta: Array) -> Array:
        level = theta[:, 0] + matmul(theta[:, 1:], mean[:n]) - mean[n:]
        away = theta[:, 1:] - best
        rise = away * (tilt[:, 1:] / weight + matmul(away, covariance) / 2)
        return least / weight + (level**2).sum() / 2 + rise.sum()

    return jax.value_and_grad(mean_loss)


def _curvature_bound(block: Block, family: BaseFamily, theta: Array) -> Array:
    """A bound on each row's weighted curvature; the present value where there is no bound."""
    if family.lipschitz is not None:
        return block.weights[:, None] * family.lipschitz
    curvature = family.hessian_diagonal(block.predictor(theta), block.y).max(1, keepdims=True)
    return weighted(block.weights, jnp.where(curvature > 0, curvature, 1))


def _bound_product(block: Block, family: BaseFamily, theta: Array, v: Array) -> Array:
    return block.X.rmatvec(_curvature_bound(block, family, theta) * block.X.matvec(v))


def safe_rate(problem: Problem, lam: Array, theta: Array, batch_size: int | None) -> Array:
    """1 / L, where L is the largest curvature of the smooth part of J, by power iteration."""
    rows, family, m = problem.rows, problem.family, problem.rows.shape[0]

    def multiply(_: Array, v: Array) -> Array:
        v = v / jnp.maximum(jnp.linalg.norm(v), jnp.finfo(v.dtype).tiny)
        return problem.hold_intercept(sum_blocks(_bound_product, rows, family, theta, v))

    start = problem.hold_intercept(1.5 + jnp.cos(jnp.arange(theta.shape[1], dtype=lam.dtype) ** 2))
    top = jax.lax.fori_loop(0, _POWER_STEPS, multiply, start[None])
    lipschitz = _POWER_MARGIN * jnp.linalg.norm(top) + problem.penalty.curvature(lam).max(initial=0)
    if batch_size is not None and batch_size < m:
        # A small batch may be ruled by its heaviest row.
        bound = _curvature_bound(rows.as_block(), family, theta)[:, 0]
        heaviest = jnp.where(rows.weights > 0, bound * (1 + (rows.x**2).sum(1)), 0).max()
        lipschitz += heaviest * m / batch_size
    return rows.weights.sum() / jnp.where(lipschitz > 0, lipschitz, 1)


def minibatch(
    problem: Problem, key: Array, size: int, step: Array, order: Array
) -> tuple[MeanLoss, Array]:
    """This step's loss, and the order of the rows, which each epoch shuffles anew."""
    rows, m = problem.rows, problem.rows.shape[0]
    place = step % (m // size)
    order = jax.lax.cond(
        place == 0, lambda: jax.random.permutation(jax.random.fold_in(key, step), m), lambda: order
    )
    chosen = jax.lax.dynamic_slice_in_dim(order, place * size, size)
    if rows.layout.mesh is None:
        batch = rows.pick(lambda a: a[chosen])
    else:  # rows stay on their devices
        batch = rows._replace(weights=rows.weights * jnp.zeros(m, bool).at[chosen].set(True))
    return from_rows(batch, problem.family, rows.weights.sum() * size / m), order
