"""Metrics for held-out predictions."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import kernel
from jaxreg.objective.families import BaseFamily
from jaxreg.workflows.data import cluster
from jaxreg.workflows.data.sources import Encoding

LossFunction: TypeAlias = Callable[[np.ndarray, np.ndarray], ArrayLike]
Metric: TypeAlias = str | LossFunction
_RowLoss: TypeAlias = Callable[[BaseFamily, Array, Array], Array]


class Score(NamedTuple):
    """One held-out set's score, shape (lams, targets), with a standard error from its rows."""

    weight: float
    mean: np.ndarray
    se: np.ndarray


def _deviance(family: BaseFamily, eta: Array, y: Array) -> Array:
    return 2 * family.loss(eta, y)


def _absolute_error(family: BaseFamily, eta: Array, y: Array) -> Array:
    return namespace(eta).abs(family.mean(eta) - y)


def _error_rate(family: BaseFamily, eta: Array, y: Array) -> Array:
    if family.n_outputs == 1:
        return abs((eta > 0) - y)
    return y * (eta.argmax(-1, keepdims=True) != np.arange(family.n_outputs))


_BY_ROW = {"deviance": _deviance, "mae": _absolute_error, "error_rate": _error_rate}


def _sums(by_row: _RowLoss, family: BaseFamily, eta: Array, y: Array, weights: Array) -> Array:
    """Of the weighted losses and of their squares, with shape (2, lams, targets)."""
    xp, losses = namespace(eta), by_row(family, eta, y[:, None])
    losses = losses.sum(-1, keepdims=True) if family.n_outputs > 1 else losses
    losses = xp.moveaxis(losses, 0, -1)
    return xp.stack([matmul(a, weights) for a in (losses, losses**2)])


_device_sums = kernel("by_row")(_sums)


def check_metric(metric: Metric, encoding: Encoding) -> str:
    """The metric's name."""
    if callable(metric):
        return getattr(metric, "__name__", "metric")
    if metric not in (*_BY_ROW, "auc"):
        raise ValueError(
            f"Unknown metric {metric!r}. Use 'deviance', 'mae', 'error_rate', 'auc' or a function."
        )
    if (metric == "error_rate" and encoding.classes is None) or (
        metric == "auc" and encoding.family.name != "binomial"
    ):
        raise ValueError(
            f"The metric {metric!r} does not apply to the {encoding.family.name} family."
        )
    return metric


def _spread(mean: np.ndarray, square: np.ndarray, rows: float) -> np.ndarray:
    return np.sqrt(np.maximum(square - mean**2, 0) / max(rows - 1, 1))


def _auc(y: np.ndarray, eta: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The chance that a positive outranks a negative, and DeLong's standard error."""
    level = np.unique(eta, return_inverse=True)[1]
    positive, negative = (np.bincount(level, weights * share) for share in (y, 1 - y))
    if not (positive.any() and negative.any()):
        raise ValueError("AUC needs both classes in each held-out fold. Use fewer folds.")
    positive, negative = positive / positive.sum(), negative / negative.sum()
    beats, beaten = negative.cumsum() - negative / 2, 1 - positive.cumsum() + positive / 2
    area = positive @ beats
    errors = (
        _spread(area, positive @ beats**2, y.sum()),
        _spread(area, negative @ beaten**2, (1 - y).sum()),
    )
    return area, np.hypot(*errors)


def _called(
    metric: LossFunction, y: np.ndarray, prediction: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    losses = np.asarray(metric(y, prediction), float)
    if losses.shape == weights.shape:
        mean, square = (np.average(a, weights=weights) for a in (losses, losses**2))
        return mean, float(_spread(mean, square, len(y)))
    if losses.ndim or np.ptp(weights) > 0:
        raise ValueError(
            "metric(y, prediction) must return one loss for each row. "
            "One number for all of them is allowed only when weights are equal."
        )
    return float(losses), 0.0


def _check_direction(
    metric: LossFunction, y: np.ndarray, prediction: np.ndarray, nearer: np.ndarray
) -> None:
    before, after = (np.asarray(metric(y, p)).mean() for p in (prediction, nearer))
    if after > before + 1e-9 * abs(before):
        raise ValueError(
            "The metric rises as predictions near the truth, so it is a score, but the lam with "
            "the lowest value is chosen. Pass a loss, such as lambda y, p: -score(y, p)."
        )


class Scorer:
    """Takes a held-out set in blocks of rows."""

    def __init__(self, metric: Metric, family: BaseFamily, mesh: Mesh | None) -> None:
        self.metric, self.family, self.mesh = metric, family, mesh
        self.by_row = _BY_ROW.get(metric) if isinstance(metric, str) else None
        self.rows, self.weight = 0, 0.0
        self.sums: list[Array] = []  # of the losses and of their squares
        self.kept: list[tuple[np.ndarray, ...]] = []  # AUC and functions see all the rows at once

    def blank(self) -> "Scorer":
        return Scorer(self.metric, self.family, self.mesh)

    def add(self, eta: Array, y: np.ndarray, weights: np.ndarray) -> None:
        """eta has shape (rows, lams, targets or classes)."""
        self.rows, self.weight = self.rows + len(y), self.weight + weights.sum()
        if self.by_row is None:
            values = eta if self.metric == "auc" else self.family.mean(eta)
            self.kept.append((np.array(values), y.copy(), weights.copy()))
            return
        sums_of = _device_sums if isinstance(eta, jax.Array) else _sums
        sums = sums_of(self.by_row, self.family, eta, np.asfortranarray(y), weights)
        self.sums = [sum(self.sums, sums)]

    def result(self) -> Score:
        """A score of weight 0 if no row was held out."""
        parts = cluster.gather(
            self.mesh, (self.rows, self.weight, jax.device_get(self.sums), self.kept)
        )
        rows, weight = sum(part[0] for part in parts), sum(part[1] for part in parts)
        if not rows:
            return Score(weight=0.0, mean=np.zeros((0, 0)), se=np.zeros((0, 0)))
        if self.by_row is None:
            return self._of_all_rows([block for part in parts for block in part[3]])
        mean, square = np.sum([sums for part in parts for sums in part[2]], axis=0) / weight
        return Score(weight=weight, mean=mean, se=_spread(mean, square, rows))

    def _of_all_rows(self, kept: list[tuple[np.ndarray, ...]]) -> Score:
        values, y, weights = map(np.concatenate, zip(*kept, strict=True))
        nearer = (values[:, 0] + y) / 2
        if self.family.n_outputs > 1:
            values, nearer, y = values[:, :, None], nearer[:, None], y.argmax(1)[:, None]
        if callable(self.metric):
            _check_direction(self.metric, y[:, 0], values[:, 0, 0], nearer[:, 0])
        scores = np.empty((2, *values.shape[1:3]))
        for lam, target in np.ndindex(scores.shape[1:]):
            seen = y[:, target], values[:, lam, target], weights
            scores[:, lam, target] = (
                _called(self.metric, *seen) if callable(self.metric) else _auc(*seen)
            )
        return Score(weights.sum(), *scores)


def joined(scores: list[Score], axis: int) -> Score:
    """Scores of the same rows for different lams (axis 0) or targets (axis 1)."""
    _, means, errors = zip(*scores, strict=True)
    return Score(scores[0].weight, np.concatenate(means, axis), np.concatenate(errors, axis))


def pooled(folds: list[Score], per_target: bool) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean over folds, and its standard error from the spread between them."""
    weights, means, errors = map(np.array, zip(*folds, strict=True))
    if not per_target:
        means, errors = means.mean(-1), errors.mean(-1)
    mean = np.average(means, 0, weights)
    if len(folds) == 1:
        return mean, errors[0]
    return mean, np.sqrt(np.average((means - mean) ** 2, 0, weights) / (len(folds) - 1))
