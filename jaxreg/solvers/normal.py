"""The normal equation (X1'X1 + lam L) theta = X1'y, through `jnp.linalg.solve`."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.batching import in_turns
from jaxreg.linalg.dense import diagonal_of
from jaxreg.linalg.loops import when
from jaxreg.linalg.modes import in_standard_modes
from jaxreg.linalg.programs import kernel
from jaxreg.newton import ridge
from jaxreg.newton.problem import ScaledData
from jaxreg.newton.state import Outcome
from jaxreg.objective import textbook
from jaxreg.objective.penalties import BasePenalty
from jaxreg.objective.problem import Problem, make_problem
from jaxreg.objective.status import Status, Tolerances
from jaxreg.parameters import documented
from jaxreg.solvers.implicit import differentiable
from jaxreg.solvers.memory import fits_at_once
from jaxreg.solvers.routes import optimum
from jaxreg.solvers.scaling import for_solving
from jaxreg.solvers.unpenalized import Unpenalized

# The plain solve is kept if rounding can leave no more than this relative error in it.
_WELL_CONDITIONED = 1e-4


def _plain(data: ScaledData, lam: Array) -> tuple[Array, Array]:
    """theta, and its residual, which is infinite for a system of bad condition."""
    assert data.gram is not None
    problem, moments = data.problem(), data.gram.zy
    gram, mask = data.gram.zz + jnp.diag(~data.scaling.live), problem.penalty.l2

    def solved(moment: Array) -> Array:
        if lam.size == 1:
            return textbook.normal_equation(gram, moment.T, lam, mask).T
        return jax.vmap(textbook.normal_equation, (None, 0, 0, None))(gram, moment, lam, mask)

    theta = solved(moments)
    # A correction from the rows mends what forming X1'X1 has lost, and measures it.
    gradient = replace(data, gram=None).loss(None).evaluate(theta.reshape(1, -1)).gradient
    step = solved(gradient.reshape(theta.shape) + lam * mask * theta)
    # A singular system can yield a finite theta that fits; a right side off its range shows it.
    size = jnp.sqrt(diagonal_of(gram) + lam * mask)
    growth = jnp.abs(size * solved(size * jnp.cos(jnp.arange(len(mask), dtype=lam.dtype) ** 2)))
    residual = replace(problem, unit=data.scaling.y_spread[:, None]).relative(step, theta)
    return theta - step, jnp.where(growth.max() * data.eps < _WELL_CONDITIONED, residual, jnp.inf)


def _plain_or_whitened(data: ScaledData, m: int, lam: Array, warm_start: Array | None) -> Outcome:
    data = for_solving(data, with_gram=True)
    theta, residual = _plain(data, lam[0])
    blank = Outcome.blank(theta[None])
    plain = blank._replace(residual=residual[None], code=0 * blank.code)
    rough = ~(residual <= data.tolerances.inner_tol)
    return when(rough, lambda: ridge.solve(data, lam, ridge.worth_mending(data, lam)), plain)


def _theta(call: tuple[Problem, Array]) -> Array:
    (problem, lam), limits = call, Tolerances.of(call[1].dtype, path=False)
    found = optimum(problem, lam[None], limits, None, Unpenalized(), _plain_or_whitened)
    accurate = (found.code != Status.INVALID_INPUT) & (found.residual <= 10 * limits.tol)
    return jnp.where(accurate.all(), found.theta[0], jnp.nan)


@kernel()
def _normal_equation(problem: Problem, lam: Array) -> jax.Array:
    call, width = jax.lax.stop_gradient((problem, lam)), fits_at_once(problem)
    theta = in_turns(_theta, call, width=lambda mapped: width(mapped[0]))
    theta = jnp.where(problem.valid() & (lam >= 0).all(), theta, jnp.nan)
    thetas, _ = differentiable(theta[None], jnp.zeros_like(lam, shape=1), problem, lam[None])
    return problem.to_user_layout(thetas[0])


@documented(penalty="'l2' or `L2(factor=...)`, with no bounds.")
@in_standard_modes
def normal_equation(
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    penalty: str | BasePenalty = "l2",
    weights: ArrayLike | None = None,
    intercept: bool = True,
) -> jax.Array:
    """Ridge regression in closed form: theta with (X1' W X1 + lam L) theta = X1' W y.

    Columns are centred and scaled inside. With far more columns than rows, the size of the system
    follows the rows. A singular system gives its solution of least norm. The result is NaN for
    invalid values, or if the dtype cannot hold an accurate answer; `solve` says which.

    >>> normal_equation(jnp.array([[0.0], [2.0]]), jnp.array([0.0, 4.0]), 2.0).round(3).tolist()
    [1.0, 1.0]
    """
    problem, _ = make_problem(X, y, "gaussian", penalty, weights, None, intercept)
    if not problem.penalty.traits.ridge:
        raise ValueError("normal_equation serves only the L2 penalty without bounds. Use solve.")
    return _normal_equation(*problem.at(problem.as_lam(lam)))
