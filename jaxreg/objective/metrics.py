"""The built-in metrics that score held-out predictions, for NumPy and JAX arrays alike.

A `Metric` is computed in one of three ways:

- By row. Each row has a loss, and the score is their weighted mean ("deviance", "mae" and
  "error_rate").
- By moments. The score follows from an `Agreement`, the means and covariances of y and its
  predictions ("r2" and "correlation").
- By set. The score needs all the rows at once ("auc", and those that `scoring/metrics.py` adds:
  Cox's "concordance", and a user's own function or scorer).

The first two can be accumulated a block of rows at a time. `scoring/` does that for the fit calls,
and `solvers/held_out_scores.py` applies the metrics in compiled programs. In both cases,
`over_folds` then averages the folds' scores.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxreg.linalg.arrays import Array, namespace, ratio
from jaxreg.linalg.products import matmul
from jaxreg.objective.families import BaseFamily

# From a family, eta and y, this gives each row's loss.
RowLoss: TypeAlias = Callable[[BaseFamily, Array, Array], Array]
# From one fit's eta of shape (rows, classes), y and the weights, this gives a score and its
# standard error.
SetScore: TypeAlias = Callable[[Array, Array, Array], tuple[Array | float, Array | float]]


class Agreement(NamedTuple):
    """The weighted moments of y and of its predictions, called `fit`, on some rows."""

    rows: Array  # The number of rows whose weight is positive.
    weight: Array  # Their total weight.
    y_mean: Array
    fit_mean: Array
    y_variance: Array
    fit_variance: Array
    covariance: Array
    squared_error: Array  # The mean of (fit - y)^2.

    @classmethod
    def of(cls, y: Array, fit: Array, weights: Array) -> "Agreement":
        """Return the moments over the last axis, on which the rows lie."""
        shares = ratio(weights, weights.sum())
        y_mean, y_centred = _centred(y, weights, shares)
        fit_mean, fit_centred = _centred(fit, weights, shares)
        return cls(
            rows=(weights > 0).sum(),
            weight=weights.sum(),
            y_mean=y_mean,
            fit_mean=fit_mean,
            y_variance=matmul(y_centred**2, shares),
            fit_variance=matmul(fit_centred**2, shares),
            covariance=matmul(y_centred * fit_centred, shares),
            squared_error=matmul((fit - y) ** 2, shares),
        )

    def merged(self, other: "Agreement") -> "Agreement":
        """Return the moments of both sets of rows together (Chan, Golub and LeVeque, 1983)."""
        share = other.weight / (self.weight + other.weight)
        averaged = Agreement._make(a + share * (b - a) for a, b in zip(self, other, strict=True))

        # The variances also gain a term from the distance between the two sets' means.
        y_gap = other.y_mean - self.y_mean
        fit_gap = other.fit_mean - self.fit_mean
        between = share * (1 - share)
        return averaged._replace(
            rows=self.rows + other.rows,
            weight=self.weight + other.weight,
            y_variance=averaged.y_variance + between * y_gap**2,
            fit_variance=averaged.fit_variance + between * fit_gap**2,
            covariance=averaged.covariance + between * y_gap * fit_gap,
        )

    def r2(self) -> Array:
        """Return R^2. As in scikit-learn, a constant y scores 1 if predicted exactly, or else 0."""
        xp = namespace(*self)
        explained = 1 - ratio(self.squared_error, self.y_variance)
        score = xp.where(self.y_variance > 0, explained, self.squared_error == 0)
        return self._nan_below_two_rows(score)

    def correlation(self) -> Array:
        """Return Pearson's correlation, which is taken as 0 if either side is constant."""
        xp = namespace(*self)
        both_vary = (self.y_variance > 0) & (self.fit_variance > 0)
        y_sd = xp.where(both_vary, self.y_variance, 1) ** 0.5
        fit_sd = xp.where(both_vary, self.fit_variance, 1) ** 0.5
        return self._nan_below_two_rows(both_vary * self.covariance / y_sd / fit_sd)

    def _nan_below_two_rows(self, score: Array) -> Array:
        return namespace(score).where(self.rows > 1, score, np.nan)


def _centred(values: Array, weights: Array, shares: Array) -> tuple[Array, Array]:
    """Return the weighted mean along the last axis, and the values minus that mean."""
    # Subtracting one of the values first makes a constant exactly 0, with no rounding left over.
    pivot = values[..., weights.argmax()]
    shifted = values - pivot[..., None]
    shifted_mean = matmul(shifted, shares)
    return pivot + shifted_mean, shifted - shifted_mean[..., None]


class Metric(NamedTuple):
    """A way to score predictions. Exactly one of `by_row`, `by_moments` and `by_set` is given."""

    name: str
    by_row: RowLoss | None = None
    by_moments: Callable[[Agreement], Array] | None = None
    by_set: SetScore | None = None
    larger_is_better: bool = False
    # Given eta and y, this raises an error if a user's own loss rewards worse predictions. It is
    # run once for each set of rows, at the first lam and target.
    check: Callable[[np.ndarray, np.ndarray], None] | None = None

    @property
    def ranks_rows(self) -> bool:
        """Whether the score compares the predictions of different rows with each other.

        Leave-one-out biases such a score, since leaving a row out moves the fit away from its y.
        """
        return "auc" in self.name or self.name == "correlation"


# Standard errors.


def _safe_sqrt(value: Array) -> Array:
    """Return the square root. At 0 and below it is 0, and so are all its derivatives."""
    is_positive = value > 0
    return is_positive * namespace(value).where(value <= 0, 1, value) ** 0.5


def standard_error_of_mean(mean: Array, square: Array, rows: Array | float) -> Array:
    """Return the standard error of a mean of `rows` values, given the mean of their squares."""
    variance = square - mean**2
    degrees_of_freedom = namespace(mean, rows).maximum(rows - 1, 1)
    return _safe_sqrt(variance / degrees_of_freedom)


def over_folds(weights: Array, means: Array, errors: Array) -> tuple[Array, Array]:
    """Return the weighted mean of the folds' scores, and its standard error.

    Folds lie on the first axis. `means` holds their scores, and `errors` the standard errors of
    those. The result's standard error comes from the spread between the folds, unless there is
    only one fold, which then keeps its own.
    """
    xp = namespace(weights, means)
    n_folds = (weights > 0).sum()
    other_axes = (1,) * (means.ndim - 1)
    shares = (weights / weights.sum()).reshape(-1, *other_axes)
    # An empty fold's score may be NaN, which a share of 0 would not remove.
    means = xp.where(shares > 0, means, 0)
    errors = xp.where(shares > 0, errors, 0)

    mean = (shares * means).sum(0)
    # The mean square of the scores minus their squared mean could lose digits. So the standard
    # error is taken from the deviations, whose mean is 0.
    zero = 0 * mean
    variance = (shares * (means - mean) ** 2).sum(0)
    between_folds = standard_error_of_mean(zero, variance, n_folds)
    return mean, xp.where(n_folds > 1, between_folds, errors.sum(0))


# The built-in metrics.


def _deviance(family: BaseFamily, eta: Array, y: Array) -> Array:
    return family.held_out_deviance(eta, y)


def _absolute_error(family: BaseFamily, eta: Array, y: Array) -> Array:
    prediction = family.mean(family.capped(eta))
    return namespace(eta).abs(prediction - y)


def _error_rate(family: BaseFamily, eta: Array, y: Array) -> Array:
    """Return the share of each row's y that lies outside its predicted class."""
    if family.n_outputs == 1:
        predicted_label = eta > 0
        return abs(predicted_label - y)
    is_other_class = eta.argmax(-1, keepdims=True) != np.arange(family.n_outputs)
    return y * is_other_class


def _auc(eta: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    """Return the chance that a positive row outranks a negative, and DeLong's standard error."""
    xp = namespace(eta, y, weights)
    order = eta[:, 0].argsort()
    eta = eta[order, 0]
    y = y[order, 0]
    weights = weights[order]

    # Each row has a share of the total weight of the positives, and one of the negatives'.
    positive = weights * y
    negative = weights * (1 - y)
    if xp is np and not (positive.any() and negative.any()):
        raise ValueError("AUC needs both classes in each set scored. Use more rows or fewer folds.")
    positive = positive / positive.sum()
    negative = negative / negative.sum()

    tie_start = xp.searchsorted(eta, eta, "left")
    tie_stop = xp.searchsorted(eta, eta, "right")

    def share_below(shares: Array) -> Array:
        """Return the sum of the shares that rank below each row. A tie counts for half."""
        cumulative = xp.pad(shares.cumsum(), (1, 0))
        return (cumulative[tie_start] + cumulative[tie_stop]) / 2

    negatives_below = share_below(negative)
    positives_above = 1 - share_below(positive)
    has_weight = weights > 0
    area = (positive * negatives_below).sum()

    # The area is a mean over the positives, and equally one over the negatives. DeLong adds the
    # variances of those two means.
    over_positives = standard_error_of_mean(
        area, (positive * negatives_below**2).sum(), (has_weight * y).sum()
    )
    over_negatives = standard_error_of_mean(
        area, (negative * positives_above**2).sum(), (has_weight * (1 - y)).sum()
    )
    return area, xp.hypot(over_positives, over_negatives)


DEVIANCE = Metric("deviance", by_row=_deviance)
CORRELATION = Metric("correlation", by_moments=Agreement.correlation, larger_is_better=True)
BUILT_IN = {
    "deviance": DEVIANCE,
    "mae": Metric("mae", by_row=_absolute_error),
    "error_rate": Metric("error_rate", by_row=_error_rate),
    "auc": Metric("auc", by_set=_auc, larger_is_better=True),
    "r2": Metric("r2", by_moments=Agreement.r2, larger_is_better=True),
    "correlation": CORRELATION,
}


# Which metrics suit which families.


def has_classes(family: BaseFamily) -> bool:
    return family.name in ("binomial", "multinomial")


def predicts_a_quantity(family: BaseFamily) -> bool:
    """Return whether y minus its prediction is an error that an interval could cover."""
    return not (has_classes(family) or family.is_survival)


def _applies(name: str, family: BaseFamily) -> bool:
    if family.is_survival:
        return name == "deviance"
    conditions = {
        "error_rate": has_classes(family),
        "auc": family.name == "binomial",
        "r2": not has_classes(family),
        "correlation": family.n_outputs == 1,
    }
    return conditions.get(name, True)


def built_in(name: str, family: BaseFamily) -> Metric:
    """Return `BUILT_IN[name]`, or raise a ValueError if that metric does not suit the family."""
    if not _applies(name, family):
        raise ValueError(
            f"The metric {name!r} does not apply to the {family.name} family. Use 'deviance'."
        )
    return BUILT_IN[name]
