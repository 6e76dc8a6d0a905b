"""Gradient descent as the textbook has it, in one compiled loop."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg

from jaxreg.objective.cost import hold_intercept, objective
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.moments import Moments, device_moments
from jaxreg.objective.numerics import Array, epsilon, kernel, matmul
from jaxreg.objective.penalties import Penalty, Terms
from jaxreg.objective.problem import Problem, as_scalar, outward, pose
from jaxreg.solvers import full_batch
from jaxreg.solvers.results import Descent, Status
from jaxreg.solvers.routes import wants_products
from jaxreg.solvers.task import Limits, make_task


def _slope(theta: Array, gradient: Array, terms: Terms) -> Array:
    """The least subgradient of J, from the smooth part's gradient. `terms` include lam / W."""
    if terms.l1 is not None:
        at_zero = -jnp.clip(gradient, -terms.l1, terms.l1)
        gradient += jnp.where(theta == 0, at_zero, terms.l1 * jnp.sign(theta))
    if terms.lower is None:
        return gradient
    return jnp.where(jnp.where(gradient > 0, theta > terms.lower, theta < terms.upper), gradient, 0)


def _scaled_terms(problem: Problem, lam: Array, intercept: bool) -> Terms:
    terms, share = problem.terms.masked(intercept), lam / problem.rows.weights.sum()
    return terms._replace(l2=share * terms.l2, l1=None if terms.l1 is None else share * terms.l1)


def _optimizer_step(
    optimizer: Any,
    memory: Any,
    theta: Array,
    value: Array,
    gradient: Array,
    terms: Terms,
    cost: Any,
) -> tuple[Array, Any]:
    """An optax update. Under L1 a coefficient stops at 0 instead of changing sign."""
    import optax

    slope = _slope(theta, gradient, terms)

    def project(new: Array) -> Array:
        if terms.l1 is not None:
            side = jnp.where(theta == 0, -slope, theta)
            new = jnp.where((terms.l1 > 0) & ((new * side < 0) | (side == 0)), 0, new)
        if terms.lower is None:
            return new
        return jnp.where(
            new < terms.lower, terms.lower, jnp.where(new > terms.upper, terms.upper, new)
        )

    @jax.custom_jvp
    def along(new: Array) -> Array:
        return cost(project(new))[0]

    @along.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        value, gradient = cost(new := project(primals[0]))
        return value, (_slope(new, gradient, terms) * (new == primals[0]) * tangents[0]).sum()

    updates, memory = optax.with_extra_args_support(optimizer).update(
        slope, memory, theta, value=value, grad=slope, value_fn=along
    )
    return project(theta + updates), memory


def _minibatch(problem: Problem, key: Array, size: int) -> Callable[[Array, Array], tuple]:
    """(step number, order) -> (the batch's mean loss, order). Each epoch shuffles the rows."""
    rows, family, _ = problem
    m = rows.shape[0]
    per_epoch, weight = m // size, rows.weights.sum() * size / m

    def draw(i: Array, order: Array) -> tuple:
        order = jax.lax.cond(
            i % per_epoch == 0,
            lambda: jax.random.permutation(jax.random.fold_in(key, i), m),
            lambda: order,
        )
        chosen = jax.lax.dynamic_slice_in_dim(order, i % per_epoch * size, size)
        if rows.layout.mesh is None:
            return full_batch.from_rows(rows.pick(lambda a: a[chosen]), family, weight), order
        # Rows stay on their devices.
        weights = rows.weights * jnp.zeros(m, bool).at[chosen].set(True)
        return full_batch.from_rows(rows._replace(weights=weights), family, weight), order

    return draw


def _residual(
    problem: Problem, moments: Moments, terms: Terms, theta: Array, cost: Any, intercept: bool
) -> Array:
    """The stopping rule of `solve`, with conjugate gradients standing in for a factorization."""
    task = make_task(moments, problem.family, problem.terms, intercept, Limits(0, 0, 0))
    centre, inverse = task.coordinates[:2]
    diagonal = full_batch.coordinate_curvature(problem, theta, centre) / moments.weight + terms.l2
    diagonal = jnp.maximum(diagonal, jnp.finfo(theta.dtype).tiny)
    # Enough that rounding in the gradient does not pass for a step along a flat direction.
    damping = 20 * epsilon(theta) / Limits.of(theta.dtype, False).tol * diagonal

    def centred(gradient: Array) -> Array:
        return gradient - gradient[:, :1] * jnp.pad(centre, (1, 0))

    slope = _slope(theta, centred(cost(theta)[1]), terms)
    free = (inverse > 0) & (terms.smooth | (slope != 0))

    def hessian_times(v: Array) -> Array:
        direction = v.at[:, 0].add(-matmul(v[:, 1:], centre))
        return free * centred(jax.jvp(cost, (theta,), (direction,))[1][1]) + damping * v

    step = cg(hessian_times, free * slope, M=lambda r: r / diagonal, maxiter=20)[0]
    step = (step / jnp.where(inverse > 0, inverse, 1)).reshape(-1, len(task.terms.l2))
    scaled = task.coordinates.express(theta).reshape(step.shape)
    return task.residual(step, scaled, jnp.arange(len(step))).max()


@kernel("steps", "optimizer", "batch_size", "intercept")
def _descend(
    problem: Problem,
    lam: Array,
    theta: Array,
    rate: Array | None,
    key: Array | None,
    steps: int,
    optimizer: Any,
    batch_size: int | None,
    intercept: bool,
) -> Descent:
    rows, family, _ = problem
    (m, n), terms = rows.shape, _scaled_terms(problem, lam, intercept)
    products = wants_products(family, True, m, n) and n <= min(m, 4 * steps)
    moments = device_moments(rows, family, products)
    by_rows = full_batch.from_rows(rows, family, moments.weight)
    mean_loss = full_batch.from_moments(rows, moments) if products else by_rows

    def cost(theta: Array, mean_loss: full_batch.MeanLoss = mean_loss) -> tuple[Array, Array]:
        """J, and the gradient of its smooth part."""
        loss, gradient = mean_loss(theta)
        gradient += jax.grad(lambda t: Terms(terms.l2).value(t).sum())(theta)
        return loss + terms.value(theta).sum(), hold_intercept(gradient, intercept)

    theta = terms.clip(hold_intercept(theta, intercept))
    first, gradient = cost(theta)
    slack = (
        100
        * epsilon(theta)
        * (abs(first) + (moments.second[n:] / moments.weight).sum() * family.location)
    )
    automatic = rate is None and optimizer is None
    if automatic:
        rate = jax.lax.stop_gradient(
            full_batch.safe_rate(problem, lam, theta, batch_size, intercept)
        )
    draw = None if batch_size is None else _minibatch(problem, key, batch_size)

    def step(state: tuple, i: Array) -> tuple[tuple, Array]:
        theta, value, gradient, rate, memory, order = state
        seen, local = (value, gradient), cost
        if draw is not None:
            batch_loss, order = draw(i, order)
            seen, local = cost(theta, batch_loss), lambda t: cost(t, batch_loss)  # type: ignore[assignment,misc]
        if optimizer is None:
            new = terms.shrink(theta - rate * seen[1], rate)
        else:
            new, memory = _optimizer_step(optimizer, memory, theta, *seen, terms, local)
        moved = (new, *cost(new))
        if automatic and family.steepest is None:
            # With no bound on the curvature, a step that raises the cost is undone and halved.
            fine = moved[1] <= (value if draw is None else 2 * abs(first)) + slack
            moved = jax.tree.map(lambda a, b: jnp.where(fine, a, b), moved, state[:3])
            rate = jnp.where(fine, rate, rate / 2)
        return (*moved, rate, memory, order), moved[1]

    memory = None if optimizer is None else optimizer.init(theta)
    state = theta, first, gradient, rate, memory, None if draw is None else jnp.arange(m)
    (theta, last, *_), history = jax.lax.scan(step, state, jnp.arange(steps))

    # A stable plain step never raises the cost. Momentum and minibatches may, for a while.
    best = history.min(initial=first)
    ceiling = best + 1e-3 * abs(best) if optimizer is None and draw is None else first + abs(first)
    residual = _residual(*jax.lax.stop_gradient((problem, moments, terms, theta)), cost, intercept)
    valid = problem.valid() & (lam >= 0) & jnp.isfinite(lam + moments.second.sum())
    valid &= True if rate is None else rate > 0
    status = jnp.select(
        [~valid, ~(last <= ceiling + slack), residual <= Limits.of(lam.dtype, False).tol / 10],
        [int(Status.INVALID_INPUT), int(Status.DIVERGED), int(Status.CONVERGED)],
        int(Status.MAX_STEPS),
    )
    return Descent(jnp.where(valid, theta, jnp.nan), history, status.astype(jnp.int32))


def gradient_descent(
    X: Array,
    y: Array,
    lam: Array,
    *,
    learning_rate: Array | None = None,
    steps: int = 1000,
    theta: Array | None = None,
    optimizer: Any = None,
    batch_size: int | None = None,
    key: Array | None = None,
    family: str | BaseFamily = "gaussian",
    penalty: str | Penalty = "l2",
    weights: Array | None = None,
    offset: Array | None = None,
    intercept: bool = True,
) -> Descent:
    """Take `steps` of `gradient_step` from `theta`, or from zeros, and record J after each.

    `learning_rate=None` picks a safe rate from the data. An optax `optimizer` replaces the plain
    step. `batch_size` and a `jax.random` `key` give minibatches, shuffled anew for each epoch.

    >>> run = gradient_descent(jnp.array([[0.0], [2.0]]), jnp.array([0.0, 4.0]), 2.0)
    >>> run.theta.round(3).tolist(), Status(int(run.status)).name
    ([1.0, 1.0], 'CONVERGED')
    """
    problem, columns, theta = pose(X, y, family, penalty, weights, offset, theta)
    (m, n), dtype = problem.rows.shape, problem.rows.y.dtype
    if operator.index(steps) < 0:
        raise ValueError(f"steps must be 0 or more; got {steps}.")
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise TypeError(f"optimizer must be like optax.adam(0.1); got {optimizer!r}.")
    if optimizer is not None and learning_rate is not None:
        raise ValueError("Give learning_rate to the optimizer itself, as in optax.adam(0.1).")
    if batch_size is not None and (key is None or operator.index(batch_size) < 1):
        raise ValueError("Minibatches need a batch_size of 1 or more and key=jax.random.key(seed).")
    theta = jnp.zeros((problem.rows.y.shape[1], n + 1), dtype) if theta is None else theta
    rate = None if learning_rate is None else as_scalar("learning_rate", learning_rate, dtype)
    size = None if batch_size is None else min(operator.index(batch_size), m)
    lam = as_scalar("lam", lam, dtype)
    run = _descend(problem, lam, theta, rate, key, int(steps), optimizer, size, bool(intercept))
    return run._replace(theta=outward(run.theta, columns))


@kernel("intercept")
def _step(theta: Array, problem: Problem, lam: Array, rate: Array, intercept: bool) -> Array:
    smooth = problem._replace(terms=Terms(problem.terms.l2))
    new = hold_intercept(
        theta - rate * jax.grad(objective)(theta, smooth, lam, intercept), intercept
    )
    new = _scaled_terms(problem, lam, intercept).shrink(new, rate)
    return jnp.where(problem.valid() & (lam >= 0), new, jnp.nan)


def gradient_step(
    theta: Array,
    X: Array,
    y: Array,
    lam: Array,
    learning_rate: Array,
    *,
    family: str | BaseFamily = "gaussian",
    penalty: str | Penalty = "l2",
    weights: Array | None = None,
    offset: Array | None = None,
    intercept: bool = True,
) -> jax.Array:
    """theta_j (1 - a lam / m) - (a / m) sum_i (h_i - y_i) x_ij, with theta_0 not shrunk.

    Under L1 or bounds this is a proximal step: the result is soft-thresholded, then clipped.
    """
    problem, columns, theta = pose(X, y, family, penalty, weights, offset, theta)
    lam, rate = (
        as_scalar("lam", lam, theta.dtype),
        as_scalar("learning_rate", learning_rate, theta.dtype),
    )
    return outward(_step(theta, problem, lam, rate, bool(intercept)), columns)
