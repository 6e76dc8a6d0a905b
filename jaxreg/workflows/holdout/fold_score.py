"""`FoldScore`: one fold's score at each lam, with the fits that gave it where they are small."""

from typing import NamedTuple

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.inference.held_out import RidgeFits
from jaxreg.objective.status import Status
from jaxreg.paths.fits import Fits
from jaxreg.scoring.scorer import Score

# A fit that ran out of steps is still scored if its relative error is at most this. In float64 it
# is the default tolerance times `Spec.slack`, which is all that a converged fold promises. In
# float32, rounding often ends a good fit a little short of its tolerance of 1e-3.
_LARGEST_SCORED_ERROR = {np.dtype(np.float64): 1.5e-4, np.dtype(np.float32): 1e-2}


def is_unconverged(data: Dataset, fits: Fits) -> np.ndarray:
    """Return for each lam and target whether the fit stopped too far from its optimum to score."""
    is_near = fits.residual <= _LARGEST_SCORED_ERROR[data.encoding.dtype]
    return np.asarray((fits.code == Status.MAX_STEPS) & ~is_near)


class FoldScore(NamedTuple):
    """A `Score` and where it came from. All of leave-one-out counts as a single fold."""

    weight: float
    mean: np.ndarray  # (lams, targets)
    se: np.ndarray  # (lams, targets)
    fold: int = 0
    # The fits are kept so that the rows can be predicted at the chosen lam with no second fit.
    theta: np.ndarray | None = None  # (lams, targets, n + 1)
    ridge: RidgeFits | None = None  # The same for a ridge, as the factors that give any theta.

    @classmethod
    def of(cls, score: Score) -> "FoldScore":
        return cls(weight=score.weight, mean=score.mean, se=score.se)

    @classmethod
    def joined(cls, parts: list["FoldScore"], axis: int) -> "FoldScore":
        """Join the scores of the same rows at other lams (axis 0) or for other targets (axis 1)."""
        thetas = [part.theta for part in parts if part.theta is not None]
        return parts[0]._replace(
            mean=np.concatenate([part.mean for part in parts], axis),
            se=np.concatenate([part.se for part in parts], axis),
            theta=np.concatenate(thetas, axis) if len(thetas) == len(parts) else None,
            ridge=parts[0].ridge if len(parts) == 1 else None,
        )

    def fit_at(self, chosen: np.ndarray) -> np.ndarray | None:
        """Return the fold's theta, of shape (targets, n + 1), or None if it was not kept.

        `chosen` holds the index of one lam for all the targets, or of one for each.
        """
        if self.ridge is not None:
            return self.ridge.at(chosen)
        if self.theta is None:
            return None
        return self.theta[chosen, np.arange(self.theta.shape[1])]

    def at(self, lams: slice) -> "FoldScore":
        theta = None if self.theta is None else self.theta[lams]
        return self._replace(mean=self.mean[lams], se=self.se[lams], theta=theta)

    def without_fits(self) -> "FoldScore":
        return self._replace(theta=None, ridge=None)
