"""Collinear columns that the penalty does not hold.

Such columns make the optimum one of many, since their coefficients can move along a null direction
without changing J. Both drivers (`paths/ties.py`, `solvers/unpenalized.py`) then report that, and
return the optimum of least norm. After the fit they take these steps:

1. `free_columns` and `movable_columns` find the columns that neither penalty nor bounds hold.
2. `whitening` finds the null space of those columns.
3. `with_hidden_error` fails a fit whose columns are too nearly collinear to have been solved.
4. `of_least_norm` removes the part of theta that lies in the null space.

Here a column is *free* if it is live and unpenalized. A ridge's own factorization finds the null
space (`hessians/whitened.py`), so a ridge skips step 3, and often the other steps too.
"""

from jaxreg.linalg.arrays import Array, absolute, namespace, scattered
from jaxreg.linalg.pencil import Whitening
from jaxreg.linalg.products import matmul
from jaxreg.newton.hessians.whitened import whiten
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point
from jaxreg.objective.status import Status

# A move that passes a bound by less than this power of eps, relative to theta, has done so only by
# rounding. The power is below 1 to allow for the error in the null space.
_BOUND_ROUNDING_POWER = 0.75


def free_columns(problem: ScaledProblem, in_force: Array | bool) -> Array:
    """Mark the live columns that the penalty does not hold, with the intercept's. Shape (width,).

    `in_force` says whether lam is positive. If it is not, every live column is free.
    """
    penalized = problem.penalty.penalized & in_force
    free = problem.live[0] & ~penalized
    return free[: problem.width]  # These are the first class's entries, one for each column.


def movable_columns(problem: ScaledProblem, theta: Array) -> Array:
    """Mark the columns in which no class's coefficient is pressed against a bound. Shape (width,).

    theta is a single fit, of shape (entries,). A coefficient that lies on a bound is still movable
    if its gradient is 0 and its two bounds differ.
    """
    penalty = problem.penalty
    gradient = problem.loss.evaluate(theta[None]).gradient[0]
    negligible = problem.tolerances.tol * problem.error_scale(theta).min()
    has_no_gradient = absolute(gradient) <= negligible

    lower_bound = penalty.clip(theta - float("inf"))
    upper_bound = penalty.clip(theta + float("inf"))
    inside_bounds = penalty.active(theta, lam=0.0)  # At lam = 0 there are no kinks.
    movable = inside_bounds | (has_no_gradient & (lower_bound < upper_bound))
    return namespace(movable).all(movable.reshape(-1, problem.width), axis=0)


def whitening(squares: ScaledProblem) -> Whitening:
    """Whiten Z'Z of the free columns, which shows their null space if they have one.

    `squares` is `ScaledData.squares()`, restricted to those columns.
    """
    origin = namespace(squares.null).zeros_like(squares.null)
    gram = squares.loss.hessian(origin)
    return whiten(squares, Point.with_hessian(origin[None], gram))


def with_hidden_error(
    problem: ScaledProblem, columns: Whitening, residual: Array, code: Array
) -> tuple[Array, Array]:
    """Return each fit's residual and code, corrected for nearly collinear free columns.

    The iteration's Cholesky factor takes such columns to be exactly collinear, and so does not see
    its own error. That error is about eps over the least nonzero eigenvalue of their Z'Z.
    """
    xp = namespace(columns.basis, code)
    inverse_least_eigenvalue = (columns.basis**2).sum(0).max()
    error = problem.eps * inverse_least_eigenvalue

    too_large = error > problem.tolerances.tol * problem.slack.max()
    falsely_converged = too_large & (code == Status.CONVERGED)
    residual = xp.where(too_large, xp.maximum(residual, error), residual)
    code = xp.where(falsely_converged, int(Status.MAX_STEPS), code)
    return residual, code


def of_least_norm(problem: ScaledProblem, theta: Array, chosen: Array, excess: Array) -> Array:
    """Return a single fit's theta without its part in the null space of the `chosen` columns.

    `chosen` holds their indices, and `excess` is the projector on that part, from `whitening`. If
    the move would break a bound, theta is returned as it is.
    """
    xp = namespace(theta, excess)
    by_class = theta.reshape(-1, problem.width)
    null_part = scattered(matmul(by_class[:, chosen], excess.T), chosen, problem.width)
    moved = theta - null_part.ravel()

    clipped = problem.penalty.clip(moved)
    rounding = problem.eps**_BOUND_ROUNDING_POWER * absolute(theta).max()
    within_bounds = absolute(clipped - moved).max() <= rounding
    return xp.where(within_bounds, clipped, theta)
