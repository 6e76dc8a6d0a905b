"""The records in which the host's solvers return their fits.

`ScaledFits` is in standardized coordinates, and stays inside this package. `Fits` is in the units
of X and y, and is what the workflows get. In both, a residual is the estimated relative error of
the coefficients, and a code says how the fit ended (`objective/status.py`).
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxreg.newton.state import Outcome
from jaxreg.objective.status import RUNNING


class ScaledFits(NamedTuple):
    """Fits in standardized coordinates.

    All the fields have the same leading axes: (fits,) for a batch, and (lams, weightings or
    targets) for a path. The last axis runs over the entries in theta, and has length 1 in the rest.
    """

    theta: np.ndarray
    residual: np.ndarray
    code: np.ndarray  # a Status, RUNNING or SEPARABLE
    singular: np.ndarray  # whether a Hessian has shown that the optimum is one of many

    @classmethod
    def of(cls, outcome: Outcome) -> "ScaledFits":
        """Return the outcome of Newton's iteration as NumPy arrays."""
        return cls._make(np.asarray(getattr(outcome, name)) for name in cls._fields)

    @classmethod
    def blank(cls, *theta_shape: int) -> "ScaledFits":
        """Return fits that are yet to be solved: theta is 0, and every code is RUNNING."""
        one_per_fit = (*theta_shape[:-1], 1)
        return cls(
            theta=np.zeros(theta_shape),
            residual=np.full(one_per_fit, np.inf),
            code=np.full(one_per_fit, RUNNING, np.int32),
            singular=np.zeros(one_per_fit, bool),
        )

    def select(self, rows: np.ndarray) -> "ScaledFits":
        """Return the fits at these indices, or this mask, of the first axis."""
        return ScaledFits._make(field[rows] for field in self)

    def put(self, rows: np.ndarray, new: "ScaledFits") -> None:
        """Overwrite the fits at these indices, or this mask, of the first axis."""
        for field, new_field in zip(self, new, strict=True):
            field[rows] = new_field


class Fits(NamedTuple):
    """Fits in the units of X and y. The first axis runs over lams, or over resampled draws."""

    theta: np.ndarray  # (lams, targets or classes, n + 1), with the intercept first
    residual: np.ndarray  # (lams, targets)
    code: np.ndarray  # (lams, targets), a Status or SEPARABLE

    @classmethod
    def joined(cls, parts: Iterable["Fits"]) -> "Fits":
        """Return the fits of all the parts, in order along the first axis."""
        return cls._make(np.concatenate(field) for field in zip(*parts, strict=True))

    def select(self, rows: np.ndarray | slice) -> "Fits":
        """Return the fits at these positions of the first axis."""
        return Fits._make(field[rows] for field in self)

    def put(self, rows: np.ndarray, better: "Fits") -> None:
        """Overwrite the fits at these positions of the first axis."""
        for field, new_field in zip(self, better, strict=True):
            field[rows] = new_field
