"""Step lengths for minibatch descent, where the user gives no learning rate.

A minibatch says too little about the Hessian for a Newton step, and too little about a step's gain
for a line search. So two things are fixed before the first step, from all the rows:

- `Preconditioner` makes descent behave as it would on centred columns of unit scale. It is a
  diagonal (Jacobi) preconditioner, applied after centring.
- `safe_rate` is 1 / L. L is the Lipschitz constant of the preconditioned gradient, as power
  iteration estimates it, plus an allowance for the noise of a minibatch.

Below, X1 is [1, X].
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

# Each power iteration is a pass over the rows, and a rate needs only a rough eigenvalue. The count
# is a tuning choice.
_POWER_ITERATIONS = 20

# Power iteration approaches the largest eigenvalue from below, so its estimate is raised a little.
_POWER_MARGIN = 1.05

# Rounding in its mean gives a constant column a variance of about (eps * mean)^2. A column counts
# as constant up to this multiple of that, which is an sd of 100 rounding errors.
_CONSTANT_COLUMN_MARGIN = 1e4


class Preconditioner(NamedTuple):
    """Takes steps in theta as descent would take them on the columns (X1 - centre) * inv_scale."""

    centre: Array  # (n + 1,), with 0 in the intercept's place
    inv_scale: Array  # (n + 1,)

    @classmethod
    def of(cls, problem: Problem, lam: Array) -> "Preconditioner":
        """Return the scaling under which penalized least squares has a Hessian of unit diagonal."""
        rows = problem.without_junk().rows
        penalty = problem.masked_penalty

        # Without an intercept to absorb the shift, the columns cannot be centred.
        shares = rows.weights[:, None] / rows.weights.sum()
        centre = (shares * rows.x).sum(0) * problem.intercept
        variance = (shares * (rows.x - centre) ** 2).sum(0)
        varies = variance > _CONSTANT_COLUMN_MARGIN * epsilon(rows.x) ** 2 * centre**2

        loss_diagonal = jnp.append(1, jnp.where(varies, variance, 1))
        ridge_diagonal = lam.max() / rows.weights.sum() * penalty.l2
        # A prox may need equal step lengths, as that of the group lasso does within a group.
        diagonal = jnp.asarray(penalty.prox_metric(loss_diagonal + ridge_diagonal))
        return cls(centre=jnp.pad(centre, (1, 0)), inv_scale=diagonal**-0.5)

    def scaled_gradient(self, gradient: Array) -> Array:
        """Convert a gradient in theta to one in the coefficients of the centred, scaled columns."""
        return (gradient - gradient[:, :1] * self.centre) * self.inv_scale

    def uncentred(self, move: Array) -> Array:
        """Convert a move in the coefficients of the centred columns to a move in theta."""
        return jnp.asarray(move).at[:, 0].add(-matmul(move, self.centre))

    def step(self, cost: SplitCost, theta: Array, rate: Array) -> tuple[Array, Array]:
        """Return theta after one preconditioned proximal gradient step, and J before that step."""
        smooth_value, gradient = jax.value_and_grad(cost.smooth)(theta)
        moved = theta - rate * self.inv_scale * self.scaled_gradient(gradient)
        moved = cost.nonsmooth.prox(moved, rate * self.inv_scale**2 * cost.lam)

        # Centring changes only the intercept. The slopes are taken straight from the prox, so that
        # they lie exactly at 0 or at their bounds.
        intercept = theta[:, :1] + self.uncentred(moved - theta)[:, :1]
        new_theta = jnp.hstack([intercept, moved[:, 1:]])
        return new_theta, smooth_value + cost.nonsmooth_value(theta)


def safe_rate(
    problem: Problem, lam: Array, theta: Array, preconditioner: Preconditioner, batch_size: int
) -> Array:
    """Return 1 / L, where L estimates the largest preconditioned curvature of J's smooth part.

    L is the sum of a term for the loss, one for the ridge, and one for the noise of a minibatch.
    """
    m = problem.rows.shape[0]
    row_curvatures = _row_curvature_bounds(problem, theta)

    eigenvector = _power_iteration(problem, lam, theta, preconditioner, row_curvatures)
    ridge = lam * problem.masked_penalty.l2 * preconditioner.inv_scale**2
    lipschitz = _POWER_MARGIN * jnp.linalg.norm(eigenvector) + ridge.max()

    if batch_size < m:
        # Each row of a minibatch stands for m / batch_size rows, so one row may dominate it.
        steepest_row = _largest_row_hessian(problem, preconditioner, row_curvatures)
        lipschitz += steepest_row * m / batch_size

    # The curvatures above are those of the summed loss, and J is a mean.
    return problem.rows.weights.sum() / jnp.where(lipschitz > 0, lipschitz, 1)


def _row_curvature_bounds(problem: Problem, theta: Array) -> Array:
    """Return a bound on w_i loss''(eta_i) for each row, of shape (m,).

    Some families, such as the Poisson, have no bound. For them this is the curvature at theta, and
    the loop in `first_order.py` halves the rate whenever a step raises the cost.
    """
    family: BaseFamily = problem.family
    rows = problem.without_junk().rows
    if family.lipschitz is not None:
        return rows.weights * family.lipschitz

    eta = textbook.predictor(theta, rows.x, rows.offset)
    curvature = family.hessian_diagonal(eta, rows.y).max(1)

    has_weight = rows.weights > 0
    positive_curvature = jnp.where(curvature > 0, curvature, 1)
    return jnp.where(has_weight, rows.weights * positive_curvature, 0)


def _power_iteration(
    problem: Problem,
    lam: Array,
    theta: Array,
    preconditioner: Preconditioner,
    row_curvatures: Array,
) -> Array:
    """Return a vector whose norm estimates the largest eigenvalue of the preconditioned Hessian.

    That Hessian is X1' diag(row_curvatures) X1, plus the penalty's if the penalty is smooth, convex
    and not a ridge. `safe_rate` adds the curvature of a ridge itself.
    """
    one = jnp.ones((), lam.dtype)

    # At v, the gradient of least squares with y = 0 and the weights c is X1' diag(c) X1 v. Going
    # through `evaluate` lets the product run on a mesh, or a block of rows at a time.
    zero_y = jnp.zeros_like(problem.rows.y[:, :1])
    least_squares = replace(
        problem,
        rows=problem.rows._replace(y=zero_y, weights=row_curvatures, offset=None),
        family=Gaussian(),
        penalty=least_norm(problem.penalty),
    )
    smooth_penalty, _ = problem.masked_penalty.split()

    def multiply(_iteration: Array, vector: Array) -> Array:
        norm = jnp.maximum(jnp.linalg.norm(vector), jnp.finfo(vector.dtype).tiny)
        move = preconditioner.uncentred(vector / norm * preconditioner.inv_scale)

        product = evaluate(textbook.hand_gradient, move, least_squares, lam=0 * one, m=one)
        if smooth_penalty.traits.convex and not smooth_penalty.traits.elastic:
            penalty_hessian = smooth_penalty.curvature(theta[:1], theta[:1], lam.max())
            product += penalty_hessian.times(move)

        return preconditioner.scaled_gradient(problem.hold_intercept(product))

    # An irregular start is unlikely to be orthogonal to the top eigenvector, and needs no key.
    indices = jnp.arange(theta.shape[1], dtype=lam.dtype)
    start = problem.hold_intercept(1.5 + jnp.cos(indices**2))
    return jax.lax.fori_loop(0, _POWER_ITERATIONS, multiply, varying_like(start[None], lam))


def _largest_row_hessian(
    problem: Problem, preconditioner: Preconditioner, row_curvatures: Array
) -> Array:
    """Return the largest norm of any one row's preconditioned Hessian.

    That norm is c_i (1 + |z_i|^2), where c_i is the row's curvature and z_i its scaled features.
    """
    x = problem.without_junk().rows.x
    z = (x - preconditioner.centre[1:]) * preconditioner.inv_scale[1:]

    has_curvature = row_curvatures > 0
    squared_norms = 1 + (z**2).sum(1)
    return jnp.where(has_curvature, row_curvatures * squared_norms, 0).max()
