"""How far a model can be trusted, and its coefficients as a table."""

from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np
from scipy.special import stdtr, stdtrit

from jaxreg.model.context import Context

INTERCEPT = "(intercept)"
Table: TypeAlias = dict[str, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """Each figure has a first axis of targets, if there are many. None is not known."""

    deviance: np.ndarray | None = None
    df: np.ndarray | None = None
    group_df: np.ndarray | None = None  # under `Banded`, each group's part of it
    aic: np.ndarray | None = None
    bic: np.ndarray | None = None
    r_squared: np.ndarray | None = None  # for least squares
    residual_sd: np.ndarray | None = None  # the same
    covariance: np.ndarray | None = None  # with NaN for a coefficient that has no estimate
    unpenalized: np.ndarray | None = None  # the estimate that it is of, if that is not theta
    # A contrast may have an estimate though its coefficients have none. These four are kept then.
    solution: np.ndarray | None = None  # one of the unpenalized fit's many
    solution_covariance: np.ndarray | None = None
    undecided: np.ndarray | None = None  # the mixtures of `inference.undecided`, as rows
    undecided_tolerance: np.ndarray | None = None
    dof: np.ndarray | None = None  # of Student's t, where limits are not from the normal
    scale: np.ndarray | None = None  # the variance of y, if it is taken for normal
    held_out: np.ndarray | None = None  # limits of the held-out residuals, from `conformal.limits`
    held_out_sd: np.ndarray | None = None  # and their root mean square
    fold_theta: np.ndarray | None = None  # the mean of the folds' fits, whose residuals those are
    eta_variance: np.ndarray | None = None  # as in `conformal.Noise`
    baseline: np.ndarray | None = None  # Cox's, as the rows of a `Baseline`
    errors: str | None = None  # the kind of covariance, in words

    @property
    def has_errors(self) -> bool:
        """Whether a coefficient, or a contrast of them, may have a standard error."""
        covariance = self.covariance if self.solution is None else self.solution_covariance
        return covariance is not None and bool(np.isfinite(covariance).any())

    def arrays(self) -> dict[str, np.ndarray]:
        """The figures that are known, by name."""
        return {name: a for name, a in vars(self).items() if name != "errors" and a is not None}

    def replace(self, **figures: np.ndarray | None) -> Self:
        return replace(self, **figures)  # type: ignore[arg-type]


def tail(level: float) -> float:
    """The chance on each side of an interval."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level}.")
    return (1 - level) / 2


def named_rows(context: Context, theta: np.ndarray) -> Table:
    """A row for each entry of theta, by target or class, with the intercept first in each."""
    names, columns = np.array([INTERCEPT, *context.names], object), theta[0].size
    table = {"name": np.tile(names, columns)}
    if theta.ndim > 1:
        kind = "class" if context.family.n_outputs > 1 else "target"
        table[kind] = context.outputs(theta).repeat(len(names))
    return table | {"coef": theta.T.flatten()}


def wald_tests(
    estimate: np.ndarray, variance: np.ndarray, dof: np.ndarray | float, level: float
) -> Table:
    """They are NaN for an estimate that is held at 0, or whose variance is NaN."""
    is_held = (variance == 0) & (estimate == 0)
    se = np.sqrt(np.where(is_held, np.nan, variance.clip(0)))
    with np.errstate(all="ignore"):
        z = estimate / se
        reach = -stdtrit(dof, tail(level)) * se
    p = 2 * stdtr(dof, -abs(z))
    return {"se": se, "z": z, "p": p, "lower": estimate - reach, "upper": estimate + reach}


def wald_columns(coef: np.ndarray, found: Assessment, level: float) -> Table:
    """The tests of the coefficients as they stand."""
    assert found.covariance is not None
    variance = np.diagonal(found.covariance, axis1=-2, axis2=-1)
    dof = np.inf if found.dof is None else np.repeat(found.dof, variance.shape[-1])
    if found.unpenalized is None:
        return wald_tests(coef, variance.ravel(), dof, level)
    unpenalized = found.unpenalized.flatten()
    return {"unpenalized": unpenalized} | wald_tests(unpenalized, variance.ravel(), dof, level)
