"""What the step asks of a Hessian."""

from typing import NamedTuple, Protocol

from jaxreg.linalg.arrays import Array, namespace
from jaxreg.newton.problem import ScaledProblem


class Step(NamedTuple):
    direction: Array
    floor: Array  # a relative error that its size cannot show; NaN if this Hessian has failed
    singular: Array  # whether the Hessian is


class NewtonSystem(NamedTuple):
    """(H + the penalty's curvature at theta) x = rhs on the free entries, and x = 0 elsewhere."""

    theta: Array
    gradient: Array  # of the loss
    free: Array
    rhs: Array
    noise: Array  # the rounding error in each entry of it


class Hessian(Protocol):
    @property
    def diagonal(self) -> Array: ...

    def solve(self, problem: ScaledProblem, system: NewtonSystem) -> Step: ...


class Multiplying(Hessian, Protocol):
    """One that a proximal subproblem can use. Its diagonal is above 0."""

    @property
    def cheap(self) -> bool:
        """Whether a solve takes no pass over the rows."""

    def times(self, v: Array) -> Array: ...


def above_zero(problem: ScaledProblem, diagonal: Array) -> Array:
    """Curvature that has faded beside the rest is lost to rounding."""
    xp = namespace(diagonal)
    tiny = float(xp.finfo(diagonal.dtype).tiny)
    least = problem.eps * diagonal.mean(-1, keepdims=True) + tiny**0.5
    if problem.bulk is not None:  # the typical values of a heavy-tailed column give it far less
        least = least * problem.bulk**2 + tiny / problem.eps
    return xp.maximum(diagonal, least)
