"""The log-loss, for two classes (`Binomial`) and for more (`Multinomial`).

Binomial, with p = sigmoid(eta) and y from 0 to 1:

    loss      = log(1 + exp(eta)) - y eta
    gradient  = p - y
    curvature = p (1 - p)

Multinomial, with p = softmax(eta) and y one-hot, both along the last axis:

    loss      = -y log p, with one term for each class
    gradient  = p - y
    Hessian   = diag(p) - p p'

Computed as written, exp(eta) would overflow, and 1 - p would lose its digits near p = 1. So the
code works with odds relative to the likeliest class, which are at most 1.
"""

import operator
from dataclasses import dataclass

import jax
import numpy as np
from scipy.special import entr, gammaln

from jaxreg.linalg.arrays import Array, absolute, namespace
from jaxreg.linalg.logarithm import log1p_of_fraction
from jaxreg.objective.families.base import BaseFamily
from jaxreg.parameters import documented

# A row of class proportions must add up to 1 within this, which allows for float32's rounding.
_SUM_TOLERANCE = 1e-6


def _odds_against_likelier(eta: Array) -> tuple[Array, Array, Array]:
    """Return the likelier label (0 or 1), a sign, and the odds against that label, exp(-|eta|).

    The sign is -1 where eta > 0, and else 1, so that p = label + sign * odds / (1 + odds). `abs` is
    avoided so that, at eta = 0, autodiff takes the same side as the label does.
    """
    label = (eta > 0).astype(eta.dtype)
    sign = 1 - 2 * label
    odds = namespace(eta).exp(sign * eta)
    return label, sign, odds


def _barrier(margin: Array) -> Array:
    """Return about 1 / margin^2. The 2 makes it 1/4, the log-loss's curvature, at a margin of 0."""
    return (1 / (2 + margin)) ** 2


@dataclass(frozen=True)
class Binomial(BaseFamily):
    """Logistic regression. y is 0 or 1, or a proportion whose weight is its number of trials."""

    lipschitz = 0.25
    ratio_name = "odds ratio"
    prediction_name = "probability"

    def loss_and_gradient(self, eta: Array, y: Array) -> tuple[Array, Array]:
        label, sign, odds = _odds_against_likelier(eta)
        label_error = label - y
        # log(1 + exp(eta)) = log(1 + odds) + label * eta.
        loss = log1p_of_fraction(odds) + label_error * eta
        gradient = label_error + sign * odds / (1 + odds)
        return loss, gradient

    def loss(self, eta: Array, y: Array) -> Array:
        loss, _ = self.loss_and_gradient(eta, y)
        return loss

    def gradient(self, eta: Array, y: Array) -> Array:
        _, gradient = self.loss_and_gradient(eta, y)
        return gradient

    def hessian_diagonal(self, eta: Array, y: Array) -> Array:
        if isinstance(eta, jax.Array):
            # XLA shares the exponential with the loss only if both are written alike.
            _, _, odds = _odds_against_likelier(eta)
        else:
            odds = np.exp(-np.abs(eta))
        return odds / (1 + odds) ** 2

    def mean(self, eta: Array) -> Array:
        label, sign, odds = _odds_against_likelier(eta)
        return label + sign * odds / (1 + odds)

    def link(self, mean: Array) -> Array:
        xp = namespace(mean)
        return xp.log(mean) - xp.log1p(-mean)

    def allows(self, y: Array) -> Array:
        return (y >= 0) & (y <= 1)

    @property
    def domain(self) -> str:
        return "between 0 and 1"

    def barrier(self, eta: Array) -> Array:
        return _barrier(absolute(eta))

    def deviance(self, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
        """A perfect fit to a proportion still has a loss, the entropy of y, which is taken off."""
        return 2 * (np.asarray(self.loss(eta, y)) - entr(y) - entr(1 - y))

    def saturated_log_likelihood(
        self, y: np.ndarray, weights: np.ndarray, scale: np.ndarray
    ) -> np.ndarray:
        """The weight of a proportion is its number of trials."""
        has_proportions = (y * (1 - y)).any()
        if not has_proportions:
            return np.zeros(y.shape)

        successes = weights * y
        failures = weights * (1 - y)
        log_choose = gammaln(weights + 1) - gammaln(successes + 1) - gammaln(failures + 1)
        return log_choose - weights * (entr(y) + entr(1 - y))


def _softmax(eta: Array) -> tuple[Array, Array, Array]:
    """Return the probabilities, shifted = eta - max(eta), and the sum of exp(shifted)."""
    largest = eta.max(-1, keepdims=True)
    if isinstance(largest, jax.Array):
        # The shift cancels from the probabilities, so it needs no derivative.
        largest = jax.lax.stop_gradient(largest)

    shifted = eta - largest
    odds = namespace(eta).exp(shifted)
    total = odds.sum(-1, keepdims=True)
    return odds / total, shifted, total


@documented(classes="The number of classes, which is 2 or more.")
@dataclass(frozen=True)
class Multinomial(BaseFamily):
    """Softmax regression, for a y that is one of several classes.

    theta has one column for each class. The predicted probabilities are softmax(eta), and a row's
    loss is minus the log of the probability of its own class.

    `family="multinomial"` counts the classes in y. Use this class where they cannot be counted, as
    when y is traced under `jax.jit`.
    """

    classes: int

    lipschitz = 0.5
    prediction_name = "probability"

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", operator.index(self.classes))
        if self.classes < 2:
            raise ValueError(f"Multinomial needs at least 2 classes; got {self.classes}.")

    def loss_and_gradient(self, eta: Array, y: Array) -> tuple[Array, Array]:
        p, shifted, total = _softmax(eta)
        loss = y * (namespace(eta).log(total) - shifted)
        return loss, p - y

    def loss(self, eta: Array, y: Array) -> Array:
        loss, _ = self.loss_and_gradient(eta, y)
        return loss

    def gradient(self, eta: Array, y: Array) -> Array:
        return self.mean(eta) - y

    def hessian_diagonal(self, eta: Array, y: Array) -> Array:
        p = self.mean(eta)
        # For a class with p near 1, the sum of the other classes keeps the digits of 1 - p.
        unlikely = p <= 0.5
        complement = namespace(p).where(unlikely, 1 - p, (p * unlikely).sum(-1, keepdims=True))
        return p * complement

    def coupling(self, eta: Array) -> Array:
        return self.mean(eta)

    def hvp(self, eta: Array, y: Array, change: Array) -> Array:
        p = self.mean(eta)
        mean_change = (p * change).sum(-1, keepdims=True)
        return p * (change - mean_change)

    def mean(self, eta: Array) -> Array:
        p, _, _ = _softmax(eta)
        return p

    def link(self, mean: Array) -> Array:
        return namespace(mean).log(mean)

    def allows(self, y: Array) -> Array:
        """The user's class numbers have become one-hot rows by the time they get here."""
        return (y >= 0) & (abs(y.sum(-1, keepdims=True) - 1) < _SUM_TOLERANCE)

    @property
    def domain(self) -> str:
        return "a class number from 0 to classes - 1"

    @property
    def n_outputs(self) -> int:
        return self.classes

    def barrier(self, eta: Array) -> Array:
        """Moving the likeliest class changes every margin, so it gets the sum of all barriers."""
        margin = eta.max(-1, keepdims=True) - eta
        of_others = _barrier(margin) * (margin > 0)
        return namespace(eta).where(margin > 0, of_others, of_others.sum(-1, keepdims=True))
