"""Limits for a new y from the ranks of held-out residuals, as in conformal prediction.

Each residual is divided by its standard deviation under `Noise`, so that rows of any mean and
precision are alike. A limit is then a prediction plus a quantile of those residuals, times the new
row's standard deviation. The quantile counts the new observation as one more independent unit, at
the far end (Lee, Barber and Willett, 2023, "Distribution-free inference with hierarchical data").
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import gammaincinv

from jaxreg.objective.families import BaseFamily

# The chances on one side whose limits are kept. They are part of the model file's format.
TAILS = np.r_[0.0005, 0.001, 0.0025, np.arange(1, 101) / 200]
# A tail such as (1 - 0.9) / 2 is a little under its decimal value.
_ROUNDING = 1e-9
# The candidates for `Noise.eta_variance` end where it is so many times an average row's own noise,
# since past that it no longer changes how the rows compare.
_LARGEST_SHARE = 10
_CANDIDATES = 12


class Noise(NamedTuple):
    """The variance of a residual, but for a common factor: V(mean) / precision + c slope^2.

    V is the family's variance function, and the slope is that of the mean in eta. The second term
    is the error of eta itself. It does not shrink with a row's exposure or precision, and so it
    is what matters for the largest rows.
    """

    family: BaseFamily
    eta_variance: np.ndarray | float  # c, for each target

    def sd(self, mean: np.ndarray, precision: np.ndarray) -> np.ndarray:
        own = self.family.y_sd(mean) / np.sqrt(precision)
        return np.asarray(np.hypot(own, np.sqrt(self.eta_variance) * _slope(self.family, mean)))

    @classmethod
    def fitted(
        cls,
        family: BaseFamily,
        mean: np.ndarray,
        y: np.ndarray,
        precision: np.ndarray,
        df_per_row: np.ndarray,
    ) -> Self:
        """The c under which normal residuals would be most likely, from held-out rows.

        The arrays have the shape (rows, targets), and `df_per_row` one entry for each target.
        c is at least what estimating so many coefficients implies.
        """
        own = cls(family, 0.0).sd(mean, precision)
        information = (_slope(family, mean) / own) ** 2
        squares = ((y - mean) / own) ** 2
        least = df_per_row / information.mean(0)
        most = np.maximum(least, _LARGEST_SHARE / information.mean(0))
        candidates = np.geomspace(least, most, _CANDIDATES)
        costs = [_profile_cost(squares, 1 + c * information) for c in candidates]
        best = np.argmin(np.nan_to_num(costs, nan=np.inf), 0)
        return cls(family, candidates[best, np.arange(len(best))])


def _slope(family: BaseFamily, mean: np.ndarray) -> np.ndarray | float:
    return mean if family.has_log_mean else 1.0


def _profile_cost(squares: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Minus twice the mean normal log-likelihood, at the best common factor of the variances."""
    return np.asarray(np.log((squares / variances).mean(0)) + np.log(variances).mean(0))


def limits(residuals: np.ndarray, weights: np.ndarray, units: int) -> np.ndarray:
    """One target's lower and upper limits at each of TAILS.

    The residuals come from so many independent units: rows, or groups of rows. A limit is
    infinite if they are too few for its tail.
    """
    order = residuals.argsort()
    padded = np.concatenate([[-np.inf], residuals[order], [np.inf]])
    new_unit = weights.sum() / units
    total = weights.sum() + new_unit

    def outside(weights: np.ndarray) -> np.ndarray:
        """How many residuals may lie at or beyond a limit. The new unit counts as one of them."""
        beyond = np.append(new_unit, new_unit + weights.cumsum())
        return beyond.searchsorted(total * (TAILS + _ROUNDING), "right")

    lower = padded[outside(weights[order])]
    upper = padded[-1 - outside(weights[order[::-1]])]
    return np.array([lower, upper])


def place_of(tail: float) -> int:
    """The place in TAILS of the nearest tail that is no larger, or -1."""
    return int(TAILS.searchsorted(tail + _ROUNDING, "right")) - 1


def gamma_limits(mean: np.ndarray, sd: np.ndarray, tail: float) -> np.ndarray:
    """The lower and upper limits of a gamma distribution with that mean and sd.

    A large count is nearly normal, where small ones are skewed. So the quantiles of the small
    counts' residuals put its lower limit too high, and these limits make up for that.
    """
    shape = (mean / sd) ** 2
    return np.array([gammaincinv(shape, chance) * mean / shape for chance in (tail, 1 - tail)])


def is_often_zero(mean: np.ndarray, sd: np.ndarray, tail: float) -> np.ndarray:
    """Whether a scaled Poisson distribution of that mean and sd puts more than the tail at 0."""
    return np.asarray(mean**2 < -np.log(tail) * sd**2)
