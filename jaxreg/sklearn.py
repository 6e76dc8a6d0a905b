"""scikit-learn estimators that wrap `fit` and `fit_cv`, for use in pipelines and searches.

Each of the four public estimators joins two private bases, both of which derive from `_GLM`. One
says what is predicted, and the other where lam comes from:

                      _FixedLam        _CrossValidatedLam
    _Regressor        GLMRegressor     GLMRegressorCV
    _Classifier       GLMClassifier    GLMClassifierCV

A call of `fit` starts in the base for lam, which supplies the signature. It goes on to `_fit` in
the regressor or classifier, which prepares y, and then to `_GLM._fit_model`, which calls jaxreg.
Apart from `class_weight`, an estimator's parameters are jaxreg's arguments, passed on by name.

The estimators are dataclasses. That writes the `__init__` which scikit-learn inspects. It also
makes each default a class attribute, so an older pickle that lacks a parameter gets the default.
"""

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

# If scikit-learn is absent, this says how to install it before the imports below can fail.
require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.metrics import accuracy_score, r2_score  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data  # noqa: E402

if TYPE_CHECKING:
    from sklearn.utils import Tags

__all__ = ["GLMClassifier", "GLMClassifierCV", "GLMRegressor", "GLMRegressorCV"]

# What scikit-learn's validation lets through: sparse matrices, as CSR, and NaN but not infinity.
_ARRAY_CHECKS = {"accept_sparse": "csr", "ensure_all_finite": "allow-nan"}

# The families that cannot fit a negative y.
_NONNEGATIVE_FAMILIES = ("poisson", "gamma", "tweedie", "negative_binomial")


def _skips_array_checks(X: Features) -> bool:
    """Return whether X must bypass scikit-learn's conversion to a NumPy array.

    A data frame must keep its text and missing values, which the model encodes. A JAX array must
    stay on its device.
    """
    return is_frame(X) or (isinstance(X, jax.Array) and X.ndim == 2)


def _is_array_with_nan(X: Features) -> TypeGuard[np.ndarray]:
    """Return whether X is a NumPy array that has missing values.

    `jaxreg.fit` fills in the missing values of a data frame, but refuses NaN in an array.
    scikit-learn's feature selectors turn frames into arrays, so the estimators fill in both.
    """
    if not isinstance(X, np.ndarray) or X.dtype.kind != "f":
        return False
    # Any NaN makes the sum NaN, and a sum needs no temporary array of X's size.
    return bool(np.isnan(X.sum()))


def _filled_with_means(X: np.ndarray, weights: PerRow) -> np.ndarray:
    """Return X with each NaN replaced by its column's weighted mean, or by 0 if there is none."""
    masked = np.ma.masked_array(X, np.isnan(X))
    means = np.ma.average(masked, axis=0, weights=as_weights(weights, len(masked)))
    return np.where(masked.mask, np.ma.filled(means, 0), masked.data)


@dataclass(repr=False, eq=False, kw_only=True)
class _GLM(BaseEstimator):
    """The parameters, input checks and scikit-learn protocols that all four estimators share."""

    penalty: str | BasePenalty = "l2"
    intercept: bool = True
    standardize: bool = False
    tol: float | None = None
    max_steps: int | None = None
    offset: str | None = None
    device: DeviceChoice = None

    def __sklearn_clone__(self) -> Self:
        """Return an unfitted copy that shares the device, since a `jax.Device` cannot be copied."""
        without_device = copy(self).set_params(device=None)
        clone = BaseEstimator.__sklearn_clone__(without_device)
        return clone.set_params(device=self.device)

    def __getstate__(self) -> dict[str, object]:
        """Return the state to pickle. A `jax.Device` is stored as its platform and its number."""
        device = self.device
        stored = (device.platform, device.id) if isinstance(device, jax.Device) else device
        return super().__getstate__() | {"device": stored}

    def __setstate__(self, state: dict[str, object]) -> None:
        stored = state.get("device")
        device = devices.find(*stored) if isinstance(stored, tuple) else stored
        super().__setstate__(state | {"device": device})

    def __setattr__(self, name: str, value: object) -> None:
        """Store any name for the lasso as "l1", the only name that `SelectFromModel` recognizes."""
        is_lasso = name == "penalty" and isinstance(value, str) and penalty_name(value) == "l1"
        # "l1" itself is left alone, since `clone` checks that it gets back the very same object.
        if is_lasso and value != "l1":
            value = "l1"
        super().__setattr__(name, value)

    def set_params(self, **params: object) -> Self:
        """Set parameters, including those of the penalty, such as `penalty__l1_ratio`."""
        # A penalty that was given by name must become an object before it can take parameters.
        if any(name.startswith("penalty__") for name in params):
            penalty = params.get("penalty", self.penalty)
            params["penalty"] = as_penalty(penalty)  # type: ignore[arg-type]
        return super().set_params(**params)

    def __sklearn_tags__(self) -> "Tags":
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = True
        return tags

    @property
    def coef_(self) -> np.ndarray:
        """The coefficients, with one for each feature along the last axis.

        A categorical column of a data frame becomes several features. scikit-learn's feature
        selectors assume that there is one coefficient for each column, and there is no way to tell
        them otherwise. So they, and only they, get each column's largest absolute coefficient.
        """
        if "coef_" not in vars(self):
            raise AttributeError("coef_ is set by fit.")
        coef = vars(self)["coef_"]
        schema = self.model_._context.schema

        calling_module = sys._getframe(1).f_globals.get("__name__", "")
        if schema is None or not calling_module.startswith("sklearn.feature_selection"):
            return coef

        # A column with another role, such as the offset's, has no features, and so gets 0.
        no_features = np.zeros(0, int)
        largest = []
        for column in getattr(self, "feature_names_in_", schema.features):
            features = schema.features.get(column, no_features)
            largest.append(abs(coef[..., features]).max(axis=-1, initial=0))
        return np.stack(largest, axis=-1)

    @coef_.setter
    def coef_(self, value: np.ndarray) -> None:
        self.__dict__["coef_"] = value

    def _validate_training_data(
        self, X: Features, y: ArrayLike, **y_checks: bool
    ) -> tuple[Features, np.ndarray]:
        """Check X and y as scikit-learn expects, and record the number and names of X's columns.

        `y_checks` are options for `validate_data`. Without any, y must be a single column.
        """
        refuse_jax_sparse("X", X)
        if not _skips_array_checks(X):
            return validate_data(self, X, y, **_ARRAY_CHECKS, **y_checks)

        validate_data(self, X, y, skip_check_array=True)
        if not y_checks:
            y = column_or_1d(y, warn=True)
        return X, y  # type: ignore[return-value]

    def _validate_new_rows(self, X: Features) -> Features:
        """Check X against the training columns, and fill an array's NaN with the training means."""
        check_is_fitted(self)
        refuse_jax_sparse("X", X)
        X = validate_data(
            self, X, **_ARRAY_CHECKS, reset=False, skip_check_array=_skips_array_checks(X)
        )

        means = self.model_._context.mean
        if means is not None and _is_array_with_nan(X) and X.shape[1:] == means.shape:
            return np.where(np.isnan(X), means, X)
        return X

    def _fit_model(self, X: Features, y: ArrayLike, offset: PerRow, **arguments: object) -> Model:
        """Call jaxreg with the estimator's parameters and `arguments`. Set `model_` and `lam_`."""
        options = self.get_params(deep=False) | arguments
        # The classifier has already multiplied its class weights into the rows' weights.
        options.pop("class_weight", None)

        if offset is not None:
            if self.offset is not None:
                raise ValueError("offset is given both to the estimator and to fit. Leave one out.")
            options["offset"] = offset

        if _is_array_with_nan(X):
            X = _filled_with_means(X, options["weights"])

        workflow = fit if "lam" in options else fit_cv
        model = workflow(X, y, **options)
        self.model_ = model
        self.lam_ = model.lam
        return model

    def _fit(
        self, X: Features, y: ArrayLike, weights: PerRow, offset: PerRow, **arguments: PerRow
    ) -> Self:
        """Prepare the data, call `_fit_model`, and set the fitted attributes."""
        raise NotImplementedError


@dataclass(repr=False, eq=False, kw_only=True)
class _Regressor(RegressorMixin, _GLM):
    """The base of the estimators that predict a number, or the relative risk in a Cox model."""

    family: str | BaseFamily = "gaussian"
    exposure: str | None = None
    strata: str | None = None
    entry: str | None = None

    def __sklearn_tags__(self) -> "Tags":
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        # The family is either an object, which has a name, or a name that may be an alias.
        name = getattr(self.family, "name", family_name(self.family))
        tags.target_tags.positive_only = name in _NONNEGATIVE_FAMILIES
        return tags

    def _fit(
        self, X: Features, y: ArrayLike, weights: PerRow, offset: PerRow, **arguments: PerRow
    ) -> Self:
        X, y = self._validate_training_data(X, y, multi_output=True, y_numeric=True)
        model = self._fit_model(X, y, offset, weights=weights, **arguments)
        # jaxreg has a column of coefficients for each target, and scikit-learn has a row.
        self.coef_ = model.coef.T
        self.intercept_ = model.intercept
        return self

    def predict(self, X: Features, offset: PerRow = None) -> np.ndarray:
        """Return the predicted mean of each row, or for a Cox model its relative risk."""
        X = self._validate_new_rows(X)
        return np.asarray(self.model_.predict(X, offset=offset))

    def score(
        self, X: Features, y: ArrayLike, sample_weight: PerRow = None, offset: PerRow = None
    ) -> float:
        """Return the R^2 of the predictions, or for a Cox model their concordance."""
        check_aligned(X=X, y=y, sample_weight=sample_weight, offset=offset)
        check_is_fitted(self)
        if self.model_.family.is_survival:
            X = self._validate_new_rows(X)
            return self.model_.score(X, y, "concordance", sample_weight, offset)
        return r2_score(y, self.predict(X, offset), sample_weight=sample_weight)


def _apply_class_weight(
    class_weight: Mapping[object, float] | str, y: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return each row's weight, multiplied by the factor that `class_weight` gives its class."""
    classes, class_of_row = np.unique(y, return_inverse=True)

    if class_weight == "balanced":
        # The total weight is shared equally among the classes that have any weight.
        class_totals = np.bincount(class_of_row, weights)
        classes_with_weight = np.count_nonzero(class_totals)
        divisors = np.where(class_totals != 0, class_totals, 1)
        return weights * class_totals.sum() / classes_with_weight / divisors[class_of_row]

    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict; got {class_weight!r}.")

    # A fold may lack a class that the dict names, and the dict may leave a class at 1. But both at
    # once suggest a misspelled label.
    labels = classes.tolist()
    absent_from_y = class_weight.keys() - labels
    absent_from_dict = set(labels) - class_weight.keys()
    if absent_from_y and absent_from_dict:
        raise ValueError(
            f"class_weight names {listing(absent_from_y)}, but the classes are {listing(labels)}."
        )

    factors = np.array([class_weight.get(label, 1.0) for label in labels])
    return weights * factors[class_of_row]


@dataclass(repr=False, eq=False, kw_only=True)
class _Classifier(ClassifierMixin, _GLM):
    """The base of the estimators that predict a class."""

    class_weight: Mapping[object, float] | str | None = None

    def _fit(
        self, X: Features, y: ArrayLike, weights: PerRow, offset: PerRow, **arguments: PerRow
    ) -> Self:
        """Weight the classes, and fit the family that suits their number."""
        if is_frame(X):
            check_target_is_no_feature(X, y)
        X, y = self._validate_training_data(X, y)
        check_classification_targets(y)

        # The weights may be the name of a column of X, but their values are needed here.
        X, [weight_values] = split_off(X, weights)
        weights = as_weights(weight_values, len(y))
        if self.class_weight is not None:
            weights = _apply_class_weight(self.class_weight, y, weights)

        # A row with a weight of 0 counts as deleted, so it adds no class.
        n_classes = len(np.unique(y[weights > 0]))
        family = "multinomial" if n_classes > 2 else "binomial"
        model = self._fit_model(X, y, offset, weights=weights, family=family, **arguments)

        # scikit-learn has a row of coefficients for each class, or a single row for two classes.
        self.classes_ = np.asarray(model.classes, y.dtype)
        self.coef_ = np.atleast_2d(model.coef.T)
        self.intercept_ = np.atleast_1d(model.intercept)
        return self

    def decision_function(self, X: Features, offset: PerRow = None) -> np.ndarray:
        """Return the linear predictor, of shape (rows, classes).

        With two classes its shape is (rows,), and it is the log odds of the second class.
        """
        X = self._validate_new_rows(X)
        return np.asarray(self.model_._predictor(X, offset))

    def predict_log_proba(self, X: Features, offset: PerRow = None) -> np.ndarray:
        """Return the log of each class's probability, of shape (rows, classes)."""
        # Working from the linear predictor keeps the log finite where a probability rounds to 0.
        eta = self.decision_function(X, offset)
        if eta.ndim == 2:
            return log_softmax(eta, axis=1)
        return log_expit(np.column_stack([-eta, eta]))

    def predict_proba(self, X: Features, offset: PerRow = None) -> np.ndarray:
        """Return the probability of each class, of shape (rows, classes)."""
        X = self._validate_new_rows(X)
        probabilities = np.asarray(self.model_.predict(X, offset=offset))
        if probabilities.ndim == 2:
            return probabilities
        # With two classes, the model gives only the probability of the second.
        return np.column_stack([1 - probabilities, probabilities])

    def predict(self, X: Features, offset: PerRow = None) -> np.ndarray:
        """Return the most probable class of each row."""
        X = self._validate_new_rows(X)
        return np.asarray(self.model_.classify(X, offset=offset), self.classes_.dtype)

    def score(
        self, X: Features, y: ArrayLike, sample_weight: PerRow = None, offset: PerRow = None
    ) -> float:
        """Return the accuracy, which is the share of rows that are classified correctly."""
        check_aligned(X=X, y=y, sample_weight=sample_weight, offset=offset)
        return accuracy_score(y, self.predict(X, offset), sample_weight=sample_weight)


@dataclass(repr=False, eq=False)
class _FixedLam(_GLM):
    """The base of the estimators that are given their lam."""

    lam: ArrayLike = 1.0

    @documented()
    def fit(
        self, X: Features, y: ArrayLike, sample_weight: PerRow = None, offset: PerRow = None
    ) -> Self:
        """Fit the model at `lam`, and return the estimator."""
        check_aligned(X=X, y=y, sample_weight=sample_weight, offset=offset)
        return self._fit(X, y, sample_weight, offset)


@dataclass(repr=False, eq=False, kw_only=True)
class _CrossValidatedLam(_GLM):
    """The base of the estimators that choose their lam by cross-validation."""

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
        """Choose lam by cross-validation, fit all the rows at it, and return the estimator."""
        check_aligned(X=X, y=y, sample_weight=sample_weight, groups=groups, offset=offset)
        return self._fit(X, y, sample_weight, offset, groups=groups)


# An estimator is made before it sees any rows, so these parameters can only name columns.
_documented_estimator = documented(
    offset=(
        "The name of the column of X that holds the offset. To give the offset as values, pass "
        "them to `fit` and `predict` instead."
    ),
    exposure="The name of the column of X that holds each row's exposure, such as years at risk.",
    strata="For a Cox model, the name of the column of X that holds each row's stratum.",
    entry=(
        "For a Cox model, the name of the column of X that holds the time after which each row is "
        "at risk."
    ),
)


@_documented_estimator
@dataclass(repr=False, eq=False)
class GLMRegressor(_Regressor, _FixedLam):
    """A scikit-learn regressor that calls `jaxreg.fit` at a given lam.

    After fitting, `model_` is the jaxreg `Model`.
    """


@_documented_estimator
@dataclass(repr=False, eq=False)
class GLMClassifier(_Classifier, _FixedLam):
    """A scikit-learn classifier that calls `jaxreg.fit` at a given lam.

    The family is binomial for two classes, and multinomial for more. After fitting, `model_` is the
    jaxreg `Model`.
    """


@_documented_estimator
@dataclass(repr=False, eq=False, kw_only=True)
class GLMRegressorCV(_Regressor, _CrossValidatedLam):
    """A scikit-learn regressor that chooses lam by cross-validation, with `jaxreg.fit_cv`.

    After fitting, `lam_` is the chosen lam, and `model_.cv` holds the scores of all the lams.
    """

    per_target: bool = False


@_documented_estimator
@dataclass(repr=False, eq=False)
class GLMClassifierCV(_Classifier, _CrossValidatedLam):
    """A scikit-learn classifier that chooses lam by cross-validation, with `jaxreg.fit_cv`.

    After fitting, `lam_` is the chosen lam, and `model_.cv` holds the scores of all the lams.
    """
