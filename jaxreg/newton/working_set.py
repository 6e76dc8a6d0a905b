"""Under a penalty that selects, only a working set of coefficients is fitted. The rest are checked.

The set holds the support and the coefficients nearest to entering it, as in Tibshirani and others,
"Strong rules for discarding predictors in lasso-type problems" (2012).
"""

from jaxreg.linalg.arrays import Array, largest, ratio
from jaxreg.newton.problem import ScaledProblem

_TIE = 1e-10, 1e-3  # the least and the most by which a gradient may pass lam, as a share of it


def needed(problem: ScaledProblem, theta: Array) -> Array:
    """The coefficients that any set must hold: those in use, and those with no kink."""
    return ((theta != 0).any(0) | (problem.penalty.kink == 0)) & problem.live[0]


def check(problem: ScaledProblem, theta: Array, inside: Array) -> tuple[Array, Array]:
    """Which fits have missed a coefficient outside the set, and the lam at which each would enter.

    One outside may be as far from its condition as those inside are. Text has thousands of columns
    that tie with the support, and differ from it by that error alone.
    """
    penalty, gradient = problem.penalty, problem.loss.evaluate(theta).gradient * problem.live
    error = largest(ratio(penalty.violation(theta, gradient, problem.lam), penalty.kink * inside))
    critical = penalty.critical_lams(theta, gradient) * problem.live
    slack = ratio(2 * error, problem.lam).clip(*_TIE)
    return largest(critical * ~inside) > problem.lam * (1 + slack), critical
