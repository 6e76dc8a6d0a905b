"""The automatic grid of lams."""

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

POINTS = 100
_POWER_ITERATIONS = 8
_SEARCHED, _BISECTIONS = 1e15, 40  # for a lam_max: how far from the gradient's size, and how long
_SETTLED = 1e-3  # the share of a step that may be left at the top of a grid
_TYPICAL_SLOPE = 0.3  # standardized; a penalty may have no curvature at 0
_MOST_DECOMPOSED = 1024
_WIDEST = 1e-6  # weaker directions of a penalty are lost to rounding at the top of its grid


def _rows(regression: Regression) -> float:
    """The number of rows, counted so that whole weights equal repeated rows."""
    return float(max(regression.moments.n_rows, regression.moments.weight))


def _lam_max(regression: Regression, has_offset: bool) -> float:
    """The least lam at which every penalized coefficient is 0, over the total weight."""
    family, penalty = regression.family, regression.penalty
    targets = range(regression.targets // regression.joined)
    # Where a formula gives the null model, it needs no fit.
    known = (family.shift_invariant or not has_offset) and not family.needs_damping
    if known and penalty.kink.all() and not penalty.traits.bounded:
        return max(float(lam_max(each, each.null)) for each in map(regression.scaled, targets))
    huge = np.full((1, 1), regression.eps**-4 * regression.moments.weight)
    at_rest = np.asarray(regression.scaling.to_scaled(optimum(regression, huge).theta[0]))
    at_rest = at_rest.reshape(len(targets), -1)
    return max(float(lam_max(regression.scaled(at), at_rest[at])) for at in targets)


def _lam_max_without_heavy_tails(regression: Regression, has_offset: bool) -> float:
    """One wild cell can raise lam_max far above the lams at which any other column enters.

    It is 0 if no column is heavy-tailed, or if all are.
    """
    if regression.scaling.bulk is None:
        return 0.0
    heavy = np.flatnonzero(regression.scaling.bulk[1:] < 1)
    return _lam_max(replace(regression, held=np.union1d(regression.held, heavy)), has_offset)


def _prox_range(problem: ScaledProblem, share: float) -> tuple[float, float]:
    """From the lam past which a proximal step from the null model changes no more."""
    null = problem.null[None]
    gradient = problem.loss.evaluate(null).gradient
    low, high = absolute(gradient).max() * np.array([1 / _SEARCHED, _SEARCHED])

    def step(lam: float) -> np.ndarray:
        return np.asarray(problem.penalty.violation(null, gradient, lam))[0, problem.is_slope]

    limit = step(high)
    slack = _SETTLED * absolute(step(low) - limit).max() * limit.any()
    for _ in range(_BISECTIONS):
        middle = (low * high) ** 0.5
        low, high = (
            (low, middle) if absolute(step(middle) - limit).max() <= slack else (middle, high)
        )
    # One that never reaches 0 may shrink as ridge does, over twice as many decades.
    return high, high * share ** (1 + limit.any())


def _null_hessian(problem: ScaledProblem) -> np.ndarray:
    return np.asarray(problem.loss.hessian(problem.null, damping=problem.family.needs_damping))


def _at_null(problem: ScaledProblem) -> Linearization:
    return problem.loss.linearized(problem.null[None], problem.lam + problem.family.needs_damping)


def _general_spectrum(problem: ScaledProblem) -> tuple[float, float]:
    """The range of the loss's curvature over a smooth penalty's, in the directions it sees."""
    at = problem.null[None] + _TYPICAL_SLOPE * problem.unit * problem.is_slope
    curvature = problem.penalty.curvature(at, at, 1.0)
    if problem.size > _MOST_DECOMPOSED:
        probe = np.sign(np.cos(np.arange(problem.size, dtype=float) ** 2))
        bend = (probe * curvature.times(probe[None])).sum()
        typical = _at_null(problem).diagonal.sum() / bend
        return typical / _SETTLED, typical
    assert curvature.matrices is not None
    hessian, [bend] = _null_hessian(problem), curvature.matrices()
    root = inverse_root(hessian, problem.eps)
    values = scipy.linalg.eigvalsh(root.T @ bend @ root)
    return 1 / values[values >= _WIDEST * values[-1]][0], 1 / values[-1]


def _has_small_hessian(regression: Regression) -> bool:
    plan = regression.plan
    if plan.shape.stored is not None and not plan.streamed:
        return plan.shape.coefficients <= 256
    return (plan.gram and not plan.shape.mesh) or plan.shape.coefficients <= _MOST_DECOMPOSED


def _exact_spectrum(problem: ScaledProblem) -> tuple[float, float]:
    """Bounds on the null model's non-zero eigenvalues, relative to the L2 penalty."""
    ridge = problem.penalty.l2
    hessian = _null_hessian(problem)[np.ix_(ridge > 0, ridge > 0)]
    diagonal, sd = hessian.diagonal() / ridge[ridge > 0], np.sqrt(hessian.diagonal())
    if not sd.all():
        return 0.0, 0.0
    # Eigenvalues of the correlations are accurate whatever the scales of the columns.
    values = scipy.linalg.eigvalsh(hessian / sd / sd[:, None], check_finite=False)
    least = values[values > problem.eps**0.75 * values[-1]][0]
    return min(values[-1] * diagonal.max(), diagonal.sum()), least * diagonal.min()


def _estimated_spectrum(problem: ScaledProblem, aspect: float) -> tuple[float, float]:
    """The same by power iteration, and from the diagonal. `aspect` is columns over rows."""
    ridge = problem.penalty.l2
    root = np.where(ridge > 0, ridge, np.inf) ** -0.5
    diagonals, _, times = _at_null(problem)
    diagonal = diagonals[0] * root**2
    v = np.sqrt(diagonal) * np.cos(np.arange(problem.size, dtype=float) ** 2)
    for _ in range(_POWER_ITERATIONS):
        v = root * times((root * v / np.sqrt((v * v).sum()))[None])[0]
    largest = max(np.sqrt((v * v).sum()), diagonal.max())
    return float(largest), float(np.median(diagonal[ridge > 0])) * max(aspect, 0.1)


def halving_lams(regression: Regression, groups: Grouping) -> np.ndarray:
    """For each group, about the lam at which a ridge halves its coefficients."""
    problem, n = regression.scaled(), regression.penalty.size
    each = (
        ratio(_at_null(problem).diagonal[0], problem.penalty.l2).reshape(-1, n + 1)[:, 1:].mean(0)
    )
    means = ratio(groups.sums(each), groups.sums(1.0 * (each > 0)))
    return np.where(means > 0, means, means.max() or 1) * regression.moments.weight


def automatic_lams(regression: Regression, has_offset: bool) -> np.ndarray:
    """A geometric grid that falls from the null model to nearly no penalty."""
    m, n = _rows(regression), regression.penalty.size
    penalty, top, bottom, share = regression.penalty, 0.0, 0.0, 1e-4 if m > n else 1e-2
    if penalty.traits.selects:
        top = _lam_max(regression, has_offset) * (1 + 1e-10)
        # As in ncvreg: a penalty that lets go of large coefficients overfits sooner.
        ordinary = _lam_max_without_heavy_tails(regression, has_offset) or top
        bottom = min(top, ordinary) * (share if penalty.traits.convex else 1e-3 if m > n else 0.05)
    elif penalty.traits.known_by_prox:
        top, bottom = np.max(
            [_prox_range(regression.scaled(k), share) for k in range(regression.targets)], 0
        )
    elif regression.scaled_penalty.penalized.any():
        if not penalty.traits.elastic:
            largest, least = _general_spectrum(regression.scaled())
        elif _has_small_hessian(regression):
            largest, least = _exact_spectrum(regression.scaled())
        else:
            largest, least = _estimated_spectrum(regression.scaled(), n / m)
        top, bottom = 1e3 * largest, max(1e-4 * least, 1e-20 * largest)
    if not 0 < top < np.inf:  # no lam changes the fit
        return np.geomspace(1, 1e-4, POINTS)
    return np.geomspace(top, bottom, POINTS) * float(regression.moments.weight)


def further_lams(lams: np.ndarray) -> np.ndarray:
    """The next stretch of a falling geometric grid."""
    return lams[-1] * (lams[-1] / lams[-2]) ** np.arange(1, POINTS // 2 + 1)
