"""What solvers return."""

from enum import IntEnum
from typing import NamedTuple

from jaxreg.objective.numerics import Array


class Status(IntEnum):
    """How a solver ended. A larger value is worse."""

    CONVERGED = 0
    MAX_STEPS = 1
    DIVERGED = 2
    ILL_POSED = 3
    INVALID_INPUT = 4


RUNNING = -1
# A second cause of ILL_POSED, kept apart for messages: the cost falls for ever along some ray.
SEPARABLE = 5


class Fits(NamedTuple):
    """Fits laid out along leading axes."""

    theta: Array
    cost: Array
    residual: Array
    steps: Array
    code: Array  # a Status, or SEPARABLE


def status_of(code: Array) -> Array:
    return code - (code == SEPARABLE).astype(code.dtype) * (SEPARABLE - Status.ILL_POSED)


class Solution(NamedTuple):
    """The optimum. `residual` estimates the relative error left in the standardized slopes.

    With many targets, `cost` is their sum, and `residual`, `steps` and `status` are their worst.
    """

    theta: Array
    cost: Array
    residual: Array
    steps: Array
    status: Array

    @property
    def converged(self) -> Array:
        return self.status == Status.CONVERGED


class Descent(NamedTuple):
    """The last theta, and J after each step."""

    theta: Array
    history: Array
    status: Array
