"""A metric's value on one set of rows, which may arrive in blocks and on many processes."""

from functools import reduce
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxreg.data import cluster
from jaxreg.data.inputs import Batch
from jaxreg.design.on_device import power_of_two
from jaxreg.design.predictor import predictor
from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import kernel
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.metrics import Agreement, Metric, RowLoss, spread


class Score(NamedTuple):
    """A metric on one set of rows. `mean` and `se` have the shape (lams, targets)."""

    weight: float  # The total weight of the rows.
    mean: np.ndarray
    se: np.ndarray  # The standard error of the mean, from the spread between the rows.

    @classmethod
    def of(cls, metric: Metric, moments: Agreement) -> "Score":
        """A metric that does not follow from moments is taken to be the squared error."""
        mean = moments.squared_error if metric.by_moments is None else metric.by_moments(moments)
        return cls(weight=float(moments.weight), mean=np.asarray(mean), se=np.zeros(mean.shape))

    def without(self, unscored: np.ndarray) -> "Score":
        """Return the score with NaN for the lams and targets that are marked."""
        mean = np.where(unscored, np.nan, self.mean)
        return self._replace(mean=mean, se=np.where(unscored, np.nan, self.se))


def _sums(by_row: RowLoss, family: BaseFamily, eta: Array, y: Array, weights: Array) -> Array:
    """Of the weighted losses and of their squares, with shape (2, lams, targets)."""
    xp, losses = namespace(eta), by_row(family, eta, y[:, None])
    losses = losses.sum(-1, keepdims=True) if family.n_outputs > 1 else losses
    losses = xp.moveaxis(losses, 0, -1)
    return xp.stack([matmul(a, weights) for a in (losses, losses**2)])


_device_sums = kernel("by_row")(_sums)


@kernel("by_row")
def _sums_at_rows(
    by_row: RowLoss,
    family: BaseFamily,
    theta: Array,
    X: Array,
    rows: Array,
    y: Array,
    weights: Array,
    offset: Array | None,
) -> Array:
    """`_sums` for some rows of a device's X. The last three arguments hold those rows alone."""
    eta = predictor(X[rows], theta)
    if offset is not None:
        eta += offset[:, None]
    return _sums(by_row, family, eta, y, weights)


class Scorer:
    """Takes a held-out set in blocks of rows."""

    def __init__(self, metric: Metric, family: BaseFamily, mesh: Mesh | None) -> None:
        self.metric, self.family, self.mesh = metric, family, mesh
        self.by_row = metric.by_row
        self.rows, self.weight = 0, 0.0
        self.sums: list[Array] = []  # of the losses and of their squares
        self.moments: list[Agreement] = []
        self.kept: list[tuple[np.ndarray, ...]] = []  # AUC and functions see all the rows at once

    def add(self, eta: Array, y: np.ndarray, weights: np.ndarray) -> None:
        """eta has shape (rows, lams, targets or classes)."""
        self.rows, self.weight = self.rows + len(y), self.weight + weights.sum()
        if self.metric.by_moments is not None:
            fit = self.family.mean(self.family.capped(np.moveaxis(np.asarray(eta, float), 0, -1)))
            new = Agreement.of(y.T.astype(float), fit, weights.astype(float))
            self.moments = [reduce(Agreement.merged, self.moments, new)]
            return
        if self.by_row is None:
            self.kept.append((np.array(eta), y.copy(), weights.copy()))
            return
        sums_of = _device_sums if isinstance(eta, jax.Array) else _sums
        sums = sums_of(self.by_row, self.family, eta, np.asfortranarray(y), weights)
        self.sums = [sum(self.sums, sums)]

    @property
    def is_a_sum(self) -> bool:
        """Whether the metric needs only a sum over the rows, which a device can take."""
        return self.by_row is not None and self.metric.by_moments is None

    def add_on_device(self, theta: np.ndarray, batch: Batch, most: int) -> None:
        """The rows that have weight, at most so many at a time, for a metric that `is_a_sum`.

        Folds of about one size share a program, since a block is padded with copies of its own
        rows. The copies divide the row's weight between them.
        """
        assert self.by_row is not None and isinstance(batch.X, jax.Array)
        used = np.flatnonzero(batch.weights)
        self.rows += len(used)
        self.weight += batch.weights.sum()
        for start in range(0, len(used), most):
            block = used[start : start + most]
            places = np.arange(min(power_of_two(len(block)), most)) % len(block)
            copies = np.bincount(places)[places].astype(batch.weights.dtype)
            rows = block[places]
            weights = batch.weights[rows] / copies
            offset = None if batch.offset is None else batch.offset[rows]
            sums = _sums_at_rows(
                self.by_row, self.family, theta, batch.X, rows, batch.y[rows], weights, offset
            )
            self.sums.append(sums)

    def result(self) -> Score:
        """A score of weight 0 if no row was held out."""
        parts = cluster.gather(
            self.mesh, (self.rows, self.weight, jax.device_get(self.sums), self.kept, self.moments)
        )
        rows, weight = sum(part[0] for part in parts), sum(part[1] for part in parts)
        if not rows:
            return Score(weight=0.0, mean=np.zeros((0, 0)), se=np.zeros((0, 0)))
        if self.metric.by_moments is not None:
            moments = reduce(Agreement.merged, (each for part in parts for each in part[4]))
            return Score.of(self.metric, moments)
        if self.by_row is None:
            return self._of_all_rows([block for part in parts for block in part[3]])
        mean, square = np.sum([sums for part in parts for sums in part[2]], axis=0) / weight
        return Score(weight=weight, mean=mean, se=np.asarray(spread(mean, square, rows)))

    def _of_all_rows(self, kept: list[tuple[np.ndarray, ...]]) -> Score:
        eta, y, weights = map(np.concatenate, zip(*kept, strict=True))
        assert self.metric.by_set is not None
        classes = self.family.n_outputs
        if self.metric.check is not None:
            self.metric.check(eta[:, 0, :classes], y[:, :classes])
        scores = np.empty((2, eta.shape[1], eta.shape[2] // classes))
        for lam, target in np.ndindex(scores.shape[1:]):
            own = slice(target, target + classes)
            truth = y if self.family.y_columns else y[:, own]
            scores[:, lam, target] = self.metric.by_set(eta[:, lam, own], truth, weights)
        return Score(weight=weights.sum(), mean=scores[0], se=scores[1])
