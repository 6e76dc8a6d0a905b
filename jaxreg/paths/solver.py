"""The Python loop that repeats Newton's iteration on one batch of fits until all have ended.

Each fit leaves the batch as soon as it ends, so later iterations cost only what the slower fits
need. `driver.py` calls this for each batch of a path. theta has shape (fits, entries).
"""

from operator import itemgetter

import jax
import numpy as np

from jaxreg.newton.iteration import first_state, iterate
from jaxreg.newton.methods import Method
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.sharing import Shared
from jaxreg.objective.status import RUNNING, Status
from jaxreg.paths.fits import ScaledFits


def may_lack_optimum(problem: ScaledProblem) -> bool:
    """Return whether coefficients could go to infinity, with no penalty to stop them.

    A fit that failed may then lie far out on a separating ray. A second try must not start from
    there, since rounding would hide the separation from it.
    """
    return bool(problem.unpenalized.any()) or not problem.penalty.traits.convex


class Solver:
    """Solves one batch after another, all on the same entries.

    `methods` lists the forms of Hessian to try, in order (`newton/methods.py`). `shared` is the
    factored Hessian, if the method has one, which each batch hands on to the next.
    """

    def __init__(self, methods: list[Method], shared: Shared | None = None) -> None:
        self.methods = methods
        self.shared = shared

    def solve(self, problem: ScaledProblem, start: np.ndarray) -> ScaledFits:
        """Return the fits of a batch, each begun at its row of `start`.

        If the method gives up on some fits, the next method solves those and all later batches.
        """
        fits, gave_up = self._iterate_to_the_end(problem, start)
        has_fallback = len(self.methods) > 1
        if not (has_fallback and gave_up.any()):
            return fits

        self.methods = self.methods[1:]
        again = np.flatnonzero(gave_up)
        restart = start if may_lack_optimum(problem) else fits.theta
        second_try, _ = self._iterate_to_the_end(problem.select(again), restart[again])
        fits.put(again, second_try)
        return fits

    def _iterate_to_the_end(
        self, problem: ScaledProblem, start: np.ndarray
    ) -> tuple[ScaledFits, np.ndarray]:
        """Return the fits by the current method, and a mask of those on which it gave up.

        A method has given up on a fit if that failed to converge with steps to spare.
        """
        method = self.methods[0]
        fits = ScaledFits.blank(*start.shape)
        steps = np.zeros((len(start), 1), int)
        remaining = np.arange(len(start))  # where the rows of `state` belong in `fits`

        needs_new_hessian = self.shared is None or method.eager
        state = first_state(problem, method, start, stale=needs_new_hessian)
        while len(remaining):
            state, self.shared = iterate(problem, method, state, self.shared)
            steps[remaining] += 1

            running = np.flatnonzero(state.outcome.code == RUNNING)
            if len(running) == len(remaining):
                continue

            # Store them all, and go on with only those that are still running.
            fits.put(remaining, ScaledFits.of(state.outcome))
            remaining = remaining[running]
            if len(running):
                state = jax.tree.map(itemgetter(running), state)
                problem = problem.select(running)

        had_steps_to_spare = steps < problem.tolerances.max_steps
        return fits, (fits.code == Status.MAX_STEPS) & had_steps_to_spare
