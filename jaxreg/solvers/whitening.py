"""Factor H + lam D for a smooth penalty, as accurately as the rows allow."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxreg.linalg import pencil
from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.linalg.pencil import Pencil, Whitening
from jaxreg.linalg.products import matmul
from jaxreg.solvers.control import lazy_cond
from jaxreg.solvers.scaled import ScaledProblem

# A factorization's error grows as lam falls below its own, and is trusted down to this share.
TRUSTED_SHARE = 1e-3
# It is trusted below that too if the penalty gave no direction this share of its curvature.
_FAINT = 0.1


class Factorization(NamedTuple):
    pencil: Pencil
    projector: Array  # to the solution of least norm
    singular: Array

    def reaches(self, lam: Array) -> Array:
        """Whether a step for this lam is worth taking."""
        own, span = self.pencil.lam, epsilon(lam) ** 0.5
        return (lam == own) | ((lam >= own * span) & (lam <= own / span) & ~self.singular)

    def serves(self, lam: Array) -> Array:
        """Whether a step for this lam also measures the error."""
        own, spectrum = self.pencil.lam, self.pencil.spectrum
        faint = own * spectrum.max() < _FAINT
        return self.reaches(lam) & ((lam >= own * TRUSTED_SHARE) | faint)

    def step(self, theta: Array, gradient: Array, divisors: Array) -> Array:
        """The Newton step, and along a null space the move to least norm."""
        to_least_norm = jnp.where(self.singular, matmul(theta, self.projector.T) - theta, 0)
        return to_least_norm - self.pencil.solve(gradient, divisors)


def factorize(
    problem: ScaledProblem,
    theta: Array,
    lam: Array,
    mean_curvature: Array | float,
    damping: Array | None,
    many_lams: bool,
) -> Factorization:
    """At a single lane's theta and lam: by Cholesky, or if that is unsound, from the rows again."""
    ridge, eps, size = problem.penalty.curvature(1.0), epsilon(lam), problem.penalty.size
    shifts = problem.nullspace_matrix()
    system = problem.hessian(theta, damping) + jnp.diag(lam * ridge) + mean_curvature * shifts

    def from_rows() -> Whitening:
        rough = pencil.rough_whitening(system, eps)
        whitened = problem.hessian_in_basis(theta, damping, rough)
        # As squares, since the long vectors of a null space would magnify any rounding in a sum.
        shifted = matmul(shifts, rough)
        whitened += matmul(rough.T * lam * ridge, rough)
        whitened += mean_curvature * matmul(shifted.T, shifted)
        units = jnp.tile(problem.standardization.inv_scale, problem.family.n_outputs) ** 2
        return pencil.refined_whitening(rough, whitened, jnp.where(ridge > 0, ridge, units), eps)

    basis, growth = pencil.cholesky_whitening(system)
    plain = Whitening(basis, projector=jnp.eye(size, dtype=lam.dtype), singular=jnp.array(False))
    unsound = ~(growth * eps < pencil.SOUND)
    if problem.careful:
        whitening = lazy_cond(unsound, from_rows, plain)
    else:
        whitening = plain._replace(basis=jnp.where(unsound, jnp.nan, basis))
    return Factorization(
        pencil=Pencil.of(whitening.basis, ridge, lam, rotate=many_lams),
        projector=whitening.projector,
        singular=jnp.asarray(whitening.singular),
    )
