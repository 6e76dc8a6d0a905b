"""The exact path of the lasso for least squares, by homotopy from Z'Z and Z'y.

While the support S and its signs s stay the same, the optimality conditions are linear:

    theta_S = (Z_S'Z_S)^-1 (Z_S'y - lam * s * l1_S),

where l1 holds the penalty's factors. So the path is piecewise linear in lam (Osborne, Presnell and
Turlach, 2000). It has a *break* where a coefficient of the support reaches 0 and leaves, or where
another column's *correlation*, z_j'(y - Z theta), reaches +-lam * l1_j and that column enters.
At each break, the sweep operator (Goodnight, 1979) updates the inverse in O(columns^2) time.

Rounding builds up over the sweeps. So each fit comes with a bound on its error, and `optimum.py`
hands those that are not accurate enough on to Newton's method.
"""

import numpy as np
from scipy.linalg import blas

from jaxreg.linalg.products import matmul
from jaxreg.newton.losses import GramLoss
from jaxreg.newton.problem import ScaledProblem
from jaxreg.objective.status import Status
from jaxreg.paths.fits import ScaledFits

# A column may not enter if regressing it on the support leaves less than this fraction of its
# variance. It is then collinear with the support, and its pivot would be mostly rounding error.
_MIN_UNEXPLAINED_VARIANCE = 1e-11

# A typical path has one or two breaks for each column. Many more suggest a cycle made by rounding.
_MAX_BREAKS_PER_COLUMN = 6

# A coefficient within this many rounding errors of 0, relative to the largest, is taken to be 0.
_ZERO_ROUNDING_ERRORS = 16


class _Tableau:
    """Z'Z swept on the support, and the current linear piece of the path.

    Sweeping turns the support's block of Z'Z into minus its inverse. For any other column, the
    diagonal becomes the variance that is left after regressing that column on the support.

    `line` has shape (2, columns), and gives each column the value line[0] + lam * line[1]. On the
    support that value is the coefficient, and off it the column's correlation.
    """

    def __init__(self, zz: np.ndarray, zy: np.ndarray, l1: np.ndarray) -> None:
        # Only the upper triangle is kept up to date. The transpose has Fortran's order, which BLAS
        # needs in order to update it in place.
        self.upper = zz.copy().T
        self.diagonal = self.upper.diagonal()  # a view, which follows the sweeps
        self.min_pivot = _MIN_UNEXPLAINED_VARIANCE * zz.diagonal()

        self.l1 = l1
        self.line = np.array([zy, 0 * zy])
        self.in_support = np.zeros(len(zy), bool)
        self.sign = np.zeros(len(zy))  # 0 off the support, and for unpenalized columns

    def sweep(self, j: int) -> None:
        """Move column j into the support, with the sign of its correlation, or out of it."""
        upper = self.upper
        line = self.line
        leaving = self.in_support[j]

        # The reverse sweep, which takes a column out, differs only in this sign.
        direction = -1.0 if leaving else 1.0
        column = np.concatenate([upper[:j, j], upper[j, j:]])
        pivot = column[j]

        # On the support, the right-hand side includes the penalty's gradient, lam * sign * l1.
        if not leaving:
            self.sign[j] = np.sign(line[0, j] * self.l1[j])
            line[1, j] -= self.sign[j] * self.l1[j]

        # Eliminate column j from the right-hand sides.
        multiplier = line[:, j] / pivot
        line -= multiplier[:, None] * column
        line[:, j] = direction * multiplier

        # Eliminate it from the matrix by a rank-one update, and then write its own row and column.
        blas.dsyr(-1 / pivot, column, a=upper, overwrite_a=True)
        column *= direction / pivot
        upper[:j, j] = column[:j]
        upper[j, j:] = column[j:]
        upper[j, j] = -1 / pivot

        if leaving:
            line[1, j] += self.sign[j] * self.l1[j]
            self.sign[j] = 0
        self.in_support[j] = not leaving

    def next_break(self) -> tuple[int, float]:
        """Return the next column to enter or leave as lam falls, and the lam at which it does."""
        at_zero, slope = self.line

        # The support's diagonal is negative, so this marks only columns outside it.
        may_enter = self.diagonal > self.min_pivot
        # A coefficient leaves if its line would have the wrong sign by lam = 0.
        may_leave = at_zero * self.sign < 0

        # Solve at_zero + lam * slope = lam * boundary, which is +-l1 to enter and 0 to leave.
        boundary = np.copysign(self.l1, at_zero) * may_enter
        lams = at_zero / (boundary - slope)
        has_no_break = ~(may_enter | may_leave) | np.isnan(lams)
        lams[has_no_break] = 0

        j = int(lams.argmax())
        return j, lams[j]

    def coefficients(self, lams: np.ndarray) -> np.ndarray:
        """Return a row of theta for each of these lams, which lie on the current piece."""
        at_zero, slope = self.line * self.in_support
        return np.asarray(at_zero + lams[:, None] * slope)

    def inverse_trace(self) -> float:
        """Return the trace of (Z_S'Z_S)^-1, which bounds how much it can magnify a gradient."""
        return float(-self.diagonal[self.in_support].sum())


def lasso_path(problem: ScaledProblem, lams: np.ndarray) -> ScaledFits:
    """Return the fits at falling lams, with theta of shape (lams, 1, entries).

    Every code is CONVERGED, so the caller must judge each fit by its residual. That bounds the
    relative error, and is infinite at any lam that the path did not reach.
    """
    assert isinstance(problem.loss, GramLoss)
    gram = problem.loss.gram
    zz = np.asarray(gram.zz)
    [zy] = np.asarray(gram.zy)
    l1 = np.asarray(problem.penalty.kink)

    theta, magnification = _follow_path(_Tableau(zz, zy, l1), lams)

    # At a break itself, rounding must not leave a coefficient in the support.
    magnitude = abs(theta)
    rounding = _ZERO_ROUNDING_ERRORS * problem.eps * (magnitude.max(initial=0) + problem.unit)
    theta[(magnitude <= rounding) & (l1 > 0)] = 0

    # The error is at most the norm of the inverse times the violation of the KKT conditions.
    violation = problem.penalty.violation(theta, matmul(theta, zz) - zy, lams[:, None])
    violation_norm = np.sqrt((violation**2).sum(1))
    relative_violation = violation_norm / problem.error_scale(theta).min(1) + problem.eps
    residual = np.maximum(magnification, 1) * relative_violation

    one_per_fit = (len(lams), 1, 1)
    return ScaledFits(
        theta=theta[:, None],
        residual=residual[:, None, None],
        code=np.full(one_per_fit, Status.CONVERGED, np.int32),
        singular=np.zeros(one_per_fit, bool),
    )


def _follow_path(tableau: _Tableau, lams: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Go from break to break, and return theta and the tableau's `inverse_trace` at each lam."""
    # Unpenalized columns, such as the intercept's, are in the support from the start.
    for j in np.flatnonzero(tableau.l1 == 0).tolist():
        if tableau.diagonal[j] > tableau.min_pivot[j]:
            tableau.sweep(j)

    columns = len(tableau.l1)
    theta = np.zeros((len(lams), columns))
    inverse_traces = np.full(len(lams), np.inf)
    done = 0

    for _ in range(_MAX_BREAKS_PER_COLUMN * columns):
        j, break_lam = tableau.next_break()
        if lams[done] >= break_lam:
            count = int(np.count_nonzero(lams[done:] >= break_lam))
            on_this_piece = slice(done, done + count)
            theta[on_this_piece] = tableau.coefficients(lams[on_this_piece])
            inverse_traces[on_this_piece] = tableau.inverse_trace()
            done += count
            if done == len(lams):
                break
        tableau.sweep(j)
    return theta, inverse_traces
