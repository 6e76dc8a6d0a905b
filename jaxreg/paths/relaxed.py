"""The relaxed lasso: a blend of each fit with the unpenalized fit on its support.

Hastie, Tibshirani and Tibshirani (2020), "Best subset, forward stepwise or lasso?".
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

BLENDS = np.array([1, 0.75, 0.5, 0.25, 0])  # the shares of the penalized fit, as in glmnet


def _refit_path(plain: Regression, problem: ScaledProblem, theta: np.ndarray) -> None:
    """In place. Small supports are one batch, and any that it leaves in doubt go on their own."""
    supports = problem.live & ((theta != 0) | ~problem.is_slope)
    room = supports.sum(1) < problem.rows * max(plain.family.n_outputs - 1, 1)
    places = np.flatnonzero(room & (supports & problem.is_slope).any(1))
    first = sorted({supports[at].tobytes(): at for at in places[::-1]}.values())
    if not first:
        return
    live, refit, used = supports[first], theta[first], np.flatnonzero(supports[first].any(0))
    code, together = np.full(len(first), RUNNING), plain.setting(np.ones(2))
    batch = replace(problem, live=live).restricted(used)
    if together.has_own_hessians(batch):
        found = Solver(methods(batch, together, len(first))[:1]).solve(batch, refit[:, used])
        sure = (found.code == SEPARABLE) | (found.code == Status.CONVERGED) & ~found.singular
        code = np.where(sure, found.code, RUNNING)[:, 0]
        refit[np.ix_(sure[:, 0], used)] = found.theta[sure[:, 0]]
    for at in np.flatnonzero(code == RUNNING):
        # A support that holds a hopeless one is hopeless too.
        if not any(live[at, hopeless].all() for hopeless in live[code > 0]):
            part = problem.restricted(np.flatnonzero(live[at]))
            solver = Solver(methods(part, plain.setting(np.zeros(1)), batch=1))
            found = solver.solve(part, refit[None, at, live[at]])
            code[at], refit[at, live[at]] = found.code.item(), found.theta[0]
    for support, answer in zip(live[code == 0], refit[code == 0], strict=True):
        theta[(supports == support).all(1)] = answer


def refits(regression: Regression, theta: np.ndarray) -> np.ndarray:
    """The unpenalized fits, for theta of shape (lams, targets or classes, n + 1).

    Where there is none, as when a support separates the classes, theta stands in for it.
    """
    penalty = regression.penalty
    plain = replace(
        regression, penalty=penalty if penalty.traits.bounded else least_norm(penalty), slack=1
    )
    scaled = np.array(plain.scaling.to_scaled(theta)).reshape(len(theta), plain.targets, -1)
    for target in range(plain.targets):
        _refit_path(plain, plain.scaled(target), scaled[:, target])
    return restored_in_place(plain, scaled.reshape(theta.shape))


def blended(theta: np.ndarray, unpenalized: np.ndarray) -> np.ndarray:
    """With each lam's blends in turn along the first axis."""
    shares = BLENDS[:, None, None]
    blends = shares * theta[:, None] + (1 - shares) * unpenalized[:, None]
    return blends.reshape(-1, *theta.shape[1:])
