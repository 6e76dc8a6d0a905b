"""Rows held by JAX, on one device or spread over a mesh."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxreg.linalg.arrays import Array

T = TypeVar("T")


@jax.tree_util.register_static
@dataclass(frozen=True)
class RowSplit:
    """The one-axis mesh that rows are spread over, if any."""

    mesh: Mesh | AbstractMesh | None = None
    whole: bool = False  # the rows cannot be split into blocks

    @property
    def devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @classmethod
    def of(cls, X: Array) -> "RowSplit":
        sharding = jax.typeof(X).sharding
        mesh = sharding.mesh
        if len(mesh.axis_names) != 1 or mesh.size == 1 or len(X) % mesh.size:
            return cls()
        # An Auto axis hides the array's layout while tracing; splitting rows is right for any.
        split = mesh.axis_types[0] == AxisType.Auto or sharding.spec[0] is not None
        return cls(mesh if split else None)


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
    function: Callable[..., T], rows: DeviceRows, reduce: Callable[[T, str], T], *args: object
) -> T:
    """`function(local rows, *args)` on every device, combined by the collective `reduce`."""
    mesh = rows.layout.mesh
    if mesh is None:
        return function(rows, *args)
    axis = mesh.axis_names[0]
    split, whole, rows = PartitionSpec(axis), PartitionSpec(), rows._replace(layout=RowSplit())
    if mesh.axis_types[0] == AxisType.Explicit:
        rows = jax.sharding.reshard(rows, NamedSharding(mesh, split))

    def local(rows: DeviceRows, args: tuple[object, ...]) -> T:
        return reduce(function(rows, *args), axis)

    mapped = jax.shard_map(
        local, mesh=mesh, in_specs=(split, whole), out_specs=whole, check_vma=False
    )
    return mapped(rows, args)
