"""Limits for a new y from the ranks of held-out residuals, as in conformal prediction.

    limit = prediction + (a quantile of the scaled held-out residuals) * sd

Each residual is scaled by its own sd under `Noise`, so that rows of any mean and precision are
alike, and the sd above is that of the new row. The quantile counts the new observation as one more
independent unit, at the far end (Lee, Barber and Willett, 2023, "Distribution-free inference with
hierarchical data").

A *tail* is the probability that y falls beyond one limit, so a 90% interval has tails of 0.05.
`workflows/selection/residuals.py` finds the quantiles for all of `TAILS` when a model is fitted,
and `model/intervals.py` applies them to new rows.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import gammaincinv

from jaxreg.objective.families import BaseFamily

# A model keeps its quantiles for these tails. They are part of the model file's format.
TAILS = np.r_[0.0005, 0.001, 0.0025, np.arange(1, 101) / 200]
# This is added before tails are compared, since (1 - 0.9) / 2, say, is a little under 0.05.
_TAIL_SLACK = 1e-9

# The search for `Noise.eta_variance` ends where its term is this many times an average row's own
# noise. Past that, it hardly changes how the rows compare.
_MAX_VARIANCE_RATIO = 10
# The search tries this many values, evenly spaced in the logarithm. This is a tuning choice.
_N_CANDIDATES = 12


class Noise(NamedTuple):
    """A model of a held-out residual's variance, up to a factor that all the rows share:

        V(mean) / precision + c (d mean / d eta)^2

    The first term is the noise in y. V is the family's variance function, and a row's precision
    comes from its weight or exposure. The second term is the error of the predicted eta. It does
    not shrink with the precision, and so it dominates in the most precise rows.
    """

    family: BaseFamily
    eta_variance: np.ndarray | float  # c, for each target

    def sd(self, mean: np.ndarray, precision: np.ndarray) -> np.ndarray:
        """Return the square root of that variance, for rows with these predicted means."""
        from_y = self.family.y_sd(mean) / np.sqrt(precision)
        from_eta = np.sqrt(self.eta_variance) * _mean_derivative(self.family, mean)
        return np.asarray(np.hypot(from_y, from_eta))

    @classmethod
    def fitted(
        cls,
        family: BaseFamily,
        mean: np.ndarray,
        y: np.ndarray,
        precision: np.ndarray,
        df_per_row: np.ndarray,
    ) -> Self:
        """Choose c from a grid, by the normal likelihood of the held-out residuals.

        The arrays have the shape (rows, targets). `df_per_row` has one entry for each target: its
        degrees of freedom over the number of rows.
        """
        # In units of y's own noise, a residual has the variance 1 + c * information.
        y_sd = cls(family, 0.0).sd(mean, precision)
        information = (_mean_derivative(family, mean) / y_sd) ** 2
        squared_residuals = ((y - mean) / y_sd) ** 2

        # Even if the model is right, estimating the coefficients gives eta an error, for which
        # c * information averages about `df_per_row`. So the grid starts there.
        mean_information = information.mean(0)
        smallest = df_per_row / mean_information
        largest = np.maximum(smallest, _MAX_VARIANCE_RATIO / mean_information)
        candidates = np.geomspace(smallest, largest, _N_CANDIDATES)

        costs = [_profile_cost(squared_residuals, 1 + c * information) for c in candidates]
        best = np.argmin(np.nan_to_num(costs, nan=np.inf), 0)
        targets = np.arange(len(best))
        return cls(family, candidates[best, targets])


def _mean_derivative(family: BaseFamily, mean: np.ndarray) -> np.ndarray | float:
    """Return d mean / d eta, for a log link or else the identity."""
    return mean if family.has_log_mean else 1.0


def _profile_cost(squares: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return -2 times the mean normal log-likelihood, up to a constant.

    The variances are known only up to a common factor, which is given its most likely value.
    """
    best_factor = (squares / variances).mean(0)
    return np.asarray(np.log(best_factor) + np.log(variances).mean(0))


def limits(residuals: np.ndarray, weights: np.ndarray, units: int) -> np.ndarray:
    """Return the lower and upper quantiles of one target's residuals, of shape (2, len(TAILS)).

    `units` is the number of independent rows, or groups of rows, that the residuals come from. A
    quantile is infinite if they are too few for its tail.
    """
    new_unit_weight = weights.sum() / units
    total_weight = weights.sum() + new_unit_weight

    def count_in_tails(from_outside_in: np.ndarray) -> np.ndarray:
        """Return how many of these weights fit in each tail, with the new unit as the first."""
        running = np.append(new_unit_weight, new_unit_weight + from_outside_in.cumsum())
        return running.searchsorted(total_weight * (TAILS + _TAIL_SLACK), "right")

    order = residuals.argsort()
    with_infinities = np.concatenate([[-np.inf], residuals[order], [np.inf]])
    lower = with_infinities[count_in_tails(weights[order])]
    upper = with_infinities[-1 - count_in_tails(weights[order[::-1]])]
    return np.array([lower, upper])


def tail_index(tail: float) -> int:
    """Return the index of the largest of TAILS that does not exceed `tail`, or -1 if all do."""
    return int(TAILS.searchsorted(tail + _TAIL_SLACK, "right")) - 1


def gamma_limits(mean: np.ndarray, sd: np.ndarray, tail: float) -> np.ndarray:
    """Return the lower and upper quantiles of a gamma distribution with this mean and sd.

    Small counts are skewed, while a large count is nearly normal. So quantiles that come from the
    residuals of small counts put a large count's lower limit too high. Widening the interval to
    these limits makes up for that.
    """
    shape = (mean / sd) ** 2
    lower = gammaincinv(shape, tail) * mean / shape
    upper = gammaincinv(shape, 1 - tail) * mean / shape
    return np.array([lower, upper])


def is_often_zero(mean: np.ndarray, sd: np.ndarray, tail: float) -> np.ndarray:
    """Return whether y is 0 with a probability above `tail`, so that its lower limit must be 0.

    y is taken to be a multiple of a Poisson count, for which P(0) = exp(-mean^2 / sd^2).
    """
    return np.asarray(mean**2 < -np.log(tail) * sd**2)
