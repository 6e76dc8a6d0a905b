"""`solve` and `sweep`: the optimum at one lam, or at many."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreg.objective.families import BaseFamily
from jaxreg.objective.moments import device_moments
from jaxreg.objective.numerics import Array, is_traced, kernel
from jaxreg.objective.penalties import Penalty
from jaxreg.objective.problem import Problem, as_array, as_scalar, outward, pose
from jaxreg.solvers.implicit import differentiable
from jaxreg.solvers.results import Fits, Solution, Status, status_of
from jaxreg.solvers.routes import Posed, optimum, wants_products
from jaxreg.solvers.task import Limits


@kernel()
def _screened(problem: Problem, lams: Array) -> tuple[Problem, Array, Array]:
    """Harmless stand-ins for bad values, so that they cost no time and spoil no other lane."""
    good, sound = (lams >= 0) & (lams < jnp.inf), problem.terms.valid()
    terms = problem.terms.each(lambda part: jnp.where(sound, part, 0))
    lams = jnp.where(good, lams, jnp.where(good, lams, 1).max())
    return problem._replace(terms=terms), lams[:, None], good & problem.valid()


@kernel()
def _summarized(fits: Fits, valid: Array, second: Array) -> Solution:
    valid &= jnp.isfinite(second).all()
    status = jnp.where(valid, status_of(fits.code).max(1), int(Status.INVALID_INPUT))
    cost, residual = (
        jnp.where(valid, a, jnp.nan) for a in (fits.cost.sum(1), fits.residual.max(1))
    )
    theta = jnp.where(valid[:, None, None], fits.theta, jnp.nan)
    return Solution(theta, cost, residual, fits.steps.max(1), status)


def _found(problem: Problem, lams: Array, limits: Limits, intercept: bool) -> Solution:
    rows, family, _ = problem
    screened, lams, valid = _screened(problem._replace(rows=rows._replace(X=None)), lams)
    moments = device_moments(
        rows, family, wants_products(family, problem.terms.smooth, *rows.shape)
    )
    fits = optimum(Posed(rows, moments, family, screened.terms, intercept, limits), lams)
    return _summarized(fits, valid, moments.second)


@kernel("intercept")
def _traced(problem: Problem, lams: Array, limits: Limits, intercept: bool) -> Solution:
    found = _found(*jax.lax.stop_gradient((problem, lams, limits)), intercept)
    theta, cost = differentiable(intercept, found.theta, found.cost, problem, lams)
    return found._replace(theta=theta, cost=cost)


def _solved(
    problem: Problem, lams: Array, columns: tuple[int, ...], intercept: bool, limits: Limits
) -> Solution:
    # Inside jit even constants make tracers, which a new array shows.
    traced = is_traced((problem, lams, limits, jnp.zeros(()) + 0))
    solution = (_traced if traced else _found)(problem, lams, limits, bool(intercept))
    return solution._replace(theta=outward(solution.theta, columns))


def solve(
    X: Array,
    y: Array,
    lam: Array,
    *,
    tol: Any = None,
    max_steps: Any = None,
    family: str | BaseFamily = "gaussian",
    penalty: str | Penalty = "l2",
    weights: Array | None = None,
    offset: Array | None = None,
    intercept: bool = True,
) -> Solution:
    """The theta that minimizes `cost`, with a residual and a status.

    It is differentiable in X, y, lam, weights, offset and the penalty's numbers. `tol` is the
    residual that earns CONVERGED: by default 1e-6 in float64 and 1e-3 in float32.

    >>> solution = solve(jnp.array([[0.0], [2.0]]), jnp.array([0.0, 4.0]), 2.0)
    >>> solution.theta.round(3).tolist(), bool(solution.converged)
    ([1.0, 1.0], True)
    """
    problem, columns, _ = pose(X, y, family, penalty, weights, offset)
    lam = as_scalar("lam", lam, problem.rows.y.dtype)
    limits = Limits.of(lam.dtype, False, tol, max_steps)
    return jax.tree.map(lambda a: a[0], _solved(problem, lam[None], columns, intercept, limits))


def sweep(
    X: Array,
    y: Array,
    lams: Array,
    *,
    tol: Any = None,
    max_steps: Any = None,
    family: str | BaseFamily = "gaussian",
    penalty: str | Penalty = "l2",
    weights: Array | None = None,
    offset: Array | None = None,
    intercept: bool = True,
) -> Solution:
    """`solve` for each of `lams`, along a leading axis in their order, with the work shared.

    >>> sweep(jnp.array([[0.0], [2.0]]), jnp.array([0.0, 4.0]), jnp.array([2.0, 6.0])).theta.shape
    (2, 2)
    """
    problem, columns, _ = pose(X, y, family, penalty, weights, offset)
    lams = as_array("lams", lams, problem.rows.y.dtype)
    if lams.ndim != 1 or not len(lams):
        raise ValueError(f"lams must be a non-empty 1-D array; got shape {lams.shape}.")
    return _solved(problem, lams, columns, intercept, Limits.of(lams.dtype, True, tol, max_steps))
