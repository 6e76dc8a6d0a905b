"""Choose the route from the shape of the problem, and bring its answer back to the units of X.

lam has shape (lams, 1 or targets, 1), and a warm start (targets or classes, n + 1). Fits lie
along the axes (lam, target), but for theta: (lam, target or class, n + 1).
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
from jaxreg.solvers.memory import side_by_side
from jaxreg.solvers.path import solve_path
from jaxreg.solvers.scaling import for_solving, scaled
from jaxreg.solvers.unpenalized import Unpenalized, with_least_norm

# One target's fits, from its problem, its lams and any start.
TargetSolver = Callable[[ScaledProblem, Setting, Array, Array | None], Outcome]
# All the fits, in standardized coordinates, from the data, the number of rows, lam and any start.
Solver = Callable[[ScaledData, int, Array, Array | None], Outcome]


def is_wide(problem: Problem) -> bool:
    """Whether a ridge is solved in the span of the rows."""
    (m, n), on_one_device = problem.rows.shape, problem.rows.layout.mesh is None
    return n > 2 * m and on_one_device and (2 * m + 1) * problem.family.n_outputs <= SQUARE_LIMIT


def each_target(
    solver: TargetSolver,
    data: ScaledData,
    m: int,
    lam: Array,
    warm_start: Array | None,
    unpenalized: Unpenalized,
) -> Outcome:
    """The fits of all targets, which are ready for the cases that `unpenalized` names."""
    n, selects = data.penalty.size, data.penalty.traits.selects
    gram = data.family.quadratic and (is_narrow(m, n) if selects else n < SQUARE_LIMIT)
    data = for_solving(data, gram)
    setting = Setting(rows=m, fits=1, gram=gram, compiled=True, fallback=unpenalized.fallback)
    lams = jnp.broadcast_to(lam[..., 0], (len(lam), data.problems))

    def one(target: Array | int) -> Outcome:
        own = None if warm_start is None else warm_start.reshape(data.problems, -1)[target]
        problem = data.problem(target)
        found = solver(problem, setting, lams[:, target], own)
        if unpenalized.some_columns and not data.penalty.traits.ridge:
            return with_least_norm(data, problem, lams[:, target], found, unpenalized.some_columns)
        return found

    if data.problems == 1:
        return jax.tree.map(lambda a: a[:, None], one(0))
    first = data.problem()
    width = side_by_side(first, m, factored=first.size, lams=len(lam))
    found = map_in_chunks(one, jnp.arange(data.problems), width)
    return jax.tree.map(lambda a: a.swapaxes(0, 1), found)


def closed_or_iterated(
    data: ScaledData, m: int, lam: Array, warm_start: Array | None, unpenalized: Unpenalized
) -> Outcome:
    if data.family.quadratic and data.penalty.traits.ridge and data.penalty.size < SQUARE_LIMIT:
        return ridge.solve(for_solving(data, with_gram=True), lam, ridge.worth_mending(data, lam))
    return each_target(solve_path, data, m, lam, warm_start, unpenalized)


def _as_it_is(
    solver: Solver, data: ScaledData, m: int, lam: Array, warm_start: Array | None
) -> Outcome:
    scaling, penalty, lam = data.scaling, data.penalty, lam / data.scaling.weight
    found = solver(data, m, lam, None if warm_start is None else scaling.to_scaled(warm_start))
    theta, cost = found.theta.reshape(len(lam), len(data.null_intercept), -1), found.cost
    if penalty.traits.bounded:  # bounds may hold a constant column away from 0, at a price
        held = penalty.clip(0 * theta[..., 1:]) * ~scaling.live[1:]
        cost += penalty.value(held, lam).reshape(*cost.shape[:2], -1).sum(-1, keepdims=True)
    theta = optima.restored(theta, scaling, penalty, data.family.n_outputs)
    found = found._replace(theta=theta[:, : cost.shape[1]], cost=cost)
    if (joined := data.classes // data.family.n_outputs) > 1:  # as if each target were a fit
        found = jax.tree.map(lambda a: a.repeat(joined, 1), found._replace(cost=cost / joined))
    return found._replace(theta=theta)


def _under_ridge(
    solver: Solver, problem: Problem, data: ScaledData, lam: Array, warm_start: Array | None
) -> Outcome:
    """Where no penalty is in force, the L2 factors only say which optimum has the least norm."""
    rows, m, scaling = problem.rows, problem.rows.shape[0], data.scaling
    data = replace(data, penalty=least_norm(problem.penalty))
    if not is_wide(problem):
        return _as_it_is(solver, data, m, lam, warm_start)
    z = jnp.where(rows.weights[:, None] > 0, (rows.x - scaling.centre) * scaling.inv_scale[1:], 0)
    span = RowSpan.of(z, data.penalty.l2, scaling, data.eps)
    narrow = replace(problem, rows=rows._replace(x=span.x), penalty=PenaltyTerm(span.ridge))
    warm_start = None if warm_start is None else span.narrowed(warm_start)
    found = _as_it_is(solver, scaled(narrow, data.tolerances)[0], m, lam, warm_start)
    return found._replace(theta=span.expand(found.theta))


def optimum(
    problem: Problem,
    lam: Array,
    limits: Tolerances,
    warm_start: Array | None,
    unpenalized: Unpenalized,
    solver: Solver | None = None,
) -> Outcome:
    """Of many optima it gives the one of least norm, in the cases that `unpenalized` names."""
    solver = solver or partial(closed_or_iterated, unpenalized=unpenalized)
    (data, finite), penalty, m = scaled(problem, limits), problem.penalty, problem.rows.shape[0]
    lam = jnp.where(penalty.penalized.any(), lam, 0)
    if penalty.traits.ridge:
        found = _under_ridge(solver, problem, data, lam, warm_start)
    elif not unpenalized.all_columns:
        found = _as_it_is(solver, data, m, lam, warm_start)
    else:
        penalized = _as_it_is(solver, data, m, jnp.where(lam > 0, lam, lam.max() + 1), warm_start)

        def with_unpenalized() -> Outcome:
            zero = jnp.zeros((1, 1, 1), lam.dtype)
            return choose(lam == 0, _under_ridge(solver, problem, data, zero, None), penalized)

        found = when(lam == 0, with_unpenalized, penalized)
    short = optima.has_too_few_rows(penalty, data.scaling.live, lam, data.rows)
    code = optima.with_separation_shared(found.code, lam, penalty) if len(lam) > 1 else found.code
    code = optima.final_code(code, found.singular | short)
    return found._replace(code=jnp.where(finite, code, int(Status.INVALID_INPUT)))
