"""The loss and its derivatives on one block of rows, by hand. NumPy and JAX both run them.

A lane is one fit. theta has shape (lanes, classes, n + 1), and eta (lanes, rows, classes).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreg.design.block import Block
from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.products import matmul, weighted_totals
from jaxreg.objective.families import BaseFamily

_IN_CACHE, _MOST_HELD = 2**15, 2**24  # numbers


class Response(NamedTuple):
    """Which column of y is fitted, and how."""

    family: BaseFamily
    target: int
    spread: float  # of that column
    fits: Array | None = None  # each lane's column of weights, if the block has several

    def weights(self, block: Block) -> Array:
        """Shaped to multiply eta."""
        return (block.weights if self.fits is None else block.weights.T[self.fits])[..., None]

    def column(self, a: Array) -> Array:
        """This response's part of y or of the offset."""
        return a if a.shape[1] in (1, self.family.n_outputs) else a[:, self.target][:, None]


def times(block: Block, theta: Array) -> Array:
    lanes, classes, size = theta.shape
    product = block.X.matvec(theta.reshape(lanes * classes, size))
    return product.T.reshape(lanes, classes, -1).swapaxes(1, 2)


def _as_columns(s: Array) -> Array:
    return s.swapaxes(1, 2).reshape(-1, s.shape[1]).T


def predictor(block: Block, response: Response, theta: Array) -> Array:
    """eta, which is 0 in rows of weight 0, since they must not overflow."""
    eta = times(block, theta)
    if block.offset is not None:
        eta += response.column(block.offset)
    if not (isinstance(block.weights, np.ndarray) and block.weights.min() > 0):
        eta *= (response.weights(block) > 0).astype(eta.dtype)
    return eta


def _loss_and_gradient(block: Block, response: Response, eta: Array) -> tuple[Array, Array]:
    loss, gradient = response.family.loss_and_gradient(eta, response.column(block.y))
    w = response.weights(block)
    gradient *= w
    return weighted_totals(loss, w[..., 0]), block.X.rmatvec(_as_columns(gradient))


def loss_and_gradient(block: Block, response: Response, theta: Array) -> tuple[Array, Array]:
    return _loss_and_gradient(block, response, predictor(block, response, theta))


class _AmongRows(NamedTuple):
    """The Hessian in eta of a loss that couples the rows."""

    weights: Array
    times: Callable[[Array], Array]


def _row_hessians(
    block: Block, response: Response, eta: Array, damping: Array | float
) -> tuple[Array, ...]:
    family, w = response.family, response.weights(block)
    diagonal = w * family.damped_curvature(eta, response.column(block.y), damping, response.spread)
    if family.couples_rows:
        return diagonal, _AmongRows(w, family.hessian_operator(eta, block.y))  # type: ignore[return-value]
    coupling = family.coupling(eta)
    return (diagonal,) if coupling is None else (diagonal, coupling * namespace(w).sqrt(w))


def row_hessians(
    block: Block, response: Response, theta: Array, damping: Array | float
) -> tuple[Array, ...]:
    """The diagonal of each row's weighted Hessian in eta, then its `coupling` if it has one."""
    return _row_hessians(block, response, predictor(block, response, theta), damping)


def _bent(change: Array, diagonal: Array, coupling: Array | _AmongRows | None = None) -> Array:
    """Each row's Hessian times its change in eta."""
    if coupling is None:
        return diagonal * change
    if isinstance(coupling, _AmongRows):
        return coupling.weights * coupling.times(change)
    coupled = coupling * change
    return diagonal * change - coupling * (coupled.sum(-1, keepdims=True) - coupled)


def hessian_product(block: Block, v: Array, *hessians: Array) -> tuple[Array]:
    return (block.X.rmatvec(_as_columns(_bent(times(block, v), *hessians))),)


def hessian_diagonal(
    block: Block, response: Response, theta: Array, damping: Array | float
) -> tuple[Array]:
    diagonal = row_hessians(block, response, theta, damping)[0]
    return (block.X.gram_diagonal(_as_columns(diagonal)),)


def _hessian_by_columns(block: Block, bent: Callable[[Array], Array]) -> np.ndarray:
    """Z' H Z on the host, from products of H with as many columns as stay in the cache."""
    (m, n), X = block.X.shape, block.X
    if m * n > _MOST_HELD:
        units = np.array_split(np.eye(n + 1), -(-(n + 1) * m // _MOST_HELD))
        return np.vstack([X.rmatvec(bent(X.matvec(e).T[..., None])[..., 0].T) for e in units])
    zt = np.ascontiguousarray(X.explicit().T)
    rows, width = np.empty_like(zt), max(_IN_CACHE // m, 1)
    for start in range(0, n + 1, width):
        rows[start : start + width] = bent(zt[start : start + width, :, None])[..., 0]
    return matmul(rows, zt.T)


def hessian(
    block: Block,
    response: Response,
    theta: Array,
    damping: Array | float,
    classes: Array,
    columns: Array,
) -> tuple[Array]:
    """For one lane: among the given (class, column) pairs, or with no classes among all columns."""
    diagonal, *coupling = row_hessians(block, response, theta, damping)
    if response.family.couples_rows:
        return (_hessian_by_columns(block, lambda z: _bent(z, diagonal, *coupling)),)
    if coupling:
        return (block.X.class_gram(diagonal[0], coupling[0][0], classes, columns),)
    return (block.X.gram(diagonal[0, :, 0]),)


def with_own_hessians(
    block: Block, response: Response, theta: Array, damping: Array | float
) -> tuple[Array, ...]:
    """The loss, its gradient, and each lane's Hessian among all coefficients."""
    (lanes, classes, size), eta = theta.shape, predictor(block, response, theta)
    hessians = _row_hessians(block, response, eta, damping)
    if classes == 1:
        return *_loss_and_gradient(block, response, eta), block.X.grams(_as_columns(hessians[0]))
    eye = namespace(theta).eye(classes, dtype=eta.dtype)[:, None, None]
    pairs = _bent(eye, *hessians).transpose(1, 0, 3, 2)  # (lane, class, class, row)
    grams = block.X.grams(pairs.reshape(lanes * classes**2, -1).T)
    grams = grams.reshape(lanes, classes, classes, size, size).swapaxes(2, 3)
    return *_loss_and_gradient(block, response, eta), grams.reshape(lanes, classes * size, -1)


def whitened_hessian(
    block: Block, response: Response, theta: Array, damping: Array | float, basis: Array
) -> tuple[Array]:
    """basis H basis' for one lane, without forming H, which keeps its small eigenvalues."""
    u = times(block, basis)
    bent = _bent(u, *row_hessians(block, response, theta, damping))
    return (matmul(bent.reshape(len(u), -1), u.reshape(len(u), -1).T),)
