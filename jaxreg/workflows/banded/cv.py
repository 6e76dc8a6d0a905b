"""`fit_cv` under `Banded`: the choice between one lam and a lam for each group.

There are three candidates, which `model.cv.lams` lists from the simplest:

1. one lam for all the groups, by the one-standard-error rule,
2. the best single lam, and
3. the lams that the search finds from there.

Each is a set of lams of shape (1 or targets, groups). They are scored on the same folds, and the
call's rule chooses among them as it would among the lams of a grid.
"""

from collections.abc import Sequence

import numpy as np

from jaxreg.model.model import CrossValidation, Model
from jaxreg.objective.penalties import BasePenalty, as_penalty
from jaxreg.workflows.banded.search import search
from jaxreg.workflows.banded.spec import BandedSpec
from jaxreg.workflows.holdout import target_blocks
from jaxreg.workflows.holdout.fold_score import FoldScore
from jaxreg.workflows.holdout.folds import Folds
from jaxreg.workflows.reporting import as_model
from jaxreg.workflows.selection import choice, deciding_row, out_of_fold, residuals
from jaxreg.workflows.selection.chosen import Request
from jaxreg.workflows.selection.trials import Trial
from jaxreg.workflows.solved import at_one_lam

# These stand in for the candidates' lams in `choice.choices`, where a larger lam is simpler.
_SIMPLICITY = np.array([3.0, 2.0, 1.0])


def check_is_alone(penalties: Sequence[str | BasePenalty]) -> None:
    if len(penalties) > 1 and any(as_penalty(each).has_lam_per_group for each in penalties):
        raise ValueError(
            "The banded penalty cannot be one of a list: its many lams are tuned on the folds, so "
            "its score there is optimistic. Compare it with the others on a separate test set."
        )


def banded_model(trial: Trial, request: Request) -> Model:
    """Return the model of the chosen candidate. The trial holds the scores of single lams."""
    data = trial.data
    validation = trial.validation
    single = trial.choices()
    deciding_row.warn_of_any(trial, single.best)

    candidates, by_fold = _scored_candidates(trial, single)
    mean, se = validation.pooled(by_fold)
    loss = validation.as_loss(mean)
    choices = choice.choices(_SIMPLICITY, loss, se.reshape(loss.shape))

    def lams_at(indices: np.ndarray) -> np.ndarray:
        return candidates[indices, np.arange(len(indices))]

    def as_shown(lams: np.ndarray) -> np.ndarray:
        """Users see the groups before the targets, and no targets if they share their lams."""
        return lams.mT if validation.per_target else lams[..., 0, :]

    shown_targets = data.targets if validation.per_target else None
    spec = BandedSpec.of(trial.spec, lams_at(choices.by_rule(request.rule)), shown_targets)
    model = as_model(at_one_lam(data, spec, spec.multiplier), request.errors)
    # The tuned lams' own residuals are too small, so intervals take those of a single lam.
    model._assessment = residuals.added_to(model._assessment, trial, single.by_rule(request.rule))

    least_loss = np.nanmin(loss, 0).mean(where=validation.scored)
    model.cv = CrossValidation(
        lams=as_shown(candidates),
        mean=mean,
        se=se,
        lam_min=as_shown(lams_at(choices.best)),
        lam_1se=as_shown(lams_at(choices.simple)),
        metric=validation.metric.name,
        method=validation.method(trial.spec),
        path=None,
        by_penalty=np.array([validation.sign * least_loss]),
        scores=validation.fold_scores(by_fold),
        predictions=_predictions(trial, spec) if request.predictions else None,
        _bands=model._bands,
    )
    return model


def _scored_candidates(trial: Trial, single: choice.Choices) -> tuple[np.ndarray, list[FoldScore]]:
    """Return the candidates, of shape (3, 1 or targets, groups), and each fold's three scores."""
    searched = _searched(trial, trial.lams[single.best])
    indices = np.array([single.simple, single.best])
    single_lams = np.broadcast_to(trial.lams[indices][..., None], (2, *searched.shape))
    candidates = np.array([*single_lams, searched])

    spec = BandedSpec.of(trial.spec, searched)
    searched_scores = Folds.of(trial.data, spec, trial.validation, np.ones(1)).scores()
    by_fold = [
        FoldScore.joined([_at(of_single, indices), of_searched], axis=0)
        for of_single, of_searched in zip(trial.by_fold, searched_scores, strict=True)
    ]
    return candidates, by_fold


def _searched(trial: Trial, start: np.ndarray) -> np.ndarray:
    """Return the groups' lams that a search finds from each single lam in `start`.

    `start` has one lam for all the targets, or one for each. Only least squares runs several
    searches at once.
    """
    data = trial.data
    size = target_blocks.in_a_fold(data) if trial.spec.family.quadratic else 1
    if len(start) <= size:
        return search(data, trial.spec, trial.validation, start)
    parts = [slice(first, first + size) for first in range(0, len(start), size)]
    return np.vstack(
        [
            search(data.for_targets(part), trial.spec, trial.validation, start[part])
            for part in parts
        ]
    )


def _at(score: FoldScore, indices: np.ndarray) -> FoldScore:
    """Return the score at some lams. `indices` has a column for each target, or one for all."""
    mean = np.take_along_axis(score.mean, indices, 0)
    se = np.take_along_axis(score.se, indices, 0)
    return score._replace(mean=mean, se=se).without_fits()


def _predictions(trial: Trial, spec: BandedSpec) -> np.ndarray:
    """Return the out-of-fold predictions at the groups' lams, for which the folds are refitted."""
    unfitted = [score.without_fits() for score in trial.by_fold]
    trial = trial._replace(spec=spec, lams=spec.multiplier, fits=None, by_fold=unfitted)
    return out_of_fold.means(trial, out_of_fold.predict(trial, np.zeros(1, int)))
