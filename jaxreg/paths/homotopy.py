"""The lasso for least squares, in closed form between the lams at which its support changes.

The path is piecewise linear (Osborne, Presnell and Turlach, 2000). The sweep operator
(Goodnight, 1979) moves one column into or out of the regression at each break.
"""

import numpy as np
from scipy.linalg import blas

from jaxreg.linalg.products import matmul
from jaxreg.newton.losses import GramLoss
from jaxreg.newton.problem import ScaledProblem
from jaxreg.objective.status import Status
from jaxreg.paths.fits import ScaledFits

# A column that keeps less than this share of its variance beside the support depends on it.
_DEPENDENT = 1e-11
# Real paths have one or two breaks for each column. Many more mean that rounding has made a cycle.
_BREAKS_PER_COLUMN = 6


class _Tableau:
    """Z'Z, swept on the support. `line` gives each column's value as line[0] + lam * line[1].

    On the support that value is the coefficient, and off it the correlation with the residual.
    """

    def __init__(self, zz: np.ndarray, zy: np.ndarray, l1: np.ndarray) -> None:
        self.upper, self.l1 = zz.copy().T, l1  # only the upper triangle is kept up to date
        self.diagonal = self.upper.diagonal()
        self.least_pivot = _DEPENDENT * zz.diagonal()
        self.line, self.sign = np.array([zy, 0 * zy]), np.zeros(len(zy))
        self.inside = np.zeros(len(zy), bool)

    def sweep(self, j: int) -> None:
        """Move column j into the support, with the sign of its correlation, or out of it."""
        upper, line, leaving = self.upper, self.line, self.inside[j]
        column = np.concatenate([upper[:j, j], upper[j, j:]])
        pivot, way = column[j], -1.0 if leaving else 1.0
        if not leaving:
            self.sign[j] = np.sign(line[0, j] * self.l1[j])
            line[1, j] -= self.sign[j] * self.l1[j]
        own = line[:, j] / pivot
        line -= own[:, None] * column
        line[:, j] = way * own
        blas.dsyr(-1 / pivot, column, a=upper, overwrite_a=True)
        column *= way / pivot
        upper[:j, j], upper[j, j:], upper[j, j] = column[:j], column[j:], -1 / pivot
        if leaving:
            line[1, j] += self.sign[j] * self.l1[j]
            self.sign[j] = 0
        self.inside[j] = not leaving

    def next_break(self) -> tuple[int, float]:
        """The next column to enter or leave as lam falls, and the lam at which it does."""
        (at_zero, slope), may_enter = self.line, self.diagonal > self.least_pivot
        lams = at_zero / (np.copysign(self.l1, at_zero) * may_enter - slope)
        lams[~(may_enter | (at_zero * self.sign < 0)) | np.isnan(lams)] = 0
        j = int(lams.argmax())
        return j, lams[j]


def lasso_path(problem: ScaledProblem, lams: np.ndarray) -> ScaledFits:
    """Fits for falling lams, from X'X. A residual is a bound, from the KKT conditions."""
    assert isinstance(problem.loss, GramLoss)
    penalty, (zz, [zy], _) = problem.penalty, map(np.asarray, problem.loss.gram)
    tableau = _Tableau(zz, zy, np.asarray(penalty.kink))
    for j in np.flatnonzero(tableau.l1 == 0).tolist():
        if tableau.diagonal[j] > tableau.least_pivot[j]:
            tableau.sweep(j)
    theta, growth, done = np.zeros((len(lams), len(zy))), np.full(len(lams), np.inf), 0
    for _ in range(_BREAKS_PER_COLUMN * len(zy)):
        j, lam = tableau.next_break()
        if lams[done] >= lam:
            end = done + int(np.count_nonzero(lams[done:] >= lam))
            at_zero, slope = tableau.line * tableau.inside
            theta[done:end] = at_zero + lams[done:end, None] * slope
            # The trace of the inverse bounds how much it can magnify a gradient.
            growth[done:end], done = -tableau.diagonal[tableau.inside].sum(), end
            if done == len(lams):
                break
        tableau.sweep(j)
    # At a break itself, rounding must not leave a coefficient in.
    size = abs(theta)
    theta[(size <= 16 * problem.eps * (size.max(initial=0) + problem.unit)) & (tableau.l1 > 0)] = 0

    violation = penalty.violation(theta, matmul(theta, zz) - zy, lams[:, None])
    error = np.sqrt((violation**2).sum(1)) / problem.error_scale(theta).min(1) + problem.eps
    residual = (np.maximum(growth, 1) * error)[:, None, None]
    return ScaledFits(
        theta=theta[:, None],
        residual=residual,
        code=np.full(residual.shape, Status.CONVERGED, np.int32),
        singular=np.zeros(residual.shape, bool),
    )
