"""Rows to predict, as the numbers that a model's coefficients apply to."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import jax
import numpy as np

from jaxreg.design.host_matrix import Stored, densified
from jaxreg.design.predictor import predictor
from jaxreg.linalg.arrays import fetched
from jaxreg.linalg.programs import beside
from jaxreg.tables.schema import Correction


@contextmanager
def in_float64_beside(X: object) -> Iterator[None]:
    """For a device array, to which JAX would give theta in float32, or trace under a `jit`."""
    if not isinstance(X, jax.Array):  # leaving JAX's flags alone saves time
        yield
        return
    with jax.enable_x64(True), jax.core.eval_context(), beside(X):
        yield


class NewRows(NamedTuple):
    matrix: Stored | jax.Array
    corrections: list[Correction]
    axes: tuple[int, ...]  # those that the rows lay on
    offset: np.ndarray | None  # (rows, 1 or targets or classes)
    exposure: np.ndarray | None = None  # along `axes`. The offset holds its log already.

    def predictors(self, theta: np.ndarray) -> np.ndarray:
        """eta with the axes (fits, rows, targets or classes), for theta of (fits, n + 1, ...)."""
        theta = theta.reshape(*theta.shape[:2], -1)
        with in_float64_beside(self.matrix):
            eta = predictor(self.matrix, theta.swapaxes(1, 2))
        for correction in self.corrections:
            coef = theta.swapaxes(0, 1)[1:].reshape(self.matrix.shape[1], -1)
            eta = eta + correction.shift(coef).reshape(eta.shape)
        eta = np.asarray(fetched(eta) if isinstance(eta, jax.Array) else eta).swapaxes(0, 1)
        return eta if self.offset is None else eta + self.offset

    def dense(self, rows: slice) -> np.ndarray:
        """Some of them, after a column of ones. A row with an unseen label is not corrected."""
        block = np.asarray(densified(self.matrix[rows]), float)
        return np.c_[np.ones(len(block)), block]
