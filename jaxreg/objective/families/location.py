"""The losses that depend only on the error e = eta - y.

|           | `Gaussian`, and `Huber` up to delta | `Huber` beyond delta       |
|-----------|-------------------------------------|----------------------------|
| loss      | e^2 / 2                             | delta (abs(e) - delta / 2) |
| gradient  | e                                   | delta sign(e)              |
| curvature | 1                                   | 0                          |
"""

from collections.abc import Callable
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

# A delta of this many sds keeps 95% of the efficiency of least squares under normal errors.
_HUBER_TUNING = 1.345
# The median absolute value of a normal error, in sds.
_NORMAL_MAD = 0.6745


@dataclass(frozen=True)
class Gaussian(BaseFamily):
    """Least squares."""

    quadratic = True
    shift_invariant = True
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
    delta="The error beyond which the loss is linear, in the units of y. With None, the fit calls "
    "use 1.345 times a robust sd of the errors, and the pure functions use 1."
)
@dataclass(frozen=True)
class Huber(BaseFamily):
    """Robust regression, in which outliers in y have a bounded influence.

    The loss is quadratic for small errors e = eta - y, and linear for large ones:

        e^2 / 2                    if |e| <= delta
        delta (|e| - delta / 2)    otherwise
    """

    delta: Parameter | None = None

    shift_invariant = True
    needs_damping = True
    lipschitz = 1.0
    has_likelihood = False
    parameter_name = "delta"
    estimation = Estimation.ONCE

    def __post_init__(self) -> None:
        if self.delta is not None:
            object.__setattr__(self, "delta", as_parameter("delta", self.delta))
        if isinstance(self.delta, float) and not 0 < self.delta < np.inf:
            raise ValueError(f"Huber's delta must be positive and finite; got {self.delta}.")

    @property
    def _delta(self) -> Parameter:
        return 1.0 if self.delta is None else self.delta

    def loss(self, eta: Array, y: Array) -> Array:
        # With the clipped error g, both parts of the loss are g (e - g / 2).
        clipped_error = self.gradient(eta, y)
        return clipped_error * (eta - y - clipped_error / 2)

    def gradient(self, eta: Array, y: Array) -> Array:
        return (eta - y).clip(-self._delta, self._delta)

    def hessian_diagonal(self, eta: Array, y: Array) -> Array:
        is_quadratic = namespace(eta).abs(eta - y) <= self._delta
        return is_quadratic.astype(eta.dtype)

    def allows(self, y: Array) -> Array:
        return namespace(y).isfinite(y) & (self._delta > 0) & (self._delta < np.inf)

    def unit(self, sd: Array) -> Array:
        return namespace(sd).minimum(sd, self._delta)

    def traceable(self) -> tuple[str, ...]:
        return ("delta",)

    def initial_parameter(self, read_rows: Callable[[], FittedRows]) -> float:
        """The spread of y about its median gives the first delta. A constant y gets 1."""
        rows = read_rows()
        errors = rows.y - rows.eta
        centred = errors - _weighted_median(errors, rows.weights)
        return _robust_delta(centred, rows.weights) or 1.0

    def estimate_parameter(self, rows: FittedRows) -> float:
        return _robust_delta(rows.y - rows.eta, rows.weights)


def _weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


def _robust_delta(errors: np.ndarray, weights: np.ndarray) -> float:
    """Return Huber's delta for these errors, from their median absolute value."""
    sizes = abs(errors)
    typical_size = _weighted_median(sizes, weights)
    if typical_size == 0:
        # At least half the errors are exactly 0, so the mean stands in for the median.
        typical_size = float(np.average(sizes, weights=weights))
    return _HUBER_TUNING * typical_size / _NORMAL_MAD
