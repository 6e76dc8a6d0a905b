"""The relaxed lasso: a blend of each fit with the unpenalized fit on its support.

Hastie, Tibshirani and Tibshirani (2020), "Best subset, forward stepwise or lasso?".
"""

from dataclasses import replace

import numpy as np

from jaxreg.objective.status import Status
from jaxreg.paths.driver import PathDriver
from jaxreg.paths.optimum import restored
from jaxreg.paths.regression import Regression

BLENDS = np.array([1, 0.75, 0.5, 0.25, 0])  # the shares of the penalized fit, as in glmnet


def refits(regression: Regression, theta: np.ndarray) -> np.ndarray:
    """The unpenalized fits, for theta of shape (lams, targets or classes, n + 1).

    Where there is none, as when a support separates the classes, theta stands in for it.
    """
    penalty = regression.penalty if regression.penalty.bounded else regression.penalty.least_norm()
    plain = replace(regression, penalty=penalty, certified=True)
    scaled = np.array(plain.scaling.to_scaled(theta)).reshape(len(theta), plain.targets, -1)
    for target in range(plain.targets):
        problem, found, hopeless = (
            plain.scaled(target),
            dict[bytes, np.ndarray](),
            list[np.ndarray](),
        )
        for start in scaled[:, target]:
            support = (problem.inv_scale > 0) & ((start != 0) | (problem.columns == 0))
            key, slopes = support.tobytes(), np.count_nonzero(support & (problem.columns > 0))
            crowded = support.sum() >= problem.rows * max(plain.family.n_outputs - 1, 1)
            if not slopes or crowded or any(support[other].all() for other in hopeless):
                continue
            if key not in found:
                part = problem.restricted(np.flatnonzero(support))
                fit = PathDriver(part, np.zeros(1), start[None, support]).run()
                if fit.code[0] not in (Status.CONVERGED, Status.ILL_POSED):
                    hopeless.append(support)
                    continue
                found[key] = fit.theta[0]
            start[support] = found[key]
    return restored(plain, scaled.reshape(theta.shape))


def blended(theta: np.ndarray, unpenalized: np.ndarray) -> np.ndarray:
    """With each lam's blends in turn along the first axis."""
    shares = BLENDS[:, None, None]
    blends = shares * theta[:, None] + (1 - shares) * unpenalized[:, None]
    return blends.reshape(-1, *theta.shape[1:])
