"""`cross_validate`: held-out scores as a pure, differentiable function."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreg.design.predictor import predictor
from jaxreg.linalg.arrays import Array, is_traced, ratio
from jaxreg.linalg.batching import map_in_chunks
from jaxreg.linalg.meshes import replicated
from jaxreg.linalg.modes import in_standard_modes
from jaxreg.linalg.programs import kernel, room_for
from jaxreg.objective import folds, leverage, metrics
from jaxreg.objective.families import BaseFamily, as_family
from jaxreg.objective.families.guarded import defused
from jaxreg.objective.metrics import DEVIANCE, Agreement, Metric
from jaxreg.objective.penalties import BasePenalty
from jaxreg.objective.problem import Problem, as_array, as_y, given_family, make_problem
from jaxreg.objective.status import Status, Tolerances
from jaxreg.parameters import documented
from jaxreg.solvers import best, leave_one_out
from jaxreg.solvers.results import Scores, ScoresAndBest, Solution
from jaxreg.solvers.solve import solutions
from jaxreg.solvers.unpenalized import Unpenalized

_COPIES = 8  # of X and of the predictions, that a fold holds


class _Call(NamedTuple):
    problem: Problem
    lams: Array  # as from `Problem.as_lams`
    limits: Tolerances
    held_out: Array | None  # (folds, m), or None to leave out one row at a time
    coupled: tuple[BaseFamily, Array] | None  # a family that couples the rows, and all of its y


class _Options(NamedTuple):
    """What is fixed when the program is compiled."""

    metric: Metric
    per_target: bool
    refit: bool
    unpenalized: Unpenalized


class _Split(NamedTuple):
    """Masks of the rows, or with a first axis of folds."""

    trained: Array
    scored: Array


class _Score(NamedTuple):
    """One held-out set's, with the axes (lams, targets)."""

    weight: Array
    mean: Array
    se: Array
    status: Array  # (lams,)


@dataclass(frozen=True)
class _OwnLoss:
    """A user's function as a loss for each row. Equal ones share a compiled program."""

    function: Callable[[Array, Array], Array]

    def __call__(self, family: BaseFamily, eta: Array, y: Array) -> Array:
        mean = family.mean(family.capped(eta))
        if family.n_outputs > 1:
            losses = jnp.asarray(self.function(y.argmax(1), mean))[..., None]
        else:
            losses = jnp.asarray(jax.vmap(self.function, 1, -1)(y, mean))
        if losses.shape[:-1] != (len(y),):
            raise ValueError("metric(y, prediction) must return one loss for each row.")
        return losses


def _as_metric(metric: str | Callable[[Array, Array], Array], family: BaseFamily) -> Metric:
    if callable(metric) and not family.couples_rows:
        return Metric("metric", by_row=_OwnLoss(metric))
    if metric not in metrics.BUILT_IN:
        raise ValueError(
            f"cross_validate has no metric {metric!r} for the {family.name} family. It takes "
            f"{', '.join(map(repr, metrics.BUILT_IN))} or a loss in JAX; fit_cv has more."
        )
    return metrics.built_in(str(metric), family)


def _dealt(problem: Problem, count: int, key: jax.Array | None) -> Array:
    """With no key, these are the folds that `fit_cv` makes by default."""
    family, (m, _) = problem.family, problem.rows.shape
    if not 2 <= count <= m:
        raise ValueError(f"cv must be from 2 folds to the number of rows, {m}; got {count}.")
    keys = folds.stratum_keys(family, seed=0)
    table: Array = np.array([folds.dealt(0, m, count, own) for own in keys], np.int32)
    if isinstance(key, int):
        raise ValueError(f"key must be a random key, such as jax.random.key({key}).")
    if key is not None:
        table = jax.random.uniform(key, (len(keys), -(-m // count), count)).argsort(-1)
    stratum = folds.strata(family, replicated(problem.rows.y))
    used = replicated(problem.rows.weights > 0)
    members = (stratum[:, None] == np.arange(len(keys))) & used[:, None]
    rank = (members.cumsum(0) * members).sum(1) - 1
    return jnp.asarray(table).reshape(len(keys), -1)[stratum, rank] == np.arange(count)[:, None]


def _as_held_out(cv: ArrayLike, problem: Problem, weights: ArrayLike | None) -> Array:
    m, held = problem.rows.shape[0], None if isinstance(cv, str | None) else as_array("cv", cv)
    if held is None or held.dtype != bool or held.ndim != 2 or held.shape[1] != m or not held.size:
        got = repr(cv) if held is None else f"{held.dtype} of shape {held.shape}"
        raise ValueError(
            f"cv must be a number of folds, 'loo', or a boolean array of shape (folds, {m}) that "
            f"is True where a row is held out; got {got}. A number must not be traced."
        )
    if not is_traced((cv, weights)):
        used = np.ones(m, bool) if weights is None else np.asarray(weights) != 0
        for fold in np.flatnonzero(~(~np.asarray(cv) & used).any(1) & used.any()):
            raise ValueError(f"Fold {fold} of cv has no training rows. Hold out fewer.")
        if used.any() and not (np.asarray(cv) & used).any():
            raise ValueError("cv holds out no row. Set True in each fold's held-out rows.")
    return held


def _predictor(problem: Problem, theta: Array) -> Array:
    """eta for one theta in the user's layout, with a column for each target or class."""
    rows = problem.rows
    eta = predictor(rows.x, theta.reshape(len(theta), -1).T)
    return eta if rows.offset is None else eta + rows.offset


def _scored(metric: Metric, problem: Problem, eta: Array, weights: Array) -> tuple[Array, Array]:
    """Each target's score on the rows with these weights, and its standard error."""
    family, (eta, y) = problem.family, defused(problem.family, eta, problem.rows.y, weights)
    if metric.by_moments is not None:
        fit = family.mean(family.capped(eta))
        score = metric.by_moments(Agreement.of(y.T, fit.T, weights))
        return score, jnp.zeros_like(score)
    if metric.by_set is not None:
        return jax.vmap(metric.by_set, (1, 1, None))(eta[..., None], y[..., None], weights)  # type: ignore[return-value]
    assert metric.by_row is not None
    losses = metric.by_row(family, eta, y)
    losses = losses.sum(1, keepdims=True) if family.n_outputs > 1 else losses
    shares = ratio(weights, weights.sum())[:, None]
    mean, square = ((shares * a).sum(0) for a in (losses, losses**2))
    return mean, metrics.spread(mean, square, (weights > 0).sum())


def _with_weights(call: _Call, weights: Array) -> Problem:
    problem, rows = call.problem, call.problem.rows._replace(weights=weights)
    family = (
        problem.family
        if call.coupled is None
        else call.coupled[0].for_rows(call.coupled[1], weights)
    )
    return replace(problem, rows=rows, family=family, weighted=True)


def _one_fold(call: _Call, options: _Options, split: _Split) -> tuple[_Score, Solution | None]:
    """Its score, and its fits if any are to be returned."""
    clean, weights = call.problem.without_junk(), call.problem.folded().rows.weights
    trained = _with_weights(call, weights * split.trained)
    weights = weights * split.scored
    fits = solutions(trained, call.lams, call.limits, options.unpenalized)

    def score(theta: Array) -> tuple[Array, Array]:
        eta = _predictor(clean, theta)
        if call.coupled is None:
            return _scored(options.metric, clean, eta, weights)
        # What the held-out rows add to the deviance of the training rows, as in `fit_cv`.
        whole, part = (
            (each.rows.weights[:, None] * each.family.loss(eta, clean.rows.y)).sum(0)
            for each in (clean, trained)
        )
        return ratio(2 * (whole - part), weights.sum()), jnp.zeros_like(whole)

    found = _Score(weights.sum(), *jax.vmap(score)(fits.theta), status=fits.status)
    return found, fits if options.refit else None


def _by_folds(call: _Call, options: _Options, held_out: Array) -> tuple[_Score, Solution | None]:
    """The folds' scores, and any fits to all the rows. Those are made as one more fold."""
    splits = _Split(trained=~held_out, scored=held_out)
    if options.refit:
        # Its score is dropped. It is taken on all the rows, so that its derivative is finite.
        splits = jax.tree.map(lambda a: jnp.pad(a, ((0, 1), (0, 0)), constant_values=True), splits)
    m, n = call.problem.rows.shape
    outputs = len(call.lams) * call.problem.rows.y.shape[1]
    at_once = room_for(_COPIES * m * (n + outputs), call.problem.dtype)
    found, fits = map_in_chunks(partial(_one_fold, call, options), splits, at_once)
    return jax.tree.map(lambda a: a[: len(held_out)], found), jax.tree.map(lambda a: a[-1], fits)


def _left_out(call: _Call, options: _Options) -> tuple[_Score, Solution]:
    """The score as that of a single fold, and the fits to all the rows."""
    fits = solutions(call.problem, call.lams, call.limits, options.unpenalized)
    clean = call.problem.without_junk()
    weights, by_band = clean.rows.weights, call.lams.shape[1] > 1

    def moves(problem: Problem, lam: Array, theta: Array) -> tuple[Array, Array]:
        if not (by_band and lam.shape[1] > 1):
            return leave_one_out.moves(*problem.at(lam), theta.reshape(len(theta), -1).T)
        each = jnp.arange(lam.shape[1]), lam.T[..., None], theta.T
        move, sound = jax.lax.map(lambda own: moves(problem.for_target(own[0]), *own[1:]), each)
        return move[..., 0].T, sound.all()

    def score(fit: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        move, sound = moves(clean, *fit)
        return *_scored(options.metric, clean, _predictor(clean, fit[1]) + move, weights), sound

    # Under `grad`, each lam's work is done again, so that only one is held at a time.
    each = score if len(call.lams) == 1 else jax.checkpoint(score)
    mean, se, sound = map_in_chunks(each, (call.lams, fits.theta), width=1)
    status = jnp.maximum(fits.status, ~sound * int(Status.MAX_STEPS))
    found = _Score(weight=weights.sum(), mean=mean, se=se, status=status)
    return jax.tree.map(lambda a: a[None], found), fits


@kernel("options", batch=lambda call, *_: call.lams)
def _cross_validate(call: _Call, options: _Options) -> tuple[Scores, Solution | None]:
    """The scores, and with `refit` the fits to all the rows. Each has a first axis of lams."""
    fits: Solution | None
    if call.held_out is None:
        found, fits = _left_out(call, options)
    else:
        found, fits = _by_folds(call, options, call.held_out)
    return _pooled(call.problem, found, options.per_target), fits if options.refit else None


def _pooled(problem: Problem, found: _Score, per_target: bool) -> Scores:
    """From the score of each fold."""
    means, errors = (a if per_target else a.mean(-1) for a in (found.mean, found.se))
    mean, se = metrics.over_folds(found.weight, means, errors)
    valid = problem.valid() & (found.weight.sum() > 0)
    status = jnp.where(valid, found.status.max(0), int(Status.INVALID_INPUT))
    mark = jnp.where(status == Status.INVALID_INPUT, jnp.nan, 1).astype(mean.dtype)
    undefined = jnp.isnan(mean.reshape(len(mean), -1)).any(1)  # of a held-out NaN, or a tiny fold
    status = jnp.where(undefined, int(Status.INVALID_INPUT), status)
    return Scores(mean=jnp.asarray(mean.T * mark).T, se=jnp.asarray(se.T * mark).T, status=status)


def _check_left_out(problem: Problem, metric: Metric) -> None:
    refused = {
        f"the {problem.family.name} family": problem.family.couples_rows,
        f"this {problem.penalty.traits.name} penalty": not leverage.is_served(problem.penalty),
        f"the metric {metric.name!r}, which it would bias": metric.ranks_rows,
        "a single row": problem.rows.shape[0] < 2,
    }
    for what in (what for what, found in refused.items() if found):
        raise ValueError(f"cv='loo' does not serve {what}. Use a number of folds.")
    leave_one_out.check_size(problem)


@documented(
    lams="Values of lam along the first axis, each as in `solve`. So one lam for each group has "
    "the shape (1, groups).",
    cv="A number of folds, 'loo', or a boolean array of shape (folds, rows) that is True where a "
    "row is held out.",
    key="A `jax.random` key that shuffles a number of folds. None gives those of `fit_cv`.",
    metric="'deviance', 'mae', 'error_rate', 'auc', 'r2', 'correlation', or a function "
    "`metric(y, prediction)` in JAX that returns each row's loss.",
    per_target="Keep a last axis of targets, in place of their mean.",
    refit="Also return `lam`, the best of `lams`, and `best`, the `Solution` on all the rows "
    "there. With `per_target`, each target has its own.",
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
    """The held-out `mean`, its `se` and a `status` for each of `lams`, as `fit_cv` scores them.

    It is differentiable in all that `solve` is. 'loo' is exact for ridge, and else one Newton step
    from the full fit, with the status MAX_STEPS where some row's leverage is too high for that.

    >>> X, y = jnp.array([[0.0], [1.0], [2.0]]), jnp.array([0.0, 1.0, 4.0])
    >>> round(cross_validate(X, y, jnp.array([0.0]), cv="loo").mean.item(), 3)
    3.0
    """
    problem, _ = make_problem(
        X, y, family, penalty, weights, offset, intercept, standardize=standardize
    )
    rule, coupled, held_out = _as_metric(metric, problem.family), None, None
    if problem.family.couples_rows:
        given = as_family(family)
        coupled = given, as_y(given, y).astype(problem.dtype)
    if per_target and (problem.family.n_outputs > 1 or not problem.output_shape):
        raise ValueError("per_target=True needs y of shape (rows, targets), and no multinomial.")
    if per_target and refit and problem.penalty.traits.joint:
        raise ValueError("A joint penalty has one lam for all targets. Leave out per_target=True.")
    if isinstance(cv, int | np.integer):
        held_out = _dealt(problem, operator.index(cv), key)
    elif key is not None:
        raise ValueError("key only shuffles a number of folds. Leave it out.")
    elif isinstance(cv, str) and cv == "loo":
        _check_left_out(problem, rule)
    else:
        held_out = _as_held_out(cv, problem, weights)  # type: ignore[arg-type]
    call = _Call(
        problem=problem,
        lams=problem.as_lams(lams),
        limits=Tolerances.of(problem.dtype, path=True, tol=tol, max_steps=max_steps),
        held_out=held_out,
        coupled=coupled,
    )
    options = _Options(rule, bool(per_target), bool(refit), Unpenalized.of(problem, lams))
    scores, fits = _cross_validate(call, options)
    if not refit:
        return scores
    assert fits is not None
    lam, fit = best.chosen(problem, call.lams, scores, fits, rule.larger_is_better)
    lam = lam.reshape(best.shape_of_lam(problem, np.shape(lams)[1:], per_target))
    return ScoresAndBest(*scores, lam=lam, best=fit._of_family(given_family(family, problem)))
