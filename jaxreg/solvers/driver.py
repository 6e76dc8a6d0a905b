"""The compiled loop around Newton's iteration, for a batch of fits to one target.

`newton/iteration.py` maps one state to the next. This module repeats that until every fit of the
batch has ended. A fit that ends early stays in the batch, since shapes are fixed.

A wide lasso or elastic net uses few of its coefficients. It is solved on a working set: fit some of
the coefficients, check the KKT conditions of the others, and choose a new set if any is violated.
The set's size is fixed when the program is compiled. A fit whose support outgrows it finishes on
all the coefficients.

Everything here is in standardized coordinates. theta has shape (fits, coefficients), and the other
fields of an `Outcome` have shape (fits, 1). The entry point is `solve_batch`.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.linalg.arrays import Array, any_in_row, scattered
from jaxreg.linalg.batching import closure_chunked_under_vmap, map_in_chunks
from jaxreg.linalg.loops import choose, repeat, when, zeros_like_result
from jaxreg.newton import working_set
from jaxreg.newton.iteration import State, first_state, iterate
from jaxreg.newton.methods import Method, Setting, methods
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.sharing import Shared
from jaxreg.newton.state import Outcome
from jaxreg.objective.status import RUNNING, Status
from jaxreg.solvers.memory import hessians_at_once

# A Hessian of this many coefficients costs little beside a pass over the rows, so a smaller working
# set would save nothing.
_MIN_WORKING_SET = 128

# A working set's Hessian is factored, at a cost that grows as the cube of its size. The exact limit
# is a tuning choice.
_MAX_WORKING_SET = 1024

# With many classes, even a narrow X has many coefficients. Past this many it gets a working set.
_MAX_NARROW_COEFFICIENTS = 4 * _MAX_WORKING_SET

# A working set costs extra rounds and extra code to compile, so the whole problem must be more than
# this many times its size. The exact value is a tuning choice.
_MIN_REDUCTION = 1.5

# A support that fills more than this share of its working set leaves too little room for other
# coefficients to enter.
_MAX_SUPPORT_SHARE = 0.8


def solve_batch(problem: ScaledProblem, setting: Setting, start: Outcome) -> Outcome:
    """Return the optimum of each fit, continuing from the theta and the step count of `start`."""
    set_size = working_set_size(problem, setting.rows)
    if set_size == problem.size:
        return _solve_on_all(problem, setting, start)

    # Told of several fits, `methods` assumes that they will share a factorization of the whole
    # Hessian. Told of one, it turns to conjugate gradients at a smaller size.
    setting = setting._replace(fits=1)

    # Each fit has its own working set, so it is solved as a batch of one.
    def solve_alone(lam_and_start: tuple[Array, Outcome]) -> tuple[Outcome, Array]:
        lam, fit_start = lam_and_start
        batch_of_one = jax.tree.map(lambda field: field[None], fit_start)
        result = _solve_on_working_sets(problem.at(lam), setting, batch_of_one, set_size)
        return jax.tree.map(lambda field: field[0], result)

    fits, outgrown = map_in_chunks(solve_alone, (problem.lam, start), width=len(problem.lam))

    def finish_outgrown() -> Outcome:
        return choose(outgrown, _solve_on_all(problem, setting, fits), fits)

    return when(outgrown, finish_outgrown, fits)


def is_narrow(m: int, n: int) -> bool:
    """Return whether a lasso on m rows can afford a matrix of all its n columns."""
    return n <= _MIN_WORKING_SET or n <= min(m, _MAX_WORKING_SET)


def working_set_size(problem: ScaledProblem, m: int) -> int:
    """Return how many coefficients are fitted at once. `problem.size` means no working set."""
    traits = problem.penalty.traits
    if not (traits.elastic and traits.selects):
        return problem.size
    if is_narrow(m, problem.width - 1) and problem.size <= _MAX_NARROW_COEFFICIENTS:
        return problem.size

    # A lasso needs at most m nonzero coefficients, or m (classes - 1) with several classes. The set
    # has as much room again for those that may enter.
    max_support = m * max(problem.loss.classes - 1, 1)
    set_size = min(max(2 * max_support, _MIN_WORKING_SET), _MAX_WORKING_SET)

    if problem.size <= _MIN_REDUCTION * set_size:
        return problem.size
    return set_size


def _solve_on_all(problem: ScaledProblem, setting: Setting, start: Outcome) -> Outcome:
    """Run Newton's method on all the coefficients, and retry with a fallback Hessian if need be.

    The fallback, where `methods` offers one, is a factored matrix that the batch shares.
    """
    at_once = hessians_at_once(problem, setting.rows)
    choices = methods(problem, setting, len(start.theta))
    preferred, *fallbacks = [method._replace(at_once=at_once) for method in choices]

    fits = _newton(problem, preferred, start)
    if not fallbacks:
        return fits

    # Unpenalized columns may be collinear or may separate the classes, and only the fallback can
    # tell. Whether there are any is not known until the program runs.
    needs_retry = (fits.code == Status.MAX_STEPS) | any_in_row(problem.unpenalized)

    def retry() -> Outcome:
        return choose(needs_retry, _newton(problem, fallbacks[0], start), fits)

    return when(needs_retry, retry, fits)


class _NewtonLoop(NamedTuple):
    """What each turn of Newton's loop hands to the next."""

    state: State
    shared: Shared | None  # the Hessian, under a method in which the batch shares one
    history: Array | None  # J after each step; kept only for a batch of one fit


def _newton(problem: ScaledProblem, method: Method, start: Outcome) -> Outcome:
    """Iterate until every fit has ended. The step count and any history go on from `start`."""
    method = method._replace(refreshes=not method.constant)
    steps_left = problem.tolerances.max_steps - start.steps
    problem = replace(problem, tolerances=problem.tolerances.with_steps(steps_left))

    def is_running(loop: _NewtonLoop) -> Array:
        return loop.state.outcome.code == RUNNING

    def take_step(loop: _NewtonLoop) -> _NewtonLoop:
        state, shared = iterate(problem, method, loop.state, loop.shared)
        if loop.history is None:
            return _NewtonLoop(state, shared, history=None)

        # A history may be shorter than the run, and then drops the later entries.
        steps_taken = (start.steps + state.outcome.steps)[0, 0]
        entry = jnp.asarray(loop.history).at[0, steps_taken - 1]
        return _NewtonLoop(state, shared, entry.set(state.outcome.cost[0, 0], mode="drop"))

    state = first_state(problem, method, start.theta, stale=True)
    shared = _first_shared_hessian(problem, method, state)
    end = repeat(is_running, take_step, _NewtonLoop(state, shared, start.history))

    fits = end.state.outcome
    return fits._replace(steps=start.steps + fits.steps, history=end.history)


def _first_shared_hessian(problem: ScaledProblem, method: Method, state: State) -> Shared | None:
    """Return the shared Hessian with which the loop starts, or None if the method shares none."""
    if state.use is None:  # `use` records how each fit uses the shared Hessian.
        return None

    first_fit = problem.select(jnp.zeros(1, int))
    first_point = jax.tree.map(lambda field: field[:1], state.point)
    build = partial(Shared.of, first_fit, first_point, method.build)

    if method.refreshes:
        # The first iteration builds the real one. To build it here too would compile that twice.
        return zeros_like_result(build)
    return closure_chunked_under_vmap(build, method.at_once)


class _Round(NamedTuple):
    """What each round on a working set hands to the next."""

    fit: Outcome
    chosen: Array  # the indices of the working set, in rising order
    was_refitted: Array  # this round fitted again, so the next must check the new answer
    outgrown: Array  # the support has become too large for the set


def _solve_on_working_sets(
    problem: ScaledProblem, setting: Setting, start: Outcome, set_size: int
) -> tuple[Outcome, Array]:
    """Return a single fit, and whether it stopped because its support outgrew the working set."""

    def check_and_refit(last: _Round) -> _Round:
        """Check the last answer. If it is unfinished, fit it again on a new working set."""
        fit = last.fit
        violates_kkt, critical_lams = working_set.check(problem, fit.theta, last.chosen)
        required = working_set.needed(problem, fit.theta)

        has_steps_left = fit.steps < problem.tolerances.max_steps
        unfinished = (violates_kkt & has_steps_left) | (fit.code == RUNNING)
        outgrown = unfinished & (required.sum() > _MAX_SUPPORT_SHARE * set_size)
        chosen = _next_working_set(required, critical_lams, set_size)

        # Unless it is fitted again, a fit with a violation has not converged.
        fit = fit._replace(code=jnp.where(violates_kkt, int(Status.MAX_STEPS), fit.code))
        refit = partial(_solve_on_subset, problem, setting, fit, chosen)
        fit = when(unfinished & ~outgrown, refit, fit)
        return _Round(fit, chosen, was_refitted=unfinished & ~outgrown, outgrown=outgrown)

    start = start._replace(theta=problem.penalty.clip(start.theta))
    is_running = start.code == RUNNING

    # The first round always chooses a new set, so this one is only a placeholder.
    placeholder = jnp.arange(set_size, dtype=jnp.int32)
    first = _Round(start, placeholder, was_refitted=is_running, outgrown=~is_running)
    end = repeat(lambda last: last.was_refitted, check_and_refit, first)
    return end.fit, end.outgrown


def _next_working_set(required: Array, critical_lams: Array, set_size: int) -> Array:
    """Return the sorted indices of the required coefficients and of those nearest to entering.

    A coefficient's critical lam is the lam below which it would leave 0.
    """
    priority = jnp.where(required, jnp.inf, jnp.nan_to_num(critical_lams[0]))
    # On a CPU, `top_k` is quick only in float32.
    _, indices = jax.lax.top_k(priority.astype(jnp.float32), set_size)
    return jnp.sort(indices)


def _solve_on_subset(
    problem: ScaledProblem, setting: Setting, start: Outcome, chosen: Array
) -> Outcome:
    """Return the optimum over the chosen coefficients, with all the others at 0."""
    start = start._replace(theta=start.theta[:, chosen])

    # `methods` is willing to factor a larger Hessian for several fits than for one. With two fits,
    # it factors the Hessian of even the largest working set.
    fit = _solve_on_all(problem.restricted(chosen), setting._replace(fits=2), start)
    return fit._replace(theta=scattered(fit.theta, chosen, problem.size))
