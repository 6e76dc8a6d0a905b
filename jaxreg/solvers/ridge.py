"""Least squares with a smooth penalty, in closed form. One factorization serves many lams."""

import jax
import jax.numpy as jnp

from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.linalg.pencil import SOUND, Pencil, typical_lam
from jaxreg.objective.status import RUNNING, Status, Tolerances
from jaxreg.solvers.control import choose
from jaxreg.solvers.results import Fits
from jaxreg.solvers.scaled import ScaledProblem, dot
from jaxreg.solvers.whitening import factorize

# Refinement goes on while each step is below this share of the one before.
_CONTRACTION = 0.5
# A lam within this factor of the factorization's own would gain nothing from another.
_NEAR = 2


def _gram_error(pencil: Pencil, lam: Array, divisors: Array) -> Array:
    """The relative error that rounding in Z'Z and in the pencil causes at each lam."""
    stretch = jnp.where(pencil.lam > 0, lam / pencil.lam, 0)
    return epsilon(lam) * (((pencil.basis**2).sum(0) + stretch) / divisors).max(-1, keepdims=True)


def _worthwhile(lam: Array, limits: Tolerances) -> Array:
    """The error above which a pass over the rows is worth its digits.

    With no penalty, users compare with exact least squares, so nearly all digits are.
    """
    eps = epsilon(lam)
    wanted = jnp.where(lam.any(), jnp.maximum(1e-5 * limits.inner_tol, 300 * eps), 20 * eps)
    return jnp.minimum(wanted, limits.inner_tol)


def _solve_near(
    problem: ScaledProblem, lam: Array, anchor: Array, pending: Array, limits: Tolerances
) -> Fits:
    """Factor at the lam `anchor`, and solve for all. Those that it cannot serve stay RUNNING."""
    gram, penalty = problem.gram, problem.penalty
    assert gram is not None
    factors = factorize(problem, 0 * gram.zy[0], anchor, 1.0, None, many_lams=lam.size > 1)
    divisors = factors.pencil.divisors(lam)
    error, goal = _gram_error(factors.pencil, lam, divisors), _worthwhile(lam, limits)
    trusted = factors.serves(lam) | ((error < SOUND) & ~factors.singular)

    def unfinished(fits: Fits) -> Array:
        return pending & trusted & (fits.residual > goal) & (fits.steps < limits.max_steps)

    def refine(state: tuple[Fits, Array]) -> tuple[Fits, Array]:
        """Iterative refinement on the rows (Bjorck, 1967) mends what forming Z'Z has lost."""
        old, going = state
        loss = problem.loss(old.theta)
        gradient = loss.gradient + penalty.gradient(old.theta, lam)
        step = problem.live * factors.step(old.theta, gradient, divisors)
        new = old._replace(
            theta=old.theta + step,
            cost=loss.value + penalty.value(old.theta, lam)[..., None] + dot(gradient, step) / 2,
            residual=problem.residual(step, old.theta),
            steps=old.steps + 1,
        )
        gains = (old.steps == 1) | (new.residual < _CONTRACTION * old.residual)
        return choose(going, new, old), going & gains & unfinished(new)

    theta, one = problem.live * factors.pencil.solve(gram.zy, divisors), pending.astype(jnp.int32)
    cost = (gram.yy[:, None] - dot(theta, gram.zy)) / 2
    fits = Fits(theta=theta, cost=cost, residual=error * one, steps=one, code=one)
    fits, _ = jax.lax.while_loop(lambda state: state[1].any(), refine, (fits, unfinished(fits)))

    success = jnp.where(factors.singular, int(Status.ILL_POSED), int(Status.CONVERGED))
    code = jnp.where(fits.residual <= limits.tol, success, int(Status.MAX_STEPS))
    far = (lam > _NEAR * anchor) | (anchor > _NEAR * lam)
    retry = (~trusted & (jnp.abs(lam - anchor) > 0)) | (far & (fits.residual > limits.inner_tol))
    code = jnp.where(retry, RUNNING, code).astype(jnp.int32)
    return fits._replace(cost=jnp.maximum(fits.cost, 0), code=code)


def solve_ridge(problem: ScaledProblem, lam: Array, limits: Tolerances) -> Fits:
    """Fits along the axes (lam, target), for a problem that holds its Gram matrix."""
    shape = len(lam), problem.n_targets, 1
    if lam.size == 1:
        return _solve_near(problem, lam, lam.reshape(()), jnp.ones(shape, bool), limits)
    # A factorization reaches furthest from the lam at which the penalty curves as the loss does.
    distance = jnp.nan_to_num(jnp.abs(jnp.log(lam / typical_lam(problem.penalty.curvature(1.0)))))

    def serve_more(fits: Fits) -> Fits:
        pending = fits.code == RUNNING
        anchor = jnp.broadcast_to(lam, shape).ravel()[
            jnp.where(pending, distance, jnp.inf).argmin()
        ]
        return choose(pending, _solve_near(problem, lam, anchor, pending, limits), fits)

    blank = Fits.running(jnp.zeros((*shape[:2], problem.penalty.size), lam.dtype))
    return jax.lax.while_loop(lambda fits: (fits.code == RUNNING).any(), serve_more, blank)
