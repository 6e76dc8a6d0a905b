"""Weighted sums of the columns of [X, y], of their squares and of their products.

These sums are called the "moments", and one pass over the rows gives them. A fit takes its
`Standardization` from them, and with X'X and X'y they are all that least squares needs. The sums of
disjoint sets of rows can be merged, which is how streams, folds and processes combine theirs.

Sums are taken about a "pivot", a point near the mean. For a column a, with row weights w:

    first  = sum_i w_i (a_i - pivot)
    second = sum_i w_i (a_i - pivot)^2

About 0, a column with a large mean, such as Unix times, would lose its variance to cancellation.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from jaxreg.design.block import Block
from jaxreg.design.magnitudes import Magnitudes
from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.products import matmul

# About this many evenly spaced rows are read to place a pivot, which need only be near the mean.
PIVOT_SAMPLE_ROWS = 128

# A variance is the difference of a mean square and a squared mean. Within this many rounding errors
# of those, it cannot be told from 0. The exact margin is a tuning choice.
VARIANCE_ROUNDINGS = 64


class ColumnSums(NamedTuple):
    """Weighted sums about a pivot, for the n columns of X followed by the columns of y.

    A constant column's pivot is its value, so its sums are exactly 0.
    """

    pivot: Array  # (n + targets,)
    weight: Array  # the sum of the weights
    n_rows: Array  # the number of rows with a positive weight
    offset: Array  # (1,) or (targets,), the weighted sum of the offsets
    first: Array  # (n + targets,)
    second: Array  # (n + targets,)
    xx: Array | None = None  # (n, n), X'X with weights and about the pivot, if it was asked for
    xy: Array | None = None  # (n, targets), X'y likewise
    magnitudes: Magnitudes | None = None  # of X's columns. Least squares has no use for them.

    @property
    def mean(self) -> Array:
        return self.pivot + self.first / self.weight

    @property
    def variance(self) -> Array:
        """Return each column's weighted variance, with the sum of the weights as the divisor."""
        variance = self.second / self.weight - (self.first / self.weight) ** 2
        return namespace(variance).maximum(variance, 0)

    def are_indicators(self, n: int, eps: float) -> Array:
        """Return which of X's n columns appear to hold only zeros and ones.

        Such a column has the variance mean * (1 - mean), here to a relative error of sqrt(eps).
        """
        mean = self.mean[:n]
        variance = self.variance[:n]
        return abs(variance - mean * (1 - mean)) <= eps**0.5 * variance

    def about(self, pivot: Array) -> "ColumnSums":
        """Return the sums of the same rows about another pivot."""
        return _total_about([self], pivot)

    def take(self, columns: np.ndarray, n: int) -> "ColumnSums":
        """Return the sums for some of X's n columns, and for y. X'X and X'y are left out."""
        y_columns = np.arange(n, len(self.pivot))
        kept = np.append(columns, y_columns)
        return self._replace(
            pivot=self.pivot[kept],
            first=self.first[kept],
            second=self.second[kept],
            xx=None,
            xy=None,
            magnitudes=None if self.magnitudes is None else self.magnitudes.take(columns),
        )

    def plus(self, other: "ColumnSums") -> "ColumnSums":
        """Return the total with the sums of other rows. If their pivot differs, use `merge`."""
        magnitudes = self.magnitudes
        if magnitudes is not None and other.magnitudes is not None:
            magnitudes = magnitudes.filled_from(other.magnitudes)
        return ColumnSums(
            pivot=self.pivot,
            weight=self.weight + other.weight,
            n_rows=self.n_rows + other.n_rows,
            offset=self.offset + other.offset,
            first=self.first + other.first,
            second=self.second + other.second,
            xx=_sum_if_both(self.xx, other.xx),
            xy=_sum_if_both(self.xy, other.xy),
            magnitudes=magnitudes,
        )


def _sum_if_both(a: Array | None, b: Array | None) -> Array | None:
    return None if a is None or b is None else a + b


def merge(parts: Sequence[ColumnSums]) -> ColumnSums:
    """Return the moments of the union of some disjoint sets of rows, whatever their pivots."""
    # A part with no weight adds nothing, and its pivot may lie anywhere.
    parts = [part for part in parts if part.weight > 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]

    # The new pivot is the overall mean, found relative to the first pivot to keep its digits.
    base = parts[0].pivot
    sum_about_base = sum(part.weight * (part.pivot - base) + part.first for part in parts)
    total_weight = sum(part.weight for part in parts)
    return _total_about(parts, base + sum_about_base / total_weight)


def _total_about(parts: Sequence[ColumnSums], pivot: Array) -> ColumnSums:
    """Move each part's sums to this pivot, by the parallel axis theorem, and return their total.

    With shift = old pivot - new pivot, and for any two columns j and k:

        new_first_j  = old_first_j + weight * shift_j
        new_cross_jk = old_cross_jk + shift_j * new_first_k + old_first_j * shift_k
    """
    xp = namespace(pivot, parts[0].pivot)
    shifts = xp.stack([part.pivot - pivot for part in parts])
    old_firsts = xp.stack([part.first for part in parts])
    weights = xp.stack([part.weight for part in parts])
    new_firsts = old_firsts + weights[:, None] * shifts

    total = reduce(ColumnSums.plus, parts)
    second = total.second + (shifts * (old_firsts + new_firsts)).sum(0)
    total = total._replace(pivot=pivot, first=new_firsts.sum(0), second=second)
    if total.xx is None or total.xy is None:
        return total

    # The corrections to the cross-products of all the parts make one product of low rank.
    n = len(total.xx)
    left = xp.concatenate([shifts, old_firsts])[:, :n].T
    right = xp.concatenate([new_firsts, shifts])
    xx = matmul(left, right[:, :n])
    xx += total.xx
    xy = matmul(left, right[:, n:])
    xy += total.xy
    return total._replace(xx=xx, xy=xy)


def sample_pivot(a: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return a pivot for a dense array: the weighted mean of its heaviest row and a sample of rows.

    The mean is taken relative to the heaviest row, so a constant column gets exactly its value.
    """
    heaviest = weights.argmax()
    heaviest_row = a[heaviest]
    sampled = slice(None, None, max(len(weights) // PIVOT_SAMPLE_ROWS, 1))
    sample_weights = weights[sampled]

    total_weight = sample_weights.sum() + weights[heaviest]
    return heaviest_row + matmul(sample_weights, a[sampled] - heaviest_row) / total_weight


def block_moments(block: Block, pivot: Array, with_gram: bool) -> ColumnSums:
    """Return the moments of one block, in the dtype of the pivot.

    The block's matrix must already be Z = [1, X - its part of the pivot]. Its y is centred here.
    """
    xp = namespace(block.y)
    n = block.X.shape[1]
    weights = block.weights
    weight_column = weights[:, None]
    y = block.y - pivot[n:]

    # Z starts with a column of ones, so entry 0 of these sums is the total weight.
    if with_gram:
        gram = block.X.gram(weights)
        z_first = gram[0]
        z_second = gram.diagonal()
        xx = gram[1:, 1:].astype(pivot.dtype, copy=False)
        yz = block.X.rmatvec(weight_column * y)
        xy = yz[:, 1:].T.astype(pivot.dtype, copy=False)
    else:
        z_first = block.X.rmatvec(weight_column)[0]
        z_second = block.X.gram_diagonal(weight_column)[0]
        xx = None
        xy = None
    z_first = z_first.astype(pivot.dtype)
    z_second = z_second.astype(pivot.dtype)

    offset = block.offset
    return ColumnSums(
        pivot=pivot,
        weight=z_first[0],
        n_rows=(weight_column > 0).sum(dtype=z_first.dtype),
        offset=xp.zeros(1, weights.dtype) if offset is None else matmul(weights, offset),
        first=xp.concatenate([z_first[1:], matmul(weights, y)]),
        second=xp.concatenate([z_second[1:], matmul(weights, y * y)]),
        xx=xx,
        xy=xy,
    )
