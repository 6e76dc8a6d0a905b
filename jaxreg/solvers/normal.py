"""The normal equation (X1'X1 + lam L) theta = X1'y, through `jnp.linalg.solve`."""

import jax
import jax.numpy as jnp

from jaxreg.objective.moments import device_moments
from jaxreg.objective.numerics import Array, epsilon, kernel, matmul
from jaxreg.objective.penalties import Penalty
from jaxreg.objective.problem import Problem, as_scalar, outward, pose
from jaxreg.solvers import wide
from jaxreg.solvers.control import when
from jaxreg.solvers.implicit import differentiable
from jaxreg.solvers.losses import Point, RowLoss, make_quadratic
from jaxreg.solvers.pencil import factorize
from jaxreg.solvers.task import Limits, make_task


def _theta(problem: Problem, lam: Array, intercept: bool) -> Array:
    rows, family, terms = problem
    moments = device_moments(rows, family, not wide.is_wide(rows))
    task = make_task(moments, family, terms, intercept, Limits.of(lam.dtype, False))
    if wide.is_wide(rows):
        narrow, terms, expansion = wide.compress(rows, task.coordinates, terms)
        return wide.expand(_theta(Problem(narrow, family, terms), lam, intercept), expansion)
    (zz, zy, _), loss, lam = make_quadratic(moments, task), RowLoss(rows), lam / moments.weight
    one, target = jnp.ones_like(lam), jnp.arange(len(zy))
    added = jnp.diag(lam * task.terms.l2 + ~task.live())

    def hessian(basis: Array | None) -> Array:
        return (
            zz if basis is None else loss.hessian(task, Point(0 * zy[:1], target[:1], one), basis)
        )

    def refined(basis: Array, system: Array) -> tuple[Array, Array]:
        """Solve in a basis, then correct the answer from its residuals on the rows."""

        def solved(rhs: Array) -> Array:
            return matmul(basis, jnp.linalg.solve(system, matmul(rhs, basis).T)).T

        def correct(_: Array, state: tuple) -> tuple[Array, Array]:
            theta = state[0]
            gradient = loss.values(task, Point(theta, target, one)).gradient
            step = solved(gradient + lam * task.terms.l2 * theta)
            return theta - step, task.residual(step, theta, target).max()

        return jax.lax.fori_loop(0, 2, correct, (solved(zy), one))

    def whitened() -> tuple[Array, Array]:
        pencil = factorize(hessian, task, lam, one, False)
        basis = pencil.basis
        system = hessian(basis) + matmul(basis.T, matmul(added, basis))
        theta, error = refined(basis, system + jnp.diag(~basis.any(0)))
        return matmul(theta, pencil.projector.T), error

    scale = (zz + added).diagonal() ** -0.5
    system = (zz + added) * scale * scale[:, None]
    theta, error = refined(jnp.diag(scale), system)
    # A singular system can yield a finite theta that fits; a right side off its range shows it.
    growth = abs(jnp.linalg.solve(system, jnp.cos(jnp.arange(len(zz), dtype=zz.dtype) ** 2))).max()
    sound = (growth * epsilon(zz) < 1e-4) & (error <= task.limits.aim)
    theta, error = when(~sound, whitened, (theta, error))
    return jnp.where(error <= 10 * task.limits.tol, task.coordinates.restore(theta, terms), jnp.nan)


@kernel("intercept")
def _normal_equation(problem: Problem, lam: Array, intercept: bool) -> Array:
    theta = _theta(*jax.lax.stop_gradient((problem, lam)), intercept)
    theta = jnp.where(problem.valid() & (lam >= 0), theta, jnp.nan)
    return differentiable(intercept, theta[None], jnp.zeros_like(lam[None]), problem, lam[None])[0][
        0
    ]


def normal_equation(
    X: Array,
    y: Array,
    lam: Array,
    *,
    penalty: str | Penalty = "l2",
    weights: Array | None = None,
    intercept: bool = True,
) -> jax.Array:
    """Ridge regression in closed form: theta with (X1' W X1 + lam L) theta = X1' W y.

    Columns are centred and scaled inside. With far more columns than rows, the size of the system
    follows the rows. A singular system gives its solution of least norm. The result is NaN for
    invalid values, or if the dtype cannot hold an accurate answer; `solve` says which.

    >>> normal_equation(jnp.array([[0.0], [2.0]]), jnp.array([0.0, 4.0]), 2.0).round(3).tolist()
    [1.0, 1.0]
    """
    problem, columns, _ = pose(X, y, "gaussian", penalty, weights, None)
    if not problem.terms.smooth:
        raise ValueError("Only the L2 penalty without bounds has a closed form. Use solve.")
    lam = as_scalar("lam", lam, problem.rows.y.dtype)
    return outward(_normal_equation(problem, lam, bool(intercept)), columns)
