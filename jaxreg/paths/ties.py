"""Where many coefficient vectors are optimal: which one is returned, and whether to say so."""

from dataclasses import replace
from functools import cache

import numpy as np

from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.linalg.cg import conjugate_gradients, row_dots
from jaxreg.linalg.products import matmul
from jaxreg.objective.penalties import BoundPenalty
from jaxreg.objective.status import Status
from jaxreg.paths.curvature import Anchor, whiten
from jaxreg.paths.losses import Request
from jaxreg.paths.problem import Fits, ScaledProblem

_PROBES = 3
_MOST_STEPS = 1000  # of conjugate gradients, in the search for a flat direction


def mirror_columns(squares: ScaledProblem, spread: np.ndarray) -> np.ndarray:
    """The columns that repeat an earlier one, up to sign and scale, at the same L1 price.

    The lasso is indifferent to how they share an effect, so the first is given all of it.
    `squares` is least squares on the same columns, and `spread` their standardized sd.
    """
    penalty, tolerance = squares.penalty, squares.eps**0.75
    pure = (penalty.curvature(1.0) == 0) & (penalty.l1_weights() > 0) & (spread > 0)
    # A bound other than 0 could stop the first column short of the whole effect.
    ends = np.array([penalty.clip(np.full(squares.size, side)) for side in (-np.inf, np.inf)])
    columns = np.flatnonzero(pure & ((ends == 0) | np.isinf(ends)).all(0) & ends.any(0))
    if len(columns) < 2:
        return columns[:0]
    # Mirror columns have the same products with any vector. These are Z'(Z v - y) for a few v.
    probes = np.random.default_rng(0).normal(size=(_PROBES, squares.size))
    probes *= (spread > 0) * max(squares.unit, squares.eps)
    products = squares.loss.evaluate([Request(probes)])[0].gradient[:, columns] / spread[columns]
    sign = np.sign(products[0])
    price = np.log(penalty.l1_weights()[columns] / spread[columns])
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


def centre_classes(theta: np.ndarray, penalty: BoundPenalty) -> None:
    """Shift multinomial slopes of shape (count, classes, n) to least norm, where L1 allows it.

    With an even number of classes, any shift that keeps 0 between the middle two costs the same.
    """
    classes, half = theta.shape[1], theta.shape[1] // 2
    if classes % 2 == 0 and penalty.separable and penalty.selects and not penalty.bounded:
        ranked = np.sort(theta, axis=1)
        shift = np.clip(ranked.mean(1), ranked[:, half - 1], ranked[:, half])
        theta -= (shift * ((penalty.curvature(1.0) == 0) & (penalty.l1_weights() > 0)))[:, None]


def mark_collinear(
    squares: ScaledProblem, problem: ScaledProblem, lams: np.ndarray, fits: Fits
) -> None:
    """Mark the fits whose unpenalized columns are collinear, and move them to least norm.

    This is for solvers that step over flat directions in silence: those for kinks or bounds, and
    those for too many coefficients to factor. The last are marked, and stay where they are.
    """
    live, penalized = squares.inv_scale > 0, squares.penalty.penalized()
    projectors: dict[bytes, np.ndarray | None] = {}

    def projector(columns: np.ndarray) -> np.ndarray | None:
        key, entries = columns.tobytes(), np.flatnonzero(columns)
        if key not in projectors:
            usable = columns[1:].sum() > 1 and len(entries) <= SQUARE_LIMIT
            projectors[key] = _least_norm(squares.restricted(entries)) if usable else None
        return projectors[key]

    @cache
    def flat_by_products(penalty_in_force: bool) -> bool:
        entries = np.flatnonzero(live & ~(penalized & penalty_in_force))
        return len(entries) > SQUARE_LIMIT and _has_flat_direction(squares.restricted(entries))

    for at in np.flatnonzero(fits.code == Status.CONVERGED) if (live[1:].any()) else ():
        free, theta = live & ~(penalized & (lams[at] > 0)), fits.theta[at]
        if flat_by_products(bool(lams[at] > 0)):
            fits.code[at] = Status.ILL_POSED
        if projector(free) is not None and problem.penalty.bounded:
            free &= _movable(problem, theta).reshape(-1, len(free)).all(0)
        if (least := projector(free)) is None:
            continue
        moved = theta.reshape(-1, len(free)).copy()
        moved[:, free] = matmul(moved[:, free], least.T)
        inside = np.asarray(problem.penalty.clip(moved.ravel()))
        if np.allclose(inside, moved.ravel(), rtol=0, atol=problem.eps**0.75 * abs(theta).max()):
            fits.theta[at] = inside
        fits.code[at] = Status.ILL_POSED


def _has_flat_direction(squares: ScaledProblem) -> bool:
    """From Z'Z v, conjugate gradients recover all of a random v but its part in the null space."""
    diagonal, times = squares.loss.linearized(np.zeros((1, squares.size)), 0.0)
    probe = np.random.default_rng(0).normal(size=diagonal.shape) * diagonal**-0.5
    enough = squares.eps**1.4 * squares.size

    def solved(_: np.ndarray, residual: np.ndarray) -> np.ndarray:
        return row_dots(residual, residual / diagonal) <= enough

    found, _ = conjugate_gradients(times, times(probe), lambda r: r / diagonal, solved, _MOST_STEPS)
    lost = probe - found
    size = row_dots(lost, diagonal * lost).item()
    return size > squares.eps**0.5 and row_dots(lost, times(lost)).item() < squares.eps**0.7 * size


def _least_norm(squares: ScaledProblem) -> np.ndarray | None:
    """The projector along the null space of the columns, if they have one."""
    origin = np.zeros(squares.size)
    hessian = squares.loss.evaluate([Request(origin[None], anchor=0)])[0].hessian
    assert hessian is not None
    smooth = replace(squares, penalty=squares.penalty.smooth_part())
    whitening = whiten(smooth, Anchor(lam=0.0, theta=origin, damping=0.0, hessian=hessian))
    return np.asarray(whitening.projector) if whitening.singular else None


def _movable(problem: ScaledProblem, theta: np.ndarray) -> np.ndarray:
    """The coefficients that no bound holds with any force."""
    gradient = problem.loss.evaluate([Request(theta[None])])[0].gradient[0]
    slack = abs(gradient) <= problem.tolerances.tol * problem.error_scale(theta).min()
    lower, upper = (problem.penalty.clip(theta + side) for side in (-np.inf, np.inf))
    return np.asarray(problem.penalty.active(theta, 0.0) | (slack & (lower < upper)))
