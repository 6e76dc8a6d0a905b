"""Newton steps for so few coefficients that each lane can afford its own Hessian every time."""

import numpy as np

from jaxreg.linalg import stack
from jaxreg.paths import subproblem
from jaxreg.paths.curvature import Step
from jaxreg.paths.problem import ScaledProblem
from jaxreg.paths.subproblem import Lanes


class OwnCurvature:
    exact = True

    def __init__(self, problem: ScaledProblem, damping: float) -> None:
        self.problem, self.damping = problem, damping
        self.struggled, self.level = False, 0.0

    def step(self, lanes: Lanes) -> Step:
        problem = self.problem
        self._hessians = problem.loss.hessians(lanes.theta, self.damping)
        pin = self._hessians.diagonal(0, 1, 2).mean()
        self._systems = problem.with_penalty(self._hessians, lanes.lam, pin)
        self._scale, self.level = stack.equilibrate(self._systems, problem.eps), pin**0.5
        self._pivots, ones = np.ones((2, len(lanes.lam)))
        if problem.penalty.smooth:
            slope = lanes.gradient + problem.penalty.gradient(lanes.theta, lanes.lam)
            step = self.solve(lanes, np.ones(slope.shape, bool), -slope)
            floor = problem.eps / self._pivots
            self.struggled = floor.max() > problem.tolerances.inner_tol
            return Step(step=step, doubt=ones, floor=floor)
        end, reached = subproblem.minimize(self, problem.penalty, lanes, 100 + 4 * problem.size)
        floor = np.where(reached, problem.eps / self._pivots, 1)
        return Step(step=end - lanes.theta, doubt=ones, floor=floor)

    def times(self, lanes: Lanes, v: np.ndarray) -> np.ndarray:
        return (self._own(self._hessians, lanes) @ v[..., None])[..., 0]

    def solve(self, lanes: Lanes, face: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        problem, scale = self.problem, self._own(self._scale, lanes)
        step, self._pivots[lanes.index] = stack.solve_stack(
            self._own(self._systems, lanes),
            face,
            rhs * scale,
            10 * lanes.noise * scale,
            stack.jitter_for(problem.size, problem.eps),
        )
        return step * scale

    @staticmethod
    def _own(a: np.ndarray, lanes: Lanes) -> np.ndarray:
        return a if len(a) == len(lanes.index) else a[lanes.index]
