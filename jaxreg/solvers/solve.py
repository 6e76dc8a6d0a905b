"""`solve` and `sweep`: the optimum at one lam, or at many."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.batching import in_turns, map_in_chunks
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
from jaxreg.solvers.memory import fits_at_once
from jaxreg.solvers.results import Solution
from jaxreg.solvers.routes import optimum
from jaxreg.solvers.unpenalized import Unpenalized

_SQUARES = 8  # a target's fit or derivative holds about so many arrays of its Hessian's size


class _Call(NamedTuple):
    problem: Problem
    lam: Array  # (lams, 1 or targets, 1)
    limits: Tolerances
    warm_start: Array | None


@kernel("unpenalized")
def _checked_fits(call: _Call, unpenalized: Unpenalized) -> Outcome:
    """Bad values get harmless stand-ins, so that they cost no time and spoil no other fit."""
    problem, lam, limits, warm_start = call
    good, sound = (lam >= 0) & (lam < jnp.inf), problem.penalty.valid()
    penalty = jax.tree.map(lambda part: jnp.where(sound, part, 0), problem.penalty)
    lam = jnp.where(good, lam, jnp.where(good, lam, 1).max())
    fits = optimum(replace(problem.folded(), penalty=penalty), lam, limits, warm_start, unpenalized)
    return fits._replace(
        code=jnp.where(good & problem.valid(), fits.code, int(Status.INVALID_INPUT))
    )


@kernel("unpenalized")
def _solve(call: _Call, unpenalized: Unpenalized) -> Solution:
    """With a leading axis of lams."""
    problem, lam = with_scaled_penalty(call.problem), call.lam
    limits = jax.tree.map(lambda limit: jnp.asarray(limit, lam.dtype), call.limits)
    width = fits_at_once(problem, len(lam))
    fits = in_turns(
        partial(_checked_fits, unpenalized=unpenalized),
        jax.lax.stop_gradient(call._replace(problem=problem, limits=limits)),
        width=lambda mapped: width(mapped.problem),
    )
    status = jnp.max(status_of(fits.code), (1, 2))
    valid = status != Status.INVALID_INPUT
    theta = jnp.where(valid[:, None, None], fits.theta, jnp.nan)
    cost = jnp.where(valid, fits.cost.sum((1, 2)), jnp.nan)
    solved_theta, solved_cost = differentiable(theta, cost, problem, lam)
    return Solution(
        theta=problem.to_user_layout(solved_theta),
        cost=jnp.asarray(solved_cost),
        residual=jnp.where(valid, fits.residual.max((1, 2)), jnp.nan),
        steps=jnp.max(fits.steps, (1, 2)),
        status=status,
    )


def _solve_at(call: _Call, unpenalized: Unpenalized) -> Solution:
    """For one lam, as from `Problem.as_lam`."""
    problem, lam, limits, warm_start = call
    if 1 in lam.shape:
        problem, lam = problem.at(lam)
        fits = _solve(call._replace(problem=problem, lam=lam[None]), unpenalized)
        return jax.tree.map(lambda a: a[0], fits)

    def one_target(target: Array) -> Solution:
        own = None if warm_start is None else warm_start[target, None]
        part = _Call(problem.for_target(target), lam[:, target, None], limits, own)
        return _solve_at(part, unpenalized)

    # Each target has a Hessian of its own, which reverse mode builds again for a few at a time.
    at_once = room_for(_SQUARES * (problem.penalty.size + 1) ** 2, problem.dtype)
    fits = map_in_chunks(one_target, jnp.arange(lam.shape[1]), at_once)
    return jax.tree.map(jnp.max, fits)._replace(theta=fits.theta.T, cost=fits.cost.sum())


_solve_one = kernel("unpenalized")(_solve_at)


@kernel("unpenalized", batch=lambda problem, lams, *_: lams)
def solutions(
    problem: Problem, lams: Array, limits: Tolerances, unpenalized: Unpenalized
) -> Solution:
    """For lams from `Problem.as_lams`. Those of groups make problems with little to share."""
    call = _Call(problem=problem, lam=lams.mT, limits=limits, warm_start=None)
    if lams.shape[1] == 1:
        return _solve(call, unpenalized)
    return map_in_chunks(
        lambda lam: _solve_at(call._replace(lam=lam), unpenalized), lams, len(lams)
    )


@documented(theta="A warm start, which is used if it costs less than the null model.")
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
    """The theta that minimizes `cost`, with a residual and a status.

    It is differentiable in X, y, lam, weights, offset and the numbers of the family and penalty.

    >>> solution = solve(jnp.array([[0.0], [2.0]]), jnp.array([0.0, 4.0]), 2.0)
    >>> solution.theta.round(3).tolist(), bool(solution.converged)
    ([1.0, 1.0], True)
    """
    problem, warm_start = make_problem(
        X, y, family, penalty, weights, offset, intercept, theta, standardize
    )
    call = _Call(
        problem=problem,
        lam=problem.as_lam(lam),
        limits=Tolerances.of(problem.dtype, path=False, tol=tol, max_steps=max_steps),
        warm_start=None if theta is None else warm_start,
    )
    return _solve_one(call, Unpenalized.of(problem, lam))._of_family(given_family(family, problem))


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
    """`solve` for each of `lams`, along a leading axis in their order, with the work shared.

    Each of `lams` may have a value for each target, or under `Banded` for each group.

    >>> sweep(jnp.array([[0.0], [2.0]]), jnp.array([0.0, 4.0]), jnp.array([2.0, 6.0])).theta.shape
    (2, 2)
    """
    problem, _ = make_problem(
        X, y, family, penalty, weights, offset, intercept, standardize=standardize
    )
    limits = Tolerances.of(problem.dtype, path=True, tol=tol, max_steps=max_steps)
    fits = solutions(problem, problem.as_lams(lams), limits, Unpenalized.of(problem, lams))
    return fits._of_family(given_family(family, problem))
