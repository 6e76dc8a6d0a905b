"""From data, a family and a penalty to the optimum at each lam, by the route of the plan."""

from dataclasses import replace

import numpy as np

from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.linalg.segments import scattered
from jaxreg.newton import optima, ridge
from jaxreg.newton.methods import Setting
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.starts import LAM_STEP, lam_max
from jaxreg.objective.penalties.elastic import least_norm
from jaxreg.objective.status import SEPARABLE, Status
from jaxreg.paths import homotopy, ties
from jaxreg.paths.driver import solve_path
from jaxreg.paths.fits import Fits, ScaledFits
from jaxreg.paths.plan import make_plan
from jaxreg.paths.progress import listener
from jaxreg.paths.regression import Regression


def optimum(
    regression: Regression,
    lams: np.ndarray,
    warm_start: np.ndarray | None = None,
    held_at_zero: np.ndarray | None = None,
) -> Fits:
    """Fits for lams of shape (count, 1 or targets), in any order.

    `warm_start` is a rough theta to start from. At lam 0 other columns may be held at 0.
    """
    lams = lams * regression.penalty.penalized.any()
    with np.errstate(all="ignore"):
        if lams.all():
            return _by_plan(regression, lams, warm_start)
        free = _unpenalized(regression, held_at_zero)
        if not lams.any():
            return _by_plan(free, lams, warm_start)
        fits = _by_plan(regression, np.where(lams > 0, lams, lams.max()), warm_start)
        for whole, part in zip(fits, _by_plan(free, 0 * lams[:1], None), strict=True):
            np.copyto(whole.T, part.T, where=(lams == 0).T)
        return fits


def _unpenalized(regression: Regression, held: np.ndarray | None) -> Regression:
    """With a ridge that only says which optimum has the least norm, unless there are bounds."""
    penalty, plan = regression.penalty, regression.plan
    if held is not None and not np.array_equal(held, regression.held):
        regression = replace(regression, held=held)
    if penalty.traits.bounded or (penalty.traits.ridge and penalty.penalized.any()):
        return regression
    shape = plan.shape.under(penalty := least_norm(penalty))
    plan = replace(plan, shape=shape, compress=make_plan(shape).compress)
    return replace(regression, penalty=penalty, plan=plan)


def _by_plan(regression: Regression, lams: np.ndarray, warm_start: np.ndarray | None) -> Fits:
    (narrow, span), moments = regression.reduced, regression.moments
    warm_start = (
        warm_start if span is None or warm_start is None else np.asarray(span.narrowed(warm_start))
    )
    solve = _closed_form if narrow.plan.gram and narrow.penalty.traits.ridge else _each_target
    found = solve(narrow, lams / moments.weight, warm_start)
    counted = regression if regression.plan.compress else narrow
    short = optima.has_too_few_rows(counted.penalty, counted.scaling.live, lams, moments.n_rows)
    code = optima.with_separation_shared(found.code[..., 0], lams, regression.penalty)
    code = np.asarray(optima.final_code(code, found.singular[..., 0] | short))
    theta = restored_in_place(narrow, found.theta.reshape(len(lams), -1, narrow.penalty.size + 1))
    theta = theta if span is None else np.asarray(span.expand(theta))
    return Fits(theta, *(a.repeat(narrow.joined, 1) for a in (found.residual[..., 0], code)))


def _closed_form(regression: Regression, lams: np.ndarray, _: np.ndarray | None) -> ScaledFits:
    """Its last digits are never worth reading a stream again."""
    data, lam = regression.data(), lams[..., None]
    goal = data.tolerances.inner_tol if regression.plan.streamed else ridge.worth_mending(data, lam)
    found = ScaledFits.of(ridge.solve(data, lam, goal))
    listener.get()(found.code.size)
    return found


def _each_target(
    regression: Regression, lams: np.ndarray, warm_start: np.ndarray | None
) -> ScaledFits:
    targets, paths = regression.targets // regression.joined, []
    lams = np.broadcast_to(lams, (len(lams), targets))
    if warm_start is not None:
        warm_start = np.asarray(regression.scaling.to_scaled(warm_start)).reshape(
            len(warm_start), targets, -1
        )
    for target in range(targets):
        negated, first, back = np.unique(-lams[:, target], return_index=True, return_inverse=True)
        start = None if warm_start is None else warm_start[first, target]
        found = _one_target(regression, target, 0.0 - negated, start)
        in_order = np.array_equal(back, np.arange(len(back)))
        paths.append(found if in_order else found.select(back))
    return paths[0] if targets == 1 else ScaledFits._make(map(np.hstack, zip(*paths, strict=True)))


def _one_target(
    regression: Regression, target: int, lams: np.ndarray, warm_start: np.ndarray | None
) -> ScaledFits:
    """For falling lams."""
    whole, entries = regression.scaled(target), regression.free_entries(lams)
    if not len(entries):
        nothing = ScaledFits.blank(len(lams), 1, whole.size)
        nothing.residual[:], nothing.code[:] = 0, Status.CONVERGED
        return nothing
    problem, setting = whole.restricted(entries), regression.setting(lams)
    if setting.gram and regression.plan.shape.lasso and lams.all():
        found = _by_homotopy(problem, setting, lams)
    else:
        found = _by_newton(
            problem, setting, lams, None if warm_start is None else warm_start[:, entries]
        )
    if setting.gram and (failed := found.code[:, 0, 0] != Status.CONVERGED).any():
        # X'X has lost digits that the rows still hold.
        problem = regression.scaled(target, from_rows=True).restricted(entries)
        setting, start = setting._replace(gram=False), found.theta[failed, 0]
        found.put(failed, _by_newton(problem, setting, lams[failed], start))
    in_doubt = problem.size > SQUARE_LIMIT or (found.code == Status.MAX_STEPS).any()
    if in_doubt and lams.all() and _is_separable(problem, setting):
        found.code[:] = SEPARABLE
    if len(entries) < whole.size:
        found = found._replace(theta=np.asarray(scattered(found.theta, entries, whole.size)))
    if setting.unpenalized and problem.penalty.traits.ridge and problem.size <= SQUARE_LIMIT:
        return found  # its factorization has seen to any ties
    return ties.with_least_norm(lambda: regression.squares, whole, bool(lams.all()), found)


def _is_separable(problem: ScaledProblem, setting: Setting) -> bool:
    """Only the unpenalized columns can separate, so a small fit to them alone tells."""
    free = np.flatnonzero(~problem.penalty.penalized)
    if (
        not problem.is_slope[free].any()
        or len(free) > SQUARE_LIMIT
        or problem.family.shift_invariant
    ):
        return False
    part = problem.restricted(free)
    found = solve_path(part, setting._replace(fits=1, unpenalized=True), np.zeros((1, 1)))
    # One long step may leap past the ray, to where all is lost in rounding.
    leapt = found.code == Status.MAX_STEPS and part.loss.saturates(found.theta[0])
    return bool(found.code == SEPARABLE or leapt)


def _by_homotopy(problem: ScaledProblem, setting: Setting, lams: np.ndarray) -> ScaledFits:
    """Newton's method mends the lams at which rounding has built up."""
    found = homotopy.lasso_path(problem, lams)
    doubtful = ~(found.residual <= problem.goal)[:, 0, 0] | (problem.eps > np.finfo(float).eps)
    listener.get()(int(np.count_nonzero(~doubtful)))
    if doubtful.any():
        start = found.theta[doubtful, 0] if found.residual.max() < np.inf else None
        found.put(doubtful, _by_newton(problem, setting, lams[doubtful], start))
    return found


def _by_newton(
    problem: ScaledProblem, setting: Setting, lams: np.ndarray, warm_start: np.ndarray | None
) -> ScaledFits:
    if warm_start is not None or problem.penalty.traits.convex:
        return solve_path(problem, setting, lams[:, None], warm_start)
    steps, wanted = _from_lam_max(problem, lams)
    return solve_path(problem, setting, steps[:, None]).select(wanted)


def _from_lam_max(problem: ScaledProblem, lams: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Small steps from lam_max, which define a concave penalty's answer, and where `lams` are."""
    edges = np.append(max(float(lam_max(problem, problem.null)), lams[0]), lams)
    counts = np.ceil(np.log(edges[1:] / edges[:-1]) / np.log(LAM_STEP)).clip(1).astype(int)
    steps = [np.geomspace(edges[at], lam, counts[at] + 1)[1:] for at, lam in enumerate(lams)]
    return np.concatenate(steps), counts.cumsum() - 1


def restored_in_place(regression: Regression, theta: np.ndarray) -> np.ndarray:
    """As `optima.restored`. Only the columns in use are touched."""
    scaling, penalty = regression.scaling, regression.penalty
    used = np.flatnonzero(theta[..., 1:].any((0, 1)) | (penalty.clip(np.zeros(penalty.size)) != 0))
    kept = np.append(0, used + 1)
    scaling = scaling._replace(centre=scaling.centre[used], inv_scale=scaling.inv_scale[kept])
    classes = regression.family.n_outputs
    theta[..., kept] = optima.restored(theta[..., kept], scaling, penalty.take(used), classes)
    return theta
