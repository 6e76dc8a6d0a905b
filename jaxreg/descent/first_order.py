"""First-order descent: a fixed number of steps at a rate, by an optimizer, or on minibatches.

The steps run in one `scan`, so autodiff differentiates through them. There is no early stop. After
the last step, the run gets one of four statuses:

    INVALID_INPUT   the data, lam or the rate holds a value that is not allowed
    DIVERGED        J has risen too far (see `_divergence_ceiling`), or is NaN
    CONVERGED       theta passes the test in `convergence.py`
    MAX_STEPS       none of these

`gradient_descent` calls `descend`.
"""

import sys
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.descent.convergence import has_converged
from jaxreg.descent.least_squares import from_gram
from jaxreg.descent.minibatch_rate import Preconditioner, safe_rate
from jaxreg.descent.minibatches import Minibatches
from jaxreg.descent.optimizers import holds_tracers, optimizer_step
from jaxreg.descent.steps import SplitCost
from jaxreg.linalg.arrays import SQUARE_LIMIT, Array, epsilon
from jaxreg.linalg.batching import chunked_under_vmap
from jaxreg.linalg.loops import choose, scan
from jaxreg.linalg.programs import has_room, kernel, on_cpu, room_for
from jaxreg.objective.column_scales import with_scaled_columns
from jaxreg.objective.cost import for_evaluation
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import Status
from jaxreg.solvers.memory import fits_at_once
from jaxreg.solvers.results import Descent
from jaxreg.solvers.routes import is_valid_lam

if TYPE_CHECKING:
    import optax

# At a stable rate, a step on all the rows with no optimizer never raises J. A run of such steps has
# diverged if it ends this share above its lowest J. The exact value is a tuning choice.
_DIVERGENT_RISE = 1e-3

# J is a long sum, and is trusted only to a relative error of this many times eps. The exact value
# is a tuning choice.
_COST_ROUNDING_ERRORS = 100

# Forming X'X costs about as much as one pass over the rows for every so many columns.
_GRAM_COLUMNS_PER_PASS = 4

# To compute a log-loss and its gradient, XLA holds about this many arrays of the size of eta.
_ETA_SIZED_ARRAYS = 4
_ETA_SIZED_ARRAYS_WITH_WEIGHTS = 32

# On a CPU, this many fits share a product with X at a tenth of what each would pay alone. So a
# `vmap` runs at least this many together whatever memory they take, unless it maps the weights.
_MIN_CPU_BATCH = 64


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `gradient_descent` that are fixed when the program is compiled."""

    steps: int
    optimizer: "optax.GradientTransformation | None"
    batch_size: int | None
    history: bool


class Inputs(NamedTuple):
    """The arguments of `gradient_descent` that may be traced."""

    problem: Problem
    lam: Array
    start: Array
    rate: Array | None
    key: Array | None


class _State(NamedTuple):
    """What each step hands to the next."""

    theta: Array
    rate: Array  # unused under an optimizer
    lowest_cost: Array
    optimizer_state: "optax.OptState"
    row_order: Array | None  # this epoch's shuffle, for minibatches


class _Stepper(NamedTuple):
    """All that stays the same from step to step."""

    options: Options
    cost: SplitCost  # on all the rows
    minibatches: Minibatches | None
    preconditioner: Preconditioner | None
    allowed_rise: Array | None  # if given, a step that raises J by more is rejected

    def step(self, state: _State, step_number: Array) -> tuple[_State, Array | None]:
        """Return the next state and, if there is to be a history, J before the step."""
        cost = self.cost
        row_order = state.row_order
        if self.minibatches is not None and row_order is not None:
            cost, row_order = self.minibatches.cost_at(step_number, row_order)

        theta, cost_before, optimizer_state = self._propose(cost, state)

        rate = state.rate
        if self.allowed_rise is not None:
            accepted = cost.value(theta) <= cost_before + self.allowed_rise
            theta, rate = choose(accepted, (theta, rate), (state.theta, rate / 2))

        lowest_cost = jnp.minimum(state.lowest_cost, cost_before)
        new_state = _State(theta, rate, lowest_cost, optimizer_state, row_order)

        if not self.options.history:
            return new_state, None
        if self.minibatches is None:
            return new_state, cost_before
        # The history holds J on all the rows, and not a minibatch's estimate of it.
        return new_state, self.cost.value(state.theta)

    def _propose(self, cost: SplitCost, state: _State) -> tuple[Array, Array, "optax.OptState"]:
        """Return the next theta, this cost before the step, and the optimizer's state."""
        optimizer = self.options.optimizer
        if optimizer is not None:
            return optimizer_step(cost, state.theta, optimizer, state.optimizer_state)

        if self.preconditioner is None:
            theta, cost_before = cost.step(state.theta, state.rate)
        else:
            theta, cost_before = self.preconditioner.step(cost, state.theta, state.rate)
        return theta, cost_before, state.optimizer_state


def descend(inputs: Inputs, options: Options) -> Descent:
    """Take `options.steps` steps from `inputs.start`."""
    if options.optimizer is not None and holds_tracers(options.optimizer, inputs.start):
        # Such an optimizer cannot be a static argument, so the caller's own trace takes the loop.
        return _descend(inputs, options)
    return _descend_in_turns(inputs, options)


@kernel("options")
def _descend_in_turns(inputs: Inputs, options: Options) -> Descent:
    """Run `_descend` so that a caller's `vmap` takes only as many fits at once as memory allows."""
    fits_in_memory = room_for(_temporaries_per_pass(inputs.problem), inputs.problem.dtype)
    with_gram = _uses_gram(inputs.problem, options)

    def width(is_mapped: Inputs) -> int:
        """Return how many fits run at once. Each leaf of `is_mapped` says if `vmap` maps it."""
        if is_mapped.problem.rows.weights:
            return fits_in_memory
        if with_gram:  # The steps hold nothing of the size of the rows.
            return sys.maxsize
        if on_cpu():
            return max(fits_in_memory, _MIN_CPU_BATCH)
        return fits_in_memory

    return chunked_under_vmap(partial(_descend, options=options), inputs, width)


def _descend(inputs: Inputs, options: Options) -> Descent:
    """Run the steps, on standardized columns if the user has passed `standardize=True`."""
    if not inputs.problem.standardize:
        return _run_steps(inputs, options)

    problem, scales = with_scaled_columns(inputs.problem)
    start = scales.to_scaled(inputs.problem.hold_intercept(inputs.start))
    run = _run_steps(inputs._replace(problem=problem, start=start), options)

    scaled_theta = run.theta.reshape(len(run.theta), -1).T  # out of the user's layout
    theta = scales.to_raw(scaled_theta, inputs.problem.penalty)
    return run._replace(theta=problem.to_user_layout(theta))


def _run_steps(inputs: Inputs, options: Options) -> Descent:
    """Set up the cost and the rate, take the steps, and judge how they ended."""
    problem = for_evaluation(inputs.problem)
    lam = inputs.lam
    with_gram = _uses_gram(problem, options)
    start = problem.masked_penalty.clip(problem.hold_intercept(inputs.start))

    total_weight = problem.rows.weights.sum()
    cost = SplitCost.of(problem, lam, total_weight)
    if with_gram:
        cost = from_gram(cost, problem)
    first_cost = cost.value(start)
    rounding = _rounding_error(problem, first_cost)

    minibatches = None
    if options.batch_size is not None and inputs.key is not None:
        minibatches = Minibatches(problem, lam, total_weight, inputs.key, options.batch_size)

    rate = inputs.rate
    preconditioner = None
    allowed_rise = None
    has_curvature_bound = _has_curvature_bound(problem)
    if rate is None and options.optimizer is None and options.batch_size is not None:
        preconditioner = Preconditioner.of(problem, lam)
        rate = safe_rate(problem, lam, start, preconditioner, options.batch_size)
        if not has_curvature_bound:
            # The rate is then only a guess, and is halved whenever a step raises the cost.
            allowed_rise = rounding

    stepper = _Stepper(options, cost, minibatches, preconditioner, allowed_rise)
    first = _first_state(problem, options, start, rate, first_cost)
    last, costs_before = _scan_steps(problem, stepper, first)
    last_cost = cost.value(last.theta)

    converged = _has_converged_in_turns(problem, lam, last.theta, with_gram)
    ceiling = _divergence_ceiling(options, first_cost, last.lowest_cost)
    valid = _is_valid(problem, lam) & (first.rate > 0)
    status = jnp.where(converged, int(Status.CONVERGED), int(Status.MAX_STEPS))
    status = jnp.where(last_cost <= ceiling + rounding, status, int(Status.DIVERGED))

    # theta depends on `valid` but not on the rest of the status. So under `jit`, a caller who
    # ignores the status does not compile the test of convergence.
    return Descent(
        theta=problem.to_user_layout(jnp.where(valid, last.theta, jnp.nan)),
        history=_costs_after_steps(costs_before, last_cost),
        status=jnp.where(valid, status, int(Status.INVALID_INPUT)).astype(jnp.int32),
    )


def _uses_gram(problem: Problem, options: Options) -> bool:
    """Return whether the cost can be evaluated from X'X, and enough steps would repay that."""
    if not (problem.family.quadratic and _smooth_penalty_is_ridge(problem)):
        return False

    m, n = problem.rows.shape
    reads_all_rows = options.batch_size is None or options.history
    passes = options.steps if reads_all_rows else 0
    return n <= min(m, _GRAM_COLUMNS_PER_PASS * passes, SQUARE_LIMIT - 1)


def _smooth_penalty_is_ridge(problem: Problem) -> bool:
    smooth_penalty, _ = problem.penalty.split()
    return smooth_penalty.traits.ridge


def _has_curvature_bound(problem: Problem) -> bool:
    """Return whether the curvature that `safe_rate` finds is a bound at every theta."""
    return problem.family.lipschitz is not None and _smooth_penalty_is_ridge(problem)


def _temporaries_per_pass(problem: Problem) -> int:
    """Return how many temporary numbers one fit holds during a pass over all the rows."""
    arrays = _ETA_SIZED_ARRAYS_WITH_WEIGHTS if problem.weighted else _ETA_SIZED_ARRAYS
    return arrays * problem.rows.y.size


def _first_state(
    problem: Problem, options: Options, start: Array, rate: Array | None, cost: Array
) -> _State:
    m = problem.rows.shape[0]
    return _State(
        theta=start,
        rate=jnp.ones_like(cost) if rate is None else rate,
        lowest_cost=cost,
        optimizer_state=None if options.optimizer is None else options.optimizer.init(start),
        row_order=None if options.batch_size is None else jnp.arange(m),
    )


def _scan_steps(problem: Problem, stepper: _Stepper, first: _State) -> tuple[_State, Array | None]:
    """Return the last state and, if there is to be a history, J before each step."""
    steps = stepper.options.steps
    step_numbers = jnp.arange(steps)

    # Reverse mode keeps the temporaries of every step. Where those would not fit on an accelerator,
    # it keeps only each step's state, and takes the step again in its backward pass.
    kept_bytes = steps * _temporaries_per_pass(problem) * problem.dtype.itemsize
    if has_room(kept_bytes):
        return scan(stepper.step, first, step_numbers)
    return scan(jax.checkpoint(stepper.step, prevent_cse=False), first, step_numbers)


def _costs_after_steps(costs_before: Array | None, last_cost: Array) -> jax.Array:
    """Return the history. A step computes J before it moves, which is J after the previous step."""
    if costs_before is None:
        return jnp.zeros(0, last_cost.dtype)
    return jnp.append(costs_before, last_cost)[1:]


def _rounding_error(problem: Problem, cost: Array) -> Array:
    """Return an allowance for the rounding error in a J of about this value."""
    magnitude = cost
    if problem.family.shift_invariant:
        # A loss of eta - y inherits the rounding of eta and y, however small their difference is.
        y = problem.rows.y
        weights = problem.rows.weights
        y_mean = (weights[:, None] * y).sum(0) / weights.sum()
        y_variance = (weights[:, None] * (y - y_mean) ** 2).sum() / weights.sum()
        magnitude = jnp.abs(cost) + y_variance
    return _COST_ROUNDING_ERRORS * epsilon(magnitude) * jnp.abs(magnitude)


def _divergence_ceiling(options: Options, first_cost: Array, lowest_cost: Array) -> Array:
    """Return the final J above which the run has diverged."""
    if options.optimizer is None and options.batch_size is None:
        return lowest_cost + _DIVERGENT_RISE * jnp.abs(lowest_cost)

    # Momentum and minibatches may raise J for a while, so divergence means that J has doubled.
    return first_cost + jnp.abs(first_cost)


def _has_converged_in_turns(problem: Problem, lam: Array, theta: Array, with_gram: bool) -> Array:
    """Run `has_converged` outside autodiff, and in bounded memory under a caller's `vmap`."""
    width = fits_at_once(problem, factorizes=False)
    return chunked_under_vmap(
        lambda arguments: has_converged(*arguments, with_gram=with_gram),
        jax.lax.stop_gradient((problem, lam, theta)),
        width=lambda is_mapped: width(is_mapped[0]),
    )


def _is_valid(problem: Problem, lam: Array) -> Array:
    """Return whether lam and a problem from `for_evaluation` hold only allowed values.

    A number whose square would overflow counts as infinite.
    """
    largest_allowed = float(jnp.finfo(problem.dtype).max) ** 0.5
    valid = problem.valid() & is_valid_lam(lam).all()
    valid &= (jnp.abs(problem.rows.y) < largest_allowed).all()

    if problem.weighted:
        # `for_evaluation` has given a weight of NaN to each row in use that has a bad value in X.
        return valid
    return valid & (jnp.abs(problem.rows.x) < largest_allowed).all()
