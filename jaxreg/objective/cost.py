"""The cost J, its gradient by autodiff and by hand, and predictions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreg.design.block import Block, weighted
from jaxreg.design.device import DeviceMatrix, DeviceRows, on_each_device
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.programs import kernel
from jaxreg.objective.families import BaseFamily, as_family
from jaxreg.objective.penalties import Penalty
from jaxreg.objective.problem import (
    Problem,
    as_array,
    as_matrix,
    as_offset,
    as_scalar,
    as_theta,
    make_problem,
)


def summed_loss(block: Block, family: BaseFamily, theta: Array) -> Array:
    """sum_i w_i loss(eta_i, y_i), where eta = theta_0 + X theta_1..n + offset."""
    eta, y = _without_overflow(block.predictor(theta), block, family)
    return (block.weights[:, None] * family.loss(eta, y)).sum()


def loss_by_autodiff(block: Block, family: BaseFamily, theta: Array) -> tuple[Array, Array]:
    """`summed_loss` and its gradient."""
    return jax.value_and_grad(summed_loss, argnums=2)(block, family, theta)


def summed_loss_gradient(block: Block, family: BaseFamily, theta: Array) -> Array:
    """The gradient of `summed_loss` by hand: X1' (w * d loss / d eta)."""
    errors = family.gradient(block.predictor(theta), block.y)
    return block.X.rmatvec(weighted(block.weights, errors))


def objective(theta: Array, problem: Problem, lam: Array) -> Array:
    """J = (sum_i w_i loss_i + lam sum_j mask_j penalty(theta_j)) / W, where mask_0 = 0."""
    loss = _over_rows(summed_loss, problem, theta)
    penalty = problem.masked_penalty.value(theta, lam).sum()
    return (loss + penalty) / problem.rows.weights.sum()


def objective_gradient(theta: Array, problem: Problem, lam: Array) -> Array:
    """The gradient of `objective` by hand."""
    loss = _over_rows(summed_loss_gradient, problem, theta)
    penalty = problem.masked_penalty.gradient(theta, lam)
    return problem.hold_intercept(loss + penalty) / problem.rows.weights.sum()


def _without_overflow(eta: Array, block: Block, family: BaseFamily) -> tuple[Array, Array]:
    """eta and y, made harmless in rows of weight 0 where they would overflow.

    Masking afterwards is too late: 0 * inf is NaN in a gradient even behind a `where`.
    """
    loss, slope = family.loss_and_gradient(*jax.lax.stop_gradient((eta, block.y)))
    keep = jnp.isfinite(loss + slope**2) | (block.weights != 0)[:, None]
    return jnp.where(keep, eta, 0), jnp.where(keep, block.y, 1)


def _over_rows(
    function: Callable[[Block, BaseFamily, Array], Array], problem: Problem, theta: Array
) -> Array:
    def local(rows: DeviceRows, theta: Array) -> Array:
        return function(rows.as_block(), problem.family, theta)

    return on_each_device(local, problem.rows, jax.lax.psum, problem.hold_intercept(theta))


def nan_if_invalid(value: Array, problem: Problem, lam: Array) -> jax.Array:
    """By a product, so that derivatives are NaN as well."""
    return jnp.where(problem.valid() & (lam >= 0), 1, jnp.nan).astype(value.dtype) * value


@kernel()
def _cost(theta: Array, problem: Problem, lam: Array) -> jax.Array:
    value, slopes = objective(theta, problem, lam), theta[:, 1:]
    if problem.penalty.bounded:
        value += jnp.where((problem.penalty.clip(slopes) != slopes).any(), jnp.inf, 0)
    return nan_if_invalid(value, problem, lam)


@kernel()
def _gradient(theta: Array, problem: Problem, lam: Array) -> jax.Array:
    return problem.to_user_layout(jax.grad(_cost)(theta, problem, lam))


@kernel()
def _hand_gradient(theta: Array, problem: Problem, lam: Array) -> jax.Array:
    gradient = objective_gradient(theta, problem, lam)
    return problem.to_user_layout(nan_if_invalid(gradient, problem, lam))


def cost(
    theta: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    family: str | BaseFamily = "gaussian",
    penalty: str | Penalty = "l2",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
) -> jax.Array:
    """J = (sum_i w_i loss(eta_i, y_i) + lam * penalty(theta_1..n)) / sum_i w_i.

    X is (m, n), and theta is (n + 1,), or (n + 1, k) for k targets, whose costs are added.
    J is infinite outside the penalty's bounds, and NaN for invalid weights, targets or lam.

    >>> float(cost(jnp.array([5.0, 1.0]), jnp.array([[1.0], [2.0]]), jnp.array([6.0, 7.0]), 2.0))
    0.5
    """
    problem, theta = make_problem(X, y, family, penalty, weights, offset, intercept, theta)
    return _cost(theta, problem, as_scalar("lam", lam, problem.dtype))


def gradient(
    theta: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    family: str | BaseFamily = "gaussian",
    penalty: str | Penalty = "l2",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
) -> jax.Array:
    """`jax.grad` of `cost` in theta. The L1 term contributes sign(theta), with sign(0) = 0."""
    problem, theta = make_problem(X, y, family, penalty, weights, offset, intercept, theta)
    return _gradient(theta, problem, as_scalar("lam", lam, problem.dtype))


def hand_gradient(
    theta: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    family: str | BaseFamily = "gaussian",
    penalty: str | Penalty = "l2",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
) -> jax.Array:
    """(X1' (w * slope) + lam * mask * (r sign(theta) + (1 - r) theta)) / W, with no autodiff.

    The slope is h - y for linear, logistic, Poisson and softmax regression.
    """
    problem, theta = make_problem(X, y, family, penalty, weights, offset, intercept, theta)
    return _hand_gradient(theta, problem, as_scalar("lam", lam, problem.dtype))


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
    theta = as_array("theta", theta)
    X = as_matrix(X, theta)
    family = as_family(family, theta.shape[-1] if theta.ndim else None)
    columns = (family.n_outputs,) if family.n_outputs > 1 else theta.shape[1:2]
    eta = DeviceMatrix(X).matvec(as_theta(theta.astype(X.dtype), X.shape[1], columns))
    offset = None if offset is None else as_array("offset", offset, X.dtype)
    offset = as_offset(offset, len(X), columns)
    eta = eta if offset is None else eta + offset
    return jnp.asarray(family.mean(eta if columns else eta[:, 0]))
