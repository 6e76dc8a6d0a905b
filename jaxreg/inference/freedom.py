"""Effective degrees of freedom: how closely the fitted values follow y (Efron, 1986).

They are the trace of (H + P)^-1 H on the active coefficients, where H and P are the Hessians of the
loss and of the penalty. For the lasso that is the size of the support (Zou, Hastie and Tibshirani,
2007). Each entry on the diagonal of that matrix is called a coefficient's *share*.

A `Banded` penalty gives each group of columns, or *band*, a ridge with a lam of its own. The shares
are then added up by band. `workflows/assessment/assess.py` calls this module.
"""

import numpy as np

from jaxreg.inference.at_fit import CurvatureAtFit, active_entries
from jaxreg.linalg.arrays import SQUARE_LIMIT, dot
from jaxreg.linalg.pencil import MAX_SOLVE_ERROR, cholesky_whitening
from jaxreg.linalg.products import matmul
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.row_span import RowSpan
from jaxreg.objective.penalties.grouping import Grouping
from jaxreg.paths.regression import LiveColumns, Regression

# A large fit may never have built its Hessian. These limits keep the degrees of freedom from taking
# far longer than the fit did. The exact values are tuning choices.
_CHEAP_COEFFICIENTS = 1024  # A Hessian of up to this size is always worth factoring.
_MAX_MULTIPLICATIONS = 5e10  # This bounds the work when each target has a Hessian of its own.
_MAX_DENSE_CELLS = 2**24  # Making this much of a sparse X dense takes about a second.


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
    """Return the degrees of freedom of the fits theta, with a row for each of `targets`.

    theta is in the units of X, and `lams` has one entry for each target. A row of the result holds
    one total or, with `bands`, the intercept's share and then each band's.

    `unique` says that the columns are known not to be collinear. Unless the caller passes `insist`,
    the result is None if it would take far longer than the fit, or if P is not known.
    """
    # A wide or mostly empty X may have been fitted on fewer columns, which give the same total.
    reduction = None
    if regression.penalty.penalized.any():
        regression, reduction = regression.reduced
    if reduction is not None:
        theta = np.asarray(reduction.narrowed(theta))

    # Targets that the penalty joins make up one problem, and share a row of `scaled_theta`.
    n_problems = len(lams) // regression.targets_per_problem
    scaled_theta = np.asarray(regression.scaling.to_scaled(theta)).reshape(n_problems, -1)
    depends_on_lam_alone = regression.family.quadratic and regression.penalty.traits.ridge

    rows = []
    by_lam: dict[float, np.ndarray] = {}
    for target in range(n_problems)[targets]:
        lam = float(lams[target] / regression.moments.weight)
        if depends_on_lam_alone and lam in by_lam:
            rows.append(by_lam[lam])
            continue

        problem = regression.scaled(target)
        entries = active_entries(problem, scaled_theta[target], lam)
        shares = np.zeros(problem.size)
        curvature = None
        if unique and _each_counts_one(problem, lam):
            shares[entries] = 1
        elif insist or _is_affordable(regression, len(entries), lam):
            curvature = CurvatureAtFit.of(problem, scaled_theta[target], lam)
            shares[entries] = curvature.degrees_of_freedom()
        else:
            return None

        if bands is None:
            by_lam[lam] = shares.reshape(regression.targets_per_problem, -1).sum(1, keepdims=True)
        else:
            over_classes = shares.reshape(-1, problem.width).sum(0)
            slopes = _shares_of_columns(over_classes, reduction, problem, lam, curvature)
            by_lam[lam] = _by_band(over_classes[0], slopes, bands)
        rows.append(by_lam[lam])
    return np.concatenate(rows)


def _each_counts_one(problem: ScaledProblem, lam: float) -> bool:
    """Return whether P is 0, so that every active coefficient has a share of 1.

    Several classes are excluded, since a shift of all of them together is no degree of freedom.
    """
    piecewise_linear = problem.penalty.traits.elastic and not problem.penalty.l2.any()
    return (not lam or piecewise_linear) and problem.family.n_outputs == 1


def _is_affordable(regression: Regression, size: int, lam: float) -> bool:
    """Return whether to build the Hessian of `size` active coefficients, even without `insist`."""
    if lam and regression.penalty.traits.known_by_prox:
        return False  # The Hessian of such a penalty is not known.

    # Cox's Hessian makes each column dense, which the fit to a sparse X need not do.
    plan = regression.plan
    makes_x_dense = regression.family.couples_rows and plan.shape.stored is not None
    if makes_x_dense and size * (plan.shape.rows or 0) > _MAX_DENSE_CELLS:
        return False

    return size <= _CHEAP_COEFFICIENTS or (size <= SQUARE_LIMIT and plan.gram)


def _by_band(intercept_share: float, slope_shares: np.ndarray, bands: Grouping) -> np.ndarray:
    """Return one row of the result, of shape (1, 1 + bands)."""
    return np.append(intercept_share, bands.sums(slope_shares))[None]


def _shares_of_columns(
    shares: np.ndarray,
    reduction: RowSpan | LiveColumns | None,
    problem: ScaledProblem,
    lam: float,
    curvature: CurvatureAtFit | None,
) -> np.ndarray:
    """Return the shares of the columns of X, from those of the intercept and the fitted columns."""
    if reduction is None:
        return shares[1:]
    if not isinstance(reduction, RowSpan):
        return reduction.expand(shares)[1:]

    # Each fitted column is a linear combination of the columns of X (`newton/row_span.py`), and the
    # combinations are orthonormal. The intercept, which comes first, involves none of the columns.
    no_columns = np.zeros_like(reduction.lift[:1])
    combinations = np.vstack([no_columns, reduction.lift * reduction.metric**0.5])

    # Scaled by the root of P, (H + P)^-1 H is the symmetric I - R R', with R = P^(1/2) basis. So a
    # column of X that has the weights m in the combinations has the share m'm - (R'm)'(R'm).
    assert curvature is not None
    penalty_roots = np.sqrt(lam * problem.penalty.l2[curvature.entries])
    root = penalty_roots[:, None] * curvature.basis
    class_of_entry, column_of_entry = np.divmod(curvature.entries, problem.width)

    slopes = np.zeros_like(combinations[0])
    for each_class in np.unique(class_of_entry):
        in_class = class_of_entry == each_class
        weights = combinations[column_of_entry[in_class]]
        removed_by_penalty = (matmul(root[in_class].T, weights) ** 2).sum(0)
        slopes += (weights**2).sum(0) - removed_by_penalty

    # That formula knows nothing of flat directions, so the shares are scaled to the known total.
    return np.asarray(slopes * shares[1:].sum() / (slopes.sum() or 1))


def with_bands_per_target(
    regression: Regression, theta: np.ndarray, lams: np.ndarray, bands: Grouping
) -> np.ndarray | None:
    """Return `degrees_of_freedom` by band, where `lams` has the shape (targets, bands).

    Each target then has a Hessian of its own. The result is None if they would take too long.
    """
    m = regression.moments.n_rows
    n = regression.penalty.size
    use_gram = regression.plan.gram and n < _CHEAP_COEFFICIENTS
    too_long = not use_gram and len(lams) * m * n * min(m, n) > _MAX_MULTIPLICATIONS
    if regression.family.quadratic and too_long:
        return None

    rows = []
    for target, factors in enumerate(lams[:, bands.member_of]):
        row = _ridge_from_gram(regression, factors, bands) if use_gram else None
        if row is None:
            # The bands' lams become the penalty's factors, so lam is 1, or 0 if they are all 0.
            row = degrees_of_freedom(
                regression.with_factors(factors),
                theta,
                np.full(len(lams), float(factors.any())),
                bands,
                unique=False,
                insist=False,
                targets=slice(target, target + 1),
            )
        if row is None:
            return None
        rows.append(row)
    return np.concatenate(rows)


def _ridge_from_gram(
    regression: Regression, factors: np.ndarray, bands: Grouping
) -> np.ndarray | None:
    """Return one target's row for least squares, from a Cholesky factor of Z'WZ + P.

    `factors` holds each column's lam. The result is None if that factor is not accurate enough.
    """
    live = regression.scaling.live
    ridge = regression.scaled_penalty.l2 * np.append(0, factors) / regression.moments.weight

    # A constant column has a row of zeros in Z'WZ, and a 1 on the diagonal keeps that invertible.
    root, error_growth = cholesky_whitening(regression.gram.zz + np.diag(ridge + ~live))
    if not error_growth * regression.eps < MAX_SOLVE_ERROR:
        return None

    inverse_diagonal = dot(root, root)[:, 0]
    shares = np.asarray(live * (1 - ridge * inverse_diagonal))
    return _by_band(shares[0], shares[1:], bands)
