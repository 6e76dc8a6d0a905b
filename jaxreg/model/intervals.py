"""The intervals of `Model.interval`. There are three kinds.

1. A confidence interval for the mean of y, from the covariance. `mean_limits.py` computes it.
2. A conformal prediction interval for a new y, after `fit_cv`. Each limit is

       prediction + (a quantile of the scaled held-out residuals) * (the sd of this row's noise).

   The model keeps those quantiles at each tail probability in `conformal.TAILS`.
   `inference/conformal.py` explains how the residuals are scaled and ranked.
3. The textbook prediction interval of least squares with normal errors, if there are no held-out
   residuals. It is the first kind, with the variance of y added to that of the estimated mean.

A cell of X is imputed if it is missing, or holds a level that was not seen in training. (A missing
label is not imputed if such labels were common in training: see `Column.is_guessed`.) No interval
allows for the error of imputing a cell, so a row that depends on one gets limits of NaN.

Below, `limits` has the shape (2, rows, outputs), with the lower limits first.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.data import inputs
from jaxreg.data.inputs import Features, PerRow
from jaxreg.inference import conformal
from jaxreg.model import mean_limits, new_rows
from jaxreg.model.assessment import tail_probability
from jaxreg.model.fitted import Fitted
from jaxreg.model.new_rows import NewRows
from jaxreg.objective.metrics import predicts_a_quantity
from jaxreg.tables.frames import is_frame
from jaxreg.wording import either, option

# An imputed cell is harmless if it moves the prediction by under this share of the interval's
# width. For normal errors, that takes under 0.5% from the coverage of a 90% interval.
_HARMLESS_SHARE = 0.05


class Interval(NamedTuple):
    """The limits that `Model.interval` returns. Each has the shape of the prediction."""

    lower: np.ndarray
    upper: np.ndarray


def interval(
    model: Fitted,
    X: Features,
    level: float,
    of: str,
    *,
    offset: PerRow,
    exposure: PerRow,
    weights: PerRow,
) -> Interval:
    """Return `Model.interval`, which describes the arguments."""
    context = model._context
    if of not in ("observation", "mean"):
        raise ValueError(f"{option('of')} must be 'observation' or 'mean'; got {of!r}.")
    if weights is not None and not context.roles.has_precisions:
        raise ValueError(
            "Only precision weights change an interval, and this model was not fitted with them. "
            "Leave out weights=, or fit with weight_kind='precision'."
        )

    X, [weights] = new_rows.split_off_roles(context, X, weights=weights)
    rows = new_rows.encode(context, X, offset, exposure, model.theta)
    if of == "mean":
        lower, upper = _confidence_limits(model, X, rows, level)
    else:
        lower, upper = _prediction_limits(model, X, rows, weights, level)

    # [()] makes a scalar of the limit of a single row.
    shape = rows.axes + model.theta.shape[1:]
    return Interval(lower.reshape(shape)[()], upper.reshape(shape)[()])


def _confidence_limits(model: Fitted, X: Features, rows: NewRows, level: float) -> np.ndarray:
    """Return the limits for the mean of y. They are NaN for any row with an imputed cell."""
    lower, _, upper = mean_limits.limits_and_estimate(model, rows, level)
    limits = np.array([lower, upper])
    for is_imputed in _imputed_cells(model, X).values():
        limits[:, is_imputed] = np.nan
    return limits


def _prediction_limits(
    model: Fitted, X: Features, rows: NewRows, weights: PerRow, level: float
) -> np.ndarray:
    """Return the limits for a new y. They are NaN for a row whose imputed cells matter."""
    _check_has_prediction_interval(model)
    assessment = model._assessment
    precision = _precisions(model, weights, rows.matrix.shape[0])

    # A precision of 0 makes the noise infinite. Such a row ends as NaN, so NumPy need not warn.
    with np.errstate(all="ignore"):
        if assessment.held_out is not None:
            lower, upper = _conformal_limits(model, rows, precision, level)
        else:
            assert assessment.scale is not None
            lower, _, upper = mean_limits.limits_and_estimate(model, rows, level, assessment.scale)
        imputation_matters = _imputation_error(model, X, rows) > _HARMLESS_SHARE * (upper - lower)

    return np.where(imputation_matters | (precision == 0), np.nan, [lower, upper])


def _precisions(model: Fitted, weights: PerRow, row_count: int) -> np.ndarray:
    """Return each row's precision, of shape (rows, 1). The variance of its y goes as 1 / precision.

    It is 1 unless the model was fitted with `weight_kind='precision'`.
    """
    if not model._context.roles.has_precisions:
        return np.ones((row_count, 1))
    if weights is None:
        raise ValueError(
            "This model was fitted with precision weights, so the spread of a new y depends on its "
            "weight. Pass weights= for these rows too."
        )

    given = inputs.numbers("weights", weights)
    given = np.full(row_count, given) if given.ndim == 0 else given.ravel()
    # A row whose weight is missing gets no limits, like a row of weight 0.
    given = np.where(np.isnan(given), 0, given)
    return inputs.as_weights(given, row_count)[:, None]


# Conformal limits.


def _conformal_limits(
    model: Fitted, rows: NewRows, precision: np.ndarray, level: float
) -> np.ndarray:
    """Return limits that cover two intervals: around the model, and around the folds' mean fit.

    The held-out residuals measure the errors of the folds' fits, and not of the model itself. The
    model is usually close to the mean of those fits, and then the two intervals nearly agree. But
    an unstable fit, as when X is nearly square, can be far worse than any fold's. If the mean of
    the folds' fits was not kept, there is only the interval around the model.
    """
    thetas = [model.theta]
    if model._assessment.fold_theta is not None:
        thetas.append(model._assessment.fold_theta.T)
    eta = rows.linear_predictors(np.array(thetas))
    means = np.asarray(model._context.inverse_link(eta))

    limits_by_fit = np.array([_limits_around(model, mean, precision, level) for mean in means])
    lower = limits_by_fit[:, 0].min(axis=0)
    upper = limits_by_fit[:, 1].max(axis=0)
    return np.array([lower, upper])


def _limits_around(
    model: Fitted, mean: np.ndarray, precision: np.ndarray, level: float
) -> np.ndarray:
    """Return the conformal limits around predictions of shape (rows, targets)."""
    assessment = model._assessment
    family = model._context.family
    assert assessment.held_out is not None

    quantiles = assessment.held_out.reshape(-1, 2, len(conformal.TAILS))  # (targets, 2, tails)
    tail_index = _supported_tail_index(quantiles, level)
    eta_variance = 0.0 if assessment.eta_variance is None else assessment.eta_variance
    noise_sd = conformal.Noise(family, eta_variance).sd(mean, precision)

    lower = mean + noise_sd * quantiles[:, 0, tail_index]
    upper = mean + noise_sd * quantiles[:, 1, tail_index]
    limits = np.array([lower, upper])
    if family.has_log_mean:
        return _widened_for_skew(model, limits, mean, noise_sd, conformal.TAILS[tail_index])
    return limits


def _widened_for_skew(
    model: Fitted, limits: np.ndarray, mean: np.ndarray, noise_sd: np.ndarray, probability: float
) -> np.ndarray:
    """Return the limits for a y that cannot be negative, such as a count.

    One set of quantiles serves all rows only if their scaled residuals have the same distribution.
    But a small count is skewed where a large one is nearly normal. `noise_sd` is known only up to
    a common factor, and `probability` is that of one tail.
    """
    assessment = model._assessment
    assert assessment.held_out_sd is not None
    y_sd = assessment.held_out_sd * noise_sd
    lower, upper = limits

    if assessment.eta_variance is not None:
        # The rows differ in the shape of their noise, so cover each row's gamma distribution too.
        gamma_lower, gamma_upper = conformal.gamma_limits(mean, y_sd, probability)
        lower = np.fmin(lower, gamma_lower)
        upper = np.fmax(upper, gamma_upper)

    y_can_be_zero = model._context.family.allows(np.zeros(1))
    if y_can_be_zero:
        # If 0 alone is more probable than the tail, any lower limit above 0 would miss too often.
        lower = np.where(conformal.is_often_zero(mean, y_sd, probability), 0, lower)
    return np.array([lower, upper]).clip(0)


def _supported_tail_index(quantiles: np.ndarray, level: float) -> int:
    """Return the index of this level in `conformal.TAILS`, or raise if its quantiles are unknown.

    A quantile is infinite if there were too few held-out rows for so small a tail.
    """
    index = conformal.tail_index(tail_probability(level))
    is_supported = np.isfinite(quantiles).all(axis=(0, 1))
    if index >= 0 and is_supported[index]:
        return index

    highest_level = 1 - 2 * conformal.TAILS[is_supported].min(initial=0.5)
    cure = f"The held-out rows support a level of up to {highest_level:g}, so pass that or less."
    if index < 0:
        raise ValueError(f"A level of {level:g} is higher than any that a model keeps. {cure}")

    # A new residual exceeds m held-out ones with probability 1 / (m + 1). That must be no more than
    # the probability of the tail.
    needed = np.ceil(1 / conformal.TAILS[index] - 1)
    raise ValueError(
        f"There are too few held-out rows for a level of {level:g}, which needs {needed:,.0f} rows "
        f"(or {needed:,.0f} groups, if the rows were grouped). {cure}"
    )


# Imputed cells.


def _imputed_cells(model: Fitted, X: Features) -> dict[str, np.ndarray]:
    """Return a mask of the rows that were imputed, for each column that has any."""
    schema = model._context.schema
    if schema is None or not is_frame(X):
        return {}
    masks = schema.imputed_cells(X, model._context.rows)
    return {name: is_imputed for name, is_imputed in masks.items() if is_imputed.any()}


def _imputation_error(model: Fitted, X: Features, rows: NewRows) -> np.ndarray | float:
    """Return how far each prediction might move if its imputed cells were known.

    A column's part in eta has an sd of at most the sum of |coef| x sd over its features. So eta is
    moved by that much for each imputed cell, and the change in the prediction is measured.
    """
    context = model._context
    schema = context.schema
    imputed = _imputed_cells(model, X)
    if schema is None or not imputed:
        return 0.0

    coef = model.theta.reshape(len(model.theta), -1)[1:]
    effect_sizes = abs(coef) * context.sd[:, None]
    eta = rows.linear_predictors(model.theta[None])[0]

    moved_eta = eta.copy()
    for column in schema.columns:
        if column.name not in imputed:
            continue
        for term in schema.terms_of(column):
            moved_eta[imputed[column.name]] += effect_sizes[schema.features[term]].sum(axis=0)
    return np.asarray(abs(context.inverse_link(moved_eta) - context.inverse_link(eta)))


# Models that have no prediction interval.


def _check_has_prediction_interval(model: Fitted) -> None:
    """Raise an error that says what to do, unless the model can give an interval for a new y."""
    family = model._context.family
    if not predicts_a_quantity(family):
        predicted = family.prediction_name
        message = (
            f"A {family.name} model's y has no interval, since the model predicts a {predicted} "
            f"and not y itself. For a confidence interval of the {predicted}, pass "
            f"{option('of', 'mean')}. {mean_limits.why_unavailable(model)}"
        )
        raise ValueError(message.strip())

    if model._assessment.held_out is None and model._assessment.scale is None:
        raise ValueError(_no_residuals_message(model))


def _no_residuals_message(model: Fitted) -> str:
    """Return how to refit this model so that it has a prediction interval."""
    sentences = ["An interval for a new y needs held-out residuals, and this model has none."]
    if model.cv is not None:
        sentences.append("It is from an older file, so fit it again.")
    else:
        sentences.append(either("Fit it with fit_cv.", "Fit it with --folds 5 and no --lam."))
        if model._context.family.quadratic:
            sentences.append(
                "Or, if the errors are normal and there are no weights, fit it with "
                f"{option('covariance', 'model')}."
            )

    if not mean_limits.why_unavailable(model):
        sentences.append(f"For a confidence interval of the mean, pass {option('of', 'mean')}.")
    return " ".join(sentences)
