"""Cholesky solves for a batch of positive semidefinite systems, each on its own free entries.

A Newton step of a lasso moves only some coefficients, the "free" ones, and these differ between the
fits of a batch. To keep one shape for all, the rows and columns of the other entries are replaced
by those of the identity matrix, and their solution is 0.

A system may be singular, as when two columns of X are equal. So its diagonal is first multiplied by
1 + jitter, for a tiny jitter. A "pivot" is the square of a diagonal entry of the factor. A column
that depends on earlier ones has a pivot that comes from the jitter alone, and is called "flat". The
solution can be very long in a flat direction, which lets a Newton step follow that direction as far
as a kink of the penalty.

The main callers are `matrices.py` and `jittered_cholesky.py` in `newton/hessians/`. Shapes are for
q systems of p unknowns each.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dtrsm

from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.products import crossproduct, matmul

# A pivot is flat if it is within this multiple of what the jitter added to its diagonal entry. The
# margin allows for the jitter of the columns that it depends on. The value is a tuning choice.
_FLAT_PIVOT_MARGIN = 100


def is_flat(pivots: Array, diagonal: Array, jitter: Array | float) -> Array:
    """Return which pivots are so small that they come from the jitter alone."""
    return pivots < _FLAT_PIVOT_MARGIN * jitter * diagonal


def above_noise(forward: Array, pivots: Array, flat: Array, noise: Array | float) -> Array:
    """Return which entries of the forward solution, L^-1 rhs, to keep.

    A flat pivot magnifies whatever it divides. So a flat entry is dropped if it could be due to
    `noise`, the rounding error in rhs.
    """
    # forward * sqrt(pivot) is what was left of rhs at that entry, before the division.
    within_noise = forward**2 * pivots < noise**2
    return ~(flat & within_noise)


class Factors(NamedTuple):
    """The Cholesky factors of a batch of systems."""

    root: Array  # (q, p, p), the lower factors L. A factorization that failed holds NaN.
    free: Array  # (q, p), flags for the entries that each system solves for
    pivots: Array  # (q, p), the squared diagonal of L
    flat: Array  # (q, p), flags for the free entries whose pivot is all jitter

    @classmethod
    def of(cls, matrices: Array, diagonal: Array, free: Array, jitter: Array | float) -> "Factors":
        """Factor one system for each row of `free`.

        Args:
            matrices: The entries off the diagonal, of shape (q, p, p), or (1, p, p) if shared.
            diagonal: The diagonal of each system, which replaces that of `matrices`.
            free: Flags of shape (q, p) for the entries to solve for.
            jitter: The share by which to raise the diagonal.
        """
        xp = namespace(free, diagonal)
        jittered = xp.where(free, diagonal * (1 + jitter), 1)
        root = dense.cholesky(dense.masked(matrices, free, jittered))
        pivots = dense.diagonal_of(root) ** 2
        return cls(root=root, free=free, pivots=pivots, flat=is_flat(pivots, jittered, jitter))

    def solve(self, rhs: Array, noise: Array | float = 0.0) -> Array:
        """Solve each system for its row of `rhs`, whose rounding error is `noise`."""
        forward = dense.solve_triangular(self.root, rhs * self.free, transposed=False)
        forward *= above_noise(forward, self.pivots, self.flat, noise)
        return dense.solve_triangular(self.root, forward, transposed=True)


def _solve_rows(root: Array, rows: Array, transposed: bool) -> np.ndarray:
    """Solve with one lower triangular factor, or its transpose, for each of the rows."""
    columns = dtrsm(1.0, root, rows.T, lower=True, trans_a=transposed)
    return np.asarray(columns.T)


class SharedFactors(NamedTuple):
    """A shortcut for `Factors` on the host, for systems that share one matrix.

    The supports of a lasso at neighbouring lams differ in few entries. If the entries that are free
    in every system are put first, all the Cholesky factors begin alike. So that part is factored
    once, and each system factors only its own part of the Schur complement. That makes a lasso path
    on 1,500 x 10,000 over twice as fast.

    With the `common` entries first and the `rest` after them, the factor of system i is

        [ common_root    0              ]
        [ coupling       schur_roots[i] ]
    """

    common: np.ndarray  # the indices of the entries that are free in every system
    rest: np.ndarray  # the indices of the entries that are free in only some systems
    common_root: Array  # (common, common)
    coupling: np.ndarray  # (rest, common)
    schur_roots: Array  # (q, rest, rest), each system's factor of the Schur complement
    free: Array  # (q, p). This and the next two fields are as in `Factors`.
    pivots: Array
    flat: Array

    @classmethod
    def of(cls, matrix: Array, diagonal: Array, free: Array, jitter: Array) -> "SharedFactors":
        """Factor one system for each row of `free`, as `Factors.of` does.

        `matrix` has shape (1, p, p), and all the rows of `diagonal` must be equal. Every system
        gets the largest of the jitters.
        """
        free_in_all = free.all(0)
        common = np.flatnonzero(free_in_all)
        rest = np.flatnonzero(free.any(0) & ~free_in_all)
        jittered = diagonal[0] * (1 + jitter.max())
        shared = np.asarray(matrix[0])

        # Factor the leading columns, which are the same for every system.
        common_block = shared.take(common, 0).take(common, 1)
        np.fill_diagonal(common_block, jittered[common])
        [common_root] = dense.cholesky(common_block[None])
        rest_rows = shared.take(rest, 0)
        coupling = _solve_rows(common_root, rest_rows.take(common, 1), transposed=False)

        # Each system factors the Schur complement on its own free entries.
        schur = rest_rows.take(rest, 1)
        np.fill_diagonal(schur, jittered[rest])
        schur -= crossproduct(coupling.T)
        rest_is_free = free[:, rest]
        schur_diagonals = np.where(rest_is_free, schur.diagonal(), 1)
        schur_roots = dense.cholesky(dense.masked(schur, rest_is_free, schur_diagonals))

        pivots = np.ones(free.shape)
        pivots[:, common] = common_root.diagonal() ** 2
        pivots[:, rest] = dense.diagonal_of(schur_roots) ** 2
        flat = is_flat(pivots, jittered, jitter.max()) & free
        return cls(common, rest, common_root, coupling, schur_roots, free, pivots, flat)

    def solve(self, rhs: Array, noise: Array) -> Array:
        """Solve each system for its row of `rhs`, whose rounding error is `noise`."""
        forward = self._solve_forward(rhs)
        forward *= above_noise(forward, self.pivots, self.flat, noise)
        return self._solve_backward(forward)

    def _solve_forward(self, rhs: Array) -> np.ndarray:
        """Return L^-1 rhs, by block forward substitution."""
        common = self.common
        rest = self.rest
        forward = np.zeros(rhs.shape)
        forward[:, common] = _solve_rows(self.common_root, rhs[:, common], transposed=False)

        remainder = rhs[:, rest] - matmul(forward[:, common], self.coupling.T)
        remainder = remainder * self.free[:, rest]
        forward[:, rest] = dense.solve_triangular(self.schur_roots, remainder, transposed=False)
        return forward

    def _solve_backward(self, forward: np.ndarray) -> np.ndarray:
        """Return L'^-1 forward, by block back substitution."""
        common = self.common
        rest = self.rest
        x = np.zeros(forward.shape)
        x[:, rest] = dense.solve_triangular(self.schur_roots, forward[:, rest], transposed=True)

        remainder = forward[:, common] - matmul(x[:, rest], self.coupling)
        x[:, common] = _solve_rows(self.common_root, remainder, transposed=True)
        return x
