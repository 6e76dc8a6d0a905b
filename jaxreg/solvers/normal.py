"""The normal equation (X1'X1 + lam L) theta = X1'y, through `jnp.linalg.solve`."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.linalg.dense import diagonal_of
from jaxreg.linalg.lanes import in_turns
from jaxreg.linalg.programs import kernel
from jaxreg.objective import textbook
from jaxreg.objective.penalties import BasePenalty
from jaxreg.objective.problem import Problem, make_problem
from jaxreg.objective.status import Tolerances
from jaxreg.parameters import documented
from jaxreg.solvers import wide
from jaxreg.solvers.control import lazy_cond
from jaxreg.solvers.implicit import differentiable
from jaxreg.solvers.memory import lanes_at_once
from jaxreg.solvers.ridge import solve_ridge
from jaxreg.solvers.scaled import ScaledProblem

# The plain solve is kept if rounding can leave no more than this relative error in it.
_WELL_CONDITIONED = 1e-4


def _plain(problem: ScaledProblem, lam: Array) -> tuple[Array, Array]:
    """theta, and its residual, which is infinite for a system of bad condition."""
    assert problem.gram is not None
    gram, mask = problem.gram.zz + jnp.diag(~problem.live), problem.penalty.curvature(1.0)

    def solved(moment: Array) -> Array:
        if lam.size == 1:
            return textbook.normal_equation(gram, moment.T, lam, mask).T
        return jax.vmap(textbook.normal_equation, (None, 0, 0, None))(gram, moment, lam, mask)

    theta = solved(problem.gram.zy)

    # A correction from the rows mends what forming X1'X1 has lost, and measures it.
    step = solved(problem.loss(theta[None]).gradient[0] + problem.penalty.gradient(theta, lam))
    # A singular system can yield a finite theta that fits; a right side off its range shows it.
    size = jnp.sqrt(diagonal_of(gram) + lam * mask)
    growth = jnp.abs(size * solved(size * jnp.cos(jnp.arange(len(mask), dtype=lam.dtype) ** 2)))
    sound = growth.max() * epsilon(lam) < _WELL_CONDITIONED
    return theta - step, jnp.where(sound, problem.residual(step, theta).max(), jnp.inf)


def _theta(call: tuple[Problem, Array]) -> Array:
    problem, lam = call
    scaled, limits = ScaledProblem.of(problem), Tolerances.of(lam.dtype, path=False)
    if wide.is_wide(problem):
        narrow, compression = wide.compress(problem, scaled.standardization)
        return compression.expand(_theta((narrow, lam)))
    scaled, lam = scaled.for_solving(with_gram=True), lam / scaled.standardization.weight

    def whitened() -> tuple[Array, Array]:
        fits = solve_ridge(scaled, lam[None], limits)
        return fits.theta[0], fits.residual.max()

    theta, residual = _plain(scaled, lam)
    theta, residual = lazy_cond(~(residual <= limits.inner_tol), whitened, (theta, residual))
    accurate = scaled.finite & (residual <= 10 * limits.tol)
    return jnp.where(accurate, scaled.standardization.to_original(theta), jnp.nan)


@kernel()
def _normal_equation(problem: Problem, lam: Array) -> jax.Array:
    call, width = jax.lax.stop_gradient((problem, lam)), lanes_at_once(problem)
    theta = in_turns(_theta, call, width=lambda mapped: width(mapped[0]))
    theta = jnp.where(problem.valid() & (lam >= 0).all(), theta, jnp.nan)
    thetas, _ = differentiable(theta[None], jnp.zeros(1, lam.dtype), problem, lam[None])
    return problem.to_user_layout(thetas[0])


@documented(penalty="'l2' or `L2(factor=...)`, with no bounds.")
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
    if not problem.penalty.smooth:
        raise ValueError("normal_equation serves only the L2 penalty without bounds. Use solve.")
    return _normal_equation(problem, problem.as_lam(lam))
