"""The compiled programs that jaxreg keeps, and the room that they have."""

from collections.abc import Callable, Hashable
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
_ASSUMED_CARD = 2**33  # for one that does not say what it has


def _platform() -> str:
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()


def on_cpu() -> bool:
    return _platform() == "cpu"


def card_memory() -> int:
    """In bytes. Only a local device can be asked."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", _ASSUMED_CARD)


def room_for(numbers: int, dtype: DTypeLike) -> int:
    """How many rows or lanes to work on at once, if each needs so many temporary numbers."""
    room = _CPU_BYTES if on_cpu() else int(card_memory() * _CARD_SHARE)
    return max(room // (numbers * np.dtype(dtype).itemsize), 1)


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
