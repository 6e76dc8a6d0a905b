"""Device rows as the path driver sees them: only the products run in JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar

import jax
import numpy as np

from jaxreg.design.block import Block
from jaxreg.design.device import DeviceRows
from jaxreg.design.device_moments import device_moments
from jaxreg.design.moments import Moments
from jaxreg.design.protocol import Sums, added
from jaxreg.design.scaled_rows import ScaledRows
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import Array, fetched

T = TypeVar("T")

# With up to so many cells in X, a program takes longer to compile than all its runs take, however
# much of it is padding. Such a table pads its batches to these few sizes.
_SMALL_TABLE = 2**15
_COARSE_SIZES = (1, 64, 256)


def power_of_two(count: int) -> int:
    """Sizes come from a short list, so that few programs are compiled."""
    return 1 if count == 1 else max(1 << (count - 1).bit_length(), 16)


@dataclass(frozen=True)
class DeviceDesign:
    """A `Design` on one device or a mesh."""

    source: ScaledRows  # with no scaling and X as it was given, until it is `standardized`

    @classmethod
    def of(cls, rows: DeviceRows) -> Self:
        return cls(ScaledRows(rows, scaling=None))

    def moments(self, with_gram: bool, with_magnitudes: bool = False, few: bool = False) -> Moments:
        """If `few` rows have weight, only those are read."""
        moments = fetched(device_moments(self.source.rows, with_gram, with_magnitudes, few))
        return jax.tree.map(lambda a: np.asarray(a, np.float64)[()], moments)

    def standardized(self, scaling: Standardization) -> Self:
        return type(self)(ScaledRows(self.source.rows, self._in_dtype(scaling)).held())

    def take(self, columns: np.ndarray) -> Self:
        return type(self)(self.source.take(columns))

    def for_fits(self, factors: np.ndarray) -> Self:
        """The host multiplies, which saves a program. The product is no larger to send."""
        rows = self.source.rows
        weights = jax.device_put((fetched(rows.weights) * self._in_dtype(factors)).T)
        return type(self)(self.source._replace(rows=rows._replace(weights=weights)))

    @property
    def block(self) -> Block:
        return self.source.as_block()

    def sum(self, function: Callable[..., Sums], *args: object, outputs: int) -> Sums:
        return added([fetched(self.source.sum(function, *self._in_dtype(args), outputs=outputs))])

    def blocks_at_hand(self, outputs: int, rough: bool = False) -> None:
        return None

    def held_for_grams(self, columns: int) -> int:
        return columns

    def bucket(self, count: int) -> int:
        if self.source.rows.x.size <= _SMALL_TABLE and count <= max(_COARSE_SIZES):
            return min(size for size in _COARSE_SIZES if size >= count)
        return power_of_two(count)

    def _in_dtype(self, tree: T) -> T:
        def cast(leaf: Array | float) -> np.ndarray:
            array = np.asarray(leaf)
            return array.astype(self.source.rows.y.dtype) if array.dtype.kind == "f" else array

        return jax.tree.map(cast, tree)
