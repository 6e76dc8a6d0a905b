"""How a fit ends, and the one stopping rule."""

from enum import IntEnum
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike

from jaxreg.linalg.arrays import Array, namespace


class Status(IntEnum):
    """How a solver ended. A larger value is worse."""

    CONVERGED = 0
    MAX_STEPS = 1
    DIVERGED = 2
    ILL_POSED = 3
    INVALID_INPUT = 4


# Inside the solvers a fit's code is a Status, or one of these two.
RUNNING = -1
SEPARABLE = 5  # a second cause of ILL_POSED: the cost falls for ever along some ray

# Most fits take ten steps, and nearly separable classes some hundreds. One that has ceased to gain
# ends by itself, so this is seldom reached.
_MAX_STEPS = 1000


def status_of(code: Array) -> Array:
    return code - (code == SEPARABLE).astype(code.dtype) * (SEPARABLE - int(Status.ILL_POSED))


class Tolerances(NamedTuple):
    """A residual of `tol` earns CONVERGED. Solvers go on to `inner_tol` while they still gain."""

    tol: float
    inner_tol: float
    max_steps: int

    def with_steps(self, steps: int | Array) -> "Tolerances":
        """A compiled program may work out its limit as it runs."""
        return self._replace(max_steps=cast(int, steps))

    @classmethod
    def of(
        cls, dtype: DTypeLike, path: bool, tol: float | None = None, max_steps: int | None = None
    ) -> "Tolerances":
        """A single fit in float64 can spare the time for two more digits than it promises."""
        double = np.dtype(dtype) == np.float64
        tol = (1e-6 if double else 1e-3) if tol is None else tol
        return cls(
            tol=tol,
            inner_tol=tol * ((1.0 if path else 0.01) if double else 0.1),
            max_steps=_MAX_STEPS if max_steps is None else max_steps,
        )


def error_scale(theta: Array, is_slope: Array, unit: Array | float, eps: float) -> Array:
    """What each standardized coefficient's error is measured against: the largest slope.

    A fit's residual is max |step| / error_scale, for the Newton step that remains. It has no units.
    `unit` is a large change in eta, and keeps the scale above rounding when all slopes are near 0.
    """
    xp = namespace(theta, unit)
    size = xp.abs(theta)
    least = eps**0.25 * unit + float(np.finfo(theta.dtype).tiny)
    largest = xp.maximum((size * is_slope).max(-1, keepdims=True), least)
    return largest + ~is_slope * (unit + size)
