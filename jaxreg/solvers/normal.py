"""The normal equation (X1'X1 + lam L) theta = X1'y, through `jnp.linalg.solve`."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.batching import in_turns
from jaxreg.linalg.modes import in_standard_modes
from jaxreg.linalg.programs import kernel
from jaxreg.newton import ridge
from jaxreg.newton.problem import ScaledData
from jaxreg.newton.state import Outcome
from jaxreg.objective import textbook
from jaxreg.objective.column_scales import with_scaled_penalty
from jaxreg.objective.penalties import BasePenalty
from jaxreg.objective.problem import Problem, make_problem
from jaxreg.objective.status import Status, Tolerances
from jaxreg.parameters import documented
from jaxreg.solvers.implicit import differentiable
from jaxreg.solvers.memory import fits_at_once
from jaxreg.solvers.routes import optimum
from jaxreg.solvers.scaling import for_solving
from jaxreg.solvers.unpenalized import Unpenalized


def _by_textbook(data: ScaledData, m: int, lam: Array, warm_start: Array | None) -> Outcome:
    data = for_solving(data, with_gram=True)
    return ridge.solve(data, lam, ridge.worth_mending(data, lam), textbook.normal_equation)


def _theta(call: tuple[Problem, Array]) -> Array:
    (problem, lam), limits = call, Tolerances.of(call[1].dtype, path=False)
    found = optimum(problem, lam[None], limits, None, Unpenalized(), _by_textbook)
    accurate = (found.code != Status.INVALID_INPUT) & (found.residual <= 10 * limits.tol)
    return jnp.where(accurate.all(), found.theta[0], jnp.nan)


@kernel()
def _normal_equation(problem: Problem, lam: Array) -> jax.Array:
    problem = with_scaled_penalty(problem)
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
    standardize: bool = False,
) -> jax.Array:
    """Ridge regression in closed form: theta with (X1' W X1 + lam L) theta = X1' W y.

    Columns are centred and scaled inside. With far more columns than rows, the size of the system
    follows the rows. A singular system gives its solution of least norm. The result is NaN for
    invalid values, or if the dtype cannot hold an accurate answer; `solve` says which.

    >>> normal_equation(jnp.array([[0.0], [2.0]]), jnp.array([0.0, 4.0]), 2.0).round(3).tolist()
    [1.0, 1.0]
    """
    problem, _ = make_problem(
        X, y, "gaussian", penalty, weights, None, intercept, standardize=standardize
    )
    if not problem.penalty.traits.ridge:
        raise ValueError("normal_equation serves only the L2 penalty without bounds. Use solve.")
    return _normal_equation(*problem.at(problem.as_lam(lam)))
