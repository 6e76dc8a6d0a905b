"""How many fits may run at once, so that their temporary arrays stay within a budget.

A plain `vmap` gives each of its elements a copy of every temporary, which can exhaust the memory.
So the solvers split a batch into chunks that run in turn (`linalg/batching.py`). The functions here
estimate how many floats one fit holds, and `room_for` converts that to the width of a chunk, which
is the number of fits in it.
"""

from collections.abc import Callable

from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.linalg.programs import on_cpu, room_for
from jaxreg.newton.problem import ScaledProblem
from jaxreg.objective.problem import Problem

# A fit, or its derivative, holds about this many arrays of the size of its Hessian.
HESSIAN_SIZED_ARRAYS = 8

# A fit that cannot share X with the others holds about this many arrays of its size.
_X_SIZED_ARRAYS = 3

# A fit holds about this many arrays of the size of eta, and as many of the size of theta.
_ETA_SIZED_ARRAYS = 6

# On a CPU, batching helps small fits only. A fit runs alone if it holds more than _MAX_CPU_NUMBERS,
# and either has its own X or factors a matrix of more than _MAX_CPU_COEFFICIENTS. The exact values
# are a tuning choice.
_MAX_CPU_NUMBERS = 2**15
_MAX_CPU_COEFFICIENTS = 128


def fits_at_once(
    problem: Problem, lams: int = 1, factorizes: bool = True
) -> Callable[[Problem], int]:
    """Return a function that says how many elements of a caller's `vmap` may run at once.

    That function is given the problem with a bool in place of each array, which is True if the
    `vmap` maps over that array. Each element solves `lams` lams. `factorizes` says whether the work
    builds and factors a Hessian.
    """
    m, n = problem.rows.shape
    outputs = problem.rows.y.shape[1]
    classes = problem.family.n_outputs
    dtype = problem.dtype

    # A wide problem is reduced to about 2 m columns, and no matrix is larger than SQUARE_LIMIT.
    columns = min(n, 2 * m) + 1
    hessian_size = min(columns, SQUARE_LIMIT // classes) * classes

    private_numbers = _ETA_SIZED_ARRAYS * (m + n) * outputs * lams
    if factorizes:
        private_numbers += _hessians_held(problem, lams) * HESSIAN_SIZED_ARRAYS * hessian_size**2

    # Unless X is wide, fits of least squares share all their work on X. Other families need a
    # weighted copy of X for each Hessian. An accelerator builds only a few of those at a time
    # (`hessians_at_once`), so there X still counts as shared.
    can_share_x = not factorizes or (n <= m and (problem.family.quadratic or not on_cpu()))

    def width(is_mapped: Problem) -> int:
        numbers = private_numbers
        if not can_share_x or is_mapped.rows.x or is_mapped.rows.weights:
            numbers += _X_SIZED_ARRAYS * m * n * classes

        has_large_private_work = hessian_size > _MAX_CPU_COEFFICIENTS or is_mapped.rows.x
        if on_cpu() and factorizes and has_large_private_work and numbers > _MAX_CPU_NUMBERS:
            return 1
        return room_for(numbers, dtype)

    return width


def _hessians_held(problem: Problem, lams: int) -> int:
    """Return how many Hessians one call holds at a time, over all its lams and targets."""
    # A CPU solves the targets in turn, and one factorization serves all the fits of a linear ridge.
    if on_cpu() or (problem.family.quadratic and problem.penalty.traits.ridge):
        return 1
    return lams * problem.rows.y.shape[1] // problem.family.n_outputs


def problems_at_once(problem: ScaledProblem, m: int, hessian_size: int, lams: int = 1) -> int:
    """Return how many problems like this one, with m rows, the solver should map over at once.

    Each is solved at `lams` lams, and each fit factors a matrix of `hessian_size` coefficients.

    An accelerator waits for the host at each turn of a loop, so the problems should share their
    turns. A CPU gains more by letting each problem stop as soon as it has converged.
    """
    if on_cpu():
        return 1

    matrix_numbers = HESSIAN_SIZED_ARRAYS * min(hessian_size, SQUARE_LIMIT) ** 2
    vector_numbers = _ETA_SIZED_ARRAYS * (m * problem.loss.classes + problem.size)
    return room_for(lams * (matrix_numbers + vector_numbers), problem.null.dtype)


def hessians_at_once(problem: ScaledProblem, m: int) -> int | None:
    """Return how many Hessians a `vmap` may build at once. Each needs a weighted copy of X.

    On a CPU this is None, for no limit, since `fits_at_once` has left room for them all.
    """
    if on_cpu():
        return None
    return room_for(_X_SIZED_ARRAYS * m * problem.size, problem.null.dtype)
