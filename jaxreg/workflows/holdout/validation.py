"""`Validation`: how one `fit_cv` call holds rows out, and how it pools the folds' scores."""

from dataclasses import dataclass

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.objective import leverage
from jaxreg.objective.metrics import Metric, over_folds
from jaxreg.workflows.holdout.fold_score import FoldScore
from jaxreg.workflows.holdout.row_sample import KeptRows
from jaxreg.workflows.holdout.splits import Splits
from jaxreg.workflows.spec import Spec


@dataclass(frozen=True, kw_only=True)
class Validation:
    """The settings that every penalty and lam of a call is judged by."""

    splits: Splits | None  # None leaves out one row at a time.
    kept_rows: KeptRows | None  # What the folds keep of a stream that is read only once.
    metric: Metric
    per_target: bool  # Each target chooses a lam of its own.
    relax: bool  # Each lam is scored at every blend of its fit with the unpenalized refit.
    scale_lam: bool  # Each fold multiplies lam by its training rows' share of the weight.
    degenerate: np.ndarray  # For each target, whether it has no score. See `degenerate.py`.

    @property
    def sign(self) -> int:
        """The sign that turns a score into a loss, of which less is better, and back again."""
        return -1 if self.metric.larger_is_better else 1

    @property
    def scored(self) -> np.ndarray | bool:
        """For each column of `as_loss`, whether it holds scores."""
        return ~self.degenerate if self.per_target else True

    def method(self, spec: Spec) -> str:
        """Return the method in words, for `model.cv.method`."""
        if self.splits is not None:
            return f"{self.splits.folds}-fold"
        if leverage.is_exact(spec.family, spec.penalty):
            return "leave-one-out"
        return "approximate leave-one-out"

    def share_of_lam(self, training: Dataset, whole: Dataset) -> float:
        """Return what multiplies lam in a fit to these training rows."""
        return float(training.moments.weight / whole.moments.weight) if self.scale_lam else 1.0

    def _over_targets(self, by_fold: list[np.ndarray]) -> np.ndarray:
        """Stack the folds' (lams, targets) arrays, and average the targets if they share a lam."""
        if self.per_target:
            return np.where(self.degenerate, np.nan, by_fold)
        return np.mean(by_fold, -1, where=~self.degenerate)

    def fold_scores(self, by_fold: list[FoldScore]) -> np.ndarray | None:
        """Return each fold's score at each lam, or None under leave-one-out."""
        if self.splits is None:
            return None
        return self._over_targets([fold.mean for fold in by_fold])

    def pooled(self, by_fold: list[FoldScore]) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted mean over the folds, and its standard error from their spread."""
        weights = np.array([fold.weight for fold in by_fold])
        means = self._over_targets([fold.mean for fold in by_fold])
        errors = self._over_targets([fold.se for fold in by_fold])
        mean, se = over_folds(weights, means, errors)
        return np.asarray(mean), np.asarray(se)

    def as_loss(self, score: np.ndarray) -> np.ndarray:
        """Return a pooled score as a loss of shape (lams, 1 or targets).

        All the lams tie for a degenerate target, which therefore gets the largest.
        """
        loss = self.sign * score
        return np.where(self.degenerate, 0, loss) if self.per_target else loss[:, None]
