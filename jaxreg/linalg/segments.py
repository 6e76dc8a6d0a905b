"""Sums within groups, and other indexing that NumPy and JAX spell differently."""

import jax.numpy as jnp
import numpy as np

from jaxreg.linalg.arrays import Array, namespace


def totals(values: Array, label: Array, labels: int | None = None) -> Array:
    """For each entry of the last axis, the sum of those with its label.

    By default, labels go from 0 to the size of that axis.
    """
    labels = labels or len(label) + 1
    if namespace(values, label) is jnp:
        sums = jnp.zeros((*values.shape[:-1], labels), values.dtype)
        return sums.at[..., label].add(values)[..., label]
    bins = (label + labels * np.arange(values.size // max(len(label), 1))[:, None]).ravel()
    return np.bincount(bins, values.ravel()).take(bins).reshape(values.shape)


def scattered(values: Array, places: Array, size: int) -> Array:
    """Zeros of that size on the last axis, with the values in their places."""
    shape = *values.shape[:-1], size
    if namespace(values, places) is jnp:
        return jnp.zeros(shape, values.dtype).at[..., places].set(values)
    whole = np.zeros(shape, values.dtype)
    whole[..., places] = values
    return whole
