"""Solves with one symmetric matrix on many supports that differ in a few entries.

The entries that all supports share are factored once. Each support then needs only a small solve
with the Schur complement on its other entries (Gill, Murray, Saunders and Wright, 1990, "A
Schur-complement method for sparse quadratic programming").
"""

import numpy as np
from scipy.linalg import lapack

from jaxreg.linalg.products import crossproduct, matmul

# A support this small is factored whole in less time than it takes to split it.
_SMALL = 48
# So many of the smallest shared entries stay out of the shared factor, as they may soon leave.
_AT_RISK = 12
# A squared pivot within this multiple of the jitter belongs to a dependent column.
_FLAT = 100


class SupportSolver:
    """For a positive semidefinite matrix, whose entries have the relative error `eps`."""

    def __init__(self, matrix: np.ndarray, eps: float) -> None:
        size, diagonal = len(matrix), matrix.diagonal()
        self._scale = np.maximum(diagonal, eps * diagonal.max() + np.finfo(float).tiny) ** -0.5
        # The jitter lets Cholesky cross a flat direction, with a step so long that it meets a wall.
        self._jitter = 20 * eps + 2 * size * np.finfo(float).eps
        self._matrix = matrix * self._scale
        self._matrix *= self._scale[:, None]
        np.fill_diagonal(self._matrix, 1 + self._jitter)
        self._shared, self._rest = np.zeros(0, int), np.arange(size)
        self._root = self._coupling = np.zeros((0, size))
        self._complement, self._shared_pivot = self._matrix, 1.0

    def solve(
        self, supports: np.ndarray, rhs: np.ndarray, theta: np.ndarray, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's solution on its support, and the least squared pivot that is not flat.

        Entries that are small in `theta` are expected to leave first. A right side below `noise`
        moves nothing along a flat direction.
        """
        if len(self._matrix) > _SMALL:
            self._share(supports.all(0), theta)
        rhs, pivots = rhs * self._scale, np.full(len(rhs), self._shared_pivot)
        if len(self._shared):
            half = lapack.dtrtrs(self._root, rhs[:, self._shared].T, trans=1)[0].T
            rhs, supports = rhs[:, self._rest] - matmul(half, self._coupling), supports[:, self._rest]
        x = np.zeros(rhs.shape)
        for row, support in enumerate(supports):
            if len(at := support.nonzero()[0]):
                x[row, at], pivot = self._solve_rest(at, rhs[row, at], noise[row])
                pivots[row] = min(pivot, self._shared_pivot)
        if len(self._shared):
            half -= matmul(x, self._coupling.T)
            rest, x = x, np.empty(theta.shape)
            x[:, self._rest], x[:, self._shared] = rest, lapack.dtrtrs(self._root, half.T)[0].T
        return x * self._scale, pivots

    def _solve_rest(self, at: np.ndarray, rhs: np.ndarray, noise: float) -> tuple[np.ndarray, float]:
        block = self._complement.take(at, 0).take(at, 1)
        root, x, failed = lapack.dposv(block.T, rhs)
        if not failed and (pivot := min(root.diagonal().tolist()) ** 2) > _FLAT * self._jitter:
            return x, pivot
        root, jitter = self._factor(block)
        pivots, half = root.diagonal(), lapack.dtrtrs(root, rhs, trans=1)[0]
        flat = pivots**2 <= _FLAT * jitter
        half[flat & (abs(half) * pivots < noise * self._scale[self._rest[at]].max())] = 0
        return lapack.dtrtrs(root, half)[0], pivots[~flat].min(initial=1) ** 2

    def _factor(self, block: np.ndarray) -> tuple[np.ndarray, float]:
        """The Cholesky factor, and the jitter that it took to outweigh rounding."""
        jitter, (root, failed) = self._jitter, lapack.dpotrf(block.T, clean=False)
        while failed and jitter < 1:
            jitter *= 10
            root, failed = lapack.dpotrf(block.T + jitter * np.eye(len(block)), clean=False)
        return root, jitter

    def _share(self, common: np.ndarray, theta: np.ndarray) -> None:
        """Factor the shared entries anew if one has left, or if many more could be shared."""
        size = abs(theta).min(0) * common / self._scale
        count = np.count_nonzero(size) - _AT_RISK
        if common[self._shared].all() and count < self._counted + _SMALL - _AT_RISK:
            return
        self._counted = max(count, 0)
        shared = np.argsort(-size, kind="stable")[: self._counted]
        while len(shared):
            rows = self._matrix.take(shared, 0)
            self._root, jitter = self._factor(rows.take(shared, 1))
            pivots = self._root.diagonal() ** 2
            if pivots.min() > _FLAT * jitter:
                break
            shared = shared[pivots > _FLAT * jitter]
        self._shared, self._rest = shared, np.delete(np.arange(len(size)), shared)
        self._complement = self._matrix.take(self._rest, 0).take(self._rest, 1)
        self._shared_pivot = pivots.min() if len(shared) else 1.0
        if len(shared):
            self._coupling = lapack.dtrtrs(self._root, rows.take(self._rest, 1), trans=1)[0]
            self._complement -= crossproduct(self._coupling)

    _counted = 0  # how many entries could have been shared at the last factorization
