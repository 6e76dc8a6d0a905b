"""`Predictions`: held-out rows with their linear predictors, from fits that did not see them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxreg.data import placement
from jaxreg.data.inputs import Batch
from jaxreg.data.sources import Source


class Predictions(NamedTuple):
    """Some held-out rows. Each field has the rows on its first axis."""

    position: np.ndarray  # Each row's number in the input.
    # eta includes any offset. Its shape is (rows, lams, targets or classes), or for a single fit
    # (rows, targets or classes).
    eta: np.ndarray
    y: np.ndarray
    weights: np.ndarray  # As given, times how often the fold holds out each row.

    @classmethod
    def of(cls, batch: Batch, eta: np.ndarray) -> "Predictions":
        return cls(position=batch.position, eta=eta, y=batch.y, weights=batch.weights)

    @classmethod
    def in_order(cls, parts: Iterable["Predictions"]) -> "Predictions":
        """Return the rows of all the parts, in the order of the input."""
        joined = cls._make(np.concatenate(field) for field in zip(*parts, strict=True))
        return joined.pick(joined.position.argsort(kind="stable"))

    def pick(self, rows: np.ndarray) -> "Predictions":
        return Predictions._make(field[rows] for field in self)


def predict(
    theta: np.ndarray, rows: Source, block_size: int, columns: np.ndarray | None = None
) -> Iterator[Predictions]:
    """Yield the predictions for the rows that have weight, a block at a time.

    If `columns` are given, theta holds the intercept and the coefficients of those alone.
    """
    for batch in placement.blocks(rows, block_size):
        if columns is not None:
            batch = batch._replace(X=batch.X[:, columns])
        yield Predictions.of(batch, batch.eta(theta))
