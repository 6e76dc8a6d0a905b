"""One factorization that inverts H + lam D for every lam, where D is diagonal.

A ridge path solves such a system at each lam: H is the Hessian of the loss, and D holds the
penalty's factors. A family of matrices of this form is called a pencil. It is factored in two steps
(simultaneous diagonalization: Golub and Van Loan, Matrix Computations, section 8.7).

1. At one reference value lam_0, find a basis B that "whitens" the system: B' (H + lam_0 D) B = I.
   `cholesky_whitening` does that, or `null_space.py` where Cholesky is too inaccurate.
2. Rotate B so that B' D B = diag(spectrum) as well. `Pencil.of` does that.

Then (H + lam D)^-1 = B diag(1 / (1 + (lam - lam_0) spectrum)) B' for every lam.

All the matrices have shape (p, p), and everything runs on NumPy and JAX alike. `newton/ridge.py`
and `newton/hessians/whitened.py` are the main callers.
"""

from typing import NamedTuple

from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array, epsilon, namespace
from jaxreg.linalg.products import matmul

# A Cholesky factor is accurate enough if a solve with it has at most this relative error. Each
# round of iterative refinement then gains about three digits.
MAX_SOLVE_ERROR = 1e-3


class Pencil(NamedTuple):
    """A factorization with basis' (H + lam D) basis = I and basis' D basis = diag(spectrum)."""

    basis: Array  # (p, p)
    spectrum: Array  # (p,)
    lam: Array | float  # the reference value, lam_0

    @classmethod
    def of(cls, whitening: Array, diagonal: Array, lam: Array | float, rotate: bool) -> "Pencil":
        """Return the factorization, from a basis that whitens H + lam D and the diagonal of D.

        Without `rotate` the eigendecomposition is skipped, and the spectrum is just the diagonal of
        basis' D basis. Solves are then exact at this `lam` alone.
        """
        if not rotate:
            spectrum = (diagonal[:, None] * whitening**2).sum(0)
            return cls(whitening, spectrum, lam)

        spectrum, rotation = dense.eigh(matmul(whitening.T * diagonal, whitening))
        # Rounding can leave an eigenvalue just below 0.
        return cls(matmul(whitening, rotation), spectrum.clip(0), lam)

    def divisors(self, lam: Array | float, scale: Array | float = 1.0) -> Array:
        """Return the diagonal of basis' (scale * H + lam D) basis, to pass to `solve`.

        A column of lams gives a row of divisors for each.
        """
        exact = scale + (lam - scale * self.lam) * self.spectrum
        # Far below the reference lam the two terms cancel, and rounding could leave 0 or less.
        floor = epsilon(self.basis) * scale
        return namespace(exact).maximum(exact, floor)

    def solve(self, v: Array, divisors: Array) -> Array:
        """Solve for each row of `v`, with the system that these `divisors` belong to."""
        in_basis = matmul(v, self.basis) / divisors
        return matmul(in_basis, self.basis.T)


def typical_lam(diagonal: Array) -> Array:
    """Return the lam at which the positive entries of lam D have a geometric mean of 1."""
    xp = namespace(diagonal)
    positive = diagonal > 0
    logs = xp.log(xp.where(positive, diagonal, 1))
    count = xp.maximum(positive.sum(dtype=diagonal.dtype), 1)
    return xp.exp(-logs.sum() / count)


class Whitening(NamedTuple):
    """A basis that whitens H + lam D, where H may have a null space.

    If it has one, the basis spans only the solutions of least norm. See `null_space.py`.
    """

    basis: Array  # (p, p), with a column of zeros for each null direction of H
    excess: Array  # (p, p), such that x - excess @ x is the equivalent solution of least norm
    singular: Array  # whether some null direction is unpenalized too, so the optimum is not unique


def equilibrated(system: Array) -> tuple[Array, Array]:
    """Return S system S, whose diagonal is 1, and the diagonal of the scaling S.

    A row and column whose diagonal entry is 0 are left as they are.
    """
    xp = namespace(system)
    diagonal = dense.diagonal_of(system)
    scale = xp.where(diagonal > 0, diagonal, 1) ** -0.5
    return system * scale * scale[:, None], scale


def cholesky_whitening(system: Array) -> tuple[Array, Array]:
    """Return B with B' system B = I, and the factor by which a solve magnifies rounding errors.

    That factor is the largest variance inflation factor, system_jj * inverse_jj, and it is NaN if
    the factorization failed. Compare eps times the factor with `MAX_SOLVE_ERROR`.
    """
    basis = dense.inverse_root(system)
    inverse_diagonal = (basis**2).sum(1)
    inflation = dense.diagonal_of(system) * inverse_diagonal
    return basis, inflation.max()
