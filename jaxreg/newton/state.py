"""The records that one iteration hands to the next. Each array has a row for each fit."""

from typing import NamedTuple

from jaxreg.linalg.arrays import Array, namespace
from jaxreg.objective.status import RUNNING


class Point(NamedTuple):
    """The last theta that the line search accepted."""

    theta: Array
    cost: Array
    gradient: Array  # of the loss
    damping: Array  # with which its Hessian is built; see `damped_curvature`
    hessians: Array | None = None  # if the pass that gave the gradient gave them too

    @classmethod
    def with_hessian(cls, theta: Array, hessian: Array) -> "Point":
        """A single fit, for work that needs no more of it."""
        zero = 0 * theta[:, :1]
        return cls(theta, cost=zero, gradient=0 * theta, damping=zero, hessians=hessian[None])


class TrialStep(NamedTuple):
    step: Array
    size: Array  # as the stopping rule measures it
    decrease: Array  # the fall in cost that the whole step predicts, to first order
    length: Array  # the share of it to try
    damping: Array  # for the next Hessian


class Outcome(NamedTuple):
    theta: Array
    cost: Array
    residual: Array
    steps: Array
    code: Array  # a Status, RUNNING or SEPARABLE
    singular: Array  # whether a Hessian has shown that the optimum is one of many
    history: Array | None = None  # J after each step, if a driver keeps that

    @classmethod
    def blank(cls, theta: Array) -> "Outcome":
        """Of fits that have yet to start from theta."""
        xp, shape = namespace(theta), (*theta.shape[:-1], 1)
        unknown, count = xp.full(shape, xp.inf, theta.dtype), xp.zeros(shape, xp.int32)
        return cls(theta, unknown, unknown + 0, count, code=count + RUNNING, singular=count > 0)
