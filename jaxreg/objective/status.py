"""The ways in which a fit can end, and the stopping rule that all the solvers share.

A fit's *residual* estimates the relative error of its coefficients. It is the largest entry of
|step| / `error_scale`, where step is the Newton step that remains to be taken, for standardized
columns. So it depends on the units of neither X nor y. A fit has converged if its residual is at
most `Tolerances.tol`.
"""

from enum import IntEnum
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike

from jaxreg.linalg.arrays import Array, namespace


class Status(IntEnum):
    """How a solver ended. A larger value is a worse outcome.

    - CONVERGED: the estimated error of the coefficients is within the tolerance.
    - MAX_STEPS: the tolerance was not met, because the steps ran out or rounding allowed no better.
    - DIVERGED: the cost grew or is not finite, as when a learning rate is too large.
    - ILL_POSED: there is no single optimum, as with collinear columns or separable classes and no
      penalty.
    - INVALID_INPUT: an argument holds a value that is not allowed, such as a negative weight.
    """

    CONVERGED = 0
    MAX_STEPS = 1
    DIVERGED = 2
    ILL_POSED = 3
    INVALID_INPUT = 4


# Inside the solvers each fit has an integer *code*, which is a Status or one of these two.
RUNNING = -1
SEPARABLE = 5  # The cost falls for ever along some ray. Users see this as ILL_POSED.

# Most fits take about ten steps, and those of nearly separable classes some hundreds. A fit that
# has stopped improving ends by itself, so this limit is seldom reached.
_MAX_STEPS = 1000

# The default tolerances. Each asks for a little under half of the digits that its dtype holds.
_FLOAT64_TOL = 1e-6
_FLOAT32_TOL = 1e-3

# `inner_tol` as a fraction of `tol`. A single fit in float64 can spare the time for two more digits
# than it promises, but a path of many lams cannot. float32 aims for one more digit.
_INNER_FRACTION_FLOAT64 = 0.01
_INNER_FRACTION_FLOAT64_PATH = 1.0
_INNER_FRACTION_FLOAT32 = 0.1

# `error_scale` is at least its `unit` times eps to this power. Rounding alone then gives a residual
# of about eps^(3/4), which is below the default tolerance of either dtype.
_MIN_SLOPE_EXPONENT = 0.25


def status_of(code: Array) -> Array:
    """Return the Status that users see for each code: SEPARABLE becomes ILL_POSED."""
    # Arithmetic keeps the dtype and the kind of array, whether it is NumPy's or JAX's.
    is_separable = (code == SEPARABLE).astype(code.dtype)
    return code - is_separable * (SEPARABLE - int(Status.ILL_POSED))


class Tolerances(NamedTuple):
    """When a solver may stop."""

    tol: float  # A residual up to this counts as CONVERGED.
    inner_tol: float  # Solvers go on to this smaller residual, for as long as they make progress.
    max_steps: int

    @classmethod
    def of(
        cls, dtype: DTypeLike, path: bool, tol: float | None = None, max_steps: int | None = None
    ) -> "Tolerances":
        """Fill in the defaults for a dtype. `path` says whether many lams are to be solved."""
        if np.dtype(dtype) == np.float64:
            default_tol = _FLOAT64_TOL
            inner_fraction = _INNER_FRACTION_FLOAT64_PATH if path else _INNER_FRACTION_FLOAT64
        else:
            default_tol = _FLOAT32_TOL
            inner_fraction = _INNER_FRACTION_FLOAT32

        if tol is None:
            tol = default_tol
        if max_steps is None:
            max_steps = _MAX_STEPS
        return cls(tol=tol, inner_tol=tol * inner_fraction, max_steps=max_steps)

    def with_steps(self, steps: int | Array) -> "Tolerances":
        """Return a copy with another limit on steps. In compiled code the limit may be traced."""
        return self._replace(max_steps=cast(int, steps))


def error_scale(theta: Array, is_slope: Array, unit: Array | float, eps: float) -> Array:
    """Return the size against which the error of each standardized coefficient is measured.

    For a slope it is the largest slope in the same row of theta, so that a slope near 0 need not
    have many correct digits. For an intercept, `unit` and the intercept's own size are added.

    `unit` is what counts as a large change in eta, such as the standard deviation of y. It also
    keeps the scale above rounding when all the slopes are near 0.
    """
    xp = namespace(theta, unit)
    size = xp.abs(theta)
    floor = eps**_MIN_SLOPE_EXPONENT * unit + float(np.finfo(theta.dtype).tiny)
    largest_slope = (size * is_slope).max(-1, keepdims=True)
    slope_scale = xp.maximum(largest_slope, floor)

    is_intercept = ~is_slope
    return slope_scale + is_intercept * (unit + size)
