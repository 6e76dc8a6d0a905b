"""How many fits may run at once: those of a caller's `vmap`, and targets and lams on a card."""

from collections.abc import Callable

from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.linalg.programs import on_cpu, room_for
from jaxreg.newton.problem import ScaledProblem
from jaxreg.objective.problem import Problem

# A fit holds about so many arrays of each size: that of X, of its Hessian, and of eta.
_COPIES_OF_X, _SQUARES, _PREDICTORS = 3, 8, 6
# On a CPU, a fit with so many numbers gains nothing from company, if it has its own X or its own
# factorization of more than so many coefficients.
_FILLS_A_CPU, _LARGE = 2**15, 128


def fits_at_once(problem: Problem, lams: int = 1, factors: bool = True) -> Callable[[Problem], int]:
    """As a function of which arrays differ from fit to fit.

    Least squares shares all its work on X unless the weights differ. Other families weigh the rows
    anew for each fit's Hessian, in work that `factors` one. On a card that work takes turns of its
    own, so the fits still share their other passes over X.
    """
    (m, n), outputs, classes = problem.rows.shape, problem.rows.y.shape[1], problem.family.n_outputs
    size, dtype = min(min(n, 2 * m) + 1, SQUARE_LIMIT // classes) * classes, problem.dtype
    one_factor = on_cpu() or (problem.family.quadratic and problem.penalty.traits.ridge)
    squares = 1 if one_factor else lams * outputs // classes
    small = factors * squares * _SQUARES * size**2 + _PREDICTORS * (m + n) * outputs * lams
    can_share = not factors or (n <= m and (problem.family.quadratic or not on_cpu()))

    def width(mapped: Problem) -> int:
        shared = can_share and not any((mapped.rows.x, mapped.rows.weights))
        numbers = small + (0 if shared else _COPIES_OF_X * m * n * classes)
        alone = on_cpu() and factors and (size > _LARGE or mapped.rows.x) and numbers > _FILLS_A_CPU
        return 1 if alone else room_for(numbers, dtype)

    return width


def side_by_side(problem: ScaledProblem, m: int, factored: int, lams: int = 1) -> int:
    """How many such problems to solve under one `vmap`, each at so many lams.

    Each fit has a matrix of so many `factored` coefficients.

    A card waits for the host at each turn of a loop, so the problems should share their turns. A
    CPU gains more by letting each one stop as soon as it is done.
    """
    if on_cpu():
        return 1
    size = min(factored, SQUARE_LIMIT)
    one_fit = _SQUARES * size**2 + _PREDICTORS * (m * problem.loss.classes + problem.size)
    return room_for(lams * one_fit, problem.null.dtype)


def hessians_at_once(problem: ScaledProblem, m: int) -> int | None:
    """Each weighs its own copy of the rows. On a CPU, `fits_at_once` has left room for them all."""
    return None if on_cpu() else room_for(_COPIES_OF_X * m * problem.size, problem.null.dtype)
