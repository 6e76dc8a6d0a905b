"""Kinds of design matrix. Every product with X that a solver makes is written here.

A matrix stands for Z = [1, X - centre] * inverse, where `inverse` has n + 1 entries.
Coefficients come as rows, shape (q, n + 1), so that one product serves many lambdas.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.objective.numerics import Array, kernel, matmul


class Dense(NamedTuple):
    x: Array  # (m, n)
    one: Array = 1.0  # what the intercept's column holds

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape

    def scaled(self, centre: Array, inverse: Array) -> "Dense":
        return Dense((self.x - centre) * inverse[1:], inverse[0])

    def times(self, theta: Array) -> Array:
        """Z theta', shape (m, q)."""
        return matmul(self.x, theta[:, 1:].T) + self.one * theta[:, 0]

    def back(self, s: Array) -> Array:
        """s' Z, shape (q, n + 1)."""
        return jnp.concatenate([self.one * s.sum(0)[:, None], matmul(s.T, self.x)], axis=1)

    def squares(self, h: Array) -> Array:
        """h' Z^2: the diagonal of Z' diag(h) Z for each column of h."""
        return Dense(self.x**2, self.one**2).back(h)

    def gram(self, h: Array) -> Array:
        """Z' diag(h) Z."""
        edge = self.one * self.back(h[:, None])[0]
        body = matmul((self.x * h[:, None]).T, self.x)
        return jnp.block([[edge[None, :]], [edge[1:, None], body]])

    def take(self, columns: Array) -> "Dense":
        return Dense(_take(self.x, columns))


@kernel()
def _take(x: Array, columns: Array) -> Array:
    return x[:, columns]


class Compressed(NamedTuple):
    """A matrix in compressed sparse row form."""

    data: Array
    indices: Array
    indptr: Array

    @classmethod
    def of(cls, matrix: Any, size: int) -> "Compressed":
        """From SciPy's CSR, with stored zeros added to the last row up to `size` entries."""
        spare = (0, size - matrix.nnz)
        indptr = np.append(matrix.indptr[:-1], size).astype(np.int32)
        indices = np.pad(matrix.indices.astype(np.int32), spare)
        return cls(*jax.device_put((np.pad(matrix.data, spare), indices, indptr)))

    def on_host(self, columns: int) -> Any:
        """As SciPy's CSR, without the zeros that pad it."""
        from scipy.sparse import csr_array

        data, indices, indptr = map(np.asarray, self)
        start = indptr[-2]
        end = start + len(np.trim_zeros(data[start:], "b"))
        parts = data[:end], indices[:end], np.append(indptr[:-1], end).astype(indptr.dtype)
        return csr_array(parts, shape=(len(indptr) - 1, columns))

    def dot(self, dense: Array) -> Array:
        from jax.experimental.sparse import BCSR

        return BCSR(tuple(self), shape=(len(self.indptr) - 1, len(dense))) @ dense


class Sparse(NamedTuple):
    """X = stored + shift. Centring is applied to products, so that zeros stay unstored."""

    by_row: Compressed
    by_column: Compressed
    shift: Array  # (n,)
    inverse: Array  # (n + 1,)

    @classmethod
    def of(cls, matrix: Any) -> "Sparse":
        """From a SciPy matrix of floats, which is left unchanged."""
        columns = matrix.tocsc(copy=True)
        columns.sum_duplicates()
        m, n = columns.shape
        # Only a column with no zeros can have a mean that dwarfs its spread: centre those now.
        counts, shift = np.diff(columns.indptr), np.zeros(n, columns.dtype)
        shift[counts == m] = columns.data[columns.indptr[:-1][counts == m]]
        columns.data -= np.repeat(shift, counts)
        return cls._stored(columns, shift, max(columns.nnz, 1))

    @classmethod
    def _stored(cls, columns: Any, shift: Array, size: int) -> "Sparse":
        both = Compressed.of(columns.tocsr(), size), Compressed.of(columns.T, size)
        return cls(*both, shift, np.ones(len(shift) + 1, shift.dtype))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.by_row.indptr) - 1, len(self.shift)

    def scaled(self, centre: Array, inverse: Array) -> "Sparse":
        return self._replace(shift=self.shift - centre, inverse=inverse)

    def times(self, theta: Array) -> Array:
        theta = theta * self.inverse
        return self.by_row.dot(theta[:, 1:].T) + (theta[:, 0] + matmul(theta[:, 1:], self.shift))

    def back(self, s: Array) -> Array:
        total = s.sum(0)[:, None]
        slopes = self.by_column.dot(s).T + total * self.shift
        return jnp.concatenate([total, slopes], axis=1) * self.inverse

    def squares(self, h: Array) -> Array:
        total, stored = h.sum(0)[:, None], self.by_column
        second = stored._replace(data=stored.data**2).dot(h).T
        slopes = second + self.shift * (2 * stored.dot(h).T + total * self.shift)
        return jnp.concatenate([total, jnp.maximum(slopes, 0)], axis=1) * self.inverse**2

    def gram(self, h: np.ndarray) -> np.ndarray:
        """On the host, since JAX cannot multiply two sparse matrices in bounded memory."""
        m, n = self.shape
        rows, columns = self.by_row.on_host(n), self.by_column.on_host(m)
        columns.data = columns.data * h[columns.indices]
        first = columns.sum(1)
        edge = first + h.sum() * self.shift
        body = (columns @ rows).toarray() + first[:, None] * self.shift + self.shift[:, None] * edge
        whole = np.block([[h.sum(), edge], [edge[:, None], body]])
        return whole * self.inverse * self.inverse[:, None]

    def take(self, columns: Array) -> "Sparse":
        part = self.by_column.on_host(self.shape[0])[columns].T
        # Sizes are powers of two, so that few programs are compiled.
        return self._stored(part, np.asarray(self.shift)[columns], 1 << part.nnz.bit_length())


def densified(rows: Any) -> Array:
    return rows.toarray() if hasattr(rows, "toarray") else rows


def host_predictor(X: Any, theta: np.ndarray) -> np.ndarray:
    """theta_0 + X theta_1..n in NumPy, for dense or SciPy X and theta of shape (n + 1, ...)."""
    slopes = theta[1:].reshape(len(theta) - 1, theta[0].size)
    return np.asarray(X @ slopes).reshape(X.shape[0], *theta.shape[1:]) + theta[0]
