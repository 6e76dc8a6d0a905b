"""One factorization that inverts kappa H + lam D for every kappa and lam."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxreg.objective.numerics import Array, epsilon, kernel, matmul
from jaxreg.solvers.control import arrays, when
from jaxreg.solvers.task import Task


class Pencil(NamedTuple):
    """basis' (H + lam D) basis = I and basis' D basis = diag(spectrum), for the penalty D.

    If H + lam D is singular, `projector` moves coefficients along its null space to least norm.
    """

    basis: Array
    spectrum: Array
    lam: Array
    projector: Array
    singular: Array

    def divisors(self, lam: Array, kappa: Array = 1) -> Array:
        """The eigenvalues of kappa H + lam D in the basis."""
        exact = kappa + (lam - kappa * self.lam) * self.spectrum
        return jnp.maximum(exact, epsilon(self.basis) * kappa)

    def solve(self, v: Array, divisors: Array) -> Array:
        return matmul(matmul(v, self.basis) / divisors, self.basis.T)


def typical_lam(l2: Array) -> Array:
    """The lam at which the penalty curves about as much as the loss does."""
    logs = jnp.log(jnp.where(l2 > 0, l2, 1))
    return jnp.exp(-logs.sum() / jnp.maximum((l2 > 0).sum(dtype=l2.dtype), 1))


def _added(task: Task, lam: Array, kappa: Array, v: Array) -> Array:
    """Each row of v times all that is added to the loss's Hessian."""
    return lam * task.terms.l2 * v + kappa * task.pin(v)


def _equilibrated(hessian: Array, task: Task, lam: Array, kappa: Array) -> tuple[Array, Array]:
    matrix = hessian + _added(task, lam, kappa, jnp.eye(len(hessian), dtype=hessian.dtype))
    scale = jnp.where(matrix.diagonal() > 0, matrix.diagonal(), 1) ** -0.5
    return matrix * scale * scale[:, None], scale


def _rotated(basis: Array, task: Task, rotate: bool) -> tuple[Array, Array]:
    if not rotate:  # with a single lam the diagonal is exact enough, and saves an eigh
        return basis, matmul(task.terms.l2, basis**2)
    spectrum, vectors = jnp.linalg.eigh(matmul(basis.T * task.terms.l2, basis))
    return matmul(basis, vectors), jnp.maximum(spectrum, 0)


@kernel("rotate")
def by_cholesky(
    hessian: Array, task: Task, lam: Array, kappa: Array, rotate: bool
) -> tuple[Pencil, Array]:
    """The pencil, and the factor by which it magnifies an error in H."""
    matrix, scale = _equilibrated(hessian, task, lam, kappa)
    eye = jnp.eye(len(matrix), dtype=matrix.dtype)
    inverse = solve_triangular(jnp.linalg.cholesky(matrix), eye, lower=True)
    growth = (inverse**2).sum(1).max()
    sound = growth * epsilon(matrix) < 1e-3
    basis, spectrum = _rotated(jnp.where(sound, inverse.T * scale[:, None], eye), task, rotate)
    return Pencil(basis, spectrum, lam, eye, jnp.array(False)), jnp.where(sound, growth, jnp.inf)


@kernel()
def _first_whitening(hessian: Array, task: Task, lam: Array, kappa: Array) -> Array:
    matrix, scale = _equilibrated(hessian, task, lam, kappa)
    values, vectors = jnp.linalg.eigh(matrix)
    floor = 100 * epsilon(matrix) * jnp.maximum(values[-1], 1)
    return scale[:, None] * vectors * jnp.maximum(values, floor) ** -0.5


def _least_norm(null: Array, task: Task) -> Array:
    """The oblique projector that removes `null`, an orthogonal projector, at the least penalty."""
    eye = jnp.eye(len(null), dtype=null.dtype)
    # Rounding must not tie a null direction to an unrelated column of a very different scale.
    null = jnp.where(abs(null) > epsilon(null) ** 0.6, null, 0)
    units = jnp.tile(task.coordinates.inverse, task.family.width) ** 2
    norm, span = jnp.where(task.terms.l2 > 0, task.terms.l2, units), epsilon(null) ** 0.4
    involved = jnp.where(null.diagonal() > 0, norm, 0)
    norm = jnp.clip(norm * typical_lam(involved), span, 1 / span)
    system = matmul(null * norm, null) + matmul((eye - null) * norm, eye - null)
    return eye - jnp.linalg.solve(system, null * norm)


@kernel("rotate")
def _second_whitening(
    first: Array, whitened: Array, task: Task, lam: Array, kappa: Array, rotate: bool
) -> Pencil:
    values, vectors = jnp.linalg.eigh(whitened + matmul(_added(task, lam, kappa, first.T), first))
    null, basis = values < epsilon(values) ** 0.7, matmul(first, vectors)
    span = jnp.linalg.qr(basis)[0] * null  # the null vectors come first
    basis = jnp.where(null, 0, basis * jnp.where(null, 1, values) ** -0.5)
    projector = _least_norm(matmul(span, span.T), task)
    return Pencil(*_rotated(matmul(projector, basis), task, rotate), lam, projector, null.any())


def factorize(
    hessian: Callable[[Array | None], Array], task: Task, lam: Array, kappa: Array, rotate: bool
) -> Pencil:
    """`hessian(basis)` gives basis' H basis from the rows, or H itself for None.

    Forming H squares the condition number. When that loses too much, the rows are read again in
    a basis that nearly whitens them, which is as accurate as a QR factorization of X.
    """
    plain = hessian(None)
    pencil, growth = by_cholesky(plain, task, lam, kappa, rotate)

    def careful() -> Pencil:
        first = _first_whitening(plain, task, lam, kappa)
        return _second_whitening(first, hessian(first), task, lam, kappa, rotate)

    return when(arrays(growth)[1] == jnp.inf, careful, pencil)
