"""The held-out residuals at the chosen lam, as the bounded summary that intervals need."""

from collections.abc import Iterator

import numpy as np

from jaxreg.design.predictor import predictor
from jaxreg.inference import conformal
from jaxreg.objective.metrics import predicts_a_quantity
from jaxreg.workflows.assessment.assess import for_the_model
from jaxreg.workflows.data import cluster, placement
from jaxreg.workflows.data.inputs import Batch
from jaxreg.workflows.data.sources import Source
from jaxreg.workflows.prepared import PreparedFit
from jaxreg.workflows.results.assessment import Assessment
from jaxreg.workflows.selection import folds, out_of_fold
from jaxreg.workflows.selection.trials import Trial, Validation

# More rows than these are thinned, as are more residuals in all. 50,000 fix a 95% interval's
# coverage to 0.1%.
_MOST_ROWS, _FEWEST_ROWS, _MOST_RESIDUALS = 50_000, 1000, 2**23
_GOLDEN = (5**0.5 - 1) / 2  # its multiples are spread evenly, whatever period the rows have


def _is_sampled(job: PreparedFit, position: np.ndarray) -> np.ndarray:
    most = np.clip(_MOST_RESIDUALS // job.targets, _FEWEST_ROWS, _MOST_ROWS)
    return np.asarray(position * _GOLDEN % 1 < most / job.moments.n_rows)


def _fold_fits(validation: Validation, trial: Trial, chosen: np.ndarray) -> dict[int, np.ndarray]:
    """Each fold's theta, of shape (targets, n + 1): as it was scored, if that was kept."""
    assert validation.splits is not None
    job, found = trial.job, {}
    for score in trial.by_fold:
        if score.has_fits:
            found[score.fold] = score.fit_at(chosen)
            continue
        moments = None if trial.parts is None else folds.moments_without(trial.parts, score.fold)
        trained = job.reweighted(folds.sides(job, validation.splits, score.fold)[0], moments)
        start = None
        if trial.fits is not None and job.penalty.traits.convex:
            start = trial.fits.theta[chosen, np.arange(job.targets)][None]
        found[score.fold] = out_of_fold.refit(
            validation, job, trained, trial.lams[chosen], trial.blend, start
        )
    return found


def _by_folds(
    validation: Validation, trial: Trial, chosen: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """eta, y and the weights of some held-out rows, from one pass."""
    assert validation.splits is not None
    job, thetas = trial.job, _fold_fits(validation, trial, chosen)
    for whole, counts in validation.splits.held_out(job.source.batches()):
        weights = whole.weights * _is_sampled(job, whole.position)
        for fold, theta in thetas.items():
            rows = Source.of(whole._replace(weights=weights * counts(fold)))
            for batch in placement.blocks(rows, placement.block_rows(theta.shape[1], rows)):
                eta = np.asarray(predictor(batch.X, theta))
                yield eta if batch.offset is None else eta + batch.offset, batch.y, batch.weights


def _left_out(
    job: PreparedFit, lams: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    def sampled(batch: Batch) -> np.ndarray:
        return _is_sampled(job, batch.position)

    return ((p.eta, p.y, p.weights) for p in out_of_fold.left_out(job, lams, sampled))


def _readings(job: PreparedFit, weights: np.ndarray) -> list[np.ndarray]:
    """How many observations each row may stand for. The limits are to cover under each reading."""
    kind, once = job.options.weight_kind, np.ones_like(weights)
    if kind == "precision" or not np.ptp(weights):
        return [once]
    return [weights] if kind is not None else [weights, once]


def summarized(
    validation: Validation, trial: Trial, chosen: np.ndarray, insist: bool
) -> dict[str, np.ndarray]:
    """Figures for the `Assessment`. A stream that was read just once is read again only if told."""
    job = trial.job
    read_once = job.source.resident is None and job.plan.gram and job.encoding.schema is None
    if not predicts_a_quantity(job.family) or (read_once and not insist):
        return {}
    loo = validation.splits is None
    pieces = _left_out(job, trial.lams[chosen]) if loo else _by_folds(validation, trial, chosen)
    own = [(conformal.residuals(job.family, eta, y), weights) for eta, y, weights in pieces]
    if not (parts := [piece for process in cluster.gather(job.mesh, own) for piece in process]):
        return {}
    residuals, weights = (np.concatenate(each, dtype=float) for each in zip(*parts, strict=True))
    readings = _readings(job, weights)
    by_target = np.ascontiguousarray(residuals.T)
    limits = np.array([[conformal.limits(own, w) for own in by_target] for w in readings])
    found = Assessment(
        held_out=np.stack([limits[:, :, 0].min(0), limits[:, :, 1].max(0)], 1),
        held_out_sd=np.sqrt(np.max([np.average(residuals**2, 0, w) for w in readings], 0)),
    )
    return for_the_model(job, found).arrays()
