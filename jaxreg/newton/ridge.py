"""Least squares under a ridge, in closed form. One factorization serves many lams and targets."""

from dataclasses import replace

import numpy as np

from jaxreg.linalg.arrays import Array, absolute, dot, largest, namespace, ratio
from jaxreg.linalg.loops import choose, repeat
from jaxreg.linalg.pencil import SOUND, Pencil, typical_lam
from jaxreg.newton.hessians.whitened import Whitened
from jaxreg.newton.problem import ScaledData
from jaxreg.newton.state import Outcome, Point
from jaxreg.objective.status import RUNNING, Status, error_scale

_CONTRACTION = 0.5  # refinement goes on while each step is below this share of the one before
_NEAR = 2  # a lam within this factor of the factorization's own would gain nothing from another
_TRUSTED = 1e-3  # a factorization is trusted down to this share of its own lam


def gram_error(pencil: Pencil, lam: Array, eps: float) -> Array:
    """The relative error that rounding in Z'Z and in the pencil causes at each lam."""
    growth = (pencil.basis**2).sum(0) + ratio(lam, pencil.lam)
    return eps * largest(growth / pencil.divisors(lam))


def worth_mending(data: ScaledData, lam: Array) -> Array:
    """The error above which a pass over the rows is worth its digits.

    With no penalty, users compare with exact least squares, so nearly all digits are.
    """
    xp, inner_tol = namespace(lam), data.tolerances.inner_tol
    wanted = xp.where(lam > 0, xp.maximum(1e-3 * inner_tol, 300 * data.eps), 20 * data.eps)
    return xp.minimum(wanted, inner_tol)


def _from_rows(data: ScaledData, theta: Array, wanted: Array) -> tuple[Array, Array]:
    """The loss and gradient at each lam. The host leaves 0 where no target has `wanted` them."""
    loss = replace(data, gram=None).loss(None)
    if namespace(theta) is not np:
        return loss.evaluate(theta)[:2]
    value, gradient, chosen = np.zeros((len(theta), 1)), np.zeros(theta.shape), wanted.any((1, 2))
    value[chosen], gradient[chosen], _ = loss.evaluate(theta[chosen])
    return value, gradient


def _solve_near(
    data: ScaledData, lam: Array, goal: Array | float, own: Array, pending: Array
) -> Outcome:
    """Factor at the lam `own`, and solve for all. Those that it cannot serve stay RUNNING."""
    assert data.gram is not None
    xp, (zz, zy, yy), problem = namespace(lam), data.gram, data.problem().at(own)
    ridge, (tol, inner_tol, max_steps) = problem.penalty.l2, data.tolerances
    factors = Whitened.of(problem, Point.with_hessian(0 * zy[:1], zz), rotate=lam.size > 1)
    error = gram_error(factors.pencil, lam, data.eps)
    trusted = factors.reaches(lam, data.eps) & (lam >= _TRUSTED * own)
    trusted |= (error < SOUND) & ~factors.singular

    def unfinished(fits: Outcome) -> Array:
        return pending & trusted & (fits.residual > goal) & (fits.steps < max_steps)

    def refined(state: tuple[Outcome, Array]) -> tuple[Outcome, Array]:
        """Iterative refinement on the rows (Bjorck, 1967) mends what forming Z'Z has lost."""
        (old, going), theta = state, state[0].theta
        loss, gradient = _from_rows(data, theta.reshape(len(theta), -1), going)
        gradient = gradient.reshape(theta.shape) + lam * ridge * theta
        step = problem.live * factors.step(theta, -gradient, lam)
        scale = error_scale(theta, problem.is_slope, data.scaling.y_spread[:, None], data.eps)
        new = old._replace(
            theta=theta + step,
            cost=loss[..., None] / len(zy)
            + (dot(theta, lam * ridge * theta) + dot(gradient, step)) / 2,
            residual=largest(step / scale),
            steps=old.steps + 1,
        )
        gains = (old.steps == 1) | (new.residual < _CONTRACTION * old.residual)
        return choose(going, new, old), going & gains & unfinished(new)

    theta = problem.live * factors.pencil.solve(zy, factors.pencil.divisors(lam))
    one, cost = xp.ones(pending.shape, xp.int32), (yy[:, None] - dot(theta, zy)) / 2
    fits = Outcome(
        theta, cost, error * one, steps=one, code=one, singular=factors.singular & pending
    )
    fits, _ = repeat(lambda state: state[1], refined, (fits, unfinished(fits)))
    far = (lam > _NEAR * own) | (own > _NEAR * lam)
    retry = (~trusted & (absolute(lam - own) > 0)) | (far & (fits.residual > inner_tol))
    code = xp.where(fits.residual <= tol, int(Status.CONVERGED), int(Status.MAX_STEPS))
    return fits._replace(
        cost=fits.cost.clip(0), code=xp.where(retry, RUNNING, code).astype(xp.int32)
    )


def solve(data: ScaledData, lam: Array, goal: Array | float) -> Outcome:
    """Fits along the axes (lam, target), for lam of shape (lams, 1 or targets, 1).

    The rows are read only for a fit whose error from Z'Z may be above `goal`.
    """
    xp, shape = namespace(lam), (len(lam), data.problems, 1)
    if lam.size == 1:
        return _solve_near(data, lam, goal, lam.ravel(), xp.ones(shape, bool))
    # A factorization reaches furthest from the lam at which the penalty curves as the loss does.
    typical = typical_lam(data.penalty.l2 * data.scaling.inv_scale[1:] ** 2)
    distance = xp.nan_to_num(absolute(xp.log(lam / typical)))

    def serve_more(fits: Outcome) -> Outcome:
        pending = fits.code == RUNNING
        own = xp.broadcast_to(lam, shape).ravel()[xp.where(pending, distance, xp.inf).argmin()]
        return choose(pending, _solve_near(data, lam, goal, own, pending), fits)

    blank = Outcome.blank(xp.zeros((*shape[:2], data.penalty.size + 1), lam.dtype))
    return repeat(lambda fits: fits.code == RUNNING, serve_more, blank)
