"""Sums within groups, and scattering, which NumPy and JAX spell differently."""

import jax.numpy as jnp
import numpy as np

from jaxreg.linalg.arrays import Array, namespace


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
