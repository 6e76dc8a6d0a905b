"""`solve` and `sweep`: the optimum at one lam, or at many."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreg.linalg.arrays import Array, is_traced
from jaxreg.linalg.programs import kernel
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import Penalty
from jaxreg.objective.problem import Problem, as_array, as_scalar, make_problem
from jaxreg.objective.status import Status, Tolerances, status_of
from jaxreg.solvers.implicit import differentiable
from jaxreg.solvers.results import Fits, Solution
from jaxreg.solvers.routes import optimum


def _may_vanish(problem: Problem, lams: ArrayLike) -> bool:
    """Whether an L1 fit may turn out unpenalized. If not, that solver need not be compiled."""
    penalty = problem.penalty
    if penalty.smooth or penalty.bounded:
        return False
    if is_traced((penalty, lams)):
        return True
    return not (np.all(np.asarray(lams)) and jax.device_get(penalty).penalized().any())


def _checked_fits(problem: Problem, lams: Array, limits: Tolerances, may_vanish: bool) -> Fits:
    """Bad values get harmless stand-ins, so that they cost no time and spoil no other lane."""
    good, sound = (lams >= 0) & (lams < jnp.inf), problem.penalty.valid()
    penalty = jax.tree.map(lambda part: jnp.where(sound, part, 0), problem.penalty)
    lams = jnp.where(good, lams, jnp.where(good, lams, 1).max())
    fits = optimum(replace(problem, penalty=penalty), lams, limits, may_vanish)
    valid = (good & problem.valid())[:, None, None]
    return fits._replace(code=jnp.where(valid, fits.code, int(Status.INVALID_INPUT)))


@kernel("may_vanish")
def _solve(problem: Problem, lam: Array, limits: Tolerances, may_vanish: bool) -> Solution:
    """For one lam or a vector of them."""
    lams = lam.reshape(-1)
    limits = jax.tree.map(lambda limit: jnp.asarray(limit, lam.dtype), limits)
    fits = _checked_fits(*jax.lax.stop_gradient((problem, lams, limits)), may_vanish)
    status = jnp.max(status_of(fits.code), (1, 2))
    valid = status != Status.INVALID_INPUT
    theta = jnp.where(valid[:, None, None], fits.theta, jnp.nan)
    cost = jnp.where(valid, fits.cost.sum((1, 2)), jnp.nan)
    solved_theta, solved_cost = differentiable(theta, cost, problem, lams)
    solution = Solution(
        theta=problem.to_user_layout(solved_theta),
        cost=jnp.asarray(solved_cost),
        residual=jnp.where(valid, fits.residual.max((1, 2)), jnp.nan),
        steps=jnp.max(fits.steps, (1, 2)),
        status=status,
    )
    return solution if lam.ndim else jax.tree.map(lambda a: a[0], solution)


def _lean_first(problem: Problem, lam: Array, limits: Tolerances, may_vanish: bool) -> Solution:
    """Outside any transformation, the cure for ill-conditioning is compiled only when needed."""
    # Inside jit even constants make tracers, which a new array shows.
    if problem.penalty.smooth and not is_traced((problem, lam, limits, jnp.zeros(()) + 0)):
        lean = _solve(replace(problem, careful=False), lam, limits, may_vanish)
        if not np.asarray(lean.status).any():
            return lean
    return _solve(problem, lam, limits, may_vanish)


def solve(
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    tol: float | None = None,
    max_steps: int | None = None,
    family: str | BaseFamily = "gaussian",
    penalty: str | Penalty = "l2",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
) -> Solution:
    """The theta that minimizes `cost`, with a residual and a status.

    It is differentiable in X, y, lam, weights, offset and the penalty's numbers. `tol` is the
    residual that earns CONVERGED: by default 1e-6 in float64 and 1e-3 in float32.

    >>> solution = solve(jnp.array([[0.0], [2.0]]), jnp.array([0.0, 4.0]), 2.0)
    >>> solution.theta.round(3).tolist(), bool(solution.converged)
    ([1.0, 1.0], True)
    """
    problem, _ = make_problem(X, y, family, penalty, weights, offset, intercept)
    limits = Tolerances.of(problem.dtype, path=False, tol=tol, max_steps=max_steps)
    return _lean_first(
        problem, as_scalar("lam", lam, problem.dtype), limits, _may_vanish(problem, lam)
    )


def sweep(
    X: ArrayLike,
    y: ArrayLike,
    lams: ArrayLike,
    *,
    tol: float | None = None,
    max_steps: int | None = None,
    family: str | BaseFamily = "gaussian",
    penalty: str | Penalty = "l2",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
) -> Solution:
    """`solve` for each of `lams`, along a leading axis in their order, with the work shared.

    >>> sweep(jnp.array([[0.0], [2.0]]), jnp.array([0.0, 4.0]), jnp.array([2.0, 6.0])).theta.shape
    (2, 2)
    """
    problem, _ = make_problem(X, y, family, penalty, weights, offset, intercept)
    grid = as_array("lams", lams, problem.dtype)
    if grid.ndim != 1 or not len(grid):
        raise ValueError(f"lams must be a non-empty 1-D array; got shape {grid.shape}.")
    limits = Tolerances.of(problem.dtype, path=True, tol=tol, max_steps=max_steps)
    return _lean_first(problem, grid, limits, _may_vanish(problem, lams))
