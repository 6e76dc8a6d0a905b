"""Choose the solver from the shape of the problem, and bring its answer back to the units of X."""

from dataclasses import replace

import jax.numpy as jnp

from jaxreg.linalg.arrays import SQUARE_LIMIT, Array
from jaxreg.linalg.products import matmul
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import Status, Tolerances
from jaxreg.solvers import wide
from jaxreg.solvers.control import choose, lazy_cond
from jaxreg.solvers.path import solve_path
from jaxreg.solvers.results import Fits
from jaxreg.solvers.ridge import solve_ridge
from jaxreg.solvers.scaled import ScaledProblem
from jaxreg.solvers.working_set import is_narrow


def _centre_classes(problem: Problem, theta: Array) -> Array:
    """Of the shifts of all classes that cost the same, take the one of least norm."""
    penalty, classes = problem.penalty, problem.family.n_outputs
    shift = jnp.zeros_like(theta[:, 0, 1:])
    if penalty.selects and not penalty.bounded and classes % 2 == 0:
        # Under L1, any shift that keeps 0 between the two middle classes ties.
        ranked = jnp.sort(theta[..., 1:], axis=1)
        shift = jnp.clip(ranked.mean(1), ranked[:, classes // 2 - 1], ranked[:, classes // 2])
        shift = jnp.where(penalty.penalized() & (penalty.curvature(1.0) == 0), shift, 0)
    return theta - jnp.concatenate([theta[..., :1].mean(1), shift], axis=-1)[:, None]


def _restored(problem: Problem, scaled: ScaledProblem, fits: Fits, lams: Array) -> Fits:
    scaling, penalty, cost = scaled.standardization, problem.penalty, fits.cost
    theta = scaling.to_original(fits.theta.reshape(len(lams), problem.rows.y.shape[1], -1))
    if penalty.bounded:
        # Bounds may hold the coefficient of a constant column away from 0, at a price.
        slopes = penalty.clip(theta[..., 1:])
        held = slopes - theta[..., 1:]
        theta = jnp.concatenate(
            [theta[..., :1] - matmul(held, scaling.centre[:, None]), slopes], -1
        )
        price = penalty.value(held, lams[:, None, None])
        cost += price.reshape(*cost.shape[:2], -1).sum(-1, keepdims=True)
    if problem.family.n_outputs > 1:
        theta = _centre_classes(problem, theta)
    return fits._replace(theta=theta, cost=cost)


def _solve_as_is(problem: Problem, lams: Array, limits: Tolerances) -> tuple[Fits, ScaledProblem]:
    (m, n), smooth = problem.rows.shape, problem.penalty.smooth
    narrow = is_narrow(m, n) if problem.penalty.selects else n < SQUARE_LIMIT
    scaled = ScaledProblem.of(problem, with_gram=problem.family.quadratic and narrow)
    solver = solve_ridge if smooth and scaled.gram is not None else solve_path
    lams = lams / scaled.standardization.weight
    return _restored(problem, scaled, solver(scaled, lams, limits), lams), scaled


def _solve_smooth(problem: Problem, lams: Array, limits: Tolerances) -> tuple[Fits, ScaledProblem]:
    """Where no penalty is in force, the L2 factors only say which optimum has the least norm."""
    problem = replace(problem, penalty=problem.penalty.least_norm())
    compressed_size = (2 * problem.rows.shape[0] + 1) * problem.family.n_outputs
    if not wide.is_wide(problem) or compressed_size > SQUARE_LIMIT:
        return _solve_as_is(problem, lams, limits)
    scaled = ScaledProblem.of(problem)
    narrow, expand = wide.compress(problem, scaled)
    fits, _ = _solve_as_is(narrow, lams, limits)
    return fits._replace(theta=expand(fits.theta)), scaled


def _solve_l1_or_unpenalized(
    problem: Problem, lams: Array, limits: Tolerances
) -> tuple[Fits, ScaledProblem]:
    """At lam = 0 only the smooth solvers can find the optimum of least norm."""
    fits, scaled = _solve_as_is(problem, jnp.where(lams > 0, lams, lams.max() + 1), limits)

    def with_unpenalized() -> Fits:
        unpenalized, _ = _solve_smooth(problem, 0 * lams[:1], limits)
        return choose(lams[:, None, None] == 0, unpenalized, fits)

    return lazy_cond((lams == 0).any(), with_unpenalized, fits), scaled


def _underdetermined(problem: Problem, scaled: ScaledProblem, lams: Array) -> Array:
    """More free coefficients than rows, which solvers that factor no Hessian cannot see."""
    varies = scaled.moments.variance[: problem.penalty.size] > 0
    free = (varies & ~(problem.penalty.penalized() & (lams[:, None] > 0))).sum(-1)
    return (free > 0) & (free + problem.intercept > scaled.moments.n_rows)


def optimum(problem: Problem, lams: Array, limits: Tolerances, may_vanish: bool) -> Fits:
    """Fits along the axes (lam, target), but for theta: (lam, target or class, n + 1).

    `may_vanish` is False if the penalty is known to be in force at every lam.
    """
    penalty = problem.penalty
    lams = jnp.where(penalty.penalized().any(), lams, 0)
    if penalty.smooth:
        fits, scaled = _solve_smooth(problem, lams, limits)
    elif may_vanish and not penalty.bounded:
        fits, scaled = _solve_l1_or_unpenalized(problem, lams, limits)
    else:
        fits, scaled = _solve_as_is(problem, lams, limits)
    code = fits.code
    if not penalty.bounded:
        short = _underdetermined(problem, scaled, lams)[:, None, None]
        code = jnp.where(short & (code == Status.CONVERGED), int(Status.ILL_POSED), code)
    finite = jnp.isfinite(scaled.moments.second).all()
    return fits._replace(code=jnp.where(finite, code, int(Status.INVALID_INPUT)))
