"""Each row's prediction at the chosen lam, from a fit that did not see it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxreg.design.predictor import predictor
from jaxreg.linalg.arrays import Array
from jaxreg.objective.metrics import DEVIANCE
from jaxreg.paths import relaxed
from jaxreg.workflows.data import placement
from jaxreg.workflows.data.inputs import Batch
from jaxreg.workflows.data.sources import Source, rows_given
from jaxreg.workflows.prepared import PreparedFit
from jaxreg.workflows.selection import folds, leave_one_out, relearning
from jaxreg.workflows.selection.row_sample import KeptRows
from jaxreg.workflows.selection.scores import Score, Scorer
from jaxreg.workflows.selection.splits import Pairs, Partition
from jaxreg.workflows.selection.trials import Trial, Validation

# It marks the rows of a batch that are to be kept.
RowFilter: TypeAlias = Callable[[Batch], np.ndarray]


class Piece(NamedTuple):
    """Some held-out rows, with the fit that did not see them."""

    position: np.ndarray
    eta: np.ndarray  # (rows, targets or classes), with any offset
    y: np.ndarray
    weights: np.ndarray  # times how often the fold holds out each row
    fold: int | None = None  # None under leave-one-out
    theta: np.ndarray | None = None  # None there too, and if the fold has a basis of its own


def _every_row(batch: Batch) -> np.ndarray:
    return np.ones(len(batch.y), bool)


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


def _warm_start(trial: Trial, chosen: np.ndarray) -> np.ndarray | None:
    """The fit to all the rows, where a fold's fit lies near it and does not depend on its start."""
    job = trial.job
    if trial.fits is None or not job.penalty.traits.convex or relearning.learns_from_rows(job):
        return None
    if trial.fits.code[chosen].any():
        return None
    return trial.fits.theta[chosen, np.arange(trial.fits.theta.shape[1])][None]


def _fold_fit(validation: Validation, trial: Trial, chosen: np.ndarray, score: Score) -> np.ndarray:
    """A fold's theta: as it was scored, if that was kept."""
    if score.has_fits:
        return score.fit_at(chosen)
    assert validation.splits is not None
    train, _ = folds.sides(trial.job, validation.splits, score.fold)
    moments = None if trial.parts is None else folds.moments_without(trial.parts, score.fold)
    trained = trial.job.reweighted(train, moments)
    start = _warm_start(trial, chosen)
    return refit(validation, trial.job, trained, trial.lams[chosen], trial.blend, start)


def _held_rows(
    job: PreparedFit, splits: Partition | Pairs, scored: list[int], kept: KeptRows | None
) -> Iterator[tuple[int, Batch]]:
    """Batches in which a fold's held-out rows have weight. Folds that share X share one pass."""
    if folds.shares_x(job):
        rows = splits.held_out(job.source.batches()) if kept is None else kept.held_out()
        for batch, counts in rows:
            for fold in scored:
                yield fold, batch._replace(weights=batch.weights * counts(fold))
        return
    for fold in scored:
        _, test = folds.sides(job, splits, fold)
        for batch in test.batches():
            yield fold, batch


def _by_folds(
    validation: Validation,
    trial: Trial,
    chosen: np.ndarray,
    wanted: RowFilter,
    kept: KeptRows | None,
) -> Iterator[Piece]:
    assert validation.splits is not None
    job = trial.job
    thetas = {score.fold: _fold_fit(validation, trial, chosen, score) for score in trial.by_fold}
    has_own_basis = relearning.learns_from_rows(job)
    for fold, whole in _held_rows(job, validation.splits, list(thetas), kept):
        rows = Source.of(whole._replace(weights=whole.weights * wanted(whole)))
        for batch in placement.blocks(rows, placement.block_rows(job.encoding.features + 1, rows)):
            eta = np.asarray(predictor(batch.X, thetas[fold]))
            yield Piece(
                position=batch.position,
                eta=eta if batch.offset is None else eta + batch.offset,
                y=batch.y,
                weights=batch.weights,
                fold=fold,
                theta=None if has_own_basis else thetas[fold],
            )


@dataclass
class _Record:
    """What a leave-one-out pass is to keep, and has kept."""

    places: np.ndarray  # of each target's lam, among those that are scored together
    wanted: RowFilter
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
            Piece(
                position=batch.position[rows], eta=eta[rows], y=y[rows], weights=batch.weights[rows]
            )
        )


def in_order(pieces: Iterable[Piece]) -> Piece:
    """As one piece, whose rows are in the order of the input."""
    parts = [(piece.position, piece.eta, piece.y, piece.weights) for piece in pieces]
    position, eta, y, weights = map(np.concatenate, zip(*parts, strict=True))
    order = position.argsort(kind="stable")
    return Piece(position=position[order], eta=eta[order], y=y[order], weights=weights[order])


def _left_out(job: PreparedFit, lams: np.ndarray, wanted: RowFilter) -> list[Piece]:
    """The wanted rows at each target's lam. A ridge gets all its lams from one factorization."""
    distinct, places = np.unique(lams, return_inverse=True)
    together, found = leave_one_out.is_in_closed_form(job), list[Piece]()
    for own in [distinct] if together else distinct[:, None]:
        record = _Record(places=places, wanted=wanted, found=[])
        leave_one_out.left_out_scores(job, own, None, _Recorder(job, record))
        if not (targets := [in_order(pieces) for pieces in record.found if pieces]):
            return []
        eta, y = (np.hstack([getattr(each, name) for each in targets]) for name in ("eta", "y"))
        eta = np.where(np.isin(lams, own), eta, found[0].eta if found else 0)
        found = [targets[0]._replace(eta=eta, y=y)]
    return found


def held_out(
    validation: Validation,
    trial: Trial,
    chosen: np.ndarray,
    wanted: RowFilter = _every_row,
    kept: KeptRows | None = None,
) -> Iterator[Piece]:
    """The wanted rows of this process, once for each fold that holds them out.

    `chosen` holds the place in `trial.lams` of one lam for all the targets, or of one for each.
    Any `kept` rows stand in for those of a stream, which is then not read again.
    """
    if validation.splits is None:
        yield from _left_out(trial.job, trial.lams[chosen], wanted)
    else:
        yield from _by_folds(validation, trial, chosen, wanted, kept)


def predictions(validation: Validation, trial: Trial, chosen: np.ndarray) -> np.ndarray:
    """NaN for a row that is never held out, and the mean for one that is held out often."""
    job = trial.job
    held = in_order(held_out(validation, trial, chosen))
    rows = rows_given(job.given[0])
    sums = np.zeros((rows, held.eta.shape[1]))
    np.add.at(sums, held.position, job.family.mean(held.eta))
    means = sums / np.bincount(held.position, minlength=rows)[:, None]
    return means.reshape(rows, *job.encoding.columns)
