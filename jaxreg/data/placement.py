"""Put checked rows where they will be fitted, as the `Design` that the solvers read.

The plan (`paths/plan.py`) says whether a fit runs on the host or on devices, and whether it holds
all the rows at once or streams them in blocks. `Dataset.design` then calls `place`, which builds:

    where        all the rows at once                       streamed
    host         HostDesign                                 StreamDesign of HostDesigns
    one device   DeviceDesign, or for a sparse X a          StreamDesign of either
                 HostDesign whose matrix is on the device
    a mesh       DeviceDesign, dense and split by rows      StreamDesign of DeviceDesigns

A compiled program serves one shape, and a mesh needs equally many rows on each device. So rows that
go to a device are often padded, with further rows of weight 0.

The other functions serve workflows that go through the rows in blocks themselves, as scoring does.
"""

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
from jaxreg.design.moments import ColumnSums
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

# The next four trade a block's memory against the overhead of many blocks, and are tuning choices.
# A temporary block on the host holds about this many numbers, which is 16 MB in float64.
_BLOCK_NUMBERS = 2**21
# A narrower row counts as this wide, to leave room for the vectors that are made for each row.
_MIN_ROW_WIDTH = 64
# A block has at least this many rows, however wide they are.
_MIN_BLOCK_ROWS = 64
# On a device, room is left for this many temporary arrays of a block's size.
_DEVICE_TEMPORARIES = 4

# This many arrays of X's size are held at once while a fold fills in its missing values.
_COPIES_TO_FILL_MISSING = 4
# This many are held at once while X is factored to find the span of its rows.
_COPIES_TO_FACTOR = 5
# A device needs this many bytes for each stored entry of a sparse X. That covers the value and its
# indices, with padding, both in X and in the copy of some columns that a solver works on.
_BYTES_PER_SPARSE_ENTRY = 64

# JAX's CPU backend shares a NumPy array's memory only if it is aligned to this many bytes.
_ALIGNMENT = 64


# Building a design.


def place(source: Source, family: BaseFamily, plan: Plan, mesh: Mesh | None) -> Design:
    """Return the rows as the design that the plan asks for."""
    batch = source.resident
    if batch is None or plan.streamed:
        return _streamed_design(source, family, plan, mesh)
    if plan.place == "host":
        return _host_design(batch, family)
    return _device_design(batch, family, mesh, len(batch.y))


def reweighted(design: Design, weights: np.ndarray, mesh: Mesh | None) -> Design:
    """Return a design with other weights that shares the same X. It must not be streamed."""
    if isinstance(design, DeviceDesign):
        device_weights = _to_device(weights, mesh, len(weights))
        return DeviceDesign.of(design.source.rows._replace(weights=device_weights))
    assert isinstance(design, HostDesign)
    return design.reweighted(weights)


def _streamed_design(
    source: Source, family: BaseFamily, plan: Plan, mesh: Mesh | None
) -> StreamDesign:
    """Return a design that places one block of rows at a time, afresh on each pass."""
    size = block_rows(plan.shape.columns, source)

    def host_blocks() -> Iterator[Design]:
        return (_host_design(block, family) for block in blocks(source, size))

    def dense_device_blocks() -> Iterator[Design]:
        # Every block is padded to one size, so that all share their compiled programs.
        rows = min(size, plan.shape.rows or size)
        return (_dense_device_design(block, family, mesh, rows) for block in blocks(source, rows))

    # `padding` rounds up a count of fits or columns, and `int` leaves the count as it is.
    if plan.place == "host":
        return StreamDesign(host_blocks, padding=int)
    if plan.shape.stored is not None and mesh is None:
        return StreamDesign(lambda: _sparse_device_blocks(source, family), padding=int)
    return StreamDesign(dense_device_blocks, padding=power_of_two)


def _sparse_device_blocks(source: Source, family: BaseFamily) -> Iterator[Design]:
    """Return a sparse X that is too large for the device in blocks of rows that do fit on it."""
    assert source.resident is not None
    X = source.resident.X
    entries_per_block = room_for(_BYTES_PER_SPARSE_ENTRY, np.uint8)
    stored_entries = max(X.size, 1)
    rows = max(X.shape[0] * entries_per_block // stored_entries, 1)
    return (_device_design(block, family, None, rows) for block in blocks(source, rows))


def _host_design(batch: Batch, family: BaseFamily) -> HostDesign:
    y, offset = _y_and_offset(batch, family)
    return HostDesign.of(batch.X, y, batch.weights, offset, whole=family.couples_rows)


def _device_design(batch: Batch, family: BaseFamily, mesh: Mesh | None, rows: int) -> Design:
    """Send a batch to the device or the mesh. A dense X is padded to `rows` rows.

    A sparse X stays sparse, with no padding, on a single device. On a mesh it is made dense.
    """
    if not is_sparse(batch.X) or mesh is not None:
        return _dense_device_design(batch, family, mesh, rows)
    y, offset = _y_and_offset(batch, family)
    matrix = DeviceSparseMatrix.without_large_means(batch.X)
    return HostDesign.of(matrix, y, batch.weights, offset)


def _dense_device_design(
    batch: Batch, family: BaseFamily, mesh: Mesh | None, rows: int
) -> DeviceDesign:
    """Send a batch to the device or the mesh as dense arrays, padded to `rows` rows."""
    X = densified(batch.X)
    y, offset = _y_and_offset(batch, family)
    # The padding has weight 0, but it needs a valid y, since 0 times a loss of NaN is NaN.
    valid_y = y[0] if len(y) else 1
    device_rows = DeviceRows(
        x=_to_device(X, mesh, rows),
        y=_to_device(y, mesh, rows, fill=valid_y),
        weights=_to_device(batch.weights, mesh, rows),
        offset=None if offset is None else _to_device(offset, mesh, rows),
        layout=RowSplit(mesh),
    )
    return DeviceDesign.of(device_rows)


def _y_and_offset(batch: Batch, family: BaseFamily) -> tuple[np.ndarray, np.ndarray | None]:
    """Return y and the offset as the solvers take them."""
    # If the loss depends only on eta - y, the offset can be subtracted from y once and for all.
    if family.shift_invariant and batch.offset is not None:
        return batch.y - batch.offset, None
    return np.asarray(family.solver_y(batch.y)), batch.offset


# Working on the rows directly.


def block_rows(numbers: int, source: Source) -> int:
    """Return how many rows make a block, if the work on each row takes `numbers` numbers."""
    batch = source.resident
    if batch is not None and isinstance(batch.X, jax.Array):
        width = max(_DEVICE_TEMPORARIES * numbers, batch.X.shape[1])
        rows = room_for(width, batch.y.dtype)
    else:
        rows = _BLOCK_NUMBERS // max(numbers, _MIN_ROW_WIDTH)
    return max(rows, _MIN_BLOCK_ROWS)


def blocks(source: Source, size: int) -> Iterator[Batch]:
    """Yield the rows of positive weight, at most `size` at a time."""
    for batch in source.batches():
        used = np.flatnonzero(batch.weights)
        all_are_used = len(used) == len(batch.y)
        for start in range(0, len(used), size):
            part = slice(start, start + size)
            # A slice gives a view, where an array of indices makes a copy.
            yield batch.pick(part if all_are_used else used[part])


def explicit_rows(batch: Batch, family: BaseFamily, scaling: Standardization) -> ExplicitRows:
    """Return the rows of positive weight with X as one dense, standardized array.

    An X that is on a device stays there, if the device has room to factor it in float64.
    """
    if isinstance(batch.X, jax.Array) and not has_room(_COPIES_TO_FACTOR * 8 * batch.X.size):
        batch = batch._replace(X=np.asarray(batch.X, batch.y.dtype))
    if not batch.weights.all():
        batch = batch.pick(np.flatnonzero(batch.weights))

    # Index 0 belongs to the intercept, which z leaves out.
    z: Array
    if isinstance(batch.X, jax.Array):
        z = (batch.X.astype(batch.y.dtype) - scaling.centre) * scaling.inv_scale[1:]
    else:
        view = MatrixView.of(batch.X).scaled(scaling.centre, scaling.inv_scale)
        z = view.explicit()[:, 1:]

    y, offset = _y_and_offset(batch, family)
    return ExplicitRows(z=z, y=y, weights=batch.weights, offset=offset)


def standardized_block(batch: Batch, family: BaseFamily, scaling: Standardization) -> Block:
    """Return a whole batch as one standardized block, on the host or the device that holds X."""
    if isinstance(batch.X, jax.Array):
        on_device = _dense_device_design(batch, family, None, len(batch.y))
        return on_device.standardized(scaling).block
    return _host_design(batch, family).standardized(scaling).block


def gram_moments(batch: Batch, family: BaseFamily, plan: Plan, max_rows: int) -> ColumnSums:
    """Return the moments, with X'X, of a batch that is on the host and has up to `max_rows` rows.

    If the plan runs on a device, the batch is padded and sent there to be summed.
    """
    if plan.place != "device":
        return _host_design(batch, family).moments(with_gram=True)
    padded_rows = min(power_of_two(len(batch.y)), max_rows)
    return _device_design(batch, family, None, padded_rows).moments(with_gram=True)


# Sending arrays to devices.


def as_mesh(mesh: Mesh | None, X: Features) -> Mesh | None:
    """Return the checked `mesh` argument, or a mesh of the devices that X is already split over."""
    if mesh is None:
        if isinstance(X, jax.Array) and len(X.devices()) > 1:
            devices = sorted(X.devices(), key=lambda device: device.id)
            return Mesh(devices, ("rows",))
        return None

    if not isinstance(mesh, Mesh) or len(mesh.axis_names) != 1:
        raise ValueError(
            "mesh must be a jax.sharding.Mesh with one axis, as from "
            "jax.make_mesh((jax.device_count(),), ('rows',))."
        )
    # On an Auto axis, XLA chooses how each result is sharded, so any rows can be indexed.
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,))


def move_to_mesh(X: Features, mesh: Mesh | None) -> Features:
    """Move a JAX array onto the mesh from `as_mesh`, so that any of its rows can be indexed."""
    if not isinstance(X, jax.Array) or mesh is None:
        return X
    if cluster.spans_processes(mesh):  # Each process holds its own rows, and pads them on the host.
        return np.asarray(X)

    # Rows that do not divide evenly are copied to every device, until `_to_device` pads them.
    divides_evenly = X.ndim > 0 and len(X) % mesh.size == 0
    partition = PartitionSpec(mesh.axis_names[0]) if divides_evenly else PartitionSpec()
    return jax.device_put(X, NamedSharding(mesh, partition))


def can_be_sent(source: Source) -> bool:
    """Return whether the rows are in memory, and the default device has room for all of X."""
    batch = source.resident
    if batch is None:
        return False
    if is_sparse(batch.X):
        return can_receive(_BYTES_PER_SPARSE_ENTRY * batch.X.size)
    if isinstance(batch.X, jax.Array):
        return True

    has_missing_values = batch.gaps is not None and batch.gaps.nnz > 0
    copies = _COPIES_TO_FILL_MISSING if has_missing_values else 1
    return can_receive(copies * batch.X.nbytes)


def send_to_device(source: Source) -> Source:
    """Return the source with a dense X on the default device, for fits and scores to share."""
    batch = source.resident
    if batch is None or not isinstance(batch.X, np.ndarray):
        return source
    X = _to_device(batch.X, None, len(batch.y))
    return Source.of(batch._replace(X=X))


def _to_device(
    array: Array, mesh: Mesh | None, rows: int, fill: np.ndarray | float = 0
) -> jax.Array:
    """Return the array on the default device, or split by rows over a mesh.

    It is padded with `fill` to `rows` rows, and on a mesh further, until each device has equally
    many. Without a mesh, an array that is already on a device is returned as it is.
    """
    if mesh is None:
        if isinstance(array, jax.Array):
            return array
        return jax.device_put(_aligned_copy(array, rows, fill))

    local_devices = len(mesh.local_devices)
    rows_per_device = max(-(-rows // local_devices), 1)  # The division rounds up.
    rows = local_devices * max(cluster.gather(mesh, rows_per_device))

    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names[0]))
    if isinstance(array, np.ndarray):
        return jax.make_array_from_process_local_data(sharding, _aligned_copy(array, rows, fill))
    if rows != len(array):
        array = jnp.pad(array, ((0, rows - len(array)), (0, 0)))
    return jax.device_put(array, sharding)


def _aligned_copy(array: np.ndarray, rows: int, fill: np.ndarray | float) -> np.ndarray:
    """Return a copy padded to `rows` rows, which a CPU device can use without copying it again."""
    row_shape = array.shape[1:]
    size = rows * array.itemsize * int(np.prod(row_shape))
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT

    padded = buffer[start : start + size].view(array.dtype).reshape(rows, *row_shape)
    padded[: len(array)] = array
    padded[len(array) :] = fill
    return padded
