"""Matrices in the host's memory: their base class, and the kind that stores Z itself.

Each is a `Matrix`, and `block.py` documents those methods. `HostMatrix` builds the Hessians of a
batch of fits, and of a model with several classes, from the simpler products of its subclasses.
These are `ExplicitMatrix` here, and the views of an unchanged X in `views.py`.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self, TypeAlias

import numpy as np
from scipy import sparse

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.products import crossproduct, matmul

# The forms in which X is kept on the host.
Stored: TypeAlias = np.ndarray | sparse.csr_array

# Work that needs a dense copy of the rows makes it in "pieces" of at most this many cells (16 MB).
PIECE_CELLS = 2**21
# A piece of a very wide matrix still has this many rows, to keep its products efficient. The exact
# value is a tuning choice.
_MIN_PIECE_ROWS = 128
# `class_gram` may store the products of all pairs of columns if they take at most this many cells.
_MAX_PAIR_CELLS = 2 * PIECE_CELLS


def densified(x: Stored) -> np.ndarray:
    """Return x as a dense array. One that is already dense is not copied."""
    return x.toarray() if sparse.issparse(x) else x  # type: ignore[union-attr, return-value]


def pieces(rows: int, width: int) -> list[slice]:
    """Return slices that cut the rows, each of `width` numbers, into pieces of bounded size."""
    size = max(PIECE_CELLS // max(width, 1), _MIN_PIECE_ROWS)
    return [slice(start, start + size) for start in range(0, rows, size)]


def _pair_products(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the elementwise product of each pair of rows, stored once, and an index into those.

    For the result (products, index), products[index[i, j]] equals vectors[i] * vectors[j].
    """
    vectors = np.ascontiguousarray(vectors)
    count, length = vectors.shape
    products = np.empty((count * (count + 1) // 2, length), vectors.dtype)
    index = np.empty((count, count), int)

    # The products of vector j with vectors 0 to j lie together, as in a packed triangular matrix.
    for j in range(count):
        start = j * (j + 1) // 2
        stop = start + j + 1
        np.multiply(vectors[: j + 1], vectors[j], out=products[start:stop])
        index[j, : j + 1] = index[: j + 1, j] = range(start, stop)
    return products, index


class HostMatrix:
    """The base class of a `Matrix` on the host. Both its rows and its columns can be selected."""

    @property
    def shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def block_rows(self, wanted: int) -> int:
        """Return how many rows to multiply at a time, if `wanted` rows would suit the caches."""
        return wanted

    def rows(self, part: slice | np.ndarray) -> Self:
        """Return the matrix of these rows."""
        raise NotImplementedError

    def take(self, columns: np.ndarray) -> "HostMatrix":
        raise NotImplementedError

    def explicit(self) -> np.ndarray:
        raise NotImplementedError

    def scaled(self, centre: Array, inv_scale: Array) -> Self:
        """Return [1, X - centre] * inv_scale, for a view that is not yet standardized."""
        raise NotImplementedError

    def matvec(self, theta: Array) -> np.ndarray:
        raise NotImplementedError

    def rmatvec(self, s: Array) -> np.ndarray:
        raise NotImplementedError

    def gram(self, h: Array) -> np.ndarray:
        raise NotImplementedError

    def gram_diagonal(self, h: Array) -> np.ndarray:
        raise NotImplementedError

    def grams(self, h: Array) -> np.ndarray:
        # Entry (j, k) of each Gram matrix is h . (z_j * z_k), so one product gives them all.
        products, index = self._column_pairs
        packed = matmul(np.asarray(h).T, products.T)
        return packed.take(index, axis=1)

    @cached_property
    def _column_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the `_pair_products` of the columns of Z."""
        return _pair_products(self.explicit().T)

    def class_gram(self, h: Array, coupling: Array | None, entries: Array | None) -> np.ndarray:
        """Return the Hessian over several classes, by the cheaper of two methods."""
        m, n_classes = h.shape
        if n_classes == 1:
            gram = self.gram(h[:, 0])
            return gram if entries is None else gram.take(entries, 0).take(entries, 1)

        width = self.shape[1] + 1
        if entries is None:
            entries = np.arange(n_classes * width)
        if coupling is None:
            coupling = 0 * h
        # Each entry of theta belongs to one class and one column of Z.
        classes, columns = np.divmod(entries, width)

        # For each row, the method by pairs takes about column_pairs * n_classes^2 / 2
        # multiplications, whichever entries are wanted. The other is counted as entries^2.
        column_pairs = width**2 // 2
        pairs_fit_in_memory = m * column_pairs <= _MAX_PAIR_CELLS
        pairs_are_cheaper = column_pairs * n_classes**2 <= 2 * len(entries) ** 2
        if pairs_fit_in_memory and pairs_are_cheaper:
            return self._class_gram_by_pairs(np.asarray(h), np.asarray(coupling), classes, columns)
        return self._class_gram_in_pieces(h, coupling, classes, columns)

    def _class_gram_by_pairs(
        self, h: np.ndarray, coupling: np.ndarray, classes: Array, columns: Array
    ) -> np.ndarray:
        """Return `class_gram` from one product, of the pairs of classes with the pairs of columns.

        This uses the symmetry of each block, as well as that of the whole matrix. It suits a narrow
        matrix of which most entries are wanted.
        """
        pair_weights, class_index = _pair_products(coupling.T)
        pair_weights *= -1
        pair_weights[class_index.diagonal()] = h.T
        column_products, column_index = self._column_pairs

        # The product below has shape (class pairs, column pairs). This indexes it once flattened.
        flat_index = class_index[classes].take(classes, axis=1) * len(column_products)
        flat_index += column_index[columns].take(columns, axis=1)
        return matmul(pair_weights, column_products.T).take(flat_index)

    def _class_gram_in_pieces(
        self, h: Array, coupling: Array, classes: Array, columns: Array
    ) -> np.ndarray:
        """Return `class_gram` as a sum over pieces of the rows, for the wanted entries alone."""
        # The entries rise, so those of each class form one slice.
        boundaries = np.searchsorted(classes, np.arange(h.shape[1] + 1))
        class_slices = [slice(start, stop) for start, stop in pairwise(boundaries)]

        total = None
        for rows in pieces(len(h), len(columns)):
            # This copy has a row for each entry, which holds that entry's column of Z.
            zt = np.ascontiguousarray(self.rows(rows).explicit().T, h.dtype)[columns]
            piece = _class_gram_of_piece(zt, h[rows], coupling[rows], class_slices)
            total = piece if total is None else total + piece
        return np.asarray(total)


def _class_gram_of_piece(
    zt: np.ndarray, h: Array, coupling: Array, class_slices: list[slice]
) -> np.ndarray:
    """Return `class_gram` for some rows. `zt` has shape (entries, rows), and is overwritten."""
    root_weights = np.sqrt(h.T)
    diagonal_blocks = []
    for of_class, root, factor in zip(class_slices, root_weights, coupling.T, strict=True):
        diagonal_blocks.append(crossproduct((zt[of_class] * root).T))
        zt[of_class] *= factor

    # One product gives all the blocks between classes. Those within a class are then replaced.
    gram = crossproduct(zt.T, -1.0)
    for of_class, block in zip(class_slices, diagonal_blocks, strict=True):
        gram[of_class, of_class] = block
    return gram


@dataclass(frozen=True)
class ExplicitMatrix(HostMatrix):
    """Z stored as a dense array, with its column of ones.

    The copy is worthwhile for a small X, or for the few columns that a lasso is working on.
    """

    z: np.ndarray  # (m, n + 1)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.z), self.z.shape[1] - 1

    def rows(self, part: slice | np.ndarray) -> Self:
        return type(self)(self.z[part])

    def take(self, columns: np.ndarray) -> Self:
        return type(self)(self.z.take(np.append(0, columns + 1), axis=1))

    def explicit(self) -> np.ndarray:
        return self.z

    def matvec(self, theta: Array) -> np.ndarray:
        return matmul(np.asarray(theta, self.z.dtype), self.z.T).T

    def rmatvec(self, s: Array) -> np.ndarray:
        return matmul(np.asarray(s).T, self.z)

    def gram(self, h: Array) -> np.ndarray:
        # Equal weights need no weighted copy of Z. Comparing the ends first usually saves a scan.
        if h[0] == h[-1] and (h == h[0]).all():
            return crossproduct(self.z, float(h[0]))
        return crossproduct(self.z * h[:, None] ** 0.5)

    def gram_diagonal(self, h: Array) -> np.ndarray:
        return matmul(np.asarray(h).T, self.z * self.z)
