"""The cost, its gradient by hand, the descent step and the normal equation.

These are the formulas that the pure functions run. Checks and fast paths stay outside this file.
theta is a row, [theta_0, theta_1, ..., theta_n], with one such row for each target or class.

The docstrings give the formulas for a ridge with no weights. h_i is the prediction for row i, and
h_i - y_i is the derivative of its loss in linear, logistic, Poisson and softmax regression.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.lapack import solve  # like `jnp.linalg.solve`, but safe under `vmap`
from jaxreg.linalg.products import matmul  # `@`, at full precision on a GPU too
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import PenaltyTerm

# The penalty sees theta[MASK], which leaves out theta_0.
MASK = np.s_[:, 1:]


class Data(NamedTuple):
    X: Array  # (rows, n), with no column of ones
    y: Array  # (rows, targets or classes)
    weights: Array  # 1 by default
    offset: Array | None
    m: Array  # the number of rows, counted by weight


def predictor(theta: Array, X: Array, offset: Array | None) -> Array:
    """eta = theta_0 + X theta_1..n + offset, with a column for each target or class."""
    eta = theta[:, 0] + matmul(theta[:, 1:], X.T).T
    return eta if offset is None else eta + offset


def cost(theta: Array, data: Data, lam: Array, family: BaseFamily, penalty: PenaltyTerm) -> Array:
    """J = (sum_i loss(eta_i, y_i) + lam sum_{j >= 1} theta_j^2 / 2) / m, for ridge."""
    X, y, weights, offset, m = data
    loss = matmul(family.loss(predictor(theta, X, offset), y).T, weights)
    return (loss / m + penalty.value(theta[MASK], lam / m)).sum()


def hand_gradient(
    theta: Array, data: Data, lam: Array, family: BaseFamily, penalty: PenaltyTerm
) -> Array:
    """dJ / dtheta_j = (sum_i (h_i - y_i) x_ij + lam theta_j) / m, with no lam for j = 0."""
    X, y, weights, offset, m = data
    errors = weights[:, None] * family.gradient(predictor(theta, X, offset), y)  # h - y
    gradient = jnp.column_stack([errors.sum(0), matmul(errors.T, X)]) / m
    return gradient.at[MASK].add(penalty.gradient(theta[MASK], lam / m))


def step(theta: Array, learning_rate: Array, J: Callable[[Array], Array]) -> tuple[Array, Array]:
    """One step of gradient descent, and J before it."""
    value, gradient = jax.value_and_grad(J)(theta)
    return theta - learning_rate * gradient, value


def normal_equation(gram: Array, moment: Array, lam: Array, mask: Array) -> Array:
    """theta with (X1'X1 + lam L) theta = X1'y, from gram = X1'X1 and moment = X1'y.

    X1 is [1, X], and L = diag(mask) with mask = [0, 1, ..., 1].
    """
    return solve(gram + lam * jnp.diag(mask), moment)
