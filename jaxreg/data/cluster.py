"""Communicate between the processes of a `jax.distributed` job.

When a mesh spans several processes, each runs the same fit call on its own rows. `gather`, `total`,
`together` and `agree` are collective operations: every process must call them in the same order, or
the others wait for ever. In a single process they communicate nothing, so callers need not ask.
"""

import operator
import pickle
from collections.abc import Callable
from functools import reduce
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

T = TypeVar("T")


def spans_processes(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.is_multi_process


def process(mesh: Mesh | None) -> int:
    """Return this process's index in the list that `gather` returns."""
    return jax.process_index() if spans_processes(mesh) else 0


def gather(mesh: Mesh | None, value: T) -> list[T]:
    """Return every process's value, in the same order on each. It may be any picklable object."""
    if not spans_processes(mesh):
        return [value]
    from jax.experimental.multihost_utils import process_allgather

    # An all-gather needs arrays of one length. A power of two keeps the compiled programs few,
    # and pickle ignores the padding.
    message = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = process_allgather(np.int32(len(message))).max()
    padded_length = 1 << int(longest).bit_length()
    padded = np.pad(message, (0, padded_length - len(message)))
    return [pickle.loads(row.tobytes()) for row in process_allgather(padded)]


def total(mesh: Mesh | None, value: T) -> T:
    """Return the sum of a value over the processes."""
    return reduce(operator.add, gather(mesh, value))


def together(mesh: Mesh | None, work: Callable[[], T]) -> T:
    """Return `work()`, but raise an error on every process if it fails on any.

    Otherwise one process would stop at a bad row, and the others would hang at their next
    collective operation. `work` itself must not communicate.
    """
    try:
        result = work()
    except Exception as error:
        gather(mesh, f"Process {jax.process_index()} failed: {error}")
        raise

    # An empty message reports success.
    for failure in gather(mesh, ""):
        if failure:
            raise ValueError(failure)
    return result


def agree(mesh: Mesh | None, what: str, describe: Callable[[], object]) -> None:
    """Raise an error that names `what`, unless `describe()` has the same repr on every process."""
    if not spans_processes(mesh):
        return
    descriptions = gather(mesh, repr(describe()))
    if len(set(descriptions)) > 1:
        raise ValueError(f"The processes differ in {what}. Pass the same on each.")
