"""The measures that held-out predictions are judged by."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.extras import require
from jaxreg.inference.concordance import concordance
from jaxreg.linalg.arrays import Array, namespace
from jaxreg.objective.families import BaseFamily
from jaxreg.wording import either, option
from jaxreg.workflows.data.encoding import Encoding

LossFunction: TypeAlias = Callable[[np.ndarray, np.ndarray], ArrayLike]
# A name, a loss, or a scikit-learn scorer.
MetricRule: TypeAlias = str | LossFunction | Callable[..., float]
RowLoss: TypeAlias = Callable[[BaseFamily, Array, Array], Array]
# From one fit's eta (rows, classes), y and the weights: the score and its standard error.
SetScore: TypeAlias = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[float, float]]


class Metric(NamedTuple):
    """It has a loss for each row, or else sees a whole held-out set at once."""

    name: str
    by_row: RowLoss | None = None
    by_set: SetScore | None = None
    larger_is_better: bool = False
    check: Callable[[np.ndarray, np.ndarray], None] | None = None  # tried on one fit of each set


def _deviance(family: BaseFamily, eta: Array, y: Array) -> Array:
    return 2 * family.loss(family.capped(eta), y)


def _absolute_error(family: BaseFamily, eta: Array, y: Array) -> Array:
    return namespace(eta).abs(family.mean(family.capped(eta)) - y)


def _error_rate(family: BaseFamily, eta: Array, y: Array) -> Array:
    if family.n_outputs == 1:
        return abs((eta > 0) - y)
    return y * (eta.argmax(-1, keepdims=True) != np.arange(family.n_outputs))


def spread(mean: np.ndarray, square: np.ndarray, rows: float) -> np.ndarray:
    return np.sqrt(np.maximum(square - mean**2, 0) / max(rows - 1, 1))


def _auc(eta: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The chance that a positive outranks a negative, and DeLong's standard error."""
    level, y = np.unique(eta[:, 0], return_inverse=True)[1], y[:, 0]
    positive, negative = (np.bincount(level, weights * share) for share in (y, 1 - y))
    if not (positive.any() and negative.any()):
        raise ValueError("AUC needs both classes in each held-out fold. Use fewer folds.")
    positive, negative = positive / positive.sum(), negative / negative.sum()
    beats, beaten = negative.cumsum() - negative / 2, 1 - positive.cumsum() + positive / 2
    area = positive @ beats
    errors = (
        spread(area, positive @ beats**2, y.sum()),
        spread(area, negative @ beaten**2, (1 - y).sum()),
    )
    return area, np.hypot(*errors)


def _as_given(family: BaseFamily, y: np.ndarray, mean: Array) -> tuple[np.ndarray, np.ndarray]:
    """y and the prediction as a user's function takes them."""
    if family.n_outputs == 1:
        return y[:, 0], np.asarray(mean)[:, 0]
    return y.argmax(1), np.asarray(mean)


def _check_is_loss(
    metric: LossFunction, family: BaseFamily, eta: np.ndarray, y: np.ndarray
) -> None:
    means = family.mean(eta), (family.mean(eta) + y) / 2
    before, nearer = (np.asarray(metric(*_as_given(family, y, mean))).mean() for mean in means)
    if nearer > before + 1e-9 * abs(before):
        raise ValueError(
            "The metric rises as predictions near the truth, so it is a score, but the lam with "
            "the lowest value is chosen. Pass a loss, such as lambda y, p: -score(y, p), or a "
            "scikit-learn scorer."
        )


def _called(
    metric: LossFunction, family: BaseFamily, eta: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    losses = np.asarray(metric(*_as_given(family, y, family.mean(family.capped(eta)))), float)
    if losses.shape == weights.shape:
        mean, square = (np.average(a, weights=weights) for a in (losses, losses**2))
        return mean, float(spread(mean, square, len(y)))
    if losses.ndim or np.ptp(weights) > 0:
        raise ValueError(
            "metric(y, prediction) must return one loss for each row. "
            "One number for all of them is allowed only when weights are equal."
        )
    return float(losses), 0.0


DEVIANCE = Metric("deviance", by_row=_deviance)
_BUILT_IN = {
    "deviance": DEVIANCE,
    "mae": Metric("mae", by_row=_absolute_error),
    "error_rate": Metric("error_rate", by_row=_error_rate),
    "auc": Metric("auc", by_set=_auc, larger_is_better=True),
}


def _concordance(eta: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    return concordance(eta[:, 0], y, weights), 0.0


def _for_survival(metric: MetricRule, family: BaseFamily) -> Metric:
    if metric not in ("deviance", "concordance"):
        raise ValueError(
            f"The metric {metric!r} does not apply to the {family.name} family. "
            "Use 'deviance' or 'concordance'."
        )
    if metric == "deviance":
        return DEVIANCE
    return Metric("concordance", by_set=_concordance, larger_is_better=True)


def _is_scorer(metric: Callable[..., object]) -> bool:
    """A scorer needs three arguments, (estimator, X, y), where a loss needs two."""
    try:
        inspect.signature(metric).bind("y", "prediction")
    except TypeError:
        return True
    except ValueError:  # it has no signature, being written in C
        pass
    return False


def _from_scikit_learn(metric: str | Callable[..., float], encoding: Encoding) -> Metric:
    metrics = require("sklearn.metrics", "sklearn")
    from jaxreg.workflows.selection.scorers import scored

    if isinstance(metric, str) and metric not in metrics.get_scorer_names():
        raise ValueError(
            f"Unknown metric {metric!r}. Use {', '.join(map(repr, _BUILT_IN))}, "
            + either(
                "a function, or a scikit-learn scorer or its name",
                "or a scikit-learn scorer's name",
            )
            + ", such as 'r2'."
        )
    named = getattr(metric, "_score_func", metric)
    name = metric if isinstance(metric, str) else getattr(named, "__name__", "score")
    by_set = partial(scored, metrics.get_scorer(metric), encoding.family, encoding.classes)
    return Metric(name, by_set=by_set, larger_is_better=True)


def as_metric(metric: MetricRule, encoding: Encoding) -> Metric:
    family = encoding.family
    if family.couples_rows:
        return _for_survival(metric, family)
    if metric == "concordance":
        raise ValueError(
            f"The metric 'concordance' is for {option('family', 'cox')}. For classes, use 'auc'."
        )
    if callable(metric) and not _is_scorer(metric):
        return Metric(
            getattr(metric, "__name__", "metric"),
            by_set=partial(_called, metric, family),
            check=partial(_check_is_loss, metric, family),
        )
    if callable(metric) or metric not in _BUILT_IN:
        return _from_scikit_learn(metric, encoding)  # type: ignore[arg-type]
    if (metric == "error_rate" and encoding.classes is None) or (
        metric == "auc" and family.name != "binomial"
    ):
        raise ValueError(f"The metric {metric!r} does not apply to the {family.name} family.")
    return _BUILT_IN[metric]
