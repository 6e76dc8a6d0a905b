"""Descent with no learning rate, which takes Newton steps. `jax.grad` gives their gradient.

No single rate suits raw columns, whose curvatures differ by many orders of magnitude. So the
gradient goes through the Hessian, the line search and the stopping rule of `solve`.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxreg.design.block import Block
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.batching import in_turns
from jaxreg.linalg.modes import in_standard_modes
from jaxreg.linalg.products import weighted_totals
from jaxreg.linalg.programs import kernel
from jaxreg.newton.derivatives import Response, predictor, with_small_chances
from jaxreg.newton.methods import Setting
from jaxreg.newton.problem import ScaledData, ScaledProblem
from jaxreg.newton.state import Outcome
from jaxreg.objective.column_scales import with_scaled_penalty
from jaxreg.objective.families.guarded import Guarded
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import Status, Tolerances, status_of
from jaxreg.solvers.driver import solve_batch
from jaxreg.solvers.implicit import differentiable
from jaxreg.solvers.memory import fits_at_once
from jaxreg.solvers.path import better_start
from jaxreg.solvers.results import Descent
from jaxreg.solvers.routes import each_target, optimum
from jaxreg.solvers.unpenalized import Unpenalized


def _by_autodiff(block: Block, response: Response, theta: Array, _: Array) -> tuple[Array, Array]:
    family, y = Guarded(response.family, block.weights), response.column(block.y)

    def total(eta: Array) -> tuple[Array, Array]:
        losses = weighted_totals(family.loss(eta, y), block.weights)
        return losses.sum(), losses

    eta, back_to_theta = jax.vjp(partial(predictor, block, response), theta)
    slope, losses = jax.grad(total, has_aux=True)(eta)
    [gradient] = back_to_theta(with_small_chances(response, eta, slope))
    return losses, gradient


def _descend(
    call: tuple[Problem, Array, Array], steps: int, history: bool, fallback: bool
) -> Outcome:
    """Fits along the axes (1, target), whose histories begin with J at the start."""
    problem, lam, theta = call
    # Any minimum will do, so there is no search for the one of least norm.
    unpenalized = Unpenalized(fallback=fallback)

    def one_target(
        own: ScaledProblem, setting: Setting, lam: Array, warm_start: Array | None
    ) -> Outcome:
        start = Outcome.blank(better_start(own.at(lam), warm_start))
        unknown = jnp.full((1, 1 + steps * history), jnp.inf, theta.dtype)
        found = solve_batch(own.at(lam), setting, start._replace(history=unknown))
        # J keeps its last value once the fit has ended. Near the end, only rounding can raise it.
        return found._replace(history=jax.lax.cummin(jnp.asarray(found.history), 1) - found.cost)

    def solver(data: ScaledData, m: int, lam: Array, warm_start: Array | None) -> Outcome:
        data = replace(data, formula=Partial(_by_autodiff))
        return each_target(one_target, data, m, lam, warm_start, unpenalized)

    # The first iteration only evaluates the start. Bad values get no other.
    valid = problem.valid() & ((lam >= 0) & (lam < jnp.inf)).all()
    limits = Tolerances.of(problem.dtype, path=False).with_steps(1 + steps * valid)
    found = optimum(problem.folded(), lam[None], limits, theta, unpenalized, solver)
    return found._replace(code=jnp.where(valid, found.code, int(Status.INVALID_INPUT)))


@jax.custom_jvp
def without_derivative(start: Array) -> Array:
    """The start of a run that may be cut short, which has no derivative to give in it."""
    return start


@without_derivative.defjvp
def _refuse_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    raise TypeError(
        "gradient_descent with no learning rate takes Newton steps, and cannot be differentiated "
        "in its start. To differentiate through a few steps, as MAML does, pass learning_rate=. "
        "For a warm start, pass theta=jax.lax.stop_gradient(start)."
    )


@jax.custom_jvp
def _if_at_optimum(value: Array, start: Array, cut_short: Array) -> Array:
    """The value, whose derivatives are NaN if the run was cut short of the optimum."""
    return value


@_if_at_optimum.defjvp
@in_standard_modes
def _if_at_optimum_jvp(
    primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    value, _, cut_short = primals
    dvalue, dstart, _ = tangents
    spoiled = jnp.where(cut_short, jnp.nan, 0).astype(value.dtype)
    return _if_at_optimum(*primals), (1 + spoiled) * dvalue + spoiled * dstart.sum()


@kernel("steps", "history", "fallback")
def descend(
    problem: Problem, lam: Array, theta: Array, steps: int, history: bool, fallback: bool
) -> Descent:
    """Its derivatives are those of the optimum, as for `solve`, or NaN if it ran out of steps."""
    problem = with_scaled_penalty(problem)
    width = fits_at_once(problem)
    found = in_turns(
        partial(_descend, steps=steps, history=history, fallback=fallback),
        jax.lax.stop_gradient((problem, lam, theta)),
        width=lambda mapped: width(mapped[0]),
    )
    # Descent asks for a minimum, and collinear columns have many.
    code = jnp.where(found.code == Status.ILL_POSED, int(Status.CONVERGED), found.code)
    status = status_of(code).max().astype(jnp.int32)
    valid, joined = status != Status.INVALID_INPUT, problem.penalty.traits.joint
    ends = jnp.where(valid, found.theta, jnp.nan)
    thetas, cost = differentiable(ends, found.cost.sum((1, 2)), problem, lam[None])
    cut_short = ((found.code == Status.MAX_STEPS) & (found.steps > steps)).any()
    thetas = _if_at_optimum(thetas, theta, cut_short)
    cost = _if_at_optimum(cost, theta, cut_short)
    above = jnp.asarray(found.history)[0, : 1 if joined else None, 1:].sum(0)
    return Descent(
        theta=problem.to_user_layout(thetas[0]),
        history=jnp.where(valid, cost + above, jnp.nan),
        status=status,
    )
