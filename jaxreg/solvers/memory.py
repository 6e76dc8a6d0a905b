"""How many fits of a caller's `vmap` may run at once."""

from collections.abc import Callable

from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.linalg.programs import on_cpu, room_for
from jaxreg.objective.problem import Problem

# A fit holds about so many arrays of each size: that of X, of its Hessian, and of eta.
_COPIES_OF_X, _SQUARES, _PREDICTORS = 3, 8, 6
# On a CPU, a fit with so many numbers gains nothing from company, if it has its own X or its own
# factorization of more than so many coefficients.
_FILLS_A_CPU, _LARGE = 2**15, 128


def fits_at_once(problem: Problem, lams: int = 1, factors: bool = True) -> Callable[[Problem], int]:
    """As a function of which arrays differ from fit to fit.

    Least squares shares all its work on X unless the weights differ. Other families weigh the rows
    anew for each fit's Hessian, in work that `factors` one.
    """
    (m, n), outputs, classes = problem.rows.shape, problem.rows.y.shape[1], problem.family.n_outputs
    size, dtype = min(min(n, 2 * m) + 1, SQUARE_LIMIT // classes) * classes, problem.dtype
    small = factors * _SQUARES * size**2 + _PREDICTORS * (m + n) * outputs * lams
    can_share = not factors or (problem.family.quadratic and n <= m)

    def width(mapped: Problem) -> int:
        shared = can_share and not any((mapped.rows.x, mapped.rows.weights))
        numbers = small + (0 if shared else _COPIES_OF_X * m * n * classes)
        alone = on_cpu() and factors and (size > _LARGE or mapped.rows.x) and numbers > _FILLS_A_CPU
        return 1 if alone else room_for(numbers, dtype)

    return width
