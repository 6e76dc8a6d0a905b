"""What the host's solvers return."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxreg.newton.state import Outcome
from jaxreg.objective.status import RUNNING


class ScaledFits(NamedTuple):
    """In standardized coordinates. Each fit has a row of theta, and a row of one in the others."""

    theta: np.ndarray
    residual: np.ndarray
    code: np.ndarray  # a Status, RUNNING or SEPARABLE
    singular: np.ndarray  # whether a Hessian has shown that the optimum is one of many

    @classmethod
    def of(cls, outcome: Outcome) -> "ScaledFits":
        return cls._make(np.asarray(getattr(outcome, name)) for name in cls._fields)

    @classmethod
    def blank(cls, *shape: int) -> "ScaledFits":
        """With a theta of this shape."""
        each = (*shape[:-1], 1)
        return cls(
            theta=np.zeros(shape),
            residual=np.full(each, np.inf),
            code=np.full(each, RUNNING, np.int32),
            singular=np.zeros(each, bool),
        )

    def select(self, rows: np.ndarray) -> "ScaledFits":
        return ScaledFits._make(part[rows] for part in self)

    def put(self, rows: np.ndarray, new: "ScaledFits") -> None:
        for whole, part in zip(self, new, strict=True):
            whole[rows] = part


class Fits(NamedTuple):
    """In the units of X.

    theta has the axes (lam or draw, target or class, n + 1), and the rest (the same, target).
    """

    theta: np.ndarray
    residual: np.ndarray
    code: np.ndarray  # a Status, or SEPARABLE

    @classmethod
    def joined(cls, parts: Iterable["Fits"]) -> "Fits":
        """Return the fits of all the parts, in order along the first axis."""
        return cls._make(np.concatenate(field) for field in zip(*parts, strict=True))

    def select(self, rows: np.ndarray | slice) -> "Fits":
        return Fits._make(part[rows] for part in self)

    def put(self, rows: np.ndarray, better: "Fits") -> None:
        for whole, part in zip(self, better, strict=True):
            whole[rows] = part
