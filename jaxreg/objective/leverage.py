"""When one Newton step from the full fit can stand for a fit without one row."""

from jaxreg.linalg.arrays import Array, namespace
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import PenaltyTerm
from jaxreg.objective.penalties.quadratic import QuadraticForm

# The highest leverage at which one step is trusted. Its errors average out over many rows.
_TRUSTED_IN_FEW, _TRUSTED, FEW_ROWS = 0.3, 0.9, 200


def is_exact(family: BaseFamily, penalty: PenaltyTerm) -> bool:
    return family.quadratic and (penalty.traits.ridge or isinstance(penalty, QuadraticForm))


def is_served(penalty: PenaltyTerm) -> bool:
    traits = penalty.traits
    return traits.convex and not (traits.joint or traits.known_by_prox)


def trusted_leverage(rows: Array | int) -> Array:
    return namespace(rows).where(rows <= FEW_ROWS, _TRUSTED_IN_FEW, _TRUSTED)


def largest_eigenvalue(leverages: Array) -> Array:
    """A bound on that of each row's matrix among the classes, from the trace of a power."""
    xp = namespace(leverages)
    top = xp.trace(xp.linalg.matrix_power(leverages, 8), axis1=1, axis2=2).clip(0) ** (1 / 8)
    return xp.nan_to_num(top, nan=1)
