"""The compiled programs that jaxreg keeps."""

from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")

# A process that meets ever new shapes would otherwise keep a program for each.
_SHAPES_KEPT = 24
_clear_programs: list[Callable[[], None]] = []
_shapes: set[Hashable] = set()


def on_cpu() -> bool:
    device = jax.default_device.value
    return (getattr(device, "platform", device) or jax.default_backend()) == "cpu"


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
