"""The automatic grid of lams, which `fit_path` and `fit_cv` use when they are given none.

The grid is geometric. It falls from a *top*, where the fit is the null model or nearly so, to a
*bottom*, where the penalty hardly matters. How those are found depends on the penalty:

One that sets coefficients to 0, such as the lasso
    The top is lam_max, the least lam at which all the penalized coefficients are 0. The bottom is
    a fixed fraction of it.
A smooth one, such as a ridge
    It shrinks the fit along an eigenvector of the loss's Hessian by d / (d + lam), where d is the
    eigenvalue relative to the penalty's own curvature. So the grid runs from well above the largest
    d to well below the least. The Hessian is taken at the null model.
One that is known only by its prox
    The top is found by bisection, as the lam past which a proximal step changes no more.

The private functions work in the standardized coordinates of `jaxreg/newton/`, in which lam is
divided by the total weight of the rows. The public ones return the user's lams.
"""

from dataclasses import replace

import numpy as np
import scipy.linalg

from jaxreg.inference.at_fit import inverse_root
from jaxreg.linalg.arrays import absolute, ratio
from jaxreg.newton.losses import Linearization
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.starts import lam_max
from jaxreg.objective.penalties.grouping import Grouping
from jaxreg.paths.optimum import optimum
from jaxreg.paths.regression import Regression

# The number of lams in a grid.
POINTS = 100

# The bottom as a fraction of the top, as in glmnet. With no more rows than columns the grid stops
# sooner, since smaller lams would nearly interpolate the rows.
_BOTTOM_FRACTION_TALL = 1e-4
_BOTTOM_FRACTION_WIDE = 1e-2

# The same for a concave penalty, as in ncvreg. It spares large coefficients, so it overfits sooner.
_CONCAVE_BOTTOM_FRACTION_TALL = 1e-3
_CONCAVE_BOTTOM_FRACTION_WIDE = 0.05

# The top lies this much above lam_max, so that rounding cannot let a coefficient in.
_LAM_MAX_MARGIN = 1e-10

# A lam of eps to this power stands in for infinity. It outweighs the loss by far, yet is finite.
_INFINITE_LAM_POWER = -4

# A smooth penalty's top is this multiple of the largest eigenvalue, so about a thousandth of each
# coefficient is left. Its bottom is this fraction of the least, so nearly all is.
_TOP_OVER_LARGEST_EIGENVALUE = 1e3
_BOTTOM_OVER_LEAST_EIGENVALUE = 1e-4

# The bottom is at least this fraction of the largest eigenvalue, or the points would be too sparse.
_MIN_BOTTOM_OVER_LARGEST_EIGENVALUE = 1e-20

# Eigenvalues are computed for up to this many coefficients, and estimated beyond. A sparse X has
# cheap products, so estimating pays sooner. The exact values are tuning choices.
_MAX_DECOMPOSED_SIZE = 1024
_MAX_DECOMPOSED_SPARSE_SIZE = 256

# An eigenvalue below the largest times eps to this power is 0, apart from rounding.
_ZERO_EIGENVALUE_POWER = 0.75

# The largest eigenvalue is needed only roughly, so a few steps of power iteration are enough.
_POWER_ITERATIONS = 8

# The least is guessed as the median of the diagonal, times the larger of columns / rows and this.
_MIN_LEAST_OVER_MEDIAN = 0.1

# A general penalty may have no curvature at 0, so it is measured at this standardized slope.
_TYPICAL_SLOPE = 0.3

# Directions with less than this fraction of the penalty's greatest curvature are ignored. They
# would be lost to rounding at the top of the grid.
_MIN_PENALTY_CURVATURE = 1e-6

# If only a typical eigenvalue is known, it is taken as the least, and as this fraction of the
# largest. The exact value is a tuning choice.
_TYPICAL_OVER_LARGEST = 1e-3

# The bisection for a prox searches this factor on either side of the gradient's size. It halves
# that range of log lam this many times, which leaves a relative error below 1e-10.
_SEARCH_FACTOR = 1e15
_BISECTIONS = 40

# A step that never reaches 0 has settled when this fraction of its total change is left.
_SETTLED_FRACTION = 1e-3


def automatic_lams(regression: Regression, has_offset: bool) -> np.ndarray:
    """Return a geometric grid of lams that falls from the null model to nearly no penalty."""
    traits = regression.penalty.traits
    if traits.selects:
        top, bottom = _range_from_lam_max(regression, has_offset)
    elif traits.known_by_prox:
        top, bottom = _range_from_prox(regression)
    elif regression.scaled_penalty.penalized.any():
        top, bottom = _range_from_spectrum(regression)
    else:
        top = bottom = 0.0

    if not 0 < top < np.inf:
        # No lam changes the fit, so any grid will do.
        return np.geomspace(1, _BOTTOM_FRACTION_TALL, POINTS)
    return np.geomspace(top, bottom, POINTS) * float(regression.moments.weight)


def further_lams(lams: np.ndarray) -> np.ndarray:
    """Return the lams that continue a falling geometric grid, for half of a grid's length."""
    step = lams[-1] / lams[-2]
    return lams[-1] * step ** np.arange(1, POINTS // 2 + 1)


def halving_lams(regression: Regression, groups: Grouping) -> np.ndarray:
    """Return for each group of columns the rough lam at which a ridge halves its coefficients.

    For a column on its own, that is the lam at which the ridge has as much curvature as the loss.
    """
    problem = regression.scaled()
    by_entry = ratio(_linearized_at_null(problem).diagonal[0], problem.penalty.l2)
    slopes_by_class = by_entry.reshape(-1, problem.width)[:, 1:]
    by_column = slopes_by_class.mean(0)

    # Constant and unpenalized columns have a 0 here, and do not count towards a group's mean.
    counted = (by_column > 0).astype(float)
    by_group = ratio(groups.sums(by_column), groups.sums(counted))

    # A group with no other columns is not changed by its lam, and needs only a positive one.
    fallback = by_group.max() or 1
    return np.where(by_group > 0, by_group, fallback) * regression.moments.weight


def _row_count(regression: Regression) -> float:
    """Return the number of rows, counted so that integer weights equal repeated rows."""
    return float(max(regression.moments.n_rows, regression.moments.weight))


def _is_tall(regression: Regression) -> bool:
    return _row_count(regression) > regression.penalty.size


# Penalties that set coefficients to 0.


def _range_from_lam_max(regression: Regression, has_offset: bool) -> tuple[float, float]:
    """Return the top and the bottom of the grid, for a penalty that selects."""
    top = _lam_max(regression, has_offset) * (1 + _LAM_MAX_MARGIN)

    # One outlier can raise lam_max far above the lams at which any other column enters. So the
    # bottom is measured from where those columns do.
    ordinary_top = _lam_max_without_heavy_tails(regression, has_offset) or top

    tall = _is_tall(regression)
    if regression.penalty.traits.convex:
        fraction = _BOTTOM_FRACTION_TALL if tall else _BOTTOM_FRACTION_WIDE
    else:
        fraction = _CONCAVE_BOTTOM_FRACTION_TALL if tall else _CONCAVE_BOTTOM_FRACTION_WIDE
    return top, min(top, ordinary_top) * fraction


def _lam_max(regression: Regression, has_offset: bool) -> float:
    """Return the least lam at which every penalized coefficient of every target is 0."""
    targets = range(regression.targets // regression.targets_per_problem)
    if _null_model_is_exact(regression, has_offset):
        problems = (regression.scaled(target) for target in targets)
        return max(float(lam_max(problem, problem.null)) for problem in problems)

    # Otherwise the intercept and the unpenalized coefficients must first be fitted.
    infinite_lam = regression.eps**_INFINITE_LAM_POWER * regression.moments.weight
    theta = optimum(regression, np.full((1, 1), infinite_lam)).theta[0]
    theta = np.asarray(regression.scaling.to_scaled(theta)).reshape(len(targets), -1)
    return max(float(lam_max(regression.scaled(target), theta[target])) for target in targets)


def _null_model_is_exact(regression: Regression, has_offset: bool) -> bool:
    """Return whether the family's formula for the null model gives the fit at an infinite lam."""
    family = regression.family
    penalty = regression.penalty
    allows_for_offset = family.shift_invariant or not has_offset
    intercept_is_known = allows_for_offset and not family.needs_damping
    return bool(intercept_is_known and penalty.kink.all() and not penalty.traits.bounded)


def _lam_max_without_heavy_tails(regression: Regression, has_offset: bool) -> float:
    """Return lam_max with the heavy-tailed columns held at 0, or 0 if none or all are such."""
    bulk = regression.scaling.bulk
    if bulk is None:
        return 0.0
    heavy_tailed = np.flatnonzero(bulk[1:] < 1)
    held = np.union1d(regression.held, heavy_tailed)
    return _lam_max(replace(regression, held=held), has_offset)


# Penalties that are known only by their prox.


def _range_from_prox(regression: Regression) -> tuple[float, float]:
    """Return the top and the bottom of the grid, each the largest that any target asks for."""
    fraction = _BOTTOM_FRACTION_TALL if _is_tall(regression) else _BOTTOM_FRACTION_WIDE
    ranges = [
        _range_by_bisection(regression.scaled(target), fraction)
        for target in range(regression.targets)
    ]
    top, bottom = np.max(ranges, 0)
    return top, bottom


def _range_by_bisection(problem: ScaledProblem, bottom_fraction: float) -> tuple[float, float]:
    """Return one target's top and bottom. At the top, the null model's proximal step settles."""
    null = problem.null[None]
    gradient = problem.loss.evaluate(null).gradient
    low, high = absolute(gradient).max() * np.array([1 / _SEARCH_FACTOR, _SEARCH_FACTOR])

    def proximal_step(lam: float) -> np.ndarray:
        step = np.asarray(problem.penalty.violation(null, gradient, lam))
        return step[0, problem.is_slope]

    # A step that reaches 0, as a lasso's does, must do so exactly. Others need only come close.
    final_step = proximal_step(high)
    never_zero = final_step.any()
    total_change = absolute(proximal_step(low) - final_step).max()
    tolerance = _SETTLED_FRACTION * total_change if never_zero else 0.0

    for _ in range(_BISECTIONS):
        middle = (low * high) ** 0.5
        change_left = absolute(proximal_step(middle) - final_step).max()
        if change_left <= tolerance:
            high = middle
        else:
            low = middle

    # A penalty that never gives 0 may shrink as a ridge does, over twice as many decades.
    if never_zero:
        return high, high * bottom_fraction**2
    return high, high * bottom_fraction


# Smooth penalties. A *spectrum* is the largest and the least nonzero eigenvalue of the loss's
# Hessian at the null model, relative to the penalty's Hessian.


def _range_from_spectrum(regression: Regression) -> tuple[float, float]:
    """Return the top and the bottom of the grid, for a smooth penalty."""
    problem = regression.scaled()
    if not regression.penalty.traits.elastic:
        largest, least = _general_spectrum(problem)
    elif _has_small_hessian(regression):
        largest, least = _ridge_spectrum(problem)
    else:
        columns_per_row = regression.penalty.size / _row_count(regression)
        largest, least = _estimated_ridge_spectrum(problem, columns_per_row)

    top = _TOP_OVER_LARGEST_EIGENVALUE * largest
    bottom = _BOTTOM_OVER_LEAST_EIGENVALUE * least
    return top, max(bottom, _MIN_BOTTOM_OVER_LARGEST_EIGENVALUE * largest)


def _has_small_hessian(regression: Regression) -> bool:
    """Return whether the Hessian is cheap enough to form and to decompose."""
    plan = regression.plan
    if plan.shape.stored is not None and not plan.streamed:
        return plan.shape.coefficients <= _MAX_DECOMPOSED_SPARSE_SIZE
    is_at_hand = plan.gram and not plan.shape.mesh
    return is_at_hand or plan.shape.coefficients <= _MAX_DECOMPOSED_SIZE


def _hessian_at_null(problem: ScaledProblem) -> np.ndarray:
    """Return the loss's Hessian at the null model, damped if it could have no curvature there."""
    return np.asarray(problem.loss.hessian(problem.null, damping=problem.family.needs_damping))


def _linearized_at_null(problem: ScaledProblem) -> Linearization:
    """Return the diagonal of `_hessian_at_null` and its products, without forming the matrix."""
    damping = np.full_like(problem.lam, problem.family.needs_damping)
    return problem.loss.linearized(problem.null[None], damping)


def _irregular_vector(size: int) -> np.ndarray:
    """Return a fixed vector with no pattern, which serves in place of a random one."""
    return np.cos(np.arange(size, dtype=float) ** 2)


def _ridge_spectrum(problem: ScaledProblem) -> tuple[float, float]:
    """Return bounds on a ridge's spectrum, from the eigenvalues of the Hessian's correlations.

    Those are accurate whatever the scales of the columns. Multiplied by the extremes of the
    diagonal, they bound the Hessian's own eigenvalues.
    """
    ridge = problem.penalty.l2
    penalized = ridge > 0
    hessian = _hessian_at_null(problem)[np.ix_(penalized, penalized)]
    diagonal = hessian.diagonal() / ridge[penalized]
    sd = np.sqrt(hessian.diagonal())
    if not sd.all():
        return 0.0, 0.0

    eigenvalues = scipy.linalg.eigvalsh(hessian / sd / sd[:, None], check_finite=False)
    largest = eigenvalues[-1]
    nonzero = eigenvalues[eigenvalues > problem.eps**_ZERO_EIGENVALUE_POWER * largest]

    trace = diagonal.sum()  # This bounds the largest eigenvalue too.
    return min(largest * diagonal.max(), trace), nonzero[0] * diagonal.min()


def _estimated_ridge_spectrum(
    problem: ScaledProblem, columns_per_row: float
) -> tuple[float, float]:
    """Return a ridge's largest eigenvalue by power iteration, and a guess at its least."""
    ridge = problem.penalty.l2
    penalized = ridge > 0
    scale = np.where(penalized, ridge, np.inf) ** -0.5  # 0 for an unpenalized entry

    # The spectrum is that of diag(scale) H diag(scale), where H is the loss's Hessian.
    hessian = _linearized_at_null(problem)
    diagonal = hessian.diagonal[0] * scale**2

    v = np.sqrt(diagonal) * _irregular_vector(problem.size)
    for _ in range(_POWER_ITERATIONS):
        length = np.sqrt((v * v).sum())
        v = scale * hessian.times((scale * v / length)[None])[0]
    largest = max(np.sqrt((v * v).sum()), diagonal.max())

    # A wide X has its trace in only as many eigenvalues as it has rows, so each is larger.
    median = float(np.median(diagonal[penalized]))
    return float(largest), median * max(columns_per_row, _MIN_LEAST_OVER_MEDIAN)


def _general_spectrum(problem: ScaledProblem) -> tuple[float, float]:
    """Return the spectrum for a penalty other than a ridge, in the directions that it penalizes."""
    theta = problem.null[None] + _TYPICAL_SLOPE * problem.unit * problem.is_slope
    curvature = problem.penalty.curvature(theta, theta, 1.0)

    if problem.size > _MAX_DECOMPOSED_SIZE:
        # Compare the two traces. The penalty's is Hutchinson's estimate, from one vector of signs.
        signs = np.sign(_irregular_vector(problem.size))
        penalty_trace = (signs * curvature.times(signs[None])).sum()
        typical = _linearized_at_null(problem).diagonal.sum() / penalty_trace
        return typical / _TYPICAL_OVER_LARGEST, typical

    assert curvature.matrices is not None
    loss_hessian = _hessian_at_null(problem)
    [penalty_hessian] = curvature.matrices()

    # These are the penalty's eigenvalues relative to the loss, so they are the reciprocals.
    root = inverse_root(loss_hessian, problem.eps)
    reciprocals = scipy.linalg.eigvalsh(root.T @ penalty_hessian @ root)
    reciprocals = reciprocals[reciprocals >= _MIN_PENALTY_CURVATURE * reciprocals[-1]]
    return 1 / reciprocals[0], 1 / reciprocals[-1]
