"""Checked batches as the `Design` that the plan asks for."""

from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxreg.design.device import DeviceRows, Layout
from jaxreg.design.host import HostDesign
from jaxreg.design.host_matrix import densified
from jaxreg.design.on_device import DeviceDesign, power_of_two
from jaxreg.design.protocol import Design
from jaxreg.design.stream import StreamDesign
from jaxreg.linalg.programs import note_shape, on_cpu
from jaxreg.objective.families import BaseFamily
from jaxreg.paths.plan import Plan
from jaxreg.paths.progress import listener
from jaxreg.workflows.data import cluster
from jaxreg.workflows.data.inputs import Batch, check_room
from jaxreg.workflows.data.sources import Source

# The numbers in a dense block of rows that is made for one use (16 MB).
_BLOCK = 2**21


def as_mesh(mesh: Mesh | None) -> Mesh | None:
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh) or len(mesh.axis_names) != 1:
        raise ValueError(
            "mesh must be a jax.sharding.Mesh with one axis, as from "
            "jax.make_mesh((jax.device_count(),), ('rows',))."
        )
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,))


def block_rows(numbers: int) -> int:
    """How many rows, each with so many numbers, make a block."""
    return max(_BLOCK // max(numbers, 64), 64)


def blocks(source: Source, size: int) -> Iterator[Batch]:
    """The rows that have weight, at most `size` at a time."""
    for batch in source.batches():
        rows = np.flatnonzero(batch.weights)
        for start in range(0, len(rows), size):
            listener.get()(0)
            part = slice(start, start + size)
            yield batch.pick(part if len(rows) == len(batch.y) else rows[part])


def _response(batch: Batch, family: BaseFamily) -> tuple[np.ndarray, np.ndarray | None]:
    """y and the offset. A loss of eta - y has its offset taken from y, once."""
    if family.shift_invariant and batch.offset is not None:
        return batch.y - batch.offset, None
    return batch.y, batch.offset


def on_host(batch: Batch, family: BaseFamily) -> HostDesign:
    y, offset = _response(batch, family)
    return HostDesign.of(batch.X, y, batch.weights, offset)


def _padded(a: np.ndarray, rows: int, fill: np.ndarray | float) -> np.ndarray:
    """A copy with rows added, aligned so that a CPU device takes it without another."""
    size = rows * a.itemsize * int(np.prod(a.shape[1:]))
    buffer = np.empty(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    out = buffer[start : start + size].view(a.dtype).reshape(rows, *a.shape[1:])
    out[: len(a)], out[len(a) :] = a, fill
    return out


def _put(a: np.ndarray, mesh: Mesh | None, rows: int, fill: np.ndarray | float = 0) -> jax.Array:
    """`a` with at least so many rows, of which every device holds equally many."""
    if mesh is None:
        return jax.device_put(_padded(a, rows, fill))
    devices = len(mesh.local_devices)
    rows = devices * max(cluster.gather(mesh, max(-(-rows // devices), 1)))
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names[0]))
    return jax.make_array_from_process_local_data(sharding, _padded(a, rows, fill))


def _on_device(batch: Batch, family: BaseFamily, mesh: Mesh | None, rows: int) -> DeviceDesign:
    """Rows that pad the batch have weight 0, and a valid y."""
    X, (y, offset) = densified(batch.X), _response(batch, family)
    if not on_cpu() and mesh is None:
        room = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        check_room(X.shape, X.itemsize, 1, room)
    note_shape((rows, X.shape[1], y.shape[1]))
    placed = DeviceRows(
        x=_put(X, mesh, rows),
        y=_put(y, mesh, rows, y[0] if len(y) else 1),
        weights=_put(batch.weights, mesh, rows),
        offset=None if offset is None else _put(offset, mesh, rows),
        layout=Layout(mesh),
    )
    return DeviceDesign(placed)


def place(source: Source, family: BaseFamily, plan: Plan, mesh: Mesh | None) -> Design:
    batch, size = source.resident, block_rows(plan.outline.columns)
    if batch is not None and not plan.streamed:
        host = plan.place == "host"
        return on_host(batch, family) if host else _on_device(batch, family, mesh, len(batch.y))
    if plan.place == "host":
        return StreamDesign(lambda: (on_host(b, family) for b in blocks(source, size)), int)
    size = min(size, plan.outline.rows or size)  # blocks of one size share their programs
    return StreamDesign(
        lambda: (_on_device(b, family, mesh, size) for b in blocks(source, size)), power_of_two
    )


def reweighted(design: Design, weights: np.ndarray, mesh: Mesh | None) -> Design:
    """A design that `place` made from rows in memory, with other weights on the same X."""
    if isinstance(design, DeviceDesign):
        return DeviceDesign(design.rows._replace(weights=_put(weights, mesh, len(weights))))
    assert isinstance(design, HostDesign)
    return design.reweighted(weights)
