"""eta for rows as the user gave them, computed where they are."""

import math

import jax
import jax.numpy as jnp

from jaxreg.design.host_matrix import Stored
from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.meshes import first_axis_split
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import kernel, on_cpu, room_for


def _device_product(slopes: Array, X: Array) -> Array:
    """slopes X', in the dtype of the slopes. A card casts X to that a block at a time.

    A block is some of the columns, so that rows which are spread over devices stay there.
    """
    (m, n), dtype = X.shape, slopes.dtype
    whole = X.dtype == dtype or on_cpu() or jax.export.is_symbolic_dim(m * n)
    if whole or n <= (width := room_for(m, dtype)):
        return matmul(slopes, X.astype(dtype).T)

    def add_block(i: Array, total: Array) -> Array:
        # The last block steps back to keep its size, and counts no column twice.
        start = jnp.minimum(i * width, n - width)
        own, block = (jax.lax.dynamic_slice_in_dim(a, start, width, 1) for a in (slopes, X))
        fresh = start + jnp.arange(width) >= i * width
        return total + matmul(own * fresh, block.astype(dtype).T)

    first = matmul(slopes[:, :width], X[:, :width].astype(dtype).T)
    return jax.lax.fori_loop(1, math.ceil(n / width), add_block, first)


def _predictor(X: Stored | jax.Array, theta: Array) -> Array:
    slopes = theta[..., 1:].reshape(theta[..., 0].size, X.shape[1])
    if isinstance(X, jax.Array):
        eta = _device_product(slopes, X)
    else:
        eta = matmul(slopes, X.T) if isinstance(X, Array) else (X @ slopes.T).T
    eta += theta[..., 0].reshape(-1, 1)
    return namespace(eta).moveaxis(eta.reshape(*theta.shape[:-1], X.shape[0]), -1, 0)


_in_one_program = kernel(result=lambda X, theta: jax.P(first_axis_split(X)))(_predictor)


def predictor(X: Stored | jax.Array, theta: Array) -> Array:
    """theta_0 + X theta_1..n, for theta of shape (..., n + 1). Rows come first in the result."""
    return _in_one_program(X, theta) if isinstance(X, jax.Array) else _predictor(X, theta)
