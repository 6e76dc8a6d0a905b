"""Each row's prediction at the chosen lam, from a fit that did not see it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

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


class Piece(NamedTuple):
    """Some held-out rows."""

    position: np.ndarray
    eta: np.ndarray
    y: np.ndarray
    weights: np.ndarray


def refit(
    validation: Validation, job: PreparedFit, trained: PreparedFit, lams: np.ndarray, blend: float,
    warm_start: np.ndarray | None = None,
) -> np.ndarray:  # fmt: skip
    """A fold's theta, (targets or classes, n + 1). Its status was reported with its score."""
    share = trained.moments.weight / job.moments.weight if validation.scale_lam else 1
    theta = trained.optima(lams[None] * share, warm_start=warm_start).theta
    if blend < 1:
        theta = blend * theta + (1 - blend) * relaxed.refits(trained.regression(), theta)
    if job.family.couples_rows:  # risks are relative to the training means
        theta[..., 0] = -theta[..., 1:] @ trained.moments.mean[: job.encoding.features]
    return theta[0]


def _by_folds(
    validation: Validation, job: PreparedFit, lams: np.ndarray, blend: float
) -> Iterator[Piece]:
    splits = validation.splits
    assert splits is not None
    for fold in range(splits.folds):
        train, test = folds.sides(job, splits, fold)
        theta = refit(validation, job, job.reweighted(train), lams, blend)
        for batch in placement.blocks(test, placement.block_rows(job.encoding.features, test)):
            eta = np.asarray(predictor(batch.X, theta))
            eta = eta if batch.offset is None else eta + batch.offset
            yield Piece(position=batch.position, eta=eta, y=batch.y, weights=batch.weights)


@dataclass
class _Record:
    """What a leave-one-out pass is to keep, and has kept."""

    places: np.ndarray  # of each target's lam, among those that are scored together
    wanted: Callable[[Batch], np.ndarray | slice]
    found: list[list[Piece]]  # for all the targets together, or for each in turn


class _Recorder(Scorer):
    """Keeps the predictors that it is to score. Each blank is the next target's."""

    def __init__(self, job: PreparedFit, record: _Record) -> None:
        super().__init__(DEVIANCE, job.family, job.mesh)
        self.job, self.record, self.own = job, record, list[Piece]()
        record.found.append(self.own)

    def blank(self) -> Scorer:
        return _Recorder(self.job, self.record)

    def add_rows(self, eta: Array, y: np.ndarray, batch: Batch) -> None:
        eta, rows = np.asarray(eta), self.record.wanted(batch)
        eta = eta[:, 0] if eta.shape[1] == 1 else eta[:, self.record.places, np.arange(y.shape[1])]
        super().add_rows(eta[:, None], y, batch)
        self.own.append(
            Piece._make(a[rows].copy() for a in (batch.position, eta, y, batch.weights))
        )


def _in_order(pieces: list[Piece]) -> Piece:
    whole = Piece._make(map(np.concatenate, zip(*pieces, strict=True)))
    order = whole.position.argsort()
    return Piece._make(part[order] for part in whole)


def left_out(
    job: PreparedFit, lams: np.ndarray, wanted: Callable[[Batch], np.ndarray | slice]
) -> list[Piece]:
    """The wanted rows at each target's lam. A ridge gets all its lams from one factorization."""
    distinct, places = np.unique(lams, return_inverse=True)
    together, found = leave_one_out.is_in_closed_form(job), list[Piece]()
    for own in [distinct] if together else distinct[:, None]:
        record = _Record(places=places, wanted=wanted, found=[])
        leave_one_out.left_out_scores(job, own, None, _Recorder(job, record))
        if not (targets := [_in_order(pieces) for pieces in record.found if pieces]):
            return []
        eta, y = (np.hstack([getattr(each, name) for each in targets]) for name in ("eta", "y"))
        eta = np.where(np.isin(lams, own), eta, found[0].eta if found else 0)
        found = [targets[0]._replace(eta=eta, y=y)]
    return found


def out_of_fold(
    validation: Validation, job: PreparedFit, lams: np.ndarray, blend: float = 1
) -> np.ndarray:
    """NaN for a row that is never held out, and the mean for one that is held out often."""
    if validation.splits is None:
        pieces = left_out(job, lams, lambda _: slice(None))
    else:
        pieces = list(_by_folds(validation, job, lams, blend))
    position, eta = map(np.concatenate, zip(*(piece[:2] for piece in pieces), strict=True))
    rows = count_rows(job.given[0]) or position.max() + 1
    sums = np.zeros((rows, eta.shape[1]))
    np.add.at(sums, position, job.family.mean(eta))
    means = sums / np.bincount(position, minlength=rows)[:, None]
    return means.reshape(rows, *job.encoding.columns)
