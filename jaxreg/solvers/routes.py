"""Choose the solver from the shape of the problem, and bring its answer back to the units of X.

lam has shape (lams, 1 or targets, 1), and a guess at theta (targets or classes, n + 1).
"""

from dataclasses import replace

import jax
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
    if penalty.separable and penalty.selects and not penalty.bounded and classes % 2 == 0:
        # Under L1, any shift that keeps 0 between the two middle classes ties.
        ranked = jnp.sort(theta[..., 1:], axis=1)
        shift = jnp.clip(ranked.mean(1), ranked[:, classes // 2 - 1], ranked[:, classes // 2])
        shift = jnp.where(penalty.penalized() & (penalty.curvature(1.0) == 0), shift, 0)
    return theta - jnp.concatenate([theta[..., :1].mean(1), shift], axis=-1)[:, None]


def restored(problem: Problem, scaled: ScaledProblem, fits: Fits, lam: Array) -> Fits:
    scaling, penalty, cost = scaled.standardization, problem.penalty, fits.cost
    theta = scaling.to_original(fits.theta.reshape(len(lam), problem.rows.y.shape[1], -1))
    if penalty.bounded:
        # Bounds may hold the coefficient of a constant column away from 0, at a price.
        slopes = penalty.clip(theta[..., 1:])
        held = slopes - theta[..., 1:]
        theta = jnp.concatenate(
            [theta[..., :1] - matmul(held, scaling.centre[:, None]), slopes], -1
        )
        price = penalty.value(held, lam)
        cost += price.reshape(*cost.shape[:2], -1).sum(-1, keepdims=True)
    if problem.family.n_outputs > 1:
        theta = _centre_classes(problem, theta)
    fits = fits._replace(cost=cost)
    if problem.penalty.joint and problem.family.n_outputs == 1:  # as if each target were a fit
        targets = theta.shape[1]
        fits = jax.tree.map(lambda a: a.repeat(targets, 1), fits._replace(cost=cost / targets))
    return fits._replace(theta=theta)


def _solve_as_is(
    problem: Problem, scaled: ScaledProblem, lam: Array, limits: Tolerances, guess: Array | None
) -> Fits:
    (m, n), scaling = problem.rows.shape, scaled.standardization
    narrow = is_narrow(m, n) if problem.penalty.selects else n < SQUARE_LIMIT
    scaled, lam = scaled.for_solving(problem.family.quadratic and narrow), lam / scaling.weight
    if problem.penalty.smooth and scaled.gram is not None:
        fits = solve_ridge(scaled, lam, limits)
    else:
        guess = None if guess is None else scaling.to_scaled(guess).reshape(scaled.n_targets, -1)
        fits = solve_path(scaled, lam, limits, guess)
    return restored(problem, scaled, fits, lam)


def _solve_smooth(
    problem: Problem, scaled: ScaledProblem, lam: Array, limits: Tolerances, guess: Array | None
) -> Fits:
    """Where no penalty is in force, the L2 factors only say which optimum has the least norm."""
    problem = replace(problem, penalty=problem.penalty.least_norm())
    scaled = scaled.rescaled(problem, scaled.standardization)
    compressed_size = (2 * problem.rows.shape[0] + 1) * problem.family.n_outputs
    if not wide.is_wide(problem) or compressed_size > SQUARE_LIMIT:
        return _solve_as_is(problem, scaled, lam, limits, guess)
    narrow, compression = wide.compress(problem, scaled.standardization)
    guess = None if guess is None else compression.contract(guess)
    fits = _solve_as_is(narrow, ScaledProblem.of(narrow), lam, limits, guess)
    return fits._replace(theta=compression.expand(fits.theta))


def _solve_l1_or_unpenalized(
    problem: Problem, scaled: ScaledProblem, lam: Array, limits: Tolerances, guess: Array | None
) -> Fits:
    """At lam = 0 only the smooth solvers can find the optimum of least norm."""
    fits = _solve_as_is(problem, scaled, jnp.where(lam > 0, lam, lam.max() + 1), limits, guess)

    def with_unpenalized() -> Fits:
        zero = jnp.zeros((1, 1, 1), lam.dtype)
        return choose(lam == 0, _solve_smooth(problem, scaled, zero, limits, None), fits)

    return lazy_cond((lam == 0).any(), with_unpenalized, fits)


def _underdetermined(problem: Problem, scaled: ScaledProblem, lam: Array) -> Array | bool:
    """More free coefficients than rows, which solvers that factor no Hessian cannot see."""
    (m, n), varies = problem.rows.shape, scaled.standardization.live[1:]
    if n < m and not problem.weighted:
        return False
    free = (varies & ~(problem.penalty.penalized() & (lam > 0))).sum(-1, keepdims=True)
    return (free > 0) & (free + problem.intercept > (problem.rows.weights > 0).sum())


def optimum(
    problem: Problem, lam: Array, limits: Tolerances, guess: Array | None, may_vanish: bool
) -> Fits:
    """Fits along the axes (lam, target), but for theta: (lam, target or class, n + 1).

    `may_vanish` is False if the penalty is known to be in force at every lam.
    """
    penalty, scaled = problem.penalty, ScaledProblem.of(problem)
    lam = jnp.where(penalty.penalized().any(), lam, 0)
    if penalty.smooth:
        fits = _solve_smooth(problem, scaled, lam, limits, guess)
    elif may_vanish and not penalty.bounded:
        fits = _solve_l1_or_unpenalized(problem, scaled, lam, limits, guess)
    else:
        fits = _solve_as_is(problem, scaled, lam, limits, guess)
    code = fits.code
    if not penalty.bounded:
        short = _underdetermined(problem, scaled, lam) & (code == Status.CONVERGED)
        code = jnp.where(short, int(Status.ILL_POSED), code)
    return fits._replace(code=jnp.where(scaled.finite, code, int(Status.INVALID_INPUT)))
