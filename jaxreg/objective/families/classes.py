"""The log-loss, for two classes and for more."""

import operator
from dataclasses import dataclass

import jax
import numpy as np
from scipy.special import entr, gammaln

from jaxreg.linalg.arrays import Array, absolute, namespace
from jaxreg.linalg.logarithm import log1p_of_fraction
from jaxreg.objective.families.base import BaseFamily
from jaxreg.parameters import documented


def _odds(eta: Array) -> tuple[Array, Array, Array]:
    """The likelier label, -sign(eta), and the odds against that label, exp(-|eta|).

    Working from the smaller probability keeps its digits. abs is avoided, so that the derivative
    at 0 matches the side taken.
    """
    label = (eta > 0).astype(eta.dtype)
    sign = 1 - 2 * label
    return label, sign, namespace(eta).exp(sign * eta)


def _barrier(margin: Array) -> Array:
    """At a margin of 0, it equals the curvature of the log-loss."""
    return (1 / (2 + margin)) ** 2


@dataclass(frozen=True)
class Binomial(BaseFamily):
    lipschitz = 0.25
    ratio_name = "odds ratio"
    prediction_name = "probability"

    @property
    def domain(self) -> str:
        return "between 0 and 1"

    def allows(self, y: Array) -> Array:
        return (y >= 0) & (y <= 1)

    def loss_and_gradient(self, eta: Array, y: Array) -> tuple[Array, Array]:
        """log(1 + exp(eta)) - y eta, and sigmoid(eta) - y."""
        label, sign, odds = _odds(eta)
        miss = label - y
        return log1p_of_fraction(odds) + miss * eta, miss + sign * odds / (1 + odds)

    def loss(self, eta: Array, y: Array) -> Array:
        return self.loss_and_gradient(eta, y)[0]

    def gradient(self, eta: Array, y: Array) -> Array:
        return self.loss_and_gradient(eta, y)[1]

    def hessian_diagonal(self, eta: Array, y: Array) -> Array:
        # XLA shares the exponential with the loss, if it is written alike.
        odds = _odds(eta)[2] if isinstance(eta, jax.Array) else np.exp(-np.abs(eta))
        return odds / (1 + odds) ** 2

    def barrier(self, eta: Array) -> Array:
        return _barrier(absolute(eta))

    def mean(self, eta: Array) -> Array:
        label, sign, odds = _odds(eta)
        return label + sign * odds / (1 + odds)

    def link(self, mean: Array) -> Array:
        xp = namespace(mean)
        return xp.log(mean) - xp.log1p(-mean)

    def deviance(self, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
        return 2 * (np.asarray(self.loss(eta, y)) - entr(y) - entr(1 - y))

    def saturated(self, y: np.ndarray, weights: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """The weight of a proportion is its number of trials."""
        if not (y * (1 - y)).any():
            return np.zeros(y.shape)
        ways = gammaln(weights + 1) - gammaln(weights * y + 1) - gammaln(weights * (1 - y) + 1)
        return ways - weights * (entr(y) + entr(1 - y))


def _softmax(eta: Array) -> tuple[Array, Array, Array]:
    """The probabilities, how far each eta is below the largest, and the sum of exp(-that)."""
    xp, top = namespace(eta), eta.max(-1, keepdims=True)
    shifted = eta - (jax.lax.stop_gradient(top) if isinstance(top, jax.Array) else top)
    odds = xp.exp(shifted)
    total = odds.sum(-1, keepdims=True)
    return odds / total, shifted, total


@documented(classes="How many classes there are.")
@dataclass(frozen=True)
class Multinomial(BaseFamily):
    """Softmax regression over `classes` classes. theta has one column for each."""

    classes: int
    lipschitz = 0.5
    prediction_name = "probability"

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", operator.index(self.classes))
        if self.classes < 2:
            raise ValueError(f"Multinomial needs at least 2 classes; got {self.classes}.")

    @property
    def domain(self) -> str:
        return "a class number from 0 to classes - 1"

    @property
    def n_outputs(self) -> int:
        return self.classes

    def allows(self, y: Array) -> Array:
        return (y >= 0) & (abs(y.sum(-1, keepdims=True) - 1) < 1e-6)

    def loss_and_gradient(self, eta: Array, y: Array) -> tuple[Array, Array]:
        """-y log softmax(eta), and softmax(eta) - y."""
        p, shifted, total = _softmax(eta)
        return y * (namespace(eta).log(total) - shifted), p - y

    def loss(self, eta: Array, y: Array) -> Array:
        return self.loss_and_gradient(eta, y)[0]

    def gradient(self, eta: Array, y: Array) -> Array:
        return self.mean(eta) - y

    def hessian_diagonal(self, eta: Array, y: Array) -> Array:
        """p (1 - p). For the likeliest class, the sum of the others keeps the digits of 1 - p."""
        p = self.mean(eta)
        unlikely = p <= 0.5
        return p * namespace(p).where(unlikely, 1 - p, (p * unlikely).sum(-1, keepdims=True))

    def barrier(self, eta: Array) -> Array:
        """The likeliest class is held by the margins of all the others."""
        margin = eta.max(-1, keepdims=True) - eta
        others = _barrier(margin) * (margin > 0)
        return namespace(eta).where(margin > 0, others, others.sum(-1, keepdims=True))

    def coupling(self, eta: Array) -> Array:
        return self.mean(eta)

    def hvp(self, eta: Array, y: Array, change: Array) -> Array:
        p = self.mean(eta)
        return p * (change - (p * change).sum(-1, keepdims=True))

    def mean(self, eta: Array) -> Array:
        return _softmax(eta)[0]

    def link(self, mean: Array) -> Array:
        return namespace(mean).log(mean)
