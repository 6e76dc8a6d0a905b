"""Rows held by JAX, on one device or spread over a mesh, and read as a sum over blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxreg.design.block import Block
from jaxreg.design.moments import Moments, block_moments, sample_pivot
from jaxreg.linalg.arrays import SQUARE_LIMIT, Array
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import kernel, on_cpu

T = TypeVar("T")


class DeviceMatrix(NamedTuple):
    """A `Matrix` on a JAX array. XLA fuses the centring and scaling of each block."""

    x: Array  # (m, n)
    one: Array | float = 1.0  # what the intercept's column holds

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.x.shape[1]

    def scaled(self, centre: Array, inv_scale: Array) -> "DeviceMatrix":
        return DeviceMatrix((self.x - centre) * inv_scale[1:], inv_scale[0])

    def matvec(self, theta: Array) -> Array:
        return matmul(self.x, theta[:, 1:].T) + self.one * theta[:, 0]

    def rmatvec(self, s: Array) -> Array:
        return jnp.concatenate([self.one * s.sum(0)[:, None], matmul(s.T, self.x)], axis=1)

    def gram(self, h: Array) -> Array:
        edge = self.one * self.rmatvec(h[:, None])[0]
        body = matmul((self.x * h[:, None]).T, self.x)
        return jnp.block([[edge[None, :]], [edge[1:, None], body]])

    def grams(self, h: Array) -> Array:
        return jax.vmap(self.gram, 1)(h)

    def gram_diagonal(self, h: Array) -> Array:
        return DeviceMatrix(self.x**2, self.one**2).rmatvec(h)

    def class_gram(self, h: Array, coupling: Array, classes: Array, columns: Array) -> Array:
        z = jnp.pad(self.x, ((0, 0), (1, 0)), constant_values=self.one)[:, columns]
        within = matmul((z * h[:, classes]).T, z)
        if h.shape[1] == 1:
            return within
        coupled = z * coupling[:, classes]
        return jnp.where(classes[:, None] == classes, within, -matmul(coupled.T, coupled))


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """The one-axis mesh that rows are spread over, if any."""

    mesh: Mesh | AbstractMesh | None = None

    @classmethod
    def of(cls, X: Array) -> "Layout":
        sharding = jax.typeof(X).sharding
        mesh = sharding.mesh
        if len(mesh.axis_names) != 1 or mesh.size == 1 or len(X) % mesh.size:
            return cls()
        # An Auto axis hides the array's layout while tracing; splitting rows is right for any.
        split = mesh.axis_types[0] == AxisType.Auto or sharding.spec[0] is not None
        return cls(mesh if split else None)


class DeviceRows(NamedTuple):
    x: Array  # (m, n)
    y: Array  # (m, targets or classes)
    weights: Array  # (m,)
    offset: Array | None  # (m, 1), or the shape of y
    layout: Layout = Layout()

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.x.shape[1]

    def pick(self, select: Callable[[Array], Array]) -> "DeviceRows":
        """Some of the rows, on one device."""
        return jax.tree.map(select, self._replace(layout=Layout()))

    def net_of_offset(self) -> "DeviceRows":
        """The same problem with no offset, for a loss that depends on eta - y alone."""
        return self if self.offset is None else self._replace(y=self.y - self.offset, offset=None)

    def as_block(self) -> Block:
        """Junk in rows of weight 0 becomes 0. Sane values stay, for derivatives in the weights."""
        used, sane = (self.weights != 0)[:, None], float(jnp.finfo(self.y.dtype).max) ** (1 / 3)
        x, y, offset = jax.tree.map(
            lambda a: jnp.where(used | (abs(a) < sane), a, 0), (self.x, self.y, self.offset)
        )
        return Block(X=DeviceMatrix(x), y=y, weights=self.weights, offset=offset)


def on_each_device(
    function: Callable[..., T], rows: DeviceRows, reduce: Callable[[T, str], T], *args: object
) -> T:
    """`function(local rows, *args)` on every device, combined by the collective `reduce`."""
    mesh = rows.layout.mesh
    if mesh is None:
        return function(rows, *args)
    axis = mesh.axis_names[0]
    split, whole, rows = PartitionSpec(axis), PartitionSpec(), rows._replace(layout=Layout())
    if mesh.axis_types[0] == AxisType.Explicit:
        rows = jax.sharding.reshard(rows, NamedSharding(mesh, split))

    def local(rows: DeviceRows, args: tuple[object, ...]) -> T:
        return reduce(function(rows, *args), axis)

    mapped = jax.shard_map(
        local, mesh=mesh, in_specs=(split, whole), out_specs=whole, check_vma=False
    )
    return mapped(rows, args)


def block_rows(n: int) -> int:
    """Blocks stay in a CPU's cache, and are large enough to fill a GPU."""
    if not on_cpu():
        return max(2**27 // max(n, 512), 64)
    return min(max(2**20 // (n + 1), 2048 if n <= SQUARE_LIMIT else 32), 4096)


@kernel("function", "most_rows")
def sum_blocks(
    function: Callable[..., T], rows: DeviceRows, *args: object, most_rows: int | None = None
) -> T:
    """The sum of `function(block, *args)`, which must be linear in the block's weights."""

    def local(rows: DeviceRows, *args: object) -> T:
        m, n = rows.shape
        count = -(-m // min(block_rows(n), most_rows or m))
        if count == 1:
            return function(rows.as_block(), *args)
        size = -(-m // count)

        def one(i: Array | int) -> T:
            # The last block steps back to keep its size, and gives repeated rows no weight.
            start = jnp.minimum(i * size, m - size)
            part = rows.pick(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size))
            weights = jnp.where(start + jnp.arange(size) >= i * size, part.weights, 0)
            return function(part._replace(weights=weights).as_block(), *args)

        zero = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(one, 0))
        return jax.lax.fori_loop(0, count, lambda i, s: jax.tree.map(jnp.add, s, one(i)), zero)

    return on_each_device(local, rows, jax.lax.psum, *args)


def _local_pivot(rows: DeviceRows) -> Array:
    pivot = jnp.concatenate([sample_pivot(a, rows.weights) for a in (rows.x, rows.y)])
    return jnp.where(rows.weights.max() > 0, pivot, -jnp.inf)


@kernel("with_gram")
def device_moments(rows: DeviceRows, with_gram: bool) -> Moments:
    """One pass. Without `with_gram`, only means and variances are kept."""
    pivot = on_each_device(_local_pivot, jax.lax.stop_gradient(rows), jax.lax.pmax)
    n = rows.shape[1]

    def about_pivot(block: Block, pivot: Array) -> Moments:
        centred = block.X.scaled(pivot[:n], jnp.ones(n + 1, pivot.dtype))
        return block_moments(block._replace(X=centred), pivot, with_gram)

    return sum_blocks(about_pivot, rows, pivot)._replace(pivot=pivot)
