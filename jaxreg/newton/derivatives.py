"""The loss and its derivatives on one block of rows, by hand.

theta has shape (fits, classes, n + 1), and eta (fits, rows, classes).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreg.design.block import Block
from jaxreg.linalg.arrays import Array, dot, epsilon, namespace
from jaxreg.linalg.products import matmul, weighted_totals
from jaxreg.objective.families import BaseFamily

_IN_CACHE = 2**17  # numbers, in the columns of a Hessian that the host builds at once


class Response(NamedTuple):
    """Which column of y is fitted, and how."""

    family: BaseFamily
    target: int | Array | None  # None is all of them
    spread: Array | float  # of that column
    weighting: Array | None = None  # each fit's column of weights, if the block has several
    bulk: Array | None = None  # as in `Standardization`

    @property
    def keeps_small_chances(self) -> bool:
        """Whether 1 - p must keep its digits as p nears 1, since a wild cell will multiply it."""
        return self.bulk is not None and self.family.n_outputs > 1

    def weights(self, block: Block) -> Array:
        """Shaped to multiply eta."""
        weights = block.weights
        return (weights if self.weighting is None else weights.T[self.weighting])[..., None]

    def column(self, a: Array) -> Array:
        """This response's part of y or of the offset."""
        whole = self.target is None or a.shape[1] in (1, self.family.n_outputs)
        return a if whole else a[:, self.target][:, None]


def times(block: Block, theta: Array) -> Array:
    fits, classes, size = theta.shape
    product = block.X.matvec(theta.reshape(fits * classes, size))
    return product.T.reshape(fits, classes, -1).swapaxes(1, 2)


def as_columns(s: Array) -> Array:
    return s.swapaxes(1, 2).reshape(-1, s.shape[1]).T


def predictor(block: Block, response: Response, theta: Array) -> Array:
    """eta. A row of weight 0 must not overflow: the host sets it to 0, and JAX drops it later."""
    eta = times(block, theta)
    if block.offset is not None:
        eta += response.column(block.offset)
    if isinstance(eta, np.ndarray) and not block.weights.all():
        eta *= response.weights(block) > 0
    return eta


def _counted(values: Array, weights: Array) -> Array:
    xp = namespace(values)
    return values if xp is np else xp.where(weights > 0, values, 0)


def _likeliest(eta: Array) -> Array:
    """Marks one class in each row."""
    return eta.argmax(-1)[..., None] == np.arange(eta.shape[-1])


def with_small_chances(response: Response, eta: Array, slope: Array) -> Array:
    """The loss's slopes in eta sum to 0 over the classes. That gives the likeliest one's digits."""
    if not response.keeps_small_chances:
        return slope
    return slope - _likeliest(eta) * slope.sum(-1, keepdims=True)


def first_order(block: Block, response: Response, theta: Array, eta: Array) -> tuple[Array, Array]:
    """The loss and its gradient, sum_i w_i loss'(eta_i, y_i) z_i."""
    w, (loss, slope) = (
        response.weights(block),
        response.family.loss_and_gradient(eta, response.column(block.y)),
    )
    slope = _counted(with_small_chances(response, eta, slope), w)
    slope *= w
    return weighted_totals(_counted(loss, w), w[..., 0]), block.X.rmatvec(as_columns(slope))


class RowHessians(NamedTuple):
    """The weighted Hessian in eta."""

    diagonal: Array
    coupling: Array | None  # see `BaseFamily.coupling`
    times: Callable[[Array], Array]


def row_hessians(block: Block, response: Response, eta: Array, damping: Array) -> RowHessians:
    family, y, w = response.family, response.column(block.y), response.weights(block)
    diagonal = w * _counted(family.damped_curvature(eta, y, damping, response.spread), w)
    if family.couples_rows:
        among_rows = family.hessian_operator(eta, y)
        return RowHessians(diagonal, None, lambda change: w * among_rows(change))
    if (chances := family.coupling(eta)) is None:
        return RowHessians(diagonal, None, lambda change: diagonal * change)
    coupling = _counted(chances, w) * w**0.5
    uncoupled = diagonal + coupling**2

    def among_classes(change: Array) -> Array:
        return uncoupled * change - coupling * dot(coupling, change)

    if not response.keeps_small_chances:
        return RowHessians(diagonal, coupling, among_classes)
    likeliest = _likeliest(eta)

    def beside_likeliest(change: Array) -> Array:
        """The loss ignores a shift of all classes, so the likeliest can be held still."""
        product = among_classes(change - (likeliest * change).sum(-1, keepdims=True))
        return product - likeliest * product.sum(-1, keepdims=True)

    return RowHessians(diagonal, coupling, beside_likeliest)


def hessian_product(block: Block, rows: RowHessians, v: Array) -> tuple[Array]:
    return (block.X.rmatvec(as_columns(rows.times(times(block, v)))),)


def hessian_product_at(
    block: Block, response: Response, theta: Array, damping: Array, v: Array
) -> tuple[Array]:
    eta = predictor(block, response, theta)
    return hessian_product(block, row_hessians(block, response, eta, damping), v)


def hessian_edges(block: Block, rows: RowHessians) -> tuple[Array, Array]:
    """For each class: the Hessian's diagonal, and the row of its intercept."""
    diagonal = as_columns(rows.diagonal)
    return block.X.gram_diagonal(diagonal), block.X.rmatvec(diagonal)


def hessian_edges_at(
    block: Block, response: Response, theta: Array, damping: Array
) -> tuple[Array, Array]:
    eta = predictor(block, response, theta)
    return hessian_edges(block, row_hessians(block, response, eta, damping))


def _by_columns(block: Block, rows: RowHessians, entries: Array | None) -> Array:
    """One Hessian from its products with unit vectors, for a loss that couples the rows."""
    (m, n), xp = block.X.shape, namespace(rows.diagonal)
    entries = np.arange(n + 1) if entries is None else entries
    width, parts = max(_IN_CACHE // m, 1) if xp is np else len(entries), []
    for start in range(0, len(entries), width):
        units = entries[start : start + width, None, None] == xp.arange(n + 1)
        parts.append(hessian_product(block, rows, units.astype(block.y.dtype))[0][:, entries])
    return xp.concatenate(parts)


def hessians(block: Block, response: Response, rows: RowHessians, entries: Array | None) -> Array:
    """Each fit's, among some entries of its theta or all."""
    (fits, m, classes), size = rows.diagonal.shape, block.X.shape[1] + 1
    if response.family.couples_rows:
        return _by_columns(block, rows, entries)[None]
    if fits == 1:
        coupling = None if rows.coupling is None else rows.coupling[0]
        return block.X.class_gram(rows.diagonal[0], coupling, entries)[None]
    pairs = rows.diagonal  # the weight of each row between two classes
    if classes > 1:
        eye = namespace(pairs).eye(classes, dtype=pairs.dtype)[:, None, None]
        pairs = rows.times(eye).transpose(1, 0, 3, 2)
    grams = block.X.grams(pairs.reshape(-1, m).T).reshape(fits, classes, classes, size, size)
    grams = grams.swapaxes(2, 3).reshape(fits, classes * size, -1)
    return grams if entries is None else grams[:, entries][:, :, entries]


def evaluation(
    block: Block,
    response: Response,
    formula: Callable[..., tuple[Array, Array]],
    theta: Array,
    damping: Array | None,
    entries: Array | None,
) -> tuple[Array, ...]:
    """The loss and gradient by a formula like `first_order`, and with `damping` the Hessians."""
    eta = predictor(block, response, theta)
    found = formula(block, response, theta, eta)
    if damping is None:
        return found
    return *found, hessians(block, response, row_hessians(block, response, eta, damping), entries)


def hessian_in_basis(
    block: Block, response: Response, theta: Array, damping: Array, basis: Array
) -> tuple[Array]:
    """basis H basis' for one fit, without forming H, which keeps its small eigenvalues."""
    u, eta = times(block, basis), predictor(block, response, theta)
    bent = row_hessians(block, response, eta, damping).times(u)
    return (matmul(bent.reshape(len(u), -1), u.reshape(len(u), -1).T),)


def column_gram(block: Block) -> tuple[Array]:
    return (block.X.gram(block.weights),)


def saturated_weight(block: Block, response: Response, theta: Array) -> tuple[Array]:
    eta, w = predictor(block, response, theta), response.weights(block)
    faded = response.family.hessian_diagonal(eta, response.column(block.y)) < epsilon(eta) ** 0.5
    return ((w * faded).sum(),)
