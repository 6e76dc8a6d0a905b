"""Proximal Newton (Lee, Sun and Saunders, 2014) for a batch of lams on one working set.

Each iteration is one pass over the data: it tests the last step, and finds the next.
"""

from collections.abc import Sequence

import numpy as np

from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.linalg.cg import row_dots
from jaxreg.objective.status import RUNNING, SEPARABLE, Status
from jaxreg.paths.anderson import Anderson
from jaxreg.paths.curvature import Step
from jaxreg.paths.line_search import Iterates
from jaxreg.paths.losses import Evaluation, Request
from jaxreg.paths.problem import Fits, ScaledProblem
from jaxreg.paths.progress import listener
from jaxreg.paths.setbacks import Setbacks
from jaxreg.paths.subproblem import Lanes
from jaxreg.paths.upkeep import Upkeep

# An uncertified fit expects its last step to leave between these shares of its error.
_CONTRACTION = 0.003, 0.3
# That error may be so many times `tol`, which leaves a held-out score within 1e-5 of the exact one.
_SCORE_SLACK = 3
_USEFUL = 0.1  # an accelerated step must keep this share of the predicted decrease
_SHORTEST = 1e-14


class Newton:
    """Ask for `request()`, evaluate it, and pass the result to `advance`, until not `running`."""

    def __init__(self, lams: np.ndarray, start: np.ndarray, upkeep: Upkeep) -> None:
        self.problem = problem = upkeep.problem
        start = problem.without_shift(np.array(problem.penalty.clip(start)))
        self.lanes = Iterates.at(lams, start, problem.first_damping)
        self.fits, self.upkeep, self.iterations = Fits.blank(*start.shape), upkeep, 0
        self.anderson, self.setbacks = Anderson(), Setbacks(problem, len(lams))
        upkeep.begin(self.lanes)

    @property
    def running(self) -> bool:
        return len(self.lanes.index) > 0

    def request(self) -> Request:
        self._trial, anchor = self.lanes.trial(self.problem), self.upkeep.anchor_row(self.lanes)
        return Request(
            theta=self._trial, anchor=anchor, damping=self.lanes.damping, place=self.lanes.index
        )

    def advance(self, evaluation: Evaluation) -> None:
        lanes, self.iterations = self.lanes, self.iterations + 1
        moved = lanes.accept(self.problem, self._trial, evaluation)
        if lanes.cost.max() == np.inf:
            return self._start_again()
        rebuilt = self.upkeep.rebuild(lanes, moved, evaluation.hessian)
        if rebuilt:
            self.anderson = Anderson()
        before, found = lanes.residual, self._find_step(moved)
        lanes.adjust_damping(self.problem, moved)
        code = self._judge(found, moved, before, rebuilt)
        self._plan_hessian(found, code == RUNNING, moved, before)
        self._retire(code)

    def _start_again(self) -> None:
        """A start that overflows gives way to the null model. If that does too, all is lost."""
        lanes, null = self.lanes, self.problem.null
        lost = lanes.cost == np.inf
        hopeless = lost & (lanes.theta == null).all(1)
        lanes.theta, lanes.length = np.where(lost[:, None], null, lanes.theta), 0 * lanes.length
        self._retire(np.where(hopeless, Status.DIVERGED, RUNNING))
        if self.running and self.upkeep.wanted is not None:
            self.upkeep.wanted = int(self.lanes.index[len(self.lanes.index) // 2])

    def _find_step(self, moved: np.ndarray) -> Step:
        lanes, problem, curvature = self.lanes, self.problem, self.upkeep.curvature
        assert curvature is not None
        # Rounding is float64's in either dtype: float32 must show its noise as a residual.
        noise = 4 * np.finfo(float).eps * (problem.unit + abs(lanes.theta).sum(1, keepdims=True))
        asked = Lanes(
            place=np.arange(len(noise)),
            lam=lanes.lam,
            theta=lanes.theta,
            gradient=lanes.gradient,
            noise=noise,
        )
        found = curvature.step(asked, lanes.damping)
        lanes.step = problem.without_shift(found.step)
        lanes.decrease, extent = self._decrease(lanes.step), abs(lanes.step)
        if not (curvature.exact or problem.family.needs_damping or problem.penalty.known_by_prox):
            self._accelerate(moved)
            extent = np.maximum(extent, abs(lanes.step))
        self._size = (extent / problem.error_scale(lanes.theta)).max(1)
        lanes.residual = np.maximum(self._size * found.doubt, found.floor)
        return found

    def _decrease(self, step: np.ndarray) -> np.ndarray:
        lanes = self.lanes
        change = self.problem.penalty.change(lanes.theta, step, lanes.lam)
        return -row_dots(lanes.gradient, step) - change

    def _accelerate(self, moved: np.ndarray) -> None:
        """Correct each step from the earlier ones, if it then still goes downhill."""
        lanes, penalty = self.lanes, self.problem.penalty
        extra = self.anderson.correction(lanes.theta, lanes.step)
        if extra is None:
            return
        step = lanes.step + extra
        if not penalty.smooth:
            end = lanes.theta + lanes.step
            extra *= penalty.active(end, lanes.lam)
            step = np.asarray(penalty.project(end + extra, end, extra, lanes.lam)) - lanes.theta
        decrease = self._decrease(step)
        better = moved & (decrease > _USEFUL * lanes.decrease)
        lanes.step = np.where(better[:, None], step, lanes.step)
        lanes.decrease = np.where(better, decrease, lanes.decrease)
        lanes.length = np.minimum(lanes.length, 1)

    def _error(self, found: Step, moved: np.ndarray, before: np.ndarray) -> np.ndarray:
        """What is held against the tolerance: the residual, or what the last step should leave."""
        lanes, certified = self.lanes, self.problem.certified
        if certified is True:
            return lanes.residual
        seen = np.where(moved & (before < np.inf), lanes.residual / before, 1)
        rate = np.minimum(seen, found.rate)
        left = self._size * found.doubt**0.5 * rate.clip(*_CONTRACTION)
        left = np.maximum(left / _SCORE_SLACK, found.floor)
        return (
            left
            if certified is False
            else np.where(np.take(certified, lanes.index), lanes.residual, left)
        )

    def _judge(
        self, found: Step, moved: np.ndarray, before: np.ndarray, rebuilt: bool
    ) -> np.ndarray:
        """Each lane's status."""
        lanes, (tol, inner_tol, max_steps) = self.lanes, self.problem.tolerances
        success = int(Status.ILL_POSED if found.singular else Status.CONVERGED)
        error, out_of_steps = self._error(found, moved, before), self.iterations >= max_steps
        code = np.where(error <= inner_tol, success, RUNNING)
        if not (self.setbacks.suspected(lanes, self.iterations) or out_of_steps):
            return code
        exact = self.upkeep.curvature is not None and self.upkeep.curvature.exact
        slowed, stalled, on_ray = self.setbacks.update(
            lanes, moved & (rebuilt or exact), self._size
        )
        own = exact | (lanes.index == self.upkeep.fresh_at)
        stuck = own & (stalled | (lanes.length < _SHORTEST)) | ~np.isfinite(self._size)
        code[(code == RUNNING) & (stuck | out_of_steps)] = Status.MAX_STEPS
        code[(code != success) & on_ray] = SEPARABLE
        code[(error <= tol) & (stuck | slowed | out_of_steps)] = success
        return code

    def _plan_hessian(
        self, found: Step, running: np.ndarray, moved: np.ndarray, before: np.ndarray
    ) -> None:
        lanes, upkeep = self.lanes, self.upkeep
        if upkeep.curvature is None or upkeep.curvature.exact:
            slow = running & (found.inadequate and self.problem.size <= SQUARE_LIMIT)
        else:
            slow = upkeep.too_slow(lanes, before, self.iterations) | ~moved
            slow |= self.setbacks.idle[lanes.index] | self.problem.family.needs_damping
        upkeep.schedule(lanes, slow & running, moved | ~running)

    def _retire(self, code: np.ndarray) -> None:
        """Record the lanes that have ended. One that has converged takes its last step."""
        lanes, ended = self.lanes, (code != RUNNING).nonzero()[0]
        if not len(ended):
            return
        at, met = lanes.index[ended], (code == Status.CONVERGED) | (code == Status.ILL_POSED)
        theta = np.where(met[:, None], _last_step(self.problem, lanes), lanes.theta)
        self.fits.theta[at], self.fits.code[at] = theta[ended], code[ended]
        self.fits.residual[at], going = lanes.residual[ended], (code == RUNNING).nonzero()[0]
        self.lanes = lanes.select(going)
        self.anderson.select(going)


def _last_step(problem: ScaledProblem, lanes: Iterates) -> np.ndarray:
    theta, penalty = lanes.theta + lanes.step, problem.penalty
    if penalty.selects:
        # At a lam where a coefficient is about to enter, rounding must not let it in.
        size, least = abs(theta), problem.tolerances.inner_tol * problem.unit
        error = np.minimum(abs(lanes.step) / 4, least) + 16 * problem.eps * (size + problem.unit)
        theta[(size <= error.max(1, keepdims=True)) & (lanes.lam * penalty.l1_weights() > 0)] = 0
    return np.asarray(penalty.clip(theta))


def run_together(batches: Sequence[Newton]) -> None:
    """Finish batches of one problem, which share each pass over the data."""
    while batches := [batch for batch in batches if batch.running]:
        evaluations = batches[0].problem.loss.evaluate([batch.request() for batch in batches])
        for batch, evaluation in zip(batches, evaluations, strict=True):
            batch.advance(evaluation)
        listener.get()(0)
