"""The proximal Newton step: the minimum of the penalty plus a quadratic model of the loss.

This is a primal active-set method with projected searches (Nocedal and Wright, Numerical
Optimization, sections 16.5 and 16.7), for all lanes at once. A face is the set of coefficients that
are free to move. It takes in those that break their conditions, and loses those that meet a wall.
"""

from typing import NamedTuple, Protocol

import numpy as np

from jaxreg.linalg.cg import row_dots
from jaxreg.objective.penalties import BoundPenalty

# For so many solves a face may grow at any time, which is quicker but might not end.
_EAGER_SOLVES = 10
_BACKTRACK = 0.25
_SHORTEST_TRIAL = 0.01  # a shorter step goes straight to the first wall


class Lanes(NamedTuple):
    """Fits that advance together, one to a row."""

    place: np.ndarray  # each one's row among those that asked for a step
    lam: np.ndarray  # (lanes, 1)
    theta: np.ndarray
    gradient: np.ndarray  # of the loss
    noise: np.ndarray  # (lanes, 1) the rounding error in it

    def select(self, chosen: np.ndarray) -> "Lanes":
        return Lanes._make(part.take(chosen, 0) for part in self)


class Model(Protocol):
    def times(self, lanes: Lanes, v: np.ndarray) -> np.ndarray:
        """The loss's Hessian times v."""

    def solve(self, lanes: Lanes, face: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        """The x on the face for which the Hessian of loss and penalty, times x, is rhs."""


def minimize(
    model: Model, penalty: BoundPenalty, lanes: Lanes, rounds: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each lane's minimum, and whether it was reached within so many solves."""
    result, reached = lanes.theta.copy(), np.zeros(len(lanes.theta), bool)
    face, stopped, at_minimum = *np.zeros((2, *result.shape), bool), ~reached
    for solves in range(rounds + 1):
        slope = np.asarray(penalty.violation(lanes.theta, lanes.gradient, lanes.lam))
        active, violated = (
            np.asarray(penalty.active(lanes.theta, lanes.lam)),
            abs(slope) > lanes.noise,
        )
        # After a solve, what slope remains on the face is for the next Newton step to mend.
        done = at_minimum & ~(violated & ~active if solves else violated).any(1)
        if done.any() or solves == rounds:
            result[lanes.place], reached[lanes.place] = lanes.theta, done
            if done.all() or solves == rounds:
                break
            rows = (~done).nonzero()[0]
            lanes, parts = lanes.select(rows), (slope, active, violated, face, stopped, at_minimum)
            slope, active, violated, face, stopped, at_minimum = (a.take(rows, 0) for a in parts)
        eager = solves < _EAGER_SOLVES
        face = active | (violated & (~stopped if eager else face | at_minimum[:, None]))
        step = model.solve(lanes, face, -slope * face)
        lanes, stopped = _search(model, penalty, lanes, slope, step)
        face, at_minimum = face & ~stopped, np.asarray(~stopped.any(1))
    return result, reached


def _search(
    model: Model,
    penalty: BoundPenalty,
    lanes: Lanes,
    slope: np.ndarray,
    step: np.ndarray,
) -> tuple[Lanes, np.ndarray]:
    """The lanes after the step, and the coefficients that a wall has stopped.

    The model is sure to fall up to the first wall. Going further stops many coefficients at once,
    and is accepted if the model falls too.
    """
    theta, end = lanes.theta, lanes.theta + step
    walls = np.asarray(penalty.project(end, theta, slope, lanes.lam))
    stopped = walls != end
    if not stopped.any():
        return lanes._replace(
            theta=end, gradient=lanes.gradient + model.times(lanes, step)
        ), stopped
    reach = np.where(stopped, (walls - theta) / step, np.inf)
    first, length = reach.min(1, keepdims=True, initial=1), np.ones((len(theta), 1))
    while True:
        stopped = reach <= length
        new = np.where(stopped, walls, theta + length * step)
        move = new - theta
        change = model.times(lanes, move)
        rise = row_dots(move, lanes.gradient + change / 2) + penalty.change(theta, move, lanes.lam)
        worse = (length > first) & ~(rise < 0)[:, None]
        if not worse.any():
            return lanes._replace(theta=new, gradient=lanes.gradient + change), stopped
        shorter = np.where((length > _SHORTEST_TRIAL) & (first > 0), length * _BACKTRACK, 0)
        length = np.where(worse, np.maximum(shorter, first), length)
