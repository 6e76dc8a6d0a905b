"""The Tweedie families, for counts and positive amounts. They include Poisson and gamma.

The mean is mu = exp(eta), and the variance is proportional to mu^power. Throughout this file,
a = 2 - power and b = 1 - power, so that a is from 0 to 1 and b is from -1 to 0.

    loss      = (mu^a - y^a) / a - y (mu^b - y^b) / b
    gradient  = mu^a - y mu^b
    curvature = a mu^a - b y mu^b

At the two ends of the range, the loss is the limit of that formula:

    Poisson (power 1, b = 0):  mu - y - y log(mu / y)
    gamma   (power 2, a = 0):  log(mu / y) + y / mu - 1

A power that is a float chooses among these in Python. A traced power needs one formula for all.
"""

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

_NAME_OF_POWER = {1.0: "poisson", 2.0: "gamma"}


def _mean_to_the(exponent: Parameter, eta: Array) -> Array | float:
    """Return mu^exponent. Poisson and gamma each have an exponent of 0, which saves an `exp`."""
    if isinstance(exponent, float):
        if exponent == 0:
            return 1.0
        if exponent == 1:
            return namespace(eta).exp(eta)
    return namespace(eta, exponent).exp(exponent * eta)


def _box_cox(exponent: Parameter, log_x: Array) -> Array:
    """Return the Box-Cox transform (x^exponent - 1) / exponent, which is log x at exponent 0."""
    if isinstance(exponent, float):
        if exponent == 0:
            return log_x
        return namespace(log_x).expm1(exponent * log_x) / exponent

    divisor = jnp.where(exponent == 0, 1, exponent)
    is_zero = exponent == 0
    # The second term of the series is 0 where it is used, but gives the derivative in the exponent.
    series = log_x + exponent * log_x * log_x / 2
    return jnp.where(is_zero, series, jnp.expm1(exponent * log_x) / divisor)


@documented(power="The power of the mean in the variance, from 1 to 2.")
@dataclass(frozen=True)
class Tweedie(BaseFamily):
    """Regression with a log link, for a y of 0 or more whose variance grows as mean^power.

    Power 1 is the same as `family="poisson"`, and power 2 as `family="gamma"`, which needs y above
    0. A power between them suits amounts that are often exactly 0, such as insurance claims.
    """

    power: Parameter = 1.5

    ratio_name = RELATIVITY

    def __post_init__(self) -> None:
        object.__setattr__(self, "power", as_parameter("power", self.power))
        if isinstance(self.power, float) and not 1 <= self.power <= 2:
            raise ValueError(
                f"Tweedie's power must be from 1 to 2, where the loss is convex; got {self.power}."
            )

    def _exponents(self) -> tuple[Parameter, Parameter]:
        """Return a and b."""
        return 2 - self.power, 1 - self.power

    def loss(self, eta: Array, y: Array) -> Array:
        xp = namespace(eta, y)
        a, b = self._exponents()

        # The loss is written in terms of log(mu / y), so that nothing large cancels at a large y.
        positive_y = xp.where(y > 0, y, 1)
        log_ratio = eta - xp.log(positive_y)
        loss = positive_y**a * (_box_cox(a, log_ratio) - _box_cox(b, log_ratio))
        return xp.where(y > 0, loss, self._loss_at_zero(eta, y))

    def _loss_at_zero(self, eta: Array, y: Array) -> Array | float:
        """Return the loss where y is 0, which is mu^a / a."""
        a, b = self._exponents()
        # Gamma allows no y of 0, so its value is unused. Adding 1 to its a avoids dividing by 0.
        loss = _mean_to_the(a, eta) / (a + (a == 0))
        if namespace(eta, y) is np:
            return loss

        # The terms in y vanish here, but autodiff needs their slopes. One of them, y log y for
        # Poisson, has the slope -inf. The most negative float stands in for that, since 0 * inf
        # would spoil every other derivative.
        zero_y = jnp.where(y > 0, 0, y)
        return loss - zero_y * _box_cox(b, eta) + zero_y * jnp.finfo(eta.dtype).min

    def gradient(self, eta: Array, y: Array) -> Array:
        return -y * _mean_to_the(1 - self.power, eta) + _mean_to_the(2 - self.power, eta)

    def hessian_diagonal(self, eta: Array, y: Array) -> Array:
        a, b = self._exponents()
        return -b * y * _mean_to_the(b, eta) + a * _mean_to_the(a, eta)

    def loss_and_gradient(self, eta: Array, y: Array) -> tuple[Array, Array]:
        """If the power is a float, the two share exponentials, which costs the loss some digits."""
        if not isinstance(self.power, float):
            return super().loss_and_gradient(eta, y)

        a, b = self._exponents()
        mu_a = _mean_to_the(a, eta)
        y_mu_b = y * _mean_to_the(b, eta)
        y_a = y**a
        gradient = -y_mu_b + mu_a
        if a != 0 and b != 0:
            return (mu_a - y_a) / a - (y_mu_b - y_a) / b, gradient

        # A y of 0 becomes 1 inside the log. Poisson's loss then multiplies that log by 0.
        log_ratio = eta - namespace(y).log(y + (y == 0))
        is_poisson = b == 0
        loss = gradient - y * log_ratio if is_poisson else log_ratio - gradient
        return loss, gradient

    def mean(self, eta: Array) -> Array:
        return namespace(eta).exp(eta)

    def link(self, mean: Array) -> Array:
        return namespace(mean).log(mean)

    def allows(self, y: Array) -> Array:
        is_finite = y < np.inf
        is_positive = y > 0
        is_allowed_zero = (y == 0) & (self.power < 2)
        in_range = is_finite & (is_positive | is_allowed_zero)
        return in_range & (self.power >= 1) & (self.power <= 2)

    @property
    def domain(self) -> str:
        return "above 0" if self.name == "gamma" else "0 or more"

    def traceable(self) -> tuple[str, ...]:
        """Poisson and gamma keep a static power, so that they compile their cheaper formulas."""
        return ("power",) if self.name == "tweedie" else ()

    def capped(self, eta: Array) -> Array:
        return capped_exponent(eta)

    @property
    def has_scale(self) -> bool:
        return self.name != "poisson"

    def y_sd(self, mean: np.ndarray) -> np.ndarray:
        return mean ** (float(self.power) / 2)

    def expected_y(self, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.exp(eta)

    def saturated_log_likelihood(
        self, y: np.ndarray, weights: np.ndarray, scale: np.ndarray
    ) -> np.ndarray:
        if self.name == "poisson":
            return weights * (xlogy(y, y) - y - gammaln(y + 1))
        if self.name == "gamma":
            return weights * (-(np.log(scale) + 1) / scale - gammaln(1 / scale) - np.log(y))

        # y is the sum of a Poisson number of gamma amounts. Its density is a series (Dunn and
        # Smyth, 2005), which is Wright's generalized Bessel function.
        a = 2 - float(self.power)
        minus_b = float(self.power) - 1
        gamma_shape = a / minus_b
        positive_y = np.where(y > 0, y, 1)
        argument = (positive_y / (minus_b * scale)) ** gamma_shape / (a * scale)
        log_series = log_wright_bessel(gamma_shape, 0, argument)
        log_density = log_series - np.log(positive_y) - positive_y**a / (a * minus_b * scale)
        # At a mean of 0, a y of 0 is certain, so its log-likelihood is 0.
        return weights * (y > 0) * log_density

    def saturated_log_likelihood_of_means(
        self, y: np.ndarray, weights: np.ndarray, scale: np.ndarray
    ) -> np.ndarray:
        unweighted = np.ones(1)
        if self.name == "poisson":
            # A rate times its exposure is a count.
            return self.saturated_log_likelihood(weights * y, unweighted, scale)
        return self.saturated_log_likelihood(y, unweighted, scale / weights)

    @property
    def name(self) -> str:
        if isinstance(self.power, float):
            return _NAME_OF_POWER.get(self.power, "tweedie")
        return "tweedie"

    def to_record(self) -> dict[str, object]:
        """The names poisson and gamma imply their powers."""
        return super().to_record() if self.name == "tweedie" else {}
