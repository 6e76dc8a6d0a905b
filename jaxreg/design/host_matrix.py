"""Matrices in the host's memory: what all kinds share, and the kind that holds Z itself."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np
from scipy import sparse

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.products import crossproduct, matmul

Stored: TypeAlias = np.ndarray | sparse.csr_array

# The most numbers in a dense piece that is made for a Gram matrix (16 MB).
PIECE = 2**21


def densified(x: Stored) -> np.ndarray:
    return x.toarray() if sparse.issparse(x) else x  # type: ignore[union-attr, return-value]


def pieces(rows: int, width: int) -> list[slice]:
    size = max(PIECE // max(width, 1), 128)
    return [slice(start, start + size) for start in range(0, rows, size)]


def _pair_products(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The product of each pair of rows, and for each pair where its product is."""
    rows, size = np.ascontiguousarray(rows), len(rows)
    products = np.empty((size * (size + 1) // 2, rows.shape[1]), rows.dtype)
    place = np.empty((size, size), int)
    for j in range(size):
        start = j * (j + 1) // 2
        np.multiply(rows[: j + 1], rows[j], out=products[start : start + j + 1])
        place[j, : j + 1] = place[: j + 1, j] = range(start, start + j + 1)
    return products, place


class HostMatrix:
    """A `Matrix` from which rows and columns can be picked."""

    @property
    def shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def block_rows(self, wanted: int) -> int:
        """How many rows to multiply at a time, if so many would suit the caches."""
        return wanted

    def rows(self, part: slice | np.ndarray) -> Self:
        raise NotImplementedError

    def take(self, columns: np.ndarray) -> "HostMatrix":
        raise NotImplementedError

    def explicit(self) -> np.ndarray:
        raise NotImplementedError

    def scaled(self, centre: Array, inv_scale: Array) -> Self:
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
        products, place = self._column_pairs
        return matmul(np.asarray(h).T, products.T).take(place, axis=1)

    @cached_property
    def _column_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        return _pair_products(self.explicit().T)

    def class_gram(self, h: Array, coupling: Array | None, entries: Array | None) -> np.ndarray:
        width = self.shape[1] + 1
        if h.shape[1] == 1:
            gram = self.gram(h[:, 0])
            return gram if entries is None else gram.take(entries, 0).take(entries, 1)
        every = np.arange(h.shape[1] * width)
        classes, columns = np.divmod(every if entries is None else entries, width)
        m, pairs, coupling = len(h), width**2 // 2, 0 * h if coupling is None else coupling
        if m * pairs <= 2 * PIECE and pairs * h.shape[1] ** 2 <= 2 * len(columns) ** 2:
            return self._class_gram_by_pairs(np.asarray(h), np.asarray(coupling), classes, columns)
        edges = np.searchsorted(classes, np.arange(h.shape[1] + 1))
        parts, total = list(map(slice, edges[:-1], edges[1:])), None
        for rows in pieces(len(h), len(columns)):
            zt = np.ascontiguousarray(self.rows(rows).explicit().T, h.dtype)[columns]
            roots, within = np.sqrt(h[rows].T), []
            for part, root, factor in zip(parts, roots, coupling[rows].T, strict=True):
                within.append(crossproduct((zt[part] * root).T))
                zt[part] *= factor
            piece = crossproduct(zt.T, -1.0)
            for part, block in zip(parts, within, strict=True):
                piece[part, part] = block
            total = piece if total is None else total + piece
        return np.asarray(total)

    def _class_gram_by_pairs(
        self, h: np.ndarray, coupling: np.ndarray, classes: Array, columns: Array
    ) -> np.ndarray:
        """For most of the entries of a narrow matrix: each class pair's Gram is symmetric too."""
        weights, class_pair = _pair_products(coupling.T)
        weights *= -1
        weights[class_pair.diagonal()] = h.T
        products, column_pair = self._column_pairs
        place = class_pair[classes].take(classes, axis=1) * len(products)
        place += column_pair[columns].take(columns, axis=1)
        return matmul(weights, products.T).take(place)


@dataclass(frozen=True)
class ExplicitMatrix(HostMatrix):
    """Z with its column of ones. A small matrix or a working set is worth this copy."""

    z: np.ndarray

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
        even = h[0] == h[-1] and (h == h[0]).all()
        return (
            crossproduct(self.z, float(h[0])) if even else crossproduct(self.z * h[:, None] ** 0.5)
        )

    def gram_diagonal(self, h: Array) -> np.ndarray:
        return matmul(np.asarray(h).T, self.z * self.z)
