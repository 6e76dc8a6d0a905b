"""Evaluate a metric on one set of rows, for many lams and targets at once.

The rows may arrive in blocks, and on several processes. A `Scorer` keeps as little of each block as
its `Metric` allows:

    the metric has   such as    what is kept
    by_moments       R^2        the moments of y and the predictions, as an `Agreement`
    by_row           deviance   sum_i w_i loss_i and sum_i w_i loss_i^2
    by_set           AUC        every row's eta, y and weight

`Metric` and `Agreement` are defined in `objective/metrics.py`. `workflows/holdout/` uses scorers
for held-out rows, and `Model.score` uses one for new rows.
"""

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
from jaxreg.objective.metrics import Agreement, Metric, RowLoss, standard_error_of_mean


class Score(NamedTuple):
    """A metric on one set of rows. `mean` and `se` have the shape (lams, targets)."""

    weight: float  # The total weight of the rows.
    mean: np.ndarray
    se: np.ndarray  # The standard error, from the spread between the rows, or 0 if not known.

    @classmethod
    def of(cls, metric: Metric, moments: Agreement) -> "Score":
        """Return the score that follows from moments, with a standard error of 0.

        A metric that has no `by_moments` must be the mean squared error.
        """
        mean = moments.squared_error if metric.by_moments is None else metric.by_moments(moments)
        return cls(weight=float(moments.weight), mean=np.asarray(mean), se=np.zeros(mean.shape))

    def without(self, unscored: np.ndarray) -> "Score":
        """Return the score with NaN for the lams and targets that are marked."""
        mean = np.where(unscored, np.nan, self.mean)
        se = np.where(unscored, np.nan, self.se)
        return self._replace(mean=mean, se=se)


def _loss_sums(by_row: RowLoss, family: BaseFamily, eta: Array, y: Array, weights: Array) -> Array:
    """Return the weighted sums of the losses and their squares, with shape (2, lams, targets)."""
    xp = namespace(eta)
    losses = by_row(family, eta, y[:, None])
    if family.n_outputs > 1:  # The classes of a multinomial are one target.
        losses = losses.sum(-1, keepdims=True)
    losses = xp.moveaxis(losses, 0, -1)
    squares = losses**2
    return xp.stack([matmul(losses, weights), matmul(squares, weights)])


_compiled_loss_sums = kernel("by_row")(_loss_sums)


@kernel("by_row")
def _loss_sums_at_rows(
    by_row: RowLoss,
    family: BaseFamily,
    theta: Array,
    X: Array,
    rows: Array,
    y: Array,
    weights: Array,
    offset: Array | None,
) -> Array:
    """Return `_loss_sums` for X[rows] on a device. y, weights and offset hold only those rows."""
    eta = predictor(X[rows], theta)
    if offset is not None:
        eta += offset[:, None]
    return _loss_sums(by_row, family, eta, y, weights)


class _Tally(NamedTuple):
    """What one process has kept of its rows. Only one of the three lists is in use."""

    rows: int
    weight: float
    moments: list[Agreement]
    loss_sums: list[Array]
    blocks: list[tuple[np.ndarray, ...]]


class Scorer:
    """Scores one set of rows. Call `add` or `add_on_device` for each block, and then `result`."""

    def __init__(self, metric: Metric, family: BaseFamily, mesh: Mesh | None) -> None:
        self.metric = metric
        self.family = family
        self.mesh = mesh

        self._rows = 0
        self._weight = 0.0
        self._moments: list[Agreement] = []
        self._loss_sums: list[Array] = []
        self._blocks: list[tuple[np.ndarray, ...]] = []  # Each is (eta, y, weights).

    @property
    def is_a_sum(self) -> bool:
        """Whether the metric needs only sums of a loss over the rows, which a device can take."""
        return self.metric.by_row is not None and self.metric.by_moments is None

    def add(self, eta: Array, y: np.ndarray, weights: np.ndarray) -> None:
        """Add a block of rows. eta has the shape (rows, lams, targets or classes)."""
        self._rows += len(y)
        self._weight += weights.sum()
        if self.metric.by_moments is not None:
            self._add_moments(eta, y, weights)
        elif self.metric.by_row is not None:
            self._add_losses(self.metric.by_row, eta, y, weights)
        else:
            # These are copies, because a stream may fill the same buffers again.
            self._blocks.append((np.array(eta), y.copy(), weights.copy()))

    def _add_moments(self, eta: Array, y: np.ndarray, weights: np.ndarray) -> None:
        family = self.family
        # `Agreement` takes the rows along the last axis.
        prediction = family.mean(family.capped(np.moveaxis(np.asarray(eta, float), 0, -1)))
        moments = Agreement.of(y.T.astype(float), prediction, weights.astype(float))
        self._moments = [reduce(Agreement.merged, self._moments, moments)]

    def _add_losses(self, by_row: RowLoss, eta: Array, y: np.ndarray, weights: np.ndarray) -> None:
        loss_sums = _compiled_loss_sums if isinstance(eta, jax.Array) else _loss_sums
        sums = loss_sums(by_row, self.family, eta, np.asfortranarray(y), weights)
        self._loss_sums = [sum(self._loss_sums, start=sums)]

    def add_on_device(self, theta: np.ndarray, batch: Batch, max_rows: int) -> None:
        """Predict and add the rows of positive weight, on the device that holds X.

        The metric must be one that `is_a_sum`. theta has the shape (lams, targets or classes,
        n + 1), and at most `max_rows` rows are predicted at a time.
        """
        by_row = self.metric.by_row
        assert by_row is not None and isinstance(batch.X, jax.Array)
        used = np.flatnonzero(batch.weights)
        self._rows += len(used)
        self._weight += batch.weights.sum()

        for start in range(0, len(used), max_rows):
            rows, weights = _padded_block(used[start : start + max_rows], batch.weights, max_rows)
            offset = None if batch.offset is None else batch.offset[rows]
            sums = _loss_sums_at_rows(
                by_row, self.family, theta, batch.X, rows, batch.y[rows], weights, offset
            )
            self._loss_sums.append(sums)

    def result(self) -> Score:
        """Return the score on the rows of all the processes. With no rows, its weight is 0."""
        local = _Tally(
            rows=self._rows,
            weight=self._weight,
            moments=self._moments,
            loss_sums=jax.device_get(self._loss_sums),
            blocks=self._blocks,
        )
        tallies = cluster.gather(self.mesh, local)
        rows = sum(tally.rows for tally in tallies)
        weight = sum(tally.weight for tally in tallies)
        if not rows:
            return Score(weight=0.0, mean=np.zeros((0, 0)), se=np.zeros((0, 0)))

        if self.metric.by_moments is not None:
            moments = [part for tally in tallies for part in tally.moments]
            return Score.of(self.metric, reduce(Agreement.merged, moments))

        if self.metric.by_row is not None:
            loss_sums = [sums for tally in tallies for sums in tally.loss_sums]
            mean, mean_square = np.sum(loss_sums, axis=0) / weight
            se = np.asarray(standard_error_of_mean(mean, mean_square, rows))
            return Score(weight=weight, mean=mean, se=se)

        return self._score_whole_set([block for tally in tallies for block in tally.blocks])

    def _score_whole_set(self, blocks: list[tuple[np.ndarray, ...]]) -> Score:
        """Join the blocks, and call the metric once for each lam and target."""
        assert self.metric.by_set is not None
        eta, y, weights = map(np.concatenate, zip(*blocks, strict=True))

        # A target takes one column of eta, except that a multinomial's only target takes them all.
        width = self.family.n_outputs
        if self.metric.check is not None:
            self.metric.check(eta[:, 0, :width], y[:, :width])

        shape = (eta.shape[1], eta.shape[2] // width)
        mean = np.empty(shape)
        se = np.empty(shape)
        for lam, target in np.ndindex(shape):
            columns = slice(target, target + width)
            # The columns of a survival model's y, such as the time and the event, stay together.
            truth = y if self.family.y_columns else y[:, columns]
            score = self.metric.by_set(eta[:, lam, columns], truth, weights)
            mean[lam, target], se[lam, target] = score
        return Score(weight=weights.sum(), mean=mean, se=se)


def _padded_block(
    rows: np.ndarray, all_weights: np.ndarray, max_rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return row indices that are padded to a power of two or to `max_rows`, and their weights.

    Folds of about the same size then share one compiled program. The padding repeats the block's
    own rows, and the copies of a row divide its weight between them, so the sums do not change.
    """
    size = min(power_of_two(len(rows)), max_rows)
    cycle = np.arange(size) % len(rows)
    copies = np.bincount(cycle)[cycle].astype(all_weights.dtype)
    padded_rows = rows[cycle]
    return padded_rows, all_weights[padded_rows] / copies
