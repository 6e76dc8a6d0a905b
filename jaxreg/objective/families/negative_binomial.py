"""Counts that vary more than Poisson's."""

import math
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np
from jax.typing import DTypeLike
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

# From here on, four terms of Stirling's series are right to 1e-13.
_SERIES_START = 15.0
# The range that is searched for a dispersion. Counts that vary no more than Poisson's get the
# least, divided by their mean if that is above 1.
_LEAST_DISPERSION = 1e-6
_MOST_DISPERSION = 1e6
# Counts are taken for Poisson's if the dispersion adds less than this share to their variance.
_NEGLIGIBLE_SHARE = 1e-4


def _stirling_error(x: Array) -> Array:
    """log gamma(x) less Stirling's approximation. For a large x the difference would cancel."""
    xp = namespace(x)
    is_large = x > _SERIES_START
    inverse = 1 / xp.where(is_large, x, _SERIES_START)
    series = inverse / 12 - inverse**3 / 360 + inverse**5 / 1260 - inverse**7 / 1680

    small = xp.where(is_large, _SERIES_START, x)
    log_gamma = gammaln(small) if xp is np else jax.lax.lgamma(small)
    approximation = (small - 0.5) * xp.log(small) - small + math.log(2 * math.pi) / 2
    return xp.where(is_large, series, log_gamma - approximation)


@documented(
    dispersion="A number above 0. None has the fit calls estimate it by maximum likelihood."
)
@dataclass(frozen=True)
class NegativeBinomial(BaseFamily):
    """Counts with a log link and the variance mean + dispersion * mean^2."""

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

    def traceable(self) -> tuple[str, ...]:
        return ("dispersion",)

    def as_argument(self, dtype: DTypeLike) -> Self:
        if self.dispersion is None:
            raise ValueError(
                "Only the fit calls estimate a dispersion. Pass NegativeBinomial(dispersion)."
            )
        return super().as_argument(dtype)

    @property
    def name(self) -> str:
        return "negative_binomial"

    @property
    def domain(self) -> str:
        return "0 or more"

    @property
    def _alpha(self) -> Parameter:
        return 1.0 if self.dispersion is None else self.dispersion

    def allows(self, y: Array) -> Array:
        return (y >= 0) & (y < np.inf) & (self._alpha > 0)

    def loss(self, eta: Array, y: Array) -> Array:
        xp, alpha = namespace(eta, y), self._alpha
        spread = xp.log1p(alpha * xp.exp(eta)) - xp.log1p(alpha * y)
        positive = xp.where(y > 0, y, 1)
        if xp is np:
            return y * (np.log(positive) - eta) + (y + 1 / alpha) * spread
        # The same, in a form whose derivative by autodiff keeps its digits when y is large. The
        # slope of y log y at 0 is -inf. As for Poisson, the lowest number stands in.
        at_y = xp.where(y > 0, xp.log1p(1 / (alpha * positive)), np.finfo(eta.dtype).max)
        return y * (jax.nn.softplus(-eta - xp.log(alpha)) - at_y) + spread / alpha

    def gradient(self, eta: Array, y: Array) -> Array:
        mean = self.mean(eta)
        return (mean - y) / (1 + self._alpha * mean)

    def hessian_diagonal(self, eta: Array, y: Array) -> Array:
        mean = self.mean(eta)
        return mean * (1 + self._alpha * y) / (1 + self._alpha * mean) ** 2

    def mean(self, eta: Array) -> Array:
        return namespace(eta).exp(eta)

    def capped(self, eta: Array) -> Array:
        return capped_exponent(eta)

    def held_out_deviance(self, eta: Array, y: Array) -> Array:
        """-2 log-likelihood, measured from Poisson's saturated model.

        The family's own saturated model gets worse as the dispersion grows, so a deviance that is
        measured from it would favour the model that explains least.
        """
        alpha = namespace(eta, y).asarray(self._alpha, eta.dtype)
        size = 1 / alpha
        # The log-likelihood by which that saturated model falls short of Poisson's.
        shortfall = namespace(alpha).log1p(alpha * y) / 2
        shortfall += _stirling_error(size) - _stirling_error(size + y)
        return super().held_out_deviance(eta, y) + 2 * shortfall

    def link(self, mean: Array) -> Array:
        return namespace(mean).log(mean)

    def estimate_parameter(self, rows: FittedRows) -> float:
        """Return the dispersion of maximum likelihood, as the root of the likelihood's slope."""
        eta, y, weights = rows
        mean = np.exp(eta)
        # Digamma is costly, so it is evaluated once for each distinct count.
        counts, index = np.unique(y, return_inverse=True)
        weight_of_count = np.bincount(index, weights)

        def slope(log_dispersion: float) -> float:
            """Return the slope of the log-likelihood in the size, k = 1 / dispersion."""
            k = np.exp(-log_dispersion)
            by_count = digamma(counts + k) - digamma(k)
            by_row = (mean - y) / (mean + k) - np.log1p(mean / k)
            return (weight_of_count * by_count).sum() + (weights * by_row).sum()

        least = _LEAST_DISPERSION / max(np.average(y, weights=weights), 1)
        low, high = np.log([least, _MOST_DISPERSION])
        if slope(low) >= 0:
            return float(np.exp(low))
        if slope(high) <= 0:
            return float(np.exp(high))
        return float(np.exp(brentq(slope, low, high, xtol=1e-10)))

    def parameter_unit(self, value: float, y_mean: float) -> float:
        """What matters is the change in a row's variance, mean * (1 + dispersion * mean)."""
        return value + 0.1 / y_mean

    def parameter_is_at_limit(self, y_mean: float) -> bool:
        return bool(self._alpha * max(y_mean, 1) < _NEGLIGIBLE_SHARE)

    def y_sd(self, mean: np.ndarray) -> np.ndarray:
        return np.sqrt(mean * (1 + float(self._alpha) * mean))

    def expected_y(self, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.exp(eta)

    def saturated(self, y: np.ndarray, weights: np.ndarray, scale: np.ndarray) -> np.ndarray:
        k = 1 / float(self._alpha)
        ways = -betaln(k, y + 1) - np.log(y + k)
        return weights * (ways - k * np.log1p(y / k) + xlogy(y, y / (y + k)))

    def in_size(self, eta: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
        """The negative log-likelihood's derivatives in k = 1 / dispersion.

        They are the first, the second, and the mixed one with eta.
        """
        k, mean = 1 / float(self._alpha), np.exp(eta)
        miss = (y - mean) / (mean + k)
        first = digamma(k) - digamma(y + k) + np.log1p(mean / k) + miss
        second = polygamma(1, k) - polygamma(1, y + k) - (mean / k + miss) / (mean + k)
        return first, second, -miss * mean / (mean + k)
