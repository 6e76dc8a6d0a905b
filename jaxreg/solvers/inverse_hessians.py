"""Approximate inverses of J's Hessian at an optimum, which refinement then makes exact.

Each acts on rows of coefficients, and gives 0 outside the active ones.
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
from jaxreg.newton.methods import hessian_by_products
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point

# However small the residuals are, theta has about so many rounding errors.
_LEAST_ROUNDINGS = 10
_MARGIN = 3  # an estimate of rounding may fall short by this factor


class Inverse(NamedTuple):
    """It is `seen`, plus `unseen` along any directions that were set apart as unseen by the rows.

    Only the penalty curves along those, and a sum over the rows has nothing there but rounding.
    """

    seen: Operator
    unseen: Operator = jnp.zeros_like


def _growth_in_lam(problem: ScaledProblem, point: Point, basis: Array, growth: Array) -> Array:
    """How many rounding errors the derivative in lam would have, relative to its size.

    Along a direction that only the penalty sees, it is 0. But unless that direction is set apart,
    theta's rounding there passes into it whole, and no refinement removes that.
    """
    ridge = problem.lam * problem.penalty.l2
    derivative = largest(matmul(matmul(ridge * point.theta, basis), basis.T))
    penalty_share = jnp.minimum((ridge.T * basis**2).sum(), 1)
    size = largest(point.theta * problem.is_slope)
    residual = (2 * point.cost) ** 0.5 if problem.family.quadratic else problem.unit
    rounding = growth * residual / problem.rows**0.5 + _LEAST_ROUNDINGS * size
    return ratio(_MARGIN * penalty_share * rounding, derivative).max()


def _by_whitening(problem: ScaledProblem, theta: Array, active: Array) -> Inverse:
    """For a ridge, all of whose coefficients are active."""
    zero = 0 * problem.lam
    value, gradient, hessians = problem.loss.evaluate(theta, zero)
    point = Point(theta, cost=value, gradient=gradient, damping=zero, hessians=hessians)
    basis, excess, _ = whiten(problem, point, partial(_growth_in_lam, problem, point))
    flexibility = ratio(1.0, problem.lam * problem.penalty.l2)
    return Inverse(
        seen=lambda b: active * matmul(matmul(b, basis), basis.T),
        unseen=lambda b: matmul(matmul(b, excess) * flexibility, excess.T),
    )


def _by_cholesky(problem: ScaledProblem, theta: Array, active: Array) -> Inverse:
    """Its jitter picks one solution among dependent columns."""
    hessians = problem.loss.evaluate(theta, 0 * problem.lam).hessians
    assert hessians is not None
    system = HessianAtFit.of(problem, theta, hessians).total()
    diagonal = diagonal_of(system)
    factors = Factors.of(system, diagonal, active & (diagonal > 0), problem.eps**0.75)
    return Inverse(jax.vmap(lambda row: factors.solve(row[None])[0]))


def _by_products(problem: ScaledProblem, theta: Array, active: Array) -> Inverse:
    """By conjugate gradients."""
    _, inverse = hessian_by_products(problem, theta, active, accuracy=problem.eps**0.6)
    return Inverse(inverse)


def at_optimum(problem: ScaledProblem, theta: Array, active: Array, factored: bool) -> Inverse:
    """For right sides with a row for each class. A shift of all classes alike is left out."""
    by_factors = _by_whitening if problem.penalty.traits.ridge else _by_cholesky
    inverse = (by_factors if factored else _by_products)(problem, theta, active)
    centring = problem.centring()

    def on_classes(operator: Operator) -> Operator:
        return lambda b: centring(operator(centring(b.reshape(-1, problem.size)))).reshape(b.shape)

    return Inverse._make(map(on_classes, inverse))
