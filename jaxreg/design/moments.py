"""Weighted sums of the columns of [X, y], their squares and their products."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from jaxreg.design.block import Block
from jaxreg.design.magnitudes import Magnitudes
from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.products import matmul

# About so many evenly spaced rows are read to place a pivot.
SAMPLE = 128


class Moments(NamedTuple):
    """Sums about a pivot near the mean, so that a column of Unix times keeps its digits.

    A constant column's pivot is its value, and its sums are exactly 0.
    """

    pivot: Array  # (n + targets,)
    weight: Array
    n_rows: Array  # those with weight
    offset: Array  # (1,) or (targets,)
    first: Array  # (n + targets,)
    second: Array  # (n + targets,)
    xx: Array | None = None  # (n, n)
    xy: Array | None = None  # (n, targets)
    magnitudes: Magnitudes | None = None  # of X's columns; least squares has no use for them

    @property
    def mean(self) -> Array:
        return self.pivot + self.first / self.weight

    @property
    def variance(self) -> Array:
        spread = self.second / self.weight - (self.first / self.weight) ** 2
        return namespace(spread).maximum(spread, 0)

    def are_indicators(self, n: int, eps: float) -> Array:
        """For each of X's n columns, whether it has the variance of one of zeros and ones."""
        mean = self.mean[:n]
        variance = self.variance[:n]
        return abs(variance - mean * (1 - mean)) <= eps**0.5 * variance

    def about(self, pivot: Array) -> "Moments":
        return _total_about([self], pivot)

    def take(self, columns: np.ndarray, n: int) -> "Moments":
        """Those of some of X's n columns, and of y, without their products."""
        kept = np.append(columns, np.arange(n, len(self.pivot)))
        pivot, first, second = (a[kept] for a in (self.pivot, self.first, self.second))
        magnitudes = None if self.magnitudes is None else self.magnitudes.take(columns)
        return self._replace(
            pivot=pivot, first=first, second=second, xx=None, xy=None, magnitudes=magnitudes
        )

    def plus(self, other: "Moments") -> "Moments":
        """With the sums of other rows about the same pivot."""
        pairs = zip(self[1:-1], other[1:-1], strict=True)
        sums = (None if a is None or b is None else a + b for a, b in pairs)
        magnitudes = self.magnitudes
        if magnitudes is not None and other.magnitudes is not None:
            magnitudes = magnitudes.or_else(other.magnitudes)
        return Moments._make([self.pivot, *sums, magnitudes])


def merge(parts: Sequence[Moments]) -> Moments:
    """The moments of the union of some disjoint sets of rows."""
    parts = [part for part in parts if part.weight > 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    base = parts[0].pivot
    drift = sum(part.weight * (part.pivot - base) + part.first for part in parts)
    pivot = base + drift / sum(part.weight for part in parts)
    return _total_about(parts, pivot)


def _total_about(parts: Sequence[Moments], pivot: Array) -> Moments:
    """The parallel axis theorem moves each part's sums to this pivot."""
    xp = namespace(pivot, parts[0].pivot)
    moves = xp.stack([part.pivot - pivot for part in parts])
    before = xp.stack([part.first for part in parts])
    after = before + xp.stack([part.weight for part in parts])[:, None] * moves
    total = reduce(Moments.plus, parts)
    second = total.second + (moves * (before + after)).sum(0)
    total = total._replace(pivot=pivot, first=after.sum(0), second=second)
    if total.xx is None or total.xy is None:
        return total
    # The changes in the products of all the parts make one matrix of low rank.
    n = len(total.xx)
    left = xp.concatenate([moves, before])[:, :n].T
    right = xp.concatenate([after, moves])
    xx = matmul(left, right[:, :n])
    xx += total.xx
    xy = matmul(left, right[:, n:])
    xy += total.xy
    return total._replace(xx=xx, xy=xy)


def sample_pivot(a: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The heaviest row of a dense array, moved to the mean of a sample."""
    heaviest, every = weights.argmax(), slice(None, None, max(len(weights) // SAMPLE, 1))
    w, row = weights[every], a[heaviest]
    return row + matmul(w, a[every] - row) / (w.sum() + weights[heaviest])


def block_moments(block: Block, pivot: Array, with_gram: bool) -> Moments:
    """For a block whose X is already centred at its part of `pivot`, and whose y is not."""
    xp, n, w = namespace(block.y), block.X.shape[1], block.weights[:, None]
    y, offset = block.y - pivot[n:], block.offset
    if with_gram:
        gram, xy = block.X.gram(block.weights), block.X.rmatvec(w * y)[:, 1:].T
        first, second, xx = gram[0], gram.diagonal(), gram[1:, 1:]
    else:
        first, second, xx, xy = block.X.rmatvec(w)[0], block.X.gram_diagonal(w)[0], None, None
    first, second = (a.astype(pivot.dtype) for a in (first, second))
    xx, xy = (None if a is None else a.astype(pivot.dtype, copy=False) for a in (xx, xy))
    return Moments(
        pivot=pivot,
        weight=first[0],
        n_rows=(w > 0).sum(dtype=first.dtype),
        offset=xp.zeros(1, w.dtype) if offset is None else matmul(block.weights, offset),
        first=xp.concatenate([first[1:], matmul(block.weights, y)]),
        second=xp.concatenate([second[1:], matmul(block.weights, y * y)]),
        xx=xx,
        xy=xy,
    )
