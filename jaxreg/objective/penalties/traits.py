"""What solvers are told of a penalty: its kind, and its Hessian at a point."""

from collections.abc import Callable
from typing import NamedTuple

from jaxreg.linalg.arrays import Array, Operator, namespace


class Traits(NamedTuple):
    """All that is known of a penalty when a program is compiled."""

    name: str
    selects: bool = False  # it sets coefficients to exactly 0
    bounded: bool = False
    elastic: bool = False  # it is an elastic net: a sum over coefficients, quadratic between kinks
    convex: bool = True
    even: bool = True  # its smooth part is least where the classes sum to 0
    joint: bool = False  # it ties the targets together
    known_by_prox: bool = False  # it has kinks that only its proximal step reveals
    moves_constant_columns: bool = False  # whose coefficients are otherwise 0
    advice: str = ""  # the likeliest cure for a fit that does not converge

    @property
    def kinked(self) -> bool:
        return self.selects or self.bounded or self.known_by_prox

    @property
    def ridge(self) -> bool:
        """Whether it is L2 and no more."""
        return self.elastic and not self.kinked


class Curvature(NamedTuple):
    """A penalty's Hessian away from its kinks, for each row of theta."""

    diagonal: Array  # or a guess at it
    times: Operator
    matrices: Callable[[], Array] | None  # None if it is diagonal
    inverse_plus: Callable[[Array], Operator]  # a cheap inverse of it plus a positive diagonal
    # For a penalty known by its prox: the Jacobians of its `violation`, from the loss's Hessians.
    jacobians: Callable[[Array], Array] | None = None

    @classmethod
    def of_diagonal(cls, diagonal: Array) -> "Curvature":
        def inverse_plus(other: Array) -> Operator:
            inverse = 1 / (other + diagonal.clip(0))
            return lambda v: inverse * v

        return cls(diagonal, times=lambda v: diagonal * v, matrices=None, inverse_plus=inverse_plus)

    @classmethod
    def of_operator(cls, diagonal: Array, times: Operator) -> "Curvature":
        def matrices() -> Array:
            eye = namespace(diagonal).eye(diagonal.shape[-1], dtype=diagonal.dtype)
            return times(eye[:, None]).swapaxes(0, 1)

        return cls.of_diagonal(diagonal)._replace(times=times, matrices=matrices)
