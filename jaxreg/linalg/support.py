"""Solves with one symmetric matrix on many supports that differ in a few entries.

The entries that all supports share are factored once. Each support then needs only a small solve
with the Schur complement on its other entries (Gill, Murray, Saunders and Wright, 1990, "A
Schur-complement method for sparse quadratic programming").
"""

import numpy as np
from scipy.linalg import lapack

from jaxreg.linalg import stack
from jaxreg.linalg.products import crossproduct, matmul

# So many of the smallest shared entries stay out of the shared factor, as they may soon leave.
_AT_RISK = 10
# It takes so many more shared entries to repay a new factorization.
_WORTH_SHARING = 24
# Supports that differ in more entries than this are solved one by one, each on its own entries.
_MOST_STACKED = 96


class SupportSolver:
    """For a positive semidefinite matrix with the relative error `eps`, which it overwrites."""

    def __init__(self, matrix: np.ndarray, level: float, eps: float) -> None:
        self._scale, self._matrix = stack.equilibrate(matrix, level, eps), matrix
        self._jitter = stack.jitter_for(len(matrix), eps)
        self._shared, self._rest = np.zeros(0, int), np.arange(len(matrix))
        self._root = self._coupling = np.zeros((0, len(matrix)))
        self._complement, self._shared_pivot = matrix, 1.0
        self._candidates = 0  # how many entries could be shared at the last factorization

    def solve(
        self, supports: np.ndarray, rhs: np.ndarray, theta: np.ndarray, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `solve_stack`. Entries that are small in `theta` are expected to leave first."""
        self._share(np.asarray(supports.all(0)), theta)
        rhs, x = rhs * self._scale, np.zeros(rhs.shape)
        used = np.flatnonzero(supports[:, self._rest].any(0))
        tail, pivots = self._rest[used], np.ones(len(rhs))
        half, coupling = rhs[:, self._shared], self._coupling[:, used]
        if len(self._shared):
            half = lapack.dtrtrs(self._root, half.T, trans=1)[0].T
        if len(tail):
            x[:, tail], pivots = self._solve_rest(
                used,
                supports[:, tail],
                rhs[:, tail] - matmul(half, coupling),
                noise * self._scale[tail],
            )
        if len(self._shared):
            half -= matmul(x[:, tail], coupling.T)
            x[:, self._shared] = lapack.dtrtrs(self._root, half.T)[0].T
        return x * self._scale, np.minimum(pivots, self._shared_pivot)

    def _solve_rest(
        self, used: np.ndarray, supports: np.ndarray, rhs: np.ndarray, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """With the Schur complement, among those of its entries that are used."""
        if len(used) <= _MOST_STACKED or len(rhs) == 1:
            matrix = self._complement.take(used, 0).take(used, 1)
            return stack.solve_stack(matrix, supports, rhs, noise, self._jitter)
        x, pivots = np.zeros(rhs.shape), np.ones(len(rhs))
        for row in np.flatnonzero(supports.any(1)).tolist():
            own = np.flatnonzero(supports[row])
            x[row, own], [pivots[row]] = self._solve_rest(
                used[own], *(a[row : row + 1, own] for a in (supports, rhs, noise))
            )
        return x, pivots

    def _share(self, common: np.ndarray, theta: np.ndarray) -> None:
        """Factor the shared entries anew if one has left, or if many more could be shared."""
        size = abs(theta).min(0) * common
        count = max(int(np.count_nonzero(size)) - _AT_RISK, 0)
        if count < self._candidates + _WORTH_SHARING and common[self._shared].all():
            return
        self._candidates, shared = count, np.argsort(-size / self._scale, kind="stable")[:count]
        while len(shared):
            rows = self._matrix.take(shared, 0)
            self._root, flat = stack.factor(rows.take(shared, 1), self._jitter)
            if not flat.any():
                break
            shared = shared[~flat]
        self._shared, self._rest = shared, np.delete(np.arange(len(size)), shared)
        self._complement = self._matrix.take(self._rest, 0).take(self._rest, 1)
        self._coupling, self._shared_pivot = np.zeros((0, len(self._rest))), 1.0
        if len(shared):
            self._shared_pivot = self._root.diagonal().min() ** 2
            self._coupling = lapack.dtrtrs(self._root, rows.take(self._rest, 1), trans=1)[0]
            self._complement -= crossproduct(self._coupling)
