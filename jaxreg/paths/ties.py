"""Which optimum to return when many coefficient vectors have the same cost.

Such ties arise in two ways, and each has its rule:

Duplicate columns under a lasso
    Any split of an effect among equal columns has the same L1 norm. Before the fit,
    `duplicate_columns` finds the later copies, which are held at 0. The first gets all the effect.
Collinear columns that the penalty does not hold
    Their coefficients can move along a null direction. After the fit, `with_least_norm` returns the
    optimum of least norm, and marks the fit as singular so that the user is told.

Both depend on the columns alone, and not on the family. So they ask their questions of `squares`,
the least squares problem on the same standardized columns, whose Hessian is Z'Z.
"""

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

# Columns are compared by their products with this many random vectors. Each further one makes it
# less likely that different columns agree by chance.
_PROBES = 3

# Products agree if they differ by eps to this power. It is below 1 to allow for rounding in sums.
_DUPLICATE_POWER = 0.75

# The search for a null direction takes at most this many steps of conjugate gradients.
_MAX_SEARCH_STEPS = 1000

# That search (`_has_null_direction`) has three thresholds, which are eps to the powers below. Each
# lies between rounding error and the values of a well-posed problem, and is a tuning choice.
# Conjugate gradients stop when their squared residual, per column, is below the first.
_SEARCH_RESIDUAL_POWER = 1.4
# The unrecovered part of the probe counts as a direction if its squared length is above the second.
_MIN_LENGTH_POWER = 0.5
# That direction is null if the curvature along it, relative to the diagonal, is below the third.
_MAX_CURVATURE_POWER = 0.7


# Duplicate columns.


def duplicate_columns(squares: ScaledProblem, penalty: PenaltyTerm, spread: Array) -> np.ndarray:
    """Return the columns of Z that repeat an earlier one, up to sign and scale.

    They must also pay the same L1 penalty for the same effect, and allow it the same signs.
    `spread` holds the root mean square of each column of Z, or 0 for a column to be left out.
    """
    lower = penalty.clip(np.full(squares.size, -np.inf))
    upper = penalty.clip(np.full(squares.size, np.inf))
    bounds = np.array([lower, upper])
    columns = _columns_that_may_tie(penalty, bounds, spread)
    if len(columns) < 2:
        return columns[:0]

    # Duplicates have the same keys, so sorting finds them without comparing every pair.
    products = _products_with_probes(squares, spread)[:, columns] / spread[columns]
    sign = np.sign(products[0])
    typical_product = np.sqrt((products**2).mean())
    log_penalty = np.log(penalty.kink[columns] / spread[columns])
    keys = np.vstack([sign * products / typical_product, log_penalty])

    # This is 0 for a column with no bounds, and +-1 for one whose effect has a fixed sign.
    allowed_sign = sign * np.sign(bounds[:, columns]).sum(0)

    tolerance = squares.eps**_DUPLICATE_POWER
    group = _groups_with_equal_keys([*keys, allowed_sign], tolerance)
    if group is None:
        return columns[:0]

    # A chain of near neighbours can join columns that differ. So each must match its group's first.
    _, first_of_group = np.unique(group, return_index=True)
    first = first_of_group[group]
    matches_first = (abs(keys - keys[:, first]) <= tolerance).all(0)
    is_later = first != np.arange(len(columns))
    return columns[matches_first & is_later]


def _columns_that_may_tie(penalty: PenaltyTerm, bounds: np.ndarray, spread: Array) -> np.ndarray:
    """Return the columns that have a pure L1 penalty. `bounds` has shape (2, columns)."""
    _, nonsmooth_part = penalty.split()
    pure_l1 = (penalty.l2 == 0) & (penalty.kink > 0) & nonsmooth_part.traits.elastic

    # A bound other than 0 could stop the first column short of the whole effect.
    limits_only_sign = ((bounds == 0) | np.isinf(bounds)).all(0)
    can_leave_zero = bounds.any(0)
    return np.flatnonzero(pure_l1 & (spread > 0) & limits_only_sign & can_leave_zero)


def _products_with_probes(squares: ScaledProblem, spread: Array) -> Array:
    """Return Z'(Z v - y) for a few random v, with shape (probes, columns).

    That is the gradient of least squares, which both the rows and Z'Z can give.
    """
    included = spread > 0
    probes = np.zeros((_PROBES, squares.size))
    probes[:, included] = np.random.default_rng(0).normal(size=(_PROBES, included.sum()))

    # On the scale of y, Z v is not lost in the rounding of Z v - y.
    probes *= max(float(squares.unit), squares.eps)
    return squares.loss.evaluate(probes).gradient


def _groups_with_equal_keys(keys: list[np.ndarray], tolerance: float) -> np.ndarray | None:
    """Return a group number for each column, or None if no two columns share a group.

    All start in one group. Each key in turn sorts the groups, and splits them where it has a gap.
    """
    group = np.zeros(len(keys[0]), int)
    for key in keys:
        order = np.lexsort((key, group))
        starts_new_group = (np.diff(group[order]) > 0) | (np.diff(key[order]) > tolerance)
        if starts_new_group.all():
            return None
        group[order] = np.append(0, starts_new_group.cumsum())
    return group


# Collinear columns.


def with_least_norm(
    squares: Callable[[], ScaledProblem], problem: ScaledProblem, penalized: bool, fits: ScaledFits
) -> ScaledFits:
    """Return the fits, moved to least norm and marked `singular` if free columns are collinear.

    A column is *free* if the penalty does not hold it. `penalized` says whether the lams are
    positive. With too many free columns to factor, the fits are marked but not moved. `squares` is
    called only if it is needed. The steps are those of `newton/collinear.py`.
    """
    free = np.asarray(collinear.free_columns(problem, penalized))
    if not _has_several_slopes(free):
        return fits
    if free.sum() > SQUARE_LIMIT:
        singular = _has_null_direction(squares().restricted(np.flatnonzero(free)))
        return fits._replace(singular=fits.singular | singular)

    whitening_of = _cached_whitening(squares)
    traits = problem.penalty.traits

    # Nearly collinear columns hide some of the error, unless a bound holds them or a ridge's own
    # factorization has resolved them.
    if not (traits.bounded or traits.ridge):
        residual, code = collinear.with_hidden_error(
            problem, whitening_of(free), fits.residual, fits.code
        )
        fits = fits._replace(residual=np.asarray(residual), code=np.asarray(code))

    if not whitening_of(free).singular:
        return fits
    return _moved_to_least_norm(problem, fits, free, whitening_of)


def _has_several_slopes(columns: np.ndarray) -> bool:
    """Return whether a mask marks two or more columns apart from the intercept's."""
    return bool(columns[1:].sum() > 1)


def _cached_whitening(squares: Callable[[], ScaledProblem]) -> Callable[[np.ndarray], Whitening]:
    """Return a function that factors Z'Z for a mask of columns, and only once for each mask."""

    @cache
    def from_bytes(mask: bytes) -> Whitening:
        columns = np.flatnonzero(np.frombuffer(mask, bool))
        return collinear.whitening(squares().restricted(columns))

    # An array cannot be the key of a cache, but its bytes can.
    return lambda mask: from_bytes(mask.tobytes())


def _moved_to_least_norm(
    problem: ScaledProblem,
    fits: ScaledFits,
    free: np.ndarray,
    whitening_of: Callable[[np.ndarray], Whitening],
) -> ScaledFits:
    """Return the fits, with the part in the null space removed from each that has converged."""
    thetas = np.array(fits.theta)
    singular = np.array(fits.singular)

    for rank in np.flatnonzero(fits.code == Status.CONVERGED):
        theta = thetas[rank, 0]
        movable = free
        if problem.penalty.traits.bounded:
            movable = free & collinear.movable_columns(problem, theta)

        if _has_several_slopes(movable) and whitening_of(movable).singular:
            projector = whitening_of(movable).excess
            theta[:] = collinear.of_least_norm(problem, theta, np.flatnonzero(movable), projector)
            singular[rank] = True
    return fits._replace(theta=thetas, singular=singular)


def null_space_part(
    times: Operator, precondition: Operator, probe: Array, goal: float, max_steps: int
) -> Array:
    """Return the part of each row of `probe` that lies in the null space of A, given by `times`.

    Conjugate gradients on A x = A probe recover all of the probe but that part. They stop when
    their residual r has r' precondition(r) <= `goal`. If they run out of steps first, the result
    also holds whatever else they have yet to recover.
    """
    search = conjugate_gradients(
        times, times(probe), precondition, lambda search: search.size <= goal, max_steps
    )
    return probe - search.x


def _has_null_direction(squares: ScaledProblem) -> bool:
    """Return whether Z'Z is singular, from its products with vectors alone."""
    eps = squares.eps
    # `squares.lam` is 0, and serves here as the damping.
    diagonal, _, times = squares.loss.linearized(np.zeros((1, squares.size)), squares.lam)

    probe = np.random.default_rng(0).normal(size=diagonal.shape) * diagonal**-0.5
    goal = eps**_SEARCH_RESIDUAL_POWER * squares.size
    direction = null_space_part(times, lambda r: r / diagonal, probe, goal, _MAX_SEARCH_STEPS)

    squared_length = dot(direction, diagonal * direction).item()
    if squared_length <= eps**_MIN_LENGTH_POWER:
        return False

    # The search may only have been slow, so the direction must be shown to be flat.
    curvature = dot(direction, times(direction)).item()
    return bool(curvature < eps**_MAX_CURVATURE_POWER * squared_length)
