"""`gradient_descent`, and its loop for a learning rate, an optimizer or minibatches."""

import operator
import sys
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreg.descent import preconditioned
from jaxreg.descent.least_squares import from_gram
from jaxreg.descent.minibatches import Minibatches
from jaxreg.descent.optimizers import check_optimizer, holds_tracers, optimizer_step
from jaxreg.descent.rate import Scales, safe_rate
from jaxreg.descent.residual import has_converged
from jaxreg.descent.steps import SplitCost
from jaxreg.linalg.arrays import SQUARE_LIMIT, Array, epsilon
from jaxreg.linalg.batching import in_turns
from jaxreg.linalg.loops import choose, scan
from jaxreg.linalg.modes import in_standard_modes
from jaxreg.linalg.programs import has_room, kernel, on_cpu, room_for
from jaxreg.objective.column_scales import with_scaled_columns
from jaxreg.objective.cost import for_evaluation
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import BasePenalty
from jaxreg.objective.problem import Problem, as_scalar, given_family, make_problem
from jaxreg.objective.status import Status
from jaxreg.parameters import documented
from jaxreg.solvers.memory import fits_at_once
from jaxreg.solvers.results import Descent
from jaxreg.solvers.unpenalized import needs_fallback

if TYPE_CHECKING:
    import optax

# A stable plain step never raises the cost. This relative rise is divergence.
_RISE = 1e-3
_ENOUGH_STEPS = 1000  # for Newton's method to converge, so that its start does not matter
# For a log-loss and its gradient, XLA holds so many arrays of eta's size: more with weights.
_ROW_ARRAYS = 4
_WEIGHTED_ROW_ARRAYS = 32
_CPU_BATCH = 64  # So many fits share a product with X at a tenth of the price of each alone.


@dataclass(frozen=True, kw_only=True)
class _Method:
    steps: int
    optimizer: "optax.GradientTransformation | None"
    batch_size: int | None
    history: bool


class _State(NamedTuple):
    theta: Array
    rate: Array
    least: Array  # the lowest J so far
    memory: "optax.OptState"
    order: Array | None  # of the rows, for minibatches


def _uses_gram(problem: Problem, method: _Method) -> bool:
    """X'X costs about as much as n / 4 passes over the rows."""
    (m, n), whole = problem.rows.shape, method.batch_size is None or method.history
    passes = method.steps if whole else 0
    simple = problem.family.quadratic and problem.penalty.split()[0].traits.ridge
    return simple and n <= min(m, 4 * passes, SQUARE_LIMIT - 1)


def _rounding(problem: Problem, value: Array) -> Array:
    """In a J of about this value. A loss of eta - y also feels the size of y."""
    _, y, weights, *_ = problem.rows
    if problem.family.shift_invariant:
        mean = (weights[:, None] * y).sum(0) / weights.sum()
        value = jnp.abs(value) + (weights[:, None] * (y - mean) ** 2).sum() / weights.sum()
    return 100 * epsilon(value) * jnp.abs(value)


def _is_valid(problem: Problem, lam: Array) -> Array:
    """For a problem `for_evaluation`. A number whose square overflows counts as infinite."""
    largest = float(jnp.finfo(problem.dtype).max) ** 0.5
    valid = problem.valid() & ((lam >= 0) & (lam < jnp.inf)).all()
    valid &= (jnp.abs(problem.rows.y) < largest).all()
    if problem.weighted:  # Junk in X has already made its row's weight NaN.
        return valid
    return valid & (jnp.abs(problem.rows.x) < largest).all()


def _run(
    cost: SplitCost,
    batches: Minibatches | None,
    start: _State,
    method: _Method,
    scales: Scales | None,
    slack: Array | None,
    forgetful: bool,
) -> tuple[_State, Array | None]:
    """The last state, and J before each step. With `slack`, a step may raise J by no more.

    If it is `forgetful`, reverse mode keeps only the state of each step, and takes the step again.
    """

    def step(state: _State, number: Array) -> tuple[_State, Array | None]:
        (theta, rate, least, memory, order), seen = state, cost
        if batches is not None and order is not None:
            seen, order = batches.cost_at(number, order)
        if scales is not None:
            new, value = scales.step(seen, theta, rate)
        elif method.optimizer is None:
            new, value = seen.step(theta, rate)
        else:
            new, value, memory = optimizer_step(seen, theta, method.optimizer, memory)
        if slack is not None:
            new, rate = choose(seen.value(new) <= value + slack, (new, rate), (theta, rate / 2))
        state = _State(
            theta=new, rate=rate, least=jnp.minimum(least, value), memory=memory, order=order
        )
        if not method.history:
            return state, None
        return state, value if batches is None else cost.value(theta)

    taken = jax.checkpoint(step, prevent_cse=False) if forgetful else step
    return scan(taken, start, jnp.arange(method.steps))


class _DescentCall(NamedTuple):
    problem: Problem
    lam: Array
    theta: Array
    rate: Array | None
    key: Array | None


def _row_numbers(problem: Problem) -> int:
    """The temporary numbers that one fit holds in a pass over all the rows."""
    return (_WEIGHTED_ROW_ARRAYS if problem.weighted else _ROW_ARRAYS) * problem.rows.y.size


@kernel("method")
def _descend_in_turns(call: _DescentCall, method: _Method) -> Descent:
    """Under a `vmap`, each fit that reads the rows holds its own row-sized temporaries."""
    at_once = room_for(_row_numbers(call.problem), call.problem.dtype)
    with_gram = _uses_gram(call.problem, method)

    def width(mapped: _DescentCall) -> int:
        if mapped.problem.rows.weights:
            return at_once
        if with_gram:
            return sys.maxsize
        return max(at_once, _CPU_BATCH) if on_cpu() else at_once

    return in_turns(partial(_descend, method=method), call, width)


def _on_scaled_columns(call: _DescentCall, method: _Method) -> Descent:
    """The textbook's feature scaling. Only the start and the answer are in the units of X."""
    problem, scales = with_scaled_columns(call.problem)
    start = scales.to_scaled(call.problem.hold_intercept(call.theta))
    run = _descend(call._replace(problem=problem, theta=start), method)
    theta = scales.to_raw(run.theta.reshape(len(run.theta), -1).T, call.problem.penalty)
    return run._replace(theta=problem.to_user_layout(theta))


def _descend(call: _DescentCall, method: _Method) -> Descent:
    if call.problem.standardize:
        return _on_scaled_columns(call, method)
    problem, lam, theta, rate, key = call
    problem = for_evaluation(problem)
    with_gram = _uses_gram(problem, method)
    theta, weight = (
        problem.masked_penalty.clip(problem.hold_intercept(theta)),
        problem.rows.weights.sum(),
    )
    cost, size, plain = (
        SplitCost.of(problem, lam, weight),
        method.batch_size,
        method.optimizer is None,
    )
    cost = from_gram(cost, problem) if with_gram else cost
    first = cost.value(theta)
    rounding = _rounding(problem, first)

    # With no bound on the curvature, an automatic rate is halved when a step raises the cost.
    bounded = problem.family.lipschitz is not None and problem.penalty.split()[0].traits.ridge
    scales, slack = None, None
    if rate is None and plain and size is not None:
        scales, slack = Scales.of(problem, lam), None if bounded else rounding
        rate = safe_rate(problem, lam, theta, scales, size)
    start = _State(
        theta=theta,
        rate=jnp.ones_like(first) if rate is None else rate,
        least=first,
        memory=None if method.optimizer is None else method.optimizer.init(theta),
        order=None if size is None else jnp.arange(problem.rows.shape[0]),
    )
    batches = None if size is None or key is None else Minibatches(problem, lam, weight, key, size)
    kept = method.steps * _row_numbers(problem) * problem.dtype.itemsize
    end, before = _run(cost, batches, start, method, scales, slack, forgetful=not has_room(kept))
    last, width = cost.value(end.theta), fits_at_once(problem, factors=False)
    converged = in_turns(
        partial(has_converged, with_gram=with_gram),
        jax.lax.stop_gradient((problem, lam, end.theta)),
        width=lambda mapped: width(mapped[0]),
    )
    # Momentum and minibatches may raise the cost for a while.
    steady = plain and size is None
    ceiling = end.least + _RISE * jnp.abs(end.least) if steady else first + jnp.abs(first)
    # theta waits for this check alone, so a caller who ignores the status compiles none of it.
    valid = _is_valid(problem, lam) & (start.rate > 0)
    status = jnp.where(converged, int(Status.CONVERGED), int(Status.MAX_STEPS))
    status = jnp.where(last <= ceiling + rounding, status, int(Status.DIVERGED))
    return Descent(
        theta=problem.to_user_layout(jnp.where(valid, end.theta, jnp.nan)),
        history=jnp.zeros(0, last.dtype) if before is None else jnp.append(before, last)[1:],
        status=jnp.where(valid, status, int(Status.INVALID_INPUT)).astype(jnp.int32),
    )


@documented(
    learning_rate="The length of a step, as a multiple of the gradient. None takes Newton "
    "steps instead, so that raw columns converge too.",
    steps="How many steps to take. With no rate, optimizer or minibatches, the most.",
    theta="Where to start. None is zeros.",
    optimizer="An optax optimizer, to replace the plain step.",
    batch_size="The rows in a minibatch. None is all of them.",
    key="A `jax.random` key, which shuffles the rows anew for each epoch.",
    history="Record J after each step. That reads every row, even with minibatches.",
    standardize="Penalize the coefficients of columns scaled to unit sd, and take the steps on "
    "those columns, centred. `theta` is still in the units of X, both as given and as returned.",
)
@in_standard_modes
def gradient_descent(
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    learning_rate: ArrayLike | None = None,
    steps: int = _ENOUGH_STEPS,
    theta: ArrayLike | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    batch_size: int | None = None,
    key: jax.Array | None = None,
    history: bool = True,
    family: str | BaseFamily = "gaussian",
    penalty: str | BasePenalty = "l2",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
    standardize: bool = False,
) -> Descent:
    """Descend from `theta`, or from zeros, and record J after each step.

    With a `learning_rate`, each step is `gradient_step`. With none, it takes Newton steps, and
    ends once it has converged. Derivatives are then those of the optimum.

    >>> run = gradient_descent(jnp.array([[0.0], [2.0]]), jnp.array([0.0, 4.0]), 2.0)
    >>> run.theta.round(3).tolist(), Status(int(run.status)).name
    ([1.0, 1.0], 'CONVERGED')
    """
    problem, theta = make_problem(
        X, y, family, penalty, weights, offset, intercept, theta, standardize
    )
    family = given_family(family, problem)
    fallback = needs_fallback(problem, lam)
    problem, lam = problem.at(problem.as_lam(lam))
    if operator.index(steps) < 0:
        raise ValueError(f"steps must be 0 or more; got {steps}.")
    if batch_size is not None and problem.family.couples_rows:
        raise ValueError(
            f"The {problem.family.name} family's loss is no sum over rows. Leave out batch_size."
        )
    if optimizer is not None and problem.penalty.traits.known_by_prox:
        raise ValueError("A Penalty with a prox needs the plain step. Leave out optimizer.")
    if optimizer is not None:
        check_optimizer(optimizer, theta)
    if optimizer is not None and learning_rate is not None:
        raise ValueError("Give learning_rate to the optimizer itself, as in optax.adam(0.1).")
    if batch_size is not None and (key is None or operator.index(batch_size) < 1):
        raise ValueError("Minibatches need a batch_size of 1 or more and key=jax.random.key(seed).")
    if learning_rate is None and optimizer is None and batch_size is None and steps:
        theta = preconditioned.without_derivative(theta) if steps < _ENOUGH_STEPS else theta
        run = preconditioned.descend(problem, lam, theta, int(steps), bool(history), fallback)
        return run._of_family(family)
    m, dtype = problem.rows.shape[0], problem.dtype
    rate = None if learning_rate is None else as_scalar("learning_rate", learning_rate, dtype)
    size = None if batch_size is None else min(operator.index(batch_size), m)
    method = _Method(steps=int(steps), optimizer=optimizer, batch_size=size, history=bool(history))
    call = _DescentCall(problem=problem, lam=lam, theta=theta, rate=rate, key=key)
    traced = optimizer is not None and holds_tracers(optimizer, theta)
    run = _descend(call, method) if traced else _descend_in_turns(call, method)
    return run._of_family(family)
