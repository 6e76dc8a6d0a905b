"""What `model.interval` needs from cross-validation: the quantiles of the held-out residuals.

An interval for a new y is conformal: the prediction, plus quantiles of the residuals that the folds
made on rows they had not seen. Each residual is first divided by its row's sd, so that large counts
and imprecise rows get wider intervals. `inference/conformal.py` has the formulas. The model keeps
only a table of quantiles, whose size does not grow with the rows.
"""

from dataclasses import replace

import numpy as np

from jaxreg.data import cluster
from jaxreg.data.dataset import Dataset
from jaxreg.inference import conformal
from jaxreg.model.assessment import Assessment
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.metrics import predicts_a_quantity
from jaxreg.workflows.assessment.assess import for_the_model
from jaxreg.workflows.holdout import row_sample
from jaxreg.workflows.holdout.predictions import Predictions
from jaxreg.workflows.holdout.splits import make_splits
from jaxreg.workflows.selection import out_of_fold
from jaxreg.workflows.selection.out_of_fold import OutOfFold
from jaxreg.workflows.selection.trials import Trial

# A weakly penalized fit is unstable if its rows and features are within this factor in number.
_NEARLY_SQUARE = 2
# The residuals of such a fit come from this many folds, even if leave-one-out chose its lam.
_FOLDS = 5


def added_to(
    assessment: Assessment, trial: Trial, chosen: np.ndarray, sample: OutOfFold | None = None
) -> Assessment:
    """Return a model's assessment, with what its intervals need from the folds at the chosen lam.

    If the caller has already predicted the rows there, it passes their `sample` at `sampled_share`.
    """
    data = trial.data
    if not predicts_a_quantity(trial.spec.family):
        return assessment
    # Leaving out one row hardly changes an unstable fit, so those residuals would give intervals
    # that are too narrow.
    if trial.validation.splits is None and _is_nearly_square(data) and _has_rows_for_folds(data):
        trial = _with_unfitted_folds(trial)
        sample = None

    if sample is None:
        sample = out_of_fold.predict(trial, chosen, sampled_share(trial))
    parts = [part for process in data.gather(sample.parts) for part in process]
    if not parts:
        return assessment

    units = np.concatenate(data.gather(_independent_units(data, sample.parts)))
    figures = _of_residuals(trial, parts, units, assessment.df)
    figures = figures.replace(fold_theta=_mean_fit(trial, chosen, sample))
    return assessment.replace(**for_the_model(data, figures).arrays())


def sampled_share(trial: Trial) -> float:
    """Return the share of the rows whose residuals are used."""
    share = row_sample.share_of(float(trial.data.moments.n_rows), trial.data.targets)
    kept = trial.validation.kept_rows
    return share if kept is None else min(share, kept.share)


def _of_residuals(
    trial: Trial, parts: list[Predictions], unit_labels: np.ndarray, df: np.ndarray | None
) -> Assessment:
    """Return the quantiles of the scaled residuals: the widest that any of `_weightings` gives."""
    data = trial.data
    family = trial.spec.family
    _, eta, y, weights = (np.concatenate(field, dtype=float) for field in zip(*parts, strict=True))
    units, unit_of_row = np.unique(unit_labels, return_inverse=True)

    mean = np.asarray(family.mean(family.capped(eta)))
    precision = weights[:, None] if data.roles.has_precisions else np.ones((1, 1))
    noise = _noise(data, family, mean, y, precision, df)
    noise_or_family = noise or conformal.Noise(family, 0.0)
    residuals = (y - mean) / noise_or_family.sd(mean, precision)

    weightings = _weightings(data, weights, unit_of_row)
    by_target = np.ascontiguousarray(residuals.T)
    limits = np.array(
        [[conformal.limits(row, each, len(units)) for row in by_target] for each in weightings]
    )
    lower = limits[:, :, 0].min(0)
    upper = limits[:, :, 1].max(0)
    mean_squares = [np.average(residuals**2, 0, each) for each in weightings]
    return Assessment(
        held_out=np.stack([lower, upper], 1),
        held_out_sd=np.sqrt(np.max(mean_squares, 0)),
        eta_variance=None if noise is None else np.asarray(noise.eta_variance),
    )


def _independent_units(data: Dataset, parts: list[Predictions]) -> np.ndarray:
    """Label each residual by its group, or else by its row, uniquely across the processes."""
    position = np.concatenate([np.zeros(0, int), *(part.position for part in parts)])
    if data.given.groups is not None:
        return np.asarray(data.given.groups)[position]
    processes = data.sum_over_processes(1)
    return position * processes + cluster.process(data.mesh)


def _weightings(data: Dataset, weights: np.ndarray, unit_of_row: np.ndarray) -> list[np.ndarray]:
    """Return each plausible way to weight the residuals, so that they stand for a new row's."""
    kind = data.roles.weight_kind
    by_row = weights if kind in ("frequency", "sampling") else np.ones_like(weights)
    weightings = [by_row]
    if kind is None and np.ptp(weights):  # Weights of no stated kind might count rows after all.
        weightings.append(weights)
    # A new row may be like one of the rows, or come from a group that is like one of the groups.
    if np.ptp(np.bincount(unit_of_row)):
        weightings.append(by_row / np.bincount(unit_of_row, by_row)[unit_of_row])
    return weightings


def _noise(
    data: Dataset,
    family: BaseFamily,
    mean: np.ndarray,
    y: np.ndarray,
    precision: np.ndarray,
    df: np.ndarray | None,
) -> conformal.Noise | None:
    """Return the fitted model of a residual's variance, or None if y's own noise is enough.

    The model adds a term for the error of eta. That matters only for counts or unequal precisions.
    Otherwise it is the same share of every row's variance.
    """
    is_a_count = family.has_log_mean and bool(family.allows(np.zeros(1)))
    if not (is_a_count or np.ptp(precision)):
        return None
    coefficients = np.broadcast_to(1.0 if df is None else np.fmax(df, 1), data.targets)
    return conformal.Noise.fitted(family, mean, y, precision, coefficients / data.moments.n_rows)


def _is_nearly_square(data: Dataset) -> bool:
    rows = data.moments.n_rows
    return bool(rows <= _NEARLY_SQUARE * data.features and data.features <= _NEARLY_SQUARE * rows)


def _has_rows_for_folds(data: Dataset) -> bool:
    """Each fold needs a row to hold out, and under a log link a count above 0 to train on."""
    rows = data.moments.n_rows
    if rows < _FOLDS:
        return False
    if not data.family.has_log_mean:
        return True
    positive = data.sum_over_processes(sum((batch.y > 0).sum(0) for batch in data.batches()))
    return bool(np.min(positive) > np.ceil(rows / _FOLDS))


def _with_unfitted_folds(trial: Trial) -> Trial:
    """Return the trial with folds in place of leave-one-out. They are fitted when predicted."""
    validation = replace(trial.validation, splits=make_splits(trial.data, _FOLDS, seed=0))
    unfitted = [trial.by_fold[0]._replace(fold=fold) for fold in range(_FOLDS)]
    return trial._replace(validation=validation, by_fold=unfitted)


def _mean_fit(trial: Trial, chosen: np.ndarray, held_out: OutOfFold) -> np.ndarray | None:
    """Return the mean of the folds' fits, or None.

    If the folds had their own features, the mean takes further fits. Those are made only for a
    nearly square X, whose fits are unstable.
    """
    thetas: dict[int, np.ndarray] = {}
    for of_process in trial.data.gather(held_out.fits_by_fold()):
        thetas |= of_process
    if thetas:
        return np.asarray(sum(thetas.values())) / len(thetas)
    if trial.validation.splits is None or not _is_nearly_square(trial.data):
        return None
    return out_of_fold.mean_refit(trial, chosen)
