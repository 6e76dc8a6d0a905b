"""What `newton/subproblem.py` asks of a Hessian, and what it gets back.

Arrays have a row for each fit. The docstring of `jaxreg.newton` defines terms and shapes.
"""

from typing import NamedTuple, Protocol

from jaxreg.linalg.arrays import Array, namespace
from jaxreg.newton.problem import ScaledProblem


class NewtonSystem(NamedTuple):
    """The equations (H + P) d = rhs on the free entries, with d = 0 on the others.

    H is the loss's Hessian, and P is the penalty's at theta.
    """

    theta: Array
    gradient: Array  # of the loss, which a penalty that is known only by its prox needs
    free: Array  # a mask
    rhs: Array
    noise: Array  # the rounding error in each entry of rhs


class Step(NamedTuple):
    """A solution d, with what the solver has learned of its quality."""

    direction: Array
    # (fits, 1) A relative error that the fit may have however short d is. Its residual is held at
    # or above this. NaN means that this form of Hessian has failed, and the driver may try another.
    floor: Array
    singular: Array  # (fits, 1) whether H + P is singular


class Hessian(Protocol):
    """The loss's Hessian for a batch of fits, in a form that can solve a Newton system."""

    @property
    def diagonal(self) -> Array:
        """The diagonal of H, with a row for each fit or one row for all."""

    def solve(self, problem: ScaledProblem, system: NewtonSystem) -> Step:
        """Solve the system of each fit."""


class MultiplyingHessian(Hessian, Protocol):
    """A Hessian that also gives products, as proximal steps need. Its diagonal is positive."""

    @property
    def is_matrix(self) -> bool:
        """Whether H is stored, so that products and solves take no pass over the rows."""

    def times(self, v: Array) -> Array:
        """Return H v for each fit's row of v."""


def positive_diagonal(problem: ScaledProblem, diagonal: Array) -> Array:
    """Return a Hessian's diagonal, raised where necessary so that it is safe to divide by.

    Curvature below eps times the mean is lost to rounding in any case, so that is the least value.
    The terms in `tiny` prevent overflow when the whole diagonal is 0.
    """
    xp = namespace(diagonal)
    tiny = float(xp.finfo(diagonal.dtype).tiny)
    least = problem.eps * diagonal.mean(-1, keepdims=True) + tiny**0.5
    if problem.bulk is not None:
        # The typical values of a heavy-tailed column give it a true curvature that is far smaller.
        least = least * problem.bulk**2 + tiny / problem.eps
    return xp.maximum(diagonal, least)
