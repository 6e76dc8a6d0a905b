"""Which columns separate the classes, so that a warning can name them.

If some unpenalized columns predict a set of rows perfectly, the optimum lies at infinity, and the
solver stops with the status SEPARABLE. Those rows have then lost their curvature. So the columns to
blame are the ones whose variances, on the diagonal of the inverse Hessian, have grown without
bound. The yardstick for a variance is its value in the null model, which has only an intercept.

The constants here are tuning choices. They affect which columns are named, and never a fit.
"""

import numpy as np

from jaxreg.newton.problem import ScaledProblem
from jaxreg.objective.status import SEPARABLE
from jaxreg.paths.fits import Fits
from jaxreg.paths.regression import Regression

# Past this many coefficients no Hessian is inverted, and the largest effects are named.
_MAX_COEFFICIENTS = 1024
# This share of its diagonal is added to the null model's Hessian, which collinear columns would
# otherwise make singular.
_NULL_JITTER = 1e-2
# This share of the null model's Hessian is added to the fit's, to keep that invertible too.
_FIT_JITTER = 1e-9
# A variance that has grown by this factor counts as unbounded. It must be under 1 / _FIT_JITTER.
_UNBOUNDED_GROWTH = 1e5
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
    null_hessian = null_hessian + _NULL_JITTER * np.diag(null_hessian.diagonal())
    fit_hessian = np.asarray(problem.loss.hessian(theta)) + _FIT_JITTER * null_hessian

    null_variances = np.linalg.inv(null_hessian).diagonal()
    fit_variances = np.linalg.inv(fit_hessian).diagonal()
    # Rounding can make a huge variance negative.
    return ~(abs(fit_variances) < _UNBOUNDED_GROWTH * null_variances)


def _largest_over_classes(by_entry: np.ndarray, width: int) -> np.ndarray:
    """Return one value for each column of X, from one for each class, intercept and slope."""
    return by_entry.reshape(-1, width).max(0)[1:]
