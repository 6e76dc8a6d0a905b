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


def _equilibrated(system: Array) -> tuple[Array, Array]:
    diagonal = dense.diagonal_of(system)
    scale = namespace(system).where(diagonal > 0, diagonal, 1) ** -0.5
    return system * scale * scale[:, None], scale


def cholesky_whitening(system: Array) -> tuple[Array, Array]:
    """B with B' system B = I, and the factor by which a solve magnifies errors in the system.

    That growth is NaN if the factorization failed. Hold it against `SOUND`.
    """
    matrix, scale = _equilibrated(system)
    inverse = dense.inverse_root(matrix)
    return inverse * scale[:, None], (inverse**2).sum(0).max()


def rough_whitening(system: Array, eps: float) -> Array:
    """The first of two steps for a system too ill-conditioned for Cholesky.

    Forming H squares the condition number. Read in this basis, the rows give H again without that
    loss, which is as accurate as a QR factorization. `eps` is the rounding error in H.
    """
    matrix, scale = _equilibrated(system)
    xp, (values, vectors) = namespace(system), dense.eigh(matrix)
    floor = 100 * eps * xp.maximum(values[-1], 1)
    return scale[:, None] * vectors * xp.maximum(values, floor) ** -0.5


class Whitening(NamedTuple):
    basis: Array  # with a column of zeros for each null direction
    excess: Array  # projects a solution on its part in the null space that least norm would lack
    singular: Array


def refined_whitening(rough: Array, whitened: Array, norm: Array, eps: float) -> Whitening:
    """The second step, from whitened = rough' system rough. `norm` weighs the squared entries."""
    xp, (values, vectors) = namespace(whitened), dense.eigh(whitened)
    null, basis = values < eps**0.7, matmul(rough, vectors)
    span = dense.qr(basis)[0] * null  # the null vectors come first
    basis = xp.where(null, 0, basis * xp.where(null, 1, values) ** -0.5)
    excess = _excess(matmul(span, span.T), norm, eps)
    return Whitening(basis=basis - matmul(excess, basis), excess=excess, singular=null.any())


def _excess(null: Array, norm: Array, eps: float) -> Array:
    """The projector with the range of `null`, an orthogonal one, that is orthogonal in `norm`."""
    xp = namespace(null)
    eye = xp.eye(len(null), dtype=null.dtype)
    # Rounding must not tie a null direction to an unrelated column of a very different scale.
    null = xp.where(abs(null) > eps**0.6, null, 0)
    involved = xp.where(dense.diagonal_of(null) > 0, norm, 0)
    norm = xp.clip(norm * typical_lam(involved), eps**0.4, eps**-0.4)
    system = matmul(null * norm, null) + matmul((eye - null) * norm, eye - null)
    root = dense.inverse_root(system)
    return matmul(root, matmul(root.T, null * norm))
