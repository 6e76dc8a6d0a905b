"""Dense factorizations, by SciPy's LAPACK for NumPy arrays and by JAX for the rest."""

import jax.numpy as jnp
import numpy as np
import scipy.linalg

from jaxreg.linalg import lapack
from jaxreg.linalg.arrays import Array


def diagonal_of(matrix: Array) -> Array:
    """JAX's own `diagonal` is a gather, which takes longer to compile."""
    if isinstance(matrix, np.ndarray):
        return matrix.diagonal()
    return jnp.where(jnp.eye(len(matrix), dtype=bool), matrix, 0).sum(0)


def inverse_root(matrix: Array) -> Array:
    """The upper triangular B with B' matrix B = I, or NaN if the matrix is not positive."""
    if not isinstance(matrix, np.ndarray):
        eye = jnp.eye(len(matrix), dtype=matrix.dtype)
        return lapack.solve_forward(lapack.cholesky(matrix), eye).T
    root, failed = scipy.linalg.lapack.dpotrf(matrix.T)
    if failed:
        return np.full_like(matrix, np.nan)
    return scipy.linalg.lapack.dtrtri(root, overwrite_c=True)[0]


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Rising eigenvalues of a symmetric matrix, and its eigenvectors as columns."""
    if not isinstance(matrix, np.ndarray):
        return lapack.eigh(matrix)
    return scipy.linalg.eigh(matrix.T, driver="evd", check_finite=False)


def qr(matrix: Array) -> tuple[Array, Array]:
    """The thin QR factorization."""
    if not isinstance(matrix, np.ndarray):
        return lapack.qr(matrix)
    return scipy.linalg.qr(matrix, mode="economic", check_finite=False)
