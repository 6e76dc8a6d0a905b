"""Cholesky solves for a batch of positive semidefinite systems, each on its own free entries.

A Newton step of a lasso moves only some coefficients, the "free" ones, and these differ between the
fits of a batch. To keep one shape for all, the rows and columns of the other entries are replaced
by those of the identity matrix, and their solution is 0.

A system may be singular, as when two columns of X are equal. So its diagonal is first multiplied by
1 + jitter, for a tiny jitter. A column that depends on earlier ones then has a pivot that comes
from the jitter alone, and is called "flat". The solution is very long in a flat direction, which
lets a Newton step cross it and reach a kink of the penalty.

`newton/hessians/matrices.py` is the main caller. Shapes are for q systems of p unknowns each.
"""

from typing import NamedTuple

from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array, namespace

# A pivot is flat if it is within this multiple of what the jitter added to its diagonal entry. The
# margin allows for the jitter of the columns that it depends on. The value is a tuning choice.
_FLAT_PIVOT_MARGIN = 100


def is_flat(pivots: Array, diagonal: Array, jitter: Array | float) -> Array:
    """Return which pivots are so small that they come from the jitter alone."""
    return pivots < _FLAT_PIVOT_MARGIN * jitter * diagonal


def above_noise(forward: Array, pivots: Array, flat: Array, noise: Array | float) -> Array:
    """Return which entries of the forward solution, L^-1 rhs, to keep.

    A flat pivot magnifies whatever it divides. So a flat entry is dropped if it could be due to
    `noise`, the rounding error in rhs.
    """
    # forward * sqrt(pivot) is what was left of rhs at that entry, before the division.
    within_noise = forward**2 * pivots < noise**2
    return ~(flat & within_noise)


class Factors(NamedTuple):
    """The Cholesky factors of a batch of systems."""

    root: Array  # (q, p, p), the lower factors L. A factorization that failed holds NaN.
    free: Array  # (q, p), flags for the entries that each system solves for
    pivots: Array  # (q, p), the squared diagonal of L
    flat: Array  # (q, p), flags for the free entries whose pivot is all jitter

    @classmethod
    def of(cls, matrices: Array, diagonal: Array, free: Array, jitter: Array | float) -> "Factors":
        """Factor one system for each row of `free`.

        Args:
            matrices: The entries off the diagonal, of shape (q, p, p), or (1, p, p) if shared.
            diagonal: The diagonal of each system, which replaces that of `matrices`.
            free: Flags of shape (q, p) for the entries to solve for.
            jitter: The share by which to raise the diagonal.
        """
        xp = namespace(free, diagonal)
        jittered = xp.where(free, diagonal * (1 + jitter), 1)
        root = dense.cholesky(dense.masked(matrices, free, jittered))
        pivots = dense.diagonal_of(root) ** 2
        return cls(root=root, free=free, pivots=pivots, flat=is_flat(pivots, jittered, jitter))

    def solve(self, rhs: Array, noise: Array | float = 0.0) -> Array:
        """Solve each system for its row of `rhs`, whose rounding error is `noise`."""
        forward = dense.solve_triangular(self.root, rhs * self.free, transposed=False)
        forward *= above_noise(forward, self.pivots, self.flat, noise)
        return dense.solve_triangular(self.root, forward, transposed=True)
