"""Approximate inverses of J's Hessian at an optimum, which refinement then makes exact.

Each acts on rows of coefficients, and gives 0 outside the active ones.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.linalg.arrays import Array, Operator, ratio
from jaxreg.linalg.cholesky import Factors
from jaxreg.linalg.dense import diagonal_of
from jaxreg.linalg.products import matmul
from jaxreg.newton.hessians.whitened import whiten
from jaxreg.newton.methods import hessian_by_products
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point

# With more columns than rows, a derivative in lam has a Cholesky factor's error however it is
# refined. So the factor must be this many times better than a fit needs.
_WIDE_MARGIN = 10


class Inverse(NamedTuple):
    """It is `seen`, plus `unseen` along any directions that were set apart as unseen by the rows.

    Only the penalty curves along those, and a sum over the rows has nothing there but rounding.
    """

    seen: Operator
    unseen: Operator = jnp.zeros_like


def by_whitening(problem: ScaledProblem, theta: Array, active: Array) -> Inverse:
    """For a ridge, all of whose coefficients are active."""
    zero = 0 * problem.lam
    value, gradient, hessians = problem.loss.evaluate(theta, zero)
    point = Point(theta, cost=value, gradient=gradient, damping=zero, hessians=hessians)
    margin = jnp.where(problem.rows < active.sum() / problem.loss.classes, _WIDE_MARGIN, 1)
    basis, excess, _ = whiten(problem, point, margin.astype(theta.dtype))
    flexibility = ratio(1.0, problem.lam * problem.penalty.l2)
    return Inverse(
        seen=lambda b: active * matmul(matmul(b, basis), basis.T),
        unseen=lambda b: matmul(matmul(b, excess) * flexibility, excess.T),
    )


def by_cholesky(problem: ScaledProblem, theta: Array, active: Array) -> Inverse:
    """Its jitter picks one solution among dependent columns."""
    _, gradient, hessians = problem.loss.evaluate(theta, 0 * problem.lam)
    assert hessians is not None
    curvature = problem.penalty.curvature(theta, gradient, problem.lam)
    added = jnp.diag(curvature.diagonal[0]) if curvature.matrices is None else curvature.matrices()
    system = problem.pinned(hessians) + added
    diagonal = diagonal_of(system)
    factors = Factors.of(system, diagonal, active & (diagonal > 0), problem.eps**0.75)
    return Inverse(jax.vmap(lambda row: factors.solve(row[None])[0]))


def by_products(problem: ScaledProblem, theta: Array, active: Array) -> Inverse:
    """By conjugate gradients."""
    _, inverse = hessian_by_products(problem, theta, active, accuracy=problem.eps**0.6)
    return Inverse(inverse)
