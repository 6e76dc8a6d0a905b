"""Newton steps for so few coefficients that each lane can afford its own Hessian every time."""

import numpy as np

from jaxreg.linalg import stack
from jaxreg.paths import subproblem
from jaxreg.paths.curvature import Step, damping_doubt
from jaxreg.paths.problem import ScaledProblem
from jaxreg.paths.subproblem import Lanes

# Newton's method leaves about as large a share of its error as the step changes the curvature. That
# share is at most about this multiple of the step in standardized units.
_CURVATURE_CHANGE = 5.0


class OwnCurvature:
    exact = True

    def __init__(self, problem: ScaledProblem) -> None:
        self.problem, self._hessians, self._index = problem, np.zeros(0), np.zeros(0, int)

    def update(self, index: np.ndarray, moved: np.ndarray, hessians: np.ndarray) -> None:
        """Take a pass's Hessians. A lane that has rejected its trial point keeps its last."""
        if not moved.all():
            hessians[~moved] = self._hessians[self._index.searchsorted(index[~moved])]
        self._hessians, self._index = hessians, index

    def step(self, lanes: Lanes, damping: np.ndarray) -> Step:
        problem, self._pivots = self.problem, np.ones(len(lanes.lam))
        pin = self._hessians[0].trace() / problem.size
        self._systems = problem.with_penalty(self._hessians, lanes.lam, pin)
        self._scale = stack.equilibrate(self._systems, pin, problem.eps)
        lanes = lanes._replace(noise=lanes.noise * pin**0.5)
        if problem.penalty.smooth:
            slope = lanes.gradient + problem.penalty.gradient(lanes.theta, lanes.lam)
            step = self.solve(lanes, np.ones(slope.shape, bool), -slope)
            reached = np.ones(len(step), bool)
        else:
            end, reached = subproblem.minimize(self, problem.penalty, lanes, 100 + 4 * problem.size)
            step = end - lanes.theta
        floor = problem.eps / self._pivots + ~reached
        return Step(
            step=step,
            floor=floor,
            doubt=damping_doubt(problem, damping),
            rate=(damping > 0) + _CURVATURE_CHANGE * abs(step).max(1) / problem.unit,
            inadequate=problem.penalty.smooth and floor.max() > problem.tolerances.inner_tol,
        )

    def times(self, lanes: Lanes, v: np.ndarray) -> np.ndarray:
        return (self._own(self._hessians, lanes) @ v[..., None])[..., 0]

    def solve(self, lanes: Lanes, face: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        problem, scale = self.problem, self._own(self._scale, lanes)
        step, self._pivots[lanes.place] = stack.solve_stack(
            self._own(self._systems, lanes),
            face,
            rhs * scale,
            10 * lanes.noise * scale,
            stack.jitter_for(problem.size, problem.eps),
        )
        return step * scale

    @staticmethod
    def _own(a: np.ndarray, lanes: Lanes) -> np.ndarray:
        return a if len(a) == len(lanes.place) else a[lanes.place]
