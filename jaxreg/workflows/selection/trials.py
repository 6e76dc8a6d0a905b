"""`Trial`: one penalty's held-out scores over a grid of lams, and its fits to all the rows.

`best_trial` is the entry point. It makes the grid if the call gave none, extends it while the loss
still falls, and under `relax` returns the best blend.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.paths import relaxed
from jaxreg.paths.fits import Fits
from jaxreg.workflows import family_parameter
from jaxreg.workflows.holdout import folds, leave_one_out
from jaxreg.workflows.holdout.fold_moments import FoldMoments
from jaxreg.workflows.holdout.fold_score import FoldScore, is_unconverged
from jaxreg.workflows.holdout.folds import ALL_ROWS, Folds
from jaxreg.workflows.holdout.validation import Validation
from jaxreg.workflows.selection import choice
from jaxreg.workflows.selection.grid import automatic_lams, further_lams
from jaxreg.workflows.spec import Spec

# With many targets, the fits to all the rows are kept only up to this many coefficients (128 MB),
# unless they are to be relaxed.
_MAX_PATH_COEFFICIENTS = 2**24
# An automatic grid is extended this many times at most. With no noise, the loss falls for ever.
_MAX_EXTENSIONS = 4


class Trial(NamedTuple):
    """The scores of one penalty. A relaxed lasso has one trial for each blend."""

    data: Dataset
    spec: Spec
    validation: Validation
    lams: np.ndarray
    by_fold: list[FoldScore]
    fits: Fits | None  # To all the rows. It is None if they would take too much memory.
    unscored: np.ndarray  # For each lam, whether leave-one-out could not score it.
    fold_moments: FoldMoments | None  # They are kept in case a fold must be fitted again.
    mean: np.ndarray  # The pooled score, of shape (lams,), or (lams, targets) under `per_target`.
    se: np.ndarray  # Its standard error.
    blend: float = 1.0  # The penalized fit's share in a relaxed one.

    @property
    def loss(self) -> np.ndarray:
        """The score with a sign that makes less better, of shape (lams, 1 or targets)."""
        return self.validation.as_loss(self.mean)

    @property
    def least_loss_by_target(self) -> np.ndarray:
        loss = self.loss
        return np.where(np.isfinite(loss), loss, np.inf).min(0)

    @property
    def least_loss(self) -> float:
        return float(self.least_loss_by_target.mean())

    def choices(self) -> choice.Choices:
        loss = self.loss
        return choice.choices(self.lams, loss, self.se.reshape(loss.shape))

    def followed_by(self, more: "Trial") -> "Trial":
        """Return the trial with the scores and fits of further lams."""
        fits = None
        if self.fits is not None and more.fits is not None:
            fits = Fits.joined([self.fits, more.fits])
        pairs = zip(self.by_fold, more.by_fold, strict=True)
        return self._replace(
            lams=np.r_[self.lams, more.lams],
            by_fold=[FoldScore.joined(list(pair), axis=0) for pair in pairs],
            fits=fits,
            unscored=np.r_[self.unscored, more.unscored],
            fold_moments=self.fold_moments or more.fold_moments,
            mean=np.r_[self.mean, more.mean],
            se=np.r_[self.se, more.se],
        )


def best_trial(data: Dataset, spec: Spec, validation: Validation, lams: np.ndarray | None) -> Trial:
    """Return the trial of the best blend, on the given lams or on an automatic grid."""
    if spec.family.lacks_parameter:
        spec = _with_pilot_parameter(data, spec, validation, lams)
    return _best(_trials(data, spec, validation, lams))


def _best(trials: list[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.least_loss)


def _with_pilot_parameter(
    data: Dataset, spec: Spec, validation: Validation, lams: np.ndarray | None
) -> Spec:
    """Return the spec with the family's parameter, such as a dispersion, fixed at an estimate.

    The scores of different lams compare only at one value of it. So it is estimated at the lam that
    a pilot round of cross-validation chooses.
    """
    null_spec = family_parameter.of_null_model(data, spec)
    [pilot] = _trials(data, null_spec, replace(validation, relax=False), lams)
    [best] = pilot.choices().best
    return family_parameter.estimate_at(data, spec, pilot.lams[best])[0]


def _trials(
    data: Dataset, spec: Spec, validation: Validation, lams: np.ndarray | None
) -> list[Trial]:
    """Return a trial for each blend. An automatic grid goes on while the best loss still falls."""
    data, moments = folds.with_shared_moments(data, spec, validation)
    if lams is not None:
        return _scored(data, spec, validation, moments, lams)

    grid = automatic_lams(spec.regression(data), data.encoding.offset)
    trials = _scored(data, spec, validation, moments, grid)
    for _ in range(_MAX_EXTENSIONS):
        best = _best(trials)
        if not choice.still_falls(data, validation.metric, best.lams, best.loss):
            break
        further = _scored(data, spec, validation, moments, further_lams(best.lams))
        trials = [trial.followed_by(more) for trial, more in zip(trials, further, strict=True)]
    return trials


def _scored(
    data: Dataset,
    spec: Spec,
    validation: Validation,
    moments: FoldMoments | None,
    lams: np.ndarray,
) -> list[Trial]:
    """Fit all the rows and score the held-out ones at these lams."""
    coefficients = len(lams) * data.targets * (data.features + 1)
    keeps_path = data.targets == 1 or coefficients <= _MAX_PATH_COEFFICIENTS or validation.relax
    fits = None
    if validation.splits is None:  # This is leave-one-out.
        if keeps_path:
            fits = spec.solve(data, lams[:, None])
        by_fold, unscored = _left_out(data, spec, validation, lams, fits)
    else:
        all_folds = Folds(data=data, spec=spec, validation=validation, moments=moments, lams=lams)
        if keeps_path:
            # The fit to all the rows may have been solved in one batch with the folds.
            fits = all_folds.batched.get(ALL_ROWS) or spec.solve(data, lams[:, None])
        by_fold = all_folds.scores()
        unscored = np.zeros(len(lams), bool)

    trials = []
    for blend, blend_fits, blend_scores in _by_blend(data, spec, validation, fits, by_fold):
        mean, se = validation.pooled(blend_scores)
        may_refit = any(score.theta is None for score in blend_scores)
        trial = Trial(
            data=data,
            spec=spec,
            validation=validation,
            lams=lams,
            by_fold=blend_scores,
            fits=blend_fits,
            unscored=unscored,
            fold_moments=moments if may_refit else None,
            mean=mean,
            se=se,
            blend=blend,
        )
        trials.append(trial)
    return trials


def _left_out(
    data: Dataset, spec: Spec, validation: Validation, lams: np.ndarray, fits: Fits | None
) -> tuple[list[FoldScore], np.ndarray]:
    """Return the leave-one-out score as a single fold, and which lams have none."""
    theta = None if fits is None else fits.theta
    score, unscored = leave_one_out.scores(data, spec, validation, lams, theta)
    if fits is not None:
        score = score.without(is_unconverged(data, fits))
    return [FoldScore.of(score)], unscored


def _by_blend(
    data: Dataset, spec: Spec, validation: Validation, fits: Fits | None, by_fold: list[FoldScore]
) -> list[tuple[float, Fits | None, list[FoldScore]]]:
    """Return each blend with its fits and scores. In `by_fold`, each lam's blends are adjacent."""
    if not validation.relax:
        return [(1.0, fits, by_fold)]
    assert fits is not None
    blended = relaxed.blended(fits.theta, relaxed.refits(spec.regression(data), fits.theta))
    parts: list[tuple[float, Fits | None, list[FoldScore]]] = []
    for place, blend in enumerate(relaxed.BLENDS.tolist()):
        every_nth = slice(place, None, len(relaxed.BLENDS))
        scores = [score.at(every_nth) for score in by_fold]
        parts.append((blend, fits._replace(theta=blended[every_nth]), scores))
    return parts
