"""A warning for the held-out row that decides the choice of lam on its own.

A wild cell, such as a mistyped date, gets a wild prediction from the fold that did not see it. Only
a large lam keeps that error down, and the model loses what all the other rows show.
"""

import numpy as np

from jaxreg import wording
from jaxreg.design.host_matrix import densified
from jaxreg.linalg.arrays import ratio
from jaxreg.objective.metrics import DEVIANCE, spread
from jaxreg.paths.progress import uncounted
from jaxreg.workflows.data import cluster
from jaxreg.workflows.prepared import PreparedFit
from jaxreg.workflows.results.outcomes import warn
from jaxreg.workflows.selection.out_of_fold import Piece, held_out, in_order
from jaxreg.workflows.selection.trials import Trial, Validation

# A smaller gain, as a share of the score, is not worth a look at the rows.
_MATERIAL = 0.01
# A cell is wild if it lies so many sds from the other rows' mean.
_WILD = 10


def _without_the_worst(validation: Validation, trial: Trial) -> np.ndarray:
    """At each lam, the loss without the fold that does worst, or about that without one row."""
    if len(trial.by_fold) == 1:
        # A row that dominates a mean adds as much to it as to its standard error.
        return trial.loss - trial.se.reshape(trial.loss.shape)
    scores = validation.fold_scores(trial.by_fold)
    assert scores is not None
    losses = np.array([validation.as_loss(own) for own in scores])
    return np.sort(losses, 0)[:-1].mean(0)


def _rival(validation: Validation, trial: Trial, best: np.ndarray) -> np.ndarray | None:
    """The places of lams that most rows seem to prefer, and that the scores clearly reject."""
    trimmed = np.where(np.isfinite(trial.loss), _without_the_worst(validation, trial), np.inf)
    rival = np.nan_to_num(trimmed, nan=np.inf).argmin(0)

    def at(values: np.ndarray, places: np.ndarray) -> float:
        return float(np.nanmean(values.reshape(trimmed.shape)[places, np.arange(len(places))]))

    gain = at(trimmed, best) - at(trimmed, rival)
    is_material = gain > _MATERIAL * abs(at(trial.loss, best))
    is_rejected = at(trial.loss, rival) > at(trial.loss, best) + at(trial.se, best)
    return rival if is_material and is_rejected else None


def _losses(validation: Validation, job: PreparedFit, held: Piece, rows: np.ndarray) -> np.ndarray:
    """Each of those rows' loss. The deviance stands in for a metric that has none."""
    by_row = validation.metric.by_row or DEVIANCE.by_row
    assert by_row is not None
    family = job.family.for_rows(held.y[rows], held.weights[rows])
    losses = np.asarray(by_row(family, held.eta[rows], held.y[rows]))
    return losses.sum(1, where=~validation.quiet)


def _others_prefer(
    validation: Validation, job: PreparedFit, best: Piece, rival: Piece, position: int
) -> bool:
    """Whether the rival does better, by over a standard error, on the rows but one."""
    others = best.position != position
    if not others.any():
        return False
    weights = best.weights[others]
    gains = _losses(validation, job, best, others) - _losses(validation, job, rival, others)
    gain = np.average(gains, weights=weights)
    se = spread(gain, np.average(gains**2, weights=weights), len(gains))
    return bool(gain > se)


def _wild_column(job: PreparedFit, position: int) -> int | None:
    """The column in which that row lies furthest from the others, if it is wild there."""
    [row] = [
        batch.pick(batch.position == position)
        for batch in job.source.batches()
        if position in batch.position
    ]
    moments = job.moments
    n = job.encoding.features
    distance = np.asarray(densified(row.X))[0] - moments.mean[:n]
    # This is the row's share of each column's sum of squares. A rare level is not wild.
    share = ratio(row.weights * distance**2, moments.weight * moments.variance[:n])
    share = np.where(moments.are_indicators(n, job.eps), 0, share)
    column = int(share.argmax())
    others = (1 - share[column]) / (moments.weight / row.weights.item())
    return column if share[column] > _WILD**2 * others else None


def warn_of_any(validation: Validation, trial: Trial, best: np.ndarray) -> None:
    """`best` holds the places of the best lams. Rows are read only if the scores raise a doubt."""
    job = trial.job
    if not job.encoding.features or cluster.spans_processes(job.mesh):
        return
    rival = _rival(validation, trial, best)
    if rival is None:
        return
    with uncounted():
        at_best = in_order(held_out(validation, trial, best))
        at_rival = in_order(held_out(validation, trial, rival))
    moves = abs(at_rival.eta - at_best.eta).sum(1)
    position = int(at_best.position[moves.argmax()])
    if not _others_prefer(validation, job, at_best, at_rival, position):
        return
    column = _wild_column(job, position)
    if column is None:
        return
    warn(
        f"One held-out row decides the choice of lam: {wording.row(position)}, which lies far from "
        f"the others in {job.encoding.names[column]!r}. The others do better at another "
        "lam. Correct or drop the row, or transform the column."
    )
