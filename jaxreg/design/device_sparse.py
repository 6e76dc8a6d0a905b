"""A SciPy sparse matrix whose products run on the default JAX device. It is never made dense.

`DeviceSparseMatrix` is the `SparseMatrix` of `views.py` with three products of the stored matrix x
replaced: x v, x' s and x' diag(h) x. It inherits the centring and scaling around them, so a
`HostDesign` uses it like any other view. The entries are sent to the device once, as triplets of
value, row and column. The transpose, the squared entries and any subset of the columns are all
derived from them there.

Every array is padded with zeros to a power of two, so that few programs are compiled.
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

# A Gram matrix is built from dense strips of at most this many columns of x. Wider strips take more
# memory and fewer calls. The exact value is a tuning choice.
_MAX_STRIP_COLUMNS = 64


class _Entries(NamedTuple):
    """A sparse matrix x in coordinate (COO) form. The padding consists of entries of value 0.

    The entries that a `DeviceSparseMatrix` holds are sorted by column, with the padding last.
    """

    values: jax.Array
    rows: jax.Array
    columns: jax.Array

    def transposed(self) -> "_Entries":
        return _Entries(values=self.values, rows=self.columns, columns=self.rows)

    def vectors_at_once(self, length: int) -> int:
        """Return how many dense vectors of this length to multiply at once, as a power of two."""
        # Each vector needs a temporary number for each entry, or for each of its own elements.
        most = room_for(max(len(self.values), length), self.values.dtype)
        return 1 << (most.bit_length() - 1)

    def times(self, v: np.ndarray, n_rows: int, power: int = 1) -> np.ndarray:
        """Return (x v)', where x has `n_rows` rows and each of its entries is raised to `power`.

        v has a column for each vector, and the result has a row for each.
        """
        width = self.vectors_at_once(max(n_rows, len(v)))
        boundaries = range(width, v.shape[1], width)
        chunks = np.split(v.astype(self.values.dtype), boundaries, axis=1)

        # All the products are started before any is fetched, so the host waits only once.
        products = [_product(self, _padded(chunk), power_of_two(n_rows), power) for chunk in chunks]
        unpadded = [
            product[:n_rows, : chunk.shape[1]].T
            for product, chunk in zip(fetched(products), chunks, strict=True)
        ]
        return np.vstack(unpadded)


def _padded(a: np.ndarray) -> np.ndarray:
    """Return the array, with zeros added up to a power of two on each axis."""
    return np.pad(a, [(0, power_of_two(size) - size) for size in a.shape])


@kernel("n_rows", "power")
def _product(x: _Entries, v: Array, n_rows: int, power: int = 1) -> jax.Array:
    """Return x v. The entry at (i, j) adds its value times row j of v to row i of the result."""
    terms = x.values[:, None] ** power * v[x.columns]
    return jax.ops.segment_sum(terms, x.rows, n_rows)


@kernel("width", "n_columns")
def _gram_strip(x: _Entries, h: Array, first: int, width: int, n_columns: int) -> jax.Array:
    """Return columns `first` to `first + width - 1` of x' diag(h) x."""
    # Make those columns of diag(h) x dense. Other entries fall outside the strip, and are dropped.
    strip_column = jnp.where(x.columns >= first, x.columns - first, width)
    strip = jnp.zeros((len(h), width), x.values.dtype)
    strip = strip.at[x.rows, strip_column].add(h[x.rows] * x.values, mode="drop")
    return _product(x.transposed(), strip, n_columns)


@kernel("size")
def _select_columns(x: _Entries, starts: Array, counts: Array, size: int) -> _Entries:
    """Return the matrix of some columns of x, padded to `size` entries.

    Column j of the result has the counts[j] entries of x that begin at index starts[j].
    """
    new_ends = counts.cumsum()
    new_starts = new_ends - counts
    position = jnp.arange(size)

    # For each position in the result, find its column, and then the entry of x that goes there.
    column = jnp.searchsorted(new_ends, position, side="right").clip(max=len(new_ends) - 1)
    source = starts[column] + position - new_starts[column]
    is_entry = position < new_ends[-1]
    return _Entries(
        values=jnp.where(is_entry, x.values[source], 0),
        rows=x.rows[source],
        columns=column.astype(x.columns.dtype),
    )


@dataclass(frozen=True)
class DeviceSparseMatrix(SparseMatrix):
    """A `SparseMatrix` that keeps a copy of its entries on the device, and multiplies there."""

    x: sparse.csr_array
    # If this matrix was made from another, this function derives its entries from the other's.
    entries_from_parent: Callable[[], _Entries] | None = None

    # This stops `matvec` from copying out the columns with nonzero coefficients. The copies would
    # differ in padded size, and each new size compiles programs.
    min_vectors_to_select_columns = sys.maxsize

    @cached_property
    def _entries(self) -> _Entries:
        """Return the entries on the device. They are sent, or derived, on first use."""
        if self.entries_from_parent is not None:
            return self.entries_from_parent()
        by_column = self.x.tocsc().tocoo()
        rows, columns = by_column.coords
        padded = [_padded(by_column.data), _padded(rows), _padded(columns)]
        return _Entries._make(jax.device_put(padded))

    def scaled(self, centre: Array, inv_scale: Array) -> Self:
        view = super().scaled(centre, inv_scale)
        return replace(view, entries_from_parent=lambda: self._entries)

    def take(self, columns: np.ndarray) -> Self:
        view = self._view_of_columns(columns)
        return replace(view, entries_from_parent=lambda: self._entries_of_columns(columns))

    def _entries_of_columns(self, columns: np.ndarray) -> _Entries:
        counts = np.bincount(self.x.indices, minlength=self.shape[1])
        starts = counts.cumsum() - counts
        size = power_of_two(int(counts[columns].sum()))
        return _select_columns(
            self._entries, _padded(starts[columns]), _padded(counts[columns]), size
        )

    def _stored_matvec(self, slopes: np.ndarray) -> np.ndarray:
        return self._entries.times(slopes.T, self.shape[0])

    def _stored_rmatvec(self, s: np.ndarray, power: int = 1) -> np.ndarray:
        return self._entries.transposed().times(s, self.shape[1], power)

    def _stored_gram(self, h: np.ndarray) -> np.ndarray:
        """Return x' diag(h) x on the host, fetching it from the device a strip at a time."""
        m, n = self.shape
        weights = jax.device_put(_padded(h.astype(self.x.dtype)))
        padded_n = power_of_two(n)
        width = min(self._entries.vectors_at_once(m), _MAX_STRIP_COLUMNS, padded_n)

        gram = np.empty((n, n))
        for first in range(0, n, width):
            strip = _gram_strip(self._entries, weights, first, width, padded_n)
            gram[first : first + width] = fetched(strip)[:n, : n - first].T
        return gram
