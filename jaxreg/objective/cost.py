"""The cost J, its gradient by autodiff and by hand, and predictions."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreg.objective.families import BaseFamily, as_family
from jaxreg.objective.matrix import Dense
from jaxreg.objective.numerics import Array, kernel
from jaxreg.objective.penalties import Penalty
from jaxreg.objective.problem import (
    Problem,
    as_array,
    as_matrix,
    as_offset,
    as_scalar,
    as_theta,
    outward,
    pose,
)
from jaxreg.objective.rows import Rows, on_each_device, weighted


def predictor(theta: Array, block: Rows) -> Array:
    eta = block.X.times(theta)
    return eta if block.offset is None else eta + block.offset


def guarded(theta: Array, block: Rows, family: BaseFamily) -> tuple[Array, Array]:
    """eta and y, made harmless in rows of weight 0 where they would overflow.

    Masking afterwards is too late: 0 * inf is NaN in a gradient even behind a `where`.
    """
    eta = predictor(theta, block)
    probe, y = jax.lax.stop_gradient((eta, block.y))
    sane = jnp.isfinite(family.loss(probe, y) + family.slope(probe, y) ** 2)
    keep = sane | (block.weights != 0)[:, None]
    return jnp.where(keep, eta, 0), jnp.where(keep, block.y, 1)


def summed_loss(block: Rows, family: BaseFamily, theta: Array) -> Array:
    """sum_i w_i loss(eta_i, y_i), for theta of shape (targets, n + 1)."""
    return (block.weights[:, None] * family.loss(*guarded(theta, block, family))).sum()


def _summed_slope(block: Rows, family: BaseFamily, theta: Array) -> Array:
    return block.X.back(weighted(block.weights, family.slope(predictor(theta, block), block.y)))


def _over_rows(function: Any, problem: Problem, theta: Array) -> Array:
    def local(rows: Rows, theta: Array) -> Array:
        return function(rows.tidy(), problem.family, theta)

    return on_each_device(local, problem.rows, jax.lax.psum, theta)


def hold_intercept(theta: Array, intercept: bool) -> Array:
    return theta if intercept else jnp.where(jnp.arange(theta.shape[-1]) > 0, theta, 0)


@kernel("intercept")
def objective(theta: Array, problem: Problem, lam: Array, intercept: bool) -> Array:
    loss = _over_rows(summed_loss, problem, hold_intercept(theta, intercept))
    penalty = problem.terms.masked(intercept).value(theta).sum()
    return (loss + lam * penalty) / problem.rows.weights.sum()


@kernel("intercept")
def _by_hand(theta: Array, problem: Problem, lam: Array, intercept: bool) -> Array:
    l2, l1, _, _ = problem.terms.masked(intercept)
    loss = _over_rows(_summed_slope, problem, hold_intercept(theta, intercept))
    penalty = l2 * theta if l1 is None else l2 * theta + l1 * jnp.sign(theta)
    return hold_intercept(loss + lam * penalty, intercept) / problem.rows.weights.sum()


def cost(
    theta: Array,
    X: Array,
    y: Array,
    lam: Array,
    *,
    family: str | BaseFamily = "gaussian",
    penalty: str | Penalty = "l2",
    weights: Array | None = None,
    offset: Array | None = None,
    intercept: bool = True,
) -> jax.Array:
    """J = (sum_i w_i loss(eta_i, y_i) + lam * penalty(theta_1..n)) / sum_i w_i.

    X is (m, n), and theta is (n + 1,), or (n + 1, k) for k targets, whose costs are added.
    J is infinite outside the penalty's bounds, and NaN for invalid weights, targets or lam.

    >>> float(cost(jnp.array([5.0, 1.0]), jnp.array([[1.0], [2.0]]), jnp.array([6.0, 7.0]), 2.0))
    0.5
    """
    problem, _, theta = pose(X, y, family, penalty, weights, offset, theta)
    return _checked(theta, problem, as_scalar("lam", lam, theta.dtype), intercept)


def _poison(problem: Problem, lam: Array) -> Array:
    return jnp.where(problem.valid() & (lam >= 0), 1, jnp.nan).astype(lam.dtype)


@kernel("intercept")
def _checked(theta: Array, problem: Problem, lam: Array, intercept: bool) -> Array:
    value, (_, _, lower, upper) = objective(theta, problem, lam, intercept), problem.terms
    if lower is not None:
        value += jnp.where(((theta[:, 1:] < lower) | (theta[:, 1:] > upper)).any(), jnp.inf, 0)
    return value * _poison(problem, lam)


def gradient(
    theta: Array,
    X: Array,
    y: Array,
    lam: Array,
    *,
    family: str | BaseFamily = "gaussian",
    penalty: str | Penalty = "l2",
    weights: Array | None = None,
    offset: Array | None = None,
    intercept: bool = True,
) -> jax.Array:
    """`jax.grad` of `cost` in theta. The L1 term contributes sign(theta), with sign(0) = 0."""
    problem, columns, theta = pose(X, y, family, penalty, weights, offset, theta)
    lam = as_scalar("lam", lam, theta.dtype)
    return outward(jax.grad(_checked)(theta, problem, lam, intercept), columns)


def hand_gradient(
    theta: Array,
    X: Array,
    y: Array,
    lam: Array,
    *,
    family: str | BaseFamily = "gaussian",
    penalty: str | Penalty = "l2",
    weights: Array | None = None,
    offset: Array | None = None,
    intercept: bool = True,
) -> jax.Array:
    """(X1' (w * slope) + lam * mask * (r sign(theta) + (1 - r) theta)) / W, with no autodiff.

    The slope is h - y for linear, logistic, Poisson and softmax regression.
    """
    problem, columns, theta = pose(X, y, family, penalty, weights, offset, theta)
    lam = as_scalar("lam", lam, theta.dtype)
    return outward(_by_hand(theta, problem, lam, intercept) * _poison(problem, lam), columns)


def predict(
    theta: Array, X: Array, *, family: str | BaseFamily = "gaussian", offset: Array | None = None
) -> jax.Array:
    """The mean of y for each row: a value, a probability, or a row of class probabilities.

    >>> predict(jnp.array([0.0, 1.0]), jnp.array([[0.0]]), family="binomial").tolist()
    [0.5]
    """
    theta = as_array("theta", theta)
    X, columns = as_matrix(X, theta), theta.shape[1:2]
    family = as_family(family, theta.shape[-1] if theta.ndim else None)
    if family.width > 1:
        columns = (family.width,)
    eta = Dense(X).times(as_theta(theta.astype(X.dtype), X.shape[1], columns))
    if offset is not None:
        eta += as_offset(as_array("offset", offset, X.dtype), len(X), columns)
    return family.mean(eta if columns else eta[:, 0])
