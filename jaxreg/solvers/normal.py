"""The public `normal_equation`, which solves (X1' W X1 + lam L) theta = X1' W y.

X1 is [1, X], W holds the weights, and L = diag(0, factor_1, ..., factor_n). The linear solve is the
one in `objective/textbook.py`. Around it, `routes.py` standardizes the columns and reduces a wide
problem, and `newton/ridge.py` refines the answer on the rows where X'X has lost digits.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.batching import chunked_under_vmap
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

# The result has no status, so an answer whose estimated error is above this multiple of the default
# tolerance becomes NaN. The margin keeps an answer that only just misses, and is a tuning choice.
_TOLERANCE_MARGIN = 10


@documented(penalty="'l2', or `L2(factor=...)` with no bounds.")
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
    """Fit ridge regression in closed form, and return theta.

    It solves the normal equation

        (X1' W X1 + lam L) theta = X1' W y,

    where X1 is X with a first column of ones, W is the diagonal matrix of the weights, and
    L = diag(0, 1, ..., 1) leaves the intercept unpenalized.

    The columns need no scaling. If there are far more columns than rows, it solves an equivalent
    system whose size depends on the rows. A singular system gives its solution of least norm.

    The result is NaN if an input is invalid, or if the dtype is too coarse for an accurate answer.
    To find out which, call `solve`, whose result has a status.

    >>> X, y = jnp.array([[0.0], [2.0]]), jnp.array([0.0, 4.0])
    >>> normal_equation(X, y, lam=2.0).round(3).tolist()
    [1.0, 1.0]
    """
    problem, _ = make_problem(
        X,
        y,
        "gaussian",
        penalty,
        weights,
        offset=None,
        intercept=intercept,
        standardize=standardize,
    )
    if not problem.penalty.traits.ridge:
        raise ValueError("normal_equation serves only the L2 penalty without bounds. Use solve.")

    problem, lam = problem.at(problem.as_lam(lam))
    return _normal_equation(problem, lam)


@kernel()
def _normal_equation(problem: Problem, lam: Array) -> jax.Array:
    """Solve outside autodiff, and then attach the derivatives of the optimum."""
    problem = with_scaled_penalty(problem)
    width = fits_at_once(problem)
    theta = chunked_under_vmap(
        _accurate_theta,
        jax.lax.stop_gradient((problem, lam)),
        width=lambda is_mapped: width(is_mapped[0]),
    )

    valid = problem.valid() & (lam >= 0).all()
    theta = jnp.where(valid, theta, jnp.nan)

    # `differentiable` expects an axis of lams, and a cost, which is not returned here.
    unused_cost = jnp.zeros_like(lam, shape=1)
    thetas, _ = differentiable(theta[None], unused_cost, problem, lam[None])
    return problem.to_user_layout(thetas[0])


def _accurate_theta(arguments: tuple[Problem, Array]) -> Array:
    """Return theta for (problem, lam), or NaN unless the answer for every target is accurate."""
    problem, lam = arguments
    tolerances = Tolerances.of(lam.dtype, path=False)
    fits = optimum(
        problem,
        lam[None],
        tolerances,
        warm_start=None,
        unpenalized=Unpenalized(),
        solver=_textbook_solver,
    )

    valid = fits.code != Status.INVALID_INPUT
    accurate = fits.residual <= _TOLERANCE_MARGIN * tolerances.tol
    return jnp.where((valid & accurate).all(), fits.theta[0], jnp.nan)


def _textbook_solver(data: ScaledData, m: int, lam: Array, warm_start: Array | None) -> Outcome:
    """Solve the standardized problem by the textbook's formula. This is a `routes.Solver`."""
    data = for_solving(data, with_gram=True)
    refine_above = ridge.refinement_threshold(data, lam)
    return ridge.solve(data, lam, refine_above, textbook.normal_equation)
