"""The linear predictor eta = theta_0 + X theta_1..n, for X and theta in the user's own units.

Predictions, scores and `cost` use this. The product runs wherever X is: in NumPy or SciPy for an
array on the host, and as one compiled program for a JAX array.
"""

import math

import jax
import jax.numpy as jnp

from jaxreg.design.host_matrix import Stored
from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.meshes import first_axis_split
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import kernel, on_cpu, room_for


def predictor(X: Stored | jax.Array, theta: Array) -> Array:
    """Return eta, of shape (m, ...), for X of shape (m, n) and theta of shape (..., n + 1)."""
    if isinstance(X, jax.Array):
        return _compiled_predictor(X, theta)
    return _predictor(X, theta)


def _predictor(X: Stored | jax.Array, theta: Array) -> Array:
    """Flatten the leading axes of theta, so that one product serves all its vectors."""
    m, n = X.shape
    n_vectors = theta[..., 0].size
    slopes = theta[..., 1:].reshape(n_vectors, n)

    if isinstance(X, jax.Array):
        eta = _device_product(slopes, X)
    elif isinstance(X, Array):
        eta = matmul(slopes, X.T)
    else:
        eta = (X @ slopes.T).T
    eta += theta[..., 0].reshape(-1, 1)

    eta = eta.reshape(*theta.shape[:-1], m)
    return namespace(eta).moveaxis(eta, -1, 0)


def _sharded_like_rows(X: jax.Array, theta: Array) -> jax.P:
    return jax.P(first_axis_split(X))


_compiled_predictor = kernel(result=_sharded_like_rows)(_predictor)


def _device_product(slopes: Array, X: Array) -> Array:
    """Return slopes X', in the dtype of the slopes.

    If X has another dtype, such as int8, a cast copy of all of it might not fit on an accelerator.
    """
    m, n = X.shape
    dtype = slopes.dtype
    # Under `jax.export` a shape may be symbolic, and then no block size can be chosen.
    if X.dtype == dtype or on_cpu() or jax.export.is_symbolic_dim(m * n):
        return matmul(slopes, X.astype(dtype).T)

    width = room_for(m, dtype)
    if n <= width:
        return matmul(slopes, X.astype(dtype).T)
    return _product_by_column_blocks(slopes, X, width)


def _product_by_column_blocks(slopes: Array, X: Array, width: int) -> Array:
    """Return slopes X', casting `width` columns of X at a time.

    The blocks are of columns, so that rows which are spread over several devices stay there.
    """
    n = X.shape[1]
    dtype = slopes.dtype

    def add_block(i: Array, total: Array) -> Array:
        # The last block steps back to keep its size, and masks the columns that it repeats.
        start = jnp.minimum(i * width, n - width)
        block_slopes = jax.lax.dynamic_slice_in_dim(slopes, start, width, axis=1)
        block = jax.lax.dynamic_slice_in_dim(X, start, width, axis=1)
        is_new = start + jnp.arange(width) >= i * width
        return total + matmul(block_slopes * is_new, block.astype(dtype).T)

    first_block = matmul(slopes[:, :width], X[:, :width].astype(dtype).T)
    return jax.lax.fori_loop(1, math.ceil(n / width), add_block, first_block)
