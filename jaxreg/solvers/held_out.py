"""Predictions and errors for held-out rows that need no refit."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxreg.objective.moments import Moments
from jaxreg.objective.numerics import Array, epsilon, kernel, matmul
from jaxreg.objective.rows import Rows
from jaxreg.solvers.losses import Local, Point, make_quadratic
from jaxreg.solvers.pencil import Pencil
from jaxreg.solvers.ridge import shared_pencil
from jaxreg.solvers.task import Task


@kernel()
def ridge_fold(task: Task, train: Moments, test: Moments, lams: Array) -> tuple[Array, Array]:
    """Held-out mean squared errors, shape (lams, targets), and their relative rounding error.

    In the pencil's basis the coefficients are a_k / d_k with d_k = 1 + t s_k, t = lam - lam_0.
    Partial fractions, 1 / (d_j d_k) = (s_j / d_j - s_k / d_k) / (s_j - s_k), turn the quadratic
    term into sums over k alone, so the matrix products are done once for all lams.
    """
    fitted, held, lams = (
        make_quadratic(train, task),
        make_quadratic(test, task),
        lams / train.weight,
    )
    pencil, divisors, error = shared_pencil(fitted.zz, task, lams)
    basis, s, eps = pencil.basis, pencil.spectrum, epsilon(lams)
    a, coupling = matmul(fitted.zy, basis), matmul(basis.T, matmul(held.zz, basis))
    gaps, speed = s[:, None] - s, (abs(lams - pencil.lam)[:, None] / divisors).max(0)
    # For nearly equal d_j and d_k, the mean of 1 / d^2 is right to second order.
    close = abs(gaps) * jnp.maximum(speed, speed[:, None]) <= eps ** (1 / 3)
    near = a * matmul(a, jnp.where(close, coupling, 0))
    far = a * s * matmul(a, jnp.where(close, 0, coupling / jnp.where(close, 1, gaps)).T)
    linear = 2 * (far - a * matmul(held.zy, basis))
    errors = held.yy + matmul(1 / divisors, linear.T) + matmul(divisors**-2, near.T)
    noise = eps * (held.yy + matmul(1 / divisors, abs(linear).T))
    return errors, jnp.maximum(
        error.max(), (noise / jnp.maximum(errors, eps * noise + 1e-37)).max()
    )


class Smoother(NamedTuple):
    """Ridge in an orthonormal basis of the fitted values."""

    basis: Array
    coefficients: Array  # (targets, size)
    removed: Array  # (lams, size) the share of each direction that the penalty takes away


@kernel()
def ridge_smoother(pencil: Pencil, task: Task, moments: Moments, lams: Array) -> Smoother:
    eps, lams = epsilon(lams), lams / moments.weight
    penalized = pencil.lam * pencil.spectrum
    fitted, penalized = (
        1 - penalized,
        jnp.where(penalized > 10 * eps * penalized.max(), penalized, 0),
    )
    basis = jnp.where(fitted > 500 * eps, pencil.basis * fitted**-0.5, 0)
    pull = jnp.maximum(lams / pencil.lam, eps**3)[:, None] * penalized  # lam 0 as a limit
    removed = pull / (jnp.maximum(fitted, eps) + pull)
    return Smoother(basis, matmul(make_quadratic(moments, task).zy, basis), removed)


@kernel()
def ridge_left_out(block: Rows, task: Task, smoother: Smoother) -> Array:
    """Exact leave-one-out eta, shape (rows, lams, targets): y - residual / (1 - leverage).

    Both parts are summed from what the penalty removes, so they keep their digits as lam nears 0.
    """
    X, y, w, _, _ = task.coordinates.rows(block, task.family)
    basis, coefficients, removed = smoother
    u = X.times(basis.T)
    rest = 1 - w[:, None] * (u * u).sum(1, keepdims=True)
    spanned = rest < epsilon(u) ** 0.5  # the row is fitted exactly at lam 0
    slack = jnp.where(spanned, 0, rest) + w[:, None] * matmul(u * u, removed.T)
    shrunk = (removed[:, None] * coefficients).reshape(-1, len(basis))
    residual = jnp.where(spanned, 0, y - matmul(u, coefficients.T))[:, None]
    residual += matmul(u, shrunk.T).reshape(len(u), len(removed), -1)
    return block.y[:, None] - residual / slack[..., None]


@kernel()
def active_whitening(hessian: Array, task: Task, theta: Array, lam: Array) -> Array:
    """T with T'T the inverse of J's Hessian on the coefficients that are free to move."""
    l2, l1, lower, upper = task.terms
    active = task.live() if l1 is None else task.live() & ((theta != 0) | (lam * l1 == 0))
    active &= True if lower is None else (theta > lower) & (theta < upper)
    eye = jnp.eye(len(theta), dtype=theta.dtype)
    hessian += lam * l2 * eye + hessian.diagonal().mean() * task.pin(eye)
    hessian = jnp.where(active & active[:, None], hessian, eye) * (1 + epsilon(eye) ** 0.75 * eye)
    return solve_triangular(jnp.linalg.cholesky(hessian), eye, lower=True) * active


@kernel()
def newton_left_out(block: Rows, task: Task, point: Point, whitening: Array) -> tuple[Array, Array]:
    """eta, shape (rows, 1, classes), after a Newton step without each row; the top leverage."""
    at, width = Local(block, task, point), task.family.width
    u, eye = at.times(whitening), jnp.eye(width, dtype=whitening.dtype)
    reach = at.w[:, None, None] * matmul(u.swapaxes(1, 2), u)
    leverage, slope = at.bend(reach), task.family.slope(at.eta, at.y)
    move = matmul(reach, slope.swapaxes(1, 2))
    move = move / (1 - leverage) if width == 1 else jnp.linalg.solve(eye - leverage, move)
    eta = at.eta + move.swapaxes(1, 2)
    if task.family.location:
        eta = block.y[:, point.target, None] + (eta - at.y)
    # The largest eigenvalue of each row's leverage, from above.
    powered = matmul(*[matmul(leverage, leverage)] * 2)
    return eta, jnp.trace(matmul(powered, powered), axis1=1, axis2=2).max() ** (1 / 8)
