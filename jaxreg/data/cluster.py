"""Agreement between the processes of a `jax.distributed` job."""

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
    """This one's place in what `gather` returns."""
    return jax.process_index() if spans_processes(mesh) else 0


def gather(mesh: Mesh | None, value: T) -> list[T]:
    """Every process's `value`, in the same order on each."""
    if not spans_processes(mesh):
        return [value]
    from jax.experimental.multihost_utils import process_allgather

    message = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = process_allgather(np.int32(len(message))).max()
    padded = np.pad(message, (0, (1 << int(longest).bit_length()) - len(message)))
    return [pickle.loads(row.tobytes()) for row in process_allgather(padded)]


def total(mesh: Mesh | None, value: T) -> T:
    return reduce(operator.add, gather(mesh, value))


def together(mesh: Mesh | None, work: Callable[[], T]) -> T:
    """Do local work. If it fails anywhere it fails everywhere, so that no process hangs."""
    try:
        result = work()
    except Exception as error:
        gather(mesh, f"Process {jax.process_index()} failed: {error}")
        raise
    for problem in gather(mesh, ""):
        if problem:
            raise ValueError(problem)
    return result


def agree(mesh: Mesh | None, what: str, describe: Callable[[], object]) -> None:
    if spans_processes(mesh) and len(set(gather(mesh, repr(describe())))) > 1:
        raise ValueError(f"The processes differ in {what}. Pass the same on each.")
