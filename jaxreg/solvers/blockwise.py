"""One block's share of the loss and its derivatives, at theta of shape (outputs, n + 1)."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxreg.design.block import Block, weighted
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.products import matmul
from jaxreg.objective.cost import summed_loss_gradient
from jaxreg.objective.families import BaseFamily

T = TypeVar("T")


class Damping(NamedTuple):
    """The last arguments of `BaseFamily.damped_curvature`."""

    share: Array | float
    y_spread: Array


def standardized(
    block: Block, function: Callable[..., T], scaling: Standardization, *args: object
) -> T:
    return function(scaling.block(block), *args)


def each_lane(
    block: Block, family: BaseFamily, function: Callable[..., T], damping: Damping, *lanes: Array
) -> T:
    """vmap turns the lanes' products with X into one matrix product."""
    return jax.vmap(lambda *lane: function(block, family, damping, *lane))(*lanes)


def _curvature(block: Block, family: BaseFamily, damping: Damping, theta: Array) -> Array:
    curvature = family.damped_curvature(block.predictor(theta), block.y, *damping)
    return weighted(block.weights, curvature)


def _hvp_in_eta(
    block: Block, family: BaseFamily, damping: Damping, theta: Array, u: Array
) -> Array:
    if family.n_outputs == 1:
        return _curvature(block, family, damping, theta) * u
    return weighted(block.weights, family.hvp(block.predictor(theta), block.y, u))


def loss(
    block: Block, family: BaseFamily, damping: Damping, theta: Array
) -> tuple[Array, Array, Array]:
    """The loss, its gradient and the summed curvature, for each output."""
    value = weighted(block.weights, family.loss(block.predictor(theta), block.y)).sum(0)
    gradient = summed_loss_gradient(block, family, theta)
    return value, gradient, _curvature(block, family, damping, theta).sum(0)


def hvp(block: Block, family: BaseFamily, damping: Damping, theta: Array, v: Array) -> Array:
    return block.X.rmatvec(_hvp_in_eta(block, family, damping, theta, block.X.matvec(v)))


def hessian_diagonal(block: Block, family: BaseFamily, damping: Damping, theta: Array) -> Array:
    return block.X.gram_diagonal(_curvature(block, family, damping, theta))


def hessian(
    block: Block, family: BaseFamily, damping: Damping, theta: Array, index: Array | None
) -> Array:
    curvature = _curvature(block, family, damping, theta)
    coupling = family.coupling(block.predictor(theta))
    if coupling is None and index is None:
        return block.X.gram(curvature[:, 0])
    classes, columns = jnp.divmod(jnp.arange(theta.size) if index is None else index, len(theta[0]))
    coupling = 0 * curvature if coupling is None else weighted(block.weights**0.5, coupling)
    return block.X.class_gram(curvature, coupling, classes, columns)


def hessian_in_basis(
    block: Block, family: BaseFamily, damping: Damping, theta: Array, basis: Array
) -> Array:
    changes = jax.vmap(block.X.matvec)(basis.T.reshape(-1, *theta.shape))
    products = jax.vmap(lambda u: _hvp_in_eta(block, family, damping, theta, u))(changes)
    return matmul(products.reshape(len(basis), -1), changes.reshape(len(basis), -1).T)
