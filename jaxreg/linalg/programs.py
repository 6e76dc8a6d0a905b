"""How jaxreg compiles its programs, and how much of the device's memory they may use.

The first part answers questions about the default device. Code that works in blocks asks `room_for`
how large a block may be, and code that would copy X first asks `has_room`.

The second part is `kernel`, which jaxreg uses in place of `jax.jit`. A plain `jit` keeps a program
for every shape and every user's function that it has seen, so a process that fits many different
tables would grow without bound. `kernel` keeps only the programs for recent shapes and functions.
Its cache has three levels:

    the user's functions in the arguments (a custom loss or penalty; usually there are none)
        -> the function of jaxreg's that is compiled
            -> the shapes of the first two arrays in the arguments
                -> a `jax.jit`, which frees its programs when it is dropped
"""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import ParamSpec, TypeAlias, TypeVar, cast
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jaxreg.linalg.arrays import Array, is_traced
from jaxreg.linalg.meshes import on_auto_axes, on_batch_shards, varying_alike

P = ParamSpec("P")
T = TypeVar("T")
_Arguments: TypeAlias = tuple[tuple[object, ...], dict[str, object]]  # a call's args and kwargs


# The device and its memory

# The budgets for temporaries trade memory for fewer, larger blocks, and are tuning choices.
# On a CPU, temporaries may take this many bytes (32 MB).
_CPU_TEMPORARY_BYTES = 2**25
# On an accelerator, they may take this share of its memory.
_TEMPORARY_SHARE = 1 / 16
# X and its copies may take this share of it. Working sets and temporaries need the rest.
_DATA_SHARE = 1 / 2
# An accelerator that does not report its memory is assumed to have this many bytes (8 GB).
_ASSUMED_CARD = 2**33


def _platform() -> str:
    """Return the platform of the default device, such as "cpu" or "gpu"."""
    # JAX's setting holds a device, the name of a platform, or None.
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()


def on_cpu() -> bool:
    """Return whether the default device is a CPU."""
    return _platform() == "cpu"


def has_fast_float64() -> bool:
    """Return whether the device has float64 hardware. A TPU emulates it, and Metal has none."""
    return _platform() in ("cpu", "gpu", "cuda", "rocm")


def on_the_host() -> AbstractContextManager[object]:
    """Return a context in which JAX computes on the CPU, so NumPy arrays go to no accelerator."""
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:
        # JAX_PLATFORMS has left the CPU out.
        return nullcontext()


def on_device_of(array: object) -> AbstractContextManager[object]:
    """Return a context in which the device that holds `array`, if any, is the default device."""
    if not isinstance(array, jax.Array):
        return nullcontext()
    return jax.default_device(array.addressable_shards[0].device)


def _memory_stats() -> dict[str, int]:
    """Return what the default device reports about its memory, which may be nothing."""
    device = jax.default_device.value
    if not isinstance(device, jax.Device):
        # Only a device of this process can be asked.
        device = jax.local_devices(backend=device)[0]
    return device.memory_stats() or {}


def card_memory() -> int:
    """Return the memory of the default accelerator (the "card"), in bytes."""
    return _memory_stats().get("bytes_limit", _ASSUMED_CARD)


def has_room(size: float) -> bool:
    """Return whether X and its copies, of `size` bytes in all, leave the device room to work."""
    return on_cpu() or size <= _DATA_SHARE * card_memory()


def can_receive(size: float) -> bool:
    """Return `has_room` for arrays that are yet to be sent, counting only the free memory."""
    if on_cpu():
        return True
    # This is size <= _DATA_SHARE * (all bytes - bytes in use), rearranged.
    bytes_in_use = _memory_stats().get("bytes_in_use", 0)
    return has_room(size + _DATA_SHARE * bytes_in_use)


def room_for(numbers: int, dtype: DTypeLike) -> int:
    """Return how many rows or fits to work on at once, if each needs this many temporary numbers.

    The answer is at least 1.
    """
    budget = _CPU_TEMPORARY_BYTES if on_cpu() else int(card_memory() * _TEMPORARY_SHARE)
    bytes_each = max(numbers, 1) * np.dtype(dtype).itemsize
    return max(budget // bytes_each, 1)


# The cache of compiled programs

# Each function keeps its programs for this many recent shapes. More would take more memory, and
# fewer would compile again sooner. The exact value is a tuning choice.
_SHAPES_KEPT = 24
# Only the first two arrays of a call, such as X and y, count as its shape. The later arrays take
# many sizes along one path of lams, and their programs would push each other out of the cache.
_ARRAYS_COMPARED = 2
# Programs are kept for this many sets of user's functions that no living object claims (see
# `UserCode.claim_programs`). A `Family(loss)` that is made anew for each call then still finds the
# programs of its loss. A call that also has a custom `Penalty` uses several sets.
_UNCLAIMED_KEPT = 4


class UserCode:
    """The base class of pytree nodes that hold a user's functions, such as a custom loss.

    Programs that contain these functions are cached apart from the others, so that they can be
    freed once the user has no more use for the functions.
    """

    def functions(self) -> tuple[Hashable, ...]:
        """Return the user's functions that this node holds."""
        raise NotImplementedError

    def claim_programs(self) -> None:
        """Keep the programs of these functions for as long as this object lives."""
        with _lock:
            _claims[id(self)] = self


class _JitCache:
    """One function's `jit` for each recent shape, with the least recently used dropped first."""

    def __init__(self) -> None:
        # Calls that are only traced into a caller's program compile nothing of their own. They are
        # listed apart, so that they cannot push out a `jit` that holds compiled programs.
        self.executed: OrderedDict[Hashable, Callable[..., object]] = OrderedDict()
        self.traced: OrderedDict[Hashable, Callable[..., object]] = OrderedDict()

    def get(
        self, shapes: Hashable, executes: bool, make_jit: Callable[[], Callable[..., T]]
    ) -> Callable[..., T]:
        """Return the `jit` for these shapes, making it if necessary, and mark it as just used."""
        jitted = self.executed.get(shapes) or self.traced.get(shapes) or make_jit()

        recent = self.executed if executes else self.traced
        recent[shapes] = jitted
        recent.move_to_end(shapes)
        if len(recent) > _SHAPES_KEPT:
            recent.popitem(last=False)
        return cast(Callable[..., T], jitted)


# The lock guards both tables below, since users may fit from several threads.
_lock = threading.RLock()
# The living objects that have called `claim_programs`, by their id.
_claims: WeakValueDictionary[int, UserCode] = WeakValueDictionary()
# _caches[the user's functions][jaxreg's function]. The most recently used set comes last.
_caches: OrderedDict[frozenset[Hashable], defaultdict[Hashable, _JitCache]] = OrderedDict()


def _drop_unclaimed() -> None:
    """Free the programs of user's functions that nothing claims, but for the most recent few."""
    claimed = {function for code in _claims.values() for function in code.functions()}
    unclaimed = [functions for functions in _caches if not functions.issubset(claimed)]
    for functions in unclaimed[:-_UNCLAIMED_KEPT]:
        del _caches[functions]


def _is_user_code(node: object) -> bool:
    return isinstance(node, UserCode)


def _cache_for(function: Hashable, arguments: object) -> _JitCache:
    """Return the cache of `function` for the user's functions that these arguments hold."""
    nodes = jax.tree.leaves(arguments, is_leaf=_is_user_code)
    user_nodes = [node for node in nodes if isinstance(node, UserCode)]
    user_functions = frozenset(f for node in user_nodes for f in node.functions())

    if user_functions not in _caches:
        _caches[user_functions] = defaultdict(_JitCache)
        _drop_unclaimed()
    _caches.move_to_end(user_functions)
    return _caches[user_functions][function]


def _executes_now(leaves: list[object]) -> bool:
    """Return whether a call with these arguments runs a program, or is only traced into another."""
    if not is_traced(leaves):
        return True
    # A bare `vmap` or `grad` has tracers too, but still runs the program. Only under `jit` and its
    # kin is a newly made array a tracer.
    return not is_traced(jnp.arange(1))


def kernel(
    *static: str,
    result: Callable[..., PartitionSpec] | None = None,
    batch: Callable[..., Array] | None = None,
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator like `jax.jit`, which keeps compiled programs only for recent shapes.

    The decorated function also works under any device mesh (see `meshes.py`). It sees no Explicit
    axes, and by default its result is replicated over them.

    Args:
        static: The names of the static arguments.
        result: Given the function's arguments, returns how to shard its result.
        batch: Given the function's arguments, returns the one that is a batch of separate problems.
            If that is sharded, each device solves its own part (`meshes.on_batch_shards`).
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        def call_unpacked(arguments: _Arguments) -> T:
            args, kwargs = varying_alike(arguments, is_fixed=_is_user_code)
            return cast(Callable[..., T], function)(*args, **kwargs)

        def make_jit() -> Callable[..., T]:
            """Return a `jit` that shares no programs with any other."""

            # JAX keeps programs for as long as the function that it was given lives. So each `jit`
            # gets a new function, which dies with it.
            @wraps(function)
            def program(*args: object, **kwargs: object) -> T:
                if batch is not None:
                    return on_batch_shards(call_unpacked, (args, kwargs), batch(*args, **kwargs))
                spec = PartitionSpec() if result is None else result(*args, **kwargs)
                return on_auto_axes(call_unpacked, (args, kwargs), spec)

            return jax.jit(program, static_argnames=static)

        @wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> T:
            leaves = jax.tree.leaves((args, kwargs))
            shapes = [leaf.shape for leaf in leaves if isinstance(leaf, Array)]
            executes = _executes_now(leaves)
            with _lock:
                cache = _cache_for(function, (args, kwargs))
                jitted = cache.get(tuple(shapes[:_ARRAYS_COMPARED]), executes, make_jit)
            return jitted(*args, **kwargs)

        return run

    return decorate
