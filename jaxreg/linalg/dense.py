"""Dense factorizations, by SciPy's LAPACK for NumPy arrays and by JAX for the rest."""

import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import scipy.linalg
from scipy.linalg import lapack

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
        root = jnp.linalg.cholesky(matrix, symmetrize_input=False)
        return jax.scipy.linalg.solve_triangular(root, eye, lower=True).T
    root, failed = lapack.dpotrf(matrix.T)
    return np.full_like(matrix, np.nan) if failed else lapack.dtrtri(root, overwrite_c=True)[0]


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Rising eigenvalues of a symmetric matrix, and its eigenvectors as columns."""
    if not isinstance(matrix, np.ndarray):
        return jnp.linalg.eigh(matrix, symmetrize_input=False)
    return scipy.linalg.eigh(matrix.T, driver="evd", check_finite=False)


def qr(matrix: Array) -> tuple[Array, Array]:
    """The thin QR factorization."""
    if not isinstance(matrix, np.ndarray):
        return jnp.linalg.qr(matrix)
    return scipy.linalg.qr(matrix, mode="economic", check_finite=False)
