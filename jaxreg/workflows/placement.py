"""Host batches as data for the solvers: resident on devices, or sent block by block."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxreg.objective.matrix import Dense, Sparse, densified
from jaxreg.objective.numerics import on_cpu
from jaxreg.objective.rows import Job, Layout, Rows
from jaxreg.solvers.control import listener
from jaxreg.workflows import cluster
from jaxreg.workflows.inputs import Batch, check_room, is_sparse
from jaxreg.workflows.sources import Source


def as_mesh(mesh: Any) -> Mesh | None:
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh) or len(mesh.axis_names) != 1:
        raise ValueError(
            "mesh must be a jax.sharding.Mesh with one axis, as from "
            "jax.make_mesh((jax.device_count(),), ('rows',))."
        )
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,))


def padded(a: np.ndarray, rows: int) -> np.ndarray:
    """A copy with rows of zeros added, aligned so that a CPU device takes it without another."""
    size = rows * a.itemsize * int(np.prod(a.shape[1:]))
    buffer = np.empty(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    out = buffer[start : start + size].view(a.dtype).reshape(rows, *a.shape[1:])
    out[: len(a)], out[len(a) :] = a, 0
    return out


def rounded_rows(m: int, n: int) -> int:
    """Small tall matrices are padded to a power of two, so that similar ones share programs."""
    return max(1 << (m - 1).bit_length(), 128) if n <= m and m * n <= 2**16 else m


def _room_for(m: int, mesh: Mesh | None) -> int:
    """This process's padded row count: every device holds equally many rows."""
    if mesh is None:
        return m
    devices = len(mesh.local_devices)
    return devices * max(cluster.gather(mesh, max(-(-m // devices), 1)))


def put(a: np.ndarray | None, mesh: Mesh | None, rows: int | None = None) -> Any:
    if a is None:
        return None
    a = padded(a, _room_for(rows or len(a), mesh))
    if mesh is None:
        return jax.device_put(a)
    return jax.make_array_from_process_local_data(
        NamedSharding(mesh, PartitionSpec(mesh.axis_names[0])), a
    )


def place(batch: Batch, mesh: Mesh | None, rows: int | None = None) -> Rows:
    """The batch on devices, padded to `rows` with weight 0."""
    if not on_cpu() and mesh is None and not is_sparse(batch.X):
        room = (jax.devices()[0].memory_stats() or {}).get("bytes_limit")
        check_room(batch.X.shape, batch.X.itemsize, 1, room)
    X = Sparse.of(batch.X) if is_sparse(batch.X) else Dense(put(batch.X, mesh, rows))
    y, weights, offset = (put(a, mesh, rows) for a in batch[1:4])
    return Rows(X, y, weights, offset, Layout(mesh))


def block_size(m: int, numbers: int) -> int:
    """A power of two of rows, each with so many numbers, that makes a block of bounded size."""
    most = max((2**21 if on_cpu() else 2**25) // max(numbers, 64), 64)
    return min(1 << (max(m, 64) - 1).bit_length(), 1 << (most.bit_length() - 1))


def blocks(source: Source, size: int) -> Iterator[Batch]:
    for batch in source.batches():
        for start in range(0, len(batch.y), size):
            listener.get()(0)
            yield batch.pick(slice(start, start + size))


def dense_block(batch: Batch, size: int, mesh: Mesh | None = None) -> Rows:
    return place(batch._replace(X=densified(batch.X)), mesh, size)


class Blocks:
    """Data that stays on the host. Blocks are of one size, so one program serves them all."""

    def __init__(self, source: Source, shape: tuple[int, int], mesh: Mesh | None) -> None:
        self.source, self.shape, self.mesh = source, shape, mesh
        self.slow = source.resident is None

    def sums(self, *jobs: Job) -> list[Any]:
        size, totals = block_size(self.shape[0], 2 * self.shape[1]), None
        for batch in blocks(self.source, size):
            sums = jax.device_get(dense_block(batch, size, self.mesh).sums(*jobs))
            totals = sums if totals is None else jax.tree.map(np.add, totals, sums)
        assert totals is not None
        return totals
