"""Sums within groups, and other indexing that NumPy and JAX spell differently."""

import jax.numpy as jnp
import numpy as np

from jaxreg.linalg.arrays import Array, namespace


def totals(values: Array, label: Array) -> Array:
    """For each entry of the last axis, the sum of those with its label (0 to the axis' size)."""
    if namespace(values, label) is jnp:
        sums = jnp.zeros((*values.shape[:-1], len(label) + 1), values.dtype)
        return sums.at[..., label].add(values)[..., label]
    rows = values.size // max(len(label), 1)
    bins = (label + (len(label) + 1) * np.arange(rows)[:, None]).ravel()
    return np.bincount(bins, values.ravel()).take(bins).reshape(values.shape)


def scattered(values: Array, places: Array, size: int) -> Array:
    """Zeros of that size on the last axis, with the values in their places."""
    shape = *values.shape[:-1], size
    if namespace(values, places) is jnp:
        return jnp.zeros(shape, values.dtype).at[..., places].set(values)
    whole = np.zeros(shape, values.dtype)
    whole[..., places] = values
    return whole


def ratio(a: Array | float, b: Array) -> Array:
    """a / b where b is positive, and else 0, in value and in every derivative."""
    xp = namespace(a, b)
    return xp.where(b > 0, a / xp.where(b > 0, b, 1), 0)
