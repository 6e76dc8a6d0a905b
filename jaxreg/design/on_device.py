"""Rows on a device, for a solver that runs on the host.

The `fit` calls run Newton's method in NumPy (`paths/`). With a `DeviceDesign`, only the passes over
the rows run in JAX. Each pass sends the coefficients to the device, runs one compiled program, and
fetches the sums as NumPy arrays.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar

import jax
import numpy as np

from jaxreg.design.block import Block
from jaxreg.design.device import DeviceRows
from jaxreg.design.device_moments import device_moments
from jaxreg.design.moments import ColumnSums
from jaxreg.design.protocol import Sums, added
from jaxreg.design.scaled_rows import ScaledRows
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import Array, fetched

T = TypeVar("T")

# With up to this many cells in X, compiling a program takes longer than all its runs, even if most
# of their work is on padding.
_SMALL_TABLE_CELLS = 2**15
# So for such a table, `bucket` uses only these sizes, up to the largest of them.
_SMALL_TABLE_SIZES = (1, 64, 256)
# Sizes from 2 up to this one share a program, so a little padding saves compiling for 2, 4 and 8.
_MIN_PADDED_SIZE = 16


def power_of_two(count: int) -> int:
    """Return the size to pad `count` to: one of 1, 16, 32, 64 and so on.

    Each new shape compiles a program, so sizes come from this short list.
    """
    if count == 1:
        return 1
    next_power = 1 << (count - 1).bit_length()
    return max(next_power, _MIN_PADDED_SIZE)


@dataclass(frozen=True)
class DeviceDesign:
    """A `Design` on one device or on a mesh. `protocol.py` documents the methods."""

    # Until `standardized` is called, this only carries X as it was given, and cannot be summed.
    source: ScaledRows

    @classmethod
    def of(cls, rows: DeviceRows) -> Self:
        return cls(ScaledRows(rows, scaling=None))

    def moments(
        self, with_gram: bool, with_magnitudes: bool = False, few: bool = False
    ) -> ColumnSums:
        """Return the moments in float64. If `few` rows have weight, only those are read."""
        moments = fetched(device_moments(self.source.rows, with_gram, with_magnitudes, few))
        # Indexing with () turns an array of no dimensions into a NumPy scalar.
        return jax.tree.map(lambda a: np.asarray(a, np.float64)[()], moments)

    def standardized(self, scaling: Standardization) -> Self:
        scaled = ScaledRows(self.source.rows, self._in_working_dtype(scaling))
        return type(self)(scaled.held())

    def take(self, columns: np.ndarray) -> Self:
        return type(self)(self.source.take(columns))

    def for_fits(self, factors: np.ndarray) -> Self:
        rows = self.source.rows
        # Multiplying on the host saves a program, and the product is no larger to send.
        weights = fetched(rows.weights) * self._in_working_dtype(factors)
        reweighted = rows._replace(weights=jax.device_put(weights.T))
        return type(self)(self.source._replace(rows=reweighted))

    @property
    def block(self) -> Block:
        """Return all the rows as one block."""
        return self.source.as_block()

    def sum(self, function: Callable[..., Sums], *args: object, outputs: int) -> Sums:
        sums = self.source.sum(function, *self._in_working_dtype(args), outputs=outputs)
        # With a single part, `added` just converts it to float64.
        return added([fetched(sums)])

    def resident_blocks(self, outputs: int, rough: bool = False) -> None:
        return None

    def gram_temporaries(self, columns: int) -> int:
        return columns

    def bucket(self, count: int) -> int:
        is_small_table = self.source.rows.x.size <= _SMALL_TABLE_CELLS
        if is_small_table and count <= max(_SMALL_TABLE_SIZES):
            return min(size for size in _SMALL_TABLE_SIZES if size >= count)
        return power_of_two(count)

    def _in_working_dtype(self, tree: T) -> T:
        """Return the leaves as NumPy arrays, with floats cast to the dtype of y on the device."""

        def cast(leaf: Array | float) -> np.ndarray:
            array = np.asarray(leaf)
            is_float = array.dtype.kind == "f"
            return array.astype(self.source.rows.y.dtype) if is_float else array

        return jax.tree.map(cast, tree)
