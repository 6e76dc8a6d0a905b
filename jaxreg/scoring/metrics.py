"""Turn the `metric=` argument of `fit_cv` and `Model.score` into a `Metric`.

The argument may be:

- the name of a built-in metric, such as "deviance" or "auc" (see `objective/metrics.py`);
- a loss, `metric(y, prediction)`, for which lower is better;
- a scikit-learn scorer, `metric(estimator, X, y)`, or its name, for which higher is better.

The last two need all of a set's rows at once. So they become a `Metric.by_set`, which is a function
of (eta, y, weights) for one fit that returns the score and its standard error, or 0 if not known.
"""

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
from jaxreg.objective.metrics import BUILT_IN, DEVIANCE, Metric, built_in, standard_error_of_mean
from jaxreg.wording import either, option

LossFunction: TypeAlias = Callable[[np.ndarray, np.ndarray], ArrayLike]
# What `metric=` may be: a name, a loss, or a scikit-learn scorer.
MetricRule: TypeAlias = str | LossFunction | Callable[..., float]

# `_check_is_loss` puts a relative rise of up to this size down to rounding. It is a tuning choice.
_ROUNDING_TOLERANCE = 1e-9


def as_metric(metric: MetricRule, family: BaseFamily, classes: np.ndarray | None) -> Metric:
    """Return the `Metric` for a `metric=` argument. `classes` holds a classifier's labels."""
    if family.is_survival:
        return _survival_metric(metric, family)
    if metric == "concordance":
        raise ValueError(
            f"The metric 'concordance' is for {option('family', 'cox')}. For classes, use 'auc'."
        )

    if callable(metric):
        if _is_scorer(metric):
            return _scikit_learn_metric(metric, family, classes)  # type: ignore[arg-type]
        return _loss_metric(metric, family)

    # The built-in "r2" is for regression only, so a classifier gets scikit-learn's.
    is_classifier_r2 = metric == "r2" and classes is not None
    if metric not in BUILT_IN or is_classifier_r2:
        return _scikit_learn_metric(metric, family, classes)
    return built_in(metric, family)


def comparable(metric: MetricRule, delta_was_estimated: bool) -> MetricRule:
    """Return "mae" in place of "deviance" for a Huber fit that estimated its own delta.

    Huber's loss shrinks with delta, and delta shrinks with the training residuals. So the deviance
    would favour a model that overfits its training rows.
    """
    if metric == "deviance" and delta_was_estimated:
        return "mae"
    return metric


# Survival models.


def _survival_metric(metric: MetricRule, family: BaseFamily) -> Metric:
    if metric == "deviance":
        return DEVIANCE
    if metric == "concordance":
        return Metric("concordance", by_set=_concordance, larger_is_better=True)
    raise ValueError(
        f"The metric {metric!r} does not apply to the {family.name} family. "
        "Use 'deviance' or 'concordance'."
    )


def _concordance(eta: Array, y: Array, weights: Array) -> tuple[float, float]:
    risk = np.asarray(eta[:, 0])
    return concordance(risk, np.asarray(y), np.asarray(weights)), 0.0


# The user's own loss.


def _loss_metric(loss: LossFunction, family: BaseFamily) -> Metric:
    return Metric(
        getattr(loss, "__name__", "metric"),
        by_set=partial(_mean_loss, loss, family),
        check=partial(_check_is_loss, loss, family),
    )


def _call_loss(loss: LossFunction, family: BaseFamily, y: np.ndarray, mean: Array) -> ArrayLike:
    """Call the user's loss on two vectors, or on class numbers and a matrix of probabilities."""
    prediction = np.asarray(mean)
    if family.n_outputs == 1:
        return loss(y[:, 0], prediction[:, 0])
    return loss(y.argmax(1), prediction)


def _mean_loss(
    loss: LossFunction, family: BaseFamily, eta: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    """Return the weighted mean of the user's loss, and its standard error."""
    prediction = family.mean(family.capped(eta))
    losses = np.asarray(_call_loss(loss, family, y, prediction), float)
    if losses.shape == weights.shape:
        mean = np.average(losses, weights=weights)
        mean_square = np.average(losses**2, weights=weights)
        return mean, float(standard_error_of_mean(mean, mean_square, len(y)))

    # The function never saw the weights, so its own average is right only if they are equal.
    if losses.ndim > 0 or np.ptp(weights) > 0:
        raise ValueError(
            "metric(y, prediction) must return one loss for each row. "
            "One number for all of them is allowed only when weights are equal."
        )
    return float(losses), 0.0


def _check_is_loss(loss: LossFunction, family: BaseFamily, eta: np.ndarray, y: np.ndarray) -> None:
    """Refuse a function that rises when the predictions are moved halfway to the truth."""
    prediction = family.mean(eta)
    improved = (prediction + y) / 2
    before = np.asarray(_call_loss(loss, family, y, prediction)).mean()
    after = np.asarray(_call_loss(loss, family, y, improved)).mean()
    if after > before + _ROUNDING_TOLERANCE * abs(before):
        raise ValueError(
            "The metric gets larger as the predictions improve, but fit_cv chooses the lam with "
            "the lowest value. Pass a loss, such as lambda y, p: -score(y, p), or a "
            "scikit-learn scorer."
        )


# scikit-learn's scorers.


def _is_scorer(metric: Callable[..., object]) -> bool:
    """Return whether a function is a scorer, which cannot be called with just two arguments."""
    try:
        inspect.signature(metric).bind("y", "prediction")
    except TypeError:
        return True
    except ValueError:  # A function that is written in C may have no signature.
        return False
    return False


def _scikit_learn_metric(
    metric: str | Callable[..., float], family: BaseFamily, classes: np.ndarray | None
) -> Metric:
    """Return the `Metric` for a scorer, or for any name that is not built in."""
    sklearn_metrics = require("sklearn.metrics", "sklearn")
    from jaxreg.scoring.scikit_learn import apply_scorer

    if isinstance(metric, str):
        _check_scorer_name(metric, sklearn_metrics.get_scorer_names())
        name = metric
    else:
        # A scorer from `make_scorer` has no name, but the function that it wraps does.
        function = getattr(metric, "_score_func", metric)
        name = getattr(function, "__name__", "score")

    scorer = sklearn_metrics.get_scorer(metric)
    by_set = partial(apply_scorer, scorer, family, classes)
    return Metric(name, by_set=by_set, larger_is_better=True)


def _check_scorer_name(name: str, scorer_names: list[str]) -> None:
    if name in scorer_names:
        return
    built_in_names = ", ".join(map(repr, BUILT_IN))
    others = either(
        "a function, or a scikit-learn scorer or its name", "or a scikit-learn scorer's name"
    )
    raise ValueError(
        f"Unknown metric {name!r}. Use {built_in_names}, {others}, such as 'f1'. For linear "
        "regression, 'deviance' is the mean squared error."
    )
