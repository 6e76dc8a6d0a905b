"""The negative binomial family, for counts that vary more than Poisson's.

The mean is mu = exp(eta), and the variance is mu + alpha mu^2, where alpha is the dispersion.

    loss      = y log(y / mu) + (y + 1 / alpha) log((1 + alpha mu) / (1 + alpha y))
    gradient  = (mu - y) / (1 + alpha mu)
    curvature = mu (1 + alpha y) / (1 + alpha mu)^2

The likelihood is simpler in terms of k = 1 / alpha, which is called the size.
"""

import math
from dataclasses import dataclass

import jax
import numpy as np
from scipy.optimize import brentq
from scipy.special import betaln, digamma, gammaln, polygamma, xlogy

from jaxreg.linalg.arrays import Array, namespace
from jaxreg.objective.families.base import (
    RELATIVITY,
    BaseFamily,
    Estimation,
    FittedRows,
    Parameter,
    as_parameter,
    capped_exponent,
)
from jaxreg.parameters import documented

# Above this argument, four terms of Stirling's series are right to 1e-13.
_SERIES_START = 15.0
# The range that is searched for a dispersion. Counts that vary no more than Poisson's get the
# minimum, divided by their mean if that is above 1.
_MIN_DISPERSION = 1e-6
_MAX_DISPERSION = 1e6
# The search is on the log of the dispersion, so this is the relative accuracy of the estimate.
_SEARCH_TOLERANCE = 1e-10
# Counts are taken for Poisson's if the dispersion adds less than this share to their variance.
_NEGLIGIBLE_SHARE = 1e-4
# Near a dispersion of 0, a change counts as large if it adds this share to the variance. Without
# such a floor, a tiny dispersion would be found to needless digits. The value is a tuning choice.
_LARGE_SHARE = 0.1


def _stirling_error(x: Array) -> Array:
    """Return log gamma(x) minus Stirling's approximation to it.

    For a large x that difference would cancel, so the series for it is used instead.
    """
    xp = namespace(x)
    is_large = x > _SERIES_START
    inverse = 1 / xp.where(is_large, x, _SERIES_START)
    series = inverse / 12 - inverse**3 / 360 + inverse**5 / 1260 - inverse**7 / 1680

    small = xp.where(is_large, _SERIES_START, x)
    log_gamma = gammaln(small) if xp is np else jax.lax.lgamma(small)
    approximation = (small - 0.5) * xp.log(small) - small + math.log(2 * math.pi) / 2
    return xp.where(is_large, series, log_gamma - approximation)


@documented(
    dispersion="A number above 0. With None, the fit calls estimate it by maximum likelihood. The "
    "pure functions need a number."
)
@dataclass(frozen=True)
class NegativeBinomial(BaseFamily):
    """Regression with a log link, for counts that vary more than Poisson's.

    The variance of y is mean + dispersion * mean^2, so a dispersion near 0 gives Poisson
    regression. `family="negative_binomial"` is the same as `NegativeBinomial()`.
    """

    dispersion: Parameter | None = None

    ratio_name = RELATIVITY
    parameter_name = "dispersion"
    estimation = Estimation.AT_EACH_LAM

    def __post_init__(self) -> None:
        if self.dispersion is not None:
            object.__setattr__(self, "dispersion", as_parameter("dispersion", self.dispersion))
        if isinstance(self.dispersion, float) and not 0 < self.dispersion < np.inf:
            raise ValueError(
                f"dispersion must be positive and finite; got {self.dispersion}. "
                "For none, use family='poisson'."
            )

    @property
    def _alpha(self) -> Parameter:
        """The dispersion, or 1 until it has been estimated."""
        return 1.0 if self.dispersion is None else self.dispersion

    def loss(self, eta: Array, y: Array) -> Array:
        xp = namespace(eta, y)
        alpha = self._alpha
        log_ratio = xp.log1p(alpha * xp.exp(eta)) - xp.log1p(alpha * y)
        positive_y = xp.where(y > 0, y, 1)
        if xp is np:
            return y * (np.log(positive_y) - eta) + (y + 1 / alpha) * log_ratio

        # This equal form keeps the digits of its derivative by autodiff when y is large:
        #     y (log(1 + k / mu) - log(1 + k / y)) + k log_ratio
        # At y = 0 the second log is infinite. As in `Tweedie`, the largest float stands in for it.
        log_at_y = xp.where(y > 0, xp.log1p(1 / (alpha * positive_y)), np.finfo(eta.dtype).max)
        log_at_mean = jax.nn.softplus(-eta - xp.log(alpha))
        return y * (log_at_mean - log_at_y) + log_ratio / alpha

    def gradient(self, eta: Array, y: Array) -> Array:
        mean = self.mean(eta)
        return (mean - y) / (1 + self._alpha * mean)

    def hessian_diagonal(self, eta: Array, y: Array) -> Array:
        mean = self.mean(eta)
        return mean * (1 + self._alpha * y) / (1 + self._alpha * mean) ** 2

    def mean(self, eta: Array) -> Array:
        return namespace(eta).exp(eta)

    def link(self, mean: Array) -> Array:
        return namespace(mean).log(mean)

    def allows(self, y: Array) -> Array:
        return (y >= 0) & (y < np.inf) & (self._alpha > 0)

    @property
    def domain(self) -> str:
        return "0 or more"

    def traceable(self) -> tuple[str, ...]:
        return ("dispersion",)

    def capped(self, eta: Array) -> Array:
        return capped_exponent(eta)

    def held_out_deviance(self, eta: Array, y: Array) -> Array:
        """Return -2 log-likelihood, measured from Poisson's saturated model.

        The family's own saturated model gets worse as the dispersion grows, so a deviance that is
        measured from it would favour the model that explains least.
        """
        alpha = namespace(eta, y).asarray(self._alpha, eta.dtype)
        k = 1 / alpha
        # The log-likelihood by which the family's saturated model falls short of Poisson's.
        shortfall = namespace(alpha).log1p(alpha * y) / 2
        shortfall += _stirling_error(k) - _stirling_error(k + y)
        return super().held_out_deviance(eta, y) + 2 * shortfall

    def estimate_parameter(self, rows: FittedRows) -> float:
        """Return the dispersion of maximum likelihood, by Brent's method on the slope."""
        eta, y, weights = rows
        mean = np.exp(eta)
        # Digamma is costly, so it is evaluated once for each distinct count.
        counts, count_of_row = np.unique(y, return_inverse=True)
        weight_of_count = np.bincount(count_of_row, weights)

        def slope(log_dispersion: float) -> float:
            """Return the derivative of the log-likelihood in k."""
            k = np.exp(-log_dispersion)
            by_count = digamma(counts + k) - digamma(k)
            by_row = (mean - y) / (mean + k) - np.log1p(mean / k)
            return (weight_of_count * by_count).sum() + (weights * by_row).sum()

        min_dispersion = _MIN_DISPERSION / max(np.average(y, weights=weights), 1)
        low, high = np.log([min_dispersion, _MAX_DISPERSION])
        # k falls as the dispersion grows, so a positive slope asks for a smaller dispersion.
        if slope(low) >= 0:
            return float(np.exp(low))
        if slope(high) <= 0:
            return float(np.exp(high))
        return float(np.exp(brentq(slope, low, high, xtol=_SEARCH_TOLERANCE)))

    def parameter_unit(self, value: float, y_mean: float) -> float:
        """What matters is the change in a row's variance, mean * (1 + dispersion * mean)."""
        return value + _LARGE_SHARE / y_mean

    def parameter_is_at_limit(self, y_mean: float) -> bool:
        return bool(self._alpha * max(y_mean, 1) < _NEGLIGIBLE_SHARE)

    def y_sd(self, mean: np.ndarray) -> np.ndarray:
        return np.sqrt(mean * (1 + float(self._alpha) * mean))

    def expected_y(self, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.exp(eta)

    def saturated_log_likelihood(
        self, y: np.ndarray, weights: np.ndarray, scale: np.ndarray
    ) -> np.ndarray:
        k = 1 / float(self._alpha)
        # This is the log of the binomial coefficient (y + k - 1 choose y).
        log_choose = -betaln(k, y + 1) - np.log(y + k)
        return weights * (log_choose - k * np.log1p(y / k) + xlogy(y, y / (y + k)))

    def parameter_derivatives(self, eta: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return d/dk, d^2/dk^2 and d^2/(dk d eta) of each row's negative log-likelihood.

        Standard errors need these to allow for an estimated dispersion.
        """
        k = 1 / float(self._alpha)
        mean = np.exp(eta)
        residual = (y - mean) / (mean + k)

        first = digamma(k) - digamma(y + k) + np.log1p(mean / k) + residual
        second = polygamma(1, k) - polygamma(1, y + k) - (mean / k + residual) / (mean + k)
        mixed = -residual * mean / (mean + k)
        return first, second, mixed

    @property
    def name(self) -> str:
        return "negative_binomial"
