"""Cholesky factors of many principal submatrices of one matrix, on the host.

The supports of neighbouring lams of a lasso differ in few entries. With the common entries first,
all their factors begin alike. So that part is factored once, and each system factors only its own
part of the Schur complement. That makes a lasso path on 1,500 x 10,000 over twice as fast.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dtrsm

from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.cholesky import above_noise, is_flat
from jaxreg.linalg.products import crossproduct, matmul


def _solve_rows(root: Array, rows: Array, transposed: bool) -> np.ndarray:
    """With a lower triangular factor or its transpose, for each of the rows."""
    return np.asarray(dtrsm(1.0, root, rows.T, lower=True, trans_a=transposed).T)


class SharedFactors(NamedTuple):
    """It answers as `Factors` does. Each factor is [[root, 0], [edge, own_root]]."""

    common: np.ndarray  # the entries that are free in every system
    rest: np.ndarray  # those that are free in some
    root: Array
    edge: np.ndarray  # (rest, common)
    own_roots: Array
    free: Array
    pivots: Array
    flat: Array

    @classmethod
    def of(cls, matrix: Array, diagonal: Array, free: Array, jitter: Array) -> "SharedFactors":
        """For a stack of one matrix. The systems must have the same diagonal."""
        in_all = free.all(0)
        common = np.flatnonzero(in_all)
        rest = np.flatnonzero(free.any(0) & ~in_all)
        raised = diagonal[0] * (1 + jitter.max())

        whole = np.asarray(matrix[0])
        corner = whole.take(common, 0).take(common, 1)
        np.fill_diagonal(corner, raised[common])
        [root] = dense.cholesky(corner[None])
        rows = whole.take(rest, 0)
        edge = _solve_rows(root, rows.take(common, 1), transposed=False)

        complement = rows.take(rest, 1)
        np.fill_diagonal(complement, raised[rest])
        complement -= crossproduct(edge.T)
        own_diagonal = np.where(free[:, rest], complement.diagonal(), 1)
        own_roots = dense.cholesky(dense.masked(complement, free[:, rest], own_diagonal))

        pivots = np.ones(free.shape)
        pivots[:, common] = root.diagonal() ** 2
        pivots[:, rest] = dense.diagonal_of(own_roots) ** 2
        flat = is_flat(pivots, raised, jitter.max()) & free
        return cls(common, rest, root, edge, own_roots, free, pivots, flat)

    def solve(self, rhs: Array, noise: Array) -> Array:
        common = self.common
        rest = self.rest
        half = np.zeros(rhs.shape)
        half[:, common] = _solve_rows(self.root, rhs[:, common], transposed=False)
        left = (rhs[:, rest] - matmul(half[:, common], self.edge.T)) * self.free[:, rest]
        half[:, rest] = dense.solve_triangular(self.own_roots, left, transposed=False)
        half *= above_noise(half, self.pivots, self.flat, noise)

        solution = np.zeros(rhs.shape)
        solution[:, rest] = dense.solve_triangular(self.own_roots, half[:, rest], transposed=True)
        left = half[:, common] - matmul(solution[:, rest], self.edge)
        solution[:, common] = _solve_rows(self.root, left, transposed=True)
        return solution
