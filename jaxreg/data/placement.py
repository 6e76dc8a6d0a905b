"""Checked batches as the `Design` that the plan asks for."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxreg.data import cluster
from jaxreg.data.inputs import Batch, Features, is_sparse
from jaxreg.data.sources import Source
from jaxreg.design.block import Block
from jaxreg.design.device import DeviceRows, RowSplit
from jaxreg.design.device_sparse import DeviceSparseMatrix
from jaxreg.design.host import HostDesign
from jaxreg.design.host_matrix import densified
from jaxreg.design.moments import Moments
from jaxreg.design.on_device import DeviceDesign, power_of_two
from jaxreg.design.protocol import Design
from jaxreg.design.standardization import Standardization
from jaxreg.design.stream import StreamDesign
from jaxreg.design.views import MatrixView
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.programs import can_receive, has_room, room_for
from jaxreg.objective.families import BaseFamily
from jaxreg.paths.plan import Plan
from jaxreg.paths.regression import ExplicitRows

# The numbers in a dense block of rows that is made for one use (16 MB).
_BLOCK = 2**21
# Arrays of X's size that are held at once: while a fold fills its gaps, and to find the rows' span.
_COPIES_WITH_GAPS, _COPIES_FOR_SPAN = 4, 5
_BYTES_AN_ENTRY = 64  # of a sparse X: its value and place, padded, in X and in a working set


def as_mesh(mesh: Mesh | None, X: Features) -> Mesh | None:
    """The given mesh, or one of the devices that X is already spread over."""
    if mesh is None and isinstance(X, jax.Array) and len(X.devices()) > 1:
        return Mesh(sorted(X.devices(), key=lambda device: device.id), ("rows",))
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh) or len(mesh.axis_names) != 1:
        raise ValueError(
            "mesh must be a jax.sharding.Mesh with one axis, as from "
            "jax.make_mesh((jax.device_count(),), ('rows',))."
        )
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,))


def readable(X: Features, mesh: Mesh | None) -> Features:
    """A device array with axes that XLA lays out itself, so that any rows can be picked from it."""
    if not isinstance(X, jax.Array) or mesh is None:
        return X
    if cluster.spans_processes(mesh):  # each process holds its own rows, and pads them on the host
        return np.asarray(X)
    split = X.ndim and len(X) % mesh.size == 0
    return jax.device_put(X, NamedSharding(mesh, PartitionSpec(*mesh.axis_names[: int(split)])))


def sent(source: Source) -> Source:
    """With a dense X on the device, where the fits, the folds and their scores all find it."""
    batch = source.resident
    if batch is None or not isinstance(batch.X, np.ndarray):
        return source
    return Source.of(batch._replace(X=_put(batch.X, None, len(batch.y))))


def can_be_sent(source: Source) -> bool:
    """Whether the default device has room for all of X."""
    if (batch := source.resident) is None:
        return False
    if is_sparse(batch.X):
        return can_receive(_BYTES_AN_ENTRY * batch.X.size)
    copies = _COPIES_WITH_GAPS if batch.gaps is not None and batch.gaps.nnz else 1
    return isinstance(batch.X, jax.Array) or can_receive(copies * batch.X.nbytes)


def block_rows(numbers: int, source: Source) -> int:
    """How many rows, each with so many numbers, make a block."""
    if (batch := source.resident) is not None and isinstance(batch.X, jax.Array):
        return max(room_for(max(4 * numbers, batch.X.shape[1]), batch.y.dtype), 64)
    return max(_BLOCK // max(numbers, 64), 64)


def blocks(source: Source, size: int) -> Iterator[Batch]:
    """The rows that have weight, at most `size` at a time."""
    for batch in source.batches():
        rows = np.flatnonzero(batch.weights)
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            yield batch.pick(part if len(rows) == len(batch.y) else rows[part])


def _response(batch: Batch, family: BaseFamily) -> tuple[np.ndarray, np.ndarray | None]:
    """y and the offset. A loss of eta - y has its offset taken from y, once."""
    if family.shift_invariant and batch.offset is not None:
        return batch.y - batch.offset, None
    return np.asarray(family.fitted_part(batch.y)), batch.offset


def explicit_rows(batch: Batch, family: BaseFamily, scaling: Standardization) -> ExplicitRows:
    """They stay on a device that has room to factor them."""
    if isinstance(X := batch.X, jax.Array) and not has_room(_COPIES_FOR_SPAN * 8 * X.size):
        batch = batch._replace(X=np.asarray(X, batch.y.dtype))
    batch = batch if batch.weights.all() else batch.pick(np.flatnonzero(batch.weights))
    z: Array
    if isinstance(batch.X, jax.Array):
        z = (batch.X.astype(batch.y.dtype) - scaling.centre) * scaling.inv_scale[1:]
    else:
        z = MatrixView.of(batch.X).scaled(scaling.centre, scaling.inv_scale).explicit()[:, 1:]
    y, offset = _response(batch, family)
    return ExplicitRows(z=z, y=y, weights=batch.weights, offset=offset)


def on_host(batch: Batch, family: BaseFamily) -> HostDesign:
    y, offset = _response(batch, family)
    return HostDesign.of(batch.X, y, batch.weights, offset, whole=family.couples_rows)


def _padded(a: np.ndarray, rows: int, fill: np.ndarray | float) -> np.ndarray:
    """A copy with rows added, aligned so that a CPU device takes it without another."""
    size = rows * a.itemsize * int(np.prod(a.shape[1:]))
    buffer = np.empty(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    out = buffer[start : start + size].view(a.dtype).reshape(rows, *a.shape[1:])
    out[: len(a)], out[len(a) :] = a, fill
    return out


def _put(a: Array, mesh: Mesh | None, rows: int, fill: np.ndarray | float = 0) -> jax.Array:
    """`a` with at least so many rows, of which every device holds equally many."""
    if mesh is None:
        return a if isinstance(a, jax.Array) else jax.device_put(_padded(a, rows, fill))
    devices = len(mesh.local_devices)
    rows = devices * max(cluster.gather(mesh, max(-(-rows // devices), 1)))
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names[0]))
    if isinstance(a, np.ndarray):
        return jax.make_array_from_process_local_data(sharding, _padded(a, rows, fill))
    return jax.device_put(
        a if rows == len(a) else jnp.pad(a, ((0, rows - len(a)), (0, 0))), sharding
    )


def _on_device(batch: Batch, family: BaseFamily, mesh: Mesh | None, rows: int) -> DeviceDesign:
    """Rows that pad the batch have weight 0, and a valid y."""
    X, (y, offset) = densified(batch.X), _response(batch, family)
    placed = DeviceRows(
        x=_put(X, mesh, rows),
        y=_put(y, mesh, rows, y[0] if len(y) else 1),
        weights=_put(batch.weights, mesh, rows),
        offset=None if offset is None else _put(offset, mesh, rows),
        layout=RowSplit(mesh),
    )
    return DeviceDesign.of(placed)


def _placed(batch: Batch, family: BaseFamily, mesh: Mesh | None, rows: int) -> Design:
    """On one device a sparse X stays sparse. Any other is padded to so many rows."""
    if not is_sparse(batch.X) or mesh is not None:
        return _on_device(batch, family, mesh, rows)
    y, offset = _response(batch, family)
    return HostDesign.of(DeviceSparseMatrix.without_large_means(batch.X), y, batch.weights, offset)


def standardized_block(batch: Batch, family: BaseFamily, scaling: Standardization) -> Block:
    """All the rows of a batch in one block, where its X is."""
    if isinstance(batch.X, jax.Array):
        return _on_device(batch, family, None, len(batch.y)).standardized(scaling).block
    return on_host(batch, family).standardized(scaling).block


def gram_moments(batch: Batch, family: BaseFamily, plan: Plan, most: int) -> Moments:
    """Those of a block of at most so many rows that is on the host, with X'X."""
    if plan.place != "device":
        return on_host(batch, family).moments(with_gram=True)
    rows = min(power_of_two(len(batch.y)), most)
    return _placed(batch, family, None, rows).moments(with_gram=True)


def _sparse_blocks(source: Source, family: BaseFamily) -> Iterator[Design]:
    """A sparse X that is too large for the device, in blocks of rows that it has room for."""
    assert source.resident is not None
    X = source.resident.X
    rows = max(X.shape[0] * room_for(_BYTES_AN_ENTRY, np.uint8) // max(X.size, 1), 1)
    return (_placed(block, family, None, rows) for block in blocks(source, rows))


def place(source: Source, family: BaseFamily, plan: Plan, mesh: Mesh | None) -> Design:
    batch, size = source.resident, block_rows(plan.shape.columns, source)
    if batch is not None and not plan.streamed:
        if plan.place == "host":
            return on_host(batch, family)
        return _placed(batch, family, mesh, len(batch.y))
    if plan.place == "host":
        return StreamDesign(lambda: (on_host(b, family) for b in blocks(source, size)), int)
    if plan.shape.stored is not None and mesh is None:
        return StreamDesign(lambda: _sparse_blocks(source, family), int)
    size = min(size, plan.shape.rows or size)  # blocks of one size share their programs
    return StreamDesign(
        lambda: (_on_device(b, family, mesh, size) for b in blocks(source, size)), power_of_two
    )


def reweighted(design: Design, weights: np.ndarray, mesh: Mesh | None) -> Design:
    """A design that `place` made from rows in memory, with other weights on the same X."""
    if isinstance(design, DeviceDesign):
        return DeviceDesign.of(
            design.source.rows._replace(weights=_put(weights, mesh, len(weights)))
        )
    assert isinstance(design, HostDesign)
    return design.reweighted(weights)
