"""Helpers that let one formula run on both NumPy and JAX arrays.

A formula asks its arguments which library they belong to, and calls that library:

    xp = namespace(theta, step)
    return xp.where(accepted, theta + step, theta)

On NumPy arrays this runs at once. On JAX arrays it can be traced and compiled.

Vectors are rows, so a batch of q vectors has shape (q, p). The reductions here return a column of
shape (q, 1), which broadcasts against the batch that it came from.
"""

from collections.abc import Callable
from types import ModuleType
from typing import TypeAlias, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = jax.Array | np.ndarray
# A linear map, given as a function that applies it to each row of its argument.
Operator: TypeAlias = Callable[[Array], Array]
T = TypeVar("T")

# The most coefficients for which a square matrix is ever built (128 MB in float64).
SQUARE_LIMIT = 4096

# `isinstance(x, jax.Array)` is slow, so `namespace` skips it for these common types.
_HOST_TYPES = {np.ndarray, np.float64, np.bool_, float}


def namespace(*arrays: object) -> ModuleType:
    """Return `jax.numpy` if any argument is a JAX array or tracer, and NumPy otherwise."""
    for array in arrays:
        if type(array) not in _HOST_TYPES and isinstance(array, jax.Array):
            return jnp
    return np


def epsilon(a: Array) -> float:
    """Return the machine epsilon of the array's dtype."""
    return float(np.finfo(a.dtype).eps)


def dot(a: Array, b: Array) -> Array:
    """Return the inner product of each row of `a` with the same row of `b`, as a column."""
    if namespace(a, b) is np:
        # `np.vecdot` would wake the threads of NumPy's BLAS. products.py says why that is slow.
        return np.einsum("...i,...i->...", a, b)[..., None]
    return (a * b).sum(-1, keepdims=True)


def absolute(a: Array) -> Array:
    """Return `abs(a)`. A type checker cannot follow the builtin for a union of array types."""
    return a.__abs__()


def any_in_row(flags: Array) -> Array:
    """Return whether each row has a flag that is set, as a column."""
    return cast(Array, flags.any(-1, keepdims=True))


def largest(a: Array) -> Array:
    """Return the largest magnitude in each row (its infinity norm), as a column."""
    return absolute(a).max(-1, keepdims=True)


@overload
def ratio(a: Array | float, b: jax.Array) -> jax.Array: ...
@overload
def ratio(a: Array | float, b: Array | float) -> Array: ...
def ratio(a: Array | float, b: Array | float) -> Array:
    """Return a / b where b is positive. Elsewhere the value and all its derivatives are 0."""
    xp = namespace(a, b)
    positive = b > 0
    # Masking the quotient alone would not do: a division by 0 still puts NaN in its derivative.
    quotient = a / xp.where(positive, b, 1)
    return xp.where(positive, quotient, 0)


def is_traced(tree: object) -> bool:
    """Return whether any leaf of the pytree is a tracer, as under `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def fetched(tree: T) -> T:
    """Return a pytree of device arrays as NumPy arrays, waiting for the device only once.

    The results are copies, because the arrays that JAX hands back are read-only.
    """
    return jax.tree.map(np.array, jax.device_get(tree))


def refuse_jax_sparse(name: str, value: object) -> None:
    """Raise a `TypeError` if the argument called `name` is a `jax.experimental.sparse` array.

    NumPy and JAX would take such a matrix for a list, and read it one entry at a time.
    """
    if type(value).__module__.startswith("jax.experimental.sparse"):
        raise TypeError(
            f"{name} is a {type(value).__name__}, and jaxreg takes no jax.experimental.sparse "
            f"array. Pass {name}.todense(), or give the fit calls a SciPy sparse matrix."
        )


def totals(values: Array, label: Array, labels: int | None = None) -> Array:
    """Replace each entry of the last axis by the sum of all the entries that have its label.

    For example, values [1, 2, 4] with `label` [0, 1, 0] give [5, 2, 5].

    Args:
        values: An array of shape (..., p).
        label: The group of each entry, as p integers from 0 to `labels` - 1.
        labels: The number of groups. The default is p + 1.
    """
    n_labels = labels or len(label) + 1
    if namespace(values, label) is jnp:
        zeros = jnp.zeros((*values.shape[:-1], n_labels), values.dtype)
        group_sums = zeros.at[..., label].add(values)
        return group_sums[..., label]

    # `bincount` takes only one axis, so each row of the values gets its own range of bins.
    n_rows = values.size // max(len(label), 1)
    first_bins = n_labels * np.arange(n_rows)[:, None]
    bins = (label + first_bins).ravel()
    bin_sums = np.bincount(bins, values.ravel())
    return bin_sums.take(bins).reshape(values.shape)


def scattered(values: Array, places: Array, size: int) -> Array:
    """Return zeros with a last axis of length `size`, and the values at the indices `places`."""
    shape = (*values.shape[:-1], size)
    if namespace(values, places) is jnp:
        return jnp.zeros(shape, values.dtype).at[..., places].set(values)

    result = np.zeros(shape, values.dtype)
    result[..., places] = values
    return result
