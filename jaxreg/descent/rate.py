"""The step for minibatches with no learning rate: a rate for each centred column, and a safe size.

A minibatch says too little of the Hessian, or of a step's gain, for a preconditioner of its own.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.descent.steps import SplitCost
from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.linalg.meshes import varying_like
from jaxreg.linalg.products import matmul
from jaxreg.objective import textbook
from jaxreg.objective.cost import evaluate
from jaxreg.objective.families import BaseFamily, Gaussian
from jaxreg.objective.penalties.elastic import least_norm
from jaxreg.objective.problem import Problem

# Power iteration approaches the largest curvature from below, so its estimate is raised a little.
_POWER_STEPS, _POWER_MARGIN = 20, 1.05
_ROUNDINGS = 1e4  # a variance within so many squared rounding errors is that of a constant


class Scales(NamedTuple):
    """Descent steps as it would on the columns (X1 - centre) * inv_scale."""

    centre: Array  # (n + 1,), and 0 for the intercept
    inv_scale: Array

    @classmethod
    def of(cls, problem: Problem, lam: Array) -> "Scales":
        """They give least squares with this penalty a Hessian whose diagonal is 1."""
        x, _, weights, *_ = problem.without_junk().rows
        penalty = problem.masked_penalty
        shares = weights[:, None] / weights.sum()
        centre = (shares * x).sum(0) * problem.intercept
        variance = (shares * (x - centre) ** 2).sum(0)
        varies = variance > _ROUNDINGS * epsilon(x) ** 2 * centre**2
        diagonal = jnp.append(1, jnp.where(varies, variance, 1))
        diagonal = jnp.asarray(
            penalty.prox_metric(diagonal + lam.max() / weights.sum() * penalty.l2)
        )
        return cls(centre=jnp.pad(centre, (1, 0)), inv_scale=diagonal**-0.5)

    def scaled_gradient(self, gradient: Array) -> Array:
        return (gradient - gradient[:, :1] * self.centre) * self.inv_scale

    def uncentred(self, move: Array) -> Array:
        """A move on centred columns as one of theta."""
        return jnp.asarray(move).at[:, 0].add(-matmul(move, self.centre))

    def step(self, cost: SplitCost, theta: Array, rate: Array) -> tuple[Array, Array]:
        """The next theta, and J at this one."""
        value, gradient = jax.value_and_grad(cost.smooth)(theta)
        moved = theta - rate * self.inv_scale * self.scaled_gradient(gradient)
        moved = cost.kinks.prox(moved, rate * self.inv_scale**2 * cost.lam)
        intercept = theta[:, :1] + self.uncentred(moved - theta)[:, :1]
        return jnp.hstack([intercept, moved[:, 1:]]), value + cost.rest(theta)


def _curvature_bound(problem: Problem, theta: Array) -> Array:
    """A bound on each row's weighted curvature; the present value where there is no bound."""
    family: BaseFamily = problem.family
    x, y, weights, offset, _ = problem.without_junk().rows
    if family.lipschitz is not None:
        return weights * family.lipschitz
    curvature = family.hessian_diagonal(textbook.predictor(theta, x, offset), y).max(1)
    return jnp.where(weights > 0, weights * jnp.where(curvature > 0, curvature, 1), 0)


def safe_rate(problem: Problem, lam: Array, theta: Array, scales: Scales, batch_size: int) -> Array:
    """1 / L, where L is the largest scaled curvature of the smooth part of J."""
    rows, bound, one = problem.rows, _curvature_bound(problem, theta), jnp.ones((), lam.dtype)
    # The gradient of least squares with y = 0 and these weights is X1' diag(bound) X1 v.
    squares = replace(
        problem,
        rows=rows._replace(y=jnp.zeros_like(rows.y[:, :1]), weights=bound, offset=None),
        family=Gaussian(),
        penalty=least_norm(problem.penalty),
    )
    smooth = problem.masked_penalty.split()[0]

    def multiply(_: Array, v: Array) -> Array:
        v = v / jnp.maximum(jnp.linalg.norm(v), jnp.finfo(v.dtype).tiny)
        v = scales.uncentred(v * scales.inv_scale)
        product = evaluate(textbook.hand_gradient, v, squares, 0 * one, one)
        if smooth.traits.convex and not smooth.traits.elastic:
            product += smooth.curvature(theta[:1], theta[:1], lam.max()).times(v)
        return scales.scaled_gradient(problem.hold_intercept(product))

    start = problem.hold_intercept(1.5 + jnp.cos(jnp.arange(theta.shape[1], dtype=lam.dtype) ** 2))
    top = jax.lax.fori_loop(0, _POWER_STEPS, multiply, varying_like(start[None], lam))
    ridge = lam * problem.masked_penalty.l2 * scales.inv_scale**2
    lipschitz = _POWER_MARGIN * jnp.linalg.norm(top) + ridge.max()
    if batch_size < len(bound):
        # A small batch may be ruled by its heaviest row.
        z = (problem.without_junk().rows.x - scales.centre[1:]) * scales.inv_scale[1:]
        heaviest = jnp.where(bound > 0, bound * (1 + (z**2).sum(1)), 0).max()
        lipschitz += heaviest * len(bound) / batch_size
    return rows.weights.sum() / jnp.where(lipschitz > 0, lipschitz, 1)
