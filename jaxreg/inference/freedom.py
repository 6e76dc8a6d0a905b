"""Effective degrees of freedom: how closely the fitted values follow y (Efron, 1986).

That is the trace of (H + P)^-1 H on the active set, where H and P are the Hessians of the loss and
of the penalty. For the lasso it is the size of the support (Zou, Hastie and Tibshirani, 2007).
"""

import numpy as np

from jaxreg.inference.at_fit import CurvatureAtFit, active_entries
from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.newton.problem import ScaledProblem
from jaxreg.paths.regression import Regression

_CHEAP = 1024  # coefficients whose Hessian is factored even where the fit itself needed none
_DENSE_CELLS = 2**24  # of a sparse X that may be made dense for this, which takes about a second


def degrees_of_freedom(
    regression: Regression, theta: np.ndarray, lams: np.ndarray, *, unique: bool, insist: bool
) -> np.ndarray | None:
    """For each target, given its lam. None if it would take far longer than the fit, unless told.

    `unique` says that the columns are known not to be collinear.
    """
    if regression.penalty.penalized.any():
        regression, span = regression.reduced
        theta = theta if span is None else np.asarray(span.narrowed(theta))
    joined, found = regression.joined, []
    scaled = np.asarray(regression.scaling.to_scaled(theta)).reshape(len(lams) // joined, -1)
    same_hessian = regression.family.quadratic and regression.penalty.traits.ridge
    by_lam: dict[float, np.ndarray] = {}
    for target, own in enumerate(scaled):
        lam = float(lams[target] / regression.moments.weight)
        if lam not in by_lam or not same_hessian:
            problem = regression.scaled(target)
            entries, shares = active_entries(problem, own, lam), np.zeros(problem.size)
            if unique and _each_counts_one(problem, lam):
                shares[entries] = 1
            elif insist or _is_affordable(regression, len(entries), lam):
                shares[entries] = CurvatureAtFit.of(problem, own, lam).degrees_of_freedom()
            else:
                return None
            by_lam[lam] = shares.reshape(joined, -1).sum(1)
        found.append(by_lam[lam])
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
