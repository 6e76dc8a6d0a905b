"""The compiled programs that jaxreg keeps, and the room that they have."""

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
from jaxreg.linalg.meshes import in_shares, on_auto_axes, varying_alike

P = ParamSpec("P")
T = TypeVar("T")
_Arguments: TypeAlias = tuple[tuple[object, ...], dict[str, object]]

# A process that meets ever new shapes would otherwise keep a program for each.
_SHAPES_KEPT = 24
# The first two arrays of a call, such as X and y, stand for its shape. The later ones take many
# sizes along one path, whose programs would push each other out.
_ARRAYS_COMPARED = 2
# A `Family(loss)` that is made anew for each call still finds the programs of its loss, though
# nothing claims them in between. With a `Penalty` too, one call uses several sets of functions.
_UNCLAIMED_KEPT = 4

# Temporaries may take this many bytes on a CPU, and this share of an accelerator's memory.
_CPU_BYTES, _CARD_SHARE = 2**25, 1 / 16
_DATA_SHARE = 1 / 2  # of a card, for X and its copies. Working sets and temporaries take the rest.
_ASSUMED_CARD = 2**33  # for one that does not say what it has


def _platform() -> str:
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()


def on_cpu() -> bool:
    return _platform() == "cpu"


def has_fast_float64() -> bool:
    """A TPU emulates it in part, and Apple's Metal has none."""
    return _platform() in ("cpu", "gpu", "cuda", "rocm")


def on_the_host() -> AbstractContextManager[object]:
    """For JAX code that is given NumPy arrays, and must not take them to a card."""
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:  # JAX_PLATFORMS has left the CPU out
        return nullcontext()


def beside(array: object) -> AbstractContextManager[object]:
    """With the device that holds a JAX array as the default, so that the rest goes there too."""
    if not isinstance(array, jax.Array):
        return nullcontext()
    return jax.default_device(array.addressable_shards[0].device)


def _memory_stats() -> dict[str, int]:
    """Those of the default device. Only a local one can be asked."""
    device = jax.default_device.value
    device = device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]
    return device.memory_stats() or {}


def card_memory() -> int:
    """In bytes."""
    return _memory_stats().get("bytes_limit", _ASSUMED_CARD)


def has_room(size: float) -> bool:
    """Whether a device can hold X and its copies, of so many bytes in all, beside its work."""
    return on_cpu() or size <= _DATA_SHARE * card_memory()


def can_receive(size: float) -> bool:
    """The same for arrays that are yet to be sent, to a card that may hold other things."""
    return on_cpu() or has_room(size + _DATA_SHARE * _memory_stats().get("bytes_in_use", 0))


def room_for(numbers: int, dtype: DTypeLike) -> int:
    """How many rows or fits to work on at once, if each needs so many temporary numbers."""
    room = _CPU_BYTES if on_cpu() else int(card_memory() * _CARD_SHARE)
    return max(room // (max(numbers, 1) * np.dtype(dtype).itemsize), 1)


class UserCode:
    """A pytree node that holds functions of the user's, whose programs are kept apart."""

    def functions(self) -> tuple[Hashable, ...]:
        raise NotImplementedError

    def claim_programs(self) -> None:
        """Keep the programs of its functions for as long as this object lives."""
        with _lock:
            _claims[id(self)] = self


class _Shelf:
    """One function's `jit` for each recent shape. Dropping a `jit` frees its programs."""

    def __init__(self) -> None:
        # What is only traced into a caller's program must not push out what runs by itself.
        self.run: OrderedDict[Hashable, Callable[..., object]] = OrderedDict()
        self.traced: OrderedDict[Hashable, Callable[..., object]] = OrderedDict()

    def get(
        self, shapes: Hashable, runs: bool, make: Callable[[], Callable[..., T]]
    ) -> Callable[..., T]:
        jitted = self.run.get(shapes) or self.traced.get(shapes) or make()
        kept = self.run if runs else self.traced
        kept[shapes] = jitted
        kept.move_to_end(shapes)
        if len(kept) > _SHAPES_KEPT:
            kept.popitem(last=False)
        return cast(Callable[..., T], jitted)


_lock = threading.RLock()
_claims: WeakValueDictionary[int, UserCode] = WeakValueDictionary()
# For each set of the user's functions, the last used last, a shelf for each of jaxreg's.
_shelves: OrderedDict[frozenset[Hashable], defaultdict[Hashable, _Shelf]] = OrderedDict()


def _drop_unclaimed() -> None:
    claimed = {function for code in _claims.values() for function in code.functions()}
    unclaimed = [functions for functions in _shelves if not functions <= claimed]
    for functions in unclaimed[:-_UNCLAIMED_KEPT]:
        del _shelves[functions]


def _is_user_code(node: object) -> bool:
    return isinstance(node, UserCode)


def _shelf(function: Hashable, arguments: object) -> _Shelf:
    nodes = jax.tree.leaves(arguments, is_leaf=_is_user_code)
    own = frozenset(f for node in nodes if isinstance(node, UserCode) for f in node.functions())
    if own not in _shelves:
        _shelves[own] = defaultdict(_Shelf)
        _drop_unclaimed()
    _shelves.move_to_end(own)
    return _shelves[own][function]


def _runs_now(leaves: list[object]) -> bool:
    """A bare `vmap` or `grad` runs a program too. Only `jit` and its kin trace a new array."""
    return not (is_traced(leaves) and is_traced(jnp.arange(1)))


def kernel(
    *static: str,
    result: Callable[..., PartitionSpec] | None = None,
    batch: Callable[..., Array] | None = None,
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jax.jit` with the named static arguments, which keeps a bounded number of programs.

    The function sees no Explicit mesh axes, and what it returns is replicated over them. Given the
    same arguments, `result` may say how to shard that, or `batch` may pick one for `in_shares`.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        def called(arguments: _Arguments) -> T:
            args, kwargs = varying_alike(arguments, is_fixed=_is_user_code)
            return cast(Callable[..., T], function)(*args, **kwargs)

        def new_jit() -> Callable[..., T]:
            # JAX keeps programs with the function that it was given, so each jit has its own.
            @wraps(function)
            def program(*args: object, **kwargs: object) -> T:
                if batch is not None:
                    return in_shares(called, (args, kwargs), batch(*args, **kwargs))
                spec = PartitionSpec() if result is None else result(*args, **kwargs)
                return on_auto_axes(called, (args, kwargs), spec)

            return jax.jit(program, static_argnames=static)

        @wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> T:
            leaves = jax.tree.leaves((args, kwargs))
            shapes = [leaf.shape for leaf in leaves if isinstance(leaf, Array)]
            runs = _runs_now(leaves)
            with _lock:
                shelf = _shelf(function, (args, kwargs))
                jitted = shelf.get(tuple(shapes[:_ARRAYS_COMPARED]), runs, new_jit)
            return jitted(*args, **kwargs)

        return run

    return decorate
