"""Rows held by JAX, on one device or spread over a mesh of devices.

`DeviceRows` holds the data as the user gave them, and its `RowSplit` says which devices share them.
`on_each_device` runs a function on each device's rows and combines the results. `DeviceMatrix` does
the products for one standardized block. `scaled_rows.py` puts these together into sums over blocks.

`linalg/meshes.py` explains the kinds of mesh axis: Auto, Explicit and Manual.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.meshes import Axes, first_axis_split
from jaxreg.linalg.products import matmul

T = TypeVar("T")


@jax.tree_util.register_static
@dataclass(frozen=True)
class RowSplit:
    """How the rows are spread over devices. The default is that all lie on one device."""

    mesh: Mesh | AbstractMesh | None = None
    whole: bool = False  # whether the rows must stay in one block, as for Cox's risk sets
    unused_axes: Axes = ()  # the axes of the mesh that do not split the rows

    @property
    def axes(self) -> Axes:
        """Return the axes of the mesh that split the rows."""
        if self.mesh is None:
            return ()
        return tuple(name for name in self.mesh.axis_names if name not in self.unused_axes)

    @property
    def devices(self) -> int:
        """Return the number of parts into which the rows are split."""
        if self.mesh is None:
            return 1
        return math.prod(self.mesh.shape[name] for name in self.axes)

    @classmethod
    def of(cls, X: Array) -> "RowSplit":
        """Return the split that suits the mesh and the sharding in the type of X."""
        mesh = jax.typeof(X).sharding.mesh
        if mesh.manual_axes:
            # The caller is inside `shard_map`, and XLA rejects the derivative of a nested one.
            # XLA itself can spread products over the other axes, if the rows stay in one block.
            return cls(whole=not mesh.are_all_axes_manual)

        row_axes = first_axis_split(X) or _auto_axes_dividing(mesh, len(X))
        unused_axes = tuple(name for name in mesh.axis_names if name not in row_axes)
        split = cls(mesh, unused_axes=unused_axes)
        return split if split.devices > 1 else cls()


def _auto_axes_dividing(mesh: AbstractMesh, n_rows: int) -> Axes:
    """Return Auto axes that together split the rows evenly.

    A type does not show how X is sharded over Auto axes. This choice works for any sharding.
    """
    axes = []
    rows_per_part = n_rows
    for name in mesh.auto_axes:
        if rows_per_part % mesh.shape[name] == 0:
            axes.append(name)
            rows_per_part //= mesh.shape[name]
    return tuple(axes)


class DeviceRows(NamedTuple):
    """The data of a fit, as a pytree in which the first axis of every array runs over the rows."""

    x: Array  # (m, n), of any dtype. Arithmetic is done in the dtype of y.
    y: Array  # (m, targets or classes)
    weights: Array  # (m,)
    offset: Array | None  # (m, 1), or the shape of y
    layout: RowSplit = RowSplit()

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.x.shape[1]

    def pick(self, select: Callable[[Array], Array]) -> "DeviceRows":
        """Return the rows that `select` takes from each array, treated as lying on one device."""
        return jax.tree.map(select, self._replace(layout=RowSplit()))

    def net_of_offset(self) -> "DeviceRows":
        """Return the rows with the offset moved into y, for a loss that depends only on eta - y."""
        if self.offset is None:
            return self
        return self._replace(y=self.y - self.offset, offset=None)


def on_each_device(
    function: Callable[..., T], rows: DeviceRows, reduce: Callable[[T, Axes], T], *args: object
) -> T:
    """Run `function(local_rows, *args)` on every device, and return the combined result.

    `reduce` is a collective such as `jax.lax.psum`. Every device gets the whole of `args`.
    """
    layout = rows.layout
    if layout.mesh is None:
        return function(rows, *args)

    def compute_and_reduce(local_rows: DeviceRows, args: tuple[object, ...]) -> T:
        return reduce(function(local_rows, *args), layout.axes)

    current_mesh = jax.sharding.get_abstract_mesh()
    mesh = layout.mesh if current_mesh.empty else current_mesh
    by_rows = PartitionSpec(layout.axes)
    if mesh.explicit_axes:
        # This happens only outside a `kernel`, which would have turned those axes to Auto.
        rows = jax.sharding.reshard(rows, NamedSharding(mesh, by_rows))

    mapped = jax.shard_map(
        compute_and_reduce,
        mesh=mesh,
        axis_names=frozenset(layout.axes),
        in_specs=(by_rows, PartitionSpec()),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    return mapped(rows._replace(layout=RowSplit()), args)


class DeviceMatrix(NamedTuple):
    """A `Matrix` that stores Z as a JAX array. `block.py` documents the methods.

    Each product is arranged so that the rows lie on the last axis of its left factor or of its
    result. That is XLA's fast form on a CPU.
    """

    z: Array  # (m, n + 1)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.z), self.z.shape[1] - 1

    def take(self, columns: np.ndarray) -> "DeviceMatrix":
        return DeviceMatrix(self.z[:, np.append(0, columns + 1)])

    def explicit(self) -> Array:
        return self.z

    def matvec(self, theta: Array) -> Array:
        return matmul(theta, self.z.T).T

    def rmatvec(self, s: Array) -> Array:
        return matmul(s.T, self.z)

    def gram(self, h: Array) -> Array:
        return self.rmatvec(self.z * h[:, None])

    def grams(self, h: Array) -> Array:
        return jax.vmap(self.gram, in_axes=1)(h)

    def gram_diagonal(self, h: Array) -> Array:
        return matmul(h.T, self.z**2)

    def class_gram(self, h: Array, coupling: Array | None, entries: Array | None) -> Array:
        """Compute both formulas for every pair of entries, and keep the one that applies."""
        width = self.z.shape[1]
        n_classes = h.shape[1]
        if n_classes == 1:
            z = self.z if entries is None else self.z[:, entries]
            return DeviceMatrix(z).gram(h[:, 0])

        # Each entry of theta belongs to one class and one column of Z.
        if entries is None:
            entries = np.arange(n_classes * width)
        classes = entries // width
        z = self.z[:, entries % width]

        # Without coupling, a single row of zeros gives the zero blocks at little cost.
        coupled = 0 * z[:1] if coupling is None else z * coupling[:, classes]
        within_class = matmul((z * h[:, classes]).T, z)
        between_classes = -matmul(coupled.T, coupled)
        same_class = classes[:, None] == classes
        return jnp.where(same_class, within_class, between_classes)
