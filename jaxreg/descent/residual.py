"""How far descent is from the optimum, by the step that `solve` would take from there."""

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

# So few steps of conjugate gradients may understate the residual, so it must beat tol by a margin.
_STEPS, _MARGIN = 20, 0.3


def _residual(problem: ScaledProblem, m: int, theta: Array) -> Array:
    """An elastic net needs no matrix, however many fits a `vmap` makes."""
    zero = 0 * problem.lam
    elastic = problem.penalty.traits.elastic
    build: Build
    if elastic:
        build = partial(Products.of, axes=None, limit=_STEPS, patient=True)
    else:
        build = methods(problem, Setting(rows=m, fits=1, compiled=True), batch=1)[0].build
    loss, gradient, hessians = problem.loss.evaluate(theta, None if elastic else zero)
    point = Point(theta, cost=loss, gradient=gradient, damping=zero, hessians=hessians)
    hessian = build(problem, point)
    problem = problem.under_curvature(hessian.diagonal)
    step = newton_step(problem, hessian, point, running=zero == 0, steps=zero)
    return jnp.maximum(problem.relative(step.direction, theta), step.floor)


def has_converged(end: tuple[Problem, Array, Array], with_gram: bool) -> Array:
    """For a problem, its lam and theta."""
    problem, lam, theta = end
    tol = Tolerances.of(lam.dtype, path=False).tol
    data, finite = scaled(problem, Tolerances(tol=tol, inner_tol=tol, max_steps=1))
    data = for_solving(data, with_gram) if with_gram else data
    thetas = data.scaling.to_scaled(theta).reshape(data.problems, 1, -1)
    lams = jnp.broadcast_to(lam[:, 0] / data.scaling.weight, data.problems)

    def one(target: Array) -> Array:
        own = data.problem(target).at(lams[target])
        return _residual(
            replace(own, slack=_MARGIN * own.slack), problem.rows.shape[0], thetas[target]
        )

    return finite & (jax.lax.map(one, jnp.arange(data.problems)).max() <= tol)
