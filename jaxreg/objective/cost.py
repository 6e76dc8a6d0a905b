"""`cost`, its two gradients and `predict`: the textbook's formulas, on checked arguments."""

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
from jaxreg.objective.families import BaseFamily, as_family
from jaxreg.objective.families.guarded import Guarded
from jaxreg.objective.penalties import BasePenalty, PenaltyTerm
from jaxreg.objective.problem import (
    Problem,
    as_array,
    as_offset,
    as_theta,
    check_offset_counts,
    leading_axes,
    make_problem,
    working_dtype,
)
from jaxreg.parameters import documented

Formula = Callable[[Array, textbook.Data, Array, BaseFamily, PenaltyTerm], Array]

_BLOCKS_HELD = 4  # XLA holds a block of X as it is cut, cleaned and transposed, and its eta.


def is_read_in_blocks(problem: Problem) -> bool:
    """Whether X may hold junk, and is too large for a card to keep a clean copy of it."""
    rows = problem.rows
    if on_cpu() or not problem.weighted or rows.layout.whole:
        return False
    m, n = rows.shape
    return m // rows.layout.devices > room_for(n, problem.dtype)


def for_evaluation(problem: Problem) -> Problem:
    """The problem `without_junk`, but for an X that `evaluate` will clean a block at a time."""
    clean = problem.without_junk()
    if not is_read_in_blocks(problem):
        return clean
    return replace(clean, rows=clean.rows._replace(x=problem.rows.x))


def _in_clean_blocks(
    function: Callable[[DeviceRows, Array], Array], problem: Problem, lam: Array
) -> Array:
    """The sum of `function(block, lam)`, in which the first block alone adds the penalty."""
    m, n = problem.rows.shape
    count = math.ceil(m / room_for(_BLOCKS_HELD * n, problem.dtype))
    size = math.ceil(m / count)

    # Reverse mode reads each block again, since keeping them all would copy X.
    @jax.checkpoint
    def one(i: Array) -> Array:
        # The last block steps back to keep its size, and gives repeated rows no weight.
        start = jnp.minimum(i * size, m - size)
        fresh = start + jnp.arange(size) >= i * size
        block = problem.rows.pick(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size))
        x = replace(problem, rows=block).without_junk().rows.x
        block = block._replace(x=x, weights=jnp.where(fresh, block.weights, 0))
        return function(block, jnp.where(i == 0, lam, 0))

    return jax.lax.map(one, jnp.arange(count)).sum(0)


def evaluate(formula: Formula, theta: Array, problem: Problem, lam: Array, m: Array) -> Array:
    """A formula that is a sum over rows, for a problem `for_evaluation`, on all its devices."""
    rows = problem.rows
    axes = rows.layout.axes

    def local(
        rows: DeviceRows,
        theta: Array,
        m: Array,
        lam: Array,
        family: BaseFamily,
        penalty: PenaltyTerm,
    ) -> Array:
        def on(rows: DeviceRows, lam: Array) -> Array:
            data = textbook.Data(X=rows.x, y=rows.y, weights=rows.weights, offset=rows.offset, m=m)
            guarded = Guarded(family, rows.weights) if problem.weighted else family
            return formula(theta, data, lam, guarded, penalty)

        if axes:  # one device adds the penalty
            lam = lam * (jax.lax.axis_index(axes) == 0)
        if is_read_in_blocks(problem):
            return _in_clean_blocks(on, replace(problem, rows=rows), lam)
        return on(rows, lam)

    args = problem.hold_intercept(theta), m, lam
    return on_each_device(local, rows, jax.lax.psum, *args, problem.family, problem.penalty)


def nan_if_invalid(value: Array, problem: Problem, lam: Array) -> jax.Array:
    """By a product, so that derivatives are NaN as well."""
    return jnp.where(problem.valid() & (lam >= 0).all(), 1, jnp.nan).astype(value.dtype) * value


def _checked(formula: Formula, theta: Array, problem: Problem, lam: Array) -> jax.Array:
    problem = for_evaluation(problem)
    value = evaluate(formula, theta, problem, lam, problem.rows.weights.sum())
    return nan_if_invalid(value, problem, lam)


@kernel()
def checked_cost(theta: Array, problem: Problem, lam: Array) -> jax.Array:
    value, slopes = _checked(textbook.cost, theta, problem, lam), theta[textbook.MASK]
    if problem.penalty.traits.bounded:
        value += jnp.where((problem.penalty.clip(slopes) != slopes).any(), jnp.inf, 0)
    return value


@kernel()
def _gradient(theta: Array, problem: Problem, lam: Array) -> jax.Array:
    return problem.to_user_layout(jax.grad(checked_cost)(theta, problem, lam))


@kernel()
def _hand_gradient(theta: Array, problem: Problem, lam: Array) -> jax.Array:
    gradient = _checked(textbook.hand_gradient, theta, problem, lam)
    return problem.to_user_layout(problem.hold_intercept(gradient))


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
    """J = (sum_i w_i loss(eta_i, y_i) + lam * penalty(theta_1..n)) / sum_i w_i.

    X is (m, n), and theta is (n + 1,), or (n + 1, k) for k targets, whose costs are added. lam
    may then hold one number for each target.
    J is infinite outside the penalty's bounds, and NaN for invalid weights, targets or lam.

    >>> float(cost(jnp.array([5.0, 1.0]), jnp.array([[1.0], [2.0]]), jnp.array([6.0, 7.0]), 2.0))
    0.5
    """
    problem, theta = make_problem(X, y, family, penalty, weights, offset, intercept, theta)
    return checked_cost(theta, *problem.at(problem.as_lam(lam)))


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
    """`jax.grad` of `cost` in theta. The L1 term contributes sign(theta), with sign(0) = 0."""
    problem, theta = make_problem(X, y, family, penalty, weights, offset, intercept, theta)
    return _gradient(theta, *problem.at(problem.as_lam(lam)))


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
    """(X1' (w * slope) + lam * mask * (r sign(theta) + (1 - r) theta)) / W, with no autodiff.

    The slope is h - y for linear, logistic, Poisson and softmax regression.
    """
    problem, theta = make_problem(X, y, family, penalty, weights, offset, intercept, theta)
    return _hand_gradient(theta, *problem.at(problem.as_lam(lam)))


@in_standard_modes
def linear_predictor(
    theta: ArrayLike, X: ArrayLike, family: BaseFamily, offset: ArrayLike | None
) -> jax.Array:
    """eta, with X's leading axes, and then theta's last if it has two."""
    theta, X = as_array("theta", theta), as_array("X", X)
    columns = (family.n_outputs,) if family.n_outputs > 1 else theta.shape[1:2]
    n = len(theta) - 1 if theta.ndim else 0
    rows, dtype = leading_axes(X.shape, n), working_dtype(X, theta)
    theta = as_theta(theta.astype(dtype), n, columns)
    eta = predictor(X.reshape(math.prod(rows), n), theta)
    shift = as_offset(None if offset is None else as_array("offset", offset, dtype), rows, columns)
    return jnp.reshape(eta if shift is None else eta + shift, (*rows, *columns))


@documented(X="One row of n features, or many along any leading axes.")
@in_standard_modes
def predict(
    theta: ArrayLike,
    X: ArrayLike,
    *,
    family: str | BaseFamily = "gaussian",
    offset: ArrayLike | None = None,
) -> jax.Array:
    """The mean of y for each row: a value, a probability, or a row of class probabilities.

    >>> predict(jnp.array([0.0, 1.0]), jnp.array([[0.0]]), family="binomial").tolist()
    [0.5]
    """
    check_aligned(X=X, offset=offset)
    theta = as_array("theta", theta)
    family = as_family(family, theta.shape[-1] if theta.ndim else None)
    X, offset = as_array("X", X), None if offset is None else as_array("offset", offset)
    check_offset_counts(family, offset, row_axes=X.ndim - 1)
    return jnp.asarray(family.mean(linear_predictor(theta, X, family, offset)))
