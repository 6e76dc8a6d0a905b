"""Newton steps under a general penalty: from a shared Hessian, or from each lane's products."""

import numpy as np
from scipy.linalg import lapack

from jaxreg.linalg import stack
from jaxreg.linalg.arrays import SQUARE_LIMIT, Array
from jaxreg.linalg.cg import conjugate_gradients, row_dots
from jaxreg.linalg.products import matmul
from jaxreg.objective.local_model import LocalModel, Point, minimize
from jaxreg.objective.penalties import GeneralPenalty
from jaxreg.paths.curvature import Anchor, Step, damping_doubt
from jaxreg.paths.line_search import LEAST_DAMPING
from jaxreg.paths.problem import ScaledProblem
from jaxreg.paths.subproblem import Lanes

_MARGIN = 0.1  # the model is solved to this share of the tolerance
# Up to this support a factorization is quicker than conjugate gradients.
_SMALL_SUPPORT = 64
# They must cut the remainder to the first share far from the answer, and near it to the second.
_ROUGH_REDUCTION, _REDUCTION = 0.05, 1e-3
_FAR = 10  # times the error that is allowed
_FEW_STEPS, _MANY_STEPS = 40, 1000  # few where a factorization could take over
_UNFACTORED_DOUBT = 10.0  # what is allowed for directions that they have not found
_AFTER_REJECTION = LEAST_DAMPING / 2  # a rejected step raises the damping above this
_MOST_JOINED = 256  # the Hessian of joined targets is nearly all zeros


def needs_hessian(problem: ScaledProblem) -> bool:
    size, penalty = problem.size, problem.penalty
    if penalty.known_by_prox and size > SQUARE_LIMIT:
        raise ValueError(
            f"A Penalty with a prox serves up to {SQUARE_LIMIT:,} coefficients; this model has "
            f"{size:,}. Use a built-in penalty, or fewer columns."
        )
    most = _MOST_JOINED if penalty.joint and problem.family.n_outputs == 1 else SQUARE_LIMIT
    if penalty.selects and not problem.plan.gram and size > max(problem.rows, _MOST_JOINED):
        return False  # a product with the rows is then quicker than one with the Hessian
    return size <= most and (problem.plan.factors(size) or not penalty.selects)


class GeneralCurvature:
    def __init__(self, problem: ScaledProblem, anchor: Anchor | None) -> None:
        self.problem, self.anchor = problem, anchor
        self.exact, self.hessian = anchor is None or problem.family.quadratic, None
        if anchor is not None:
            pin = anchor.hessian.trace() / problem.size
            self.hessian = problem.with_penalty(anchor.hessian, 0.0, pin)

    def step(self, lanes: Lanes, damping: np.ndarray) -> Step:
        problem, hessian, self._singular = self.problem, self.hessian, False
        assert isinstance(problem.penalty, GeneralPenalty)
        rejected = damping.max() >= _AFTER_REJECTION
        self.penalty, slope = problem.penalty.for_step(lanes.theta, lanes.lam, rejected)
        if hessian is None:
            diagonal, self._times = problem.loss.linearized(lanes.theta, damping)
        else:
            diagonal, self._times = hessian.diagonal()[None], lambda v: matmul(v, hessian)
        level = diagonal.mean() + np.finfo(float).tiny
        self._diagonal = np.maximum(diagonal, problem.eps * level)
        self._lam, self._noise = lanes.lam, lanes.noise * level**0.5
        model = LocalModel(
            start=Point(x=lanes.theta, gradient=lanes.gradient + slope),
            times=lambda v: self._times(np.asarray(v)),
            diagonal=self._diagonal,
            solve=self._solve,
            penalty=self.penalty,
            lam=lanes.lam,
            error_scale=problem.error_scale(lanes.theta),
            tol=_MARGIN * problem.goal,
        )
        end, floor = map(np.asarray, minimize(model))
        if self.anchor is None:
            doubt = _UNFACTORED_DOUBT * damping_doubt(problem, damping)
        else:
            doubt = self.anchor.staleness(problem, lanes)
        return Step(
            step=end - lanes.theta,
            doubt=doubt,
            floor=floor[:, 0],
            singular=self._singular,
            inadequate=self.anchor is None and bool(floor.any()),
        )

    def _solve(self, point: Point, active: Array, rhs: Array) -> tuple[np.ndarray, np.ndarray]:
        x, gradient, active, rhs = map(np.asarray, (*point, active, rhs))
        step, floor = np.zeros(x.shape), np.array(rhs.any(1), float)
        if self.hessian is None or (self.penalty.selects and active.sum(1).max() > _SMALL_SUPPORT):
            step, solved = self._by_products(x, active, rhs)
            floor[solved] = 0
        for lane in np.flatnonzero(floor).tolist() if self.hessian is not None else ():
            used, lam = np.flatnonzero(active[lane]), self._lam[lane, 0]
            step[lane] = 0
            if self.penalty.known_by_prox:
                step[lane], floor[lane] = (
                    self._by_fixed_point(x[lane], gradient[lane], rhs[lane], lam),
                    0,
                )
            else:
                step[lane, used], floor[lane] = self._by_cholesky(
                    lane, used, x[lane, used], rhs[lane, used]
                )
        return step, floor[:, None]

    def _by_products(
        self, x: np.ndarray, active: np.ndarray, rhs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        bend = self.penalty.hessian_operator(x, self._lam)
        inverse = self.penalty.preconditioner(x, self._lam, self._diagonal)

        def precondition(v: np.ndarray) -> np.ndarray:
            return np.asarray(inverse(v)) * active

        weight = 1 / self._diagonal
        error = abs(precondition(rhs) / self.problem.error_scale(x)).max(1)
        reduction = np.where(error > _FAR * self.problem.goal, _ROUGH_REDUCTION, _REDUCTION)
        goal = np.maximum(reduction**2 * row_dots(rhs, weight * rhs), self._noise[:, 0] ** 2)

        def solved(_: np.ndarray, remainder: np.ndarray) -> np.ndarray:
            return row_dots(remainder, weight * remainder) <= goal

        def times(v: np.ndarray) -> np.ndarray:
            return (self._times(v) + bend(v)) * active

        limit = _MANY_STEPS if self.hessian is None else _FEW_STEPS
        step, remainder = conjugate_gradients(times, rhs, precondition, solved, limit)
        return step, solved(step, remainder)

    def _by_fixed_point(
        self, x: np.ndarray, gradient: np.ndarray, rhs: np.ndarray, lam: float
    ) -> np.ndarray:
        assert self.hessian is not None
        hessian = self.hessian + np.diag(self.problem.eps**0.75 * self._diagonal[0].clip(1e-3))
        return np.linalg.solve(self.penalty.condition_jacobian(x, gradient, hessian, lam), rhs)

    def _by_cholesky(
        self, lane: int, used: np.ndarray, x: np.ndarray, rhs: np.ndarray
    ) -> tuple[np.ndarray, float]:
        assert self.hessian is not None
        loss, jitter = (
            self.hessian.take(used, 0).take(used, 1),
            stack.jitter_for(len(x), self.problem.eps),
        )
        bend = np.asarray(self.penalty.take(used).hessian(x, self._lam[lane, 0]))
        scale = (self._diagonal[0, used] + bend.diagonal().clip(0)) ** -0.5

        def equilibrated(matrix: np.ndarray) -> np.ndarray:
            return matrix * scale * scale[:, None] + jitter * np.eye(len(x))

        system = equilibrated(loss + bend)
        if not self.penalty.convex and lapack.dpotrf(system)[1]:
            system = equilibrated(loss)  # the model curves down, so the penalty is taken as linear
        root, flat = stack.factor(system, jitter)
        half = lapack.dtrtrs(root, rhs * scale, trans=1)[0]
        half[flat & (abs(half) * root.diagonal() < 10 * self._noise[lane] * scale)] = 0
        self._singular |= bool(flat.any()) and not self.penalty.has_kinks
        floor = self.problem.eps / root.diagonal()[~flat].min(initial=1) ** 2
        return scale * lapack.dtrtrs(root, half)[0], floor
