"""Each row's prediction at the chosen lam, from the fit that did not see it.

While the folds are scored, their predictions at all the lams are too many to keep. So once a lam is
chosen, `predict` makes one more pass, with the folds' own fits. Its result serves both
`model.cv.predictions` and the residuals behind `model.interval`.

`chosen` always holds indices into `trial.lams`: one for all the targets, or one for each.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxreg.data import placement
from jaxreg.data.dataset import Dataset
from jaxreg.data.inputs import Batch
from jaxreg.data.sources import Source, rows_given
from jaxreg.paths import relaxed
from jaxreg.paths.progress import uncounted
from jaxreg.workflows.holdout import leave_one_out, predictions, relearning
from jaxreg.workflows.holdout.fold_rows import folds_share_x, sides
from jaxreg.workflows.holdout.fold_score import FoldScore
from jaxreg.workflows.holdout.predictions import Predictions
from jaxreg.workflows.holdout.row_sample import is_sampled
from jaxreg.workflows.holdout.splits import fold_side
from jaxreg.workflows.selection.trials import Trial


class OutOfFold(NamedTuple):
    """The held-out rows of this process, once for each fold that holds them out."""

    parts: list[Predictions]
    folds: list[int]  # The fold of each part. All of leave-one-out counts as fold 0.
    # Each fold's fit. There are none under leave-one-out, or if each fold has its own features.
    thetas: dict[int, np.ndarray]

    def in_order(self) -> Predictions:
        return Predictions.in_order(self.parts)

    def sample(self, share: float) -> "OutOfFold":
        """Return the rows that `predict` would have given for this share."""
        if share >= 1:
            return self
        parts = [part.pick(is_sampled(part.position, share)) for part in self.parts]
        return self._replace(parts=parts)

    def fits_by_fold(self) -> dict[int, np.ndarray]:
        """Return the theta of each fold that predicted some of these rows."""
        pairs = zip(self.folds, self.parts, strict=True)
        with_rows = [fold for fold, part in pairs if len(part.position)]
        return {fold: self.thetas[fold] for fold in with_rows if fold in self.thetas}


def predict(trial: Trial, chosen: np.ndarray, share: float | None = None) -> OutOfFold:
    """Predict every held-out row, or an even sample of that share of them.

    A sample of a stream comes from the rows that the folds kept, so the stream is not read again.
    """
    data = trial.data
    is_wanted = partial(is_sampled, share=1.0 if share is None else share)
    if trial.validation.splits is None:
        lams = trial.lams[chosen]
        parts = leave_one_out.predictions(data, trial.spec, trial.validation, lams, is_wanted)
        return OutOfFold(parts, folds=[0] * len(parts), thetas={})

    thetas = {score.fold: _fold_fit(trial, chosen, score) for score in trial.by_fold}
    parts = []
    folds = []
    for fold, batch in _held_out_rows(trial, list(thetas), from_kept=share is not None):
        rows = Source.of(batch.scaled_by(is_wanted(batch.position)))
        size = placement.block_rows(data.features + 1, rows)
        for part in predictions.predict(thetas[fold], rows, size):
            parts.append(part)
            folds.append(fold)
    return OutOfFold(parts, folds, thetas={} if relearning.learns_from_rows(data) else thetas)


def means(trial: Trial, held_out: OutOfFold) -> np.ndarray:
    """Return `model.cv.predictions`, with a row for each row of the input.

    A row that is never held out has NaN. One that several folds hold out has their mean.
    """
    held = held_out.in_order()
    rows = rows_given(trial.data.given.X)
    sums = np.zeros((rows, held.eta.shape[1]))
    np.add.at(sums, held.position, trial.spec.family.mean(held.eta))
    times_held_out = np.bincount(held.position, minlength=rows)
    return (sums / times_held_out[:, None]).reshape(rows, *trial.data.encoding.columns)


def _held_out_rows(trial: Trial, folds: list[int], from_kept: bool) -> Iterator[tuple[int, Batch]]:
    """Yield each fold's number with batches in which only its held-out rows have weight."""
    data = trial.data
    validation = trial.validation
    assert validation.splits is not None
    if not folds_share_x(data):
        for fold in folds:
            _, test = sides(data, validation, fold)
            for batch in test.batches():
                yield fold, batch
        return

    # Folds that share X also share one pass over it.
    if from_kept and validation.kept_rows is not None:
        labelled = validation.kept_rows.held_out()
    else:
        labelled = validation.splits.held_out(data.batches())
    for batch, times_held_out in labelled:
        for fold in folds:
            yield fold, batch.scaled_by(times_held_out(fold))


def _fold_fit(trial: Trial, chosen: np.ndarray, score: FoldScore) -> np.ndarray:
    """Return a fold's theta as it was scored, or fit it again if that was not kept."""
    theta = score.fit_at(chosen)
    if theta is not None:
        return theta
    train, _ = sides(trial.data, trial.validation, score.fold)
    moments = None if trial.fold_moments is None else trial.fold_moments.training(score.fold)
    training = trial.data.reweighted(train, moments)
    return _refit(trial, chosen, training, _warm_start(trial, chosen))


def _warm_start(trial: Trial, chosen: np.ndarray) -> np.ndarray | None:
    """Return the fit to all the rows, if a fold's fit is near it and does not depend on a start."""
    fits = trial.fits
    if fits is None or fits.code[chosen].any():
        return None
    if not trial.spec.penalty.traits.convex or relearning.learns_from_rows(trial.data):
        return None
    return fits.theta[chosen, np.arange(fits.theta.shape[1])][None]


def _refit(
    trial: Trial, chosen: np.ndarray, training: Dataset, warm_start: np.ndarray | None = None
) -> np.ndarray:
    """Return a fold's theta, of shape (targets or classes, n + 1). Its status is not reported."""
    spec = trial.spec.for_scoring()
    lams = trial.lams[chosen][None] * trial.validation.share_of_lam(training, trial.data)
    theta = spec.optima(training, lams, warm_start=warm_start).theta
    if trial.blend < 1:
        unpenalized = relaxed.refits(spec.regression(training), theta)
        theta = trial.blend * theta + (1 - trial.blend) * unpenalized
    return spec.family.centred(theta[0], training.x_mean)


def mean_refit(trial: Trial, chosen: np.ndarray) -> np.ndarray:
    """Refit the folds on the model's features, and return the mean of those fits.

    This is for folds that learned their own features, whose thetas cannot be averaged.
    """
    data = trial.data
    splits = trial.validation.splits
    assert splits is not None
    thetas = []
    for score in trial.by_fold:
        training = data.reweighted(fold_side(data.source, splits, score.fold, train=True))
        with uncounted():
            thetas.append(_refit(trial, chosen, training))
    return np.asarray(np.mean(thetas, 0))
