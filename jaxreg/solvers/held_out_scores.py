"""The compiled part of `cross_validate`: fit each fold, score its held-out rows, and average.

Shapes are fixed, so a fold does not drop its held-out rows. It gives them a weight of 0 in the fit,
and gives the training rows a weight of 0 in the score. All the folds then run the same program.

Leave-one-out does not refit. It fits all the rows once, and `leave_one_out.py` says how each row's
eta would move if that row were left out. The moved predictions are scored as a single fold.

The fits are differentiable, so the scores are too if the metric is smooth. AUC is not.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp

from jaxreg.design.predictor import predictor
from jaxreg.linalg.arrays import Array, ratio
from jaxreg.linalg.batching import map_in_chunks
from jaxreg.linalg.programs import kernel, room_for
from jaxreg.objective import metrics
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.families.guarded import without_overflow
from jaxreg.objective.metrics import Agreement, Metric
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import Status, Tolerances
from jaxreg.solvers import leave_one_out
from jaxreg.solvers.results import Scores, Solution
from jaxreg.solvers.solve import solutions
from jaxreg.solvers.unpenalized import Unpenalized

# A fold holds about this many arrays of the size of X, and as many of the size of its predictions.
_ARRAYS_PER_FOLD = 8


class CoupledLoss(NamedTuple):
    """What is needed to rebuild a loss that couples the rows, such as Cox's, for new weights."""

    family: BaseFamily  # as the user gave it
    y: Array  # with all its columns, such as the times and the events


class Inputs(NamedTuple):
    """The arguments of `cross_validate` that may be traced."""

    problem: Problem
    lams: Array  # (lams, 1 or groups of features, 1 or targets)
    tolerances: Tolerances
    held_out: Array | None  # a mask of shape (folds, m), or None for leave-one-out
    coupled: CoupledLoss | None


class Options(NamedTuple):
    """The settings of a call to `cross_validate` that are fixed when the program is compiled."""

    metric: Metric
    per_target: bool
    refit: bool  # whether to also return the fits to all the rows
    unpenalized: Unpenalized


class _Split(NamedTuple):
    """The masks of one fold's rows, of shape (m,). A stack of folds adds a first axis."""

    trained: Array
    scored: Array


class _FoldScore(NamedTuple):
    """The scores of one fold. A stack of folds adds a first axis."""

    weight: Array  # the total weight of the scored rows
    mean: Array  # (lams, targets)
    se: Array  # (lams, targets)
    status: Array  # (lams,)


@kernel("options", batch=lambda inputs, *_: inputs.lams)
def scores_and_fits(inputs: Inputs, options: Options) -> tuple[Scores, Solution | None]:
    """Return the scores and, with `refit`, the fits to all the rows, along a first axis of lams."""
    fits: Solution | None
    if inputs.held_out is None:
        fold_scores, fits = _score_leave_one_out(inputs, options)
    else:
        fold_scores, fits = _score_folds(inputs, options, inputs.held_out)

    scores = _average_folds(inputs.problem, fold_scores, options.per_target)
    return scores, fits if options.refit else None


def _score_folds(
    inputs: Inputs, options: Options, held_out: Array
) -> tuple[_FoldScore, Solution | None]:
    """Return the scores of each fold and, with `refit`, the fits to all the rows."""
    splits = _Split(trained=~held_out, scored=held_out)
    if options.refit:
        # The refit is one more fold, which trains on every row, so the solver is compiled once. Its
        # score is dropped, but it scores every row too, since an empty score has NaN derivatives.
        append_all_rows = partial(jnp.pad, pad_width=((0, 1), (0, 0)), constant_values=True)
        splits = jax.tree.map(append_all_rows, splits)

    m, n = inputs.problem.rows.shape
    predictions_per_row = len(inputs.lams) * inputs.problem.rows.y.shape[1]
    width = room_for(_ARRAYS_PER_FOLD * m * (n + predictions_per_row), inputs.problem.dtype)
    fold_scores, fits = map_in_chunks(partial(_score_fold, inputs, options), splits, width)

    fold_scores = jax.tree.map(lambda field: field[: len(held_out)], fold_scores)
    return fold_scores, jax.tree.map(lambda field: field[-1], fits)


def _score_fold(
    inputs: Inputs, options: Options, split: _Split
) -> tuple[_FoldScore, Solution | None]:
    """Return one fold's scores at all the lams and, with `refit`, its fits."""
    all_rows = inputs.problem.without_junk()
    weights = inputs.problem.with_constant_weights().rows.weights
    training = _with_weights(inputs, weights * split.trained)
    scored_weights = weights * split.scored
    fits = solutions(training, inputs.lams, inputs.tolerances, options.unpenalized)

    def score(theta: Array) -> tuple[Array, Array]:
        eta = _linear_predictor(all_rows, theta)
        if inputs.coupled is None:
            return _score_rows(options.metric, all_rows, eta, scored_weights)

        # Such a loss is not a sum over rows. As in `fit_cv`, the score is what the held-out rows
        # add to the deviance of the training rows. It has no standard error within a fold.
        full_loss = _total_loss(all_rows, eta, all_rows.rows.y)
        training_loss = _total_loss(training, eta, all_rows.rows.y)
        deviance = ratio(2 * (full_loss - training_loss), scored_weights.sum())
        return deviance, jnp.zeros_like(full_loss)

    total_weight = scored_weights.sum()
    mean, se = jax.vmap(score)(fits.theta)
    fold_score = _FoldScore(weight=total_weight, mean=mean, se=se, status=fits.status)
    return fold_score, fits if options.refit else None


def _with_weights(inputs: Inputs, weights: Array) -> Problem:
    """Return the problem with these row weights in place of its own."""
    problem = inputs.problem
    family = problem.family
    if inputs.coupled is not None:
        family = inputs.coupled.family.for_rows(inputs.coupled.y, weights)

    rows = problem.rows._replace(weights=weights)
    return replace(problem, rows=rows, family=family, weighted=True)


def _total_loss(problem: Problem, eta: Array, y: Array) -> Array:
    """Return each target's loss, summed under the problem's weights."""
    return (problem.rows.weights[:, None] * problem.family.loss(eta, y)).sum(0)


def _score_leave_one_out(inputs: Inputs, options: Options) -> tuple[_FoldScore, Solution]:
    """Return the scores as a stack of one fold, and the fits to all the rows."""
    fits = solutions(inputs.problem, inputs.lams, inputs.tolerances, options.unpenalized)
    problem = inputs.problem.without_junk()
    weights = problem.rows.weights

    def score(lam_and_theta: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        lam, theta = lam_and_theta
        eta_moves, is_reliable = _leave_one_out_moves(problem, lam, theta)
        eta = _linear_predictor(problem, theta) + eta_moves
        mean, se = _score_rows(options.metric, problem, eta, weights)
        return mean, se, is_reliable

    # Reverse mode repeats each lam's work, so that it holds the matrices of only one at a time.
    score_lam = score if len(inputs.lams) == 1 else jax.checkpoint(score)
    mean, se, is_reliable = map_in_chunks(score_lam, (inputs.lams, fits.theta), width=1)

    # This is MAX_STEPS where the approximation is unreliable, and CONVERGED, which is 0, elsewhere.
    approximation_status = ~is_reliable * int(Status.MAX_STEPS)
    status = jnp.maximum(fits.status, approximation_status)

    fold_score = _FoldScore(weight=weights.sum(), mean=mean, se=se, status=status)
    return jax.tree.map(lambda field: field[None], fold_score), fits


def _leave_one_out_moves(problem: Problem, lam: Array, theta: Array) -> tuple[Array, Array]:
    """Return how each row's eta moves when that row is left out, and whether that is reliable.

    lam has shape (1 or groups of features, 1 or targets), and theta is in the user's layout.
    """
    groups, targets = lam.shape
    if groups == 1 or targets == 1:
        problem, lam = problem.at(lam)
        return leave_one_out.moves(problem, lam, _from_user_layout(theta))

    # With a lam for each group and target, each target has its own ridge.
    def moves_of(arguments: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        target, target_lam, target_theta = arguments
        return _leave_one_out_moves(problem.for_target(target), target_lam, target_theta)

    by_target = (jnp.arange(targets), lam.T[..., None], theta.T)
    eta_moves, is_reliable = jax.lax.map(moves_of, by_target)
    return eta_moves[..., 0].T, is_reliable.all()


def _from_user_layout(theta: Array) -> Array:
    """Return theta with the shape (targets or classes, n + 1)."""
    return theta.reshape(len(theta), -1).T


def _linear_predictor(problem: Problem, theta: Array) -> Array:
    """Return eta, of shape (m, targets or classes), for one theta in the user's layout."""
    rows = problem.rows
    eta = predictor(rows.x, _from_user_layout(theta))
    return eta if rows.offset is None else eta + rows.offset


def _score_rows(
    metric: Metric, problem: Problem, eta: Array, weights: Array
) -> tuple[Array, Array]:
    """Return each target's score under these row weights, and the standard error of that score."""
    family = problem.family
    # A row of weight 0 must not overflow, since 0 * inf is NaN.
    eta, y = without_overflow(family, eta, problem.rows.y, weights)

    if metric.by_moments is not None:  # such as R^2, which has no standard error within a fold
        predictions = family.mean(family.capped(eta))
        score = metric.by_moments(Agreement.of(y.T, predictions.T, weights))
        return score, jnp.zeros_like(score)

    if metric.by_set is not None:  # such as AUC, which must see all the rows at once
        score_each_target = jax.vmap(metric.by_set, in_axes=(1, 1, None))
        score_and_se = score_each_target(eta[..., None], y[..., None], weights)
        return cast(tuple[Array, Array], score_and_se)

    assert metric.by_row is not None
    losses = metric.by_row(family, eta, y)
    if family.n_outputs > 1:
        losses = losses.sum(1, keepdims=True)

    shares = ratio(weights, weights.sum())[:, None]
    mean = (shares * losses).sum(0)
    mean_square = (shares * losses**2).sum(0)
    return mean, metrics.standard_error_of_mean(mean, mean_square, (weights > 0).sum())


def _average_folds(problem: Problem, fold_scores: _FoldScore, per_target: bool) -> Scores:
    """Return the weighted mean of the folds' scores, with its standard error and status."""
    fold_means = fold_scores.mean
    fold_errors = fold_scores.se
    if not per_target:
        fold_means = fold_means.mean(-1)
        fold_errors = fold_errors.mean(-1)
    mean, se = metrics.over_folds(fold_scores.weight, fold_means, fold_errors)

    valid = problem.valid() & (fold_scores.weight.sum() > 0)
    status = jnp.where(valid, fold_scores.status.max(0), int(Status.INVALID_INPUT))

    # The NaN of invalid input enters as a factor, so that the derivatives are NaN too.
    nan_or_one = jnp.where(status == Status.INVALID_INPUT, jnp.nan, 1).astype(mean.dtype)

    # Good fits may still have no score: a held-out row may hold NaN, or a fold may be too small.
    has_no_score = jnp.isnan(mean.reshape(len(mean), -1)).any(1)
    status = jnp.where(has_no_score, int(Status.INVALID_INPUT), status)

    # The transposes put the axis of lams last, where the factor broadcasts.
    return Scores(
        mean=jnp.asarray(mean.T * nan_or_one).T,
        se=jnp.asarray(se.T * nan_or_one).T,
        status=status,
    )
