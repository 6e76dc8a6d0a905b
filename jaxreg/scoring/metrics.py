"""What `metric=` may be in the workflows: a name, a loss, or a scikit-learn scorer."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.extras import require
from jaxreg.inference.concordance import concordance
from jaxreg.linalg.arrays import Array
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.metrics import BUILT_IN, DEVIANCE, Metric, built_in, spread
from jaxreg.wording import either, option

LossFunction: TypeAlias = Callable[[np.ndarray, np.ndarray], ArrayLike]
# A name, a loss, or a scikit-learn scorer.
MetricRule: TypeAlias = str | LossFunction | Callable[..., float]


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


def _concordance(eta: Array, y: Array, weights: Array) -> tuple[float, float]:
    return concordance(*map(np.asarray, (eta[:, 0], y, weights))), 0.0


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


def _from_scikit_learn(
    metric: str | Callable[..., float], family: BaseFamily, classes: np.ndarray | None
) -> Metric:
    metrics = require("sklearn.metrics", "sklearn")
    from jaxreg.scoring.scikit_learn import scored

    if isinstance(metric, str) and metric not in metrics.get_scorer_names():
        raise ValueError(
            f"Unknown metric {metric!r}. Use {', '.join(map(repr, BUILT_IN))}, "
            + either(
                "a function, or a scikit-learn scorer or its name",
                "or a scikit-learn scorer's name",
            )
            + ", such as 'f1'."
        )
    named = getattr(metric, "_score_func", metric)
    name = metric if isinstance(metric, str) else getattr(named, "__name__", "score")
    by_set = partial(scored, metrics.get_scorer(metric), family, classes)
    return Metric(name, by_set=by_set, larger_is_better=True)


def comparable(metric: MetricRule, delta_was_estimated: bool) -> MetricRule:
    """The absolute error stands in for the deviance of a Huber fit that chose its own delta.

    Huber's loss shrinks with delta, so it would favour a model that overfits its training rows.
    """
    return "mae" if metric == "deviance" and delta_was_estimated else metric


def as_metric(metric: MetricRule, family: BaseFamily, classes: np.ndarray | None) -> Metric:
    if family.is_survival:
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
    if callable(metric) or metric not in BUILT_IN or (metric == "r2" and classes is not None):
        return _from_scikit_learn(metric, family, classes)  # type: ignore[arg-type]
    return built_in(metric, family)
