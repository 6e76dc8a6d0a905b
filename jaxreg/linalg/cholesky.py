"""A stack of positive semidefinite systems, each solved among its own free entries."""

from typing import NamedTuple

from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array, namespace

# A pivot within this multiple of the jitter belongs to a column that depends on earlier ones.
_FLAT = 100


def is_flat(pivots: Array, diagonal: Array, jitter: Array | float) -> Array:
    return pivots < _FLAT * jitter * diagonal


def above_noise(half: Array, pivots: Array, flat: Array, noise: Array | float) -> Array:
    """Which entries of a forward solve to keep. Rounding moves nothing along a flat direction."""
    return ~(flat & (half**2 * pivots < noise**2))


class Factors(NamedTuple):
    """Each lower Cholesky factor. It holds NaN if its matrix is not positive."""

    root: Array
    free: Array
    pivots: Array  # the squares of its diagonal
    flat: Array  # the free entries whose pivot is all jitter

    @classmethod
    def of(cls, matrices: Array, diagonal: Array, free: Array, jitter: Array | float) -> "Factors":
        """The systems have this diagonal, raised by the share `jitter`, and are `matrices` off it.

        The jitter lets a solve cross a flat direction, with a step so long that it meets a kink.
        """
        raised = namespace(free, diagonal).where(free, diagonal * (1 + jitter), 1)
        root = dense.cholesky(dense.masked(matrices, free, raised))
        pivots = dense.diagonal_of(root) ** 2
        return cls(root=root, free=free, pivots=pivots, flat=is_flat(pivots, raised, jitter))

    def solve(self, rhs: Array, noise: Array | float = 0.0) -> Array:
        """`noise` is the rounding error in rhs."""
        half = dense.solve_triangular(self.root, rhs * self.free, transposed=False)
        half *= above_noise(half, self.pivots, self.flat, noise)
        return dense.solve_triangular(self.root, half, transposed=True)
