"""Limits for a new y from held-out residuals (Vovk, 2015, "Cross-conformal predictors").

A residual is divided by the family's sd at its mean, so the limits widen as the variance does.
"""

import numpy as np

from jaxreg.objective.families import BaseFamily

# The chances on one side whose limits are kept. They are part of the model file's format.
TAILS = np.r_[0.0005, 0.001, 0.0025, np.arange(1, 101) / 200]
_ROUNDING = 1e-9


def residuals(family: BaseFamily, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
    mean = np.asarray(family.mean(family.capped(eta)))
    return (y - mean) / family.y_sd(mean)


def limits(residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """One target's lower and upper limits at each of TAILS. They are infinite if rows are few."""
    order = residuals.argsort()
    padded = np.concatenate([[-np.inf], residuals[order], [np.inf]])
    new_row = weights.mean()
    total = weights.sum() + new_row

    def outside(weights: np.ndarray) -> np.ndarray:
        """How many rows may lie at or beyond a limit. The new row counts as one of them."""
        beyond = np.append(new_row, new_row + weights.cumsum())
        return beyond.searchsorted(total * (TAILS + _ROUNDING), "right")

    return np.array([padded[outside(weights[order])], padded[-1 - outside(weights[order[::-1]])]])


def place_of(tail: float) -> int:
    """That of the nearest tail that is no larger, or -1."""
    return int(TAILS.searchsorted(tail + _ROUNDING, "right")) - 1


def around(
    family: BaseFamily, mean: np.ndarray, kept: np.ndarray, spread: np.ndarray, place: int
) -> tuple[np.ndarray, np.ndarray]:
    """For means with a last axis of targets, given their `limits` and the residuals' spread."""
    sd = family.y_sd(mean)
    lower, upper = (mean + sd * side[:, place] for side in kept.swapaxes(0, 1))
    if not family.has_log_mean:
        return lower, upper
    # Small counts are no scaled copy of large ones. Where Poisson's law of this mean and variance
    # puts more than the tail at 0, the interval reaches it.
    often_zero = (mean**2 < -np.log(TAILS[place]) * (spread * sd) ** 2) & family.allows(np.zeros(1))
    return np.where(often_zero, 0, lower.clip(0)), upper.clip(0)
