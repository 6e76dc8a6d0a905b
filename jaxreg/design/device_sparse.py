"""A SciPy sparse matrix whose products run on the default JAX device. It is never made dense.

Its entries are sent once. Their transpose, their squares and the entries of a working set are
all found on the device.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxreg.design.on_device import power_of_two
from jaxreg.design.views import SparseMatrix
from jaxreg.linalg.arrays import Array, fetched
from jaxreg.linalg.programs import kernel, room_for

_GRAM_COLUMNS = 64  # A Gram matrix is built at most so many columns at a time.


class _Entries(NamedTuple):
    """Padded with zeros. Those that a matrix holds are in the order of its columns."""

    values: jax.Array
    rows: jax.Array
    columns: jax.Array

    def transposed(self) -> "_Entries":
        return _Entries(values=self.values, rows=self.columns, columns=self.rows)

    def width(self, rows: int) -> int:
        """The most columns, a power of two, by which to multiply at once if they are so long."""
        most = room_for(max(len(self.values), rows), self.values.dtype)
        return 1 << (most.bit_length() - 1)

    def times(self, v: np.ndarray, rows: int, power: int = 1) -> np.ndarray:
        """(x v)', where x has so many rows, and each entry is raised to the power."""
        width = self.width(max(rows, len(v)))
        parts = np.split(v.astype(self.values.dtype), range(width, v.shape[1], width), axis=1)
        sums = [_product(self, _padded(part), power_of_two(rows), power) for part in parts]
        pairs = zip(fetched(sums), parts, strict=True)
        return np.vstack([found[:rows, : part.shape[1]].T for found, part in pairs])


def _padded(a: np.ndarray) -> np.ndarray:
    """With zeros up to a power of two on each axis, so that few programs are compiled."""
    return np.pad(a, [(0, power_of_two(size) - size) for size in a.shape])


@kernel("rows", "power")
def _product(x: _Entries, v: Array, rows: int, power: int = 1) -> jax.Array:
    """Each entry adds its value, times the row of v that matches its column, to its own row."""
    return jax.ops.segment_sum(x.values[:, None] ** power * v[x.columns], x.rows, rows)


@kernel("width", "columns")
def _gram_columns(x: _Entries, h: Array, first: int, width: int, columns: int) -> jax.Array:
    """So many columns of x' diag(h) x, from the first that is named."""
    # Entries of the other columns fall outside the block, and are dropped.
    place = jnp.where(x.columns >= first, x.columns - first, width)
    block = jnp.zeros((len(h), width), x.values.dtype)
    block = block.at[x.rows, place].add(h[x.rows] * x.values, mode="drop")
    return _product(x.transposed(), block, columns)


@kernel("size")
def _picked(x: _Entries, starts: Array, counts: Array, size: int) -> _Entries:
    """The entries of some columns, from where each column starts in x and how many it has."""
    ends = counts.cumsum()
    place = jnp.arange(size)
    column = jnp.searchsorted(ends, place, side="right").clip(max=len(ends) - 1)
    source = starts[column] + place - (ends - counts)[column]
    is_entry = place < ends[-1]
    return _Entries(
        values=jnp.where(is_entry, x.values[source], 0),
        rows=x.rows[source],
        columns=column.astype(x.columns.dtype),
    )


@dataclass(frozen=True)
class DeviceSparseMatrix(SparseMatrix):
    x: sparse.csr_array
    # This finds the entries from those of the matrix that this one was made from, if any.
    inherited: Callable[[], _Entries] | None = None

    fits_that_repay_picking = sys.maxsize  # Each number of columns would compile its own programs.

    @cached_property
    def _entries(self) -> _Entries:
        if self.inherited is not None:
            return self.inherited()
        by_column = self.x.tocsc().tocoo()
        parts = by_column.data, *by_column.coords
        return _Entries._make(jax.device_put([_padded(part) for part in parts]))

    def scaled(self, centre: Array, inv_scale: Array) -> Self:
        return replace(super().scaled(centre, inv_scale), inherited=lambda: self._entries)

    def take(self, columns: np.ndarray) -> Self:
        return replace(self._of_columns(columns), inherited=lambda: self._entries_of(columns))

    def _entries_of(self, columns: np.ndarray) -> _Entries:
        counts = np.bincount(self.x.indices, minlength=self.shape[1])
        starts = counts.cumsum() - counts
        size = power_of_two(int(counts[columns].sum()))
        return _picked(self._entries, _padded(starts[columns]), _padded(counts[columns]), size)

    def _times(self, slopes: np.ndarray) -> np.ndarray:
        return self._entries.times(slopes.T, self.shape[0])

    def _back(self, s: np.ndarray, power: int = 1) -> np.ndarray:
        return self._entries.transposed().times(s, self.shape[1], power)

    def _gram(self, h: np.ndarray) -> np.ndarray:
        m, n = self.shape
        weights = jax.device_put(_padded(h.astype(self.x.dtype)))
        size = power_of_two(n)
        width = min(self._entries.width(m), _GRAM_COLUMNS, size)
        gram = np.empty((n, n))
        for first in range(0, n, width):
            found = _gram_columns(self._entries, weights, first, width, size)
            gram[first : first + width] = fetched(found)[:n, : n - first].T
        return gram
