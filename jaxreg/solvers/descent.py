"""Gradient descent in one compiled loop."""

import operator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreg.linalg.arrays import SQUARE_LIMIT, Array, epsilon
from jaxreg.linalg.programs import kernel
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import Penalty
from jaxreg.objective.problem import Problem, as_scalar, make_problem
from jaxreg.objective.status import Status, Tolerances
from jaxreg.solvers import full_batch
from jaxreg.solvers.control import choose
from jaxreg.solvers.linear import conjugate_gradients
from jaxreg.solvers.results import Descent
from jaxreg.solvers.scaled import ScaledProblem
from jaxreg.solvers.steps import Iterate, optimizer_step, plain_step

if TYPE_CHECKING:
    import optax

# So few steps of conjugate gradients may understate the residual, so it must beat tol by a margin.
_RESIDUAL_STEPS, _RESIDUAL_MARGIN = 20, 10
# A stable plain step never raises the cost. This relative rise is divergence.
_RISE = 1e-3


class _State(NamedTuple):
    at: Iterate
    rate: Array
    memory: "optax.OptState"
    order: Array | None  # of the rows, for minibatches


def _evaluate(
    problem: Problem, lam: Array, mean_loss: full_batch.MeanLoss, theta: Array
) -> Iterate:
    loss, gradient = mean_loss(theta)
    cost = loss + problem.masked_penalty.value(theta, lam).sum()
    return Iterate(theta=theta, cost=cost, gradient=problem.hold_intercept(gradient))


def _residual(problem: ScaledProblem, at: Iterate, lam: Array, tol: float) -> Array:
    """The stopping rule of `solve`, with conjugate gradients standing in for a factorization."""
    scaling, penalty, shape = problem.standardization, problem.penalty, (1, problem.n_targets, -1)
    theta = scaling.to_scaled(at.theta).reshape(shape)
    centred = at.gradient - at.gradient[:, :1] * jnp.pad(scaling.centre, (1, 0))
    slope = penalty.violation(theta, (centred * scaling.inv_scale).reshape(shape), lam)
    free = problem.live & (penalty.smooth | (slope != 0))
    diagonal = problem.hessian_diagonal(theta) + penalty.curvature(lam)
    diagonal = jnp.maximum(diagonal, jnp.finfo(theta.dtype).tiny ** 0.5)
    # Enough that rounding in the gradient does not pass for a step along a flat direction.
    ridge = penalty.curvature(lam) + 20 * epsilon(theta) / tol * diagonal

    def product(v: Array) -> Array:
        return free * (problem.hvp(theta, v) + ridge * v)

    step = conjugate_gradients(product, diagonal, free * slope, 0.0, _RESIDUAL_STEPS)
    return problem.residual(step, theta).max()


@kernel("steps", "optimizer", "batch_size")
def _descend(
    problem: Problem,
    lam: Array,
    theta: Array,
    rate: Array | None,
    key: Array | None,
    steps: int,
    optimizer: "optax.GradientTransformation | None",
    batch_size: int | None,
) -> Descent:
    (m, n), family, penalty = problem.rows.shape, problem.family, problem.masked_penalty
    use_gram = family.quadratic and n <= min(m, 4 * steps, SQUARE_LIMIT - 1)
    scaled = ScaledProblem.of(problem, with_gram=use_gram)
    moments, weight = scaled.moments, problem.rows.weights.sum()
    if use_gram:
        mean_loss = full_batch.from_moments(scaled.rows, family, moments)
    else:
        mean_loss = full_batch.from_rows(problem.rows, family, weight)
    evaluate = partial(_evaluate, problem, lam / weight)
    first = evaluate(mean_loss, penalty.clip(problem.hold_intercept(theta)))
    size_of_y = (moments.second[n:] / weight).sum() * family.shift_invariant
    rounding = 100 * epsilon(theta) * (jnp.abs(first.cost) + size_of_y)

    automatic = rate is None and optimizer is None
    if automatic:
        rate = full_batch.safe_rate(*jax.lax.stop_gradient((problem, lam, first.theta)), batch_size)
    rate = jnp.ones_like(lam) if rate is None else rate

    def step(state: _State, number: Array) -> tuple[_State, Array]:
        (at, rate, memory, order), loss = state, mean_loss
        if batch_size is not None and key is not None and order is not None:
            loss, order = full_batch.minibatch(problem, key, batch_size, number, order)
            at = evaluate(loss, at.theta)
        if optimizer is None:
            theta = plain_step(at, penalty, lam / weight, rate)
        else:
            along = partial(evaluate, loss)
            theta, memory = optimizer_step(at, penalty, lam / weight, optimizer, memory, along)
        new = evaluate(mean_loss, theta)
        if automatic and family.lipschitz is None:
            # With no bound on the curvature, a step that raises the cost is undone and halved.
            fine = (
                new.cost <= (at.cost if batch_size is None else 2 * jnp.abs(first.cost)) + rounding
            )
            new, rate = choose(fine, (new, rate), (state.at, rate / 2))
        return _State(at=new, rate=rate, memory=memory, order=order), new.cost

    start = _State(
        at=first,
        rate=rate,
        memory=None if optimizer is None else optimizer.init(first.theta),
        order=None if batch_size is None else jnp.arange(m),
    )
    end, history = jax.lax.scan(step, start, jnp.arange(steps))

    # Momentum and minibatches may raise the cost for a while.
    best, steady = jnp.min(history, initial=first.cost), optimizer is None and batch_size is None
    ceiling = best + _RISE * jnp.abs(best) if steady else first.cost + jnp.abs(first.cost)
    tol = Tolerances.of(lam.dtype, path=False).tol
    residual = _residual(*jax.lax.stop_gradient((scaled, end.at, lam / weight)), tol)
    valid = problem.valid() & (lam >= 0) & (rate > 0) & jnp.isfinite(lam + moments.second.sum())
    status = jnp.select(
        [~valid, ~(end.at.cost <= ceiling + rounding), residual <= tol / _RESIDUAL_MARGIN],
        [int(Status.INVALID_INPUT), int(Status.DIVERGED), int(Status.CONVERGED)],
        int(Status.MAX_STEPS),
    )
    theta = problem.to_user_layout(jnp.where(valid, end.at.theta, jnp.nan))
    return Descent(theta=theta, history=jnp.asarray(history), status=status.astype(jnp.int32))


def gradient_descent(
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    learning_rate: ArrayLike | None = None,
    steps: int = 1000,
    theta: ArrayLike | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    batch_size: int | None = None,
    key: jax.Array | None = None,
    family: str | BaseFamily = "gaussian",
    penalty: str | Penalty = "l2",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
) -> Descent:
    """Take `steps` of `gradient_step` from `theta`, or from zeros, and record J after each.

    `learning_rate=None` picks a safe rate from the data. An optax `optimizer` replaces the plain
    step. `batch_size` and a `jax.random` `key` give minibatches, shuffled anew for each epoch.

    >>> run = gradient_descent(jnp.array([[0.0], [2.0]]), jnp.array([0.0, 4.0]), 2.0)
    >>> run.theta.round(3).tolist(), Status(int(run.status)).name
    ([1.0, 1.0], 'CONVERGED')
    """
    problem, theta = make_problem(X, y, family, penalty, weights, offset, intercept, theta)
    if operator.index(steps) < 0:
        raise ValueError(f"steps must be 0 or more; got {steps}.")
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise TypeError(f"optimizer must be like optax.adam(0.1); got {optimizer!r}.")
    if optimizer is not None and learning_rate is not None:
        raise ValueError("Give learning_rate to the optimizer itself, as in optax.adam(0.1).")
    if batch_size is not None and (key is None or operator.index(batch_size) < 1):
        raise ValueError("Minibatches need a batch_size of 1 or more and key=jax.random.key(seed).")
    m, dtype = problem.rows.shape[0], problem.dtype
    rate = None if learning_rate is None else as_scalar("learning_rate", learning_rate, dtype)
    size = None if batch_size is None else min(operator.index(batch_size), m)
    lam = as_scalar("lam", lam, dtype)
    return _descend(problem, lam, theta, rate, key, int(steps), optimizer, size)
