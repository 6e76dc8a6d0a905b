"""Metrics for held-out predictions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreg.objective.families import BaseFamily
from jaxreg.objective.numerics import Array, kernel
from jaxreg.objective.rows import weighted
from jaxreg.workflows import cluster
from jaxreg.workflows.job import Job
from jaxreg.workflows.placement import padded


class Score(NamedTuple):
    """One held-out set's score, shape (lams, targets), with a standard error from its rows."""

    weight: float
    mean: Array
    se: Array


def _deviance(family: BaseFamily, eta: Array, y: Array) -> Array:
    return 2 * family.loss(eta, y)


def _absolute_error(family: BaseFamily, eta: Array, y: Array) -> Array:
    return abs(family.mean(eta) - y)


def _error_rate(family: BaseFamily, eta: Array, y: Array) -> Array:
    if family.width == 1:
        return jnp.where(eta > 0, 1 - y, y)
    return y * (eta.argmax(-1, keepdims=True) != jnp.arange(family.width))


_BY_ROW = {"deviance": _deviance, "mae": _absolute_error, "error_rate": _error_rate}


def check_metric(metric: Any, job: Job) -> str:
    """The metric's name."""
    if callable(metric):
        return getattr(metric, "__name__", "metric")
    if metric not in (*_BY_ROW, "auc"):
        raise ValueError(
            f"Unknown metric {metric!r}. Use 'deviance', 'mae', 'error_rate', 'auc' or a function."
        )
    if (metric == "error_rate" and job.encoding.classes is None) or (
        metric == "auc" and job.family.name != "binomial"
    ):
        raise ValueError(f"The metric {metric!r} does not apply to the {job.family.name} family.")
    return metric


@kernel("metric")
def _sums(
    metric: str, family: BaseFamily, eta: Array, y: Array, weights: Array
) -> tuple[Array, Array]:
    losses = _BY_ROW[metric](family, eta, y[:, None])
    losses = losses.sum(-1, keepdims=True) if family.width > 1 else losses
    return weighted(weights, losses).sum(0), weighted(weights, losses**2).sum(0)


@kernel()
def _mean(family: BaseFamily, eta: Array) -> Array:
    return family.mean(eta)


def _spread(mean: Array, square: Array, rows: int) -> Array:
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


def _called(metric: Callable, y: Array, prediction: Array, weights: Array) -> tuple[float, float]:
    losses = np.asarray(metric(y, prediction), float)
    if losses.shape == weights.shape:
        mean, square = (np.average(a, weights=weights) for a in (losses, losses**2))
        return mean, _spread(mean, square, len(y))
    if losses.ndim or np.ptp(weights) > 0:
        raise ValueError(
            "metric(y, prediction) must return one loss for each row. "
            "One number for all of them is allowed only when weights are equal."
        )
    return float(losses), 0.0


def _check_direction(metric: Callable, y: Array, prediction: Array, nearer: Array) -> None:
    before, after = (np.mean(metric(y, p)) for p in (prediction, nearer))
    if after > before + 1e-9 * abs(before):
        raise ValueError(
            "The metric rises as predictions near the truth, so it is a score, but the lam with "
            "the lowest value is chosen. Pass a loss, such as lambda y, p: -score(y, p)."
        )


class Scorer:
    """Takes a held-out set in blocks of at most `size` rows."""

    def __init__(self, metric: Any, job: Job, size: int) -> None:
        self.metric, self.family, self.mesh, self.size = metric, job.family, job.mesh, size
        self.totals: list[Any] = [0, 0.0, 0.0, 0.0]  # rows, weight, sum, sum of squares
        self.kept: list[tuple] = []  # AUC and functions see all the rows at once

    def add(self, eta: Array, y: np.ndarray, weights: np.ndarray) -> None:
        """eta has shape (rows, lams, targets or classes), and may already be padded."""
        m, eta = len(y), eta if len(eta) == self.size else padded(eta, self.size)
        if self.metric in _BY_ROW:
            sums = _sums(
                self.metric, self.family, eta, padded(y, self.size), padded(weights, self.size)
            )
            new = m, weights.sum(), *map(np.asarray, sums)
            self.totals = [a + b for a, b in zip(self.totals, new, strict=True)]
        else:
            values = eta if self.metric == "auc" else _mean(self.family, eta)
            self.kept.append((np.array(np.asarray(values)[:m]), y.copy(), weights.copy()))

    def result(self) -> Score | None:
        """None if no row was held out."""
        if self.metric in _BY_ROW:
            totals = zip(*cluster.gather(self.mesh, self.totals), strict=True)
            rows, weight, first, second = map(sum, totals)
            if not rows:
                return None
            return Score(weight, first / weight, _spread(first / weight, second / weight, rows))
        kept = [block for blocks in cluster.gather(self.mesh, self.kept) for block in blocks]
        if not kept:
            return None
        values, y, weights = map(np.concatenate, zip(*kept, strict=True))
        nearer = (values[:, 0] + y) / 2
        if self.family.width > 1:
            values, nearer, y = values[:, :, None], nearer[:, None], y.argmax(1)[:, None]
        if callable(self.metric):
            _check_direction(self.metric, y[:, 0], values[:, 0, 0], nearer[:, 0])
        scores = np.empty((2, *values.shape[1:3]))
        for lam, target in np.ndindex(scores.shape[1:]):
            seen = y[:, target], values[:, lam, target], weights
            scores[:, lam, target] = (
                _auc(*seen) if self.metric == "auc" else _called(self.metric, *seen)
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
