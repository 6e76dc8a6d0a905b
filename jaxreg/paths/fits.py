"""What the host's solvers return."""

from typing import NamedTuple

import numpy as np


class Fits(NamedTuple):
    """theta has the axes (lam or draw, target or class, n + 1), and the rest (the same, target)."""

    theta: np.ndarray
    residual: np.ndarray
    code: np.ndarray  # a Status, or SEPARABLE

    def select(self, rows: np.ndarray | slice) -> "Fits":
        return Fits._make(part[rows] for part in self)

    def mend(self, rows: np.ndarray, better: "Fits") -> None:
        for whole, part in zip(self, better, strict=True):
            whole[rows] = part
