"""The measures that held-out predictions are judged by, for NumPy and JAX arrays alike."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxreg.linalg.arrays import Array, namespace, ratio
from jaxreg.linalg.products import matmul
from jaxreg.objective.families import BaseFamily

RowLoss: TypeAlias = Callable[[BaseFamily, Array, Array], Array]
# From one fit's eta (rows, classes), y and the weights: the score and its standard error.
SetScore: TypeAlias = Callable[[Array, Array, Array], tuple[Array | float, Array | float]]


class Agreement(NamedTuple):
    """The weighted moments of y and of its predictions on some rows."""

    rows: Array
    weight: Array
    y_mean: Array
    fit_mean: Array
    y_variance: Array
    fit_variance: Array
    covariance: Array
    squared_error: Array

    @classmethod
    def of(cls, y: Array, fit: Array, weights: Array) -> "Agreement":
        """Rows lie on the last axis."""
        shares = ratio(weights, weights.sum())

        def centred(a: Array) -> tuple[Array, Array]:
            """By way of one row, so that a constant becomes exactly 0."""
            pivot = a[..., weights.argmax()]
            a = a - pivot[..., None]
            mean = matmul(a, shares)
            return pivot + mean, a - mean[..., None]

        (y_mean, y_rest), (fit_mean, fit_rest) = centred(y), centred(fit)
        return cls(
            rows=(weights > 0).sum(),
            weight=weights.sum(),
            y_mean=y_mean,
            fit_mean=fit_mean,
            y_variance=matmul(y_rest**2, shares),
            fit_variance=matmul(fit_rest**2, shares),
            covariance=matmul(y_rest * fit_rest, shares),
            squared_error=matmul((fit - y) ** 2, shares),
        )

    def merged(self, other: "Agreement") -> "Agreement":
        """With those of other rows (Chan, Golub and LeVeque, 1983)."""
        share = other.weight / (self.weight + other.weight)
        mean = Agreement._make(a + share * (b - a) for a, b in zip(self, other, strict=True))
        y_gap, fit_gap = other.y_mean - self.y_mean, other.fit_mean - self.fit_mean
        between = share * (1 - share)
        return mean._replace(
            rows=self.rows + other.rows,
            weight=self.weight + other.weight,
            y_variance=mean.y_variance + between * y_gap**2,
            fit_variance=mean.fit_variance + between * fit_gap**2,
            covariance=mean.covariance + between * y_gap * fit_gap,
        )

    def r2(self) -> Array:
        """As in scikit-learn, a constant y scores 1 if it is predicted exactly, and else 0."""
        xp, explained = namespace(*self), 1 - ratio(self.squared_error, self.y_variance)
        return self._if_defined(xp.where(self.y_variance > 0, explained, self.squared_error == 0))

    def correlation(self) -> Array:
        """Pearson's, which is taken as 0 if either side is constant."""
        xp, varies = namespace(*self), (self.y_variance > 0) & (self.fit_variance > 0)
        y_sd, fit_sd = (xp.where(varies, a, 1) ** 0.5 for a in (self.y_variance, self.fit_variance))
        return self._if_defined(varies * self.covariance / y_sd / fit_sd)

    def _if_defined(self, score: Array) -> Array:
        return namespace(score).where(self.rows > 1, score, np.nan)


class Metric(NamedTuple):
    """It has a loss for each row, follows from a set's moments, or sees a whole set at once."""

    name: str
    by_row: RowLoss | None = None
    by_moments: Callable[[Agreement], Array] | None = None
    by_set: SetScore | None = None
    larger_is_better: bool = False
    check: Callable[[np.ndarray, np.ndarray], None] | None = None  # tried on one fit of each set

    @property
    def ranks_rows(self) -> bool:
        """Leave-one-out biases such a score, since each row's own fit moves against its y."""
        return "auc" in self.name or self.name == "correlation"


def _deviance(family: BaseFamily, eta: Array, y: Array) -> Array:
    return family.held_out_deviance(eta, y)


def _absolute_error(family: BaseFamily, eta: Array, y: Array) -> Array:
    return namespace(eta).abs(family.mean(family.capped(eta)) - y)


def _error_rate(family: BaseFamily, eta: Array, y: Array) -> Array:
    if family.n_outputs == 1:
        return abs((eta > 0) - y)
    return y * (eta.argmax(-1, keepdims=True) != np.arange(family.n_outputs))


def root(a: Array) -> Array:
    """The square root, which is 0 at 0 and below, in value and in every derivative."""
    return (a > 0) * namespace(a).where(a <= 0, 1, a) ** 0.5


def spread(mean: Array, square: Array, rows: Array | float) -> Array:
    """The standard error of a mean."""
    return root((square - mean**2) / namespace(mean, rows).maximum(rows - 1, 1))


def _auc(eta: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    """The chance that a positive outranks a negative, and DeLong's standard error."""
    xp, order = namespace(eta, y, weights), eta[:, 0].argsort()
    eta, y, weights = eta[order, 0], y[order, 0], weights[order]
    positive, negative = weights * y, weights * (1 - y)
    if xp is np and not (positive.any() and negative.any()):
        raise ValueError("AUC needs both classes in each set scored. Use more rows or fewer folds.")
    positive, negative = positive / positive.sum(), negative / negative.sum()
    first, last = (xp.searchsorted(eta, eta, side) for side in ("left", "right"))

    def below(shares: Array) -> Array:
        """A tie counts for half."""
        sums = xp.pad(shares.cumsum(), (1, 0))
        return (sums[first] + sums[last]) / 2

    beats, beaten, used = below(negative), 1 - below(positive), weights > 0
    area = (positive * beats).sum()
    errors = (
        spread(area, (positive * beats**2).sum(), (used * y).sum()),
        spread(area, (negative * beaten**2).sum(), (used * (1 - y)).sum()),
    )
    return area, xp.hypot(*errors)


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


def has_classes(family: BaseFamily) -> bool:
    return family.name in ("binomial", "multinomial")


def predicts_a_quantity(family: BaseFamily) -> bool:
    """Whether y less its prediction is an error that an interval could cover."""
    return not (has_classes(family) or family.is_survival)


def built_in(name: str, family: BaseFamily) -> Metric:
    """One of BUILT_IN, if it suits the family."""
    suits = {
        "error_rate": has_classes(family),
        "auc": family.name == "binomial",
        "r2": not has_classes(family),
        "correlation": family.n_outputs == 1,
    }
    if not suits.get(name, True) or (family.is_survival and name != "deviance"):
        raise ValueError(
            f"The metric {name!r} does not apply to the {family.name} family. Use 'deviance'."
        )
    return BUILT_IN[name]


def over_folds(weights: Array, means: Array, errors: Array) -> tuple[Array, Array]:
    """The weighted mean of the scores along the first axis, and its standard error.

    That comes from the spread between the folds. A single fold has its own, from its rows.
    """
    xp, folds = namespace(weights, means), (weights > 0).sum()
    shares = (weights / weights.sum()).reshape(-1, *[1] * (means.ndim - 1))
    means, errors = (xp.where(shares > 0, a, 0) for a in (means, errors))
    mean = (shares * means).sum(0)
    between = spread(0 * mean, (shares * (means - mean) ** 2).sum(0), folds)
    return mean, xp.where(folds > 1, between, errors.sum(0))
