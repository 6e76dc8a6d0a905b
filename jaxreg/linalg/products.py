"""Matrix products at the full precision of their dtype. Use `matmul` in place of `@`.

On a GPU, JAX's default product rounds float32 inputs to about three digits. The products here ask
for full precision.

Large products of NumPy matrices go through SciPy's BLAS, as the factorizations do. NumPy brings a
second BLAS with its own threads, and a loop that alternates between the two runs at half the speed.
"""

from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import blas

from jaxreg.linalg.arrays import Array

# Up to this many multiplications BLAS starts no threads, and NumPy's call has less overhead.
_MAX_UNTHREADED_WORK = 8192


@overload
def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray: ...
@overload
def matmul(a: jax.Array, b: Array) -> jax.Array: ...
@overload
def matmul(a: Array, b: Array) -> Array: ...
def matmul(a: Array, b: Array) -> Array:
    """Return a @ b."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return _host_matmul(a, b)
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def row_grams(a: Array) -> Array:
    """Return a[i] @ a[i].T for each i. An array of shape (m, k, p) gives one of (m, k, k)."""
    if isinstance(a, np.ndarray):
        return np.einsum("iak,ibk->iab", a, a)
    return matmul(a, a.mT)


def weighted_totals(values: Array, weights: Array) -> Array:
    """Return the sum over i and k of weights[..., i] * values[..., i, k]."""
    if isinstance(values, np.ndarray):
        return np.einsum("...ik,...i->...", values, weights)
    return jnp.einsum("...ik,...i->...", values, weights, precision=jax.lax.Precision.HIGHEST)


def crossproduct(a: np.ndarray, factor: float = 1.0) -> np.ndarray:
    """Return factor * a'a for a NumPy matrix, at half the cost of a general product."""
    if a.size * a.shape[1] <= _MAX_UNTHREADED_WORK:
        return factor * (a.T @ a)

    syrk = blas.ssyrk if a.dtype == np.float32 else blas.dsyrk
    matrix, transpose = _column_major(a.T)
    upper = syrk(factor, matrix, trans=transpose)

    # `syrk` fills only the upper triangle. Adding its mirror image counts the diagonal twice.
    symmetric = upper.T + upper
    np.fill_diagonal(symmetric, upper.diagonal())
    return symmetric


def _host_matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return a @ b, by the routine of SciPy's BLAS that suits the shapes."""
    # The product takes a.size * b.size / len(b) multiplications. BLAS has no routine for a stack b.
    if b.ndim > 2 or a.size * b.size <= _MAX_UNTHREADED_WORK * len(b):
        return a @ b

    if a.ndim != 2 or b.ndim != 2:
        inner_size = len(b)
        product = _host_matmul(a.reshape(-1, inner_size), b.reshape(inner_size, -1))
        return product.reshape(a.shape[:-1] + b.shape[1:])

    is_float32 = a.dtype == b.dtype == np.float32
    if len(a) == 1:
        gemv = blas.sgemv if is_float32 else blas.dgemv
        matrix, transpose = _column_major(b.T)
        return gemv(1, matrix, a[0], trans=transpose)[None]
    if b.shape[1] == 1:
        return _host_matmul(b.T, a.T).T

    # BLAS writes its result by columns. So it computes b'a', whose transpose is a b in C order.
    gemm = blas.sgemm if is_float32 else blas.dgemm
    left, transpose_left = _column_major(b.T)
    right, transpose_right = _column_major(a.T)
    return gemm(1, left, right, trans_a=transpose_left, trans_b=transpose_right).T


def _column_major(a: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return `a` or its transpose, whichever BLAS reads without a copy, and True for the latter."""
    if a.strides[0] > a.strides[1]:
        return a.T, True
    return a, False
