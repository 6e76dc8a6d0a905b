"""A block of rows, and what may be asked of its matrix."""

from typing import NamedTuple, Protocol

import numpy as np

from jaxreg.linalg.arrays import Array


class Matrix(Protocol):
    """Z = [1, X - centre] * inv_scale, with n + 1 columns.

    Coefficients come as rows, of shape (q, n + 1), so that one product serves many fits.
    """

    @property
    def shape(self) -> tuple[int, int]:
        """That of X."""

    def take(self, columns: np.ndarray) -> "Matrix":
        """The intercept's column, and these columns of X."""

    def explicit(self) -> Array:
        """Z as a dense array."""

    def matvec(self, theta: Array) -> Array:
        """Z theta', of shape (m, q)."""

    def rmatvec(self, s: Array) -> Array:
        """s' Z, of shape (q, n + 1)."""

    def gram(self, h: Array) -> Array:
        """Z' diag(h) Z, for h of 0 or more."""

    def grams(self, h: Array) -> Array:
        """`gram` for each column of h, of any sign, with shape (q, n + 1, n + 1). For small n."""

    def gram_diagonal(self, h: Array) -> Array:
        """The diagonal of `gram` for each column of h, of shape (q, n + 1)."""

    def class_gram(self, h: Array, coupling: Array | None, entries: Array | None) -> Array:
        """A Gram matrix among some rising entries of a theta with one row for each class, or all.

        Between classes a and b, row i has the weight h_ia if a = b, and else
        -coupling_ia coupling_ib.
        """


class Block(NamedTuple):
    X: Matrix
    y: Array  # (m, targets or classes)
    weights: Array  # (m,)
    offset: Array | None  # (m, 1), or the shape of y
