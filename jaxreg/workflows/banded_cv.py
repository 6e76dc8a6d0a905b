"""`fit_cv` under `Banded`: the choice between one lam and a lam for each group."""

import numpy as np

from jaxreg.workflows import dispersion
from jaxreg.workflows.assessment.assess import assess
from jaxreg.workflows.assessment.errors import Errors
from jaxreg.workflows.fit import as_model, at_one_lam
from jaxreg.workflows.prepared import PreparedFit
from jaxreg.workflows.results.model import CrossValidation, Model
from jaxreg.workflows.selection import choice, deciding_row, out_of_fold, residuals, scores
from jaxreg.workflows.selection.band_search import search
from jaxreg.workflows.selection.scores import Score
from jaxreg.workflows.selection.trials import Trial, Validation, targets_at_once

# The candidates, from the simplest: one lam by the 1se rule, the best one lam, and the search's.
_SIMPLICITY = np.array([3.0, 2.0, 1.0])


def _searched(validation: Validation, job: PreparedFit, single: np.ndarray) -> np.ndarray:
    """With a row for each of `single`. Only least squares can search for many targets at once."""
    splits, scale_lam = validation.splits, validation.scale_lam
    assert splits is not None
    size = targets_at_once(job) if job.family.quadratic else 1
    if len(single) <= size:
        return search(job, splits, single, scale_lam)
    parts = (slice(first, first + size) for first in range(0, len(single), size))
    return np.vstack(
        [search(job.for_targets(own), splits, single[own], scale_lam) for own in parts]
    )


def _at(score: Score, places: np.ndarray) -> Score:
    """At some lams, which have a column for each target or one for all."""
    mean, se = (np.take_along_axis(a, places, 0) for a in (score.mean, score.se))
    return score._replace(mean=mean, se=se, theta=None)


def _predictions(validation: Validation, trial: Trial, chosen: PreparedFit) -> np.ndarray:
    """At the groups' lams, where the trial's fits at a single lam are of no use."""
    by_fold = [score._replace(theta=None, ridge=None) for score in trial.by_fold]
    at_bands = trial._replace(job=chosen, lams=chosen.band_scale, fits=None, by_fold=by_fold)
    return out_of_fold.predictions(validation, at_bands, np.zeros(1, int))


def banded_model(
    validation: Validation, trial: Trial, rule: str, errors: Errors | None, predict: bool
) -> Model:
    """`trial` holds the scores of a single lam."""
    job, per_target = trial.job, validation.per_target
    places = np.array(choice.choices(trial.lams, trial.loss, trial.se.reshape(trial.loss.shape)))[
        ::-1
    ]
    deciding_row.warn_of_any(validation, trial, places[1])
    found = _searched(validation, job, trial.lams[places[1]])
    lams = np.array([*np.broadcast_to(trial.lams[places][..., None], (2, *found.shape)), found])
    pairs = zip(trial.by_fold, validation.by_fold(job.at_bands(found), np.ones(1)), strict=True)
    by_fold = [scores.joined([_at(single, places), own], 0) for single, own in pairs]
    mean, se = validation.pooled(by_fold)
    sign = -1 if validation.metric.larger_is_better else 1
    loss = validation.as_loss(mean)
    best, simple = (
        lams[at, np.arange(len(at))]
        for at in choice.choices(_SIMPLICITY, loss, se.reshape(loss.shape))
    )

    chosen = job.at_bands(best if rule == "min" else simple)
    if dispersion.was_estimated(job):
        final, fits = dispersion.estimated(chosen, chosen.band_scale[0])
    else:
        final, _, fits = at_one_lam(chosen, chosen.band_scale)
    model = as_model(final, fits, final.band_scale, per_target)
    # The tuned lams' own residuals are too small, so intervals take those of a single lam.
    model._assessment = residuals.added_to(
        assess(final, model, fits, errors), validation, trial, places[int(rule == "min")]
    )

    def as_given(lams: np.ndarray) -> np.ndarray:
        return lams.mT if per_target else lams[..., 0, :]

    model.cv = CrossValidation(
        lams=as_given(lams), mean=mean, se=se, lam_min=as_given(best), lam_1se=as_given(simple),
        metric=validation.metric.name, method=validation.method(job), path=None,
        by_penalty=np.array([sign * np.nanmin(loss, 0).mean(where=validation.scored)]),
        scores=validation.fold_scores(by_fold), _bands=model._bands,
        predictions=_predictions(validation, trial, chosen) if predict else None,
    )  # fmt: skip
    return model
