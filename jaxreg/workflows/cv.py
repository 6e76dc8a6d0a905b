"""`fit_cv`: choose lam by its held-out score."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike, DTypeLike

from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import Banded, BasePenalty, as_penalty
from jaxreg.parameters import documented
from jaxreg.paths.fits import Fits
from jaxreg.wording import option
from jaxreg.workflows import dispersion, robust_scale
from jaxreg.workflows.assessment.assess import assess
from jaxreg.workflows.assessment.errors import Errors
from jaxreg.workflows.banded_cv import banded_model
from jaxreg.workflows.data import cluster
from jaxreg.workflows.data.devices import DeviceChoice
from jaxreg.workflows.data.inputs import Features, PerRow, Targets
from jaxreg.workflows.fit import as_path
from jaxreg.workflows.preparation import prepared, with_penalty
from jaxreg.workflows.prepared import Options, PreparedFit
from jaxreg.workflows.results.model import CrossValidation, Model
from jaxreg.workflows.selection import (
    band_search,
    by_target,
    choice,
    deciding_row,
    out_of_fold,
    quiet_targets,
    residuals,
)
from jaxreg.workflows.selection.grid import POINTS
from jaxreg.workflows.selection.metrics import MetricRule, as_metric, comparable
from jaxreg.workflows.selection.row_sample import KeptRows
from jaxreg.workflows.selection.splits import SplitRule, make_splits
from jaxreg.workflows.selection.trials import Trial, Validation

_LONGEST_NOTE = 80


def _chosen_fit(trial: Trial, chosen: np.ndarray) -> Fits:
    """The fit at each target's chosen lam: from the path if it is there, or else afresh."""
    job, lams, fits = trial.job, trial.lams, trial.fits
    if fits is None or len(chosen) > 1:
        return job.solve(lams[chosen][None])
    found = fits.select(chosen)
    # One more step gives the digits that `fit` would have, where that costs no pass of a stream.
    rough = found.residual.max() > job.tolerances(path=False).inner_tol and trial.blend == 1
    if rough and not (found.code.any() or job.plan.streamed):
        polished = job.optima(lams[chosen][None], warm_start=found.theta)
        if not polished.code.any():
            found = polished
            fits.theta[chosen], fits.residual[chosen] = found.theta, found.residual
    return found


def _best_trial(validation: Validation, job: PreparedFit, lams: np.ndarray | None) -> Trial:
    """Over the blends. An unknown dispersion is that of the fit which a first round chooses."""
    if dispersion.is_unknown(job):
        pilot = replace(validation, relax=False).trials(dispersion.at_rest(job), lams)[0]
        best, _ = choice.choices(pilot.lams, pilot.loss, 0 * pilot.loss)
        job = dispersion.estimated(job, pilot.lams[best[0]])[0]
    return min(validation.trials(job, lams), key=lambda trial: trial.least)


def _contest(
    validation: Validation, jobs: list[PreparedFit], lams: np.ndarray | None
) -> list[Trial]:
    """Each penalty's best. The first finds an unknown dispersion, and the others share it."""
    trials = [_best_trial(validation, jobs[0], lams)]
    for job in jobs[1:]:
        known = job.with_family(trials[0].job.family) if dispersion.is_unknown(job) else job
        trials.append(_best_trial(validation, known, lams))
    return trials


def _result(
    validation: Validation, trials: list[Trial], rule: str, errors: Errors | None, predict: bool
) -> Model:
    """The model of the best penalty, or with `per_target` of each target's best."""
    sign, model_of = -1 if validation.metric.larger_is_better else 1, partial(_model, validation)
    scored = validation.scored
    if validation.per_target and len(trials) > 1:
        least = np.array([trial.least_by_target for trial in trials])
        winners = least.argmin(0)
        models = {
            at: model_of(trials[at], rule, errors, predict, targets=(winners == at) & scored)
            for at in np.unique(winners).tolist()
        }
        by_penalty = np.where(validation.quiet, np.nan, sign * least)
        return by_target.merged(models, winners, by_penalty, worst=sign * np.inf)
    winner = int(np.argmin([trial.least for trial in trials]))
    model = model_of(trials[winner], rule, errors, predict, targets=scored)
    assert model.cv is not None
    model.cv.penalty = winner
    model.cv.by_penalty = sign * np.mean([t.least_by_target for t in trials], 1, where=scored)
    if len(trials) > 1:
        chosen = as_penalty(trials[winner].job.options.penalty)
        notes = replace(model._context.notes, chosen_penalty=repr(chosen)[:_LONGEST_NOTE])
        model._context = replace(model._context, notes=notes)
    return model


def _model(
    validation: Validation,
    trial: Trial,
    rule: str,
    errors: Errors | None,
    predict: bool,
    targets: np.ndarray | bool,
) -> Model:
    """At one penalty's chosen lam. Only the `targets` that are marked will be used."""
    job, lams, loss = trial.job, trial.lams, trial.loss
    best, simple = choice.choices(lams, loss, trial.se.reshape(loss.shape))
    choice.check_scored(lams, trial.unscored, best)
    chosen = best if rule == "min" else simple
    if dispersion.was_estimated(job) and trial.blend == 1:
        final, found = dispersion.estimated(job, lams[chosen[0]])
    else:
        final, found = job, _chosen_fit(trial, chosen)
    model = as_path(final, found, lams[chosen[:1]])[0]
    lam_min, lam_1se = (
        lams[i] if validation.per_target else float(lams[i[0]]) for i in (best, simple)
    )
    model.lam = lam_min if rule == "min" else lam_1se
    path = (
        None if trial.fits is None else replace(as_path(job, trial.fits, lams), _chosen=model.lam)
    )
    model.cv = CrossValidation(
        lams=lams.copy(), mean=trial.mean, se=trial.se, lam_min=lam_min, lam_1se=lam_1se,
        metric=validation.metric.name, method=validation.method(job), path=path,
        blend=trial.blend, scores=validation.fold_scores(trial.by_fold),
        predictions=out_of_fold.predictions(validation, trial, chosen) if predict else None,
    )  # fmt: skip
    model._assessment = residuals.added_to(
        assess(final, model, found, errors), validation, trial, chosen
    )
    theta = model.theta.reshape(len(model.theta), -1).T
    picks = [lams[best], lams[chosen]]
    deciding_row.warn_of_any(validation, trial, best)
    choice.warn_at_edge(job, validation.metric, lams, picks, theta, loss, targets)
    return model


@documented(penalty="As for `fit`, or a list of penalties to choose among on the same folds.")
def fit_cv(
    X: Features,
    y: Targets = None,
    lams: ArrayLike | None = None,
    *,
    cv: SplitRule | None = 5,
    groups: PerRow = None,
    rule: str = "min",
    metric: MetricRule = "deviance",
    per_target: bool = False,
    seed: int = 0,
    relax: bool = False,
    scale_lam: bool = False,
    predictions: bool = False,
    formula: str | None = None,
    covariance: str | None = None,
    standardize: bool | None = None,
    family: str | BaseFamily = "gaussian",
    penalty: str | BasePenalty | Sequence[str | BasePenalty] = "l2",
    weights: PerRow = None,
    weight_kind: str | None = None,
    offset: PerRow = None,
    exposure: PerRow = None,
    strata: PerRow = None,
    entry: PerRow = None,
    intercept: bool = True,
    dtype: DTypeLike | None = None,
    device: DeviceChoice = None,
    mesh: Mesh | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> Model:
    """The model at the lam that cross-validation chooses, with the scores in its `.cv`.

    >>> X = np.random.default_rng(0).normal(size=(40, 3))
    >>> fit_cv(X, X[:, 0], [0, 1, 100]).lam
    0.0
    """
    penalties = (
        [penalty]
        if isinstance(penalty, str) or not isinstance(penalty, Sequence)
        else list(penalty)
    )
    loo = isinstance(cv, str) and cv == "loo"
    if not penalties:
        raise ValueError("penalty is an empty list. Give one or more penalties.")
    if len(penalties) > 1 and any(isinstance(as_penalty(each), Banded) for each in penalties):
        raise ValueError(
            "The banded penalty cannot be one of a list: its many lams are tuned on the folds, so "
            "its score there is too hopeful. Compare it with the others on rows of their own."
        )
    if rule not in ("min", "1se"):
        raise ValueError(f"{option('rule')} must be 'min' or '1se'; got {rule!r}.")
    if loo and groups is not None:
        raise ValueError(
            f"{option('cv', 'loo')} leaves out single rows. With {option('groups')}, pass a number "
            "of folds."
        )
    options = Options(
        family=family, penalty=penalties[0], weights=weights, offset=offset, intercept=intercept,
        standardize=standardize, dtype=dtype, mesh=mesh, tol=tol, max_steps=max_steps,
        device=device, formula=formula, groups=groups, weight_kind=weight_kind,
        exposure=exposure, strata=strata, entry=entry,
    )  # fmt: skip
    cv = 5 if cv is None else cv
    with prepared(X, y, lams, options, many=True) as (job, grid, bar):
        cluster.agree(job.mesh, "cv, rule, metric or seed", lambda: (
            cv if np.isscalar(cv) else None, groups is None, rule, callable(metric) or metric,
            per_target, seed, relax, scale_lam, len(penalties), predictions, covariance,
        ))  # fmt: skip
        metric = comparable(metric, robust_scale.was_estimated(job))
        measure = as_metric(metric, job.family, job.encoding.classes)
        splits = None if loo else make_splits(job, cv, seed)
        if measure.name == "auc" and splits is not None:
            quiet_targets.check_held_out_classes(job, splits)
        quiet = quiet_targets.marked(job, splits)
        job.has_quiet_targets = bool(quiet.any())
        kept_rows = KeptRows.for_single_pass(job, splits)
        jobs = [job, *(with_penalty(job, other, standardize) for other in penalties[1:])]
        validation = Validation(
            metric=measure,
            splits=splits if kept_rows is None else kept_rows.recording(),
            kept_rows=kept_rows,
            quiet=quiet,
            per_target=per_target,
            relax=relax,
            scale_lam=scale_lam,
        )
        errors = None if covariance is None else Errors(covariance, job.groups)
        for each in jobs:
            validation.check(each)
            if errors is not None:
                errors.check(each)
        rounds = len(jobs) * (2 if validation.splits is None else validation.splits.folds + 1)
        fits = (POINTS if grid is None else len(grid)) + (job.bands is not None) * band_search.STEPS
        bar.total = fits * job.targets * rounds
        if job.bands is not None:
            single = _best_trial(validation, job, grid)
            return banded_model(validation, single, rule, errors, predictions)
        return _result(validation, _contest(validation, jobs, grid), rule, errors, predictions)
