"""The two kinds of array. A formula that asks its arguments for their namespace runs on both."""

from collections.abc import Callable
from types import ModuleType
from typing import TypeAlias, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = jax.Array | np.ndarray
Operator: TypeAlias = Callable[[Array], Array]  # a linear map of each row
T = TypeVar("T")

# The most coefficients for which a square matrix is ever built (128 MB in float64).
SQUARE_LIMIT = 4096

_ON_THE_HOST = {np.ndarray, np.float64, np.bool_, float}  # asking JAX about them would be slow


def namespace(*arrays: object) -> ModuleType:
    """`jax.numpy` if any argument is a JAX array or tracer, and else NumPy."""
    for array in arrays:
        if type(array) not in _ON_THE_HOST and isinstance(array, jax.Array):
            return jnp
    return np


def epsilon(a: Array) -> float:
    return float(np.finfo(a.dtype).eps)


def dot(a: Array, b: Array) -> Array:
    """Of each row with its match, as a column."""
    if namespace(a, b) is np:  # `vecdot` would wake the threads of NumPy's BLAS; see products.py
        return np.einsum("...i,...i->...", a, b)[..., None]
    return (a * b).sum(-1, keepdims=True)


def absolute(a: Array) -> Array:
    """`abs`, whose result a type checker cannot follow for two kinds of array."""
    return a.__abs__()


def any_in_row(flags: Array) -> Array:
    """As a column."""
    return cast(Array, flags.any(-1, keepdims=True))


def largest(a: Array) -> Array:
    """The largest magnitude in each row, as a column."""
    return absolute(a).max(-1, keepdims=True)


@overload
def ratio(a: Array | float, b: jax.Array) -> jax.Array: ...
@overload
def ratio(a: Array | float, b: Array | float) -> Array: ...
def ratio(a: Array | float, b: Array | float) -> Array:
    """a / b where b is positive, and else 0, in value and in every derivative."""
    xp, positive = namespace(a, b), b > 0
    return xp.where(positive, a / xp.where(positive, b, 1), 0)


def is_traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def fetched(tree: T) -> T:
    """Device arrays as NumPy's, in one wait. They are copies, since JAX's own are read-only."""
    return jax.tree.map(np.array, jax.device_get(tree))


def refuse_jax_sparse(name: str, value: object) -> None:
    """NumPy and JAX would take such a matrix for a list, and read it one entry at a time."""
    if type(value).__module__.startswith("jax.experimental.sparse"):
        raise TypeError(
            f"{name} is a {type(value).__name__}, and jaxreg takes no jax.experimental.sparse "
            f"array. Pass {name}.todense(), or give the fit calls a SciPy sparse matrix."
        )
