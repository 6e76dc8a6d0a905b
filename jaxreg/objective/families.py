"""Losses as functions of the linear predictor eta. Each is half the unit deviance."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.objective.numerics import Array


class BaseFamily:
    """What solvers ask of a family. Methods act elementwise; classes lie on the last axis."""

    name: ClassVar[str]
    domain: ClassVar[str] = "finite"
    quadratic: ClassVar[bool] = False  # the curvature is 1 everywhere
    location: ClassVar[bool] = False  # the loss depends on eta - y alone
    flat: ClassVar[bool] = False  # the curvature may vanish, so Newton steps need damping
    steepest: ClassVar[float | None] = None  # a bound on the curvature, if there is one

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    @property
    def width(self) -> int:
        """How many linear predictors one row's loss couples."""
        return 1

    def loss(self, eta: Array, y: Array) -> Array:
        raise NotImplementedError

    def slope(self, eta: Array, y: Array) -> Array:
        """d loss / d eta."""
        raise NotImplementedError

    def curvature(self, eta: Array, y: Array) -> Array:
        """The diagonal of d^2 loss / d eta^2."""
        raise NotImplementedError

    def bend(self, eta: Array, y: Array, change: Array) -> Array:
        """The change in `slope` for a small change in eta."""
        return self.curvature(eta, y) * change

    def mean(self, eta: Array) -> Array:
        return eta

    def link(self, mean: Array) -> Array:
        """The eta that predicts `mean`: where solvers start the intercept."""
        return mean

    def unit(self, sd: Array) -> Array:
        """A change in eta that counts as large, given the sd of y."""
        return jnp.ones_like(sd)

    def allows(self, y: Array) -> Array:
        return abs(y) < np.inf


@dataclass(frozen=True)
class Gaussian(BaseFamily):
    name = "gaussian"
    quadratic = location = True
    steepest = 1.0

    def loss(self, eta: Array, y: Array) -> Array:
        return (eta - y) ** 2 / 2

    def slope(self, eta: Array, y: Array) -> Array:
        return eta - y

    def curvature(self, eta: Array, y: Array) -> Array:
        return jnp.ones_like(eta)

    def unit(self, sd: Array) -> Array:
        return sd


@dataclass(frozen=True)
class Huber(BaseFamily):
    """Squared error up to `delta`, in the units of y, and linear beyond it."""

    delta: float = 1.0
    name = "huber"
    location = flat = True
    steepest = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "delta", float(self.delta))
        if not 0 < self.delta < np.inf:
            raise ValueError(f"Huber's delta must be positive and finite; got {self.delta}.")

    def loss(self, eta: Array, y: Array) -> Array:
        slope = self.slope(eta, y)
        return slope * (eta - y - slope / 2)

    def slope(self, eta: Array, y: Array) -> Array:
        return jnp.clip(eta - y, -self.delta, self.delta)

    def curvature(self, eta: Array, y: Array) -> Array:
        return (abs(eta - y) <= self.delta).astype(eta.dtype)

    def unit(self, sd: Array) -> Array:
        return jnp.minimum(sd, self.delta)


def _odds(eta: Array) -> Array:
    """exp(-|eta|), written without abs so that its derivative at 0 matches the branch taken."""
    return jnp.exp(jnp.where(eta > 0, -eta, eta))


@dataclass(frozen=True)
class Binomial(BaseFamily):
    name = "binomial"
    domain = "between 0 and 1"
    steepest = 0.25

    def loss(self, eta: Array, y: Array) -> Array:
        return jnp.log1p(_odds(eta)) + jnp.where(eta > 0, 1 - y, -y) * eta

    def slope(self, eta: Array, y: Array) -> Array:
        # sigmoid(eta) - y, from the smaller of the two probabilities, which keeps its digits.
        smaller = _odds(eta) / (1 + _odds(eta))
        return jnp.where(eta > 0, (1 - y) - smaller, smaller - y)

    def curvature(self, eta: Array, y: Array) -> Array:
        smaller = _odds(eta) / (1 + _odds(eta))
        return smaller * (1 - smaller)

    def mean(self, eta: Array) -> Array:
        return jax.nn.sigmoid(eta)

    def link(self, mean: Array) -> Array:
        return jnp.log(mean) - jnp.log1p(-mean)

    def allows(self, y: Array) -> Array:
        return (y >= 0) & (y <= 1)


@dataclass(frozen=True)
class Multinomial(BaseFamily):
    """Softmax regression over `classes` classes. theta has one column for each."""

    classes: int
    name = "multinomial"
    domain = "a class number from 0 to classes - 1"
    steepest = 0.5

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", operator.index(self.classes))
        if self.classes < 2:
            raise ValueError(f"Multinomial needs at least 2 classes; got {self.classes}.")

    @property
    def width(self) -> int:
        return self.classes

    def loss(self, eta: Array, y: Array) -> Array:
        return -y * jax.nn.log_softmax(eta)

    def slope(self, eta: Array, y: Array) -> Array:
        return self.mean(eta) - y

    def curvature(self, eta: Array, y: Array) -> Array:
        return self.mean(eta) * (1 - self.mean(eta))

    def bend(self, eta: Array, y: Array, change: Array) -> Array:
        p = self.mean(eta)
        return p * (change - (p * change).sum(-1, keepdims=True))

    def mean(self, eta: Array) -> Array:
        return jax.nn.softmax(eta)

    def link(self, mean: Array) -> Array:
        return jnp.log(mean) - jnp.log(mean).mean()

    def allows(self, y: Array) -> Array:
        return (y >= 0) & (abs(y.sum(-1, keepdims=True) - 1) < 1e-6)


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
    def name(self) -> str:  # type: ignore[override]
        return {1.0: "poisson", 2.0: "gamma"}.get(self.power, "tweedie")

    @property
    def domain(self) -> str:  # type: ignore[override]
        return "above 0" if self.power == 2 else "0 or more"

    def loss(self, eta: Array, y: Array) -> Array:
        # In terms of log(mean / y), so that nothing large cancels when y is large.
        a, b = 2 - self.power, 1 - self.power
        positive = jnp.where(y > 0, y, 1)
        gap = eta - jnp.log(positive)
        rise, fall = (jnp.expm1(c * gap) / c if c else gap for c in (a, b))
        return jnp.where(y > 0, positive**a * (rise - fall), jnp.exp(a * eta) / (a or 1))

    def slope(self, eta: Array, y: Array) -> Array:
        return jnp.exp((2 - self.power) * eta) - y * jnp.exp((1 - self.power) * eta)

    def curvature(self, eta: Array, y: Array) -> Array:
        a, b = 2 - self.power, 1 - self.power
        return a * jnp.exp(a * eta) - b * y * jnp.exp(b * eta)

    def mean(self, eta: Array) -> Array:
        return jnp.exp(eta)

    def link(self, mean: Array) -> Array:
        return jnp.log(mean)

    def allows(self, y: Array) -> Array:
        return (y > 0 if self.power == 2 else y >= 0) & (y < np.inf)


class Family(BaseFamily):
    """Your own family: `loss(eta, y)` is one row's loss, convex in eta and written in JAX.

    `mean(eta)` turns the linear predictor into a prediction; the default is eta itself.

    >>> log_cosh = Family(lambda eta, y: jnp.logaddexp(eta - y, y - eta))
    """

    name = "custom"
    flat = True

    def __init__(
        self, loss: Callable[[Array, Array], Array], mean: Callable[[Array], Array] | None = None
    ) -> None:
        if not callable(loss) or not (mean is None or callable(mean)):
            raise TypeError("Family takes functions: Family(loss, mean=...), with loss(eta, y).")
        self._loss, self._mean = loss, mean

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((self._loss, self._mean))

    def __repr__(self) -> str:
        return f"Family({getattr(self._loss, '__name__', 'loss')})"

    def loss(self, eta: Array, y: Array) -> Array:
        return jnp.vectorize(self._loss)(eta, y).astype(eta.dtype)

    def slope(self, eta: Array, y: Array) -> Array:
        return jnp.vectorize(jax.grad(self._loss))(eta, y)

    def curvature(self, eta: Array, y: Array) -> Array:
        return jnp.vectorize(jax.grad(jax.grad(self._loss)))(eta, y)

    def mean(self, eta: Array) -> Array:
        return eta if self._mean is None else jnp.vectorize(self._mean)(eta)

    def link(self, mean: Array) -> Array:
        return jnp.zeros_like(mean)

    def unit(self, sd: Array) -> Array:
        return jnp.where(sd > 0, jnp.minimum(sd, 1), 1)


_NAMED = {family.name: family for family in (Gaussian(), Binomial(), Tweedie(1), Tweedie(2))}


def as_family(family: str | BaseFamily, classes: int | None = None) -> BaseFamily:
    """The family that a name stands for. "multinomial" needs the number of classes."""
    if isinstance(family, BaseFamily):
        return family
    if family == "multinomial":
        if classes is None:
            raise ValueError(
                "The number of classes cannot be read from traced labels. "
                "Pass family=Multinomial(classes)."
            )
        return Multinomial(classes)
    if not isinstance(family, str) or family not in _NAMED:
        raise ValueError(
            f"Unknown family {family!r}. Use 'gaussian', 'binomial', 'poisson', 'gamma', "
            "'multinomial', Tweedie(power), Huber(delta) or Family(loss)."
        )
    return _NAMED[family]
