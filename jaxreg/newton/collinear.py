"""Collinear unpenalized columns, under a penalty that is not a plain ridge.

They make the optimum one of many. Both drivers then report that, and return the one of least norm.
A ridge needs none of this, since its own factorization finds the null space.
"""

from jaxreg.linalg.arrays import Array, absolute, namespace
from jaxreg.linalg.pencil import Whitening
from jaxreg.linalg.products import matmul
from jaxreg.linalg.segments import scattered
from jaxreg.newton.hessians.whitened import whiten
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point
from jaxreg.objective.status import Status


def free_columns(problem: ScaledProblem, in_force: Array | bool) -> Array:
    """Marks the intercept, and the columns that the penalty does not hold if it is `in_force`."""
    free = problem.live[0] & ~(problem.penalty.penalized & in_force)
    return free[: problem.width]


def movable_columns(problem: ScaledProblem, theta: Array) -> Array:
    """Marks the columns in which no bound holds a coefficient of this fit with any force."""
    penalty = problem.penalty
    gradient = problem.loss.evaluate(theta[None]).gradient[0]
    slack = absolute(gradient) <= problem.tolerances.tol * problem.error_scale(theta).min()
    has_room = penalty.clip(theta - float("inf")) < penalty.clip(theta + float("inf"))
    movable = penalty.active(theta, 0.0) | (slack & has_room)
    return namespace(movable).all(movable.reshape(-1, problem.width), axis=0)


def whitening(squares: ScaledProblem) -> Whitening:
    """From least squares on the free columns. It shows their null space, if they have one."""
    origin = namespace(squares.null).zeros_like(squares.null)
    return whiten(squares, Point.with_hessian(origin[None], squares.loss.hessian(origin)))


def with_hidden_error(
    problem: ScaledProblem, columns: Whitening, residual: Array, code: Array
) -> tuple[Array, Array]:
    """Each fit's residual and code, given how nearly collinear its free columns are.

    A plain Cholesky factor takes such columns for collinear, and so does not see its own error.
    """
    xp = namespace(columns.basis, code)
    error = problem.eps * (columns.basis**2).sum(0).max()
    too_large = error > problem.tolerances.tol * problem.slack.max()
    failed = too_large & (code == Status.CONVERGED)
    return (
        xp.where(too_large, xp.maximum(residual, error), residual),
        xp.where(failed, int(Status.MAX_STEPS), code),
    )


def of_least_norm(problem: ScaledProblem, theta: Array, chosen: Array, excess: Array) -> Array:
    """One fit without its part in the null space of the `chosen` columns, if its bounds allow."""
    xp = namespace(theta, excess)
    by_class = theta.reshape(-1, problem.width)
    move = scattered(matmul(by_class[:, chosen], excess.T), chosen, problem.width)
    moved = theta - move.ravel()
    inside = problem.penalty.clip(moved)
    allowed = absolute(inside - moved).max() <= problem.eps**0.75 * absolute(theta).max()
    return xp.where(allowed, inside, theta)
