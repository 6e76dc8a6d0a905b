"""NumPy and SciPy matrices. Standardizing is a view: it acts on the products, and not on X."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import ClassVar, Self

import numpy as np
from scipy import sparse

from jaxreg.design.host_matrix import PIECE, ExplicitMatrix, HostMatrix, Stored, densified, pieces
from jaxreg.design.magnitudes import Magnitudes, nearest_to_zero, sample_stride
from jaxreg.design.moments import SAMPLE, sample_pivot
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.products import crossproduct, matmul

# A view loses digits as the square of a column's mean over its sd. Past this, X is centred first.
_FAR_FROM_ZERO = 2.0
# Below this share of stored entries, a sparse product beats BLAS on the same rows made dense.
_SPARSE_GRAM = 0.05
# Past so many columns, a product first picks out those in use if they are under this share.
_MANY_COLUMNS, _FEW_USED = 2048, 0.1


@dataclass(frozen=True)
class MatrixView(HostMatrix):
    """Z = [1, x + shift] * inv_scale. Subclasses multiply by the stored x."""

    x: Stored
    shift: np.ndarray  # (n,)
    inv_scale: np.ndarray  # (n + 1,)

    fits_that_repay_picking: ClassVar[int] = 1

    @staticmethod
    def of(X: Stored) -> "MatrixView":
        n = X.shape[1]
        if isinstance(X, np.ndarray):
            return DenseMatrix(X, np.zeros(n), np.ones(n + 1))
        return SparseMatrix.without_large_means(X)

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.x.shape[1]

    def scaled(self, centre: Array, inv_scale: Array) -> Self:
        return type(self)(self.x, self.shift - centre, np.asarray(inv_scale))

    def rows(self, part: slice | np.ndarray) -> Self:
        return type(self)(self.x[part], self.shift, self.inv_scale)

    def take(self, columns: np.ndarray) -> HostMatrix:
        return self._of_columns(columns)

    def _of_columns(self, columns: np.ndarray) -> Self:
        inv_scale = self.inv_scale[np.append(0, columns + 1)]
        return type(self)(self._columns(columns), self.shift[columns], inv_scale)

    def matvec(self, theta: Array) -> np.ndarray:
        if self.x.shape[1] > _MANY_COLUMNS and len(theta) >= self.fits_that_repay_picking:
            used = np.flatnonzero(theta[:, 1:].any(0))
            if len(used) < _FEW_USED * self.x.shape[1]:
                return self.take(used).matvec(theta[:, np.append(0, used + 1)])
        raw = np.multiply(theta, self.inv_scale)
        eta = self._times(raw[:, 1:].astype(self.x.dtype))
        eta += (raw[:, 0] + matmul(raw[:, 1:], self.shift))[:, None].astype(eta.dtype)
        return eta.T

    def rmatvec(self, s: Array) -> np.ndarray:
        total = s.sum(0, dtype=np.float64)[:, None]
        slopes = self._back(np.asarray(s)) + total * self.shift
        return np.concatenate([total, slopes], axis=1) * self.inv_scale

    def gram(self, h: Array) -> np.ndarray:
        h, n = np.asarray(h), self.x.shape[1]
        whole = np.empty((n + 1, n + 1))
        whole[0, 0], first = h.sum(dtype=np.float64), self._back(h[:, None])[0]
        whole[0, 1:] = whole[1:, 0] = edge = first + whole[0, 0] * self.shift
        whole[1:, 1:] = self._gram(h)
        if self.shift.any():
            whole[1:, 1:] += matmul(np.c_[first, self.shift], np.array([self.shift, edge]))
        whole *= self.inv_scale
        whole *= self.inv_scale[:, None]
        return whole

    def gram_diagonal(self, h: Array) -> np.ndarray:
        h = np.asarray(h)
        total, slopes = h.sum(0, dtype=np.float64)[:, None], self._back(h, power=2)
        if self.shift.any():
            slopes = slopes + self.shift * (2 * self._back(h) + total * self.shift)
        return np.concatenate([total, np.maximum(slopes, 0)], axis=1) * self.inv_scale**2

    def explicit(self) -> np.ndarray:
        z = np.empty((self.x.shape[0], self.x.shape[1] + 1), self.x.dtype)
        z[:, 0] = 1
        np.add(densified(self.x), self.shift, out=z[:, 1:], casting="same_kind")
        z *= self.inv_scale.astype(z.dtype)
        return z

    def pivot(self, weights: np.ndarray) -> np.ndarray:
        """A point about which sums of squares keep their digits."""
        raise NotImplementedError

    def magnitudes(self, weights: np.ndarray) -> Magnitudes:
        """Those of X as it was given. They only choose coordinates, so any rows may serve."""
        raise NotImplementedError

    def about(self, pivot: np.ndarray) -> HostMatrix:
        """[1, X - pivot], for the `pivot` that it gave."""
        return self.scaled(pivot, self.inv_scale)

    def _columns(self, columns: np.ndarray) -> Stored:
        raise NotImplementedError

    def _times(self, slopes: np.ndarray) -> np.ndarray:
        """slopes x', of shape (q, m)."""
        raise NotImplementedError

    def _back(self, s: np.ndarray, power: int = 1) -> np.ndarray:
        """s' x, of shape (q, n), with each entry of x raised to the power."""
        raise NotImplementedError

    def _gram(self, h: np.ndarray) -> np.ndarray:
        """x' diag(h) x."""
        parts = pieces(*self.x.shape)
        grams = (crossproduct(densified(self.x[at]) * np.sqrt(h[at])[:, None]) for at in parts)
        return reduce(np.add, grams)


class DenseMatrix(MatrixView):
    def take(self, columns: np.ndarray) -> HostMatrix:
        return ExplicitMatrix(self._of_columns(columns).explicit())

    def pivot(self, weights: np.ndarray) -> np.ndarray:
        if self.x.size >= PIECE:  # columns that already lie near 0 are used as they are
            rows = np.flatnonzero(weights)
            sample = self.x[rows[:: max(len(rows) // (SAMPLE // 4), 1)]]
            if (abs(sample.mean(0)) <= _FAR_FROM_ZERO * sample.std(0)).all():
                return np.zeros(self.x.shape[1], self.x.dtype)
        return np.asarray(sample_pivot(self.x, weights))

    def magnitudes(self, weights: np.ndarray) -> Magnitudes:
        rows = np.flatnonzero(weights)
        sample = self.x[rows[:: sample_stride(len(rows), self.shape[1])]]
        return Magnitudes.of(sample.astype(float))

    def about(self, pivot: np.ndarray) -> HostMatrix:
        if not pivot.any():
            return self
        z = np.ones((len(self.x), len(pivot) + 1), self.x.dtype)
        np.subtract(self.x, pivot, out=z[:, 1:])
        return ExplicitMatrix(z)

    def centred(self, pivot: np.ndarray) -> Self:
        """The same X, stored as its difference from `pivot`."""
        pivot = pivot.astype(self.x.dtype)
        return replace(self, x=np.subtract(self.x, pivot, order="C"), shift=self.shift + pivot)

    def suits(self, centre: Array, inv_scale: Array) -> bool:
        """Whether a view with this centre and scale would be accurate and quick."""
        far = abs(self.shift - centre) * inv_scale[1:] > _FAR_FROM_ZERO
        return self.x.flags.c_contiguous and not far.any()

    def _columns(self, columns: np.ndarray) -> np.ndarray:
        return self.x.take(columns, axis=1)

    def _times(self, slopes: np.ndarray) -> np.ndarray:
        return matmul(slopes, self.x.T)

    def _back(self, s: np.ndarray, power: int = 1) -> np.ndarray:
        return matmul(s.T, self.x if power == 1 else self.x**power)

    def _gram(self, h: np.ndarray) -> np.ndarray:
        return h[0] * crossproduct(self.x) if (h == h[0]).all() else super()._gram(h)


class SparseMatrix(MatrixView):
    x: sparse.csr_array
    fits_that_repay_picking = 2  # since that reads every entry

    @classmethod
    def without_large_means(cls, X: sparse.csr_array) -> Self:
        """Only a column with no zeros can have a mean that dwarfs its spread. Centre those."""
        x, (m, n) = sparse.csr_array(X), X.shape
        if not x.has_canonical_format:
            x = x.copy()
            x.sum_duplicates()
        if max(x.nnz, m, n) < 2**31:  # products then read a quarter less
            x.indices, x.indptr = (a.astype(np.int32, copy=False) for a in (x.indices, x.indptr))
        full = np.flatnonzero(np.bincount(x.indices, minlength=n) == m)
        shift = np.zeros(n, x.dtype)
        if m and len(full):  # about the value nearest to 0, since a wild cell would round the rest
            sample = x[:: sample_stride(m, len(full))][:, full].toarray()
            shift[full] = nearest_to_zero(sample)
        if shift.any():
            x = sparse.csr_array((x.data - shift[x.indices], x.indices, x.indptr), shape=(m, n))
        # With millions of columns, even these two would count.
        shift = shift.astype(np.float64) if shift.any() else np.broadcast_to(0.0, n)
        return cls(x, shift, np.broadcast_to(1.0, n + 1))

    def quadratic_forms(self, matrix: np.ndarray) -> np.ndarray:
        """z' matrix z for each row z of Z, where the matrix is symmetric."""
        scaled = matrix * self.inv_scale * self.inv_scale[:, None]
        constant = np.append(1, self.shift)  # Each row is this plus [0, x], before it is scaled.
        pull = matmul(scaled, constant)
        among_slopes = np.ascontiguousarray(scaled[1:, 1:])
        parts = (self.x[piece] for piece in pieces(*self.shape))
        squares = np.concatenate([x.multiply(x @ among_slopes).sum(1) for x in parts])
        return np.asarray(constant @ pull + 2 * (self.x @ pull[1:]) + squares)

    def matvec_by_group(self, theta: np.ndarray, group: np.ndarray) -> np.ndarray:
        """Each row of Z times the row of theta that belongs to its group."""
        raw = theta * self.inv_scale
        entries = self.x.tocoo()
        terms = entries.data * raw[group[entries.row], entries.col + 1]
        constants = raw[:, 0] + matmul(raw[:, 1:], self.shift)
        return constants[group] + np.bincount(entries.row, terms, len(group))

    def rmatvec_by_group(self, s: np.ndarray, group: np.ndarray, groups: int) -> np.ndarray:
        """s' Z within each group, of shape (groups, n + 1)."""
        members = sparse.csr_array((s, (group, np.arange(len(s)))), shape=(groups, len(s)))
        total = members.sum(1)[:, None]
        slopes = (members @ self.x).toarray() + total * self.shift
        return np.concatenate([total, slopes], axis=1) * self.inv_scale

    def block_rows(self, wanted: int) -> int:
        return self.x.shape[0]  # slicing would copy

    def pivot(self, weights: np.ndarray) -> np.ndarray:
        return self.shift

    def magnitudes(self, weights: np.ndarray) -> Magnitudes:
        return Magnitudes.of_sparse(self.x, self.shift)

    def _columns(self, columns: np.ndarray) -> sparse.csr_array:
        return self.x[:, columns]

    def _times(self, slopes: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray((self.x @ slopes.T).T)

    def _back(self, s: np.ndarray, power: int = 1) -> np.ndarray:
        x = self._transposed
        if power != 1:
            x = sparse.csc_array((x.data**power, x.indices, x.indptr), shape=x.shape)
        return (x @ s).T

    @cached_property
    def _transposed(self) -> sparse.csc_array:
        """A view, which takes longer to make than a small product does."""
        return self.x.T

    def _gram(self, h: np.ndarray) -> np.ndarray:
        if self.x.nnz > _SPARSE_GRAM * self.x.shape[0] * self.x.shape[1]:
            return super()._gram(h)
        return (self.x.T @ self.x.multiply(h[:, None]).tocsr()).toarray()
