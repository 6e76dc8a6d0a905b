"""Approximate inverses of the objective's Hessian at an optimum, for its derivatives.

`tangent.py` solves its linear system by iterative refinement, so a rough inverse is enough. There
are three ways to get one, and `implicit.py` says whether the Hessian is small enough to factor:

    a ridge, factored             whitening, which finds a basis in which the Hessian is I
    another penalty, factored     Cholesky, with a little jitter on the diagonal
    too large to factor           conjugate gradients

The Hessian and the active coefficients are those of `newton/at_fit.py`. `problem` holds one fit,
and theta and `active` have the shape (1, size). Each inverse acts on rows of that size, and gives 0
outside the active coefficients.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.linalg.arrays import Array, Operator, largest, ratio
from jaxreg.linalg.cholesky import Factors
from jaxreg.linalg.dense import diagonal_of
from jaxreg.linalg.products import matmul
from jaxreg.newton.at_fit import HessianAtFit
from jaxreg.newton.hessians.whitened import whiten
from jaxreg.newton.methods import inverse_hessian_by_products
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point

# However well the model fits y, theta is wrong by about this many rounding errors.
_MIN_ROUNDINGS = 10
# An estimate of rounding may fall short, and is multiplied by this margin.
_ROUNDING_MARGIN = 3

# Cholesky's diagonal is raised by eps to this power, as a share of itself. That outweighs the
# rounding of a singular matrix, and is small enough for refinement to remove.
_JITTER_POWER = 0.75
# Conjugate gradients stop at a relative error of eps to this power. That is a little under the
# eps^0.5 at which refinement stops, so refinement has little left to correct.
_CG_ACCURACY_POWER = 0.6


class Inverse(NamedTuple):
    """An inverse in two parts, which add up to the whole.

    Collinear columns leave directions that change no row's eta. These are the null space of Z, and
    are called "unseen". Only the penalty curves along them, and a sum over the rows has nothing
    there but rounding, which 1 / lam would magnify. So where a ridge has such directions and plain
    Cholesky would be inaccurate, they are set apart and inverted by `unseen`.
    """

    seen: Operator  # on all the directions that are not set apart
    unseen: Operator = jnp.zeros_like


def at_optimum(problem: ScaledProblem, theta: Array, active: Array, factored: bool) -> Inverse:
    """Return the inverse, for right sides of shape (classes or targets, n + 1).

    A shift of all the classes alike is removed from both the right side and the solution.
    """
    if not factored:
        inverse = _by_conjugate_gradients(problem, theta, active)
    elif problem.penalty.traits.ridge:
        inverse = _by_whitening(problem, theta, active)
    else:
        inverse = _by_cholesky(problem, theta, active)

    centre_classes = problem.centring()

    def apply(operator: Operator, b: Array) -> Array:
        flat = centre_classes(b.reshape(-1, problem.size))
        return centre_classes(operator(flat)).reshape(b.shape)

    return Inverse(seen=partial(apply, inverse.seen), unseen=partial(apply, inverse.unseen))


def _by_conjugate_gradients(problem: ScaledProblem, theta: Array, active: Array) -> Inverse:
    accuracy = problem.eps**_CG_ACCURACY_POWER
    inverse = inverse_hessian_by_products(problem, theta, active, accuracy=accuracy)
    return Inverse(seen=inverse)


def _by_cholesky(problem: ScaledProblem, theta: Array, active: Array) -> Inverse:
    """Return the inverse by Cholesky. Among collinear columns, the jitter picks one solution."""
    no_damping = 0 * problem.lam
    loss_hessian = problem.loss.evaluate(theta, no_damping).hessians
    assert loss_hessian is not None
    hessian = HessianAtFit.of(problem, theta, loss_hessian).total()

    diagonal = diagonal_of(hessian)
    solved_for = active & (diagonal > 0)
    factors = Factors.of(hessian, diagonal, solved_for, problem.eps**_JITTER_POWER)
    return Inverse(seen=jax.vmap(lambda row: factors.solve(row[None])[0]))


def _by_whitening(problem: ScaledProblem, theta: Array, active: Array) -> Inverse:
    """Return a ridge's inverse, with the directions that the rows do not see set apart."""
    no_damping = 0 * problem.lam
    value, gradient, hessians = problem.loss.evaluate(theta, no_damping)
    point = Point(theta, cost=value, gradient=gradient, damping=no_damping, hessians=hessians)
    basis, onto_unseen, _ = whiten(problem, point, partial(_error_growth_in_lam, problem, point))
    inverse_ridge = ratio(1.0, problem.lam * problem.penalty.l2)

    def seen(b: Array) -> Array:
        return active * matmul(matmul(b, basis), basis.T)

    def unseen(b: Array) -> Array:
        return matmul(matmul(b, onto_unseen) * inverse_ridge, onto_unseen.T)

    return Inverse(seen, unseen)


def _error_growth_in_lam(
    problem: ScaledProblem, point: Point, basis: Array, growth: Array
) -> Array:
    """Return the relative error of the derivative in lam under a plain Cholesky, in units of eps.

    Along a direction that only the penalty sees, that derivative is 0. But unless the direction is
    set apart, theta's rounding there passes into it whole, and no refinement removes that. A large
    result makes `whiten` set such directions apart.

    `basis` is the inverse root that Cholesky gave, and `growth` is how much it magnifies errors.
    """
    # d theta / d log(lam) is -(H + P)^-1 P theta, where H is the loss's Hessian and P the ridge's.
    ridge = problem.lam * problem.penalty.l2
    derivative_size = largest(matmul(matmul(ridge * point.theta, basis), basis.T))

    # The trace of (H + P)^-1 P, capped at 1, bounds how much of theta's error passes into that.
    passed_on = jnp.minimum((ridge.T * basis**2).sum(), 1)

    # theta's error has a part from rounding in the gradient, and a part from its own size.
    largest_slope = largest(point.theta * problem.is_slope)
    typical_residual = (2 * point.cost) ** 0.5 if problem.family.quadratic else problem.unit
    from_gradient = growth * typical_residual / problem.rows**0.5
    theta_error = from_gradient + _MIN_ROUNDINGS * largest_slope

    return ratio(_ROUNDING_MARGIN * passed_on * theta_error, derivative_size).max()
