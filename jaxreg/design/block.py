"""A block of rows, and the products that its matrix offers.

Solvers read the data one `Block` at a time (see `protocol.py`). They use its matrix only through
`Matrix`, so they do not know whether it is dense or sparse, or on which device it lies.

In the shapes, m is the number of rows in the block, n the number of columns of X, and q the number
of coefficient vectors: one for each fit of a batch, times one for each class or target.
"""

from typing import NamedTuple, Protocol

import numpy as np

from jaxreg.linalg.arrays import Array


class Matrix(Protocol):
    """The standardized design Z = [1, X - centre] * inv_scale, of shape (m, n + 1).

    Coefficients come as rows, of shape (q, n + 1), so that one product serves many fits.
    """

    @property
    def shape(self) -> tuple[int, int]:
        """Return (m, n), the shape of X. It does not count the intercept's column."""

    def take(self, columns: np.ndarray) -> "Matrix":
        """Return the matrix of the intercept's column and these columns of X."""

    def explicit(self) -> Array:
        """Return Z as a dense array."""

    def matvec(self, theta: Array) -> Array:
        """Return the linear predictors Z theta', of shape (m, q)."""

    def rmatvec(self, s: Array) -> Array:
        """Return s' Z, of shape (q, n + 1), for s of shape (m, q)."""

    def gram(self, h: Array) -> Array:
        """Return Z' diag(h) Z, for row weights h of shape (m,) that are not negative."""

    def grams(self, h: Array) -> Array:
        """Return `gram` for each column of h, with shape (q, n + 1, n + 1).

        Here h may have any sign. This is meant for a small n.
        """

    def gram_diagonal(self, h: Array) -> Array:
        """Return the diagonal of `gram` for each column of h, with shape (q, n + 1)."""

    def class_gram(self, h: Array, coupling: Array | None, entries: Array | None) -> Array:
        """Return the Hessian of a model with a row of theta for each of k classes, as in softmax.

        Its block for classes a and b is Z' diag(w) Z, where w = h[:, a] if a = b, and
        w = -coupling[:, a] * coupling[:, b] otherwise.

        Args:
            h: Row weights of shape (m, k).
            coupling: An array of the same shape, or None if the classes are independent.
            entries: Rising indices into the flattened theta, which select the rows and columns
                to return. None selects all k * (n + 1).
        """


class Block(NamedTuple):
    """Some rows of the data: everything that a loss needs to know about them."""

    X: Matrix
    y: Array  # (m, targets or classes)
    weights: Array  # (m,), or (m, fits) if the fits of a batch weight the rows differently
    offset: Array | None  # (m, 1), or the shape of y
