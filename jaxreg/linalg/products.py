"""Matrix products at the full precision of their dtype.

On the host they go through SciPy's BLAS, as the factorizations do. NumPy brings a second BLAS with
threads of its own, and a loop that takes turns between the two runs at half the speed.
"""

from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import blas

from jaxreg.linalg.arrays import Array

# BLAS starts no threads for fewer multiplications than this, and NumPy's call is the cheaper.
_SINGLE_THREADED = 8192


@overload
def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray: ...
@overload
def matmul(a: jax.Array, b: Array) -> jax.Array: ...
@overload
def matmul(a: Array, b: Array) -> Array: ...
def matmul(a: Array, b: Array) -> Array:
    """a @ b."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return _host_matmul(a, b)
    # A GPU's default would round float32 inputs to about three digits.
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def row_grams(a: Array) -> Array:
    """a_i a_i' for each matrix a_i of a stack."""
    return np.einsum("iak,ibk->iab", a, a) if isinstance(a, np.ndarray) else matmul(a, a.mT)


def weighted_totals(values: Array, weights: Array) -> Array:
    """The sum of each matrix of a stack, with a weight for each of its rows."""
    if isinstance(values, np.ndarray):
        return np.einsum("...ik,...i->...", values, weights)
    return jnp.einsum("...ik,...i->...", values, weights, precision=jax.lax.Precision.HIGHEST)


def _host_matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if b.ndim > 2 or a.size * b.size <= _SINGLE_THREADED * len(b):
        return a @ b
    if a.ndim != 2 or b.ndim != 2:
        product = _host_matmul(a.reshape(-1, len(b)), b.reshape(len(b), -1))
        return product.reshape(a.shape[:-1] + b.shape[1:])
    single = a.dtype == b.dtype == np.float32
    if len(a) == 1:
        matrix, transpose = _by_column(b.T)
        return (blas.sgemv if single else blas.dgemv)(1, matrix, a[0], trans=transpose)[None]
    if b.shape[1] == 1:
        return _host_matmul(b.T, a.T).T
    (left, transpose_left), (right, transpose_right) = _by_column(b.T), _by_column(a.T)
    gemm = blas.sgemm if single else blas.dgemm
    return gemm(1, left, right, trans_a=transpose_left, trans_b=transpose_right).T


def _by_column(a: np.ndarray) -> tuple[np.ndarray, bool]:
    """The matrix in the order that BLAS reads without a copy, and whether it is transposed."""
    return (a.T, True) if a.strides[0] > a.strides[1] else (a, False)


def crossproduct(a: np.ndarray, factor: float = 1.0) -> np.ndarray:
    """factor * a'a, at half the cost of a general product."""
    if a.size * a.shape[1] <= _SINGLE_THREADED:
        return factor * (a.T @ a)
    matrix, transpose = _by_column(a.T)
    upper = (blas.ssyrk if a.dtype == np.float32 else blas.dsyrk)(factor, matrix, trans=transpose)
    whole = upper.T + upper
    np.fill_diagonal(whole, upper.diagonal())
    return whole
