"""The compiled programs that jaxreg keeps, and the room that they have."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike

P = ParamSpec("P")
T = TypeVar("T")

# A process that meets ever new shapes would otherwise keep a program for each.
_SHAPES_KEPT = 24
_clear_programs: list[Callable[[], None]] = []
_shapes: set[Hashable] = set()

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


def kernel(*static: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jax.jit` with the named static arguments, whose programs `note_shape` may drop."""

    def compiled(function: Callable[P, T]) -> Callable[P, T]:
        jitted = jax.jit(function, static_argnames=static)
        _clear_programs.append(jitted.clear_cache)  # type: ignore[attr-defined]
        return jitted

    return compiled


def note_shape(shape: Hashable) -> None:
    """Bound the memory held by programs for old shapes. The caller's own programs stay."""
    if shape not in _shapes and len(_shapes) >= _SHAPES_KEPT:
        _shapes.clear()
        for clear in _clear_programs:
            clear()
    _shapes.add(shape)
