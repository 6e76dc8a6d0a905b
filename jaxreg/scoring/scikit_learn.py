"""Apply a scikit-learn scorer to predictions that are already made.

A scorer is called as `scorer(estimator, X, y)`, and asks the estimator to predict X. But
cross-validation has already predicted the held-out rows, for all the lams at once. So the scorer is
given a stand-in estimator that returns those predictions, and a placeholder for X.
"""

from collections.abc import Callable

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from jaxreg.objective.families import BaseFamily


class _PlaceholderX:
    """What a scorer gets for X. It can only be passed on to the estimator."""

    def __getattr__(self, name: str) -> None:
        raise TypeError("A scorer given as metric= can pass X to the estimator, but not read it.")


class _StandInRegressor(RegressorMixin, BaseEstimator):
    """Returns stored predictions. `mean` has the shape (rows, 1)."""

    def __init__(self, mean: np.ndarray) -> None:
        self.mean = mean

    def predict(self, X: _PlaceholderX) -> np.ndarray:
        return self.mean[:, 0]


class _StandInClassifier(ClassifierMixin, BaseEstimator):
    """Returns stored predictions. `mean` and `eta` have one column, or one for each class."""

    def __init__(self, mean: np.ndarray, eta: np.ndarray, classes: np.ndarray) -> None:
        self.mean = mean
        self.eta = eta
        self.classes_ = classes

    def decision_function(self, X: _PlaceholderX) -> np.ndarray:
        if len(self.classes_) > 2:
            return self.eta
        # For two classes, scikit-learn expects a vector: the log-odds of the second class.
        if self.eta.shape[1] == 1:
            return self.eta[:, 0].copy()
        return self.eta[:, 1] - self.eta[:, 0]

    def predict_proba(self, X: _PlaceholderX) -> np.ndarray:
        if self.mean.shape[1] > 1:
            return self.mean
        return np.c_[1 - self.mean, self.mean]

    def predict(self, X: _PlaceholderX) -> np.ndarray:
        most_likely = self.predict_proba(X).argmax(1)
        return self.classes_[most_likely]


def apply_scorer(
    scorer: Callable[..., float],
    family: BaseFamily,
    classes: np.ndarray | None,
    eta: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
) -> tuple[float, float]:
    """Return the score of one fit on one set of rows, and 0 for its unknown standard error.

    eta and the encoded y have the shape (rows, 1), or (rows, classes) for a multinomial.
    """
    mean = np.asarray(family.mean(family.capped(eta)))
    if classes is None or (y % 1).any():  # Proportions are scored as numbers.
        estimator = _StandInRegressor(mean)
        truth = y[:, 0]
    else:
        estimator = _StandInClassifier(mean, eta, classes)
        class_numbers = y.argmax(1) if family.n_outputs > 1 else y[:, 0].astype(int)
        truth = classes[class_numbers]

    # Not every scorer takes weights, so they are passed only if they differ.
    keywords = {"sample_weight": weights} if np.ptp(weights) else {}
    try:
        score = scorer(estimator, _PlaceholderX(), truth, **keywords)
    except ValueError as error:
        raise ValueError(
            f"The scorer given as metric= fails on a fold: {error}. Choose one that suits y, or "
            "set its options, such as pos_label, with sklearn.metrics.make_scorer."
        ) from error
    return score, 0.0
