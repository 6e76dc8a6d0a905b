"""A warning for the held-out row that decides the choice of lam on its own.

An outlying cell, such as a mistyped date, gets a huge prediction from the fold that did not see it.
Only a large lam keeps that error down, and the model loses what all the other rows show.

The checks go from cheap to costly, and the first that fails ends the search:

1. Without its worst fold, would the score clearly prefer another lam? That lam is the rival.
2. Without the one row whose prediction differs most, do the other rows prefer the rival?
3. Is that row an outlier in some column?
"""

import numpy as np

from jaxreg import wording
from jaxreg.data import cluster
from jaxreg.data.dataset import Dataset
from jaxreg.design.host_matrix import densified
from jaxreg.linalg.arrays import ratio
from jaxreg.notices import warn
from jaxreg.objective.metrics import DEVIANCE, standard_error_of_mean
from jaxreg.paths.progress import uncounted
from jaxreg.workflows.holdout.predictions import Predictions
from jaxreg.workflows.selection import out_of_fold
from jaxreg.workflows.selection.trials import Trial

# A rival that gains less than this share of the loss is not worth a pass over the rows.
_MATERIAL_GAIN = 0.01
# A cell is an outlier if it lies more than about this many sds from the other rows' mean.
_OUTLIER_SDS = 10


def warn_of_any(trial: Trial, best: np.ndarray) -> None:
    """Warn if one row decided the choice. `best` holds the indices of the best lams."""
    data = trial.data
    if not data.features or cluster.spans_processes(data.mesh):
        return
    rival = _rival(trial, best)
    if rival is None:
        return

    with uncounted():
        at_best = out_of_fold.predict(trial, best).in_order()
        at_rival = out_of_fold.predict(trial, rival).in_order()
    change = abs(at_rival.eta - at_best.eta).sum(1)
    position = int(at_best.position[change.argmax()])
    if not _others_prefer_rival(trial, at_best, at_rival, position):
        return

    column = _outlying_column(data, position)
    if column is None:
        return
    warn(
        f"One held-out row decides the choice of lam: {wording.row(position)}, which lies far from "
        f"the others in {data.encoding.names[column]!r}. Without that row, another lam would "
        "score best. Correct or drop the row, or transform the column."
    )


def _trimmed_loss(trial: Trial) -> np.ndarray:
    """Return at each lam the loss without the worst fold.

    With a single fold, as under leave-one-out, it is roughly the loss without the worst row.
    """
    loss = trial.loss
    if len(trial.by_fold) == 1:
        # A row that dominates a mean adds as much to it as to its standard error.
        return loss - trial.se.reshape(loss.shape)
    scores = trial.validation.fold_scores(trial.by_fold)
    assert scores is not None
    losses = np.array([trial.validation.as_loss(score) for score in scores])
    return np.sort(losses, 0)[:-1].mean(0)


def _rival(trial: Trial, best: np.ndarray) -> np.ndarray | None:
    """Return the indices of lams that the trimmed loss prefers and the whole loss rejects."""
    loss = trial.loss
    trimmed = np.where(np.isfinite(loss), _trimmed_loss(trial), np.inf)
    rival = np.nan_to_num(trimmed, nan=np.inf).argmin(0)

    def at(values: np.ndarray, indices: np.ndarray) -> float:
        """Return the mean over the targets of the value at each one's lam."""
        return float(np.nanmean(values.reshape(loss.shape)[indices, np.arange(len(indices))]))

    gain = at(trimmed, best) - at(trimmed, rival)
    is_material = gain > _MATERIAL_GAIN * abs(at(loss, best))
    is_rejected = at(loss, rival) > at(loss, best) + at(trial.se, best)
    return rival if is_material and is_rejected else None


def _row_losses(trial: Trial, rows: Predictions) -> np.ndarray:
    """Return each row's loss. The deviance stands in for a metric that has no value for one row."""
    by_row = trial.validation.metric.by_row or DEVIANCE.by_row
    assert by_row is not None
    family = trial.spec.family.for_rows(rows.y, rows.weights)
    losses = np.asarray(by_row(family, rows.eta, rows.y))
    return losses.sum(1, where=~trial.validation.degenerate)


def _others_prefer_rival(
    trial: Trial, at_best: Predictions, at_rival: Predictions, position: int
) -> bool:
    """Whether the rival does better, by over a standard error, without the row at that position."""
    others = at_best.position != position
    if not others.any():
        return False
    weights = at_best.weights[others]
    gains = _row_losses(trial, at_best.pick(others)) - _row_losses(trial, at_rival.pick(others))
    gain = np.average(gains, weights=weights)
    se = standard_error_of_mean(gain, np.average(gains**2, weights=weights), len(gains))
    return bool(gain > se)


def _outlying_column(data: Dataset, position: int) -> int | None:
    """Return the column in which that row lies furthest from the others, if it is an outlier."""
    [row] = [
        batch.pick(batch.position == position)
        for batch in data.batches()
        if position in batch.position
    ]
    moments = data.moments
    distance = np.asarray(densified(row.X))[0] - data.x_mean
    sums_of_squares = moments.weight * moments.variance[: data.features]
    shares = ratio(row.weights * distance**2, sums_of_squares)
    shares = np.where(data.indicators, 0, shares)  # A rare level is no outlier.

    column = int(shares.argmax())
    # This is the share that a typical other row of the same weight has in that sum of squares.
    typical_share = (1 - shares[column]) / (moments.weight / row.weights.item())
    return column if shares[column] > _OUTLIER_SDS**2 * typical_share else None
