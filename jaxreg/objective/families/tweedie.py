"""Counts and positive amounts, with a log link."""

from dataclasses import dataclass

import numpy as np

from jaxreg.linalg.arrays import Array, namespace
from jaxreg.objective.families.base import BaseFamily


def _exp(rate: float, eta: Array) -> Array | float:
    """exp(rate * eta). For Poisson and gamma one rate is 0, which saves an exponential."""
    return namespace(eta).exp(eta if rate == 1 else rate * eta) if rate else 1.0


@dataclass(frozen=True)
class Tweedie(BaseFamily):
    """Variance mean^power with a log link. Power 1 is Poisson and power 2 is gamma."""

    power: float = 1.5

    def __post_init__(self) -> None:
        object.__setattr__(self, "power", float(self.power))
        if not 1 <= self.power <= 2:
            raise ValueError(
                f"Tweedie's power must be from 1 to 2, where the loss is convex; got {self.power}."
            )

    @property
    def name(self) -> str:
        return {1.0: "poisson", 2.0: "gamma"}.get(self.power, "tweedie")

    @property
    def domain(self) -> str:
        return "above 0" if self.power == 2 else "0 or more"

    def allows(self, y: Array) -> Array:
        return (y > 0 if self.power == 2 else y >= 0) & (y < np.inf)

    def loss(self, eta: Array, y: Array) -> Array:
        # In terms of log(mean / y), so that nothing large cancels when y is large.
        xp, a, b = namespace(eta, y), 2 - self.power, 1 - self.power
        positive = xp.where(y > 0, y, 1)
        gap = eta - xp.log(positive)
        rise, fall = (xp.expm1(c * gap) / c if c else gap for c in (a, b))
        return xp.where(y > 0, positive**a * (rise - fall), _exp(a, eta) / (a or 1))

    def loss_and_gradient(self, eta: Array, y: Array) -> tuple[Array, Array]:
        """From one exponential for each power, at the price of the loss's last digits."""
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

    def link(self, mean: Array) -> Array:
        return namespace(mean).log(mean)
