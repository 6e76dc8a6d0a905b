"""The records that one Newton iteration hands to the next.

`Point` is where each fit is, `TrialStep` is where it will try to go, and `Outcome` is what the
driver reads. Each array has a row for each fit. The package's docstring defines terms and shapes.
"""

from typing import NamedTuple

from jaxreg.linalg.arrays import Array, namespace
from jaxreg.objective.status import RUNNING


class Point(NamedTuple):
    """The last theta that the line search accepted, and what was evaluated there."""

    theta: Array
    cost: Array  # J, which is the loss plus the penalty
    gradient: Array  # of the loss alone
    damping: Array  # with which the Hessian here is built; see `line_search.py`
    hessians: Array | None = None  # of the loss, if the pass for the gradient gave them too

    @classmethod
    def with_hessian(cls, theta: Array, hessian: Array) -> "Point":
        """Return the point of a single fit, for a caller that only wants its Hessian factored.

        theta has shape (1, entries) and `hessian` (entries, entries). The other fields are 0.
        """
        zero = 0 * theta[:, :1]
        return cls(theta, cost=zero, gradient=0 * theta, damping=zero, hessians=hessian[None])


class TrialStep(NamedTuple):
    """A proposed step. The next line search evaluates J at theta + length * step."""

    step: Array
    relative_size: Array  # of the whole step, by `ScaledProblem.relative_size`
    predicted_decrease: Array  # in J over the whole step, if the loss were linear
    length: Array  # the fraction of the step to try, at most 1
    damping: Array  # for the next Hessian that is built


class Outcome(NamedTuple):
    """The answer of each fit so far. It ceases to change once `code` is not RUNNING."""

    theta: Array
    cost: Array
    residual: Array  # the estimated relative error of theta
    steps: Array  # the number of iterations taken
    code: Array  # a Status, RUNNING or SEPARABLE
    singular: Array  # whether a Hessian has shown that the optimum is one of many
    history: Array | None = None  # J after each step, if the driver records it

    @classmethod
    def blank(cls, theta: Array) -> "Outcome":
        """Return the outcome of fits that have yet to start from theta."""
        xp = namespace(theta)
        shape = (*theta.shape[:-1], 1)
        infinite = xp.full(shape, xp.inf, theta.dtype)
        zero = xp.zeros(shape, xp.int32)
        return cls(
            theta=theta,
            cost=infinite,
            residual=infinite + 0,  # a copy, so that writing to one leaves the other alone
            steps=zero,
            code=zero + RUNNING,
            singular=zero > 0,
        )
