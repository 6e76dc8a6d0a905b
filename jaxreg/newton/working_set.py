"""Under a penalty that selects, only a working set of coefficients is fitted. The rest are checked.

The set holds the support and the coefficients nearest to entering it, as in Tibshirani and others,
"Strong rules for discarding predictors in lasso-type problems" (2012).
"""

from jaxreg.linalg.arrays import Array, any_in_row, largest, ratio
from jaxreg.linalg.segments import scattered
from jaxreg.newton.problem import ScaledProblem

_TIE = 1e-10, 1e-3  # the least and the most by which a gradient may pass lam, as a share of it


def needed(problem: ScaledProblem, theta: Array) -> Array:
    """The coefficients that any set must hold: those in use, and those with no kink."""
    return ((theta != 0).any(0) | (problem.penalty.kink == 0)) & problem.live[0]


def critical_lams(problem: ScaledProblem, theta: Array) -> tuple[Array, Array]:
    """The lam at which each coefficient would enter each fit, and the gradient that says so."""
    gradient = problem.loss.evaluate(theta).gradient
    return problem.penalty.critical_lams(theta, gradient), gradient


def check(problem: ScaledProblem, theta: Array, chosen: Array) -> tuple[Array, Array]:
    """Which fits have missed a coefficient that was not chosen, and all the critical lams.

    One outside may be as far from its condition as those inside are. Text has thousands of columns
    that tie with the support, and differ from it by that error alone.
    """
    (critical, gradient), own = critical_lams(problem, theta), problem.penalty.take(chosen)
    violation = own.violation(theta[:, chosen], gradient[:, chosen], problem.lam)
    slack = ratio(2 * largest(ratio(violation, own.kink)), problem.lam).clip(*_TIE)
    outside = ~scattered(chosen >= 0, chosen, problem.size)
    return any_in_row(outside & (critical > problem.lam * (1 + slack))), critical
