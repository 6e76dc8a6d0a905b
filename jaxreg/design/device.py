"""Rows held by JAX, on one device or spread over a mesh."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.meshes import Axes, first_axis_split

T = TypeVar("T")


@jax.tree_util.register_static
@dataclass(frozen=True)
class RowSplit:
    """The mesh that rows are spread over, if any."""

    mesh: Mesh | AbstractMesh | None = None
    whole: bool = False  # the rows cannot be split into blocks
    unused: Axes = ()  # the axes of the mesh that do not split the rows

    @property
    def axes(self) -> Axes:
        names = () if self.mesh is None else self.mesh.axis_names
        return tuple(name for name in names if name not in self.unused)

    @property
    def devices(self) -> int:
        return 1 if self.mesh is None else math.prod(self.mesh.shape[name] for name in self.axes)

    @classmethod
    def of(cls, X: Array) -> "RowSplit":
        mesh = jax.typeof(X).sharding.mesh
        if mesh.manual_axes:
            # XLA rejects the derivative of one `shard_map` inside another. It can spread products
            # over the remaining axes by itself, if the rows stay in one block.
            return cls(whole=not mesh.are_all_axes_manual)
        axes = first_axis_split(X) or _dividing(mesh, len(X))
        split = cls(mesh, unused=tuple(name for name in mesh.axis_names if name not in axes))
        return split if split.devices > 1 else cls()


def _dividing(mesh: AbstractMesh, rows: int) -> Axes:
    """The Auto axes that split the rows evenly. They hide X's layout, and this suits any."""
    axes = []
    for name in mesh.auto_axes:
        if rows % mesh.shape[name] == 0:
            axes.append(name)
            rows //= mesh.shape[name]
    return tuple(axes)


class DeviceRows(NamedTuple):
    x: Array  # (m, n), of any dtype. Work is done in that of y.
    y: Array  # (m, targets or classes)
    weights: Array  # (m,)
    offset: Array | None  # (m, 1), or the shape of y
    layout: RowSplit = RowSplit()

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.x.shape[1]

    def pick(self, select: Callable[[Array], Array]) -> "DeviceRows":
        """Some of the rows, on one device."""
        return jax.tree.map(select, self._replace(layout=RowSplit()))

    def net_of_offset(self) -> "DeviceRows":
        """The same problem with no offset, for a loss that depends on eta - y alone."""
        return self if self.offset is None else self._replace(y=self.y - self.offset, offset=None)


def on_each_device(
    function: Callable[..., T], rows: DeviceRows, reduce: Callable[[T, Axes], T], *args: object
) -> T:
    """`function(local rows, *args)` on every device, combined by the collective `reduce`."""
    layout = rows.layout
    if layout.mesh is None:
        return function(rows, *args)

    def local(rows: DeviceRows, args: tuple[object, ...]) -> T:
        return reduce(function(rows, *args), layout.axes)

    current = jax.sharding.get_abstract_mesh()
    mesh = layout.mesh if current.empty else current
    split = PartitionSpec(layout.axes)
    if mesh.explicit_axes:  # only outside a `kernel`
        rows = jax.sharding.reshard(rows, NamedSharding(mesh, split))
    mapped = jax.shard_map(
        local,
        mesh=mesh,
        axis_names=frozenset(layout.axes),
        in_specs=(split, PartitionSpec()),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    return mapped(rows._replace(layout=RowSplit()), args)
