"""The loss and its derivatives on one block of rows, by the chain rule.

With standardized rows z_i, weights w_i and eta_i = z_i' theta + offset_i:

    loss     = sum_i w_i loss(eta_i, y_i)
    gradient = sum_i w_i loss'(eta_i, y_i) z_i
    Hessian  = sum_i w_i loss''(eta_i, y_i) z_i z_i'

The family supplies loss, loss' and loss''. With several classes, loss'' is a small matrix for each
row. For Cox's model it couples the rows as well.

theta has shape (fits, classes, n + 1), and eta has shape (fits, rows, classes). `block.X` acts as
the block's rows of Z, with the column of ones.

`RowLoss` in `losses.py` adds these results over the blocks. A function that it sums returns a
tuple of arrays, even if there is only one.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreg.design.block import Block
from jaxreg.linalg.arrays import Array, dot, epsilon, namespace
from jaxreg.linalg.products import matmul, weighted_totals
from jaxreg.objective.families import BaseFamily

# When the host builds a Hessian column by column, it takes the columns in groups. A group's size
# times the number of rows is about this many numbers (1 MB), so that they stay in cache.
_NUMBERS_IN_CACHE = 2**17

# A row is saturated if its curvature is below this power of eps, so that half of its digits are
# lost in a sum with ordinary rows.
_SATURATION_POWER = 0.5


class Response(NamedTuple):
    """Which column of y is fitted, by which family, and under which row weights."""

    family: BaseFamily
    target: int | Array | None  # the index of the column; None means all of them
    spread: Array | float  # the standard deviation of that column, which scales the damping
    weighting: Array | None = None  # each fit's column of weights, if the block has several
    bulk: Array | None = None  # see `outliers.py`; None if no column of X is heavy-tailed

    @property
    def needs_accurate_complement(self) -> bool:
        """Whether 1 - p must keep its digits as a class's probability p nears 1.

        That is so in a multinomial model with outliers in X, which magnify the rounding of 1 - p.
        """
        return self.bulk is not None and self.family.n_outputs > 1

    def weights(self, block: Block) -> Array:
        """Return the block's row weights, shaped to multiply eta."""
        if self.weighting is None:
            return block.weights[..., None]
        return block.weights.T[self.weighting][..., None]

    def column(self, a: Array) -> Array:
        """Return this response's part of y or of the offset, as (rows, classes or 1)."""
        if self.target is None or a.shape[1] in (1, self.family.n_outputs):
            return a
        return a[:, self.target][:, None]


# The linear predictor.


def predictor(block: Block, response: Response, theta: Array) -> Array:
    """Return eta = Z theta + offset.

    A row of weight 0 must not spoil a sum, even if its loss overflows. The host sets its eta to 0
    here. JAX drops its values later, in `_zero_where_unweighted`.
    """
    eta = times(block, theta)
    if block.offset is not None:
        eta += response.column(block.offset)
    if isinstance(eta, np.ndarray) and not block.weights.all():
        eta *= response.weights(block) > 0
    return eta


def times(block: Block, theta: Array) -> Array:
    """Return Z theta in the shape of eta, by one matrix product for all fits and classes."""
    fits, classes, width = theta.shape
    product = block.X.matvec(theta.reshape(fits * classes, width))
    return product.T.reshape(fits, classes, -1).swapaxes(1, 2)


def as_columns(s: Array) -> Array:
    """Reshape (fits, rows, classes) to (rows, fits * classes), ready for a product with Z'."""
    return s.swapaxes(1, 2).reshape(-1, s.shape[1]).T


def _zero_where_unweighted(values: Array, weights: Array) -> Array:
    """Set JAX values to 0 in the rows of weight 0, since 0 times an overflow would be NaN."""
    xp = namespace(values)
    if xp is np:
        return values
    return xp.where(weights > 0, values, 0)


# The loss and its gradient.


def evaluation(
    block: Block,
    response: Response,
    formula: Callable[..., tuple[Array, Array]],
    theta: Array,
    damping: Array | None,
    entries: Array | None,
) -> tuple[Array, ...]:
    """Return the loss and its gradient, and if `damping` is given the Hessians among `entries`.

    `formula` is `loss_and_gradient`, or a function like it.
    """
    eta = predictor(block, response, theta)
    loss, gradient = formula(block, response, theta, eta)
    if damping is None:
        return loss, gradient

    rows = row_hessians(block, response, eta, damping)
    return loss, gradient, _hessian_matrices(block, response, rows, entries)


def loss_and_gradient(
    block: Block, response: Response, theta: Array, eta: Array
) -> tuple[Array, Array]:
    """Return the loss, of shape (fits,), and its gradient, with a row for each fit and class.

    theta is unused here. It is passed for the formula that finds the gradient by autodiff.
    """
    weights = response.weights(block)
    loss, derivative = response.family.loss_and_gradient(eta, response.column(block.y))

    derivative = _zero_where_unweighted(
        with_accurate_complement(response, eta, derivative), weights
    )
    derivative *= weights

    total_loss = weighted_totals(_zero_where_unweighted(loss, weights), weights[..., 0])
    return total_loss, block.X.rmatvec(as_columns(derivative))


def with_accurate_complement(response: Response, eta: Array, derivative: Array) -> Array:
    """Return the loss's `derivative` in eta, with that of each row's likeliest class made accurate.

    For that class, p - y loses its digits as p nears 1. But a row's derivatives sum to 0 over the
    classes, so it can be replaced by minus the sum of the others, which are small and accurate.
    """
    if not response.needs_accurate_complement:
        return derivative
    return derivative - _is_likeliest(eta) * derivative.sum(-1, keepdims=True)


def _is_likeliest(eta: Array) -> Array:
    """Mark the one class in each row that has the largest eta."""
    return eta.argmax(-1)[..., None] == np.arange(eta.shape[-1])


# The Hessian with respect to eta.


class RowHessians(NamedTuple):
    """The weighted Hessian of the loss with respect to eta. Its arrays have eta's shape."""

    diagonal: Array
    coupling: Array | None  # u such that a row's Hessian is -u u' between classes; None if it is 0
    times: Callable[[Array], Array]  # its product with a change in eta


def row_hessians(block: Block, response: Response, eta: Array, damping: Array) -> RowHessians:
    """Return the damped Hessian of each row's weighted loss with respect to its eta."""
    family = response.family
    y = response.column(block.y)
    weights = response.weights(block)
    diagonal = weights * _zero_where_unweighted(
        family.damped_curvature(eta, y, damping, response.spread), weights
    )

    if family.couples_rows:
        across_rows = family.hessian_operator(eta, y)
        return RowHessians(diagonal, None, lambda change: weights * across_rows(change))

    probabilities = family.coupling(eta)
    if probabilities is None:
        return RowHessians(diagonal, None, lambda change: diagonal * change)

    # A multinomial row's Hessian is w (diag(p) - p p'), a diagonal less a matrix of rank one.
    coupling = _zero_where_unweighted(probabilities, weights) * weights**0.5
    diagonal_part = diagonal + coupling**2

    def across_classes(change: Array) -> Array:
        return diagonal_part * change - coupling * dot(coupling, change)

    if not response.needs_accurate_complement:
        return RowHessians(diagonal, coupling, across_classes)
    is_likeliest = _is_likeliest(eta)

    def across_classes_accurately(change: Array) -> Array:
        # The loss ignores a common shift of the classes, so the likeliest can be held still. Its
        # part of the product then follows from the others', as in `with_accurate_complement`.
        product = across_classes(change - (is_likeliest * change).sum(-1, keepdims=True))
        return product - is_likeliest * product.sum(-1, keepdims=True)

    return RowHessians(diagonal, coupling, across_classes_accurately)


def saturated_weight(block: Block, response: Response, theta: Array) -> tuple[Array]:
    """Return the total weight of the rows whose curvature has all but vanished."""
    eta = predictor(block, response, theta)
    y = response.column(block.y)
    saturated = response.family.hessian_diagonal(eta, y) < epsilon(eta) ** _SATURATION_POWER
    return ((response.weights(block) * saturated).sum(),)


# The Hessian with respect to theta, without its matrix.


def hessian_product(block: Block, rows: RowHessians, v: Array) -> tuple[Array]:
    """Return H v = Z' (rows' Hessians) Z v, for v of theta's shape."""
    by_row = as_columns(rows.times(times(block, v)))
    return (block.X.rmatvec(by_row),)


def hessian_product_at(
    block: Block, response: Response, theta: Array, damping: Array, v: Array
) -> tuple[Array]:
    """Return `hessian_product` at theta, for a caller that has not stored the rows' Hessians."""
    eta = predictor(block, response, theta)
    return hessian_product(block, row_hessians(block, response, eta, damping), v)


def diagonal_and_intercept_row(block: Block, rows: RowHessians) -> tuple[Array, Array]:
    """Return the diagonal and the intercept's row of each class's own block of the Hessian."""
    curvature = as_columns(rows.diagonal)
    return block.X.gram_diagonal(curvature), block.X.rmatvec(curvature)


def diagonal_and_intercept_row_at(
    block: Block, response: Response, theta: Array, damping: Array
) -> tuple[Array, Array]:
    """Return `diagonal_and_intercept_row` at theta, without stored Hessians of the rows."""
    eta = predictor(block, response, theta)
    return diagonal_and_intercept_row(block, row_hessians(block, response, eta, damping))


# The Hessian with respect to theta, as a matrix.


def _hessian_matrices(
    block: Block, response: Response, rows: RowHessians, entries: Array | None
) -> Array:
    """Return each fit's Hessian among `entries`, or among all the coefficients if that is None."""
    fits, n_rows, classes = rows.diagonal.shape
    width = block.X.shape[1] + 1

    if response.family.couples_rows:
        return _hessian_by_columns(block, rows, entries)[None]
    if fits == 1:
        coupling = None if rows.coupling is None else rows.coupling[0]
        return block.X.class_gram(rows.diagonal[0], coupling, entries)[None]

    # Each fit's block between two classes is a weighted Z'Z. One call computes all of them.
    pair_weights = rows.diagonal
    if classes > 1:
        xp = namespace(pair_weights)
        unit_changes = xp.eye(classes, dtype=pair_weights.dtype)[:, None, None]
        pair_weights = rows.times(unit_changes).transpose(1, 0, 3, 2)  # (fits, class, class, rows)
    grams = block.X.grams(pair_weights.reshape(-1, n_rows).T)

    grams = grams.reshape(fits, classes, classes, width, width)
    grams = grams.swapaxes(2, 3).reshape(fits, classes * width, -1)
    return grams if entries is None else grams[:, entries][:, :, entries]


def _hessian_by_columns(block: Block, rows: RowHessians, entries: Array | None) -> Array:
    """Return one fit's Hessian from its products with unit vectors.

    A loss that couples the rows needs this, since its Hessian is no weighted Z'Z.
    """
    xp = namespace(rows.diagonal)
    n_rows, n_columns = block.X.shape
    if entries is None:
        entries = np.arange(n_columns + 1)
    at_once = max(_NUMBERS_IN_CACHE // n_rows, 1) if xp is np else len(entries)

    parts = []
    for start in range(0, len(entries), at_once):
        unit_vectors = entries[start : start + at_once, None, None] == xp.arange(n_columns + 1)
        [product] = hessian_product(block, rows, unit_vectors.astype(block.y.dtype))
        parts.append(product[:, entries])
    return xp.concatenate(parts)


def hessian_in_basis(
    block: Block, response: Response, theta: Array, damping: Array, basis: Array
) -> tuple[Array]:
    """Return B' H B for one fit, where `basis` holds the columns of B in the place of fits.

    It forms Z B first and never forms H, which would lose its small eigenvalues to rounding.
    """
    z_basis = times(block, basis)
    eta = predictor(block, response, theta)
    weighted = row_hessians(block, response, eta, damping).times(z_basis)

    size = len(z_basis)
    return (matmul(weighted.reshape(size, -1), z_basis.reshape(size, -1).T),)


def column_gram(block: Block) -> tuple[Array]:
    """Return Z'Z under the row weights alone, with no curvature."""
    return (block.X.gram(block.weights),)
