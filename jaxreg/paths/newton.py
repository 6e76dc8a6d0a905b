"""Proximal Newton (Lee, Sun and Saunders, 2014) for a batch of lams on one working set.

Each iteration is one pass over the data: it tests the last step, and finds the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.linalg.cg import row_dots
from jaxreg.objective.status import RUNNING, SEPARABLE, Status
from jaxreg.paths.anderson import Anderson
from jaxreg.paths.curvature import Anchor, Curvature, PencilCurvature, Step, SupportCurvature
from jaxreg.paths.losses import Evaluation, Request
from jaxreg.paths.matrix_free import MatrixFreeCurvature
from jaxreg.paths.own_hessians import OwnCurvature
from jaxreg.paths.plan import KNOB
from jaxreg.paths.problem import Fits, ScaledProblem
from jaxreg.paths.progress import listener
from jaxreg.paths.setbacks import Setbacks
from jaxreg.paths.subproblem import Lanes

_ARMIJO = 1e-4  # the share of the predicted decrease that a step must achieve
_SHORT_STEP = 1e-2  # below this relative size, the slope along a step may stand in for the cost
_OVERSHOOT = 0.8  # and may have turned uphill by this share of what it was
_BACKTRACK = 0.25
_FRESH_ITERATIONS = 2  # what a lane still needs after a new Hessian
STATS = __import__("collections").Counter()


@dataclass(slots=True)
class _State:
    """The lanes that are still running, one to a row."""

    index: np.ndarray  # each one's place in the batch
    lam: np.ndarray  # (lanes, 1)
    theta: np.ndarray  # the last accepted point
    cost: np.ndarray
    gradient: np.ndarray  # of the loss
    step: np.ndarray
    decrease: np.ndarray  # the fall in cost that the step predicts, to first order
    length: np.ndarray  # the share of the step that is on trial
    residual: np.ndarray

    def select(self, chosen: np.ndarray) -> "_State":
        return _State(*(getattr(self, name)[chosen] for name in self.__slots__))


class Newton:
    """Ask for `request()`, evaluate it, and pass the result to `advance`, until not `running`."""

    def __init__(
        self, problem: ScaledProblem, lams: np.ndarray, start: np.ndarray, inherited: "Newton | None"
    ) -> None:
        self.problem, self.fits, count = problem, Fits.blank(*start.shape), len(lams)
        self.iterations, self.damping, self.anderson = 0, problem.first_damping, Anderson()
        self.state = _State(
            index=np.arange(count),
            lam=lams[:, None],
            theta=problem.without_shift(np.array(problem.penalty.clip(start))),
            cost=np.full(count, np.inf),
            gradient=np.zeros(start.shape),
            step=np.zeros(start.shape),
            decrease=np.zeros(count),
            length=np.zeros(count),
            residual=np.full(count, np.inf),
        )
        self.setbacks = Setbacks(problem, count)
        self.curvature: Curvature | None = None
        self.wasted = 0.0  # iterations that a newer Hessian would have saved
        if inherited is not None:
            self.curvature, self.wasted = inherited.curvature, inherited.wasted
            self.damping = inherited.damping * problem.family.needs_damping
        if self.curvature is None or _must_factor(problem, lams):
            self.curvature = _unanchored(problem, lams, self.damping) or (self.curvature if not isinstance(self.curvature, OwnCurvature | MatrixFreeCurvature) else None)
        worn = self.curvature is None or (not self.curvature.exact and self.wasted > self._price())
        self.anchor = count // 2 if worn else None
        self.fresh_at = -1  # the lane at whose accepted point the Hessian was built

    @property
    def running(self) -> bool:
        return len(self.state.index) > 0

    def request(self) -> Request:
        state = self.state
        # Where curvature has faded, a step may be absurdly long.
        reach = KNOB.get("reach", 10) * (abs(state.theta).max(1) + self.problem.unit) / abs(state.step).max(1)
        state.length = np.fmin(state.length, np.inf if self.problem.family.shift_invariant else reach)
        trial = self.problem.penalty.clip(state.theta + state.length[:, None] * state.step)
        self._request = Request(np.asarray(trial), self.anchor, self.damping)
        return self._request

    def advance(self, evaluation: Evaluation) -> None:
        self.iterations += 1
        STATS["passes"] += 1; STATS["lane passes"] += len(self.state.index)
        moved = self._accept(evaluation)
        if not np.isfinite(self.state.cost).all():
            return self._start_again()
        rebuilt = self._rebuild(evaluation, moved)
        before, found = self.state.residual, self._find_step(moved)
        self.state.length = np.where(
            moved, np.minimum(2 * self.state.length, 1), self.state.length * _BACKTRACK
        )
        self.state.length[(self.state.length == 0) | (rebuilt & (self.state.index == self.fresh_at))] = 1
        code = self._judge(found, moved, rebuilt)
        self._schedule_hessian(code == RUNNING, moved, before, rebuilt)
        self._retire(code)

    def _accept(self, evaluation: Evaluation) -> np.ndarray:
        """Move the lanes whose trial points are better, and say which those are."""
        state, trial, penalty = self.state, self._request.theta, self.problem.penalty
        cost = evaluation.loss + penalty.value(trial, state.lam)
        slope = row_dots(evaluation.gradient, state.step)
        good = (cost <= state.cost - _ARMIJO * state.length * state.decrease) | (state.length == 0)
        if not good.all():
            # Near the optimum the cost is all rounding, but the slope still shows a gain.
            slope += penalty.change(state.theta, state.step, state.lam)
            short = state.length * state.residual < _SHORT_STEP
            rounding = 10 * self.problem.eps * abs(state.cost)
            good |= short & (slope <= _OVERSHOOT * state.decrease)
            good |= (state.decrease <= rounding) & (cost <= state.cost + rounding)
        moved = good & np.isfinite(cost + slope)
        if moved.all():
            state.theta, state.cost, state.gradient = trial, cost, evaluation.gradient
        else:
            STATS["rejected"] += (~moved).sum()
            state.theta = np.where(moved[:, None], trial, state.theta)
            state.cost = np.where(moved, cost, state.cost)
            state.gradient = np.where(moved[:, None], evaluation.gradient, state.gradient)
        if (state.index[moved] == self.fresh_at).any():
            self.fresh_at = -1
        return moved

    def _start_again(self) -> None:
        """A start that overflows gives way to the null model. If that does too, all is lost."""
        state, lost = self.state, ~np.isfinite(self.state.cost)
        hopeless = lost & (state.theta == self.problem.null).all(1)
        state.theta = np.where(lost[:, None], self.problem.null, state.theta)
        self._retire(np.where(hopeless, Status.DIVERGED, RUNNING))

    def _rebuild(self, evaluation: Evaluation, moved: np.ndarray) -> bool:
        if self.anchor is None or evaluation.hessian is None or not moved[self.anchor]:
            return False
        state, problem = self.state, self.problem
        anchor = Anchor(
            lam=state.lam[self.anchor, 0],
            theta=state.theta[self.anchor],
            damping=self.damping,
            hessian=evaluation.hessian,
        )
        STATS["hessians"] += 1
        if problem.penalty.smooth:
            rotate = len(state.lam) > 1 and problem.plan.rotates(problem.size)
            self.curvature = PencilCurvature(problem, anchor, rotate)
        else:
            self.curvature = SupportCurvature(problem, anchor)
        self.anderson, self.wasted, self.fresh_at = Anderson(), 0.0, state.index[self.anchor]
        self.wasted -= _FRESH_ITERATIONS
        return True

    def _find_step(self, moved: np.ndarray) -> Step:
        state, problem = self.state, self.problem
        assert self.curvature is not None
        # Rounding is float64's in either dtype: float32 must show its noise as a residual.
        size = problem.unit + abs(state.theta).sum(1, keepdims=True)
        noise = 4 * np.finfo(float).eps * size * self.curvature.level
        lanes = Lanes(np.arange(len(size)), state.lam, state.theta, state.gradient, noise)
        found = self.curvature.step(lanes)
        state.step = problem.without_shift(found.step)
        state.decrease = self._decrease(state.step)
        extent = abs(state.step)
        if not (self.curvature.exact or problem.family.needs_damping):
            self._accelerate(moved)
            extent = np.maximum(extent, abs(state.step))
        self.size = (extent / problem.error_scale(state.theta)).max(1)
        before, state.residual = state.residual, np.maximum(self.size * found.doubt, found.floor)
        self.expected = state.residual
        if not problem.certified:
            rate = np.where(moved & (state.length == 1), state.residual / before, np.inf)
            self.expected = state.residual * np.clip(rate, KNOB.get("lo", 0.003), KNOB.get("hi", 0.3)) * KNOB.get("fs", 0.3)
        return found

    def _decrease(self, step: np.ndarray) -> np.ndarray:
        state = self.state
        change = self.problem.penalty.change(state.theta, step, state.lam)
        return -row_dots(state.gradient, step) - change

    def _accelerate(self, moved: np.ndarray) -> None:
        """Correct each step from the earlier ones, if it then still goes downhill."""
        state, penalty = self.state, self.problem.penalty
        extra = self.anderson.correction(state.theta, state.step)
        if extra is None:
            return
        step = state.step + extra
        if not penalty.smooth:
            end = state.theta + state.step
            extra *= penalty.active(end, state.lam)
            step = np.asarray(penalty.project(end + extra, end, 0 * end, state.lam)) - state.theta
        decrease = self._decrease(step)
        better = moved & (decrease > 0.1 * state.decrease)
        state.step = np.where(better[:, None], step, state.step)
        state.decrease = np.where(better, decrease, state.decrease)

    def _judge(self, found: Step, moved: np.ndarray, rebuilt: bool) -> np.ndarray:
        """Each lane's status."""
        state, (tol, inner_tol, max_steps) = self.state, self.problem.tolerances
        assert self.curvature is not None
        success = Status.ILL_POSED if found.singular else Status.CONVERGED
        code = np.where(self.expected <= inner_tol, success, RUNNING)
        out_of_steps = self.iterations >= max_steps
        if self.iterations < self.setbacks.PATIENCE and not out_of_steps:
            self.setbacks.note_start(state.index, state.cost)
            return code
        own = self.curvature.exact | (state.index == self.fresh_at)
        counted = moved & (rebuilt or self.curvature.exact)
        slowed, stalled, escaping = self.setbacks.update(
            state.index, counted, state.lam, state.cost, state.step, state.decrease, self.size
        )
        stuck = own & (stalled | (state.length < 1e-14)) | ~np.isfinite(self.size) | out_of_steps
        code = np.where((code == RUNNING) & stuck, Status.MAX_STEPS, code)
        code = np.where((code != success) & escaping, SEPARABLE, code)
        return np.where((state.residual <= tol) & (stuck | slowed), success, code)

    def _price(self) -> float:
        return self.problem.plan.hessian_price(self.problem.size, max(len(self.state.index), 1))

    def _schedule_hessian(
        self, running: np.ndarray, moved: np.ndarray, before: np.ndarray, rebuilt: bool
    ) -> None:
        """Ask for a new Hessian if the iterations that remain at this rate would cost more."""
        state, self.anchor, curvature = self.state, None, self.curvature
        if self.iterations > _FRESH_ITERATIONS:
            self.wasted += len(running) / len(self.fits.code)
        if not running.any():
            return
        if not moved[running].all():
            self.damping = min(max(8 * self.damping, KNOB.get("d0", 0.02)), 1.0)
        elif self.problem.family.needs_damping:
            self.damping = max(self.damping / 4, self.problem.eps**0.75)
        else:
            self.damping = self.damping / 4 if self.damping > 1e-3 else 0.0
        if isinstance(curvature, MatrixFreeCurvature | OwnCurvature):
            curvature.damping = self.damping
            slow = running & (curvature.struggled and self.problem.size <= SQUARE_LIMIT)
        elif curvature is None or curvature.exact:
            return
        else:
            rate = np.log(np.minimum(state.residual / before, 1))
            remaining = np.log(self.problem.tolerances.inner_tol / state.residual) / rate
            slow = ~moved | (rate == 0) | (remaining > self._price() + _FRESH_ITERATIONS + 1)
            slow |= self.problem.family.needs_damping | self.setbacks.idle[state.index]
            # A lane keeps its own Hessian until it has moved, or two might take turns for ever.
            waiting = running & ~moved & (state.index == self.fresh_at)
            slow &= running & (self.problem.family.needs_damping or not waiting.any())
        if slow.any():
            lane = np.flatnonzero(slow)[slow.sum() // 2]
            self.anchor = int(running[:lane].sum())
            if not moved[lane]:
                state.length[lane] = 0  # the Hessian is wanted where the lane stands

    def _retire(self, code: np.ndarray) -> None:
        """Record the lanes that have ended. A converged one takes its last step, untested."""
        state, ended = self.state, code != RUNNING
        if not ended.any():
            return
        done, code = state.select(ended), code[ended]
        met = (code == Status.CONVERGED) | (code == Status.ILL_POSED)
        theta = np.where(met[:, None], _last_step(self.problem, done), done.theta)
        self.fits.theta[done.index], self.fits.code[done.index] = theta, code
        self.fits.residual[done.index] = done.residual
        self.state = state.select(~ended)
        self.anderson.select(~ended)
        if self.anchor is not None:
            self.anchor = min(self.anchor, len(self.state.index) - 1)


def _must_factor(problem: ScaledProblem, lams: np.ndarray) -> bool:
    """Only a factorization shows whether unpenalized columns are collinear."""
    free = (problem.columns > 0) & ~(problem.penalty.penalized() & lams.all())
    return problem.penalty.smooth and free.any() and problem.size <= SQUARE_LIMIT


def _unanchored(problem: ScaledProblem, lams: np.ndarray, damping: float) -> Curvature | None:
    """Each lane's own curvature, where the plan prefers that to a shared factorization."""
    if _must_factor(problem, lams):
        return None
    if problem.plan.own_hessians(problem.size):
        return OwnCurvature(problem, damping)
    return None if problem.plan.factors(problem.size) else MatrixFreeCurvature(problem, damping)


def _last_step(problem: ScaledProblem, state: _State) -> np.ndarray:
    theta, penalty = state.theta + state.step, problem.penalty
    if penalty.selects:
        # At a lam where a coefficient is about to enter, rounding must not let it in.
        error = abs(state.step) / 4 + 16 * problem.eps * (abs(theta) + problem.unit)
        unclear = abs(theta) <= error.max(1, keepdims=True)
        theta[unclear & (state.lam * penalty.l1_weights() > 0)] = 0
    return np.asarray(penalty.clip(theta))


def run_together(batches: Sequence[Newton]) -> None:
    """Finish batches of one problem, which share each pass over the data."""
    while batches := [batch for batch in batches if batch.running]:
        evaluations = batches[0].problem.loss.evaluate([batch.request() for batch in batches])
        for batch, evaluation in zip(batches, evaluations, strict=True):
            batch.advance(evaluation)
        listener.get()(0)
