"""Z as a view of a dense or sparse X on the host. Standardizing acts on the products, not on X.

A standardized copy would double the memory of a large X, and centring would fill in a sparse one.
So a view keeps a stored matrix x, and stands for

    Z = [1, x + shift] * inv_scale.

Each product with Z is a product with x, plus a correction of low rank for the shift. x is usually
the user's X itself, and the shift is then minus the centre.

`MatrixView` holds those corrections. Its subclasses, `DenseMatrix` and `SparseMatrix`, supply the
products with x, in the methods named `_stored_...`. `block.py` documents the public products.
"""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import ClassVar, Self

import numpy as np
from scipy import sparse

from jaxreg.design.host_matrix import (
    PIECE_CELLS,
    ExplicitMatrix,
    HostMatrix,
    Stored,
    densified,
    pieces,
)
from jaxreg.design.magnitudes import Magnitudes, nearest_to_zero, sample_stride
from jaxreg.design.moments import PIVOT_SAMPLE_ROWS, sample_pivot
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.products import crossproduct, matmul

# The correction for the shift cancels much of a product with x. So a Gram matrix's rounding error
# grows as the square of a column's mean / sd. Above this ratio, a dense X is centred first.
_MAX_MEAN_OVER_SD = 2.0
# About this many rows are read to check that ratio, for which a rough estimate is enough.
_MEAN_CHECK_ROWS = PIVOT_SAMPLE_ROWS // 4

# Up to this share of nonzero cells, a sparse Gram product beats BLAS on the same rows made dense.
_MAX_SPARSE_GRAM_DENSITY = 0.05

# With more columns than this, `matvec` looks for the columns whose coefficients are not 0.
_MANY_COLUMNS = 2048
# If they are under this share, it copies them out and multiplies by them alone. Both values weigh
# the cost of that copy against the product, and are tuning choices.
_FEW_USED_SHARE = 0.1


@dataclass(frozen=True)
class MatrixView(HostMatrix):
    """A `Matrix` that stands for Z = [1, x + shift] * inv_scale, without forming it."""

    x: Stored  # (m, n)
    shift: np.ndarray  # (n,)
    inv_scale: np.ndarray  # (n + 1,)

    # `matvec` copies out the columns in use only if it has at least this many coefficient vectors.
    min_vectors_to_select_columns: ClassVar[int] = 1

    @staticmethod
    def of(X: Stored) -> "MatrixView":
        """Return the view that stands for [1, X]."""
        n = X.shape[1]
        if isinstance(X, np.ndarray):
            return DenseMatrix(X, shift=np.zeros(n), inv_scale=np.ones(n + 1))
        return SparseMatrix.without_large_means(X)

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.x.shape[1]

    def scaled(self, centre: Array, inv_scale: Array) -> Self:
        return type(self)(self.x, self.shift - centre, np.asarray(inv_scale))

    def rows(self, part: slice | np.ndarray) -> Self:
        return type(self)(self.x[part], self.shift, self.inv_scale)

    def take(self, columns: np.ndarray) -> HostMatrix:
        return self._view_of_columns(columns)

    def _view_of_columns(self, columns: np.ndarray) -> Self:
        inv_scale = self.inv_scale[np.append(0, columns + 1)]
        return type(self)(self._stored_columns(columns), self.shift[columns], inv_scale)

    def matvec(self, theta: Array) -> np.ndarray:
        """Return Z theta', by moving the scale into theta and the shift into its intercept."""
        n = self.x.shape[1]
        if n > _MANY_COLUMNS and len(theta) >= self.min_vectors_to_select_columns:
            used = np.flatnonzero(theta[:, 1:].any(0))
            if len(used) < _FEW_USED_SHARE * n:
                return self.take(used).matvec(theta[:, np.append(0, used + 1)])

        unscaled = np.multiply(theta, self.inv_scale)
        slopes = unscaled[:, 1:]
        eta = self._stored_matvec(slopes.astype(self.x.dtype))
        intercepts = unscaled[:, 0] + matmul(slopes, self.shift)
        eta += intercepts[:, None].astype(eta.dtype)
        return eta.T

    def rmatvec(self, s: Array) -> np.ndarray:
        total = s.sum(0, dtype=np.float64)[:, None]
        column_sums = self._stored_rmatvec(np.asarray(s)) + total * self.shift
        return np.concatenate([total, column_sums], axis=1) * self.inv_scale

    def gram(self, h: Array) -> np.ndarray:
        """Return Z' diag(h) Z, from x' diag(h) x and a correction of rank 2."""
        h = np.asarray(h)
        n = self.x.shape[1]
        total = h.sum(dtype=np.float64)
        stored_sums = self._stored_rmatvec(h[:, None])[0]  # h' x
        shifted_sums = stored_sums + total * self.shift  # h' (x + shift)

        gram = np.empty((n + 1, n + 1))
        gram[0, 0] = total
        gram[0, 1:] = shifted_sums
        gram[1:, 0] = shifted_sums
        gram[1:, 1:] = self._stored_gram(h)
        if self.shift.any():
            # This adds outer(stored_sums, shift) + outer(shift, shifted_sums).
            left = np.c_[stored_sums, self.shift]
            right = np.array([self.shift, shifted_sums])
            gram[1:, 1:] += matmul(left, right)

        gram *= self.inv_scale
        gram *= self.inv_scale[:, None]
        return gram

    def gram_diagonal(self, h: Array) -> np.ndarray:
        """Return the weighted sums of Z^2, from (x + shift)^2 = x^2 + shift (2 x + shift)."""
        h = np.asarray(h)
        total = h.sum(0, dtype=np.float64)[:, None]
        squares = self._stored_rmatvec(h, power=2)
        if self.shift.any():
            squares = squares + self.shift * (2 * self._stored_rmatvec(h) + total * self.shift)
        # Cancellation can leave a sum of squares just below 0.
        return np.concatenate([total, np.maximum(squares, 0)], axis=1) * self.inv_scale**2

    def explicit(self) -> np.ndarray:
        m, n = self.x.shape
        z = np.empty((m, n + 1), self.x.dtype)
        z[:, 0] = 1
        np.add(densified(self.x), self.shift, out=z[:, 1:], casting="same_kind")
        z *= self.inv_scale.astype(z.dtype)
        return z

    # `HostDesign.moments` calls the next three methods, on a view that is not yet standardized.

    def pivot(self, weights: np.ndarray) -> np.ndarray:
        """Return a point about which the columns' sums of squares keep their digits."""
        raise NotImplementedError

    def about(self, pivot: np.ndarray) -> HostMatrix:
        """Return the matrix [1, X - pivot], for a point that the method `pivot` returned."""
        return self.scaled(pivot, self.inv_scale)

    def magnitudes(self, weights: np.ndarray) -> Magnitudes:
        """Return the `Magnitudes` of X. They only choose coordinates, so any rows may serve."""
        raise NotImplementedError

    def _stored_columns(self, columns: np.ndarray) -> Stored:
        """Return a copy of these columns of x."""
        raise NotImplementedError

    def _stored_matvec(self, slopes: np.ndarray) -> np.ndarray:
        """Return slopes x', of shape (q, m)."""
        raise NotImplementedError

    def _stored_rmatvec(self, s: np.ndarray, power: int = 1) -> np.ndarray:
        """Return s' x, of shape (q, n), with each entry of x raised to the power."""
        raise NotImplementedError

    def _stored_gram(self, h: np.ndarray) -> np.ndarray:
        """Return x' diag(h) x. By default that is a sum over dense pieces of the rows."""

        def gram_of(piece: slice) -> np.ndarray:
            return crossproduct(densified(self.x[piece]) * np.sqrt(h[piece])[:, None])

        return reduce(np.add, map(gram_of, pieces(*self.x.shape)))


class DenseMatrix(MatrixView):
    """A view of a NumPy array."""

    def take(self, columns: np.ndarray) -> HostMatrix:
        # Selecting columns copies them anyway, so the copy may as well be standardized.
        return ExplicitMatrix(self._view_of_columns(columns).explicit())

    def pivot(self, weights: np.ndarray) -> np.ndarray:
        # With a pivot of 0, a large X can be read in place.
        if self.x.size >= PIECE_CELLS and self._all_columns_near_zero(weights):
            return np.zeros(self.x.shape[1], self.x.dtype)
        return np.asarray(sample_pivot(self.x, weights))

    def _all_columns_near_zero(self, weights: np.ndarray) -> bool:
        """Return whether a sample shows no column whose mean is large beside its spread."""
        rows = np.flatnonzero(weights)
        stride = max(len(rows) // _MEAN_CHECK_ROWS, 1)
        sample = self.x[rows[::stride]]
        near_zero = abs(sample.mean(0)) <= _MAX_MEAN_OVER_SD * sample.std(0)
        return bool(near_zero.all())

    def about(self, pivot: np.ndarray) -> HostMatrix:
        if not pivot.any():
            return self
        # The pivot must be subtracted before any product is taken, or the digits are already lost.
        z = np.ones((len(self.x), len(pivot) + 1), self.x.dtype)
        np.subtract(self.x, pivot, out=z[:, 1:])
        return ExplicitMatrix(z)

    def magnitudes(self, weights: np.ndarray) -> Magnitudes:
        rows = np.flatnonzero(weights)
        stride = sample_stride(len(rows), self.shape[1])
        sample = self.x[rows[::stride]]
        return Magnitudes.of(sample.astype(float))

    def suits(self, centre: Array, inv_scale: Array) -> bool:
        """Return whether a view with this centre and scale would be both accurate and quick."""
        far_from_zero = abs(self.shift - centre) * inv_scale[1:] > _MAX_MEAN_OVER_SD
        return self.x.flags.c_contiguous and not far_from_zero.any()

    def centred_copy(self, centre: np.ndarray) -> Self:
        """Return a view of the same matrix that stores x - centre, in C order."""
        centre = centre.astype(self.x.dtype)
        return replace(self, x=np.subtract(self.x, centre, order="C"), shift=self.shift + centre)

    def _stored_columns(self, columns: np.ndarray) -> np.ndarray:
        return self.x.take(columns, axis=1)

    def _stored_matvec(self, slopes: np.ndarray) -> np.ndarray:
        return matmul(slopes, self.x.T)

    def _stored_rmatvec(self, s: np.ndarray, power: int = 1) -> np.ndarray:
        return matmul(s.T, self.x if power == 1 else self.x**power)

    def _stored_gram(self, h: np.ndarray) -> np.ndarray:
        # Equal weights need no weighted copy, and so no pieces.
        if (h == h[0]).all():
            return h[0] * crossproduct(self.x)
        return super()._stored_gram(h)


class SparseMatrix(MatrixView):
    """A view of a SciPy matrix in compressed sparse row (CSR) form."""

    x: sparse.csr_array

    # Selecting columns reads every entry, so it costs as much as the product with one vector.
    min_vectors_to_select_columns = 2

    @classmethod
    def without_large_means(cls, X: sparse.csr_array) -> Self:
        """Return the view that stands for [1, X], with its full columns stored about a centre.

        A full column has an entry in every row, so centring it adds no entries. Any other column
        holds a 0, which keeps its unweighted mean within sqrt(m) standard deviations of 0.
        """
        x = _canonical(X)
        n = x.shape[1]
        centre = _centres_of_full_columns(x)

        # With millions of columns even the shift and the scale would count, so a constant is
        # broadcast where it can be.
        inv_scale = np.broadcast_to(1.0, n + 1)
        if not centre.any():
            return cls(x, np.broadcast_to(0.0, n), inv_scale)
        x = sparse.csr_array((x.data - centre[x.indices], x.indices, x.indptr), shape=x.shape)
        return cls(x, centre.astype(np.float64), inv_scale)

    # The next three methods serve the sandwich errors in `inference/sparse_jackknife.py`.

    def quadratic_forms(self, matrix: np.ndarray) -> np.ndarray:
        """Return z' matrix z for each row z of Z. The matrix must be symmetric."""
        # Before scaling, a row of Z is c + [0, x], with the same c = [1, shift] for every row. So
        # with A as the scaled matrix, the form is c'A c + 2 [0, x] A c + [0, x] A [0, x]'.
        scaled = matrix * self.inv_scale * self.inv_scale[:, None]
        constant = np.append(1, self.shift)
        times_constant = matmul(scaled, constant)

        among_slopes = np.ascontiguousarray(scaled[1:, 1:])
        x_pieces = (self.x[piece] for piece in pieces(*self.shape))
        quadratic = np.concatenate([x.multiply(x @ among_slopes).sum(1) for x in x_pieces])
        linear = 2 * (self.x @ times_constant[1:])
        return np.asarray(constant @ times_constant + linear + quadratic)

    def matvec_by_group(self, theta: np.ndarray, group: np.ndarray) -> np.ndarray:
        """Return Z[i] . theta[group[i]] for each row i, for theta of shape (groups, n + 1)."""
        unscaled = theta * self.inv_scale
        entries = self.x.tocoo()
        terms = entries.data * unscaled[group[entries.row], entries.col + 1]
        intercepts = unscaled[:, 0] + matmul(unscaled[:, 1:], self.shift)
        return intercepts[group] + np.bincount(entries.row, weights=terms, minlength=len(group))

    def rmatvec_by_group(self, s: np.ndarray, group: np.ndarray, groups: int) -> np.ndarray:
        """Return the sum of s[i] Z[i] over the rows i of each group, with shape (groups, n + 1)."""
        m = len(s)
        s_by_group = sparse.csr_array((s, (group, np.arange(m))), shape=(groups, m))
        total = s_by_group.sum(1)[:, None]
        column_sums = (s_by_group @ self.x).toarray() + total * self.shift
        return np.concatenate([total, column_sums], axis=1) * self.inv_scale

    def block_rows(self, wanted: int) -> int:
        """Return m, for a single block, because slicing a sparse matrix copies it."""
        return self.x.shape[0]

    def pivot(self, weights: np.ndarray) -> np.ndarray:
        """Return the point about which x is already stored, since any other would fill it in."""
        return self.shift

    def magnitudes(self, weights: np.ndarray) -> Magnitudes:
        return Magnitudes.of_sparse(self.x, self.shift)

    def _stored_columns(self, columns: np.ndarray) -> sparse.csr_array:
        return self.x[:, columns]

    def _stored_matvec(self, slopes: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray((self.x @ slopes.T).T)

    def _stored_rmatvec(self, s: np.ndarray, power: int = 1) -> np.ndarray:
        xt = self._transposed
        if power != 1:
            xt = sparse.csc_array((xt.data**power, xt.indices, xt.indptr), shape=xt.shape)
        return (xt @ s).T

    @cached_property
    def _transposed(self) -> sparse.csc_array:
        """Return x'. It copies nothing, but takes longer to make than a small product does."""
        return self.x.T

    def _stored_gram(self, h: np.ndarray) -> np.ndarray:
        m, n = self.x.shape
        if self.x.nnz > _MAX_SPARSE_GRAM_DENSITY * m * n:
            return super()._stored_gram(h)
        return (self.x.T @ self.x.multiply(h[:, None]).tocsr()).toarray()


def _canonical(X: sparse.csr_array) -> sparse.csr_array:
    """Return X with sorted indices and no duplicate entries. The user's matrix is not changed."""
    x = sparse.csr_array(X)
    if not x.has_canonical_format:
        x = x.copy()
        x.sum_duplicates()

    # With 32-bit indices in place of 64-bit ones, a product reads a quarter less memory.
    if max(x.nnz, *x.shape) <= np.iinfo(np.int32).max:
        x.indices = x.indices.astype(np.int32, copy=False)
        x.indptr = x.indptr.astype(np.int32, copy=False)
    return x


def _centres_of_full_columns(x: sparse.csr_array) -> np.ndarray:
    """Return a typical value of each column that has an entry in every row, and 0 for the rest."""
    m, n = x.shape
    full_columns = np.flatnonzero(np.bincount(x.indices, minlength=n) == m)
    centre = np.zeros(n, x.dtype)
    if m and len(full_columns):
        sampled_rows = x[:: sample_stride(m, len(full_columns))]
        # The mean would not do: one huge outlier would set it, and round all the other cells away.
        centre[full_columns] = nearest_to_zero(sampled_rows[:, full_columns].toarray())
    return centre
