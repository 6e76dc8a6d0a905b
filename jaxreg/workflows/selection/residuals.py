"""The held-out residuals at the chosen lam, as the bounded summary that intervals need."""

from dataclasses import replace
from functools import partial

import numpy as np

from jaxreg.inference import conformal
from jaxreg.objective.metrics import predicts_a_quantity
from jaxreg.paths.progress import uncounted
from jaxreg.workflows.assessment.assess import for_the_model
from jaxreg.workflows.data import cluster
from jaxreg.workflows.prepared import PreparedFit
from jaxreg.workflows.results.assessment import Assessment
from jaxreg.workflows.selection import out_of_fold, row_sample
from jaxreg.workflows.selection.out_of_fold import Piece
from jaxreg.workflows.selection.splits import make_splits, side
from jaxreg.workflows.selection.trials import Trial, Validation

# A weakly penalized fit is unstable if its rows and features are within this factor in number.
_NEARLY_SQUARE = 2
_FOLDS = 5


def _units(job: PreparedFit, pieces: list[Piece]) -> np.ndarray:
    """A label for each residual's independent unit: its group, or else its row."""
    position = np.concatenate([np.zeros(0, int), *(piece.position for piece in pieces)])
    if job.options.groups is not None:
        return np.asarray(job.options.groups)[position]
    return position * cluster.total(job.mesh, 1) + cluster.process(job.mesh)


def _readings(job: PreparedFit, weights: np.ndarray, unit: np.ndarray) -> list[np.ndarray]:
    """How much each residual may count. The limits are to cover under each such reading."""
    kind = job.options.weight_kind
    once = np.ones_like(weights)
    readings = [weights] if kind in ("frequency", "sampling") else [once]
    if kind is None and np.ptp(weights):
        readings.append(weights)
    # A new row may be like one of the rows, or come from a group like one of the groups.
    if np.ptp(np.bincount(unit)):
        readings.append(readings[0] / np.bincount(unit, readings[0])[unit])
    return readings


def _noise(
    job: PreparedFit, mean: np.ndarray, y: np.ndarray, precision: np.ndarray, df: np.ndarray | None
) -> conformal.Noise | None:
    """None where the error of eta is the same share of every row's residual."""
    family = job.family
    is_a_count = family.has_log_mean and bool(family.allows(np.zeros(1)))
    if not (is_a_count or np.ptp(precision)):
        return None
    coefficients = np.broadcast_to(1.0 if df is None else np.fmax(df, 1), job.targets)
    return conformal.Noise.fitted(family, mean, y, precision, coefficients / job.moments.n_rows)


def _is_nearly_square(job: PreparedFit) -> bool:
    rows, features = job.moments.n_rows, job.encoding.features
    return bool(rows <= _NEARLY_SQUARE * features and features <= _NEARLY_SQUARE * rows)


def _has_rows_for_folds(job: PreparedFit) -> bool:
    """Each fold needs a row to hold out, and under a log link a count above 0 to train on."""
    rows = job.moments.n_rows
    if rows < _FOLDS or not job.family.has_log_mean:
        return bool(rows >= _FOLDS)
    positive = cluster.total(job.mesh, sum((batch.y > 0).sum(0) for batch in job.source.batches()))
    return bool(np.min(positive) > np.ceil(rows / _FOLDS))


def _with_folds(validation: Validation, trial: Trial) -> tuple[Validation, Trial]:
    """Folds in place of leave-one-out. They have yet to be fitted."""
    splits = make_splits(trial.job, _FOLDS, seed=0)
    unfitted = [trial.by_fold[0]._replace(fold=fold) for fold in range(_FOLDS)]
    return replace(validation, splits=splits), trial._replace(by_fold=unfitted)


def _mean_refit(validation: Validation, trial: Trial, chosen: np.ndarray) -> np.ndarray:
    """The mean of the folds' fits on the model's own features, where each fold made others."""
    assert validation.splits is not None
    job, thetas = trial.job, []
    for score in trial.by_fold:
        trained = job.reweighted(side(job.source, validation.splits, score.fold, train=True))
        with uncounted():
            theta = out_of_fold.refit(validation, job, trained, trial.lams[chosen], trial.blend)
        thetas.append(theta)
    return np.asarray(np.mean(thetas, 0))


def _mean_fit(
    validation: Validation, trial: Trial, chosen: np.ndarray, pieces: list[Piece]
) -> np.ndarray | None:
    """The mean of the folds' thetas. Where it takes further fits, a stable model goes without."""
    job = trial.job
    own = {piece.fold: piece.theta for piece in pieces if piece.theta is not None}
    thetas = {fold: theta for part in cluster.gather(job.mesh, own) for fold, theta in part.items()}
    if thetas:
        return np.asarray(sum(thetas.values())) / len(thetas)
    if validation.splits is None or not _is_nearly_square(job):
        return None
    return _mean_refit(validation, trial, chosen)


def added_to(
    assessment: Assessment, validation: Validation, trial: Trial, chosen: np.ndarray
) -> Assessment:
    """A model's assessment, with what its intervals need from the folds at the chosen lams."""
    job, family = trial.job, trial.job.family
    if not predicts_a_quantity(family):
        return assessment
    # To leave out one row does not steady such a fit, and its limits would cover too little.
    if validation.splits is None and _is_nearly_square(job) and _has_rows_for_folds(job):
        validation, trial = _with_folds(validation, trial)
    share = row_sample.share_of(float(job.moments.n_rows), job.targets)
    wanted = partial(row_sample.is_sampled, share=share)
    pieces = list(out_of_fold.held_out(validation, trial, chosen, wanted, validation.kept_rows))
    own = [(piece.eta, piece.y, piece.weights) for piece in pieces]
    if not (parts := [part for process in cluster.gather(job.mesh, own) for part in process]):
        return assessment
    eta, y, weights = (np.concatenate(each, dtype=float) for each in zip(*parts, strict=True))
    labels = np.concatenate(cluster.gather(job.mesh, _units(job, pieces)))
    units, unit = np.unique(labels, return_inverse=True)

    mean = np.asarray(family.mean(family.capped(eta)))
    precision = weights[:, None] if job.roles.has_precisions else np.ones((1, 1))
    noise = _noise(job, mean, y, precision, assessment.df)
    residuals = (y - mean) / (noise or conformal.Noise(family, 0.0)).sd(mean, precision)
    readings = _readings(job, weights, unit)
    by_target = np.ascontiguousarray(residuals.T)
    limits = np.array([[conformal.limits(r, w, len(units)) for r in by_target] for w in readings])
    found = Assessment(
        held_out=np.stack([limits[:, :, 0].min(0), limits[:, :, 1].max(0)], 1),
        held_out_sd=np.sqrt(np.max([np.average(residuals**2, 0, w) for w in readings], 0)),
        fold_theta=_mean_fit(validation, trial, chosen, pieces),
        eta_variance=None if noise is None else np.asarray(noise.eta_variance),
    )
    return assessment.replace(**for_the_model(job, found).arrays())
