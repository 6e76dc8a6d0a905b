"""When one Newton step from the full fit can stand for a fit without one row."""

from jaxreg.linalg.arrays import SQUARE_LIMIT, Array, namespace
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import PenaltyTerm
from jaxreg.objective.penalties.quadratic import QuadraticForm
from jaxreg.wording import option

# The highest leverage at which one step is trusted. Its errors average out over many rows.
_TRUSTED_IN_FEW, _TRUSTED, FEW_ROWS = 0.3, 0.9, 200


def is_exact(family: BaseFamily, penalty: PenaltyTerm) -> bool:
    return family.quadratic and (penalty.traits.ridge or isinstance(penalty, QuadraticForm))


def is_served(penalty: PenaltyTerm) -> bool:
    traits = penalty.traits
    return traits.convex and not (traits.joint or traits.known_by_prox)


def trusted_leverage(rows: Array | int) -> Array:
    return namespace(rows).where(rows <= FEW_ROWS, _TRUSTED_IN_FEW, _TRUSTED)


def check_size(size: int) -> None:
    if size > SQUARE_LIMIT:
        raise ValueError(
            f"{option('cv', 'loo')} would need the leverages of {size:,} coefficients, and the "
            f"limit is {SQUARE_LIMIT:,}. Use a number of folds."
        )
