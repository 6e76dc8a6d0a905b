"""Least squares under a ridge, in closed form. One factorization serves many lams and targets."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array, absolute, dot, largest, namespace, ratio
from jaxreg.linalg.loops import choose, repeat, when
from jaxreg.linalg.pencil import SOUND, Pencil, typical_lam
from jaxreg.newton.hessians.whitened import Whitened
from jaxreg.newton.problem import ScaledData
from jaxreg.newton.state import Outcome, Point
from jaxreg.objective.status import RUNNING, Status, error_scale

_CONTRACTION = 0.5  # refinement goes on while each step is below this share of the one before
_NEAR = 2  # a lam within this factor of the factorization's own would gain nothing from another
_TRUSTED = 1e-3  # a factorization is trusted down to this share of its own lam
# Each random right side may miss a weak direction by chance, but so many will not all do so.
_PROBES = 4
_USABLE = 0.01  # a solve with a larger relative error may be no better a start than 0

# theta from Z'Z, a column of Z'y for each target, lam and the penalty's mask.
NormalSolver = Callable[[Array, Array, Array, Array], Array]


def gram_error(pencil: Pencil, lam: Array, eps: float) -> Array:
    """The relative error that rounding in Z'Z and in the pencil causes at each lam."""
    # The spectrum's rounding counts both far above the pencil's own lam and far below it.
    growth = (pencil.basis**2).sum(0) + ratio(lam, pencil.lam) + pencil.lam * pencil.spectrum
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


def _is_unfinished(data: ScaledData, fits: Outcome, goal: Array | float) -> Array:
    return (fits.residual > goal) & (fits.steps < data.tolerances.max_steps)


def _refined(
    data: ScaledData,
    factors: Whitened,
    lam: Array,
    goal: Array | float,
    fits: Outcome,
    wanted: Array,
) -> Outcome:
    """Iterative refinement on the rows (Bjorck, 1967) recovers what forming Z'Z has lost."""
    problem = data.problem()
    ridge = lam * problem.penalty.l2

    def one_step(state: tuple[Outcome, Array]) -> tuple[Outcome, Array]:
        old, going = state
        theta = old.theta
        loss, gradient = _from_rows(data, theta.reshape(len(theta), -1), going)
        gradient = gradient.reshape(theta.shape) + ridge * theta
        step = problem.live * factors.step(theta, -gradient, lam)
        scale = error_scale(theta, problem.is_slope, data.scaling.y_spread[:, None], data.eps)
        twice_the_rest = dot(theta, ridge * theta) + dot(gradient, step)
        new = old._replace(
            theta=theta + step,
            cost=loss[..., None] / data.problems + twice_the_rest / 2,
            residual=largest(step / scale),
            steps=old.steps + 1,
        )
        # From the second step on, the rate at which they shrink foretells the next.
        shrinks = new.residual < _CONTRACTION * old.residual
        next_is_small = new.residual**2 <= goal * old.residual
        settled = next_is_small & (new.residual <= data.tolerances.inner_tol)
        gains = (old.steps == 1) | (shrinks & ~settled)
        return choose(going, new, old), going & gains & _is_unfinished(data, new, goal)

    return repeat(lambda state: state[1], one_step, (fits, wanted))[0]


def _from_gram(data: ScaledData, theta: Array, error: Array) -> Outcome:
    """The fits that solve the normal equation, with this relative error."""
    assert data.gram is not None
    blank = Outcome.blank(theta)
    return blank._replace(
        cost=(data.gram.yy[:, None] - dot(theta, data.gram.zy)) / 2,
        residual=error + namespace(theta).zeros_like(blank.residual),
        steps=blank.steps + 1,
    )


def _with_status(data: ScaledData, fits: Outcome) -> Outcome:
    xp = namespace(fits.residual)
    met = fits.residual <= data.tolerances.tol
    code = xp.where(met, int(Status.CONVERGED), int(Status.MAX_STEPS))
    return fits._replace(cost=fits.cost.clip(0), code=code.astype(xp.int32))


def _whitened(data: ScaledData, lam: Array, rotate: bool) -> Whitened:
    assert data.gram is not None
    origin = Point.with_hessian(0 * data.gram.zy[:1], data.gram.zz)
    return Whitened.of(data.problem().at(lam), origin, rotate)


def by_cholesky(gram: Array, moment: Array, lam: Array, mask: Array) -> Array:
    """As `textbook.normal_equation`, in half the time."""
    return dense.solve_positive(gram + lam * namespace(mask, lam).diag(mask), moment)


def _solve_one(data: ScaledData, lam: Array, goal: Array | float, solver: NormalSolver) -> Outcome:
    """One solve gives every target's theta. Random right sides show how it magnifies rounding."""
    assert data.gram is not None
    xp = namespace(lam)
    mask = data.problem().penalty.l2
    gram = data.gram.zz + xp.diag(~data.scaling.live)
    size = (dense.diagonal_of(gram) + lam.ravel() * mask) ** 0.5
    probes = np.random.default_rng(0).normal(size=(_PROBES, len(mask))).astype(lam.dtype)
    solved = solver(gram, xp.concatenate([size * probes, data.gram.zy]).T, lam.ravel(), mask).T
    error = xp.nan_to_num(data.eps * absolute(size * solved[:_PROBES]).max(), nan=xp.inf)
    fits = _from_gram(data, xp.where(error < _USABLE, solved[None, _PROBES:], 0), error)
    rough = fits.residual > goal

    def from_rows() -> Outcome:
        factors = _whitened(data, lam, rotate=False)
        start = fits._replace(singular=fits.singular | factors.singular)
        return _refined(data, factors, lam, goal, start, wanted=rough)

    return _with_status(data, when(rough, from_rows, fits))


def _solve_near(
    data: ScaledData, lam: Array, goal: Array | float, own: Array, pending: Array
) -> Outcome:
    """Factor at the lam `own`, and solve for all. Those that it cannot serve stay RUNNING."""
    assert data.gram is not None
    factors = _whitened(data, own, rotate=True)
    error = gram_error(factors.pencil, lam, data.eps)
    unique = ~factors.singular & ((lam > 0) | ~factors.has_null_space)
    trusted = factors.reaches(lam, data.eps) & (lam >= _TRUSTED * own)
    trusted |= (error < SOUND) & unique

    theta = data.scaling.live * factors.pencil.solve(data.gram.zy, factors.pencil.divisors(lam))
    fits = _from_gram(data, theta, error)._replace(singular=factors.singular & pending)
    wanted = pending & trusted & _is_unfinished(data, fits, goal)
    fits = _with_status(data, _refined(data, factors, lam, goal, fits, wanted))
    far = (lam > _NEAR * own) | (own > _NEAR * lam)
    inexact = fits.residual > data.tolerances.inner_tol
    retry = (~trusted & (absolute(lam - own) > 0)) | (far & inexact)
    return fits._replace(code=namespace(lam).where(retry, RUNNING, fits.code))


def solve(
    data: ScaledData, lam: Array, goal: Array | float, solver: NormalSolver = by_cholesky
) -> Outcome:
    """Fits along the axes (lam, target), for lam of shape (lams, 1 or targets, 1).

    The rows are read only for a fit whose error from Z'Z may be above `goal`. A single lam goes
    through `solver`.
    """
    if lam.size == 1:
        return _solve_one(data, lam, goal, solver)
    xp = namespace(lam)
    shape = (len(lam), data.problems, 1)
    # A factorization reaches furthest from the lam at which the penalty curves as the loss does.
    typical = typical_lam(data.penalty.l2 * data.scaling.inv_scale[1:] ** 2)
    distance = xp.nan_to_num(absolute(xp.log(lam / typical)))

    def serve_more(fits: Outcome) -> Outcome:
        pending = fits.code == RUNNING
        own = xp.broadcast_to(lam, shape).ravel()[xp.where(pending, distance, xp.inf).argmin()]
        return choose(pending, _solve_near(data, lam, goal, own, pending), fits)

    blank = Outcome.blank(xp.zeros((*shape[:2], data.penalty.size + 1), lam.dtype))
    return repeat(lambda fits: fits.code == RUNNING, serve_more, blank)
