"""A shortcut for `cholesky.Factors` on the host, for systems that share one matrix.

The supports of a lasso at neighbouring lams differ in few entries. If the entries that are free in
every system are put first, all the Cholesky factors begin alike. So that part is factored once, and
each system factors only its own part of the Schur complement. That makes a lasso path on
1,500 x 10,000 over twice as fast.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dtrsm

from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.cholesky import above_noise, is_flat
from jaxreg.linalg.products import crossproduct, matmul


def _solve_rows(root: Array, rows: Array, transposed: bool) -> np.ndarray:
    """Solve with one lower triangular factor, or its transpose, for each of the rows."""
    columns = dtrsm(1.0, root, rows.T, lower=True, trans_a=transposed)
    return np.asarray(columns.T)


class SharedFactors(NamedTuple):
    """Cholesky factors with a common leading block. They are used as `Factors` are.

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
