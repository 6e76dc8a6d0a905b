"""The public `solve` and `sweep`: the optimum at one lam, or at many.

Both end in `_solve`, which works in two stages. It finds the optimum with autodiff switched off
(`routes.py`). It then attaches the optimum's derivatives by the implicit function theorem
(`implicit.py`), so that their cost does not grow with the number of iterations.

A lam has the axes (1 or groups, 1 or targets), as from `Problem.as_lam`. Under `Banded`, the lams
of the groups become the factors of a ridge, so each setting of them is a separate problem.
`_solve_one_lam` builds that problem, so `_solve` never sees an axis of groups.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.batching import chunked_under_vmap, map_in_chunks
from jaxreg.linalg.modes import in_standard_modes
from jaxreg.linalg.programs import kernel, room_for
from jaxreg.newton.state import Outcome
from jaxreg.objective.column_scales import with_scaled_penalty
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import BasePenalty
from jaxreg.objective.problem import Problem, given_family, make_problem
from jaxreg.objective.status import Status, Tolerances, status_of
from jaxreg.parameters import documented
from jaxreg.solvers.implicit import differentiable
from jaxreg.solvers.memory import HESSIAN_SIZED_ARRAYS, fits_at_once
from jaxreg.solvers.results import Solution
from jaxreg.solvers.routes import is_valid_lam, optimum
from jaxreg.solvers.unpenalized import Unpenalized


class _Inputs(NamedTuple):
    """The arguments of a solve that may be traced."""

    problem: Problem
    lam: Array  # each function below says which axes it expects
    tolerances: Tolerances
    warm_start: Array | None  # (targets or classes, n + 1)


@documented(
    theta="Coefficients to start from, such as an earlier solution. They are used only if they "
    "have a lower cost than the intercept-only model."
)
@in_standard_modes
def solve(
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    theta: ArrayLike | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    family: str | BaseFamily = "gaussian",
    penalty: str | BasePenalty = "l2",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
    standardize: bool = False,
) -> Solution:
    """Find the theta that minimizes `cost`, and return it as a `Solution`.

    It works under `jax.jit` and `jax.vmap`. The solution is differentiable in X, y, lam, the
    weights, the offset, and the numeric parameters of the family and the penalty.

    A wrong shape raises an error, but a bad value does not. So check `solution.converged`, or read
    `solution.status` to see what went wrong.

    >>> X, y = jnp.array([[0.0], [2.0]]), jnp.array([0.0, 4.0])
    >>> solution = solve(X, y, lam=2.0)
    >>> solution.theta.round(3).tolist(), bool(solution.converged)
    ([1.0, 1.0], True)
    """
    problem, warm_start = make_problem(
        X, y, family, penalty, weights, offset, intercept, theta, standardize
    )
    inputs = _Inputs(
        problem=problem,
        lam=problem.as_lam(lam),
        tolerances=Tolerances.of(problem.dtype, path=False, tol=tol, max_steps=max_steps),
        warm_start=None if theta is None else warm_start,
    )
    solution = _compiled_solve_one_lam(inputs, Unpenalized.of(problem, lam))
    return solution._with_link_of(given_family(family, problem))


@documented()
@in_standard_modes
def sweep(
    X: ArrayLike,
    y: ArrayLike,
    lams: ArrayLike,
    *,
    tol: float | None = None,
    max_steps: int | None = None,
    family: str | BaseFamily = "gaussian",
    penalty: str | BasePenalty = "l2",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
    standardize: bool = False,
) -> Solution:
    """Solve at each of `lams`, and return one `Solution` whose fields have a first axis of lams.

    The answers are those of `solve`, in the order of `lams`, and are differentiable in the same
    way. The fits share their factorizations and start from one another's answers, which a
    `jax.vmap` of `solve` cannot arrange.

    Each entry of `lams` may be one number, or have a value for each target, or under `Banded` a
    value for each group.

    >>> X, y = jnp.array([[0.0], [2.0]]), jnp.array([0.0, 4.0])
    >>> fits = sweep(X, y, lams=jnp.array([2.0, 6.0]))
    >>> [round(slope, 3) for slope in fits.coef[:, 0].tolist()]
    [1.0, 0.5]
    """
    problem, _ = make_problem(
        X, y, family, penalty, weights, offset, intercept, standardize=standardize
    )
    tolerances = Tolerances.of(problem.dtype, path=True, tol=tol, max_steps=max_steps)
    fits = solutions(problem, problem.as_lams(lams), tolerances, Unpenalized.of(problem, lams))
    return fits._with_link_of(given_family(family, problem))


@kernel("unpenalized", batch=lambda problem, lams, *_: lams)
def solutions(
    problem: Problem, lams: Array, tolerances: Tolerances, unpenalized: Unpenalized
) -> Solution:
    """Return the solution at each lam. `lams` has the shape (lams, 1 or groups, 1 or targets)."""
    inputs = _Inputs(problem=problem, lam=lams.mT, tolerances=tolerances, warm_start=None)
    if lams.shape[1] == 1:
        return _solve(inputs, unpenalized)

    # Each setting of the groups' lams is a different ridge, so there is no path to follow.
    def solve_at(lam: Array) -> Solution:
        return _solve_one_lam(inputs._replace(lam=lam), unpenalized)

    return map_in_chunks(solve_at, lams, width=len(lams))


def _solve_one_lam(inputs: _Inputs, unpenalized: Unpenalized) -> Solution:
    """Return the solution for a lam of shape (1 or groups, 1 or targets)."""
    groups, targets = inputs.lam.shape
    if groups > 1 and targets > 1:
        return _solve_targets_separately(inputs, unpenalized)

    problem, lam = inputs.problem.at(inputs.lam)
    fits = _solve(inputs._replace(problem=problem, lam=lam[None]), unpenalized)
    return jax.tree.map(lambda field: field[0], fits)


_compiled_solve_one_lam = kernel("unpenalized")(_solve_one_lam)


def _solve_targets_separately(inputs: _Inputs, unpenalized: Unpenalized) -> Solution:
    """Return the solution for a lam of shape (groups, targets). Each target has its own ridge."""
    problem, lam, tolerances, warm_start = inputs

    def solve_target(target: Array) -> Solution:
        target_start = None if warm_start is None else warm_start[target, None]
        target_inputs = _Inputs(
            problem.for_target(target), lam[:, target, None], tolerances, target_start
        )
        return _solve_one_lam(target_inputs, unpenalized)

    # Each target has its own Hessian, which reverse mode builds again for a few targets at a time.
    hessian_size = problem.penalty.size + 1
    width = room_for(HESSIAN_SIZED_ARRAYS * hessian_size**2, problem.dtype)
    fits = map_in_chunks(solve_target, jnp.arange(lam.shape[1]), width)

    worst = jax.tree.map(jnp.max, fits)
    return worst._replace(theta=fits.theta.T, cost=fits.cost.sum())


@kernel("unpenalized")
def _solve(inputs: _Inputs, unpenalized: Unpenalized) -> Solution:
    """Return the differentiable solutions for lams of shape (lams, 1 or targets, 1)."""
    problem = with_scaled_penalty(inputs.problem)
    lam = inputs.lam
    tolerances = jax.tree.map(lambda limit: jnp.asarray(limit, lam.dtype), inputs.tolerances)

    width = fits_at_once(problem, len(lam))
    fits = chunked_under_vmap(
        partial(_checked_fits, unpenalized=unpenalized),
        jax.lax.stop_gradient(inputs._replace(problem=problem, tolerances=tolerances)),
        width=lambda is_mapped: width(is_mapped.problem),
    )

    # The code, cost, residual and steps have the shape (lams, targets, 1). A `Solution` has one
    # value of each for each lam.
    target_axes = (1, 2)
    status = jnp.max(status_of(fits.code), target_axes)
    valid = status != Status.INVALID_INPUT
    theta = jnp.where(valid[:, None, None], fits.theta, jnp.nan)
    cost = jnp.where(valid, fits.cost.sum(target_axes), jnp.nan)

    solved_theta, solved_cost = differentiable(theta, cost, problem, lam)
    return Solution(
        theta=problem.to_user_layout(solved_theta),
        cost=jnp.asarray(solved_cost),
        residual=jnp.where(valid, fits.residual.max(target_axes), jnp.nan),
        steps=jnp.max(fits.steps, target_axes),
        status=status,
    )


@kernel("unpenalized")
def _checked_fits(inputs: _Inputs, unpenalized: Unpenalized) -> Outcome:
    """Return the optima, with the code INVALID_INPUT where lam or the problem is invalid.

    An invalid lam or penalty is replaced by a harmless one for the solve. It then wastes no
    iterations, and does not spoil the fits that would start from its answer.
    """
    problem, lam, tolerances, warm_start = inputs
    lam_is_valid = is_valid_lam(lam)
    penalty_is_valid = problem.penalty.valid()

    penalty = jax.tree.map(lambda part: jnp.where(penalty_is_valid, part, 0), problem.penalty)
    largest_lam = jnp.where(lam_is_valid, lam, 1).max()
    lam = jnp.where(lam_is_valid, lam, largest_lam)

    safe_problem = replace(problem.with_constant_weights(), penalty=penalty)
    fits = optimum(safe_problem, lam, tolerances, warm_start, unpenalized)

    valid = lam_is_valid & problem.valid()
    return fits._replace(code=jnp.where(valid, fits.code, int(Status.INVALID_INPUT)))
