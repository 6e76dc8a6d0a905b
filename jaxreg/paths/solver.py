"""The Python loop around Newton's iteration. It drops each fit as soon as that has ended."""

import jax
import numpy as np

from jaxreg.newton.iteration import first_state, iterate
from jaxreg.newton.methods import Method
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.sharing import Shared
from jaxreg.newton.state import Outcome
from jaxreg.objective.status import RUNNING, Status
from jaxreg.paths.progress import listener


def record(whole: Outcome, places: object, part: Outcome) -> None:
    for array, values in zip(whole, part, strict=True):
        if array is not None:
            array[places] = values  # type: ignore[index]


def may_have_run_off(problem: ScaledProblem) -> bool:
    """Whether a failed fit may lie far out on a ray, where another try could not tell."""
    return bool(problem.unpenalized.any()) or not problem.penalty.traits.convex


class Solver:
    """It lasts as long as a working set, so that one batch hands its Hessian to the next."""

    def __init__(self, methods: list[Method], shared: Shared | None = None) -> None:
        self.methods, self.shared = methods, shared

    def solve(self, problem: ScaledProblem, start: np.ndarray) -> Outcome:
        """A method that has failed on some fit gives way to the next, for good."""
        found = self._run(problem, start)
        failed = (found.code == Status.MAX_STEPS) & (found.steps < problem.tolerances.max_steps)
        if len(self.methods) > 1 and len(again := np.flatnonzero(failed)):
            self.methods = self.methods[1:]
            start = start if may_have_run_off(problem) else np.asarray(found.theta)
            record(found, again, self._run(problem.select(again), start[again]))
        return found

    def _run(self, problem: ScaledProblem, start: np.ndarray) -> Outcome:
        method, found, places = self.methods[0], Outcome.blank(start + 0), np.arange(len(start))
        state = first_state(problem, method, start, stale=self.shared is None or method.eager)
        while True:
            state, self.shared = iterate(problem, method, state, self.shared)
            listener.get()(0)
            if len(going := np.flatnonzero(state.outcome.code == RUNNING)) == len(places):
                continue
            record(found, places, state.outcome)
            if not len(going):
                return found
            state = jax.tree.map(lambda part, going=going: part[going], state)
            problem, places = problem.select(going), places[going]
