"""Choose a lam from the held-out losses, and warn if the grid was too short to trust the choice.

A loss has the shape (lams, 1 or targets), and less is better. It has a column for each target only
if each chooses its own lam. A choice is an index into the lams for each column.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.model.summary import scale_advice
from jaxreg.notices import warn
from jaxreg.objective.metrics import DEVIANCE, Metric, has_classes
from jaxreg.wording import either, option
from jaxreg.workflows.spec import Spec

# Losses within this share of each other differ only by rounding, and count as a tie.
_TIE = 1e-12
# A smaller lam is worth trying only if it could lower the loss by this share.
_WORTHWHILE_GAIN = 1e-4
# If the standardized slopes are smaller than this, the fit is the null model in effect, and a
# larger lam would not change it.
_NEGLIGIBLE_SLOPES = 2e-3
# If the two smallest lams are further apart than this factor, their slope predicts nothing.
_COARSE_GRID = 10


class Choices(NamedTuple):
    """The indices of the lams that the two rules choose, for each column of a loss."""

    best: np.ndarray  # The lam of least loss.
    simple: np.ndarray  # The largest lam whose loss is within one standard error of that.

    def by_rule(self, rule: str) -> np.ndarray:
        return self.best if rule == "min" else self.simple


def choices(lams: np.ndarray, loss: np.ndarray, se: np.ndarray) -> Choices:
    """Return both choices for each column. Ties go to the larger lam, whose model is simpler."""
    is_finite = np.isfinite(loss)
    if not is_finite.any(0).all():
        raise ValueError(
            "No lam has a finite held-out score. If the folds' fits did not converge, raise the "
            f"lams or {option('max_steps')}. Otherwise check the metric; with "
            f"{option('cv', 'loo')}, use a number of folds instead."
        )
    # In falling order of lam, `argmax` of a mask finds the largest lam that meets a condition.
    falling = np.argsort(-lams, kind="stable")
    loss = np.where(is_finite, loss, np.inf)[falling]
    se = np.nan_to_num(se)[falling]

    least = loss.min(0)
    best = (loss <= least + _TIE * abs(least)).argmax(0)
    columns = np.arange(loss.shape[1])
    limit = loss[best, columns] + se[best, columns]
    simple = (loss <= limit).argmax(0)
    return Choices(best=falling[best], simple=falling[simple])


def check_scored(lams: np.ndarray, unscored: np.ndarray, best: np.ndarray) -> None:
    """Refuse a best lam if the next smaller one, which might be better, has no score."""
    rising = np.argsort(lams)
    rank_of_best = np.argsort(rising)[best]
    next_smaller = rising[(rank_of_best - 1).clip(0)]
    if unscored[next_smaller].any():
        raise ValueError(
            f"At lams up to {lams[unscored].max():.3g}, too many rows have a leverage near 1 for "
            f"{option('cv', 'loo')}, and the best lam may be among them. Use a number of folds."
        )


def _classes_lie_apart(data: Dataset, metric: Metric, loss: np.ndarray) -> np.ndarray:
    """Whether the mean deviance of the m held-out rows is under 2 log(m) / m.

    That is what one row would add if its class were given the probability 1 / m. A smaller lam
    would only make the model surer, and m rows cannot show that it should be.
    """
    rows = float(max(data.moments.n_rows, data.moments.weight))
    applies = has_classes(data.family) and metric is DEVIANCE
    return np.asarray(applies & (rows * loss < 2 * np.log(rows)))


def _gains_below(data: Dataset, metric: Metric, lams: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """Return for each column whether a lam below the grid could lower the loss by much.

    The loss is smooth in lam near 0, so a line through the two smallest lams predicts it at 0.
    """
    grid, index = np.unique(lams, return_index=True)
    at_smallest = loss[index[0]]
    at_next = loss[index[1]]
    gain = (at_next - at_smallest) * grid[0] / (grid[1] - grid[0])
    # A classifier's loss may fall towards 0 for ever, so its gain is measured against 1 at least.
    size = np.maximum(abs(at_smallest), 1 if has_classes(data.family) else 0)
    return (gain > _WORTHWHILE_GAIN * size) & ~_classes_lie_apart(data, metric, at_smallest)


def still_falls(data: Dataset, metric: Metric, lams: np.ndarray, loss: np.ndarray) -> bool:
    """Whether some column's loss is least at the smallest lam, and could gain from a smaller."""
    best = np.where(np.isfinite(loss), loss, np.inf).argmin(0)
    is_at_smallest = lams[best] == lams.min()
    return bool((is_at_smallest & _gains_below(data, metric, lams, loss)).any())


def _can_shrink(data: Dataset, spec: Spec, theta: np.ndarray, columns: int) -> np.ndarray:
    """Return for each column of the loss whether a larger lam could still change this fit."""
    limit = spec.penalty.clip(0 * data.sd)  # Bounds may keep a coefficient from reaching 0.
    slopes = (theta[:, 1:] - limit) * data.sd * spec.penalty.penalized
    unit = data.moments.variance[data.features :] ** 0.5 if spec.family.shift_invariant else 1
    is_large = np.linalg.norm(slopes, axis=1) > _NEGLIGIBLE_SLOPES * unit
    return is_large.reshape(columns, -1).any(1)


def warn_at_edge(
    data: Dataset,
    spec: Spec,
    metric: Metric,
    lams: np.ndarray,
    loss: np.ndarray,
    best: np.ndarray,
    chosen: np.ndarray,
    theta: np.ndarray,
    is_used: np.ndarray | bool,
) -> None:
    """Warn if a lam beyond either end of the grid might do better.

    `theta` is the fit at the `chosen` lams. Only the columns that `is_used` marks are looked at.
    """
    grid = np.unique(lams)
    if len(grid) < 2:
        return
    advice = scale_advice(data.sd[spec.penalty.penalized]) if spec.standardize is False else ""

    wants_larger = (lams[chosen] == grid[-1]) & _can_shrink(data, spec, theta, len(chosen))
    _warn(wants_larger & is_used, "largest", grid[-1], "larger", advice)

    is_coarse = grid[1] > _COARSE_GRID * grid[0] > 0
    wants_smaller = (lams[best] == grid[0]) & (_gains_below(data, metric, lams, loss) | is_coarse)
    _warn(wants_smaller & is_used, "smallest", grid[0], "smaller", advice)


def _warn(at_edge: np.ndarray, edge: str, lam: float, direction: str, advice: str) -> None:
    """Warn that the marked columns chose the lam at that edge of the grid."""
    if not at_edge.any():
        return
    targets = f" for {at_edge.sum():,} of {len(at_edge):,} targets" if len(at_edge) > 1 else ""
    cure = either(
        f"Pass {direction} lams: they may do better.", f"A {direction} --lam may do better."
    )
    message = (
        f"The choice of lam{targets} lies at the edge of the grid: {lam:.4g} is the {edge} lam "
        f"that was tried. {cure} {advice}"
    )
    warn(message.rstrip())
