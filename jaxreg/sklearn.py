"""scikit-learn estimators over `fit` and `fit_cv`."""

import sys
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self, TypeGuard

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_expit, log_softmax

from jaxreg.data import devices
from jaxreg.data.by_name import check_target_is_no_feature, split_off
from jaxreg.data.devices import DeviceChoice
from jaxreg.data.inputs import Features, PerRow, as_weights
from jaxreg.extras import require
from jaxreg.linalg.arrays import refuse_jax_sparse
from jaxreg.model.model import Model
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.families import BaseFamily, family_name
from jaxreg.objective.penalties import BasePenalty, as_penalty, penalty_name
from jaxreg.parameters import documented
from jaxreg.scoring.metrics import MetricRule
from jaxreg.tables.frames import is_frame
from jaxreg.tables.text import listing
from jaxreg.workflows.cv import fit_cv
from jaxreg.workflows.fit import fit
from jaxreg.workflows.holdout.splits import SplitRule

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.metrics import accuracy_score, r2_score  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data  # noqa: E402

if TYPE_CHECKING:
    from sklearn.utils import Tags

__all__ = ["GLMClassifier", "GLMClassifierCV", "GLMRegressor", "GLMRegressorCV"]

_estimator = documented(
    offset="The name of the column of X that holds the offset. Values go to `fit` and `predict`.",
    **dict.fromkeys(("exposure", "strata", "entry"), "The name of its column in X."),
)


_ARRAYS = {"accept_sparse": "csr", "ensure_all_finite": "allow-nan"}


def _has_gaps(X: Features) -> TypeGuard[np.ndarray]:
    """Selectors turn a frame into an array, and its gaps into NaN."""
    return isinstance(X, np.ndarray) and X.dtype.kind == "f" and bool(np.isnan(X.sum()))


def _filled(X: np.ndarray, weights: PerRow) -> np.ndarray:
    """With each column's mean in its gaps, as a frame's are."""
    known = np.ma.masked_array(X, np.isnan(X))
    means = np.ma.average(known, 0, as_weights(weights, len(known)))
    return np.where(known.mask, np.ma.filled(means, 0), known.data)


def _goes_as_it_is(X: Features) -> bool:
    """A frame keeps its text and gaps, which the model encodes. A JAX array stays where it is."""
    return is_frame(X) or (isinstance(X, jax.Array) and X.ndim == 2)


# The estimators are dataclasses, so a parameter that an older pickle lacks has its default.
@dataclass(repr=False, eq=False, kw_only=True)
class _GLM(BaseEstimator):
    penalty: str | BasePenalty = "l2"
    intercept: bool = True
    standardize: bool = False
    tol: float | None = None
    max_steps: int | None = None
    offset: str | None = None
    device: DeviceChoice = None

    def __sklearn_clone__(self) -> Self:
        """A `jax.Device` cannot be copied, so clones share it."""
        without = copy(self).set_params(device=None)
        return BaseEstimator.__sklearn_clone__(without).set_params(device=self.device)

    def __getstate__(self) -> dict[str, object]:
        """Nor can it be pickled, so its platform and number are."""
        device = self.device
        stored = (device.platform, device.id) if isinstance(device, jax.Device) else device
        return super().__getstate__() | {"device": stored}

    def __setstate__(self, state: dict[str, object]) -> None:
        device = state.get("device")
        found = devices.find(*device) if isinstance(device, tuple) else device
        super().__setstate__(state | {"device": found})

    def __setattr__(self, name: str, value: object) -> None:
        """SelectFromModel knows a lasso only as "l1"."""
        lasso = name == "penalty" and isinstance(value, str) and penalty_name(value) == "l1"
        super().__setattr__(name, "l1" if lasso and value != "l1" else value)

    def set_params(self, **params: object) -> Self:
        if any(name.startswith("penalty__") for name in params):
            params["penalty"] = as_penalty(params.get("penalty", self.penalty))  # type: ignore[arg-type]
        return super().set_params(**params)

    def __sklearn_tags__(self) -> "Tags":
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    @property
    def coef_(self) -> np.ndarray:
        """One for each feature.

        scikit-learn's selectors take it to have one for each column of X, and offer no other way
        to be told. They get the largest of a category's coefficients.
        """
        if "coef_" not in vars(self):
            raise AttributeError("coef_ is set by fit.")
        coef, schema = vars(self)["coef_"], self.model_._context.schema
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if schema is None or not caller.startswith("sklearn.feature_selection"):
            return coef
        names = getattr(self, "feature_names_in_", schema.features)
        columns = [schema.features.get(name, np.zeros(0, int)) for name in names]
        return np.stack([abs(coef[..., at]).max(-1, initial=0) for at in columns], axis=-1)

    @coef_.setter
    def coef_(self, value: np.ndarray) -> None:
        self.__dict__["coef_"] = value

    def _training(self, X: Features, y: ArrayLike, **checks: bool) -> tuple[Features, np.ndarray]:
        refuse_jax_sparse("X", X)
        if not _goes_as_it_is(X):
            return validate_data(self, X, y, **_ARRAYS, **checks)
        validate_data(self, X, y, skip_check_array=True)
        return X, y if checks else column_or_1d(y, warn=True)  # type: ignore[return-value]

    def _rows(self, X: Features) -> Features:
        check_is_fitted(self)
        refuse_jax_sparse("X", X)
        X = validate_data(self, X, **_ARRAYS, reset=False, skip_check_array=_goes_as_it_is(X))
        means = self.model_._context.mean
        if means is not None and _has_gaps(X) and X.shape[1:] == means.shape:
            return np.where(np.isnan(X), means, X)
        return X

    def _model(self, X: Features, y: ArrayLike, offset: PerRow, **given: object) -> Model:
        if offset is not None and self.offset is not None:
            raise ValueError("offset is given both to the estimator and to fit. Leave one out.")
        options = self.get_params(deep=False) | given
        options |= {} if offset is None else {"offset": offset}
        options.pop("class_weight", None)
        X = _filled(X, options["weights"]) if _has_gaps(X) else X
        model = (fit if "lam" in options else fit_cv)(X, y, **options)
        self.model_, self.lam_ = model, model.lam
        return model

    def _fit(
        self, X: Features, y: ArrayLike, weights: PerRow, offset: PerRow, **given: PerRow
    ) -> Self:
        raise NotImplementedError


@dataclass(repr=False, eq=False, kw_only=True)
class _Regressor(RegressorMixin, _GLM):
    family: str | BaseFamily = "gaussian"
    exposure: str | None = None
    strata: str | None = None
    entry: str | None = None

    def __sklearn_tags__(self) -> "Tags":
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        name = getattr(self.family, "name", family_name(self.family))
        tags.target_tags.positive_only = name in (
            "poisson",
            "gamma",
            "tweedie",
            "negative_binomial",
        )
        return tags

    def _fit(
        self, X: Features, y: ArrayLike, weights: PerRow, offset: PerRow, **given: PerRow
    ) -> Self:
        X, y = self._training(X, y, multi_output=True, y_numeric=True)
        model = self._model(X, y, offset, weights=weights, **given)
        self.coef_, self.intercept_ = model.coef.T, model.intercept
        return self

    def predict(self, X: Features, offset: PerRow = None) -> np.ndarray:
        X = self._rows(X)
        return np.asarray(self.model_.predict(X, offset=offset))

    def score(
        self, X: Features, y: ArrayLike, sample_weight: PerRow = None, offset: PerRow = None
    ) -> float:
        """R^2, or for Cox the concordance."""
        check_aligned(X=X, y=y, sample_weight=sample_weight, offset=offset)
        check_is_fitted(self)
        if not self.model_.family.is_survival:
            return r2_score(y, self.predict(X, offset), sample_weight=sample_weight)
        return self.model_.score(self._rows(X), y, "concordance", sample_weight, offset)


def _weighted_by_class(
    rule: Mapping[object, float] | str, y: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    classes, index = np.unique(y, return_inverse=True)
    if rule == "balanced":
        totals = np.bincount(index, weights)
        return (
            weights * totals.sum() / np.count_nonzero(totals) / np.where(totals, totals, 1)[index]
        )
    if not isinstance(rule, Mapping):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict; got {rule!r}.")
    labels = classes.tolist()
    # A class may be absent from a fold, but not while another goes unnamed.
    if rule.keys() - labels and set(labels) - rule.keys():
        raise ValueError(
            f"class_weight names {listing(rule.keys() - labels)}, "
            f"but the classes are {listing(labels)}."
        )
    return weights * np.array([rule.get(label, 1.0) for label in labels])[index]


@dataclass(repr=False, eq=False, kw_only=True)
class _Classifier(ClassifierMixin, _GLM):
    class_weight: Mapping[object, float] | str | None = None

    def _fit(
        self, X: Features, y: ArrayLike, weights: PerRow, offset: PerRow, **given: PerRow
    ) -> Self:
        if is_frame(X):
            check_target_is_no_feature(X, y)
        X, y = self._training(X, y)
        check_classification_targets(y)
        X, [named] = split_off(X, weights)
        weights = as_weights(named, len(y))
        if self.class_weight is not None:
            weights = _weighted_by_class(self.class_weight, y, weights)
        family = "multinomial" if len(np.unique(y[weights > 0])) > 2 else "binomial"
        model = self._model(X, y, offset, weights=weights, family=family, **given)
        self.classes_ = np.asarray(model.classes, y.dtype)
        self.coef_, self.intercept_ = np.atleast_2d(model.coef.T), np.atleast_1d(model.intercept)
        return self

    def decision_function(self, X: Features, offset: PerRow = None) -> np.ndarray:
        X = self._rows(X)
        return np.asarray(self.model_._predictor(X, offset))

    def predict_log_proba(self, X: Features, offset: PerRow = None) -> np.ndarray:
        eta = self.decision_function(X, offset)
        return log_softmax(eta, axis=1) if eta.ndim == 2 else log_expit(np.c_[-eta, eta])

    def predict_proba(self, X: Features, offset: PerRow = None) -> np.ndarray:
        X = self._rows(X)
        p = np.asarray(self.model_.predict(X, offset=offset))
        return p if p.ndim == 2 else np.column_stack([1 - p, p])

    def predict(self, X: Features, offset: PerRow = None) -> np.ndarray:
        X = self._rows(X)
        return np.asarray(self.model_.classify(X, offset=offset), self.classes_.dtype)

    def score(
        self, X: Features, y: ArrayLike, sample_weight: PerRow = None, offset: PerRow = None
    ) -> float:
        """The accuracy."""
        check_aligned(X=X, y=y, sample_weight=sample_weight, offset=offset)
        return accuracy_score(y, self.predict(X, offset), sample_weight=sample_weight)


@dataclass(repr=False, eq=False)
class _OneLam(_GLM):
    lam: ArrayLike = 1.0

    @documented()
    def fit(
        self, X: Features, y: ArrayLike, sample_weight: PerRow = None, offset: PerRow = None
    ) -> Self:
        """Fit at `lam`."""
        check_aligned(X=X, y=y, sample_weight=sample_weight, offset=offset)
        return self._fit(X, y, sample_weight, offset)


@dataclass(repr=False, eq=False, kw_only=True)
class _ChosenLam(_GLM):
    lams: ArrayLike | None = field(default=None, kw_only=False)
    cv: SplitRule | None = 5
    rule: str = "min"
    metric: MetricRule = "deviance"
    seed: int = 0
    relax: bool = False
    scale_lam: bool = False

    @documented()
    def fit(
        self,
        X: Features,
        y: ArrayLike,
        sample_weight: PerRow = None,
        groups: PerRow = None,
        offset: PerRow = None,
    ) -> Self:
        """Choose lam by cross-validation, and fit all the rows at it."""
        check_aligned(X=X, y=y, sample_weight=sample_weight, groups=groups, offset=offset)
        return self._fit(X, y, sample_weight, offset, groups=groups)


@_estimator
@dataclass(repr=False, eq=False)
class GLMRegressor(_Regressor, _OneLam):
    """`jaxreg.fit` as a regressor. The `Model` is kept as `model_`."""


@_estimator
@dataclass(repr=False, eq=False)
class GLMClassifier(_Classifier, _OneLam):
    """`jaxreg.fit` as a classifier: binomial for two classes, and multinomial for more."""


@_estimator
@dataclass(repr=False, eq=False, kw_only=True)
class GLMRegressorCV(_Regressor, _ChosenLam):
    """`jaxreg.fit_cv` as a regressor. The choice is `lam_`, and the scores are in `model_.cv`."""

    per_target: bool = False


@_estimator
@dataclass(repr=False, eq=False)
class GLMClassifierCV(_Classifier, _ChosenLam):
    """`jaxreg.fit_cv` as a classifier. The choice is `lam_`, and the scores are in `model_.cv`."""
