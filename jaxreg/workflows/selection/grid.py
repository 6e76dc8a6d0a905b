"""The automatic grid of lams."""

import numpy as np
import scipy.linalg

from jaxreg.paths.losses import Request
from jaxreg.paths.optimum import optimum
from jaxreg.paths.problem import ScaledProblem
from jaxreg.paths.regression import Regression

POINTS = 100
_POWER_ITERATIONS = 8


def _rows(regression: Regression) -> float:
    """The number of rows, counted so that whole weights equal repeated rows."""
    return float(max(regression.moments.n_rows, regression.moments.weight))


def _lam_max(regression: Regression, has_offset: bool) -> float:
    """The least lam at which every penalized coefficient is 0, over the total weight."""
    family, penalty, at_rest = regression.family, regression.penalty, None
    # Where a formula gives the null model, it needs no fit.
    known = (family.shift_invariant or not has_offset) and not family.needs_damping
    if not (known and penalty.l1_weights().all() and not penalty.bounded):
        huge = np.full((1, 1), regression.eps**-4 * regression.moments.weight)
        at_rest = regression.scaling.to_scaled(optimum(regression, huge).theta[0])
    largest = 0.0
    for target in range(regression.targets):
        problem = regression.scaled(target)
        theta = problem.null if at_rest is None else at_rest.reshape(-1, problem.size)[target]
        gradient = problem.loss.evaluate([Request(np.array(theta)[None])])[0].gradient[0]
        critical = problem.penalty.critical_lams(theta, gradient)
        largest = max(largest, float(critical[problem.penalty.l1_weights() > 0].max(initial=0)))
    return largest


def _has_small_hessian(regression: Regression) -> bool:
    plan = regression.plan
    if plan.outline.stored is not None and not plan.streamed:
        return plan.outline.coefficients <= 256
    return (
        plan.streamed or (plan.gram and not plan.outline.mesh) or plan.outline.coefficients <= 1024
    )


def _exact_spectrum(problem: ScaledProblem) -> tuple[float, float]:
    """Bounds on the null model's non-zero eigenvalues, relative to the L2 penalty."""
    ridge = problem.penalty.curvature(1.0)
    hessian = problem.loss.evaluate(
        [Request(problem.null[None], 0, damping=problem.first_damping)]
    )[0].hessian
    assert hessian is not None
    hessian = hessian[np.ix_(ridge > 0, ridge > 0)]
    diagonal, sd = hessian.diagonal() / ridge[ridge > 0], np.sqrt(hessian.diagonal())
    if not sd.all():
        return 0.0, 0.0
    # Eigenvalues of the correlations are accurate whatever the scales of the columns.
    values = scipy.linalg.eigvalsh(hessian / sd / sd[:, None], check_finite=False)
    least = values[values > problem.eps**0.75 * values[-1]][0]
    return min(values[-1] * diagonal.max(), diagonal.sum()), least * diagonal.min()


def _estimated_spectrum(problem: ScaledProblem, aspect: float) -> tuple[float, float]:
    """The same by power iteration, and from the diagonal. `aspect` is columns over rows."""
    ridge = problem.penalty.curvature(1.0)
    root = np.where(ridge > 0, ridge, np.inf) ** -0.5
    diagonals, times = problem.loss.linearized(problem.null[None], problem.first_damping)
    diagonal = diagonals[0] * root**2
    v = np.sqrt(diagonal) * np.cos(np.arange(problem.size, dtype=float) ** 2)
    for _ in range(_POWER_ITERATIONS):
        v = root * times((root * v / np.sqrt((v * v).sum()))[None])[0]
    largest = max(np.sqrt((v * v).sum()), diagonal.max())
    return largest, float(np.median(diagonal[ridge > 0])) * max(aspect, 0.1)


def automatic_lams(regression: Regression, has_offset: bool) -> np.ndarray:
    """A geometric grid that falls from the null model to nearly no penalty."""
    m, n = _rows(regression), regression.penalty.size
    top = bottom = 0.0
    if regression.penalty.selects:
        top = _lam_max(regression, has_offset) * (1 + 1e-10)
        bottom = top * (1e-4 if m > n else 1e-2)
    elif regression.scaled_penalty.penalized().any():
        if _has_small_hessian(regression):
            largest, least = _exact_spectrum(regression.scaled())
        else:
            largest, least = _estimated_spectrum(regression.scaled(), n / m)
        top, bottom = 1e3 * largest, max(1e-4 * least, 1e-20 * largest)
    if not 0 < top < np.inf:  # no lam changes the fit
        return np.geomspace(1, 1e-4, POINTS)
    return np.geomspace(top, bottom, POINTS) * float(regression.moments.weight)
