"""The public `cost`, `gradient`, `hand_gradient` and `predict`.

The formulas themselves are in `textbook.py`. This file checks their arguments, and runs them where
the plain formula would not do: on rows that are spread over devices, and on rows of weight 0 that
hold junk such as NaN (see `Problem.without_junk`). Gradient descent, in `descent/`, runs the
formulas through `evaluate` too.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreg.design.device import DeviceRows, on_each_device
from jaxreg.design.predictor import predictor
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.modes import in_standard_modes
from jaxreg.linalg.programs import kernel, on_cpu, room_for
from jaxreg.objective import textbook
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.arguments import (
    as_array,
    as_offset,
    as_theta,
    check_offset_has_effect,
    leading_axes,
    working_dtype,
)
from jaxreg.objective.families import BaseFamily, as_family
from jaxreg.objective.families.guarded import Guarded
from jaxreg.objective.penalties import BasePenalty, PenaltyTerm
from jaxreg.objective.problem import Problem, make_problem
from jaxreg.parameters import documented

# A function of (theta, data, lam, family, penalty), such as `textbook.cost`. It must be a sum over
# the rows, plus a term that is 0 when lam is 0.
Formula = Callable[[Array, textbook.Data, Array, BaseFamily, PenaltyTerm], Array]

# XLA holds about this many arrays for each block of X: the block as it is cut, cleaned and
# transposed, and its eta.
_ARRAYS_PER_BLOCK = 4


@documented()
@in_standard_modes
def cost(
    theta: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    family: str | BaseFamily = "gaussian",
    penalty: str | BasePenalty = "l2",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
) -> jax.Array:
    """Return the regularized cost J of the coefficients theta, as one number.

        J = (sum_i w_i loss(eta_i, y_i) + lam * penalty(theta_1..n)) / sum_i w_i

    Here w are the weights, and eta = theta_0 + X theta_1..n + offset. With the defaults, J is the
    cost of ridge regression: (sum_i (eta_i - y_i)^2 + lam sum_j theta_j^2) / (2 m) for m rows. The
    intercept theta_0 is never penalized.

    X has shape (m, n), and theta has shape (n + 1,). For k targets, theta has shape (n + 1, k), lam
    may hold one number for each target, and the targets' costs are added.

    J is infinite if theta is outside the penalty's bounds. It is NaN if the weights, targets or lam
    hold an invalid value.

    >>> float(cost(jnp.array([5.0, 1.0]), jnp.array([[1.0], [2.0]]), jnp.array([6.0, 7.0]), 2.0))
    0.5
    """
    problem, theta = make_problem(X, y, family, penalty, weights, offset, intercept, theta)
    problem, lam = problem.at(problem.as_lam(lam))
    return checked_cost(theta, problem, lam)


@documented()
@in_standard_modes
def gradient(
    theta: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    family: str | BaseFamily = "gaussian",
    penalty: str | BasePenalty = "l2",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
) -> jax.Array:
    """Return the gradient of `cost` with respect to theta, by automatic differentiation.

    It has the shape of theta. An L1 penalty has no derivative where a coefficient is 0, and
    contributes 0 there.
    """
    problem, theta = make_problem(X, y, family, penalty, weights, offset, intercept, theta)
    problem, lam = problem.at(problem.as_lam(lam))
    return _gradient(theta, problem, lam)


@documented()
@in_standard_modes
def hand_gradient(
    theta: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    family: str | BaseFamily = "gaussian",
    penalty: str | BasePenalty = "l2",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
) -> jax.Array:
    """Return the gradient of `cost` from the formula derived by hand, with no autodiff.

    It agrees with `gradient` up to rounding. For the elastic net with L1 ratio r, it is

        (X1' (w * error) + lam * mask * (r sign(theta) + (1 - r) theta)) / sum_i w_i

    X1 is X with a first column of ones, and w are the weights. mask is 0 for the intercept, and
    then holds the penalty's factors. error is the derivative of each row's loss with respect to its
    linear predictor. In linear, logistic, Poisson and softmax regression that is the prediction
    minus y.
    """
    problem, theta = make_problem(X, y, family, penalty, weights, offset, intercept, theta)
    problem, lam = problem.at(problem.as_lam(lam))
    return _hand_gradient(theta, problem, lam)


@documented(
    X="The rows to predict, with the n features on the last axis. It may be a single row, or have "
    "any number of leading axes."
)
@in_standard_modes
def predict(
    theta: ArrayLike,
    X: ArrayLike,
    *,
    family: str | BaseFamily = "gaussian",
    offset: ArrayLike | None = None,
) -> jax.Array:
    """Return the predicted mean of y for each row of X.

    That is a value for linear regression, a probability for logistic regression, and a row of class
    probabilities for softmax regression. Pass the same family that theta was fitted with.

    >>> predict(jnp.array([0.0, 1.0]), jnp.array([[0.0]]), family="binomial").tolist()
    [0.5]
    """
    check_aligned(X=X, offset=offset)
    theta = as_array("theta", theta)
    classes = theta.shape[-1] if theta.ndim else None
    family = as_family(family, classes)

    X = as_array("X", X)
    if offset is not None:
        offset = as_array("offset", offset)
    check_offset_has_effect(family, offset, row_axes=X.ndim - 1)

    eta = linear_predictor(theta, X, family, offset)
    return jnp.asarray(family.mean(eta))


@in_standard_modes
def linear_predictor(
    theta: ArrayLike, X: ArrayLike, family: BaseFamily, offset: ArrayLike | None
) -> jax.Array:
    """Return eta = theta_0 + X theta_1..n + offset, for a theta in the user's layout.

    The result has the leading axes of X, and then an axis of targets or classes if theta has one.
    """
    theta = as_array("theta", theta)
    X = as_array("X", X)
    n = len(theta) - 1 if theta.ndim else 0
    rows = leading_axes(X.shape, n)
    columns = (family.n_outputs,) if family.n_outputs > 1 else theta.shape[1:2]
    dtype = working_dtype(X, theta)

    theta = as_theta(theta.astype(dtype), n, columns)
    eta = predictor(X.reshape(math.prod(rows), n), theta)
    if offset is not None:
        eta = eta + as_offset(as_array("offset", offset, dtype), rows, columns)
    return jnp.reshape(eta, (*rows, *columns))


# The compiled functions. Their theta has shape (targets or classes, n + 1).


@kernel()
def checked_cost(theta: Array, problem: Problem, lam: Array) -> jax.Array:
    """Return J, which is NaN for invalid inputs and infinite outside the penalty's bounds."""
    value = _evaluate_or_nan(textbook.cost, theta, problem, lam)
    slopes = theta[textbook.MASK]
    if problem.penalty.traits.bounded:
        out_of_bounds = (problem.penalty.clip(slopes) != slopes).any()
        value += jnp.where(out_of_bounds, jnp.inf, 0)
    return value


@kernel()
def _gradient(theta: Array, problem: Problem, lam: Array) -> jax.Array:
    gradient = jax.grad(checked_cost)(theta, problem, lam)
    return problem.to_user_layout(gradient)


@kernel()
def _hand_gradient(theta: Array, problem: Problem, lam: Array) -> jax.Array:
    gradient = _evaluate_or_nan(textbook.hand_gradient, theta, problem, lam)
    return problem.to_user_layout(problem.hold_intercept(gradient))


def _evaluate_or_nan(formula: Formula, theta: Array, problem: Problem, lam: Array) -> jax.Array:
    problem = for_evaluation(problem)
    value = evaluate(formula, theta, problem, lam, problem.rows.weights.sum())
    return nan_if_invalid(value, problem, lam)


def nan_if_invalid(value: Array, problem: Problem, lam: Array) -> jax.Array:
    """Return the value, or NaN if the problem or lam is invalid."""
    is_valid = problem.valid() & (lam >= 0).all()
    # Multiplying by NaN makes the derivatives NaN too, which selecting NaN would not.
    return jnp.where(is_valid, 1, jnp.nan).astype(value.dtype) * value


# Running a formula over all the rows.


def is_read_in_blocks(problem: Problem) -> bool:
    """Return whether X may hold junk, and is too large for an accelerator to keep a clean copy.

    Rows that must stay in one block, as Cox's must, are always copied whole.
    """
    rows = problem.rows
    if on_cpu() or not problem.weighted or rows.layout.whole:
        return False
    m, n = rows.shape
    rows_per_device = m // rows.layout.devices
    return rows_per_device > room_for(n, problem.dtype)


def for_evaluation(problem: Problem) -> Problem:
    """Prepare a problem for `evaluate`, by clearing the junk from its rows of weight 0.

    An X that `is_read_in_blocks` is left as it is, and `evaluate` cleans it a block at a time.
    """
    clean = problem.without_junk()
    if not is_read_in_blocks(problem):
        return clean
    return replace(clean, rows=clean.rows._replace(x=problem.rows.x))


def evaluate(formula: Formula, theta: Array, problem: Problem, lam: Array, m: Array) -> Array:
    """Run a formula on the rows of each device, and return the sum over the devices.

    The problem must come from `for_evaluation`. `m` is the total weight, by which the formula
    divides.
    """
    mesh_axes = problem.rows.layout.axes

    def on_one_device(
        rows: DeviceRows,
        theta: Array,
        m: Array,
        lam: Array,
        family: BaseFamily,
        penalty: PenaltyTerm,
    ) -> Array:
        """Return one device's part of the sum."""

        def on_rows(rows: DeviceRows, lam: Array) -> Array:
            data = textbook.Data(X=rows.x, y=rows.y, weights=rows.weights, offset=rows.offset, m=m)
            # The loss of a row of weight 0 may overflow, and 0 times infinity is NaN.
            safe_family = Guarded(family, rows.weights) if problem.weighted else family
            return formula(theta, data, lam, safe_family, penalty)

        if mesh_axes:
            # The penalty must be counted once, so all other devices take lam as 0.
            is_first_device = jax.lax.axis_index(mesh_axes) == 0
            lam = lam * is_first_device
        if is_read_in_blocks(problem):
            return _sum_over_clean_blocks(on_rows, replace(problem, rows=rows), lam)
        return on_rows(rows, lam)

    arguments = (problem.hold_intercept(theta), m, lam, problem.family, problem.penalty)
    return on_each_device(on_one_device, problem.rows, jax.lax.psum, *arguments)


def _sum_over_clean_blocks(
    function: Callable[[DeviceRows, Array], Array], problem: Problem, lam: Array
) -> Array:
    """Return the sum of `function(block, lam)` over blocks of rows, each cleared of junk in turn.

    The penalty must be counted once, so all blocks but the first take lam as 0.
    """
    m, n = problem.rows.shape
    max_block_size = room_for(_ARRAYS_PER_BLOCK * n, problem.dtype)
    block_count = math.ceil(m / max_block_size)
    block_size = math.ceil(m / block_count)

    # With a checkpoint, reverse mode reads each block again. Keeping them all would copy X.
    @jax.checkpoint
    def on_block(i: Array) -> Array:
        # All blocks must have one size, so the last overlaps the one before it. The rows that it
        # repeats get no weight.
        start = jnp.minimum(i * block_size, m - block_size)
        is_new_row = start + jnp.arange(block_size) >= i * block_size
        block = problem.rows.pick(lambda a: jax.lax.dynamic_slice_in_dim(a, start, block_size))

        clean_x = replace(problem, rows=block).without_junk().rows.x
        block = block._replace(x=clean_x, weights=jnp.where(is_new_row, block.weights, 0))
        return function(block, jnp.where(i == 0, lam, 0))

    return jax.lax.map(on_block, jnp.arange(block_count)).sum(0)
