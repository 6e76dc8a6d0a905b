"""Least squares with a smooth penalty, in closed form: one factorization for all lams."""

import jax.numpy as jnp

from jaxreg.objective.families import BaseFamily
from jaxreg.objective.moments import Moments
from jaxreg.objective.numerics import Array, epsilon, kernel, matmul
from jaxreg.objective.penalties import Terms
from jaxreg.solvers.losses import make_quadratic
from jaxreg.solvers.pencil import Pencil, by_cholesky, typical_lam
from jaxreg.solvers.results import Fits
from jaxreg.solvers.task import Limits, Task, make_task


def shared_pencil(zz: Array, task: Task, lams: Array) -> tuple[Pencil, Array, Array]:
    """The pencil, its divisors for each lam, and the relative error that rounding in Z'Z causes."""
    lam = jnp.clip(typical_lam(task.terms.l2), lams.min(), lams.max())
    pencil, worst = by_cholesky(zz, task, lam, jnp.ones_like(lam), lams.size > 1)
    divisors = pencil.divisors(lams[..., None])
    stretch = jnp.where(lam > 0, lams / lam, 0)[..., None]
    growth = (((pencil.basis**2).sum(0) + stretch) / divisors).max(-1)
    return pencil, divisors, jnp.where(worst < jnp.inf, epsilon(zz) * growth, jnp.inf)


@kernel()
def closed_form(
    moments: Moments,
    family: BaseFamily,
    terms: Terms,
    intercept: Array,
    limits: Limits,
    lams: Array,
) -> tuple[Fits, Array]:
    """Fits in the units of X for lams of shape (count, 1 or targets), and the scaled theta."""
    task = make_task(moments, family, terms, intercept, limits)
    zz, zy, yy = make_quadratic(moments, task)
    lams = lams / moments.weight
    pencil, divisors, error = shared_pencil(zz, task, lams)
    theta = pencil.solve(zy, divisors)
    gradient = matmul(theta, zz) + lams[..., None] * task.terms.l2 * theta - zy
    step = pencil.solve(gradient, divisors)
    residual = jnp.maximum(task.residual(step, theta, jnp.arange(len(yy))), error)
    cost = jnp.maximum(yy + (theta * (gradient - zy)).sum(-1), 0) / 2
    theta, one = theta - step, jnp.ones(cost.shape, jnp.int32)
    fits = Fits(task.coordinates.restore(theta, terms), cost, residual, one, 0 * one)
    return fits, jnp.where(residual[..., None] < 1e-3, theta, jnp.nan)
