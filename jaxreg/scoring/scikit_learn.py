"""scikit-learn's scorers, which ask an estimator, on predictions that are already made."""

from collections.abc import Callable

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from jaxreg.objective.families import BaseFamily


class _HeldOutRows:
    """What a scorer gets for X. It can only be passed on to the estimator."""

    def __getattr__(self, name: str) -> None:
        raise TypeError("A scorer given as metric= can pass X to the estimator, but not read it.")


class _KnownValues(RegressorMixin, BaseEstimator):
    def __init__(self, mean: np.ndarray) -> None:
        self.mean = mean

    def predict(self, X: _HeldOutRows) -> np.ndarray:
        return self.mean[:, 0]


class _KnownClasses(ClassifierMixin, BaseEstimator):
    def __init__(self, mean: np.ndarray, eta: np.ndarray, classes: np.ndarray) -> None:
        self.mean, self.eta, self.classes_ = mean, eta, classes

    def decision_function(self, X: _HeldOutRows) -> np.ndarray:
        return self.eta if len(self.classes_) > 2 else self.eta[:, -1] - self.eta[:, :-1].sum(1)

    def predict_proba(self, X: _HeldOutRows) -> np.ndarray:
        return self.mean if self.mean.shape[1] > 1 else np.c_[1 - self.mean, self.mean]

    def predict(self, X: _HeldOutRows) -> np.ndarray:
        return self.classes_[self.predict_proba(X).argmax(1)]


def scored(
    scorer: Callable[..., float],
    family: BaseFamily,
    classes: np.ndarray | None,
    eta: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
) -> tuple[float, float]:
    """One held-out set's score. Its standard error is unknown."""
    mean, weighted = (
        np.asarray(family.mean(family.capped(eta))),
        {"sample_weight": weights} if np.ptp(weights) else {},
    )
    if classes is None or (y % 1).any():  # proportions are scored as numbers
        estimator, truth = _KnownValues(mean), y[:, 0]
    else:
        estimator = _KnownClasses(mean, eta, classes)
        truth = classes[y.argmax(1) if family.n_outputs > 1 else y[:, 0].astype(int)]
    try:
        return scorer(estimator, _HeldOutRows(), truth, **weighted), 0.0
    except ValueError as error:
        raise ValueError(
            f"The scorer given as metric= fails on a fold: {error}. Choose one that suits y, or "
            "set its options, such as pos_label, with sklearn.metrics.make_scorer."
        ) from error
