"""One factorization that inverts H + lam D for every lam, where D is diagonal.

This is the simultaneous diagonalization of Golub and Van Loan, Matrix Computations, section 8.7.
Each function takes `system`, the matrix H + lam D at one lam, and runs on NumPy and JAX alike.
"""

from typing import NamedTuple

from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array, epsilon, namespace
from jaxreg.linalg.products import matmul

# A Cholesky factor is kept if it leaves this relative error in a solve, or less.
SOUND = 1e-3


class Pencil(NamedTuple):
    """basis' (H + lam D) basis = I and basis' D basis = diag(spectrum)."""

    basis: Array
    spectrum: Array
    lam: Array | float

    @classmethod
    def of(cls, whitening: Array, diagonal: Array, lam: Array | float, rotate: bool) -> "Pencil":
        """Without `rotate` there is no eigendecomposition, and only `lam` itself is exact."""
        if not rotate:
            return cls(whitening, (diagonal[:, None] * whitening**2).sum(0), lam)
        spectrum, vectors = dense.eigh(matmul(whitening.T * diagonal, whitening))
        return cls(matmul(whitening, vectors), spectrum.clip(0), lam)

    def divisors(self, lam: Array | float, scale: Array | float = 1.0) -> Array:
        """The eigenvalues of scale * H + lam D in the basis."""
        exact = scale + (lam - scale * self.lam) * self.spectrum
        return namespace(exact).maximum(exact, epsilon(self.basis) * scale)

    def solve(self, v: Array, divisors: Array) -> Array:
        return matmul(matmul(v, self.basis) / divisors, self.basis.T)


def typical_lam(diagonal: Array) -> Array:
    """The lam at which the positive entries of lam D have a geometric mean of 1."""
    xp, positive = namespace(diagonal), diagonal > 0
    logs = xp.log(xp.where(positive, diagonal, 1))
    return xp.exp(-logs.sum() / xp.maximum(positive.sum(dtype=diagonal.dtype), 1))


class Whitening(NamedTuple):
    """basis' system basis = I, among the solutions of least norm if the rows leave a choice."""

    basis: Array  # with a column of zeros for each direction that the rows do not see
    excess: Array  # projects a solution on its part in those directions that least norm would lack
    singular: Array  # whether the penalty does not see one of them either


def equilibrated(system: Array) -> tuple[Array, Array]:
    """The matrix with a diagonal of 1, and the scale of each row and column that gives it that."""
    diagonal = dense.diagonal_of(system)
    scale = namespace(system).where(diagonal > 0, diagonal, 1) ** -0.5
    return system * scale * scale[:, None], scale


def cholesky_whitening(system: Array) -> tuple[Array, Array]:
    """B with B' system B = I, and the factor by which a solve magnifies errors in the system.

    That growth is NaN if the factorization failed. Hold it against `SOUND`.
    """
    basis = dense.inverse_root(system)
    growth = dense.diagonal_of(system) * (basis**2).sum(1)
    return basis, growth.max()
