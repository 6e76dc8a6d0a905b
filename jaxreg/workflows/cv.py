"""`fit_cv`: read the data, score each penalty on held-out rows, and return the best model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike, DTypeLike

from jaxreg.data import cluster
from jaxreg.data.dataset import Dataset
from jaxreg.data.devices import DeviceChoice
from jaxreg.data.inputs import Features, PerRow, Targets
from jaxreg.model.model import Model
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import BasePenalty
from jaxreg.parameters import documented
from jaxreg.scoring.metrics import MetricRule, as_metric, comparable
from jaxreg.wording import option
from jaxreg.workflows.assessment.errors import Errors
from jaxreg.workflows.banded import cv as banded
from jaxreg.workflows.banded.search import SEARCH_STEPS
from jaxreg.workflows.holdout import degenerate, leave_one_out
from jaxreg.workflows.holdout.row_sample import KeptRows
from jaxreg.workflows.holdout.splits import SplitRule, make_splits
from jaxreg.workflows.holdout.validation import Validation
from jaxreg.workflows.options import Options
from jaxreg.workflows.reading import Call, read, with_penalty
from jaxreg.workflows.selection.chosen import Request, best_model
from jaxreg.workflows.selection.grid import POINTS
from jaxreg.workflows.selection.trials import Trial, best_trial
from jaxreg.workflows.spec import Spec

_DEFAULT_FOLDS = 5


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
    """Choose lam by cross-validation, and return the `Model` that is fitted to all the rows there.

    The default is five folds, scored by the deviance, which for linear regression is the mean
    squared error. The model's `.cv` holds the score at each lam.

    >>> X = np.random.default_rng(0).normal(size=(40, 3))
    >>> fit_cv(X, X[:, 0], [0, 1, 100]).lam
    0.0
    """
    options = Options.of(locals())
    penalties = _as_list(penalty)
    cv = _DEFAULT_FOLDS if cv is None else cv
    _check_arguments(cv, groups, rule)

    with read(X, y, lams, replace(options, penalty=penalties[0]), many=True) as call:
        data, spec, grid, bar = call
        choices = (rule, per_target, seed, relax, scale_lam, predictions, covariance)
        _check_processes_agree(data, cv, metric, len(penalties), choices)
        validation = _validation(call, cv, seed, metric, per_target, relax, scale_lam)

        candidates = [(data, spec)]
        candidates += [with_penalty(call, options, other) for other in penalties[1:]]
        for candidate in candidates:
            _check_candidate(*candidate, validation)
        request = Request(rule, Errors.asked(covariance, data, spec), predictions)
        bar.total = _count_fits(call, validation) * len(candidates)

        trials = _trials(candidates, validation, grid)
        if spec.lam_groups is not None:
            return banded.banded_model(trials[0], request)
        return best_model(trials, request)


def _as_list(
    penalty: str | BasePenalty | Sequence[str | BasePenalty],
) -> list[str | BasePenalty]:
    if isinstance(penalty, str) or not isinstance(penalty, Sequence):
        return [penalty]
    if not penalty:
        raise ValueError("penalty is an empty list. Give one or more penalties.")
    banded.check_is_alone(penalty)
    return list(penalty)


def _is_leave_one_out(cv: SplitRule) -> bool:
    return isinstance(cv, str) and cv == "loo"


def _check_arguments(cv: SplitRule, groups: PerRow, rule: str) -> None:
    if rule not in ("min", "1se"):
        raise ValueError(f"{option('rule')} must be 'min' or '1se'; got {rule!r}.")
    if _is_leave_one_out(cv) and groups is not None:
        raise ValueError(
            f"{option('cv', 'loo')} leaves out single rows. With {option('groups')}, pass a number "
            "of folds."
        )


def _check_processes_agree(
    data: Dataset, cv: SplitRule, metric: MetricRule, penalties: int, choices: tuple[object, ...]
) -> None:
    """Refuse settings that differ between the processes of a mesh.

    Each process may have its own splitter, groups and metric function, so those are not compared.
    """

    def describe() -> object:
        folds = cv if np.isscalar(cv) else None
        metric_name = None if callable(metric) else metric
        return folds, data.given.groups is None, metric_name, penalties, choices

    cluster.agree(data.mesh, "cv, rule, metric or seed", describe)


def _validation(
    call: Call,
    cv: SplitRule,
    seed: int,
    metric: MetricRule,
    per_target: bool,
    relax: bool,
    scale_lam: bool,
) -> Validation:
    """Split the rows, and return all the settings of the cross-validation."""
    data = call.data
    metric = comparable(metric, call.spec.estimates_once)
    measure = as_metric(metric, call.spec.family, data.encoding.classes)
    splits = None if _is_leave_one_out(cv) else make_splits(data, cv, seed)
    if measure.name == "auc" and splits is not None:
        degenerate.check_held_out_classes(data, splits)
    is_degenerate = degenerate.find(data, splits)
    kept_rows = KeptRows.for_single_pass(data, splits)
    return Validation(
        splits=splits if kept_rows is None else kept_rows.recording(),
        kept_rows=kept_rows,
        metric=measure,
        per_target=per_target,
        relax=relax,
        scale_lam=scale_lam,
        degenerate=is_degenerate,
    )


def _check_candidate(data: Dataset, spec: Spec, validation: Validation) -> None:
    """Refuse settings that have no meaning under this penalty."""
    traits = spec.penalty.traits
    if validation.per_target and (spec.family.n_outputs > 1 or not data.encoding.columns):
        raise ValueError("per_target=True needs y of shape (rows, targets), and no multinomial.")
    if validation.per_target and (traits.joint or validation.relax):
        raise ValueError(
            "per_target=True does not go with joint=True or relax=True. Leave one of them out."
        )
    if validation.relax and not traits.selects:
        raise ValueError(
            f"{option('relax', True)} refits the columns that a penalty selects, and the "
            f"{spec.penalty_in_words} penalty selects none. Use a built-in penalty that sets "
            "coefficients to 0, such as the lasso."
        )
    if validation.splits is None:
        leave_one_out.check(data, spec, validation)


def _count_fits(call: Call, validation: Validation) -> int:
    """Return about how many fits one penalty takes, for the progress bar."""
    lams = POINTS if call.lams is None else len(call.lams)
    if call.spec.lam_groups is not None:
        lams += SEARCH_STEPS
    # Leave-one-out counts as one fold. The 1 that is added below is the fit to all the rows.
    folds = 1 if validation.splits is None else validation.splits.folds
    return lams * call.data.targets * (folds + 1)


def _trials(
    candidates: list[tuple[Dataset, Spec]], validation: Validation, lams: np.ndarray | None
) -> list[Trial]:
    """Score each penalty. The first settles the family's parameter, so that the scores compare."""
    (data, spec), *others = candidates
    trials = [best_trial(data, spec, validation, lams)]
    family = trials[0].spec.family
    for data, spec in others:
        trials.append(best_trial(data, spec.with_family(family), validation, lams))
    return trials
