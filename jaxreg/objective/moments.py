"""Weighted sums of the columns of [X, y], their squares and their products."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.objective.families import BaseFamily
from jaxreg.objective.matrix import Dense, densified
from jaxreg.objective.numerics import Array, epsilon, kernel, matmul
from jaxreg.objective.rows import Rows, on_each_device, total

_SAMPLE = 128


class Moments(NamedTuple):
    """Sums about a pivot near the mean, so that a column of Unix times keeps its digits.

    A constant column's pivot is its value, and its sums are exactly 0. For a location family,
    y stands for y - offset. The methods work on NumPy and JAX arrays alike.
    """

    pivot: Array  # (n + targets,)
    weight: Array
    count: Array  # rows with weight
    offset: Array  # (1,) or (targets,)
    first: Array  # (n + targets,)
    second: Array  # (n + targets,)
    xx: Array = None  # (n, n)
    xy: Array = None  # (n, targets)

    @property
    def mean(self) -> Array:
        return self.pivot + self.first / self.weight

    @property
    def variance(self) -> Array:
        return (self.second / self.weight - (self.first / self.weight) ** 2).clip(0)

    def about(self, pivot: Array) -> "Moments":
        move = self.pivot - pivot
        first = self.first + self.weight * move
        second = self.second + move * (self.first + first)
        moved = self._replace(pivot=pivot, first=first, second=second)
        if self.xx is None:
            return moved
        n = len(self.xx)
        change = move[:n, None] * first + self.first[:n, None] * move
        return moved._replace(xx=self.xx + change[:, :n], xy=self.xy + change[:, n:])


def merge(parts: Sequence[Moments]) -> Moments:
    """The moments of the union of some disjoint sets of rows."""
    parts = [part for part in parts if part.weight > 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    base = parts[0].pivot
    drift = sum(part.weight * (part.pivot - base) + part.first for part in parts)
    pivot = base + drift / sum(part.weight for part in parts)
    sums = parts[0].about(pivot)[1:]
    for part in parts[1:]:
        sums = jax.tree.map(lambda a, b: a + b, sums, part.about(pivot)[1:])
    return Moments(pivot, *sums)


def _target(family: BaseFamily, y: Array, offset: Array | None) -> Array:
    return y - offset if family.location and offset is not None else y


def _pivot(xp: Any, a: Array, weights: Array) -> Array:
    """The heaviest row, moved to the mean of a sample."""
    heaviest, every = weights.argmax(), slice(None, None, max(len(weights) // _SAMPLE, 1))
    w, row = weights[every][:, None], densified(a[heaviest[None]])[0]
    gaps = xp.where(w > 0, densified(a[every]) - row, 0)
    return row + (w * gaps).sum(0) / (w.sum() + weights[heaviest])


def _local_pivot(rows: Rows, family: BaseFamily) -> Array:
    x = _pivot(jnp, rows.X.x, rows.weights) if isinstance(rows.X, Dense) else rows.X.shift
    y = _pivot(jnp, _target(family, rows.y, rows.offset), rows.weights)
    return jnp.where(rows.weights.max() > 0, jnp.concatenate([x, y]), -jnp.inf)


def _block_sums(block: Rows, family: BaseFamily, pivot: Array, products: bool) -> tuple:
    n, w = block.shape[1], block.weights[:, None]
    X = block.X.scaled(pivot[:n], jnp.ones(n + 1, w.dtype))
    y = _target(family, block.y, block.offset) - pivot[n:]
    offset = jnp.zeros(1, w.dtype) if block.offset is None else (w * block.offset).sum(0)
    xx = matmul((w * X.x).T, X.x) if products else None
    first = jnp.concatenate([X.back(w)[0, 1:], (w * y).sum(0)])
    second = X.squares(w)[0, 1:] if xx is None else xx.diagonal()
    second = jnp.concatenate([second, (w * y * y).sum(0)])
    count = (w > 0).sum(dtype=w.dtype)
    return w.sum(), count, offset, first, second, xx, X.back(w * y)[:, 1:].T if products else None


@kernel("products")
def device_moments(rows: Rows, family: BaseFamily, products: bool) -> Moments:
    """One pass. Without `products`, only means and variances are kept."""
    pivot = on_each_device(_local_pivot, jax.lax.stop_gradient(rows), jax.lax.pmax, family)
    moments = Moments(pivot, *total(lambda b, p: _block_sums(b, family, p, products), rows, pivot))
    if isinstance(rows.X, Dense):
        return moments
    # A sparse column that is constant on the weighted rows alone leaves a rounding error.
    constant = moments.variance <= 64 * epsilon(pivot) * moments.second / moments.weight
    moments = moments.about(moments.mean)
    first, second = (jnp.where(constant, 0, a) for a in (moments.first, moments.second))
    return moments._replace(first=first, second=second)


def host_moments(
    X: Any, y: Array, weights: Array, offset: Array | None, family: BaseFamily, products: bool
) -> Moments:
    """`device_moments` for NumPy arrays or SciPy rows with no junk in them, by the host's BLAS.

    BLAS has a symmetric product that XLA lacks, which halves the work, and it needs no copy of X.
    """
    m, y, root = X.shape[0], _target(family, y, offset), np.sqrt(weights)[:, None]
    dense, unweighted = isinstance(X, np.ndarray), bool((weights == 1).all())
    x_pivot, y_pivot = _pivot(np, X, weights), _pivot(np, y, weights)
    right = np.empty((m, 1 + y.shape[1]), y.dtype)
    right[:, 0], right[:, 1:] = 1, y - y_pivot
    right *= root
    as_it_is = (
        dense and unweighted and m > 4096 and (abs(x_pivot) < X[:: m // _SAMPLE].std(0)).all()
    )
    x_pivot, size = (0 * x_pivot, m) if as_it_is else (x_pivot, 4096)
    xx = xr = np.zeros((), y.dtype)
    for start in range(0, m, size):
        part = slice(start, start + size)
        z = X if as_it_is else densified(X[part]) - x_pivot
        if not unweighted:
            z *= root[part]
        xx = xx + (z.T @ z if products else np.einsum("ij,ij->j", z, z))
        xr = xr + right[part].T @ z
    yy = np.einsum("ij,ij->j", right[:, 1:], right[:, 1:])
    return Moments(
        np.concatenate([x_pivot, y_pivot]),
        weights.sum(),
        y.dtype.type(np.count_nonzero(weights)),
        np.zeros(1, y.dtype) if offset is None else weights @ offset,
        np.concatenate([xr[0], right[:, 0] @ right[:, 1:]]),
        np.concatenate([xx.diagonal() if products else xx, yy]),
        *((xx, xr[1:].T) if products else ()),
    )
