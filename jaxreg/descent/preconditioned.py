"""Descent with no learning rate: `jax.grad` gives the gradient, and the curvature scales it.

No single rate suits raw columns, whose curvatures differ by many orders of magnitude. So the
gradient goes through the preconditioner, the line search and the stopping rule of `solve`.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxreg.design.block import Block
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.batching import in_turns
from jaxreg.linalg.products import weighted_totals
from jaxreg.linalg.programs import kernel
from jaxreg.newton.derivatives import Response, predictor
from jaxreg.newton.methods import Setting
from jaxreg.newton.problem import ScaledData, ScaledProblem
from jaxreg.newton.state import Outcome
from jaxreg.objective.families.guarded import Guarded
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import Status, Tolerances, status_of
from jaxreg.solvers.driver import solve_batch
from jaxreg.solvers.implicit import differentiable
from jaxreg.solvers.memory import fits_at_once
from jaxreg.solvers.path import better_start
from jaxreg.solvers.results import Descent
from jaxreg.solvers.routes import each_target, optimum


def _by_autodiff(block: Block, response: Response, theta: Array, _: Array) -> tuple[Array, Array]:
    family, y = Guarded(response.family, block.weights), response.column(block.y)

    def total(theta: Array) -> tuple[Array, Array]:
        losses = weighted_totals(family.loss(predictor(block, response, theta), y), block.weights)
        return losses.sum(), losses

    gradient, losses = jax.grad(total, has_aux=True)(theta)
    return losses, gradient


def _descend(call: tuple[Problem, Array, Array], steps: int, history: bool) -> Outcome:
    """Fits along the axes (1, target), whose histories begin with J at the start."""
    problem, lam, theta = call

    def one_target(
        own: ScaledProblem, setting: Setting, lam: Array, warm_start: Array | None
    ) -> Outcome:
        start = Outcome.blank(better_start(own.at(lam), warm_start))
        unknown = jnp.full((1, 1 + steps * history), jnp.inf, theta.dtype)
        found = solve_batch(own.at(lam), setting, start._replace(history=unknown))
        # J keeps its last value once the fit has ended. Near the end, only rounding can raise it.
        return found._replace(history=jax.lax.cummin(jnp.asarray(found.history), 1) - found.cost)

    def solver(data: ScaledData, m: int, lam: Array, warm_start: Array | None) -> Outcome:
        return each_target(
            one_target, replace(data, formula=Partial(_by_autodiff)), m, lam, warm_start
        )

    # The first iteration only evaluates the start. Bad values get no other.
    valid = problem.valid() & ((lam >= 0) & (lam < jnp.inf)).all()
    limits = Tolerances.of(problem.dtype, path=False).with_steps(1 + steps * valid)
    found = optimum(problem.folded(), lam[None], limits, theta, may_vanish=False, solver=solver)
    return found._replace(code=jnp.where(valid, found.code, int(Status.INVALID_INPUT)))


@kernel("steps", "history")
def descend(problem: Problem, lam: Array, theta: Array, steps: int, history: bool) -> Descent:
    """Its derivatives are those of the optimum, as for `solve`."""
    width = fits_at_once(problem)
    found = in_turns(
        partial(_descend, steps=steps, history=history),
        jax.lax.stop_gradient((problem, lam, theta)),
        width=lambda mapped: width(mapped[0]),
    )
    # Descent asks for a minimum, and collinear columns have many.
    code = jnp.where(found.code == Status.ILL_POSED, int(Status.CONVERGED), found.code)
    status = status_of(code).max().astype(jnp.int32)
    valid, joined = status != Status.INVALID_INPUT, problem.penalty.traits.joint
    ends = jnp.where(valid, found.theta, jnp.nan)
    thetas, cost = differentiable(ends, found.cost.sum((1, 2)), problem, lam[None])
    above = jnp.asarray(found.history)[0, : 1 if joined else None, 1:].sum(0)
    return Descent(
        theta=problem.to_user_layout(thetas[0]),
        history=jnp.where(valid, cost + above, jnp.nan),
        status=status,
    )
