"""When leave-one-out cross-validation can be done without refitting.

`newton/leverage.py` finds each row's held-out prediction by one Newton step from the full fit.
These rules say for which models that step is exact, for which it is available at all, and for which
rows it is trusted. `fit_cv` and `cross_validate` both follow them.
"""

from jaxreg.linalg.arrays import SQUARE_LIMIT, Array, namespace
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import PenaltyTerm
from jaxreg.objective.penalties.quadratic import QuadraticForm
from jaxreg.wording import option

# The step's error grows with the row's leverage, and a row above the limit needs a refit. Errors
# average out over many rows, so a small table has the stricter limit. The three values trade
# accuracy against refits, and are tuning choices.
FEW_ROWS = 200
_MAX_LEVERAGE_IN_FEW_ROWS = 0.3
_MAX_LEVERAGE = 0.9


def is_exact(family: BaseFamily, penalty: PenaltyTerm) -> bool:
    """Return whether the objective is quadratic, so that one Newton step equals a refit."""
    quadratic_penalty = penalty.traits.ridge or isinstance(penalty, QuadraticForm)
    return family.quadratic and quadratic_penalty


def is_served(penalty: PenaltyTerm) -> bool:
    """Return whether the step is available under this penalty.

    The step needs a convex penalty with a known Hessian, and treats one target at a time.
    """
    traits = penalty.traits
    return traits.convex and not (traits.joint or traits.known_by_prox)


def trusted_leverage(rows: Array | int) -> Array:
    """Return the highest leverage at which the step is trusted, in a table of this many rows."""
    return namespace(rows).where(rows <= FEW_ROWS, _MAX_LEVERAGE_IN_FEW_ROWS, _MAX_LEVERAGE)


def check_size(size: int) -> None:
    """Raise a ValueError if the Hessian of `size` coefficients is too large to build."""
    if size > SQUARE_LIMIT:
        raise ValueError(
            f"{option('cv', 'loo')} would need the leverages of {size:,} coefficients, and the "
            f"limit is {SQUARE_LIMIT:,}. Use a number of folds."
        )
