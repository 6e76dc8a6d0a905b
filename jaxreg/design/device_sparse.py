"""A SciPy sparse matrix whose products run on the default JAX device. It is never made dense."""

from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxreg.design.host_matrix import Stored
from jaxreg.design.on_device import power_of_two
from jaxreg.design.views import SparseMatrix
from jaxreg.linalg.arrays import Array, fetched
from jaxreg.linalg.programs import kernel, room_for

_GRAM_COLUMNS = 64  # a Gram matrix is built from so many dense columns at a time


@kernel("size")
def _scattered_sums(values: Array, sources: Array, targets: Array, v: Array, size: int) -> Array:
    """Each entry adds its value times v's row `source` to the result's row `target`."""
    return jax.ops.segment_sum(values[:, None] * v[sources], targets, size)


def _padded(a: np.ndarray) -> np.ndarray:
    """With zeros up to a power of two on each axis, so that few programs are compiled."""
    return np.pad(a, [(0, power_of_two(size) - size) for size in a.shape])


class _Entries(NamedTuple):
    values: jax.Array
    rows: jax.Array
    columns: jax.Array

    @classmethod
    def of(cls, x: sparse.csr_array) -> "_Entries":
        entries = x.tocoo()
        return cls._make(jax.device_put([_padded(a) for a in (entries.data, *entries.coords)]))

    def transposed(self) -> "_Entries":
        return _Entries(values=self.values, rows=self.columns, columns=self.rows)

    def times(self, v: np.ndarray, rows: int) -> np.ndarray:
        """(x v)', where x has so many rows."""
        values, size = self.values, power_of_two(rows)
        width = 1 << room_for(len(values), values.dtype).bit_length() - 1
        parts = np.split(v.astype(values.dtype), range(width, v.shape[1], width), axis=1)
        sums = [_scattered_sums(values, self.columns, self.rows, _padded(p), size) for p in parts]
        pairs = zip(fetched(sums), parts, strict=True)
        return np.vstack([found[:rows, : part.shape[1]].T for found, part in pairs])


class DeviceSparseMatrix(SparseMatrix):
    @cached_property
    def _entries(self) -> _Entries:
        return _Entries.of(self.x)

    def _times(self, slopes: np.ndarray) -> np.ndarray:
        return self._entries.times(slopes.T, self.shape[0])

    def _back(self, s: np.ndarray, x: Stored) -> np.ndarray:
        entries = self._entries if x is self.x else _Entries.of(x)
        return entries.transposed().times(s, self.shape[1])

    def _gram(self, h: np.ndarray) -> np.ndarray:
        weighted, n = self.x.multiply(h[:, None]).tocsc(), self.shape[1]
        gram = np.empty((n, n))
        for start in range(0, n, _GRAM_COLUMNS):
            part = slice(start, start + _GRAM_COLUMNS)
            gram[part] = self._back(weighted[:, part].toarray(), self.x)
        return gram
