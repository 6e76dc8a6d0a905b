"""Dense factorizations and solves that take either NumPy or JAX arrays.

NumPy arrays go to SciPy's LAPACK, and JAX arrays to `lapack.py`. A "stack" is a batch of matrices,
of shape (q, p, p). A failed Cholesky factorization or eigendecomposition gives NaN on both paths,
because compiled code cannot raise an error. A "root" is a Cholesky factor.

LAPACK reads a matrix by columns, while NumPy and JAX store it by rows. So a symmetric matrix is
passed as its transpose, which is the same matrix in the order that needs no copy.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from scipy.linalg.blas import dtrsm, dtrsv
from scipy.linalg.lapack import dposv, dpotrf, dtrtri

from jaxreg.linalg import lapack
from jaxreg.linalg.arrays import Array, namespace

# Up to this size, reading a whole matrix to find its diagonal costs next to nothing.
_MAX_MASKED_DIAGONAL = 64


def diagonal_of(matrices: Array) -> Array:
    """Return the diagonal of a matrix, or of each matrix in a stack."""
    size = matrices.shape[-1]
    if isinstance(matrices, np.ndarray) or size > _MAX_MASKED_DIAGONAL:
        return matrices.diagonal(0, -2, -1)

    # JAX's `diagonal` is a gather. A masked sum is slower to run, but quicker to compile.
    on_diagonal = jnp.eye(size, dtype=bool)
    return jnp.where(on_diagonal, matrices, 0).sum(-1)


def masked(matrices: Array, kept: Array, diagonal: Array) -> Array:
    """Return a new stack, with zeros in the rows and columns that are not kept.

    `kept` holds flags of shape (q, p), and `matrices` broadcasts to (q, p, p). The rows of
    `diagonal` replace the whole diagonals, in the kept entries and in the others.
    """
    size = kept.shape[1]
    if namespace(matrices, kept, diagonal) is jnp:
        both_kept = kept[:, None] & kept[..., None]
        off_diagonal = jnp.where(both_kept, matrices, 0)
        return jnp.where(jnp.eye(size, dtype=bool), diagonal[..., None], off_diagonal)

    stack = np.empty((*kept.shape, size))
    stack[:] = matrices
    dropped = ~kept
    stack[dropped] = 0
    stack.mT[dropped] = 0
    # This `einsum` returns the diagonals as a view that can be written to.
    np.einsum("fii->fi", stack)[:] = diagonal
    return stack


def _map_over_stack(routine: Callable[..., Array], *stacks: Array) -> Array:
    """Return `jax.vmap(routine)(*stacks)`. One matrix skips `vmap`, which compiles more slowly."""
    if len(stacks[0]) == 1:
        elements = [stack[0] for stack in stacks]
        return routine(*elements)[None]
    return jax.vmap(routine)(*stacks)


def cholesky(stack: Array) -> Array:
    """Return the lower Cholesky factor of each matrix, or NaN if it is not positive definite.

    A NumPy stack must be in float64 and in C order, as `masked` returns it. It is overwritten, and
    the upper triangles of the result are not cleared.
    """
    if not isinstance(stack, np.ndarray):
        return _map_over_stack(lapack.cholesky, stack.mT)

    roots = stack.mT
    for matrix in roots:
        _, failed = dpotrf(matrix, lower=True, clean=False, overwrite_a=True)
        if failed:
            matrix[:] = np.nan
    return roots


def solve_triangular(roots: Array, rhs: Array, transposed: bool) -> Array:
    """Solve with each factor from `cholesky`, or with its transpose, for its row of `rhs`."""
    if not isinstance(roots, np.ndarray):
        routine = lapack.solve_backward if transposed else lapack.solve_forward
        return _map_over_stack(routine, roots, rhs)

    # The arguments after the row are incx, offx, lower and trans.
    pairs = zip(roots, rhs, strict=True)
    return np.array([dtrsv(root, row, 1, 0, True, transposed) for root, row in pairs])


def solve(stack: Array, rhs: Array) -> Array:
    """Solve with each matrix of the stack for its row of `rhs`, by LU factorization.

    A singular matrix raises an error in NumPy, and gives values that are not finite in JAX.
    """
    if namespace(stack, rhs) is jnp:
        return _map_over_stack(lapack.solve, stack, rhs)
    return np.linalg.solve(stack, rhs[..., None])[..., 0]


def solve_upper(matrix: Array, rhs: Array) -> Array:
    """Solve with one upper triangular matrix, for each column of `rhs`."""
    if namespace(matrix, rhs) is jnp:
        return lapack.solve_backward(matrix.T, rhs)
    return dtrsm(1.0, matrix, rhs)


def solve_positive(matrix: Array, rhs: Array) -> Array:
    """Solve with one symmetric matrix for each column of `rhs`, by Cholesky factorization.

    The result is NaN if the matrix is not positive definite.
    """
    if namespace(matrix, rhs) is jnp:
        root = lapack.cholesky(matrix.T)
        return lapack.solve_backward(root, lapack.solve_forward(root, rhs))

    _, solution, failed = dposv(matrix.T, rhs, lower=True)
    return rhs * np.nan if failed else solution


def inverse_root(matrix: Array) -> Array:
    """Return B = inv(L)', where matrix = L L'. B is upper triangular, and B' matrix B = I.

    The result is NaN if the matrix is not positive definite.
    """
    if not isinstance(matrix, np.ndarray):
        identity = jnp.eye(len(matrix), dtype=matrix.dtype)
        root = lapack.cholesky(matrix.T)
        return lapack.solve_forward(root, identity).T

    root, failed = dpotrf(matrix.T, lower=True)
    if failed:
        return matrix * np.nan
    inverse, _ = dtrtri(root, lower=True, overwrite_c=True)
    return inverse.T


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Return a symmetric matrix's eigenvalues, in rising order, and its eigenvectors as columns."""
    if not isinstance(matrix, np.ndarray):
        return lapack.eigh(matrix.T)

    if not np.isfinite(matrix).all():
        # SciPy would raise an error here, whereas JAX returns NaN.
        return matrix[0] * np.nan, matrix * np.nan
    return scipy.linalg.eigh(matrix.T, driver="evd", check_finite=False)


def qr(matrix: Array) -> tuple[Array, Array]:
    """Return Q and R of the thin QR factorization."""
    if not isinstance(matrix, np.ndarray):
        return lapack.qr(matrix)
    return scipy.linalg.qr(matrix, mode="economic", check_finite=False)
