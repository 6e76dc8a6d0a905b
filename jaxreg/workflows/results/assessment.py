"""How far a model can be trusted, and its coefficients as a table."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy.special import ndtr, ndtri

from jaxreg.workflows.results.context import Context

INTERCEPT = "(intercept)"
Table: TypeAlias = dict[str, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """Each figure has a first axis of targets, if there are many. None is not known."""

    deviance: np.ndarray | None = None
    df: np.ndarray | None = None
    aic: np.ndarray | None = None
    bic: np.ndarray | None = None
    covariance: np.ndarray | None = None
    errors: str | None = None  # the kind of covariance, in words


def tail(level: float) -> float:
    """The chance on each side of an interval."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level}.")
    return (1 - level) / 2


def named_rows(context: Context, theta: np.ndarray) -> Table:
    """A row for each entry of theta, by target or class, with the intercept first in each."""
    names, columns = np.array([INTERCEPT, *context.names], object), theta[0].size
    table = {"name": np.tile(names, columns)}
    if context.classes is not None and context.family.n_outputs > 1:
        table["class"] = context.classes.repeat(len(names))
    elif theta.ndim > 1:
        table["target"] = np.arange(columns).repeat(len(names))
    return table | {"coef": theta.T.flatten()}


def wald_columns(coef: np.ndarray, covariance: np.ndarray, level: float) -> Table:
    """They are NaN for a coefficient that was held at 0, or is not unique."""
    variance = np.diagonal(covariance, axis1=-2, axis2=-1).ravel()
    se = np.sqrt(np.where((variance == 0) & (coef == 0), np.nan, variance.clip(0)))
    with np.errstate(all="ignore"):
        z, reach = coef / se, -ndtri(tail(level)) * se
    return {"se": se, "z": z, "p": 2 * ndtr(-abs(z)), "lower": coef - reach, "upper": coef + reach}
