"""Two ways in which Newton's method fails to converge, told apart by its last few steps.

Rounding stalls it: steps neither shrink nor lower the cost. Separable classes draw it along a ray:
full steps in one direction, which no penalty resists, gain next to nothing.
"""

import numpy as np

from jaxreg.linalg.cg import row_dots
from jaxreg.paths.line_search import Iterates
from jaxreg.paths.problem import ScaledProblem

_SHRINKING = 0.6  # a step of at most this share of the last is progress
_ALIGNED = 0.9  # the cosine between two steps along one ray
_RESISTED = 0.5e-4  # the share of a step's gain that a penalty must take to count as resisting
_PATIENCE = 5  # most lanes have converged by this iteration, and need no watching before it
_STALLS = 4
_RAY_STEPS = 3


class Setbacks:
    def __init__(self, problem: ScaledProblem, lanes: int) -> None:
        self.problem, self.idle = problem, np.zeros(lanes, bool)
        self._step, self._cost = np.zeros((lanes, problem.size)), np.full(lanes, np.inf)
        self._first_cost = np.zeros(lanes)
        self._stalls, self._ray_steps = np.zeros(lanes, int), np.zeros(lanes, int)

    def suspected(self, lanes: Iterates, iteration: int) -> bool:
        """Whether any lane has gone on for long, and now gains little."""
        if not self._first_cost.any():
            self._first_cost[lanes.index] = abs(lanes.cost)
        if iteration < _PATIENCE:
            return False
        gaining = lanes.decrease > self.problem.eps**0.5 * self._first_cost[lanes.index]
        return not (gaining & (lanes.length > self.problem.eps)).all()

    def update(
        self, lanes: Iterates, counted: np.ndarray, size: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which lanes have slowed, which have stalled for good, and which are on a ray.

        Only `counted` steps, made with a new Hessian, are evidence.
        """
        index, lam, cost, step, decrease = (
            lanes.index,
            lanes.lam,
            lanes.cost,
            lanes.step,
            lanes.decrease,
        )
        problem, last = self.problem, self._step[index]
        negligible = problem.eps ** (0.75 if problem.penalty.smooth else 0.5)
        idle = (decrease < negligible * self._first_cost[index]) & (size > problem.tolerances.tol)
        idle &= problem.penalty.resistance(lanes.theta, step, lam) <= _RESISTED * abs(decrease)
        idle &= not problem.family.shift_invariant
        length, before = np.sqrt(row_dots(step, step)), np.sqrt(row_dots(last, last))
        shrank = length < _SHRINKING * before
        on_ray = idle & ~shrank & (row_dots(step, last) > _ALIGNED * length * before)
        fell = self._cost[index] - cost > 100 * problem.eps * abs(cost)
        at = index[counted]
        self._stalls[at] = ((self._stalls[index] + 1) * ~(fell | shrank | on_ray))[counted]
        self._ray_steps[at] = ((self._ray_steps[index] + 1) * on_ray)[counted]
        self._step[at], self._cost[at], self.idle[index] = step[counted], cost[counted], idle
        stalls = self._stalls[index]
        return stalls > 0, stalls >= _STALLS, self._ray_steps[index] >= _RAY_STEPS
