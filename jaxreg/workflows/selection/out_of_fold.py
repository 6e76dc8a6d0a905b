"""Each row's prediction at the chosen lam, from a fit that did not see it."""

from collections.abc import Iterator

import numpy as np

from jaxreg.design.predictor import predictor
from jaxreg.linalg.arrays import Array
from jaxreg.objective.metrics import DEVIANCE
from jaxreg.paths import relaxed
from jaxreg.workflows.data import placement
from jaxreg.workflows.data.inputs import Batch
from jaxreg.workflows.data.sources import count_rows
from jaxreg.workflows.prepared import PreparedFit
from jaxreg.workflows.selection import folds, leave_one_out
from jaxreg.workflows.selection.scores import Scorer
from jaxreg.workflows.selection.trials import Validation

_Piece = tuple[np.ndarray, np.ndarray]  # some rows' numbers, and their eta


def _by_folds(
    validation: Validation, job: PreparedFit, lams: np.ndarray, blend: float
) -> Iterator[_Piece]:
    splits = validation.splits
    assert splits is not None
    for fold in range(splits.folds):
        train, test = folds.sides(job, splits, fold)
        trained = job.reweighted(train)
        share = trained.moments.weight / job.moments.weight if validation.scale_lam else 1
        theta = trained.optima(lams[None] * share).theta  # its status was reported with its score
        if blend < 1:
            refit = relaxed.refits(trained.regression(), theta)
            theta = blend * theta + (1 - blend) * refit
        if job.family.couples_rows:  # risks are relative to the training means
            theta[..., 0] = -theta[..., 1:] @ trained.moments.mean[: job.encoding.features]
        for batch in placement.blocks(test, placement.block_rows(job.encoding.features, test)):
            eta = np.asarray(predictor(batch.X, theta[0]))
            yield batch.position, eta if batch.offset is None else eta + batch.offset


class _Recorder(Scorer):
    """Keeps the predictors that it is to score at one lam. Each blank is the next target's."""

    def __init__(self, job: PreparedFit, found: list[list[_Piece]]) -> None:
        super().__init__(DEVIANCE, job.family, job.mesh)
        self.job, self.found, self.own = job, found, list[_Piece]()
        found.append(self.own)

    def blank(self) -> Scorer:
        return _Recorder(self.job, self.found)

    def add_rows(self, eta: Array, y: np.ndarray, batch: Batch) -> None:
        super().add_rows(eta, y, batch)
        self.own.append((batch.position, np.array(eta[:, 0])))


def _in_order(pieces: list[_Piece]) -> np.ndarray:
    position, eta = map(np.concatenate, zip(*pieces, strict=True))
    return eta[position.argsort()]


def _left_out(job: PreparedFit, lams: np.ndarray) -> _Piece:
    by_lam = {}
    for lam in np.unique(lams):
        found: list[list[_Piece]] = []
        leave_one_out.left_out_scores(job, np.array([lam]), None, _Recorder(job, found))
        by_lam[lam] = np.hstack([_in_order(pieces) for pieces in found if pieces]) * (lams == lam)
    position = np.concatenate([batch.position for batch in job.source.batches()])
    return position, np.sum(list(by_lam.values()), 0)


def out_of_fold(
    validation: Validation, job: PreparedFit, lams: np.ndarray, blend: float = 1
) -> np.ndarray:
    """NaN for a row that is never held out, and the mean for one that is held out often."""
    loo = validation.splits is None
    pieces = [_left_out(job, lams)] if loo else list(_by_folds(validation, job, lams, blend))
    position, eta = map(np.concatenate, zip(*pieces, strict=True))
    rows = count_rows(job.given[0]) or position.max() + 1
    sums = np.zeros((rows, eta.shape[1]))
    np.add.at(sums, position, job.family.mean(eta))
    return (sums / np.bincount(position, minlength=rows)[:, None]).reshape(
        rows, *job.encoding.columns
    )
