"""Where the running lanes stand, and how far each goes along its step."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxreg.linalg.cg import row_dots
from jaxreg.paths.losses import Evaluation
from jaxreg.paths.problem import ScaledProblem

_ARMIJO = 1e-4  # the share of the predicted decrease that a step must achieve
_SHORT = 1e-2  # below this relative size, the slope along a step may stand in for the cost
_OVERSHOOT = 0.8  # and may have turned uphill by this share of what it was
_BACKTRACK = 0.25
_ABSURD = 10  # where curvature has faded, a step is cut to this many times the size of theta
# In the exponential tail of a loss, a Newton step leaves 1 / e of its slope. While a long step
# leaves more than this share, the next is stretched.
_STILL_FALLING = 0.25
_LONG = 0.05
_MOST_STRETCH = 2.0
LEAST_DAMPING = 0.02  # after a rejected step


@dataclass(slots=True)
class Iterates:
    """One row for each lane."""

    index: np.ndarray  # its place in the batch
    lam: np.ndarray  # (lanes, 1)
    theta: np.ndarray  # the last accepted point
    cost: np.ndarray
    gradient: np.ndarray  # of the loss
    step: np.ndarray
    decrease: np.ndarray  # the fall in cost that the step predicts, to first order
    length: np.ndarray  # the share of the step to try; 0 looks at theta again
    residual: np.ndarray
    damping: np.ndarray  # see `damped_curvature`

    @classmethod
    def at(cls, lams: np.ndarray, theta: np.ndarray, damping: float) -> Self:
        count = len(lams)
        return cls(
            index=np.arange(count),
            lam=lams[:, None],
            theta=theta,
            cost=np.full(count, np.inf),
            gradient=np.zeros(theta.shape),
            step=np.zeros(theta.shape),
            decrease=np.zeros(count),
            length=np.zeros(count),
            residual=np.full(count, np.inf),
            damping=np.full(count, damping),
        )

    def select(self, rows: np.ndarray) -> Self:
        return type(self)(*(getattr(self, name).take(rows, axis=0) for name in self.__slots__))

    def trial(self, problem: ScaledProblem) -> np.ndarray:
        if self.residual.max() > 1 and not problem.family.shift_invariant:
            reach = _ABSURD * (abs(self.theta).max(1) + problem.unit) / abs(self.step).max(1)
            self.length = np.fmin(self.length, reach)
        return np.asarray(problem.penalty.clip(self.theta + self.length[:, None] * self.step))

    def accept(self, problem: ScaledProblem, trial: np.ndarray, found: Evaluation) -> np.ndarray:
        """Move the lanes whose trial points are better, and say which those are."""
        cost = found.loss + problem.penalty.value(trial, self.lam)
        moved = (cost <= self.cost - _ARMIJO * self.length * self.decrease) | (self.length == 0)
        if not moved.all():
            moved |= self._gains_unseen(problem, cost, found.gradient)
        moved &= np.isfinite(cost + found.gradient.sum(1))
        longer = self._next_length(problem, trial, found.gradient)
        if moved.all():
            self.theta, self.cost, self.gradient, self.length = trial, cost, found.gradient, longer
        else:
            self.theta = np.where(moved[:, None], trial, self.theta)
            self.cost = np.where(moved, cost, self.cost)
            self.gradient = np.where(moved[:, None], found.gradient, self.gradient)
            shorter = np.where(self.length > 1, 1, self.length * _BACKTRACK)
            self.length = np.where(moved, longer, shorter)
        return moved

    def adjust_damping(self, problem: ScaledProblem, moved: np.ndarray) -> None:
        """As Levenberg and Marquardt do: up after a rejected step, and down after a good one."""
        if moved.all() and not self.damping.any():
            return
        less, more = self.damping / 4, (8 * self.damping).clip(LEAST_DAMPING, 1)
        if problem.family.needs_damping:
            less = np.maximum(less, problem.eps**0.75)
        else:
            less *= (self.damping >= LEAST_DAMPING) & (self.residual > _SHORT)
        self.damping = np.where(moved, less, more)

    def _gains_unseen(
        self, problem: ScaledProblem, cost: np.ndarray, gradient: np.ndarray
    ) -> np.ndarray:
        """Near the optimum the cost is all rounding, but the slope still shows a gain."""
        slope = row_dots(gradient, self.step) + problem.penalty.change(
            self.theta, self.step, self.lam
        )
        short, rounding = self.length * self.residual < _SHORT, 10 * problem.eps * abs(self.cost)
        if not problem.penalty.convex:  # a part of the step may then cost more than its share
            short &= self.length == 1
        level = (self.decrease <= rounding) & (cost <= self.cost + rounding)
        return level | (short & (slope <= _OVERSHOOT * self.decrease))

    def _next_length(
        self, problem: ScaledProblem, trial: np.ndarray, gradient: np.ndarray
    ) -> np.ndarray:
        length = np.minimum(2 * self.length + (self.length == 0), 1)
        if problem.penalty.smooth and _LONG < self.residual.max() < np.inf:
            slope = row_dots(gradient + problem.penalty.gradient(trial, self.lam), self.step)
            falling = -slope * self.length > _STILL_FALLING * self.decrease
            length[falling & (self.length >= 1) & (self.residual > _LONG)] = _MOST_STRETCH
        return length
