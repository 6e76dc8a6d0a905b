"""One block's share of the loss and its derivatives, at theta of shape (outputs, n + 1)."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxreg.design.block import Block, silenced, weighted
from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.linalg.products import matmul
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.families.guarded import Guarded

T = TypeVar("T")


class Damping(NamedTuple):
    """The last arguments of `BaseFamily.damped_curvature`."""

    share: Array
    y_spread: Array


def each_lane(
    block: Block,
    family: BaseFamily,
    damping: Damping | None,
    function: Callable[..., T],
    *lanes: Array,
) -> T:
    """vmap turns the lanes' products with X into one matrix product."""
    return jax.vmap(lambda *lane: function(block, family, damping, *lane))(*lanes)


def _curvature(block: Block, family: BaseFamily, damping: Damping | None, eta: Array) -> Array:
    if damping is None:
        return family.hessian_diagonal(eta, block.y)
    return family.damped_curvature(eta, block.y, *damping)


def _hvp_in_eta(
    block: Block, family: BaseFamily, damping: Damping | None, eta: Array, u: Array
) -> Array:
    if family.n_outputs == 1 and not family.couples_rows:
        return weighted(block.weights, _curvature(block, family, damping, eta)) * u
    return weighted(block.weights, family.hvp(eta, block.y, u))


def loss(
    block: Block, family: BaseFamily, damping: Damping | None, theta: Array
) -> tuple[Array, Array, Array]:
    """The loss, its gradient and the summed curvature, for each output."""
    eta, w = block.predictor(theta), block.weights
    return (
        matmul(silenced(w, family.loss(eta, block.y)).T, w),
        block.X.rmatvec(weighted(w, family.gradient(eta, block.y))),
        matmul(silenced(w, _curvature(block, family, damping, eta)).T, w),
    )


def loss_by_autodiff(
    block: Block, family: BaseFamily, damping: Damping | None, theta: Array
) -> tuple[Array, Array, Array]:
    """The same, with the gradient from `jax.grad`."""
    guarded = Guarded(family, block.weights)

    def total(theta: Array) -> Array:
        return matmul(guarded.loss(block.predictor(theta), block.y).T, block.weights).sum()

    value, _, curvature = loss(block, family, damping, theta)
    return value, jax.grad(total)(theta), curvature


def saturated_weight(block: Block, family: BaseFamily, damping: None, theta: Array) -> Array:
    curvature = family.hessian_diagonal(block.predictor(theta), block.y)
    return weighted(block.weights, curvature < epsilon(curvature) ** 0.5).sum()


def hvp(block: Block, family: BaseFamily, damping: Damping | None, theta: Array, v: Array) -> Array:
    eta = block.predictor(theta)
    return block.X.rmatvec(_hvp_in_eta(block, family, damping, eta, block.X.matvec(v)))


def hessian_diagonal(
    block: Block, family: BaseFamily, damping: Damping | None, theta: Array
) -> Array:
    curvature = _curvature(block, family, damping, block.predictor(theta))
    return block.X.gram_diagonal(weighted(block.weights, curvature))


def hessian(
    block: Block, family: BaseFamily, damping: Damping | None, theta: Array, index: Array | None
) -> Array:
    eta = block.predictor(theta)
    curvature = weighted(block.weights, _curvature(block, family, damping, eta))
    coupling = family.coupling(eta)
    if coupling is None and index is None:
        return block.X.gram(curvature[:, 0])
    classes, columns = jnp.divmod(jnp.arange(theta.size) if index is None else index, len(theta[0]))
    coupling = 0 * curvature if coupling is None else weighted(block.weights**0.5, coupling)
    return block.X.class_gram(curvature, coupling, classes, columns)


def hessian_in_basis(
    block: Block, family: BaseFamily, damping: Damping | None, theta: Array, basis: Array
) -> Array:
    eta, changes = (
        block.predictor(theta),
        jax.vmap(block.X.matvec)(basis.T.reshape(-1, *theta.shape)),
    )
    products = jax.vmap(lambda u: _hvp_in_eta(block, family, damping, eta, u))(changes)
    return matmul(products.reshape(len(changes), -1), changes.reshape(len(changes), -1).T)
