"""Full-precision products, and the compiled programs that jaxreg keeps."""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp

# A JAX array, a tracer or a NumPy array: compiled kernels take all three alike.
Array: TypeAlias = Any
F = TypeVar("F", bound=Callable[..., Any])

# The most coefficients for which a square matrix is ever built (128 MB in float64).
SQUARE_LIMIT = 4096

_SHAPES_KEPT = 24
_kernels: list[Any] = []
_shapes: set[Hashable] = set()


def matmul(a: Array, b: Array) -> Array:
    """a @ b. A GPU's default would round float32 inputs to about three digits."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def epsilon(a: Array) -> float:
    return float(jnp.finfo(a.dtype).eps)


def on_cpu() -> bool:
    device = jax.default_device.value
    return (getattr(device, "platform", device) or jax.default_backend()) == "cpu"


def kernel(*static: str) -> Callable[[F], F]:
    """`jax.jit` with the named static arguments, whose programs `note_shape` may drop."""

    def compiled(function: F) -> F:
        _kernels.append(jax.jit(function, static_argnames=static))
        return cast(F, _kernels[-1])

    return compiled


def note_shape(shape: Hashable) -> None:
    """Bound the memory held by programs for old shapes. The caller's own programs stay."""
    if shape not in _shapes and len(_shapes) >= _SHAPES_KEPT:
        _shapes.clear()
        for compiled in _kernels:
            compiled.clear_cache()
    _shapes.add(shape)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
