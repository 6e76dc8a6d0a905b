"""Losses of the error eta - y."""

from dataclasses import dataclass

import numpy as np

from jaxreg.linalg.arrays import Array, namespace
from jaxreg.objective.families.base import (
    BaseFamily,
    Estimation,
    FittedRows,
    Parameter,
    as_parameter,
)
from jaxreg.parameters import documented

# A delta of so many sds keeps 95% of the efficiency of least squares under normal errors.
_HUBER_TUNING = 1.345
# The median absolute value of a normal error, in sds.
_NORMAL_MAD = 0.6745


def _weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


def _robust_delta(errors: np.ndarray, weights: np.ndarray) -> float:
    """Return Huber's delta for these errors, from their median absolute value."""
    sizes = abs(errors)
    typical = _weighted_median(sizes, weights)
    if typical == 0:
        # Over half the errors are exactly 0, so their mean stands in.
        typical = float(np.average(sizes, weights=weights))
    return _HUBER_TUNING * typical / _NORMAL_MAD


@dataclass(frozen=True)
class Gaussian(BaseFamily):
    quadratic = shift_invariant = True
    lipschitz = 1.0

    def loss(self, eta: Array, y: Array) -> Array:
        return (eta - y) ** 2 / 2

    def gradient(self, eta: Array, y: Array) -> Array:
        return eta - y

    def hessian_diagonal(self, eta: Array, y: Array) -> Array:
        return namespace(eta).ones_like(eta)

    def unit(self, sd: Array) -> Array:
        return sd

    @property
    def has_scale(self) -> bool:
        return True


@documented(
    delta="The error beyond which the loss is linear. None has the fit calls take 1.345 times a "
    "robust sd of the errors, and is 1 in the pure functions."
)
@dataclass(frozen=True)
class Huber(BaseFamily):
    """Squared error up to `delta`, in the units of y, and linear beyond it."""

    delta: Parameter | None = None
    shift_invariant = needs_damping = True
    has_likelihood = False
    parameter_name = "delta"
    estimation = Estimation.ONCE
    lipschitz = 1.0

    def __post_init__(self) -> None:
        if self.delta is not None:
            object.__setattr__(self, "delta", as_parameter("delta", self.delta))
        if isinstance(self.delta, float) and not 0 < self.delta < np.inf:
            raise ValueError(f"Huber's delta must be positive and finite; got {self.delta}.")

    def traceable(self) -> tuple[str, ...]:
        return ("delta",)

    @property
    def _delta(self) -> Parameter:
        return 1.0 if self.delta is None else self.delta

    def allows(self, y: Array) -> Array:
        return namespace(y).isfinite(y) & (self._delta > 0) & (self._delta < np.inf)

    def loss(self, eta: Array, y: Array) -> Array:
        gradient = self.gradient(eta, y)
        return gradient * (eta - y - gradient / 2)

    def gradient(self, eta: Array, y: Array) -> Array:
        return (eta - y).clip(-self._delta, self._delta)

    def hessian_diagonal(self, eta: Array, y: Array) -> Array:
        return (namespace(eta).abs(eta - y) <= self._delta).astype(eta.dtype)

    def unit(self, sd: Array) -> Array:
        return namespace(sd).minimum(sd, self._delta)

    def initial_parameter(self, rows: FittedRows) -> float:
        """The spread of y about its median gives the first delta. A constant y gets 1."""
        errors = rows.y - rows.eta
        centred = errors - _weighted_median(errors, rows.weights)
        return _robust_delta(centred, rows.weights) or 1.0

    def estimate_parameter(self, rows: FittedRows) -> float:
        return _robust_delta(rows.y - rows.eta, rows.weights)
