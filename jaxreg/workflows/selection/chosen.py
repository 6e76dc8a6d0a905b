"""From the trials of `fit_cv` to its model: the best penalty, fitted at the chosen lam."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxreg.model.model import CrossValidation, Model, Path
from jaxreg.paths.fits import Fits
from jaxreg.workflows.assessment.errors import Errors
from jaxreg.workflows.reporting import as_model, as_path
from jaxreg.workflows.selection import by_target, choice, deciding_row, out_of_fold, residuals
from jaxreg.workflows.selection.out_of_fold import OutOfFold
from jaxreg.workflows.selection.trials import Trial
from jaxreg.workflows.solved import Solved, at_one_lam

# A penalty's repr may list a factor for each column, so `summary()` cuts it to this length.
_LONGEST_NOTE = 80


class Request(NamedTuple):
    """What the caller wants of the model."""

    rule: str  # "min" or "1se".
    errors: Errors | None
    predictions: bool


def best_model(trials: list[Trial], request: Request) -> Model:
    """Return the model of the best penalty, or under `per_target` that of each target's best."""
    validation = trials[0].validation
    if validation.per_target and len(trials) > 1:
        return _best_for_each_target(trials, request)

    winner = int(np.argmin([trial.least_loss for trial in trials]))
    model = _model(trials[winner], request, targets=validation.scored)
    assert model.cv is not None
    least = [trial.least_loss_by_target for trial in trials]
    model.cv.penalty = winner
    model.cv.by_penalty = validation.sign * np.mean(least, 1, where=validation.scored)
    if len(trials) > 1:
        chosen_penalty = repr(trials[winner].spec.given_penalty)[:_LONGEST_NOTE]
        notes = replace(model._context.notes, chosen_penalty=chosen_penalty)
        model._context = replace(model._context, notes=notes)
    return model


def _best_for_each_target(trials: list[Trial], request: Request) -> Model:
    validation = trials[0].validation
    least = np.array([trial.least_loss_by_target for trial in trials])
    winners = least.argmin(0)
    models = {
        winner: _model(trials[winner], request, targets=(winners == winner) & validation.scored)
        for winner in np.unique(winners).tolist()
    }
    by_penalty = np.where(validation.degenerate, np.nan, validation.sign * least)
    return by_target.merged(models, winners, by_penalty, worst=validation.sign * np.inf)


def _model(trial: Trial, request: Request, targets: np.ndarray | bool) -> Model:
    """Return one penalty's model. Only the `targets` that are marked will be used from it."""
    choices = trial.choices()
    choice.check_scored(trial.lams, trial.unscored, choices.best)
    chosen = choices.by_rule(request.rule)

    solved = _solved(trial, chosen)
    model = as_model(solved, request.errors)
    model.cv = _scores(trial, choices, model)

    sample = None
    if request.predictions:
        model.cv.predictions, sample = _predictions_and_sample(trial, chosen)
    model._assessment = residuals.added_to(model._assessment, trial, chosen, sample)

    deciding_row.warn_of_any(trial, choices.best)
    choice.warn_at_edge(
        trial.data,
        trial.spec,
        trial.validation.metric,
        trial.lams,
        trial.loss,
        choices.best,
        chosen,
        solved.fits.theta[0],
        targets,
    )
    return model


def _predictions_and_sample(trial: Trial, chosen: np.ndarray) -> tuple[np.ndarray, OutOfFold]:
    """Predict every held-out row, and keep of that pass only the sample that intervals need."""
    every_row = out_of_fold.predict(trial, chosen)
    return out_of_fold.means(trial, every_row), every_row.sample(residuals.sampled_share(trial))


def _solved(trial: Trial, chosen: np.ndarray) -> Solved:
    """Return the fit to all the rows at the chosen lam: from the path if it is there."""
    data = trial.data
    spec = trial.spec
    lam = trial.lams[chosen][None] if trial.validation.per_target else trial.lams[chosen]
    is_blend = trial.blend < 1
    # The path has one value of an estimated parameter for all its lams. The model gets its own.
    wants_own_parameter = spec.estimates_at_each_lam and not is_blend
    if wants_own_parameter or trial.fits is None or len(chosen) > 1:
        return at_one_lam(data, spec, lam)
    fits = trial.fits.select(chosen) if is_blend else _polished(trial, trial.fits, chosen)
    return Solved.of(data, spec, lam, fits, is_blend)


def _polished(trial: Trial, path: Fits, chosen: np.ndarray) -> Fits:
    """Return the path's fit with the digits that `fit` would give it, and put those in the path.

    A path has a looser tolerance than a single fit. A stream is not read again for the difference.
    """
    data = trial.data
    fits = path.select(chosen)
    is_rough = fits.residual.max() > trial.spec.tolerances(data, path=False).inner_tol
    if not is_rough or fits.code.any() or data.plan.streamed:
        return fits
    polished = trial.spec.optima(data, trial.lams[chosen][None], warm_start=fits.theta)
    if polished.code.any():
        return fits
    path.put(chosen, polished)
    return polished


def _scores(trial: Trial, choices: choice.Choices, model: Model) -> CrossValidation:
    """Return the model's `cv`, without any predictions."""
    validation = trial.validation

    def lam_at(indices: np.ndarray) -> float | np.ndarray:
        return trial.lams[indices] if validation.per_target else float(trial.lams[indices[0]])

    path: Path | None = None
    if trial.fits is not None:
        path = replace(as_path(trial.data, trial.spec, trial.fits, trial.lams), _chosen=model.lam)
    return CrossValidation(
        lams=trial.lams.copy(),
        mean=trial.mean,
        se=trial.se,
        lam_min=lam_at(choices.best),
        lam_1se=lam_at(choices.simple),
        metric=validation.metric.name,
        method=validation.method(trial.spec),
        path=path,
        blend=trial.blend,
        scores=validation.fold_scores(trial.by_fold),
    )
