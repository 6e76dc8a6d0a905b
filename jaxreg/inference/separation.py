"""Which columns separate the classes: those whose standard errors have grown without bound."""

import numpy as np

from jaxreg.newton.problem import ScaledProblem
from jaxreg.objective.status import SEPARABLE
from jaxreg.paths.fits import Fits
from jaxreg.paths.regression import Regression

_MOST_COEFFICIENTS = 1024  # past this, the largest effects are named without a Hessian
_JITTER = 1e-9  # the share of the null model's curvature that keeps the Hessian invertible
_LOOSE = 1e-2  # and the share of its own diagonal that does so for the null model
_INFLATED = 1e5  # a variance so many times the null model's has no bound
_LEADING = 0.2  # where all have none, the effects of this share of the largest are named


def _inflated(problem: ScaledProblem, theta: np.ndarray) -> np.ndarray:
    null, fitted = (np.asarray(problem.loss.hessian(at)) for at in (problem.null, theta))
    null = null + _LOOSE * np.diag(null.diagonal())
    before, after = (np.linalg.inv(h).diagonal() for h in (null, fitted + _JITTER * null))
    return ~(abs(after) < _INFLATED * before)


def separating_columns(regression: Regression, fits: Fits, lams: np.ndarray) -> np.ndarray:
    """For the first separable fit, if there is one, from the largest effect down."""
    if not (fits.code == SEPARABLE).any():
        return np.zeros(0, int)
    at, target = np.argwhere(fits.code == SEPARABLE)[0]
    problem, lam = regression.scaled(target), np.broadcast_to(lams, fits.code.shape)[at, target]
    theta = np.asarray(regression.scaling.to_scaled(fits.theta[at])).reshape(-1, problem.size)[
        target
    ]
    free = (problem.inv_scale > 0) & ~(problem.penalty.penalized & (lam > 0))
    free |= (theta != 0) & (not problem.penalty.traits.convex)
    suspect, used = free.copy(), np.flatnonzero(free | (theta != 0))
    if len(used) <= _MOST_COEFFICIENTS:
        suspect[used] &= _inflated(problem.restricted(used), theta[used])
    effects, free_columns = (
        a.reshape(-1, regression.penalty.size + 1).max(0)[1:] for a in (abs(theta) * suspect, free)
    )
    if not effects.any():
        effects = abs(theta * free).reshape(-1, len(effects) + 1).max(0)[1:]
    least = _LEADING * effects.max() if effects[free_columns].all() else 0
    return np.argsort(-effects, kind="stable")[: np.count_nonzero(effects > least)]
