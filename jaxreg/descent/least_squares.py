"""The least-squares cost from X'X: the same iterates, at n^2 a step instead of m n.

The quadratic is expanded about its minimum, so that a nearly exact fit keeps its digits.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxreg.descent.steps import SplitCost
from jaxreg.design.block import Block
from jaxreg.design.device import DeviceRows
from jaxreg.design.device_moments import device_gram, summarize
from jaxreg.design.scaled_rows import ScaledRows, sum_blocks
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.linalg.dense import diagonal_of
from jaxreg.linalg.lanes import in_turns
from jaxreg.linalg.products import matmul
from jaxreg.objective.problem import Problem
from jaxreg.solvers.linear import ActiveSystem
from jaxreg.solvers.memory import lanes_at_once


class _Expansion(NamedTuple):
    """The mean loss to second order, which is exact, in the coefficients of centred columns."""

    centre: Array
    best: Array  # theta at about the minimum
    least: Array  # the loss there
    gradient: Array
    hessian: Array


def _at_point(block: Block, theta: Array) -> tuple[Array, Array]:
    errors, w = block.predictor(theta) - block.y, block.weights
    return matmul(w, errors**2).sum() / 2, block.X.rmatvec(w[:, None] * errors)


def _expand(problem: Problem) -> _Expansion:
    rows: DeviceRows = problem.rows.net_of_offset()
    x, y, *_ = summarize(jax.lax.stop_gradient(rows))
    scaling = Standardization.centring(x.mean, y.mean)._replace(weight=rows.weights.sum())
    centred = ScaledRows(rows, scaling)
    gram = device_gram(centred)
    zz, zy, _ = jax.lax.stop_gradient(gram)
    jitter = 16 * (len(zz) + 10) * epsilon(zz)
    system = ActiveSystem.of(zz, diagonal_of(zz), jnp.ones(len(zz), bool), jitter)
    best = jnp.nan_to_num(jax.vmap(system.solve)(zy))
    least, gradient = sum_blocks(_at_point, centred, best, outputs=len(best))
    return _Expansion(
        centre=x.mean,
        best=scaling.to_original(best),
        least=least,
        gradient=gradient,
        hessian=gram.zz,
    )


@jax.custom_jvp
def _half_square(a: Array, hessian: Array) -> Array:
    """a H a' / 2, added over the rows of a."""
    return (a * matmul(a, hessian)).sum() / 2


def _half_square_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The gradient is the product that the value already needs, as H is symmetric."""
    (a, hessian), (da, dhessian) = primals, tangents
    product = matmul(a, hessian)
    change = jnp.zeros((), a.dtype) if isinstance(da, SymbolicZero) else (product * da).sum()
    if not isinstance(dhessian, SymbolicZero):
        change += (a * matmul(a, dhessian)).sum() / 2
    return (a * product).sum() / 2, change


_half_square.defjvp(_half_square_jvp, symbolic_zeros=True)


def from_gram(cost: SplitCost, problem: Problem) -> SplitCost:
    """The same cost, with no pass over the rows."""
    about, ridge = (
        in_turns(_expand, problem, lanes_at_once(problem)),
        problem.masked_penalty.curvature(cost.lam),
    )
    is_intercept, centre = jnp.arange(len(about.hessian)) == 0, jnp.pad(about.centre, (1, 0))

    def smooth(theta: Array) -> Array:
        theta = problem.hold_intercept(theta)
        away = theta - about.best
        away += is_intercept * matmul(away, centre)[:, None]
        terms = away * about.gradient + ridge * theta**2 / 2
        return about.least + terms.sum() + _half_square(away, about.hessian)

    return cost._replace(smooth=smooth)
