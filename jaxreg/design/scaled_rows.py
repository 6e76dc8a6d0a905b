"""Rows in JAX, in standardized coordinates, read as a sum over blocks of bounded size.

`ScaledRows` is the `Rows` (see `protocol.py`) of the compiled solvers, and a `DeviceDesign` wraps
one. It holds the data in one of three forms, which trade memory for speed:

1. Z itself, so that a pass only reads it. `held` makes this form if the device has room.
2. X and its scaling. Each block is cast and standardized as it is read.
3. The same, with a list of the columns in use, if there is no room to copy even those.

`sum_blocks` is the pass over the rows: each device loops over its own blocks, and then the devices
add their sums.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.design.block import Block
from jaxreg.design.device import DeviceMatrix, DeviceRows, on_each_device
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.loops import zeros_like_result
from jaxreg.linalg.programs import has_room, kernel, on_cpu, room_for

T = TypeVar("T")
Count = TypeVar("Count", int, jax.Array)

# A pass holds about this many arrays of a block's size, such as eta, the loss and its derivative.
_TEMPORARIES = 4
# A block has at least this many rows, however tight memory is. The value is a tuning choice.
_MIN_BLOCK_ROWS = 32
# On a CPU, a block is quickest if it has about this many numbers, which then stay in the cache.
_NUMBERS_IN_CACHE = 2**16
# But a product needs this many rows to run at full speed there.
_FULL_SPEED_ROWS = 2048
# When only the rows with weight are read, the last block is partly padding. To limit that waste,
# blocks are short enough that all the rows would fill this many, down to `_MIN_BLOCK_ROWS`.
_MIN_GATHERED_BLOCKS = 16

# In a row of weight 0, a value is junk if it is above this power of the largest float. A product of
# up to three smaller values cannot overflow, so a weight of 0 still turns it into 0.
_JUNK_POWER = 1 / 3


@kernel()
def _take_columns(x: Array, columns: Array) -> Array:
    return x[:, columns]


@kernel()
def _standardized(rows: DeviceRows, scaling: Standardization) -> DeviceRows:
    """Return the rows with Z in place of X, with y centred, and with the weights rescaled.

    In rows of weight 0, NaN and huge values become 0, since they would spoil any sum. Ordinary
    values stay, because a derivative with respect to the weights needs them.
    """
    # The weights may have a column for each fit of a batch.
    has_weight = (rows.weights != 0).reshape(len(rows.y), -1).any(1, keepdims=True)
    junk_above = float(jnp.finfo(rows.y.dtype).max) ** _JUNK_POWER

    def without_junk(a: Array) -> Array:
        return jnp.where(has_weight | (jnp.abs(a) < junk_above), a, 0)

    x = without_junk(rows.x.astype(rows.y.dtype))
    z = (x - scaling.centre) * scaling.inv_scale[1:]
    # Put the intercept's column in front. It holds 1, or 0 if the model has no intercept.
    intercept_value = scaling.inv_scale[0].astype(z.dtype)
    z = jax.lax.pad(z, intercept_value, [(0, 0, 0), (1, 0, 0)])

    return rows._replace(
        x=z,
        y=without_junk(rows.y) - scaling.y_centre,
        weights=rows.weights / scaling.weight,
        offset=jax.tree.map(without_junk, rows.offset),
    )


class ScaledRows(NamedTuple):
    """A `Rows` that JAX holds. `protocol.py` documents the methods of that interface."""

    rows: DeviceRows
    scaling: Standardization | None  # None if rows.x is already Z, with its column of ones
    columns: Array | None = None  # the columns of rows.x that are in use, or None for all

    @property
    def shape(self) -> tuple[int, int]:
        """Return the shape of X, without the intercept's column or columns that are not in use."""
        m, stored_columns = self.rows.shape
        if self.columns is not None:
            return m, len(self.columns)
        if self.scaling is None:
            return m, stored_columns - 1
        return m, stored_columns

    def _has_room_to_copy(self, n_columns: int) -> bool:
        """Return whether each device can hold its part of x, and a copy of this many columns."""
        x = self.rows.x
        stored_bytes = x.size * x.dtype.itemsize
        copy_bytes = len(x) * n_columns * self.rows.y.dtype.itemsize
        return has_room((stored_bytes + copy_bytes) / self.rows.layout.devices)

    def held(self) -> "ScaledRows":
        """Return the rows with Z stored as one array, if there is room. Many passes repay that."""
        if self.scaling is None or not self._has_room_to_copy(self.shape[1]):
            return self
        return ScaledRows(self._standardized_rows(), scaling=None)

    def take(self, columns: np.ndarray) -> "ScaledRows":
        """Return the same rows, with only the intercept's column and these columns of X."""
        rows = self.rows
        z_columns = np.append(0, columns + 1)
        if self.scaling is None:
            return ScaledRows(rows._replace(x=_take_columns(rows.x, z_columns)), scaling=None)

        scaling = self.scaling._replace(
            centre=self.scaling.centre[columns], inv_scale=self.scaling.inv_scale[z_columns]
        )
        stored_columns = columns if self.columns is None else self.columns[columns]
        if not self._has_room_to_copy(len(stored_columns)):
            return ScaledRows(rows, scaling, columns=stored_columns)
        return ScaledRows(rows._replace(x=_take_columns(rows.x, stored_columns)), scaling)

    def _standardized_rows(self) -> DeviceRows:
        rows = self.rows
        if self.columns is not None:
            rows = rows._replace(x=_take_columns(rows.x, self.columns))
        return rows if self.scaling is None else _standardized(rows, self.scaling)

    def as_block(self) -> Block:
        """Return all the rows as one standardized block."""
        rows = self._standardized_rows()
        return Block(X=DeviceMatrix(rows.x), y=rows.y, weights=rows.weights, offset=rows.offset)

    def sum(self, function: Callable[..., T], *args: object, outputs: int) -> T:
        return sum_blocks(function, self, *args, outputs=outputs)

    def resident_blocks(self, outputs: int, rough: bool = False) -> list[Block] | None:
        z_is_on_one_device = self.scaling is None and self.rows.layout.mesh is None
        outputs_fit = self.shape[0] <= room_for(outputs, self.rows.y.dtype)
        return [self.as_block()] if z_is_on_one_device and outputs_fit else None

    def gram_temporaries(self, columns: int) -> int:
        return columns

    def bucket(self, count: int) -> int:
        return count

    def block_size(self, outputs: int) -> int:
        """Return how many rows to read at once, for work that holds `outputs` numbers for each."""
        if self.rows.layout.whole:
            return self.shape[0]

        # Standardizing a block as it is read makes a temporary copy of its part of X.
        copied_columns = 0 if self.scaling is None else self.rows.shape[1]
        numbers_per_row = max(outputs, copied_columns)
        rows_in_memory = room_for(_TEMPORARIES * numbers_per_row, self.rows.y.dtype)
        rows_in_memory = max(rows_in_memory, _MIN_BLOCK_ROWS)
        if not on_cpu():
            return rows_in_memory

        quickest_rows = max(_NUMBERS_IN_CACHE // numbers_per_row, _FULL_SPEED_ROWS)
        return min(rows_in_memory, quickest_rows)


@kernel("function", "outputs", "few")
def sum_blocks(
    function: Callable[..., T], source: ScaledRows, *args: object, outputs: int, few: bool = False
) -> T:
    """Return the sum of `function(block, *args)` over the blocks of every device.

    Args:
        function: Rows of weight 0 must add nothing to its result, because blocks are filled up to
            one size with such rows.
        source: The rows.
        args: Further arguments of the function, which are the same for every block.
        outputs: How many temporary numbers the function holds for each row.
        few: Whether few rows have weight, as in a held-out fold. Only those are then read.
    """

    def sum_local_rows(
        rows: DeviceRows, scaling: Standardization | None, columns: Array | None, *args: object
    ) -> T:
        def of_block(part: DeviceRows) -> T:
            block = ScaledRows(part, scaling, columns).as_block()
            return function(block, *args)

        sum_rows = _sum_rows_with_weight if few else _sum_all_rows
        return sum_rows(of_block, rows, source.block_size(outputs))

    return on_each_device(
        sum_local_rows, source.rows, jax.lax.psum, source.scaling, source.columns, *args
    )


def _sum_all_rows(function: Callable[[DeviceRows], T], rows: DeviceRows, max_size: int) -> T:
    """Return the sum of the function over consecutive blocks of one size, at most `max_size`."""
    m = rows.shape[0]
    n_blocks = _ceil_divide(m, max_size)
    if n_blocks == 1:
        return function(rows)
    size = _ceil_divide(m, n_blocks)

    def of_block(i: Array) -> T:
        # The last block steps back to keep its size, and gives no weight to the rows it repeats.
        start = jnp.minimum(i * size, m - size)
        part = rows.pick(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size))
        is_new = start + jnp.arange(size) >= i * size
        # The transposes let the mask broadcast if the weights have a column for each fit.
        weights = jnp.where(is_new, part.weights.T, 0).T
        return function(part._replace(weights=weights))

    return _sum_in_loop(of_block, n_blocks)


def _sum_rows_with_weight(
    function: Callable[[DeviceRows], T], rows: DeviceRows, max_size: int
) -> T:
    """Return the sum of the function over blocks gathered from the rows of nonzero weight."""
    m = rows.shape[0]
    n_weighted = jnp.count_nonzero(rows.weights)
    size = min(max_size, max(m // _MIN_GATHERED_BLOCKS, _MIN_BLOCK_ROWS))
    # A compiled array needs a fixed length, so the indices are padded beyond the last block.
    [weighted_rows] = jnp.nonzero(rows.weights, size=m + size)

    def of_block(i: Array) -> T:
        positions = i * size + jnp.arange(size)
        part = rows.pick(lambda a: a[weighted_rows[positions]])
        weights = jnp.where(positions < n_weighted, part.weights, 0)
        return function(part._replace(weights=weights))

    return _sum_in_loop(of_block, _ceil_divide(n_weighted, size))


def _sum_in_loop(term: Callable[[Array], T], count: int | Array) -> T:
    """Return term(0) + ... + term(count - 1) by a compiled loop. The terms may be pytrees."""

    def add_term(i: Array, total: T) -> T:
        return jax.tree.map(jnp.add, total, term(i))

    zero = zeros_like_result(lambda: term(jnp.int32(0)))
    return jax.lax.fori_loop(0, count, add_term, zero)


def _ceil_divide(a: Count, b: int) -> Count:
    """Return a / b rounded up. Unlike `math.ceil`, this works on traced and symbolic integers."""
    return -(-a // b)
