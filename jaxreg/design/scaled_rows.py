"""Device rows in standardized coordinates, read as a sum over blocks of bounded size."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.design.block import Block
from jaxreg.design.device import DeviceRows, on_each_device
from jaxreg.design.device_matrix import DeviceMatrix
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.loops import zeros_like_result
from jaxreg.linalg.programs import has_room, kernel, on_cpu, room_for

T = TypeVar("T")

# A pass holds about so many arrays of a block's size, such as eta, the loss and its slope.
_TEMPORARIES = 4
_LEAST_ROWS = 32
# On a CPU a block is quickest with so many numbers, but a product needs so many rows.
_IN_CACHE, _FULL_SPEED_ROWS = 2**16, 2048


@kernel()
def _columns(x: Array, columns: Array) -> Array:
    return x[:, columns]


@kernel()
def _standardized(rows: DeviceRows, scaling: Standardization) -> DeviceRows:
    """Junk in rows of weight 0 becomes 0. Sane values stay, for derivatives in the weights."""
    used = (rows.weights != 0).reshape(len(rows.y), -1).any(1, keepdims=True)
    sane = float(jnp.finfo(rows.y.dtype).max) ** (1 / 3)

    def cleaned(a: Array) -> Array:
        return jnp.where(used | (jnp.abs(a) < sane), a, 0)

    x = cleaned(rows.x.astype(rows.y.dtype))
    z = (x - scaling.centre) * scaling.inv_scale[1:]
    return rows._replace(
        x=jax.lax.pad(z, scaling.inv_scale[0].astype(z.dtype), [(0, 0, 0), (1, 0, 0)]),
        y=cleaned(rows.y) - scaling.y_centre,
        weights=rows.weights / scaling.weight,
        offset=jax.tree.map(cleaned, rows.offset),
    )


class ScaledRows(NamedTuple):
    """`Rows`. Each block is cast to y's dtype and standardized when read, or all are by `held`."""

    rows: DeviceRows
    scaling: Standardization | None  # None once rows.x is Z, with its column of ones
    columns: Array | None = None  # those of rows.x in use, where there is no room to copy them

    @property
    def shape(self) -> tuple[int, int]:
        """That of X."""
        m, n = self.rows.shape
        return m, n - (self.scaling is None) if self.columns is None else len(self.columns)

    def _can_copy(self, columns: int) -> bool:
        x, y = self.rows.x, self.rows.y
        size = x.size * x.dtype.itemsize + len(x) * columns * y.dtype.itemsize
        return has_room(size / self.rows.layout.devices)

    def held(self) -> "ScaledRows":
        """Z as one array, which repays its memory when there are many passes, if there is room."""
        if self.scaling is None or not self._can_copy(self.shape[1]):
            return self
        return ScaledRows(self._standardized_rows(), scaling=None)

    def take(self, columns: np.ndarray) -> "ScaledRows":
        """The intercept's column, and these columns of X."""
        (rows, scaling, in_use), kept = self, np.append(0, columns + 1)
        if scaling is None:
            return ScaledRows(rows._replace(x=_columns(rows.x, kept)), scaling=None)
        scaling = scaling._replace(
            centre=scaling.centre[columns], inv_scale=scaling.inv_scale[kept]
        )
        chosen = columns if in_use is None else in_use[columns]
        if not self._can_copy(len(chosen)):
            return ScaledRows(rows, scaling, columns=chosen)
        return ScaledRows(rows._replace(x=_columns(rows.x, chosen)), scaling)

    def _standardized_rows(self) -> DeviceRows:
        rows, scaling, columns = self
        rows = rows if columns is None else rows._replace(x=_columns(rows.x, columns))
        return rows if scaling is None else _standardized(rows, scaling)

    def as_block(self) -> Block:
        rows = self._standardized_rows()
        return Block(X=DeviceMatrix(rows.x), y=rows.y, weights=rows.weights, offset=rows.offset)

    def sum(self, function: Callable[..., T], *args: object, outputs: int) -> T:
        return sum_blocks(function, self, *args, outputs=outputs)

    def blocks_at_hand(self, outputs: int, rough: bool = False) -> list[Block] | None:
        whole = self.scaling is None and self.rows.layout.mesh is None
        small = self.shape[0] <= room_for(outputs, self.rows.y.dtype)
        return [self.as_block()] if whole and small else None

    def held_for_grams(self, columns: int) -> int:
        return columns

    def bucket(self, count: int) -> int:
        return count

    def block_size(self, outputs: int) -> int:
        """How many rows to read at once, for work that holds so many numbers for each."""
        if self.rows.layout.whole:
            return self.shape[0]
        outputs = max(outputs, 0 if self.scaling is None else self.rows.shape[1])
        most = max(room_for(_TEMPORARIES * outputs, self.rows.y.dtype), _LEAST_ROWS)
        return min(most, max(_IN_CACHE // outputs, _FULL_SPEED_ROWS)) if on_cpu() else most


def _every_row(function: Callable[[DeviceRows], T], rows: DeviceRows, most: int) -> T:
    m = rows.shape[0]
    count = -(-m // most)
    if count == 1:
        return function(rows)
    size = -(-m // count)

    def one(i: Array) -> T:
        # The last block steps back to keep its size, and gives repeated rows no weight.
        start = jnp.minimum(i * size, m - size)
        part = rows.pick(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size))
        fresh = start + jnp.arange(size) >= i * size
        return function(part._replace(weights=jnp.where(fresh, part.weights.T, 0).T))

    zero = zeros_like_result(lambda: one(jnp.int32(0)))
    return jax.lax.fori_loop(0, count, lambda i, s: jax.tree.map(jnp.add, s, one(i)), zero)


def _rows_with_weight(function: Callable[[DeviceRows], T], rows: DeviceRows, most: int) -> T:
    m, used = rows.shape[0], jnp.count_nonzero(rows.weights)
    size = min(most, max(m // 16, _LEAST_ROWS))  # the last block is partly wasted
    [order] = jnp.nonzero(rows.weights, size=m + size)

    def one(i: Array) -> T:
        place = i * size + jnp.arange(size)
        part = rows.pick(lambda a: a[order[place]])
        return function(part._replace(weights=jnp.where(place < used, part.weights, 0)))

    count, zero = -(-used // size), zeros_like_result(lambda: one(jnp.int32(0)))
    return jax.lax.fori_loop(0, count, lambda i, s: jax.tree.map(jnp.add, s, one(i)), zero)


@kernel("function", "outputs", "few")
def sum_blocks(
    function: Callable[..., T], source: ScaledRows, *args: object, outputs: int, few: bool = False
) -> T:
    """The sum of `function(block, *args)`, which must be linear in the block's weights.

    It holds `outputs` numbers for each row. If `few` rows have weight, only those are read.
    """

    def local(
        rows: DeviceRows, scaling: Standardization | None, columns: Array | None, *args: object
    ) -> T:
        def on_block(part: DeviceRows) -> T:
            return function(ScaledRows(part, scaling, columns).as_block(), *args)

        read = _rows_with_weight if few else _every_row
        return read(on_block, rows, source.block_size(outputs))

    return on_each_device(local, source.rows, jax.lax.psum, source.scaling, source.columns, *args)
