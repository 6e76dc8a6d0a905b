"""A matrix that is filled one table column at a time, dense or sparse.

`Schema.encode` builds X with this. A category with 500 levels makes 500 features, but only one
nonzero entry in each row, so a table with such columns is best stored as a sparse matrix.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

# A matrix is sparse if it exceeds all three of these. At about these sizes, a fit takes as long on
# a sparse matrix as on a dense one.
_MAX_DENSE_FEATURES_PER_COLUMN = 8
_MAX_DENSE_FEATURES = 64
_MAX_DENSE_CELLS = 2**17


class Entries(NamedTuple):
    """Some entries of a matrix, in coordinate format: X[rows[i], features[i]] = values[i]."""

    values: np.ndarray
    rows: np.ndarray
    features: np.ndarray


def is_worth_sparse(rows: int, features: int, columns: int) -> bool:
    """Return whether a matrix of shape (rows, features) should be sparse.

    `columns` counts the table's columns, or a formula's terms. Each is taken to store one entry in
    a row, however many features it makes.
    """
    return (
        features > _MAX_DENSE_FEATURES_PER_COLUMN * columns
        and features > _MAX_DENSE_FEATURES
        and rows * features > _MAX_DENSE_CELLS
    )


def sparse_matrix(parts: list[Entries], shape: tuple[int, int]) -> csr_array:
    """Return the sparse matrix that holds the entries of all the parts."""
    values = np.concatenate([part.values for part in parts])
    rows = np.concatenate([part.rows for part in parts])
    features = np.concatenate([part.features for part in parts])
    return csr_array((values, (rows, features)), shape=shape)


class MatrixBuilder:
    """Collects the entries of a matrix whose other cells are 0."""

    def __init__(self, shape: tuple[int, int], sparse: bool) -> None:
        self._shape = shape
        self._parts: list[Entries] = []
        # A dense matrix is filled by columns, which is quickest in column-major order.
        self._dense = None if sparse else np.zeros(shape, order="F")

    def add(self, entries: Entries) -> None:
        if self._dense is None:
            self._parts.append(entries)
        else:
            self._dense[entries.rows, entries.features] = entries.values

    def finish(self) -> np.ndarray | csr_array:
        """Return the matrix, stored by rows."""
        if self._dense is None:
            return sparse_matrix(self._parts, self._shape)
        return np.ascontiguousarray(self._dense)
