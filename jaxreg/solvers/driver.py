"""The compiled loop around Newton's iteration, on all coefficients or on working sets."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.linalg.arrays import Array, any_in_row
from jaxreg.linalg.batching import closure_in_turns, map_in_chunks
from jaxreg.linalg.loops import choose, repeat, when, zeros_like_result
from jaxreg.linalg.segments import scattered
from jaxreg.newton import working_set
from jaxreg.newton.iteration import State, first_state, iterate
from jaxreg.newton.methods import Method, Setting, methods
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.sharing import Shared
from jaxreg.newton.state import Outcome
from jaxreg.objective.status import RUNNING, Status
from jaxreg.solvers.memory import hessians_at_once

# The capacity of a working set. Below the first, a matrix costs little beside a pass.
_LEAST, _MOST = 128, 1024
_CROWDED = 0.8  # a support above this share of it leaves too little room for others to enter


class _Carry(NamedTuple):
    state: State
    shared: Shared | None
    history: Array | None


def is_narrow(m: int, n: int) -> bool:
    """Whether a lasso can afford a matrix of all its columns."""
    return n <= max(min(m, _MOST), _LEAST)


def capacity(problem: ScaledProblem, m: int) -> int:
    """How many coefficients are fitted at once: twice the most that a lasso selects."""
    traits, size = problem.penalty.traits, problem.size
    small = is_narrow(m, problem.width - 1) and size <= 4 * _MOST
    wanted = min(max(2 * m * max(problem.loss.classes - 1, 1), _LEAST), _MOST)
    return (
        size if small or size <= 1.5 * wanted or not (traits.elastic and traits.selects) else wanted
    )


def _newton(problem: ScaledProblem, method: Method, start: Outcome) -> Outcome:
    """It goes on from the theta, the count of steps and any history of `start`."""
    method = method._replace(refreshes=not method.constant)
    left = problem.tolerances.max_steps - start.steps
    problem = replace(problem, tolerances=problem.tolerances.with_steps(left))

    def step(last: _Carry) -> _Carry:
        (state, shared), history = iterate(problem, method, last.state, last.shared), last.history
        if history is not None:
            done = (start.steps + state.outcome.steps)[0, 0]
            history = (
                jnp.asarray(history).at[0, done - 1].set(state.outcome.cost[0, 0], mode="drop")
            )
        return _Carry(state, shared, history)

    state, shared = first_state(problem, method, start.theta, stale=True), None
    if state.use is not None:
        one, point = problem.select(jnp.zeros(1, int)), jax.tree.map(lambda a: a[:1], state.point)
        build = partial(Shared.of, one, point, method.build)
        shared = (
            zeros_like_result(build)
            if method.refreshes
            else closure_in_turns(build, method.at_once)
        )
    first = _Carry(state, shared, start.history)
    end = repeat(lambda last: last.state.outcome.code == RUNNING, step, first)
    return end.state.outcome._replace(
        steps=start.steps + end.state.outcome.steps, history=end.history
    )


def _on_all(problem: ScaledProblem, setting: Setting, start: Outcome) -> Outcome:
    at_once = hessians_at_once(problem, setting.rows)
    choices = methods(problem, setting, len(start.theta))
    first, *others = (method._replace(at_once=at_once) for method in choices)
    found = _newton(problem, first, start)
    if not others:
        return found
    # Only now is it known whether there are free columns, which `methods` would have factored.
    again = (found.code == Status.MAX_STEPS) | any_in_row(problem.unpenalized)
    return when(again, lambda: choose(again, _newton(problem, others[0], start), found), found)


class _Screening(NamedTuple):
    found: Outcome
    chosen: Array
    going: Array
    crowded: Array


def _on_working_sets(
    problem: ScaledProblem, setting: Setting, start: Outcome, size: int
) -> tuple[Outcome, Array]:
    """A single fit, and whether it has stopped because its support outgrew the set."""

    def one_round(last: _Screening) -> _Screening:
        found = last.found
        missed, critical = working_set.check(problem, found.theta, last.chosen)
        needed = working_set.needed(problem, found.theta)
        wanted = (missed & (found.steps < problem.tolerances.max_steps)) | (found.code == RUNNING)
        crowded = wanted & (needed.sum() > _CROWDED * size)
        priority = jnp.where(needed, jnp.inf, jnp.nan_to_num(critical[0])).astype(jnp.float32)
        chosen = jnp.sort(jax.lax.top_k(priority, size)[1])

        def fitted() -> Outcome:
            part = found._replace(theta=found.theta[:, chosen])
            part = _on_all(problem.restricted(chosen), setting._replace(fits=2), part)
            return part._replace(theta=scattered(part.theta, chosen, problem.size))

        found = found._replace(code=jnp.where(missed, int(Status.MAX_STEPS), found.code))
        return _Screening(
            when(wanted & ~crowded, fitted, found), chosen, wanted & ~crowded, crowded
        )

    start, yes = start._replace(theta=problem.penalty.clip(start.theta)), start.code == RUNNING
    first = _Screening(
        found=start, chosen=jnp.arange(size, dtype=jnp.int32), going=yes, crowded=~yes
    )
    found, _, _, crowded = repeat(lambda last: last.going, one_round, first)
    return found, crowded


def solve_batch(problem: ScaledProblem, setting: Setting, start: Outcome) -> Outcome:
    """Each fit has its own working set. Those that outgrow it finish on all the coefficients."""
    size = capacity(problem, setting.rows)
    if size == problem.size:
        return _on_all(problem, setting, start)
    # A batch must not pass for a path here, or it would factor where products are cheaper.
    setting = setting._replace(fits=1)

    def alone(fit: tuple[Array, Outcome]) -> tuple[Outcome, Array]:
        lam, own = fit
        own = jax.tree.map(lambda a: a[None], own)
        found = _on_working_sets(problem.at(lam), setting, own, size)
        return jax.tree.map(lambda a: a[0], found)

    found, crowded = map_in_chunks(alone, (problem.lam, start), width=len(problem.lam))
    return when(crowded, lambda: choose(crowded, _on_all(problem, setting, found), found), found)
