"""The two records in which a `PenaltyTerm` describes itself to a solver."""

from collections.abc import Callable
from typing import NamedTuple

from jaxreg.linalg.arrays import Array, Operator, namespace


class Traits(NamedTuple):
    """What kind of penalty a term is. Solvers choose their method by this, and not by its class.

    These are plain Python values, so they are known when a program is compiled.
    """

    name: str
    # It has a kink at 0, and so sets some coefficients to exactly 0.
    selects: bool = False
    # It has lower or upper bounds on the coefficients.
    bounded: bool = False
    # It is an elastic net: a sum over the coefficients, and quadratic between its kinks.
    elastic: bool = False
    convex: bool = True
    # Adding a constant to one feature's coefficients in all classes does not change a softmax. This
    # says that the penalty's smooth part is least at the shift that makes the coefficients sum to
    # 0, as it is for a ridge.
    even: bool = True
    # It ties the targets together, so that they cannot be fitted one at a time.
    joint: bool = False
    # It has kinks whose places are unknown, so solvers can only handle them through its `prox`.
    known_by_prox: bool = False
    # It may give a constant column a nonzero coefficient, which other penalties leave at 0.
    moves_constant_columns: bool = False
    # The likeliest cure for a fit that does not converge, to be shown to the user.
    advice: str = ""

    @property
    def kinked(self) -> bool:
        """Whether it has kinks or bounds, so that plain Newton steps cannot minimize it."""
        return self.selects or self.bounded or self.known_by_prox

    @property
    def ridge(self) -> bool:
        """Whether it is an L2 penalty and nothing more."""
        return self.elastic and not self.kinked


class Curvature(NamedTuple):
    """A penalty's Hessian away from its kinks, for each row of a theta of shape (fits, size).

    It comes in several forms, since some solvers factor a matrix and others only multiply by it.
    """

    # Its diagonal, or a guess at that.
    diagonal: Array
    # A function that multiplies each row of its argument by the Hessian.
    times: Operator
    # A function that builds the Hessians, of shape (fits, size, size). None if they are diagonal.
    matrices: Callable[[], Array] | None
    # Given a positive diagonal D, this returns a cheap, perhaps approximate inverse of Hessian + D.
    # Conjugate gradients use it as their preconditioner.
    inverse_plus: Callable[[Array], Operator]
    # Only for a penalty that is `known_by_prox`. Given the Hessians of the loss, this returns the
    # Jacobians of the penalty's `violation`, which take the place of the Hessians of J.
    jacobians: Callable[[Array], Array] | None = None

    @classmethod
    def of_diagonal(cls, diagonal: Array) -> "Curvature":
        """Describe a diagonal Hessian."""

        def inverse_plus(other: Array) -> Operator:
            # A preconditioner must be positive, so a concave penalty's curvature is left out.
            inverse = 1 / (other + diagonal.clip(0))
            return lambda v: inverse * v

        return cls(diagonal, times=lambda v: diagonal * v, matrices=None, inverse_plus=inverse_plus)

    @classmethod
    def of_operator(cls, diagonal: Array, times: Operator) -> "Curvature":
        """Describe a Hessian that is known by its products, and preconditioned by its diagonal."""

        def matrices() -> Array:
            identity = namespace(diagonal).eye(diagonal.shape[-1], dtype=diagonal.dtype)
            columns = times(identity[:, None])  # (size, fits, size)
            return columns.swapaxes(0, 1)

        return cls.of_diagonal(diagonal)._replace(times=times, matrices=matrices)
