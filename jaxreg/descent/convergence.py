"""The test of whether first-order descent has reached the optimum.

Small steps prove nothing, since a small learning rate gives them anywhere. So this module applies
the stopping rule of `solve`: it computes the Newton step from the last theta, in standardized
coordinates, and compares the step's relative size with the default tolerance. The step is measured
but not taken. `first_order.py` calls `has_converged` once, after its loop.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from jaxreg.linalg.arrays import Array
from jaxreg.newton.hessians.products import Products
from jaxreg.newton.methods import Setting, methods
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.sharing import Build
from jaxreg.newton.state import Point
from jaxreg.newton.subproblem import newton_step
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import Tolerances
from jaxreg.solvers.scaling import for_solving, scaled

# Each step of conjugate gradients costs about as much as a step of descent, so the test takes few.
_MAX_CG_STEPS = 20

# A truncated solve may understate the Newton step, so the solve aims at this share of the
# tolerance. The exact value is a tuning choice.
_SOLVE_MARGIN = 0.3


def has_converged(problem: Problem, lam: Array, theta: Array, with_gram: bool) -> Array:
    """Return whether every target's theta is within the default tolerance of its optimum.

    `with_gram` is for least squares only. The Hessian is then taken from X'X, and not the rows.
    """
    tol = Tolerances.of(lam.dtype, path=False).tol
    data, is_finite = scaled(problem, Tolerances(tol=tol, inner_tol=tol, max_steps=1))
    if with_gram:
        data = for_solving(data, with_gram=True)

    thetas = data.scaling.to_scaled(theta).reshape(data.problems, 1, -1)
    lams = jnp.broadcast_to(lam[:, 0] / data.scaling.weight, data.problems)
    m = problem.rows.shape[0]

    def residual_of(target: Array) -> Array:
        target_problem = data.problem(target).at(lams[target])
        # `slack` multiplies the tolerance at which the solve stops.
        stricter_problem = replace(target_problem, slack=_SOLVE_MARGIN * target_problem.slack)
        return _residual(stricter_problem, m, thetas[target])

    residuals = jax.lax.map(residual_of, jnp.arange(data.problems))
    return is_finite & (residuals.max() <= tol)


def _residual(problem: ScaledProblem, m: int, theta: Array) -> Array:
    """Return the relative size of the Newton step from theta, for one target with m rows."""
    zero = 0 * problem.lam

    build_hessian: Build
    if problem.penalty.traits.elastic:
        # Conjugate gradients need no matrix, so a `vmap` over many fits does not hold one for each.
        build_hessian = partial(Products.of, axes=None, limit=_MAX_CG_STEPS, no_fallback=True)
        loss, gradient, hessians = problem.loss.evaluate(theta, None)
    else:
        setting = Setting(rows=m, fits=1, compiled=True)
        build_hessian = methods(problem, setting, batch=1)[0].build
        # Given a damping, here 0, the pass over the rows forms the Hessian too.
        loss, gradient, hessians = problem.loss.evaluate(theta, zero)

    point = Point(theta, cost=loss, gradient=gradient, damping=zero, hessians=hessians)
    hessian = build_hessian(problem, point)
    problem = problem.with_spread(hessian.diagonal)
    step = newton_step(problem, hessian, point, running=zero == 0, steps=zero)

    # `step.floor` is the error that the solve could not rule out, however short its step is.
    return jnp.maximum(problem.relative_size(step.direction, theta), step.floor)
