"""Dense factorizations, by SciPy's LAPACK for NumPy arrays and by JAX for the rest."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from scipy.linalg.blas import dtrsm, dtrsv
from scipy.linalg.lapack import dposv, dpotrf, dtrtri

from jaxreg.linalg import lapack
from jaxreg.linalg.arrays import Array, namespace

_SMALL = 64  # reading the whole of a matrix of this size costs next to nothing


def diagonal_of(matrices: Array) -> Array:
    """JAX's own `diagonal` is a gather, which takes longer to compile and less time to run."""
    if isinstance(matrices, np.ndarray) or matrices.shape[-1] > _SMALL:
        return matrices.diagonal(0, -2, -1)
    return jnp.where(jnp.eye(matrices.shape[-1], dtype=bool), matrices, 0).sum(-1)


def masked(matrices: Array, kept: Array, diagonal: Array) -> Array:
    """For each row of `kept`, a matrix with this diagonal and only those rows and columns."""
    if namespace(matrices, kept, diagonal) is jnp:
        rest = jnp.where(kept[:, None] & kept[..., None], matrices, 0)
        return jnp.where(jnp.eye(kept.shape[1], dtype=bool), diagonal[..., None], rest)
    stack = np.empty((*kept.shape, kept.shape[1]))
    stack[:] = matrices
    stack[~kept] = stack.mT[~kept] = 0
    np.einsum("fii->fi", stack)[:] = diagonal
    return stack


def _for_each(routine: Callable[..., Array], *stacks: Array) -> Array:
    if len(stacks[0]) == 1:  # which is quicker to compile
        return routine(*(stack[0] for stack in stacks))[None]
    return jax.vmap(routine)(*stacks)


def cholesky(stack: Array) -> Array:
    """Lower triangular factors, with NaN for one that fails. The host overwrites the stack."""
    if not isinstance(stack, np.ndarray):
        return _for_each(lapack.cholesky, stack.mT)  # LAPACK reads by column, so this is no copy
    failed = [dpotrf(matrix, True, False, True)[1] for matrix in stack.mT]
    stack[np.flatnonzero(failed)] = np.nan
    return stack.mT


def solve_triangular(roots: Array, rhs: Array, transposed: bool) -> Array:
    """With each factor from `cholesky`, or its transpose, for one row of `rhs`."""
    if not isinstance(roots, np.ndarray):
        return _for_each(lapack.solve_backward if transposed else lapack.solve_forward, roots, rhs)
    pairs = zip(roots, rhs, strict=True)
    return np.array([dtrsv(root, row, 1, 0, True, transposed) for root, row in pairs])


def solve(stack: Array, rhs: Array) -> Array:
    """By LU, for each matrix of the stack and one row of `rhs`."""
    if namespace(stack, rhs) is jnp:
        return _for_each(lapack.solve, stack, rhs)
    return np.linalg.solve(stack, rhs[..., None])[..., 0]


def solve_upper(matrix: Array, rhs: Array) -> Array:
    """With one upper triangular matrix, for each column of `rhs`."""
    if namespace(matrix, rhs) is jnp:
        return lapack.solve_backward(matrix.T, rhs)
    return dtrsm(1.0, matrix, rhs)


def solve_positive(matrix: Array, rhs: Array) -> Array:
    """By Cholesky, for each column of `rhs`. The result is NaN if the matrix is not positive."""
    if namespace(matrix, rhs) is jnp:
        root = lapack.cholesky(matrix.T)
        return lapack.solve_backward(root, lapack.solve_forward(root, rhs))
    _, solution, failed = dposv(matrix.T, rhs, lower=True)
    return rhs * np.nan if failed else solution


def inverse_root(matrix: Array) -> Array:
    """The upper triangular B with B' matrix B = I, or NaN if the matrix is not positive."""
    if not isinstance(matrix, np.ndarray):
        eye = jnp.eye(len(matrix), dtype=matrix.dtype)
        return lapack.solve_forward(lapack.cholesky(matrix.T), eye).T
    root, failed = dpotrf(matrix.T, lower=True)
    return matrix * np.nan if failed else dtrtri(root, lower=True, overwrite_c=True)[0].T


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Rising eigenvalues of a symmetric matrix, and its eigenvectors as columns."""
    if not isinstance(matrix, np.ndarray):
        return lapack.eigh(matrix.T)
    if not np.isfinite(matrix).all():  # as in JAX, and where SciPy would raise
        return matrix[0] * np.nan, matrix * np.nan
    return scipy.linalg.eigh(matrix.T, driver="evd", check_finite=False)


def qr(matrix: Array) -> tuple[Array, Array]:
    """The thin QR factorization."""
    if not isinstance(matrix, np.ndarray):
        return lapack.qr(matrix)
    return scipy.linalg.qr(matrix, mode="economic", check_finite=False)
