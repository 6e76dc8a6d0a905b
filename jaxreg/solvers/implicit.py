"""Derivatives of the optimum by the implicit function theorem, whatever solver found it.

On the active set the gradient g(theta, inputs) is 0, so H dtheta = -dg/dinputs there. Other
coefficients stay at 0, or move with the bound that holds them.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_factor, cho_solve

from jaxreg.objective.cost import summed_loss
from jaxreg.objective.moments import device_moments
from jaxreg.objective.numerics import SQUARE_LIMIT, Array, epsilon, matmul
from jaxreg.objective.problem import Problem
from jaxreg.objective.rows import Rows, total
from jaxreg.solvers.losses import Point, block_diagonal, block_hessian, block_product
from jaxreg.solvers.task import Limits, Task, make_task


def _block_slope(block: Rows, task: Task, theta: Array) -> tuple[Array, Array]:
    scaled = task.coordinates.rows(block, task.family)
    return jax.value_and_grad(summed_loss, 2)(scaled, task.family, theta)


def _cost_and_slope(task: Task, theta: Array, problem: Problem, lam: Array) -> tuple[Array, Array]:
    """J, and a multiple of its gradient, at scaled coefficients of shape (targets, n + 1)."""
    terms, weight = task.coordinates.terms(problem.terms, 1), task.coordinates.weight
    loss, slope = total(_block_slope, problem.rows, task, theta)
    penalty, pull = jax.value_and_grad(lambda t: terms.value(t).sum())(theta)
    cost = (loss * weight + lam * penalty) / problem.rows.weights.sum()
    return cost, slope + lam / weight * pull


def _solve_active(
    rows: Rows, task: Task, lam: Array, theta: Array, target: Array, active: Array, v: Array
) -> Array:
    """H^-1 v on the active set, for one target's flat coefficients."""
    point = Point(theta[None], target[None], jnp.zeros_like(lam))
    ridge, size = lam / task.coordinates.weight * task.terms.l2, len(theta)
    if size <= min(SQUARE_LIMIT, max(4 * rows.shape[0] * task.family.width, 512)):
        eye = jnp.eye(size, dtype=theta.dtype)
        hessian = total(block_hessian, rows, task, point, None)
        hessian += jnp.diag(ridge) + hessian.diagonal().mean() * task.pin(eye)
        hessian = jnp.where(active & active[:, None], hessian, eye)
        # Dependent columns leave H singular. A nudge picks one solution, and a second solve
        # takes the nudge's bias out again.
        factor, v = cho_factor(hessian * (1 + epsilon(v) ** 0.75 * eye)), jnp.where(active, v, 0)
        first = cho_solve(factor, v)
        return first + cho_solve(factor, v - matmul(hessian, first))

    def times(u: Array) -> Array:
        kept = jnp.where(active, u, 0)
        product = total(block_product, rows, task, point, kept[None])[0]
        return jnp.where(active, product + ridge * kept + task.pin(kept), u)

    diagonal = jnp.where(active, total(block_diagonal, rows, task, point)[0] + ridge, 1)

    def iterate(times: Array, b: Array) -> Array:
        tol = epsilon(theta) ** 0.75
        return jax.scipy.sparse.linalg.cg(times, b, tol=tol, M=lambda r: r / diagonal)[0]

    return jax.lax.custom_linear_solve(times, jnp.where(active, v, 0), iterate, symmetric=True)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def differentiable(
    intercept: bool, theta: Array, cost: Array, problem: Problem, lams: Array
) -> tuple[Array, Array]:
    """theta (count, targets, n + 1) and cost (count,), as functions of the problem and lams."""
    return theta, cost


@differentiable.defjvp
def _differentiable_jvp(intercept: bool, primals: tuple, tangents: tuple) -> tuple:
    (_, _, problem, lams), (_, _, dproblem, dlams) = primals, tangents
    thetas, costs = differentiable(intercept, *primals)
    rows, family, terms = problem
    fixed = jax.lax.stop_gradient(problem)
    moments = device_moments(fixed.rows, family, False)
    task = make_task(moments, family, fixed.terms, intercept, Limits(0, 0, 0))
    task = task._replace(terms=task.coordinates.terms(terms, family.width))
    coordinates = task.coordinates

    def lane(args: tuple) -> tuple[Array, Array]:
        theta, lam, dlam = args
        slopes = theta[:, 1:]
        held, moving = jnp.zeros(slopes.shape, bool), jnp.zeros_like(slopes)
        if terms.l1 is not None:
            held = (slopes == 0) & (lam * terms.l1 > 0)
        if terms.lower is not None:
            low, high = ~held & (slopes <= terms.lower), ~held & (slopes >= terms.upper)
            moving = jnp.where(low, dproblem.terms.lower, jnp.where(high, dproblem.terms.upper, 0))
            held |= low | high
        live = coordinates.inverse > 0
        active = jnp.pad(~held, ((0, 0), (1, 0)), constant_values=True) & live
        scaled = coordinates.express(theta)
        forced = jnp.pad(moving, ((0, 0), (1, 0))) * live / jnp.where(live, coordinates.inverse, 1)
        _, (dcost, dslope) = jax.jvp(
            partial(_cost_and_slope, task), (scaled, problem, lam), (forced, dproblem, dlam)
        )
        flat = [a.reshape(-1, len(task.terms.l2)) for a in (scaled, active, dslope)]
        free = jax.lax.map(
            lambda a: _solve_active(rows, task, lam, *a),
            (flat[0], jnp.arange(len(flat[0])), flat[1], flat[2]),
        ).reshape(theta.shape)
        dslopes = moving - (free * coordinates.inverse)[:, 1:]
        dfirst = -free[:, :1] - (dslopes * coordinates.centre).sum(-1, keepdims=True)
        dfirst -= dfirst.mean() if family.width > 1 else 0  # class intercepts sum to 0
        return jnp.concatenate([dfirst, dslopes], axis=1), dcost

    return (thetas, costs), jax.lax.map(lane, (thetas, lams, dlams))
