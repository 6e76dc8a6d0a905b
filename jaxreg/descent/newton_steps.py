"""Newton steps, which `gradient_descent` takes when it has no learning rate.

No single rate suits raw columns, whose curvatures may differ by many orders of magnitude. So this
module runs the compiled Newton driver of `solvers/`, with its Hessian, line search and stopping
rule. It differs from `solve` in these ways:

- The gradient comes from `jax.grad` of the loss, and not from the family's formula.
- J is recorded after each step.
- It always iterates from the start. It uses neither the closed form of a linear ridge, nor the path
  of falling lams by which `solve` picks a local minimum under a concave penalty.
- Any minimum will do. Among many, it does not search for the one of least norm.

As in `solve`, derivatives are those of the optimum, by the implicit function theorem. They do not
pass through the steps, so a run that stops short of the optimum has none to give.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxreg.design.block import Block
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.batching import chunked_under_vmap
from jaxreg.linalg.modes import in_standard_modes
from jaxreg.linalg.products import weighted_totals
from jaxreg.linalg.programs import kernel
from jaxreg.newton.derivatives import Response, predictor, with_accurate_complement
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
from jaxreg.solvers.routes import is_valid_lam, optimum, solve_each_target
from jaxreg.solvers.unpenalized import Unpenalized


@kernel("steps", "history", "fallback")
def descend(
    problem: Problem, lam: Array, start: Array, steps: int, history: bool, fallback: bool
) -> Descent:
    """Take at most `steps` Newton steps, from `start` or from the intercept-only model.

    `fallback` is the result of `needs_fallback` in `solvers/unpenalized.py`.
    """
    problem = with_scaled_penalty(problem)
    width = fits_at_once(problem)
    fits = chunked_under_vmap(
        partial(_minimize, steps=steps, history=history, fallback=fallback),
        jax.lax.stop_gradient((problem, lam, start)),
        width=lambda is_mapped: width(is_mapped[0]),
    )

    # ILL_POSED here means that the minimum is one of many, which is all that descent asks for.
    # Separable classes have the code SEPARABLE (`objective/status.py`), so they are still reported.
    code = jnp.where(fits.code == Status.ILL_POSED, int(Status.CONVERGED), fits.code)
    status = status_of(code).max().astype(jnp.int32)
    valid = status != Status.INVALID_INPUT

    last_theta = jnp.where(valid, fits.theta, jnp.nan)
    theta, cost = differentiable(last_theta, fits.cost.sum((1, 2)), problem, lam[None])

    # `fits.steps` counts the evaluation of the start, so a run that used every step has steps + 1.
    cut_short = ((fits.code == Status.MAX_STEPS) & (fits.steps > steps)).any()
    theta = _with_nan_derivatives_if(theta, start, cut_short)
    cost = _with_nan_derivatives_if(cost, start, cut_short)

    # The history is the final cost plus a constant excess, so it has that cost's derivatives.
    # Targets that the penalty joins all hold a copy of one history. Entry 0 is J at the start.
    targets = slice(1) if problem.penalty.traits.joint else slice(None)
    excess = jnp.asarray(fits.history)[0, targets, 1:].sum(0)

    return Descent(
        theta=problem.to_user_layout(theta[0]),
        history=jnp.where(valid, cost + excess, jnp.nan),
        status=status,
    )


def _minimize(
    arguments: tuple[Problem, Array, Array], steps: int, history: bool, fallback: bool
) -> Outcome:
    """Run Newton's method on (problem, lam, start). The fits have the leading axes (1, targets).

    Each fit's history holds the excess of J over its final value, at the start and after each step.
    """
    problem, lam, start = arguments
    unpenalized = Unpenalized(fallback=fallback)
    history_length = 1 + steps if history else 1

    def solve_target(
        target_problem: ScaledProblem, setting: Setting, lam: Array, warm_start: Array | None
    ) -> Outcome:
        blank = Outcome.blank(better_start(target_problem.at(lam), warm_start))
        blank = blank._replace(history=jnp.full((1, history_length), jnp.inf, start.dtype))
        fit = solve_batch(target_problem.at(lam), setting, blank)

        # The running minimum repeats the last J over the steps that were not needed. It also
        # removes the tiny rises that rounding causes near the optimum.
        costs = jax.lax.cummin(jnp.asarray(fit.history), axis=1)
        return fit._replace(history=costs - fit.cost)

    def solver(data: ScaledData, m: int, lam: Array, warm_start: Array | None) -> Outcome:
        data = replace(data, formula=Partial(_loss_and_gradient_by_autodiff))
        return solve_each_target(solve_target, data, m, lam, warm_start, unpenalized)

    # The first iteration only evaluates the start. Invalid input gets no further iteration.
    valid = problem.valid() & is_valid_lam(lam).all()
    tolerances = Tolerances.of(problem.dtype, path=False).with_steps(1 + steps * valid)

    fits = optimum(
        problem.with_constant_weights(), lam[None], tolerances, start, unpenalized, solver
    )
    return fits._replace(code=jnp.where(valid, fits.code, int(Status.INVALID_INPUT)))


def _loss_and_gradient_by_autodiff(
    block: Block, response: Response, theta: Array, _eta: Array
) -> tuple[Array, Array]:
    """Return each fit's loss on a block of rows, and its gradient in theta by reverse mode."""
    family = Guarded(response.family, block.weights)
    y = response.column(block.y)

    def total_loss(eta: Array) -> tuple[Array, Array]:
        losses = weighted_totals(family.loss(eta, y), block.weights)
        return losses.sum(), losses

    # The chain rule is applied in two halves. Between them, the gradient of a class whose
    # probability is near 1 gets back the digits that it lost to cancellation.
    eta, predictor_vjp = jax.vjp(partial(predictor, block, response), theta)
    eta_gradient, losses = jax.grad(total_loss, has_aux=True)(eta)
    [gradient] = predictor_vjp(with_accurate_complement(response, eta, eta_gradient))
    return losses, gradient


@jax.custom_jvp
def refusing_derivative(start: Array) -> Array:
    """Return the start unchanged, but raise a TypeError if the caller differentiates in it.

    The optimum does not depend on the start. A caller who differentiates a few steps in their start
    would otherwise get no sign that the steps themselves are not differentiated.
    """
    return start


@refusing_derivative.defjvp
def _refusing_derivative_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    raise TypeError(
        "gradient_descent with no learning rate takes Newton steps, and cannot be differentiated "
        "in its start. To differentiate through a few steps, as MAML does, pass learning_rate=. "
        "For a warm start, pass theta=jax.lax.stop_gradient(start)."
    )


@jax.custom_jvp
def _with_nan_derivatives_if(value: Array, start: Array, cut_short: Array) -> Array:
    """Return the value unchanged. If `cut_short`, its derivatives are NaN, even that in `start`."""
    return value


@_with_nan_derivatives_if.defjvp
@in_standard_modes
def _with_nan_derivatives_if_jvp(
    primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    value, _, cut_short = primals
    value_tangent, start_tangent, _ = tangents

    # The NaN enters as a factor, so that the rule stays linear and reverse mode sees it too.
    nan_or_zero = jnp.where(cut_short, jnp.nan, 0).astype(value.dtype)
    value = _with_nan_derivatives_if(*primals)
    return value, (1 + nan_or_zero) * value_tangent + nan_or_zero * start_tangent.sum()
