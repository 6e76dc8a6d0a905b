"""Descent with no learning rate: `jax.grad` gives the gradient, and the curvature scales it.

No single rate suits raw columns, whose curvatures differ by many orders of magnitude. So the
gradient goes through the preconditioner, the line search and the stopping rule of `solve`.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.lanes import in_turns
from jaxreg.linalg.programs import kernel
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import Status, Tolerances, status_of
from jaxreg.solvers import newton
from jaxreg.solvers.curvature import Hessian, MatrixFreeHessian, blank_hessian
from jaxreg.solvers.implicit import differentiable
from jaxreg.solvers.memory import lanes_at_once
from jaxreg.solvers.path import better_start
from jaxreg.solvers.results import Descent, Fits
from jaxreg.solvers.routes import restored
from jaxreg.solvers.scaled import ScaledProblem
from jaxreg.solvers.working_set import is_narrow


class _Call(NamedTuple):
    problem: Problem
    lam: Array
    theta: Array


def _preconditioner(problem: ScaledProblem) -> Hessian:
    """Wide data gets no n x n matrix. A penalty that selects has a working set for that."""
    m, n = problem.shape
    if n > m and problem.penalty.separable and not problem.penalty.selects:
        return MatrixFreeHessian()
    return blank_hessian(problem)


def _one_target(
    problem: ScaledProblem, lam: Array, theta: Array, limits: Tolerances, recorded: int
) -> tuple[Fits, Array]:
    """The fit, and J after each of the first `recorded` steps."""
    lams, evaluate = lam.reshape(1, 1), partial(problem.loss, autodiff=True)

    def step(carry: tuple[newton.State, jax.Array]) -> tuple[newton.State, jax.Array]:
        state, costs = newton.iterate(problem, lams, limits, evaluate, carry[0]), carry[1]
        return state, costs.at[state.fits.steps[0, 0] - 1].set(state.fits.cost[0, 0], mode="drop")

    theta = better_start(problem, lam, theta)[None]
    start = newton.first_state(problem, lams, theta, _preconditioner(problem), blank=True)
    unknown = jnp.full(recorded + 1, jnp.inf, theta.dtype)  # the first is J at the start
    end, costs = jax.lax.while_loop(
        lambda carry: newton.is_running(carry[0]), step, (start, unknown)
    )
    # J keeps its last value once the fit has ended. Near the end, only rounding can raise it.
    return jax.tree.map(lambda a: a[0], end.fits), jax.lax.cummin(costs)[1:]


def _descend(call: _Call, steps: int, history: bool) -> tuple[Fits, Array]:
    """Fits along the axes (1, target), and the history of their summed costs."""
    problem, scaled = call.problem, ScaledProblem.of(call.problem.folded())
    scaled = scaled.for_solving(problem.family.quadratic and is_narrow(*scaled.shape))
    scaling, targets = scaled.standardization, scaled.n_targets
    valid = problem.valid() & scaled.finite & ((call.lam >= 0) & (call.lam < jnp.inf)).all()
    # The first iteration only evaluates the start. Bad values get no other.
    limits = Tolerances.of(problem.dtype, path=False)._replace(max_steps=1 + steps * valid)  # type: ignore[arg-type]
    lam, starts = call.lam / scaling.weight, scaling.to_scaled(call.theta).reshape(targets, -1)

    def one(target: Array) -> tuple[Fits, Array]:
        own = scaled.target(target) if targets > 1 else scaled
        own_lam = jnp.broadcast_to(lam[:, 0], targets)[target]
        return _one_target(own, own_lam, starts[target], limits, recorded=steps * history)

    found, costs = jax.lax.map(one, jnp.arange(targets))
    fits = restored(problem, scaled, jax.tree.map(lambda a: a[None], found), lam[None])
    price_of_bounds = fits.cost.sum() - found.cost.sum()  # where they hold a constant column
    code = jnp.where(valid, fits.code, int(Status.INVALID_INPUT))
    return fits._replace(code=code), costs.sum(0) + price_of_bounds


@kernel("steps", "history")
def descend(problem: Problem, lam: Array, theta: Array, steps: int, history: bool) -> Descent:
    """Its derivatives are those of the optimum, as for `solve`."""
    width = lanes_at_once(problem)
    fits, costs = in_turns(
        partial(_descend, steps=steps, history=history),
        jax.lax.stop_gradient(_Call(problem=problem, lam=lam, theta=theta)),
        width=lambda mapped: width(mapped.problem),
    )
    # Descent asks for a minimum, and collinear columns have many.
    code = jnp.where(fits.code == Status.ILL_POSED, int(Status.CONVERGED), fits.code)
    status = status_of(code).max().astype(jnp.int32)
    valid = status != Status.INVALID_INPUT
    thetas, cost = jnp.where(valid, fits.theta, jnp.nan), fits.cost.sum((1, 2))
    moving_thetas, moving_cost = differentiable(thetas, cost, problem, lam[None])
    return Descent(
        theta=problem.to_user_layout(moving_thetas[0]),
        history=jnp.where(valid, costs + (moving_cost - cost), jnp.nan),
        status=status,
    )
