"""Where many coefficient vectors are optimal: which one is returned, and whether to say so."""

from collections.abc import Callable
from functools import cache

import numpy as np

from jaxreg.linalg.arrays import SQUARE_LIMIT, Array, Operator, dot
from jaxreg.linalg.cg import conjugate_gradients
from jaxreg.linalg.pencil import Whitening
from jaxreg.newton import collinear
from jaxreg.newton.problem import ScaledProblem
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


def with_least_norm(
    squares: Callable[[], ScaledProblem], problem: ScaledProblem, in_force: bool, found: ScaledFits
) -> ScaledFits:
    """Fits whose unpenalized columns are collinear become `singular`, and move to least norm.

    With too many such columns to factor, they stay where they are.
    """
    free = np.asarray(collinear.free_columns(problem, in_force))
    if free[1:].sum() < 2:
        return found
    if free.sum() > SQUARE_LIMIT:
        flat = _has_flat_direction(squares().restricted(np.flatnonzero(free)))
        return found._replace(singular=found.singular | flat)

    @cache
    def whitening(marks: bytes) -> Whitening:
        return collinear.whitening(squares().restricted(np.flatnonzero(np.frombuffer(marks, bool))))

    def are_collinear(chosen: np.ndarray) -> bool:
        return bool(chosen[1:].sum() > 1 and whitening(chosen.tobytes()).singular)

    traits = problem.penalty.traits
    if not (traits.bounded or traits.ridge):  # a bound may hold nearly collinear columns
        columns = whitening(free.tobytes())
        residual, code = collinear.with_hidden_error(problem, columns, found.residual, found.code)
        found = found._replace(residual=np.asarray(residual), code=np.asarray(code))
    if not are_collinear(free):
        return found
    thetas = np.array(found.theta)
    singular = np.array(found.singular)
    for at in np.flatnonzero(found.code == Status.CONVERGED):
        theta = thetas[at, 0]
        chosen = free & collinear.movable_columns(problem, theta) if traits.bounded else free
        if are_collinear(chosen):
            excess = whitening(chosen.tobytes()).excess
            theta[:] = collinear.of_least_norm(problem, theta, np.flatnonzero(chosen), excess)
            singular[at] = True
    return found._replace(theta=thetas, singular=singular)
