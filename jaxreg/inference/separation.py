"""Which columns separate the classes, so that a warning can name them.

If some unpenalized columns predict a set of rows perfectly, the optimum lies at infinity, and the
solver stops with the status SEPARABLE. Those rows have then lost their curvature. So the columns to
blame are the ones whose variances, on the diagonal of the inverse Hessian, have grown without
bound. The yardstick for a variance is its value in the null model, which has only an intercept.

The constants here are tuning choices. They affect which columns are named, and never a fit.
"""

import numpy as np
import scipy.linalg

from jaxreg.newton.problem import ScaledProblem
from jaxreg.objective.status import SEPARABLE
from jaxreg.paths.fits import Fits
from jaxreg.paths.regression import Regression

# Past this many coefficients no Hessian is inverted, and the largest effects are named.
_MAX_COEFFICIENTS = 1024
# This share of its diagonal is added to the null model's Hessian, which nearly collinear columns
# would otherwise leave with huge variances of its own.
_NULL_JITTER = 1e-2
# This share of the null model's Hessian is added to the fit's, to keep that invertible too.
_FIT_JITTER = 1e-9
# A variance that has grown by this factor counts as unbounded. It must be under 1 / _FIT_JITTER.
_UNBOUNDED_GROWTH = 1e5
# An eigenvalue below this power of eps, times the largest, is rounding.
_RANK_POWER = 0.75
# A standardized column with a smaller weight than this in a dependent column is no part of it.
_NEGLIGIBLE_PART = 1e-3
# If every unrestrained column is suspect, only effects above this share of the largest are named.
_LEADING_SHARE = 0.2


def separating_columns(regression: Regression, fits: Fits, lams: np.ndarray) -> np.ndarray:
    """Return the columns of X that separate the first separable fit, largest effect first.

    The result is empty if no fit is separable.
    """
    is_separable = fits.code == SEPARABLE
    if not is_separable.any():
        return np.zeros(0, int)

    lam_index, target = np.argwhere(is_separable)[0]
    lam = np.broadcast_to(lams, fits.code.shape)[lam_index, target]
    problem = regression.scaled(target)
    all_targets = np.asarray(regression.scaling.to_scaled(fits.theta[lam_index]))
    theta = all_targets.reshape(-1, problem.size)[target]

    unrestrained = _unrestrained(problem, theta, lam)
    suspect = unrestrained.copy()
    used = np.flatnonzero(unrestrained | (theta != 0))
    if len(used) <= _MAX_COEFFICIENTS:
        suspect[used] &= _has_unbounded_variance(problem.restricted(used), theta[used])

    # The columns are standardized, so a coefficient's size measures its effect.
    effects = _largest_over_classes(abs(theta) * suspect, problem.width)
    if not effects.any():  # No variance stands out, so any unrestrained column may be to blame.
        effects = _largest_over_classes(abs(theta) * unrestrained, problem.width)

    is_unrestrained = _largest_over_classes(unrestrained, problem.width)
    all_are_suspect = effects[is_unrestrained].all()
    threshold = _LEADING_SHARE * effects.max() if all_are_suspect else 0
    largest_first = np.argsort(-effects, kind="stable")
    return largest_first[: np.count_nonzero(effects > threshold)]


def _unrestrained(problem: ScaledProblem, theta: np.ndarray, lam: float) -> np.ndarray:
    """Mark the coefficients that the penalty does not keep from running off to infinity."""
    penalized = problem.penalty.penalized & (lam > 0)
    is_fitted = problem.inv_scale > 0  # It is 0 for a constant column or an absent intercept.
    unrestrained = is_fitted & ~penalized
    if not problem.penalty.traits.convex:
        unrestrained |= theta != 0  # MCP and SCAD are flat far from 0.
    return np.asarray(unrestrained)


def _has_unbounded_variance(problem: ScaledProblem, theta: np.ndarray) -> np.ndarray:
    """Mark the coefficients whose variance at theta dwarfs that at the null model, or is NaN."""
    null_hessian = np.asarray(problem.loss.hessian(problem.null))
    fit_hessian = np.asarray(problem.loss.hessian(theta))
    # Collinear columns have an unbounded variance at every theta, whether they separate or not. So
    # variances are compared among independent columns alone.
    is_dependent = _dependent(null_hessian, problem.eps)
    independent = np.ix_(~is_dependent, ~is_dependent)
    at_null = null_hessian[independent]
    at_null = at_null + _NULL_JITTER * np.diag(at_null.diagonal())
    at_fit = fit_hessian[independent] + _FIT_JITTER * at_null

    null_variances = np.linalg.inv(at_null).diagonal()
    fit_variances = np.linalg.inv(at_fit).diagonal()
    is_unbounded = np.zeros(len(theta), bool)
    # Rounding can make a huge variance negative.
    is_unbounded[~is_dependent] = ~(abs(fit_variances) < _UNBOUNDED_GROWTH * null_variances)
    if not is_dependent.any():
        return is_unbounded

    # A dependent column separates too if it is made only of columns that do, as a duplicate is.
    cross = null_hessian[np.ix_(~is_dependent, is_dependent)]
    parts = np.linalg.lstsq(null_hessian[independent], cross)[0]
    is_part = abs(parts) > _NEGLIGIBLE_PART
    is_unbounded[is_dependent] = ~is_part[~is_unbounded[~is_dependent]].any(0)
    return is_unbounded


def _dependent(hessian: np.ndarray, eps: float) -> np.ndarray:
    """Mark as few coefficients as leave the others' Hessian of full rank.

    Pivoted QR of the null space picks those that have the largest part in it. So a rare level,
    which is the likeliest to separate, stays among the independent ones.
    """
    values, vectors = np.linalg.eigh(hessian)
    null_space = vectors[:, values < eps**_RANK_POWER * values[-1]]
    is_dependent = np.zeros(len(hessian), bool)
    if null_space.size:
        _, pivots = scipy.linalg.qr(null_space.T, mode="r", pivoting=True)
        is_dependent[pivots[: null_space.shape[1]]] = True
    return is_dependent


def _largest_over_classes(by_entry: np.ndarray, width: int) -> np.ndarray:
    """Return one value for each column of X, from one for each class, intercept and slope."""
    return by_entry.reshape(-1, width).max(0)[1:]
