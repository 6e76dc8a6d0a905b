"""Where many coefficient vectors are optimal: which one is returned, and whether to say so."""

from collections.abc import Callable
from functools import cache

import numpy as np

from jaxreg.linalg.arrays import SQUARE_LIMIT, Array, Operator, dot
from jaxreg.linalg.cg import conjugate_gradients
from jaxreg.linalg.pencil import Whitening
from jaxreg.linalg.products import matmul
from jaxreg.newton.hessians.whitened import whiten
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point
from jaxreg.objective.penalties import PenaltyTerm
from jaxreg.objective.status import Status
from jaxreg.paths.fits import ScaledFits

_PROBES = 3
_MOST_STEPS = 1000  # of conjugate gradients, in the search for a flat direction


def duplicate_columns(squares: ScaledProblem, penalty: PenaltyTerm, spread: Array) -> np.ndarray:
    """The columns that repeat an earlier one, up to sign and scale, at the same L1 price.

    The lasso is indifferent to how they share an effect, so the first is given all of it.
    `squares` is least squares on the same columns, and `spread` their standardized sd.
    """
    pure = (penalty.l2 == 0) & (penalty.kink > 0) & (spread > 0) & penalty.split()[1].traits.elastic
    # A bound other than 0 could stop the first column short of the whole effect.
    ends = np.array([penalty.clip(np.full(squares.size, side)) for side in (-np.inf, np.inf)])
    columns = np.flatnonzero(pure & ((ends == 0) | np.isinf(ends)).all(0) & ends.any(0))
    if len(columns) < 2:
        return columns[:0]

    # Such columns have the same products with any vector. These are Z'(Z v - y) for a few v.
    probes, tolerance = np.zeros((_PROBES, squares.size)), squares.eps**0.75
    probes[:, spread > 0] = np.random.default_rng(0).normal(size=(_PROBES, (spread > 0).sum()))
    probes *= max(float(squares.unit), squares.eps)
    products = squares.loss.evaluate(probes).gradient[:, columns] / spread[columns]
    sign, price = np.sign(products[0]), np.log(penalty.kink[columns] / spread[columns])
    keys = np.vstack([sign * products / np.sqrt((products**2).mean()), price])
    groups = np.zeros(len(columns), int)
    for key in [*keys, sign * np.sign(ends[:, columns]).sum(0)]:
        order = np.lexsort((key, groups))
        new = (np.diff(groups[order]) > 0) | (np.diff(key[order]) > tolerance)
        groups[order] = np.append(0, new.cumsum())
        if new.all():
            return columns[:0]
    # Neighbours in a sorted order can form a chain, so each is held to the first of its group.
    first = np.unique(groups, return_index=True)[1][groups]
    same = (abs(keys - keys[:, first]) <= tolerance).all(0)
    return columns[same & (first != np.arange(len(columns)))]


def unrecovered(
    times: Operator, precondition: Operator, probe: Array, enough: float, limit: int
) -> Array:
    """From times(probe), conjugate gradients recover all of it but its part in the null space."""
    end = conjugate_gradients(times, times(probe), precondition, lambda s: s.size <= enough, limit)
    return probe - end.x


def _has_flat_direction(squares: ScaledProblem) -> bool:
    diagonal, _, times = squares.loss.linearized(np.zeros((1, squares.size)), squares.lam)
    probe, eps = np.random.default_rng(0).normal(size=diagonal.shape) * diagonal**-0.5, squares.eps
    lost = unrecovered(times, lambda r: r / diagonal, probe, eps**1.4 * squares.size, _MOST_STEPS)
    size = dot(lost, diagonal * lost).item()
    return size > eps**0.5 and dot(lost, times(lost)).item() < eps**0.7 * size


def _whitening(squares: ScaledProblem) -> Whitening:
    origin = np.zeros(squares.size)
    return whiten(squares, Point.with_hessian(origin[None], squares.loss.hessian(origin)))


def _unresolved(problem: ScaledProblem, columns: Whitening, found: ScaledFits) -> ScaledFits:
    """A plain Cholesky factor takes nearly collinear columns for collinear, and hides its error."""
    error = problem.eps * float((columns.basis**2).sum(0).max())
    if problem.penalty.traits.ridge or error <= problem.tolerances.tol * problem.slack.max():
        return found
    code = np.where(found.code == Status.CONVERGED, Status.MAX_STEPS, found.code)
    return found._replace(residual=np.maximum(found.residual, error), code=code)


def _movable(problem: ScaledProblem, theta: Array) -> Array:
    """The coefficients that no bound holds with any force."""
    gradient = problem.loss.evaluate(theta[None]).gradient[0]
    slack = abs(gradient) <= problem.tolerances.tol * problem.error_scale(theta).min()
    lower, upper = (problem.penalty.clip(theta + side) for side in (-np.inf, np.inf))
    return problem.penalty.active(theta, 0.0) | (slack & (lower < upper))


def with_least_norm(
    squares: Callable[[], ScaledProblem], problem: ScaledProblem, in_force: bool, found: ScaledFits
) -> ScaledFits:
    """Fits whose unpenalized columns are collinear become `singular`, and move to least norm.

    With too many such columns to factor, they stay where they are.
    """
    free = np.asarray(problem.live[0] & ~(problem.penalty.penalized & in_force))[: problem.width]
    if free[1:].sum() < 2:
        return found
    if free.sum() > SQUARE_LIMIT:
        flat = _has_flat_direction(squares().restricted(np.flatnonzero(free)))
        return found._replace(singular=found.singular | flat)

    @cache
    def whitening(columns: bytes) -> Whitening:
        return _whitening(squares().restricted(np.flatnonzero(np.frombuffer(columns, bool))))

    def excess(chosen: np.ndarray) -> Array | None:
        """See `Whitening`. None if the columns are not collinear."""
        collinear = chosen[1:].sum() > 1 and whitening(chosen.tobytes()).singular
        return whitening(chosen.tobytes()).excess if collinear else None

    if not problem.penalty.traits.bounded:  # a bound may hold such columns
        found = _unresolved(problem, whitening(free.tobytes()), found)
    thetas, singular = np.array(found.theta), np.array(found.singular)
    for at in np.flatnonzero(found.code == Status.CONVERGED):
        theta, own = thetas[at, 0], free
        if problem.penalty.traits.bounded and excess(free) is not None:
            own = free & np.reshape(_movable(problem, theta), (-1, len(free))).all(0)
        if (along := excess(own)) is not None:
            moved, singular[at] = theta.reshape(-1, len(free)).copy(), True
            moved[:, own] -= matmul(moved[:, own], along.T)
            inside = problem.penalty.clip(moved.ravel())
            if np.allclose(inside, moved.ravel(), 0, problem.eps**0.75 * abs(theta).max()):
                theta[:] = inside
    return found._replace(theta=thetas, singular=singular)
