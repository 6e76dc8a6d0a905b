"""Working sets: fit only the coefficients that are likely to be nonzero, and check the rest.

Under a penalty that selects, such as the lasso, most coefficients stay at 0. A coefficient is
rightly at 0 while lam is at least its *critical lam*, which for the lasso is |gradient_j| / l1_j.
This is its Karush-Kuhn-Tucker (KKT) condition.

So a driver fits a working set, which holds the support and the coefficients with the largest
critical lams, as in Tibshirani and others, "Strong rules for discarding predictors in lasso-type
problems" (2012). It then checks the condition for all the others, and fits again if any fails.
The drivers (`paths/driver.py`, `solvers/driver.py`) own that loop, and call the checks here.
"""

from jaxreg.linalg.arrays import Array, any_in_row, largest, ratio, scattered
from jaxreg.newton.problem import ScaledProblem

# A critical lam may exceed lam by this multiple of the error that is left inside the working set.
_ERROR_MULTIPLE = 2

# That allowance, as a fraction of lam, lies between these. The lower limit covers rounding. The
# upper one keeps an inaccurate fit from excusing a true violation.
_MIN_ALLOWANCE = 1e-10
_MAX_ALLOWANCE = 1e-3


def needed(problem: ScaledProblem, theta: Array) -> Array:
    """Mark the entries that a working set must hold: those nonzero in some fit, or with no kink."""
    in_support = (theta != 0).any(0)
    has_no_kink = problem.penalty.kink == 0
    return (in_support | has_no_kink) & problem.live[0]


def critical_lams(problem: ScaledProblem, theta: Array) -> tuple[Array, Array]:
    """Return the lam below which each coefficient would enter each fit, and the loss's gradient."""
    gradient = problem.loss.evaluate(theta).gradient
    return problem.penalty.critical_lams(theta, gradient), gradient


def check(problem: ScaledProblem, theta: Array, chosen: Array) -> tuple[Array, Array]:
    """Return a mask of the fits whose working set lacks a coefficient, and all the critical lams.

    `chosen` holds the indices of the working set. theta has all the entries.

    A coefficient outside the set may miss its condition by a small multiple of what those inside
    do. Text data can have thousands of columns that tie with columns of the support, and that seem
    to violate their conditions only because of this error.
    """
    critical, gradient = critical_lams(problem, theta)

    penalty_inside = problem.penalty.take(chosen)
    violation = penalty_inside.violation(theta[:, chosen], gradient[:, chosen], problem.lam)
    error_in_lam = largest(ratio(violation, penalty_inside.kink))
    allowance = ratio(_ERROR_MULTIPLE * error_in_lam, problem.lam)
    allowance = allowance.clip(_MIN_ALLOWANCE, _MAX_ALLOWANCE)

    all_true = chosen >= 0
    outside = ~scattered(all_true, chosen, problem.size)
    would_enter = critical > problem.lam * (1 + allowance)
    return any_in_row(outside & would_enter), critical
