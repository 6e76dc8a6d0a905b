"""`Assessment`: how well a model fits and how uncertain it is, and Wald tests from those figures.

`workflows/assessment/` computes the figures while the training rows are at hand. A model keeps
them, so that its table, summary and intervals need no rows. The names of the fields are stored in
model files and in pickles.

A `Table` is a dict of columns of equal length, ready for `pandas.DataFrame`.
"""

from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np
from scipy.special import stdtr, stdtrit

from jaxreg.model.context import Context

INTERCEPT = "(intercept)"
Table: TypeAlias = dict[str, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """The figures of one fit. Each is None if it was not computed.

    With several targets, each array has a first axis of targets. A vector of coefficients is flat
    here: for each class in turn, the intercept and then the n slopes.
    """

    # How well the model fits its training rows.
    deviance: np.ndarray | None = None
    df: np.ndarray | None = None  # The effective degrees of freedom.
    group_df: np.ndarray | None = None  # Under `Banded`, each group's part of `df`.
    aic: np.ndarray | None = None
    bic: np.ndarray | None = None
    r_squared: np.ndarray | None = None  # Only for least squares.
    residual_sd: np.ndarray | None = None  # Only for least squares.

    # The covariance is that of the unpenalized estimate, with NaN for a coefficient that the data
    # do not determine. `unpenalized` is that estimate, or None if it is theta itself.
    covariance: np.ndarray | None = None
    unpenalized: np.ndarray | None = None

    # A contrast may be estimable though its coefficients are not, as when columns are collinear.
    # These four are kept in that case, and `estimate.py` uses them.
    solution: np.ndarray | None = None  # One of the unpenalized fit's many solutions.
    solution_covariance: np.ndarray | None = None
    undecided: np.ndarray | None = None  # Random mixtures of the undetermined directions.
    undecided_tolerance: np.ndarray | None = None  # See `Estimate.tolerance`.

    dof: np.ndarray | None = None  # The degrees of freedom of Student's t. None means the normal.
    # The variance of y about its mean. It is kept only for least squares on rows of equal variance.
    scale: np.ndarray | None = None

    # What `intervals.py` needs for a conformal interval. See `inference/conformal.py`.
    held_out: np.ndarray | None = None  # Quantiles of the scaled held-out residuals.
    held_out_sd: np.ndarray | None = None  # The root mean square of those residuals.
    fold_theta: np.ndarray | None = None  # The mean of the folds' fits, which gave the residuals.
    eta_variance: np.ndarray | None = None  # The variance of the error in a predicted eta.

    baseline: np.ndarray | None = None  # Cox's baseline hazard, with a row per field of `Baseline`.
    errors: str | None = None  # The kind of standard errors, in words.

    @property
    def has_errors(self) -> bool:
        """Whether any coefficient, or any contrast of them, may have a standard error."""
        covariance = self.covariance if self.solution is None else self.solution_covariance
        return covariance is not None and bool(np.isfinite(covariance).any())

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that were computed, by the names of their fields."""
        return {
            name: value
            for name, value in vars(self).items()
            if name != "errors" and value is not None
        }

    def replace(self, **figures: np.ndarray | None) -> Self:
        """Return a copy in which these fields have new values."""
        return replace(self, **figures)  # type: ignore[arg-type]


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level}.")


def tail_probability(level: float) -> float:
    """Return the probability on each side of an interval, such as 0.025 for a level of 0.95."""
    check_level(level)
    return (1 - level) / 2


def critical_value(dof: np.ndarray | float, level: float) -> np.ndarray:
    """Return an interval's half-width in standard errors, from Student's t.

    Infinite degrees of freedom give the normal distribution's, which is 1.96 at a level of 0.95.
    """
    return -stdtrit(dof, tail_probability(level))


def theta_table(context: Context, theta: np.ndarray) -> Table:
    """Return theta as a table with the columns name, coef and, if needed, class or target.

    The rows run through each target or class in turn, with its intercept first.
    """
    names = np.array([INTERCEPT, *context.names], object)
    output_count = theta[0].size

    table = {"name": np.tile(names, output_count)}
    if theta.ndim > 1:
        table[context.output_kind] = context.outputs(theta).repeat(len(names))
    table["coef"] = theta.T.flatten()
    return table


def wald_tests(
    estimate: np.ndarray, variance: np.ndarray, dof: np.ndarray | float, level: float
) -> Table:
    """Return the columns se, z = estimate / se, the two-sided p, and the limits lower and upper.

    All are NaN where the variance is NaN, and for a coefficient that was held at 0.
    """
    is_held = (variance == 0) & (estimate == 0)
    se = np.sqrt(np.where(is_held, np.nan, variance.clip(0)))
    with np.errstate(all="ignore"):
        z = estimate / se
        half_width = critical_value(dof, level) * se
    return {
        "se": se,
        "z": z,
        "p": 2 * stdtr(dof, -abs(z)),
        "lower": estimate - half_width,
        "upper": estimate + half_width,
    }


def wald_columns(coef: np.ndarray, assessment: Assessment, level: float) -> Table:
    """Return `wald_tests` for each entry of a flat theta, in the order of `theta_table`.

    Unlike `Coefficients.table`, this does not compare the levels of a category with a base level.
    """
    assert assessment.covariance is not None
    variance = np.diagonal(assessment.covariance, axis1=-2, axis2=-1)
    dof = np.inf if assessment.dof is None else np.repeat(assessment.dof, variance.shape[-1])
    if assessment.unpenalized is None:
        return wald_tests(coef, variance.ravel(), dof, level)

    unpenalized = assessment.unpenalized.flatten()
    return {"unpenalized": unpenalized} | wald_tests(unpenalized, variance.ravel(), dof, level)
