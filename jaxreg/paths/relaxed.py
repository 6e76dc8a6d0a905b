"""The relaxed lasso, which blends each penalized fit with the unpenalized fit on its support.

The lasso both selects columns and shrinks their coefficients. A *refit* keeps the selection and
undoes the shrinking. With `relax=True`, cross-validation chooses both a lam and a share in

    theta = share * penalized fit + (1 - share) * refit.

See Hastie, Tibshirani and Tibshirani (2020), "Best subset, forward stepwise or lasso?".
"""

from dataclasses import replace

import numpy as np

from jaxreg.newton.methods import methods
from jaxreg.newton.problem import ScaledProblem
from jaxreg.objective.penalties.elastic import least_norm
from jaxreg.objective.status import RUNNING, SEPARABLE, Status
from jaxreg.paths.optimum import restored_in_place
from jaxreg.paths.regression import Regression
from jaxreg.paths.solver import Solver

# The shares of the penalized fit that are tried, as in glmnet.
BLENDS = np.array([1, 0.75, 0.5, 0.25, 0])


def blended(theta: np.ndarray, unpenalized: np.ndarray) -> np.ndarray:
    """Return all the blends of the fits and their refits.

    The arguments have shape (lams, targets or classes, n + 1). The first axis of the result has
    all the blends of the first lam, then all those of the second, and so on.
    """
    shares = BLENDS[:, None, None]
    blends = shares * theta[:, None] + (1 - shares) * unpenalized[:, None]
    return blends.reshape(-1, *theta.shape[1:])


def refits(regression: Regression, theta: np.ndarray) -> np.ndarray:
    """Return the refit of each fit in theta, which has shape (lams, targets or classes, n + 1).

    Where there is no refit, as when a support separates the classes, theta stands in for it.
    """
    # The refits are at lam = 0, where a penalty matters only for its bounds, or to settle ties.
    penalty = regression.penalty
    if not penalty.traits.bounded:
        penalty = least_norm(penalty)
    unpenalized = replace(regression, penalty=penalty, slack=1)

    scaled = np.array(unpenalized.scaling.to_scaled(theta))
    scaled = scaled.reshape(len(theta), unpenalized.targets, -1)
    for target in range(unpenalized.targets):
        _refit_in_place(unpenalized, unpenalized.scaled(target), scaled[:, target])
    return restored_in_place(unpenalized, scaled.reshape(theta.shape))


def _refit_in_place(regression: Regression, problem: ScaledProblem, theta: np.ndarray) -> None:
    """Replace each row of one target's standardized theta by its refit, if it has one."""
    support_at_lam = problem.live & ((theta != 0) | ~problem.is_slope)
    ranks = _ranks_to_refit(problem, support_at_lam)
    if not ranks:
        return

    supports = support_at_lam[ranks]
    refit = theta[ranks]
    code = _refit_as_one_batch(regression, problem, supports, refit)
    _refit_the_rest(regression, problem, supports, refit, code)

    converged = code == Status.CONVERGED
    for support, answer in zip(supports[converged], refit[converged], strict=True):
        has_this_support = (support_at_lam == support).all(1)
        theta[has_this_support] = answer


def _ranks_to_refit(problem: ScaledProblem, supports: np.ndarray) -> list[int]:
    """Return the position of the first lam with each distinct support that can be refitted.

    A support needs at least one slope, and fewer coefficients than would interpolate the rows.
    """
    values_per_row = max(problem.family.n_outputs - 1, 1)
    has_enough_rows = supports.sum(1) < problem.rows * values_per_row
    has_a_slope = (supports & problem.is_slope).any(1)

    first_rank: dict[bytes, int] = {}
    for rank in np.flatnonzero(has_enough_rows & has_a_slope).tolist():
        first_rank.setdefault(supports[rank].tobytes(), rank)
    return list(first_rank.values())


def _refit_as_one_batch(
    regression: Regression, problem: ScaledProblem, supports: np.ndarray, theta: np.ndarray
) -> np.ndarray:
    """Refit the rows of theta together and in place, if the supports are small. Return the codes.

    A row that this leaves in doubt is not changed, and has the code RUNNING.
    """
    used = np.flatnonzero(supports.any(0))
    batch = replace(problem, live=supports).restricted(used)

    # At lam 0, a batch would be denied a Hessian for each fit, in case of collinear columns. Here
    # such fits are redone alone, so this asks for the setting of several positive lams.
    setting = regression.setting(np.ones(2))
    if not setting.has_hessian_per_fit(batch):
        return np.full(len(supports), RUNNING)

    without_fallback = methods(batch, setting, len(supports))[:1]
    fits = Solver(without_fallback).solve(batch, theta[:, used])

    code = fits.code[:, 0]
    is_unique_optimum = (code == Status.CONVERGED) & ~fits.singular[:, 0]
    settled = is_unique_optimum | (code == SEPARABLE)
    theta[np.ix_(settled, used)] = fits.theta[settled]
    return np.where(settled, code, RUNNING)


def _refit_the_rest(
    regression: Regression,
    problem: ScaledProblem,
    supports: np.ndarray,
    theta: np.ndarray,
    code: np.ndarray,
) -> None:
    """Refit, one at a time, the rows of theta whose code is RUNNING. Update theta and the codes."""
    for row in np.flatnonzero(code == RUNNING):
        support = supports[row]

        # A superset of a separating set also separates. Other failures are treated likewise.
        failed_supports = supports[code > Status.CONVERGED]
        if any(support[failed].all() for failed in failed_supports):
            continue

        on_support = problem.restricted(np.flatnonzero(support))
        solver = Solver(methods(on_support, regression.setting(np.zeros(1)), batch=1))
        fit = solver.solve(on_support, theta[None, row, support])
        code[row] = fit.code.item()
        theta[row, support] = fit.theta[0]
