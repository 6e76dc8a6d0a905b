"""Counts and positive amounts, with a log link."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from scipy.special import gammaln, log_wright_bessel, xlogy

from jaxreg.linalg.arrays import Array, namespace
from jaxreg.objective.families.base import (
    RELATIVITY,
    BaseFamily,
    Parameter,
    as_parameter,
    capped_exponent,
)
from jaxreg.parameters import documented

_NAMES = {1.0: "poisson", 2.0: "gamma"}


def _exp(rate: Parameter, eta: Array) -> Array | float:
    """exp(rate * eta). For Poisson and gamma one rate is 0, which saves an exponential."""
    if isinstance(rate, float) and rate in (0, 1):
        return namespace(eta).exp(eta) if rate else 1.0
    return namespace(eta, rate).exp(rate * eta)


def _box_cox(rate: Parameter, x: Array) -> Array:
    """(exp(rate * x) - 1) / rate, which is x at rate 0."""
    if isinstance(rate, float):
        return namespace(x).expm1(rate * x) / rate if rate else x
    safe = jnp.where(rate == 0, 1, rate)
    return jnp.where(rate == 0, x + rate * x * x / 2, jnp.expm1(rate * x) / safe)


@documented(power="That of the mean in the variance, from 1 to 2.")
@dataclass(frozen=True)
class Tweedie(BaseFamily):
    """Variance mean^power with a log link. Power 1 is Poisson and power 2 is gamma."""

    power: Parameter = 1.5
    ratio_name = RELATIVITY

    def __post_init__(self) -> None:
        object.__setattr__(self, "power", as_parameter("power", self.power))
        if isinstance(self.power, float) and not 1 <= self.power <= 2:
            raise ValueError(
                f"Tweedie's power must be from 1 to 2, where the loss is convex; got {self.power}."
            )

    def traceable(self) -> tuple[str, ...]:
        """Poisson and gamma compile their own, cheaper formulas."""
        return ("power",) if self.name == "tweedie" else ()

    @property
    def name(self) -> str:
        return _NAMES.get(self.power, "tweedie") if isinstance(self.power, float) else "tweedie"

    def to_record(self) -> dict[str, object]:
        """The names poisson and gamma imply their powers."""
        return super().to_record() if self.name == "tweedie" else {}

    @property
    def domain(self) -> str:
        return "above 0" if self.name == "gamma" else "0 or more"

    def allows(self, y: Array) -> Array:
        in_range = (y < np.inf) & ((y > 0) | (y == 0) & (self.power < 2))
        return in_range & (self.power >= 1) & (self.power <= 2)

    def loss(self, eta: Array, y: Array) -> Array:
        # In terms of log(mean / y), so that nothing large cancels when y is large.
        xp, a, b = namespace(eta, y), 2 - self.power, 1 - self.power
        positive = xp.where(y > 0, y, 1)
        gap = eta - xp.log(positive)
        loss = positive**a * (_box_cox(a, gap) - _box_cox(b, gap))
        return xp.where(y > 0, loss, self._loss_at_zero(eta, y))

    def _loss_at_zero(self, eta: Array, y: Array) -> Array | float:
        """mean^a / a, and for autodiff the terms in y, which vanish here but have a slope.

        One of them, y log y for Poisson, has the slope -inf. The most negative number stands in
        for that, since 0 * inf would spoil every other derivative.
        """
        a, b = 2 - self.power, 1 - self.power
        value = _exp(a, eta) / (a + (a == 0))
        if namespace(eta, y) is np:
            return value
        zero = jnp.where(y > 0, 0, y)
        return value - zero * _box_cox(b, eta) + zero * jnp.finfo(eta.dtype).min

    def loss_and_gradient(self, eta: Array, y: Array) -> tuple[Array, Array]:
        """From one exponential for each power, at the price of the loss's last digits."""
        if not isinstance(self.power, float):
            return super().loss_and_gradient(eta, y)
        a, b = 2 - self.power, 1 - self.power
        up, down, level = _exp(a, eta), y * _exp(b, eta), y**a
        gradient = -down + up
        if a and b:
            return (up - level) / a - (down - level) / b, gradient
        gap = eta - namespace(y).log(y + (y == 0))
        return (gradient - y * gap if a else gap - gradient), gradient

    def gradient(self, eta: Array, y: Array) -> Array:
        return -y * _exp(1 - self.power, eta) + _exp(2 - self.power, eta)

    def hessian_diagonal(self, eta: Array, y: Array) -> Array:
        a, b = 2 - self.power, 1 - self.power
        return -b * y * _exp(b, eta) + a * _exp(a, eta)

    def mean(self, eta: Array) -> Array:
        return namespace(eta).exp(eta)

    def capped(self, eta: Array) -> Array:
        return capped_exponent(eta)

    def link(self, mean: Array) -> Array:
        return namespace(mean).log(mean)

    @property
    def has_scale(self) -> bool:
        return self.name != "poisson"

    def y_sd(self, mean: np.ndarray) -> np.ndarray:
        return mean ** (float(self.power) / 2)

    def expected_y(self, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.exp(eta)

    def saturated_mean(self, y: np.ndarray, weights: np.ndarray, scale: np.ndarray) -> np.ndarray:
        if self.name == "poisson":  # a rate times its exposure is a count
            return self.saturated(weights * y, np.ones(1), scale)
        return self.saturated(y, np.ones(1), scale / weights)

    def saturated(self, y: np.ndarray, weights: np.ndarray, scale: np.ndarray) -> np.ndarray:
        if self.name == "poisson":
            return weights * (xlogy(y, y) - y - gammaln(y + 1))
        if self.name == "gamma":
            return weights * (-(np.log(scale) + 1) / scale - gammaln(1 / scale) - np.log(y))
        # A Poisson number of gamma amounts (Dunn and Smyth, 2005).
        a, b, positive = 2 - float(self.power), float(self.power) - 1, np.where(y > 0, y, 1)
        series = log_wright_bessel(a / b, 0, (positive / (b * scale)) ** (a / b) / (a * scale))
        return weights * (y > 0) * (series - np.log(positive) - positive**a / (a * b * scale))
