"""Effective degrees of freedom: how closely the fitted values follow y (Efron, 1986).

That is the trace of (H + P)^-1 H on the active set, where H and P are the Hessians of the loss and
of the penalty. For the lasso it is the size of the support (Zou, Hastie and Tibshirani, 2007).
"""

import numpy as np

from jaxreg.inference.at_fit import CurvatureAtFit, active_entries
from jaxreg.linalg.arrays import SQUARE_LIMIT, dot
from jaxreg.linalg.pencil import SOUND, cholesky_whitening
from jaxreg.linalg.products import matmul
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.row_span import RowSpan
from jaxreg.objective.penalties.grouping import Grouping
from jaxreg.paths.regression import LiveColumns, Regression

_CHEAP = 1024  # coefficients whose Hessian is factored even where the fit itself needed none
_WORK = 5e10  # multiplications, for the Hessians of targets that were fitted with none
_DENSE_CELLS = 2**24  # of a sparse X that may be made dense for this, which takes about a second


def degrees_of_freedom(
    regression: Regression,
    theta: np.ndarray,
    lams: np.ndarray,
    bands: Grouping | None,
    *,
    unique: bool,
    insist: bool,
    targets: slice = slice(None),
) -> np.ndarray | None:
    """A row for each target, given its lam: the intercept's and each band's, or else their sum.

    None if it would take far longer than the fit, unless told. `unique` says that the columns are
    known not to be collinear.
    """
    span = None
    if regression.penalty.penalized.any():
        regression, span = regression.reduced
        theta = theta if span is None else np.asarray(span.narrowed(theta))
    joined, found = regression.joined, []
    scaled = np.asarray(regression.scaling.to_scaled(theta)).reshape(len(lams) // joined, -1)
    same_hessian = regression.family.quadratic and regression.penalty.traits.ridge
    by_lam: dict[float, np.ndarray] = {}
    for target in range(len(scaled))[targets]:
        own, lam = scaled[target], float(lams[target] / regression.moments.weight)
        if lam not in by_lam or not same_hessian:
            problem, curvature = regression.scaled(target), None
            entries, shares = active_entries(problem, own, lam), np.zeros(problem.size)
            if unique and _each_counts_one(problem, lam):
                shares[entries] = 1
            elif insist or _is_affordable(regression, len(entries), lam):
                curvature = CurvatureAtFit.of(problem, own, lam)
                shares[entries] = curvature.degrees_of_freedom()
            else:
                return None
            by_lam[lam] = shares.reshape(joined, -1).sum(1, keepdims=True)
            if bands is not None:
                shares = shares.reshape(-1, problem.width).sum(0)
                slopes = _by_column(shares, span, problem, lam, curvature)
                by_lam[lam] = np.append(shares[0], bands.sums(slopes))[None]
        found.append(by_lam[lam])
    return np.concatenate(found)


def _by_column(
    shares: np.ndarray,
    span: RowSpan | LiveColumns | None,
    problem: ScaledProblem,
    lam: float,
    curvature: CurvatureAtFit | None,
) -> np.ndarray:
    """The slopes' shares among the columns of X, from those of the columns that were fitted."""
    if not isinstance(span, RowSpan):
        return shares[1:] if span is None else span.expand(shares)[1:]
    assert curvature is not None
    # The columns of the span are orthonormal mixtures of X's, in which the smoother is symmetric.
    mixtures = np.r_[0 * span.lift[:1], span.lift * span.metric**0.5]
    (classes, columns), found = np.divmod(curvature.entries, problem.width), 0 * mixtures[0]
    root = np.sqrt(lam * problem.penalty.l2[curvature.entries])[:, None] * curvature.basis
    for own in (classes == each for each in np.unique(classes)):
        rows = mixtures[columns[own]]
        found += (rows**2).sum(0) - (matmul(root[own].T, rows) ** 2).sum(0)
    return np.asarray(found * shares[1:].sum() / (found.sum() or 1))


def with_own_bands(
    regression: Regression, theta: np.ndarray, lams: np.ndarray, bands: Grouping
) -> np.ndarray | None:
    """The same where each target has a row of lams, and so a Hessian of its own."""
    m, n, found = regression.moments.n_rows, regression.penalty.size, []
    from_gram = regression.plan.gram and n < _CHEAP
    if regression.family.quadratic and not from_gram and len(lams) * m * n * min(m, n) > _WORK:
        return None
    for target, factors in enumerate(lams[:, bands.member_of]):
        own, shares = regression.with_factors(factors), None
        if from_gram:
            live, added = (
                regression.scaling.live,
                regression.scaled_penalty.l2 * np.append(0, factors) / regression.moments.weight,
            )
            root, growth = cholesky_whitening(regression.gram.zz + np.diag(added + ~live))
            each = live * (1 - added * dot(root, root)[:, 0])
            shares = (
                np.append(each[0], bands.sums(each[1:]))[None] if growth * own.eps < SOUND else None
            )
        if shares is None:
            scale, one = np.full(len(lams), float(factors.any())), slice(target, target + 1)
            shares = degrees_of_freedom(
                own, theta, scale, bands, unique=False, insist=False, targets=one
            )
        if shares is None:
            return None
        found.append(shares)
    return np.concatenate(found)


def _each_counts_one(problem: ScaledProblem, lam: float) -> bool:
    straight = not lam or (problem.penalty.traits.elastic and not problem.penalty.l2.any())
    return straight and problem.family.n_outputs == 1


def _is_affordable(regression: Regression, size: int, lam: float) -> bool:
    plan = regression.plan
    small = size <= _CHEAP or (size <= SQUARE_LIMIT and plan.gram)
    if regression.family.couples_rows and plan.shape.stored is not None:
        # Cox's Hessian makes each column dense, which the fit to a sparse X need not do.
        small &= size * (plan.shape.rows or 0) <= _DENSE_CELLS
    return small and not (lam and regression.penalty.traits.known_by_prox)
