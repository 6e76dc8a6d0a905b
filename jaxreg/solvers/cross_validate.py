"""The public `cross_validate`: held-out scores as a pure, differentiable function.

This module checks the arguments, and turns `cv` into a mask of held-out rows and `metric` into a
`Metric`. `held_out_scores.py` then fits and scores the folds, and `best_lam.py` picks the best lam.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreg.linalg.arrays import Array, is_traced
from jaxreg.linalg.meshes import replicated
from jaxreg.linalg.modes import in_standard_modes
from jaxreg.objective import folds, leverage, metrics
from jaxreg.objective.arguments import as_array, as_multicolumn_y
from jaxreg.objective.families import BaseFamily, as_family
from jaxreg.objective.metrics import DEVIANCE, Metric
from jaxreg.objective.penalties import BasePenalty
from jaxreg.objective.problem import Problem, given_family, make_problem
from jaxreg.objective.status import Tolerances
from jaxreg.parameters import documented
from jaxreg.solvers import leave_one_out
from jaxreg.solvers.best_lam import best_lam_and_fit, user_shape_of_lam
from jaxreg.solvers.held_out_scores import CoupledLoss, Inputs, Options, scores_and_fits
from jaxreg.solvers.results import Scores, ScoresAndBest
from jaxreg.solvers.unpenalized import Unpenalized


@documented(
    lams="The values of lam to score, along the first axis. Each is a lam as `solve` takes it. So "
    "under `Banded`, a single setting with a lam for each group has the shape (1, groups).",
    cv="A number of folds, 'loo' for leave-one-out, or a boolean array of shape (folds, rows) that "
    "is True where a row is held out.",
    key="A `jax.random` key that assigns the rows to folds, if `cv` is a number. None gives the "
    "default folds of `fit_cv`.",
    metric="'deviance', 'mae', 'error_rate', 'auc', 'r2', 'correlation', or a function "
    "`metric(y, prediction)`, written in JAX, that returns each row's loss.",
    per_target="Score each column of y separately, along a last axis. If False, their scores are "
    "averaged.",
    refit="Also return `lam`, the best of `lams`, and `best`, the `Solution` on all the rows at "
    "that lam. With `per_target`, each target gets its own lam.",
)
@in_standard_modes
def cross_validate(
    X: ArrayLike,
    y: ArrayLike,
    lams: ArrayLike,
    *,
    cv: int | str | ArrayLike = 5,
    key: jax.Array | None = None,
    metric: str | Callable[[Array, Array], Array] = DEVIANCE.name,
    per_target: bool = False,
    refit: bool = False,
    tol: float | None = None,
    max_steps: int | None = None,
    family: str | BaseFamily = "gaussian",
    penalty: str | BasePenalty = "l2",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
    standardize: bool = False,
) -> Scores | ScoresAndBest:
    """Score each of `lams` on held-out rows, and return the `Scores`.

    For each lam, the result holds the `mean` score, its standard error `se`, and the worst `status`
    of its fits. The scores are defined as in `fit_cv`. They are differentiable in everything that
    `solve` is, so you can tune lam, or the features themselves, by gradient descent.

    `cv="loo"` needs only one fit for each lam. It is exact for least squares with a ridge. For
    other models, each left-out fit is approximated by one Newton step from the fit to all the rows.
    The status is `MAX_STEPS` if some row's leverage is too high for that step to be trusted.

    >>> X, y = jnp.array([[0.0], [1.0], [2.0]]), jnp.array([0.0, 1.0, 4.0])
    >>> scores = cross_validate(X, y, lams=jnp.array([0.0]), cv="loo")
    >>> round(scores.mean.item(), 3)
    3.0
    """
    problem, _ = make_problem(
        X, y, family, penalty, weights, offset, intercept, standardize=standardize
    )
    scoring = _as_metric(metric, problem.family)

    coupled = None
    if problem.family.couples_rows:
        user_family = as_family(family)
        coupled = CoupledLoss(user_family, as_multicolumn_y(user_family, y).astype(problem.dtype))

    if per_target:
        _check_per_target(problem, refit)
    held_out = _held_out_rows(cv, key, problem, weights)
    if held_out is None:
        _check_leave_one_out(problem, scoring)

    inputs = Inputs(
        problem=problem,
        lams=problem.as_lams(lams),
        tolerances=Tolerances.of(problem.dtype, path=True, tol=tol, max_steps=max_steps),
        held_out=held_out,
        coupled=coupled,
    )
    options = Options(
        metric=scoring,
        per_target=bool(per_target),
        refit=bool(refit),
        unpenalized=Unpenalized.of(problem, lams),
    )
    scores, fits = scores_and_fits(inputs, options)
    if not refit:
        return scores

    assert fits is not None
    lam, fit = best_lam_and_fit(problem, inputs.lams, scores, fits, scoring.larger_is_better)
    lam = lam.reshape(user_shape_of_lam(problem, np.shape(lams)[1:], per_target))
    return ScoresAndBest(*scores, lam=lam, best=fit._with_link_of(given_family(family, problem)))


@dataclass(frozen=True)
class _UserLoss:
    """Adapts the user's `metric(y, prediction)` to the signature of a built-in loss.

    It is a dataclass and not a closure, so that two calls with the same function compare equal and
    share a compiled program.
    """

    function: Callable[[Array, Array], Array]

    def __call__(self, family: BaseFamily, eta: Array, y: Array) -> Array:
        """Return the losses, of shape (m, targets). A multinomial model has one target."""
        predictions = family.mean(family.capped(eta))

        if family.n_outputs > 1:
            labels = y.argmax(1)
            losses = jnp.asarray(self.function(labels, predictions))[..., None]
        else:
            for_each_target = jax.vmap(self.function, in_axes=1, out_axes=-1)
            losses = jnp.asarray(for_each_target(y, predictions))

        if losses.shape[:-1] != (len(y),):
            raise ValueError("metric(y, prediction) must return one loss for each row.")
        return losses


def _as_metric(metric: str | Callable[[Array, Array], Array], family: BaseFamily) -> Metric:
    if callable(metric) and not family.is_survival:
        return Metric("metric", by_row=_UserLoss(metric))

    if metric not in metrics.BUILT_IN:
        names = ", ".join(repr(name) for name in metrics.BUILT_IN)
        raise ValueError(
            f"cross_validate has no metric {metric!r} for the {family.name} family. It takes "
            f"{names} or a loss function written in JAX. For other metrics, use fit_cv."
        )
    return metrics.built_in(str(metric), family)


def _check_per_target(problem: Problem, refit: bool) -> None:
    if problem.family.n_outputs > 1 or not problem.output_shape:
        raise ValueError(
            "per_target=True needs y of shape (rows, targets), and a family other than the "
            "multinomial. Leave it out."
        )
    if refit and problem.penalty.traits.joint:
        raise ValueError("A joint penalty has one lam for all targets. Leave out per_target=True.")


def _check_leave_one_out(problem: Problem, metric: Metric) -> None:
    """Raise if the leave-one-out formula does not apply to this problem and metric."""
    if problem.family.couples_rows:
        unsupported = f"the {problem.family.name} family"
    elif not leverage.is_served(problem.penalty):
        unsupported = f"this {problem.penalty.traits.name} penalty"
    elif metric.ranks_rows:
        unsupported = f"the metric {metric.name!r}, which it would bias"
    elif problem.rows.shape[0] < 2:
        unsupported = "a single row"
    else:
        leave_one_out.check_size(problem)
        return
    raise ValueError(f"cv='loo' does not serve {unsupported}. Use a number of folds.")


def _held_out_rows(
    cv: int | str | ArrayLike, key: jax.Array | None, problem: Problem, weights: ArrayLike | None
) -> Array | None:
    """Return a mask of shape (folds, m) that is True where a row is held out, or None for 'loo'."""
    if isinstance(cv, int | np.integer):
        return _stratified_folds(problem, operator.index(cv), key)

    if key is not None:
        raise ValueError("key only shuffles the folds when cv is a number. Leave it out.")
    if isinstance(cv, str) and cv == "loo":
        return None

    mask = _as_mask(cv, problem.rows.shape[0])
    if not is_traced((cv, weights)):
        _check_folds_have_rows(np.asarray(cv), weights)
    return mask


def _stratified_folds(problem: Problem, count: int, key: jax.Array | None) -> Array:
    """Return the mask of `count` folds that are balanced in size and in their classes.

    A stratum is a class, or for Cox the events or the censored rows. Each run of `count` rows of a
    stratum goes to the folds in a random order (`objective/folds.py`). A row of weight 0 does not
    count in a run, so the other rows get the folds that they would get without it.
    """
    m = problem.rows.shape[0]
    if not 2 <= count <= m:
        raise ValueError(f"cv must be from 2 folds to the number of rows, {m}; got {count}.")
    if isinstance(key, int):
        raise ValueError(f"key must be a random key, such as jax.random.key({key}).")

    # The sizes of the strata may be traced, so each gets a sequence of folds for all m rows.
    stratum_keys = folds.stratum_keys(problem.family, seed=0)
    stratum_count = len(stratum_keys)
    fold_sequences: Array
    if key is None:
        sequences = [
            folds.deal_folds(first=0, rows=m, count=count, key=stratum_key)
            for stratum_key in stratum_keys
        ]
        fold_sequences = np.array(sequences, np.int32)
    else:
        runs = math.ceil(m / count)
        fold_sequences = jax.random.uniform(key, (stratum_count, runs, count)).argsort(-1)

    stratum = folds.strata(problem.family, replicated(problem.rows.y))
    has_weight = replicated(problem.rows.weights > 0)
    is_member = (stratum[:, None] == np.arange(stratum_count)) & has_weight[:, None]
    place_in_stratum = (is_member.cumsum(0) * is_member).sum(1) - 1

    fold_sequences = jnp.asarray(fold_sequences).reshape(stratum_count, -1)
    fold_of_row = fold_sequences[stratum, place_in_stratum]
    return fold_of_row == np.arange(count)[:, None]


def _as_mask(cv: str | ArrayLike | None, m: int) -> Array:
    """Return `cv` as a boolean array of shape (folds, m), or raise if it is not one."""
    if cv is None or isinstance(cv, str):
        got = repr(cv)
    else:
        mask = as_array("cv", cv)
        if mask.dtype == bool and mask.ndim == 2 and mask.shape[1] == m and mask.size > 0:
            return mask
        got = f"{mask.dtype} of shape {mask.shape}"

    raise ValueError(
        f"cv must be a number of folds, 'loo', or a boolean array of shape (folds, {m}) that "
        f"is True where a row is held out; got {got}. Under jit, a number of folds must be static."
    )


def _check_folds_have_rows(held_out: np.ndarray, weights: ArrayLike | None) -> None:
    """Raise if a fold has no row to train on, or if no fold has a row to score."""
    m = held_out.shape[1]
    has_weight = np.ones(m, bool) if weights is None else np.asarray(weights) != 0
    if not has_weight.any():
        return  # The status will be INVALID_INPUT, as for any other bad weights.

    has_training_rows = (~held_out & has_weight).any(1)
    if not has_training_rows.all():
        fold = np.flatnonzero(~has_training_rows)[0]
        raise ValueError(f"Fold {fold} of cv has no training rows. Hold out fewer.")

    if not (held_out & has_weight).any():
        raise ValueError("cv holds out no row. Set True in each fold's held-out rows.")
