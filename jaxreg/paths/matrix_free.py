"""Newton steps for too many coefficients to factor: each lane's own Hessian, by its products."""

from functools import partial

import numpy as np

from jaxreg.linalg.cg import conjugate_gradients
from jaxreg.paths import subproblem
from jaxreg.paths.curvature import Step, damping_doubt
from jaxreg.paths.problem import ScaledProblem
from jaxreg.paths.subproblem import Lanes

# A step is solved until its error is this share of its size. The next step mends the rest.
_FORCING = 0.1
# Iterations in one solve. Where that is too few, the Hessian is factored if it can be.
_MOST_ITERATIONS = 250
_MOST_STEPS = 20  # and the same for Newton steps
# Solves in one of the first steps. Each but the first follows a change in the support.
_ROUNDS = 2
# Where no ridge bounds the error, a coefficient is taken to keep this share of its curvature
# whatever the others do. That is an estimate, which nearly collinear columns can defeat.
_OWN_CURVATURE = 0.02


class MatrixFreeCurvature:
    exact = True

    def __init__(self, problem: ScaledProblem) -> None:
        self.problem, self._steps = problem, 0

    def step(self, lanes: Lanes, damping: np.ndarray) -> Step:
        problem, penalty = self.problem, self.problem.penalty
        diagonal, self._product = problem.loss.linearized(lanes.theta, damping)
        self._diagonal = np.maximum(diagonal, problem.eps * diagonal.max(1, keepdims=True))
        self._scale = problem.error_scale(lanes.theta).min(1)
        self._error, self._struggled = np.zeros(len(diagonal)), self._steps > _MOST_STEPS
        self._steps += 1
        lanes = lanes._replace(noise=lanes.noise * diagonal.mean() ** 0.5)
        rounds = 1 if penalty.smooth else _ROUNDS + self._steps // 3
        end, _ = subproblem.minimize(self, penalty, lanes, rounds)
        return Step(
            step=end - lanes.theta,
            doubt=damping_doubt(problem, damping),
            floor=self._error / self._scale,
            inadequate=self._struggled,
        )

    def times(self, lanes: Lanes, v: np.ndarray) -> np.ndarray:
        if len(v) == len(self._diagonal):
            return self._product(v)
        whole = np.zeros(self._diagonal.shape)
        whole[lanes.place] = v
        return self._product(whole)[lanes.place]

    def solve(self, lanes: Lanes, face: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        problem, diagonal = self.problem, self._diagonal[lanes.place]
        ridge = np.asarray(problem.penalty.curvature(lanes.lam))
        precondition = partial(np.multiply, face / (diagonal + ridge))
        least = self._least_curvature(face, diagonal, ridge)
        enough = _FORCING * problem.tolerances.inner_tol * self._scale[lanes.place]

        def error(residual: np.ndarray) -> np.ndarray:
            return (abs(residual) / least).max(1)

        def solved(x: np.ndarray, residual: np.ndarray) -> np.ndarray:
            size = np.maximum(_FORCING * abs(x).max(1), enough)
            lost = (abs(residual) <= lanes.noise).all(1)
            return (error(residual) <= size) | lost

        def times(v: np.ndarray) -> np.ndarray:
            return (self.times(lanes, v) + ridge * v) * face

        x, residual = conjugate_gradients(times, rhs, precondition, solved, _MOST_ITERATIONS)
        self._struggled |= not solved(x, residual).all()
        self._error[lanes.place] = error(residual)
        return x

    def _least_curvature(
        self, face: np.ndarray, diagonal: np.ndarray, ridge: np.ndarray
    ) -> np.ndarray:
        """What turns a residual into an error. A fit that is returned counts on its ridge alone.

        So does any with more coefficients than rows, whose loss is flat in some directions.
        """
        problem = self.problem
        crowded = face.sum(1, keepdims=True) > problem.rows * problem.family.n_outputs / 2
        by_ridge = (ridge > 0) & (crowded | problem.certified)
        return np.where(by_ridge, ridge, ridge + _OWN_CURVATURE * diagonal)
