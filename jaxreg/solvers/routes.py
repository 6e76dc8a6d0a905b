"""Choose a method for the problem, and bring its answer back to the units of X.

`optimum` is the way in for `solve`, `sweep`, `normal_equation` and descent by Newton steps. It
standardizes the problem (`scaling.py`), and then decides two things from shapes and types alone:

1. A ridge with far more columns than rows is reduced to an equivalent problem in the span of the
   rows (`newton/row_span.py`).
2. Least squares with a ridge is solved in closed form (`newton/ridge.py`), if Z'Z is small enough
   to factor. Everything else goes to Newton's method, with a separate path for each target
   (`path.py`).

Shapes:

    lam              (lams, 1 or targets, 1)
    a warm start     (targets or classes, n + 1)
    Outcome.theta    (lams, targets or classes, n + 1)
    its other fields (lams, targets, 1)
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from jaxreg.linalg.arrays import SQUARE_LIMIT, Array
from jaxreg.linalg.batching import map_in_chunks
from jaxreg.linalg.loops import choose, when
from jaxreg.newton import optima, ridge
from jaxreg.newton.methods import Setting
from jaxreg.newton.problem import ScaledData, ScaledProblem
from jaxreg.newton.row_span import RowSpan
from jaxreg.newton.state import Outcome
from jaxreg.objective.penalties.elastic import PenaltyTerm, least_norm
from jaxreg.objective.problem import Problem
from jaxreg.objective.status import Status, Tolerances
from jaxreg.solvers.driver import is_narrow
from jaxreg.solvers.memory import problems_at_once
from jaxreg.solvers.path import solve_path
from jaxreg.solvers.scaling import for_solving, scaled
from jaxreg.solvers.unpenalized import Unpenalized, with_least_norm

# Both kinds of solver work in standardized coordinates, with lam divided by the total weight.
# solver(data, number of rows, lam, warm start) returns the fits of all the targets.
Solver = Callable[[ScaledData, int, Array, Array | None], Outcome]
# solver(problem, setting, lams, warm start) returns the fits of one target.
TargetSolver = Callable[[ScaledProblem, Setting, Array, Array | None], Outcome]


def is_valid_lam(lam: Array) -> Array:
    """Return a mask of the lams that are finite and not negative."""
    return (lam >= 0) & (lam < jnp.inf)


def is_wide(problem: Problem) -> bool:
    """Return whether a ridge on this problem would be solved in the span of the rows.

    The reduced problem has 2 m columns and the intercept. It must be smaller than the original, and
    small enough to factor.
    """
    m, n = problem.rows.shape
    on_one_device = problem.rows.layout.mesh is None
    reduced_size = (2 * m + 1) * problem.family.n_outputs
    return n > 2 * m and on_one_device and reduced_size <= SQUARE_LIMIT


def optimum(
    problem: Problem,
    lam: Array,
    tolerances: Tolerances,
    warm_start: Array | None,
    unpenalized: Unpenalized,
    solver: Solver | None = None,
) -> Outcome:
    """Return the fits at all the lams, in the units of X.

    Where there are many optima, the fit is the one of least norm, in the cases that `unpenalized`
    provides for. A `solver` replaces the usual choice between the closed form and Newton's method.
    """
    if solver is None:
        solver = partial(_default_solver, unpenalized=unpenalized)
    data, is_finite = scaled(problem, tolerances)
    penalty = problem.penalty

    # If all the penalty's factors are 0, every lam means the same as lam = 0.
    lam = jnp.where(penalty.penalized.any(), lam, 0)

    if penalty.traits.ridge:
        fits = _solve_as_ridge(solver, problem, data, lam, warm_start)
    elif unpenalized.lam_may_be_zero:
        fits = _solve_with_zero_lams(solver, problem, data, lam, warm_start)
    else:
        fits = _solve_and_unscale(solver, data, problem.rows.shape[0], lam, warm_start)

    underdetermined = optima.has_too_few_rows(penalty, data.scaling.live, lam, data.rows)
    code = fits.code
    if len(lam) > 1:
        code = optima.with_separation_shared(code, lam, penalty)
    code = optima.final_code(code, fits.singular | underdetermined)
    return fits._replace(code=jnp.where(is_finite, code, int(Status.INVALID_INPUT)))


def _solve_with_zero_lams(
    solver: Solver, problem: Problem, data: ScaledData, lam: Array, warm_start: Array | None
) -> Outcome:
    """Return the fits under a penalty that is not a ridge, where some of the lams may be 0.

    At lam = 0 the kind of penalty does not matter. Those fits go to the ridge's route, which can
    deal with collinear columns and with more columns than rows.
    """
    # Shapes are fixed, so the zeros cannot be left out. A lam above all the others stands in for
    # them, since a larger lam is quicker to solve.
    positive_lam = jnp.where(lam > 0, lam, lam.max() + 1)
    penalized = _solve_and_unscale(solver, data, problem.rows.shape[0], positive_lam, warm_start)

    def with_unpenalized_fits() -> Outcome:
        zero = jnp.zeros((1, 1, 1), lam.dtype)
        return choose(
            lam == 0, _solve_as_ridge(solver, problem, data, zero, warm_start=None), penalized
        )

    return when(lam == 0, with_unpenalized_fits, penalized)


def _solve_as_ridge(
    solver: Solver, problem: Problem, data: ScaledData, lam: Array, warm_start: Array | None
) -> Outcome:
    """Return the fits under a ridge. At lam = 0 its factors only define the norm to minimize."""
    data = replace(data, penalty=least_norm(problem.penalty))
    if is_wide(problem):
        return _solve_in_row_span(solver, problem, data, lam, warm_start)
    return _solve_and_unscale(solver, data, problem.rows.shape[0], lam, warm_start)


def _solve_in_row_span(
    solver: Solver, problem: Problem, data: ScaledData, lam: Array, warm_start: Array | None
) -> Outcome:
    """Return the fits of a wide ridge, by solving an equivalent problem with 2 m columns."""
    rows = problem.rows
    scaling = data.scaling

    # A row of weight 0 may hold NaN, and must not enter the span.
    has_weight = rows.weights[:, None] > 0
    z = jnp.where(has_weight, (rows.x - scaling.centre) * scaling.inv_scale[1:], 0)
    span = RowSpan.of(z, data.penalty.l2, scaling, data.eps)

    reduced = replace(problem, rows=rows._replace(x=span.x), penalty=PenaltyTerm(span.ridge))
    reduced_start = None if warm_start is None else span.narrowed(warm_start)
    reduced_data, _ = scaled(reduced, data.tolerances)

    fits = _solve_and_unscale(solver, reduced_data, rows.shape[0], lam, reduced_start)
    return fits._replace(theta=span.expand(fits.theta))


def _solve_and_unscale(
    solver: Solver, data: ScaledData, m: int, lam: Array, warm_start: Array | None
) -> Outcome:
    """Run the solver in standardized coordinates, and return its fits in the units of X."""
    scaling = data.scaling
    penalty = data.penalty
    lam = lam / scaling.weight

    scaled_start = None if warm_start is None else scaling.to_scaled(warm_start)
    fits = solver(data, m, lam, scaled_start)

    # The solver lays a fit's classes end to end. Here each gets a row of its own.
    outputs = len(data.null_intercept)
    theta = fits.theta.reshape(len(lam), outputs, -1)

    cost = fits.cost
    if penalty.traits.bounded:
        # The solver ignores constant columns, but a bound may hold the coefficient of one away
        # from 0. Its penalty is then part of J.
        held_by_bounds = penalty.clip(0 * theta[..., 1:]) * ~scaling.live[1:]
        extra_cost = penalty.value(held_by_bounds, lam)
        cost += extra_cost.reshape(*cost.shape[:2], -1).sum(-1, keepdims=True)

    theta = optima.to_user_units(theta, scaling, penalty, data.family.n_outputs)

    # The `tree.map` below repeats every field, theta included. So until the return, theta is cut to
    # one row for each fit, as the other fields have.
    fits = fits._replace(theta=theta[:, : cost.shape[1]], cost=cost)
    joined_targets = data.classes // data.family.n_outputs
    if joined_targets > 1:
        # A joint penalty made one fit of all the targets. Each gets a copy, and a share of J.
        fits = fits._replace(cost=cost / joined_targets)
        fits = jax.tree.map(lambda field: field.repeat(joined_targets, axis=1), fits)
    return fits._replace(theta=theta)


def _default_solver(
    data: ScaledData, m: int, lam: Array, warm_start: Array | None, unpenalized: Unpenalized
) -> Outcome:
    """Solve in closed form where that is possible, and otherwise by Newton's method."""
    is_linear_ridge = data.family.quadratic and data.penalty.traits.ridge
    if is_linear_ridge and data.penalty.size < SQUARE_LIMIT:
        with_gram = for_solving(data, with_gram=True)
        refine_above = ridge.refinement_threshold(data, lam)
        return ridge.solve(with_gram, lam, refine_above)
    return solve_each_target(solve_path, data, m, lam, warm_start, unpenalized)


def solve_each_target(
    solver: TargetSolver,
    data: ScaledData,
    m: int,
    lam: Array,
    warm_start: Array | None,
    unpenalized: Unpenalized,
) -> Outcome:
    """Run a solver of one target on all of them. The fits have the leading axes (lams, targets)."""
    with_gram = _uses_gram(data, m)
    data = for_solving(data, with_gram)
    setting = Setting(rows=m, fits=1, gram=with_gram, compiled=True, fallback=unpenalized.fallback)
    lams = jnp.broadcast_to(lam[..., 0], (len(lam), data.problems))

    def solve_target(target: Array | int) -> Outcome:
        start = None if warm_start is None else warm_start.reshape(data.problems, -1)[target]
        problem = data.problem(target)
        fits = solver(problem, setting, lams[:, target], start)

        if unpenalized.max_free_columns and not data.penalty.traits.ridge:
            fits = with_least_norm(
                data, problem, lams[:, target], fits, unpenalized.max_free_columns
            )
        return fits

    if data.problems == 1:
        return jax.tree.map(lambda field: field[:, None], solve_target(0))

    first_problem = data.problem()
    width = problems_at_once(first_problem, m, hessian_size=first_problem.size, lams=len(lam))
    fits_by_target = map_in_chunks(solve_target, jnp.arange(data.problems), width)
    return jax.tree.map(lambda field: field.swapaxes(0, 1), fits_by_target)


def _uses_gram(data: ScaledData, m: int) -> bool:
    """Return whether Newton's method should work from Z'Z, and not from the m rows."""
    if not data.family.quadratic:
        return False

    n = data.penalty.size
    if data.penalty.traits.selects:
        # A wide lasso uses few of its columns, so most of Z'Z would be wasted.
        return is_narrow(m, n)
    return n < SQUARE_LIMIT
