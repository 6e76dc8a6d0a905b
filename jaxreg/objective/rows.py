"""The data, and the one way that solvers read it: as a sum over blocks of rows.

Solvers ask data only for `shape` and `sums`, so rows that stay on the host can stand in for `Rows`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxreg.objective.matrix import Dense
from jaxreg.objective.numerics import SQUARE_LIMIT, Array, kernel, on_cpu

# A function of a block of rows, followed by its other arguments.
Job = tuple[Any, ...]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """The one-axis mesh that rows are spread over, if any."""

    mesh: Any = None

    @classmethod
    def of(cls, X: Array) -> "Layout":
        sharding = jax.typeof(X).sharding
        mesh = sharding.mesh
        if len(mesh.axis_names) != 1 or mesh.size == 1 or len(X) % mesh.size:
            return cls()
        # An Auto axis hides the array's layout while tracing; splitting rows is right for any.
        split = mesh.axis_types[0] == AxisType.Auto or sharding.spec[0] is not None
        return cls(mesh if split else None)


class Rows(NamedTuple):
    X: Any  # Dense or Sparse
    y: Array  # (m, targets or classes)
    weights: Array  # (m,)
    offset: Array | None  # (m, 1) or the shape of y
    layout: Layout = Layout()

    @property
    def shape(self) -> tuple[int, int]:
        return self.X.shape

    def sums(self, *jobs: Job) -> list[Any]:
        """Each job's result summed over all blocks."""
        return [total(function, self, *args) for function, *args in jobs]

    def pick(self, select: Callable[[Array], Array]) -> "Rows":
        """Some of the rows of a dense matrix."""
        rest = jax.tree.map(select, (self.y, self.weights, self.offset))
        return Rows(self.X._replace(x=select(self.X.x)), *rest)

    def tidy(self) -> "Rows":
        """Zero the junk in rows of weight 0. Sane values stay, for derivatives in the weights."""
        used, sane = (self.weights != 0)[:, None], float(jnp.finfo(self.y.dtype).max) ** (1 / 3)

        def clean(a: Array) -> Array:
            return jnp.where(used | (abs(a) < sane), a, 0)

        X = self.X._replace(x=clean(self.X.x)) if isinstance(self.X, Dense) else self.X
        y, offset = jax.tree.map(clean, (self.y, self.offset))
        return Rows(X, y, self.weights, offset)


def on_each_device(function: Callable[..., Any], rows: Rows, reduce: Any, *args: Any) -> Any:
    """`function(local rows, *args)` on every device, combined by the collective `reduce`."""
    mesh = rows.layout.mesh
    if mesh is None:
        return function(rows, *args)
    axis = mesh.axis_names[0]
    split, arrays = PartitionSpec(axis), (rows.X.x, rows.y, rows.weights, rows.offset)
    if mesh.axis_types[0] == AxisType.Explicit:
        arrays = jax.sharding.reshard(arrays, NamedSharding(mesh, split))

    def local(arrays: Any, one: Array, args: Any) -> Any:
        return reduce(function(Rows(Dense(arrays[0], one), *arrays[1:]), *args), axis)

    whole = PartitionSpec()
    return jax.shard_map(
        local, mesh=mesh, in_specs=(split, whole, whole), out_specs=whole, check_vma=False
    )(arrays, jnp.asarray(rows.X.one, rows.y.dtype), args)


def block_rows(n: int) -> int:
    """Blocks stay in a CPU's cache, and are large enough to fill a GPU."""
    if not on_cpu():
        return max(2**27 // max(n, 512), 64)
    return min(max(2**20 // (n + 1), 2048 if n <= SQUARE_LIMIT else 32), 4096)


@kernel("function")
def total(function: Callable[..., Any], rows: Rows, *args: Any) -> Any:
    """The sum of `function(block, *args)`, which must be linear in the block's weights."""

    def local(rows: Rows, *args: Any) -> Any:
        m, n = rows.shape
        count = -(-m // block_rows(n))
        if count == 1 or not isinstance(rows.X, Dense):
            return function(rows.tidy(), *args)
        size = -(-m // count)

        def one(i: Array) -> Any:
            # The last block steps back to keep its size, and gives repeated rows no weight.
            start = jnp.minimum(i * size, m - size)
            block = rows.pick(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size))
            weights = jnp.where(start + jnp.arange(size) >= i * size, block.weights, 0)
            return function(block._replace(weights=weights).tidy(), *args)

        zero = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(one, 0))
        return jax.lax.fori_loop(0, count, lambda i, s: jax.tree.map(jnp.add, s, one(i)), zero)

    return on_each_device(local, rows, jax.lax.psum, *args)


def weighted(weights: Array, values: Array) -> Array:
    """weights * values by row, where weight 0 also silences an overflow."""
    weights = weights.reshape(-1, *(1,) * (values.ndim - 1))
    return jnp.where((weights != 0) | jnp.isfinite(values), weights * values, 0)
