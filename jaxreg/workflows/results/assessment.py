"""How far a model can be trusted, and its coefficients as a table."""

from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np
from scipy.special import stdtr, stdtrit

from jaxreg.workflows.results.context import Context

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
    covariance: np.ndarray | None = None
    unpenalized: np.ndarray | None = None  # the estimate that it is of, if that is not theta
    dof: np.ndarray | None = None  # of Student's t, where limits are not from the normal
    scale: np.ndarray | None = None  # the variance of y, if it is taken for normal
    held_out: np.ndarray | None = None  # limits of the held-out residuals, from `conformal.limits`
    held_out_sd: np.ndarray | None = None  # and their root mean square
    fold_theta: np.ndarray | None = None  # the mean of the folds' fits, whose residuals those are
    eta_variance: np.ndarray | None = None  # as in `conformal.Noise`
    baseline: np.ndarray | None = None  # Cox's, as the rows of a `Baseline`
    errors: str | None = None  # the kind of covariance, in words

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


def wald_columns(coef: np.ndarray, found: Assessment, level: float) -> Table:
    """They are NaN for a coefficient that was held at 0, or has no estimate."""
    assert found.covariance is not None
    variance = np.diagonal(found.covariance, axis1=-2, axis2=-1)
    dof = np.inf if found.dof is None else np.repeat(found.dof, variance.shape[-1])
    centre = coef if found.unpenalized is None else found.unpenalized.ravel()
    se = np.sqrt(
        np.where((variance.ravel() == 0) & (centre == 0), np.nan, variance.ravel().clip(0))
    )
    with np.errstate(all="ignore"):
        z, reach = centre / se, -stdtrit(dof, tail(level)) * se
    columns = {"se": se, "z": z, "p": 2 * stdtr(dof, -abs(z))}
    columns |= {"lower": centre - reach, "upper": centre + reach}
    return columns if found.unpenalized is None else {"unpenalized": centre} | columns
