"""Least squares under a ridge, in closed form, for many lams and targets.

One Newton step is exact here, and it is the normal equation

    (Z'Z + lam D) theta = Z'y,    where the diagonal D holds the penalty's factors.

A single lam takes one linear solve. Several lams share a factorization that makes both Z'Z and D
diagonal (`hessians/whitened.py`). Lams that are too far from its own get another.

Forming Z'Z squares the condition number of Z. So each solve comes with an estimate of its error,
and where that is too large, iterative refinement (Bjorck, 1967) follows. It takes more Newton
steps by the same factorization, with gradients computed from the rows.

Unlike the rest of this package, arrays here have two axes for the fits. theta has shape
(lams, targets, n + 1), and each fit's numbers have shape (lams, targets, 1).
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array, absolute, dot, largest, namespace, ratio
from jaxreg.linalg.loops import choose, repeat, when
from jaxreg.linalg.pencil import MAX_SOLVE_ERROR, Pencil, typical_lam
from jaxreg.newton.hessians.whitened import Whitened
from jaxreg.newton.problem import ScaledData
from jaxreg.newton.state import Outcome, Point
from jaxreg.objective.status import RUNNING, Status, error_scale

# Refinement goes on while each step is below this fraction of the one before. Steps that shrink
# more slowly are mostly rounding.
_MAX_CONTRACTION = 0.5

# A lam within this factor of the factorization's own would gain nothing from another.
_NEAR_LAM_FACTOR = 2

# Among the lams that it serves, a factorization is trusted down to this fraction of its own lam,
# whatever its estimated error.
_MIN_TRUSTED_LAM_FRACTION = 1e-3

# The number of random right sides that estimate a solve's error. Each may miss the weakest
# direction by chance, but so many are unlikely all to do so.
_PROBES = 4

# A solve with a larger relative error than this may be no better a start for refinement than 0.
_MAX_USABLE_ERROR = 0.01

# A penalized fit is refined if its error is above this fraction of the tolerance, and also above
# this many rounding errors. Both trade a pass over the rows for digits, and are tuning choices.
_REFINED_FRACTION_OF_TOL = 1e-3
_REFINED_ROUNDING_ERRORS = 300

# Users compare an unpenalized fit with exact least squares, so it is refined to nearly all digits.
_REFINED_ROUNDING_ERRORS_UNPENALIZED = 20

# A function that returns theta, given Z'Z, a column of Z'y for each target, lam and D's diagonal.
NormalSolver = Callable[[Array, Array, Array, Array], Array]


def by_cholesky(gram: Array, moment: Array, lam: Array, mask: Array) -> Array:
    """Solve the same equation as `textbook.normal_equation`, by Cholesky.

    The arguments have the names that they have there: `moment` is Z'y, and `mask` is D's diagonal.
    """
    return dense.solve_positive(gram + lam * namespace(mask, lam).diag(mask), moment)


def solve(
    data: ScaledData, lam: Array, goal: Array | float, solver: NormalSolver = by_cholesky
) -> Outcome:
    """Return the fit at each lam and target, for lam of shape (lams, 1 or targets, 1).

    `data` must have its `gram`. The rows are read only to refine a fit whose relative error may be
    above `goal`, or to factor a Z'Z that is too ill-conditioned for Cholesky. `solver` is used only
    if there is a single lam.
    """
    if lam.size == 1:
        return _solve_single_lam(data, lam, goal, solver)
    xp = namespace(lam)
    lams = len(lam)
    targets = data.problems

    # A factorization serves the widest range if it is made at the lam where the penalty has about
    # the loss's curvature. So each is made at the unsolved lam that is nearest to that one.
    balanced_lam = typical_lam(data.penalty.l2 * data.scaling.inv_scale[1:] ** 2)
    distance = xp.nan_to_num(absolute(xp.log(lam / balanced_lam)))

    def solve_more(fits: Outcome) -> Outcome:
        pending = fits.code == RUNNING
        nearest = xp.where(pending, distance, xp.inf).argmin()
        factored_lam = xp.broadcast_to(lam, (lams, targets, 1)).ravel()[nearest]
        new = _solve_by_one_factorization(data, lam, goal, factored_lam, pending)
        return choose(pending, new, fits)

    unsolved = Outcome.blank(xp.zeros((lams, targets, data.penalty.size + 1), lam.dtype))
    return repeat(lambda fits: fits.code == RUNNING, solve_more, unsolved)


def refinement_threshold(data: ScaledData, lam: Array) -> Array:
    """Return the relative error above which refinement is worth a pass over the rows.

    Callers pass it to `solve` as the `goal`.
    """
    xp = namespace(lam)
    inner_tol = data.tolerances.inner_tol
    if_penalized = xp.maximum(
        _REFINED_FRACTION_OF_TOL * inner_tol, _REFINED_ROUNDING_ERRORS * data.eps
    )
    if_unpenalized = _REFINED_ROUNDING_ERRORS_UNPENALIZED * data.eps
    return xp.minimum(xp.where(lam > 0, if_penalized, if_unpenalized), inner_tol)


def gram_error(pencil: Pencil, lam: Array, eps: float) -> Array:
    """Estimate the relative error that rounding in Z'Z and in its factorization causes at each lam.

    Each direction of the basis is solved by dividing by one number. The estimate is the largest
    ratio of such a divisor's rounding error to the divisor.
    """
    from_gram = (pencil.basis**2).sum(0)

    # The spectrum's rounding counts both far above the factorization's own lam and far below it.
    from_larger_lam = ratio(lam, pencil.lam)
    from_smaller_lam = pencil.lam * pencil.spectrum

    rounding_errors = from_gram + from_larger_lam + from_smaller_lam
    return eps * largest(rounding_errors / pencil.divisors(lam))


def _solve_single_lam(
    data: ScaledData, lam: Array, goal: Array | float, solver: NormalSolver
) -> Outcome:
    """Solve for every target in one call of `solver`, and refine if that is not accurate enough."""
    assert data.gram is not None
    xp = namespace(lam)
    ridge = data.problem().penalty.l2
    # A coefficient that is held at 0 gets a diagonal of 1, to keep the matrix invertible.
    gram = data.gram.zz + xp.diag(~data.scaling.live)

    # Random right sides go through the same solve. The size of their solutions estimates the
    # condition number of the system, once that is scaled to a diagonal of 1.
    root_diagonal = (dense.diagonal_of(gram) + lam.ravel() * ridge) ** 0.5
    probes = np.random.default_rng(0).normal(size=(_PROBES, len(ridge))).astype(lam.dtype)
    right_sides = xp.concatenate([root_diagonal * probes, data.gram.zy])
    solutions = solver(gram, right_sides.T, lam.ravel(), ridge).T
    condition = absolute(root_diagonal * solutions[:_PROBES]).max()
    error = xp.nan_to_num(data.eps * condition, nan=xp.inf)

    theta = xp.where(error < _MAX_USABLE_ERROR, solutions[None, _PROBES:], 0)
    fits = _outcome_from_gram(data, theta, error)
    inaccurate = fits.residual > goal

    def refined() -> Outcome:
        factors = _factorize(data, lam, rotate=False)
        start = fits._replace(singular=fits.singular | factors.singular)
        return _refine(data, factors, lam, goal, start, wanted=inaccurate)

    return _with_status(data, when(inaccurate, refined, fits))


def _solve_by_one_factorization(
    data: ScaledData, lam: Array, goal: Array | float, factored_lam: Array, pending: Array
) -> Outcome:
    """Factor at `factored_lam` and solve for all lams. Those that need another stay RUNNING."""
    assert data.gram is not None
    xp = namespace(lam)
    factors = _factorize(data, factored_lam, rotate=True)
    pencil = factors.pencil
    error = gram_error(pencil, lam, data.eps)

    # The factorization is trusted at the lams that it serves, unless they are far below its own. It
    # is also trusted wherever the optimum is unique and the error is small.
    not_far_below = lam >= _MIN_TRUSTED_LAM_FRACTION * factored_lam
    trusted = factors.serves(lam, data.eps) & not_far_below
    unique = ~factors.singular & ((lam > 0) | ~factors.has_null_space)
    trusted |= (error < MAX_SOLVE_ERROR) & unique

    theta = data.scaling.live * pencil.solve(data.gram.zy, pencil.divisors(lam))
    fits = _outcome_from_gram(data, theta, error)
    fits = fits._replace(singular=factors.singular & pending)

    wanted = pending & trusted & _is_unfinished(data, fits, goal)
    fits = _refine(data, factors, lam, goal, fits, wanted)
    fits = _with_status(data, fits)

    # The factorization's own lam is never retried, even if it is NaN, so the caller's loop ends.
    is_other_lam = absolute(lam - factored_lam) > 0
    far = (lam > _NEAR_LAM_FACTOR * factored_lam) | (factored_lam > _NEAR_LAM_FACTOR * lam)
    inaccurate = fits.residual > data.tolerances.inner_tol
    retry = (~trusted & is_other_lam) | (far & inaccurate)
    return fits._replace(code=xp.where(retry, RUNNING, fits.code))


def _factorize(data: ScaledData, lam: Array, rotate: bool) -> Whitened:
    """Factor Z'Z + lam D at one lam. With `rotate`, the result is exact at other lams too."""
    assert data.gram is not None
    origin = Point.with_hessian(0 * data.gram.zy[:1], data.gram.zz)
    return Whitened.of(data.problem().at(lam), origin, rotate)


def _outcome_from_gram(data: ScaledData, theta: Array, error: Array) -> Outcome:
    """Return the outcome of fits that solve the normal equation with this relative error."""
    assert data.gram is not None
    blank = Outcome.blank(theta)
    return blank._replace(
        # At a solution, theta' (Z'Z + lam D) theta = theta' Z'y, and so J reduces to this.
        cost=(data.gram.yy[:, None] - dot(theta, data.gram.zy)) / 2,
        residual=error + namespace(theta).zeros_like(blank.residual),
        steps=blank.steps + 1,
    )


def _with_status(data: ScaledData, fits: Outcome) -> Outcome:
    """Return the fits with their final codes, and with no cost below 0 from rounding."""
    xp = namespace(fits.residual)
    converged = fits.residual <= data.tolerances.tol
    code = xp.where(converged, int(Status.CONVERGED), int(Status.MAX_STEPS))
    return fits._replace(cost=fits.cost.clip(0), code=code.astype(xp.int32))


def _is_unfinished(data: ScaledData, fits: Outcome, goal: Array | float) -> Array:
    """Mark the fits that have not met the goal, and that have steps left."""
    return (fits.residual > goal) & (fits.steps < data.tolerances.max_steps)


class _Refinement(NamedTuple):
    """The state of iterative refinement."""

    fits: Outcome
    going: Array  # marks the fits that take another step


def _refine(
    data: ScaledData,
    factors: Whitened,
    lam: Array,
    goal: Array | float,
    fits: Outcome,
    wanted: Array,
) -> Outcome:
    """Refine the `wanted` fits on the rows, to recover the digits that forming Z'Z has lost."""
    problem = data.problem()
    ridge = lam * problem.penalty.l2

    def one_step(last: _Refinement) -> _Refinement:
        """Take one Newton step, with the gradient from the rows."""
        old = last.fits
        theta = old.theta
        loss, gradient = _evaluate_on_rows(data, theta.reshape(len(theta), -1), last.going)
        gradient = gradient.reshape(theta.shape) + ridge * theta
        step = problem.live * factors.step(theta, -gradient, lam)

        # J after the step is the loss, plus the penalty, plus half of gradient' step. The pass
        # gives only the total loss of a lam's targets, so they share that equally.
        mean_loss = loss[..., None] / data.problems
        cost = mean_loss + (dot(theta, ridge * theta) + dot(gradient, step)) / 2

        scale = error_scale(theta, problem.is_slope, data.scaling.y_spread[:, None], data.eps)
        new = old._replace(
            theta=theta + step, cost=cost, residual=largest(step / scale), steps=old.steps + 1
        )
        going = last.going & _would_gain(data, old, new, goal) & _is_unfinished(data, new, goal)
        return _Refinement(choose(last.going, new, old), going)

    return repeat(lambda last: last.going, one_step, _Refinement(fits, wanted)).fits


def _would_gain(data: ScaledData, old: Outcome, new: Outcome, goal: Array | float) -> Array:
    """Mark the fits for which another step of refinement is worthwhile.

    The steps shrink at a steady rate, so the last two predict the next: new^2 / old.
    """
    shrinking = new.residual < _MAX_CONTRACTION * old.residual
    next_meets_goal = new.residual**2 <= goal * old.residual
    finished = next_meets_goal & (new.residual <= data.tolerances.inner_tol)

    # Before the first step the residual was only an estimate, so there is no rate yet.
    was_first_step = old.steps == 1
    return was_first_step | (shrinking & ~finished)


def _evaluate_on_rows(data: ScaledData, theta: Array, wanted: Array) -> tuple[Array, Array]:
    """Return the loss and its gradient at each lam, in one pass over the rows.

    Here theta has a row for each lam, with one target after another. The host skips each lam at
    which no target is `wanted`, and returns zeros for it.
    """
    loss = replace(data, gram=None).loss(None)
    if namespace(theta) is not np:
        evaluation = loss.evaluate(theta)
        return evaluation.value, evaluation.gradient

    wanted_lams = wanted.any((1, 2))
    value = np.zeros((len(theta), 1))
    gradient = np.zeros(theta.shape)
    value[wanted_lams], gradient[wanted_lams], _ = loss.evaluate(theta[wanted_lams])
    return value, gradient
