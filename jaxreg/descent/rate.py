"""A learning rate at which descent cannot diverge."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxreg.linalg.arrays import Array
from jaxreg.objective import textbook
from jaxreg.objective.cost import evaluate
from jaxreg.objective.families import BaseFamily, Gaussian
from jaxreg.objective.problem import Problem

# Power iteration approaches the largest curvature from below, so its estimate is raised a little.
_POWER_STEPS, _POWER_MARGIN = 20, 1.05


def _curvature_bound(problem: Problem, theta: Array) -> Array:
    """A bound on each row's weighted curvature; the present value where there is no bound."""
    family: BaseFamily = problem.family
    x, y, weights, offset, _ = problem.rows
    if family.lipschitz is not None:
        return weights * family.lipschitz
    curvature = family.hessian_diagonal(textbook.predictor(theta, x, offset), y).max(1)
    return jnp.where(weights > 0, weights * jnp.where(curvature > 0, curvature, 1), 0)


def safe_rate(problem: Problem, lam: Array, theta: Array, batch_size: int | None) -> Array:
    """1 / L, where L is the largest curvature of the smooth part of J, by power iteration."""
    rows, bound, one = problem.rows, _curvature_bound(problem, theta), jnp.ones((), lam.dtype)
    # The gradient of least squares with y = 0 and these weights is X1' diag(bound) X1 v.
    squares = replace(
        problem,
        rows=rows._replace(y=jnp.zeros_like(rows.y[:, :1]), weights=bound, offset=None),
        family=Gaussian(),
        penalty=problem.penalty.least_norm(),
    )
    smooth = problem.masked_penalty.smooth_part()

    def multiply(_: Array, v: Array) -> Array:
        v = v / jnp.maximum(jnp.linalg.norm(v), jnp.finfo(v.dtype).tiny)
        product = evaluate(textbook.hand_gradient, v, squares, 0 * one, one)
        if smooth.convex and not smooth.separable:
            product += smooth.hessian_operator(theta[:1], lam.max())(v)
        return problem.hold_intercept(product)

    start = problem.hold_intercept(1.5 + jnp.cos(jnp.arange(theta.shape[1], dtype=lam.dtype) ** 2))
    top = jax.lax.fori_loop(0, _POWER_STEPS, multiply, start[None])
    lipschitz = _POWER_MARGIN * jnp.linalg.norm(top) + problem.penalty.curvature(lam).max(initial=0)
    if batch_size is not None and batch_size < len(bound):
        # A small batch may be ruled by its heaviest row.
        heaviest = jnp.where(bound > 0, bound * (1 + (rows.x**2).sum(1)), 0).max()
        lipschitz += heaviest * len(bound) / batch_size
    return rows.weights.sum() / jnp.where(lipschitz > 0, lipschitz, 1)
