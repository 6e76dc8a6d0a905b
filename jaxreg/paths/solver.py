"""The Python loop around Newton's iteration. It drops each fit as soon as that has ended."""

from operator import itemgetter

import jax
import numpy as np

from jaxreg.newton.iteration import first_state, iterate
from jaxreg.newton.methods import Method
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.sharing import Shared
from jaxreg.objective.status import RUNNING, Status
from jaxreg.paths.fits import ScaledFits


def may_have_run_off(problem: ScaledProblem) -> bool:
    """Whether a failed fit may lie far out on a ray, where another try could not tell."""
    return bool(problem.unpenalized.any()) or not problem.penalty.traits.convex


class Solver:
    """It lasts as long as a working set, so that one batch hands its Hessian to the next."""

    def __init__(self, methods: list[Method], shared: Shared | None = None) -> None:
        self.methods, self.shared = methods, shared

    def solve(self, problem: ScaledProblem, start: np.ndarray) -> ScaledFits:
        """A method that has failed on some fit gives way to the next, for good."""
        found, gave_up = self._run(problem, start)
        if len(self.methods) > 1 and len(again := np.flatnonzero(gave_up)):
            self.methods = self.methods[1:]
            start = start if may_have_run_off(problem) else found.theta
            found.put(again, self._run(problem.select(again), start[again])[0])
        return found

    def _run(self, problem: ScaledProblem, start: np.ndarray) -> tuple[ScaledFits, np.ndarray]:
        """The fits, and those that have failed with steps to spare."""
        method, places = self.methods[0], np.arange(len(start))
        found, steps = ScaledFits.blank(*start.shape), np.zeros((len(start), 1), int)
        state = first_state(problem, method, start, stale=self.shared is None or method.eager)
        while len(places):
            state, self.shared = iterate(problem, method, state, self.shared)
            steps[places] += 1
            if len(going := np.flatnonzero(state.outcome.code == RUNNING)) < len(places):
                found.put(places, ScaledFits.of(state.outcome))
                places = places[going]
                if len(going):
                    state, problem = jax.tree.map(itemgetter(going), state), problem.select(going)
        return found, (found.code == Status.MAX_STEPS) & (steps < problem.tolerances.max_steps)
