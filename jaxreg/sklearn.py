"""scikit-learn estimators over `fit` and `fit_cv`."""

from typing import Any, Self

import numpy as np

from jaxreg.extras import require
from jaxreg.tables.frames import is_frame
from jaxreg.workflows.cv import fit_cv
from jaxreg.workflows.data.inputs import as_weights
from jaxreg.workflows.fit import fit
from jaxreg.workflows.results.model import Model

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data  # noqa: E402

__all__ = ["GLMClassifier", "GLMClassifierCV", "GLMRegressor", "GLMRegressorCV"]


class _GLM(BaseEstimator):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _training(self, X: Any, y: Any, **checks: bool) -> tuple[Any, Any]:
        if not is_frame(X):
            return validate_data(self, X, y, accept_sparse="csr", **checks)
        # A frame keeps its text columns and gaps, which the model encodes itself.
        validate_data(self, X, y, skip_check_array=True)
        return X, y if checks else column_or_1d(y, warn=True)

    def _rows(self, X: Any) -> Any:
        check_is_fitted(self)
        return validate_data(
            self, X, accept_sparse="csr", reset=False, skip_check_array=is_frame(X)
        )

    def _model(self, X: Any, y: Any, **given: Any) -> Model:
        options = self.get_params(deep=False) | given
        model = (fit if "lam" in options else fit_cv)(X, y, **options)
        self.model_, self.lam_ = model, model.lam
        return model


class _Regressor(RegressorMixin, _GLM):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        name = getattr(self.family, "name", self.family)
        tags.target_tags.positive_only = name in ("poisson", "gamma", "tweedie")
        return tags

    def _fit(self, X: Any, y: Any, **given: Any) -> Self:
        model = self._model(*self._training(X, y, multi_output=True, y_numeric=True), **given)
        self.coef_, self.intercept_ = model.coef.T, model.intercept
        return self

    def predict(self, X: Any) -> np.ndarray:
        X = self._rows(X)
        return self.model_.predict(X)


class _Classifier(ClassifierMixin, _GLM):
    def _fit(self, X: Any, y: Any, **given: Any) -> Self:
        X, y = self._training(X, y)
        check_classification_targets(y)
        used = y[as_weights(given["weights"], len(y)) > 0]
        family = "multinomial" if len(np.unique(used)) > 2 else "binomial"
        model = self._model(X, y, family=family, **given)
        self.classes_ = np.asarray(model.classes, y.dtype)
        self.coef_, self.intercept_ = np.atleast_2d(model.coef.T), np.atleast_1d(model.intercept)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        X = self._rows(X)
        return self.model_._predictor(X, None)

    def predict_proba(self, X: Any) -> np.ndarray:
        X = self._rows(X)
        p = self.model_.predict(X)
        return p if p.ndim == 2 else np.column_stack([1 - p, p])

    def predict(self, X: Any) -> np.ndarray:
        X = self._rows(X)
        return self.model_.classify(X).astype(self.classes_.dtype)


class _OneLam:
    _fit: Any

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._fit(X, y, weights=sample_weight)


class _ChosenLam:
    _fit: Any

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        return self._fit(X, y, weights=sample_weight, groups=groups)


class GLMRegressor(_OneLam, _Regressor):
    """`jaxreg.fit` as a regressor. The `Model` is kept as `model_`."""

    def __init__(
        self,
        lam: float = 1.0,
        *,
        family: Any = "gaussian",
        penalty: Any = "l2",
        intercept: bool = True,
        standardize: bool = False,
    ) -> None:
        self.lam, self.family, self.penalty = lam, family, penalty
        self.intercept, self.standardize = intercept, standardize


class GLMClassifier(_OneLam, _Classifier):
    """`jaxreg.fit` as a classifier: binomial for two classes, and multinomial for more."""

    def __init__(
        self,
        lam: float = 1.0,
        *,
        penalty: Any = "l2",
        intercept: bool = True,
        standardize: bool = False,
    ) -> None:
        self.lam, self.penalty, self.intercept, self.standardize = (
            lam,
            penalty,
            intercept,
            standardize,
        )


class GLMRegressorCV(_ChosenLam, _Regressor):
    """`jaxreg.fit_cv` as a regressor. The choice is `lam_`, and the scores are in `model_.cv`."""

    def __init__(
        self,
        lams: Any = None,
        *,
        cv: Any = 5,
        rule: str = "min",
        metric: Any = "deviance",
        per_target: bool = False,
        seed: int = 0,
        family: Any = "gaussian",
        penalty: Any = "l2",
        intercept: bool = True,
        standardize: bool = False,
    ) -> None:
        self.per_target, self.family, self.penalty = per_target, family, penalty
        self.lams, self.cv, self.rule, self.metric, self.seed = lams, cv, rule, metric, seed
        self.intercept, self.standardize = intercept, standardize


class GLMClassifierCV(_ChosenLam, _Classifier):
    """`jaxreg.fit_cv` as a classifier. The choice is `lam_`, and the scores are in `model_.cv`."""

    def __init__(
        self,
        lams: Any = None,
        *,
        cv: Any = 5,
        rule: str = "min",
        metric: Any = "deviance",
        seed: int = 0,
        penalty: Any = "l2",
        intercept: bool = True,
        standardize: bool = False,
    ) -> None:
        self.lams, self.cv, self.rule, self.metric, self.seed = lams, cv, rule, metric, seed
        self.penalty, self.intercept, self.standardize = penalty, intercept, standardize
