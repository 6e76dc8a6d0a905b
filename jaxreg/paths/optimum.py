"""From data, a family and a penalty to the optimum at each lam, by the route of the plan."""

from dataclasses import replace

import numpy as np

from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.objective.penalties.concave import LAM_STEP
from jaxreg.objective.status import Status
from jaxreg.paths import homotopy, ties
from jaxreg.paths.driver import PathDriver
from jaxreg.paths.plan import make_plan
from jaxreg.paths.problem import Fits, ScaledProblem
from jaxreg.paths.progress import listener
from jaxreg.paths.regression import Regression
from jaxreg.paths.ridge import closed_form


def optimum(regression: Regression, lams: np.ndarray, guide: np.ndarray | None = None) -> Fits:
    """Fits for lams of shape (count, 1 or targets), in any order.

    theta has shape (count, targets or classes, n + 1), and the rest (count, targets). `guide` is
    a rough theta to start from.
    """
    penalty = regression.penalty
    lams = lams * penalty.penalized().any()
    with np.errstate(all="ignore"):
        if penalty.bounded or (lams.all() and not penalty.smooth):
            fits = _iterated(regression, lams, guide)
        elif penalty.smooth or not lams.any():
            fits = _smooth(_with_least_norm(regression), lams, guide)
        else:
            fits = _iterated(regression, np.where(lams > 0, lams, lams.max()), guide)
            free = _smooth(_with_least_norm(regression), 0 * lams[:1], None)
            for whole, part in zip(fits, free, strict=True):
                np.copyto(whole.T, part.T, where=(lams == 0).T)
    fits.theta[..., 0] *= regression.intercept
    return fits if penalty.bounded else _mark_too_few_rows(regression, lams, fits)


def _with_least_norm(regression: Regression) -> Regression:
    if regression.penalty.smooth and regression.penalty.penalized().any():
        return regression
    outline = regression.plan.outline.under(regression.penalty.least_norm())
    plan = replace(regression.plan, screen=False, compress=make_plan(outline).compress)
    plan = plan if regression.penalty.separable else replace(plan, outline=outline)
    return replace(regression, penalty=regression.penalty.least_norm(), plan=plan)


def _mark_too_few_rows(regression: Regression, lams: np.ndarray, fits: Fits) -> Fits:
    """Solvers that never factor the Hessian cannot see that there are more unknowns than rows."""
    varies, rows = regression.scaling.inv_scale[1:] > 0, regression.moments.n_rows
    if len(varies) >= rows:
        free = np.where(lams > 0, (varies & ~regression.penalty.penalized()).sum(), varies.sum())
        short = (free + regression.intercept > rows) & (free > 0)
        fits.code[short & (fits.code == Status.CONVERGED)] = Status.ILL_POSED
    return fits


def _smooth(regression: Regression, lams: np.ndarray, guide: np.ndarray | None) -> Fits:
    scaling, plan = regression.scaling, regression.plan
    if plan.compress:
        narrow, compression = regression.compressed
        fits = _smooth(narrow, lams, None)
        return fits._replace(theta=compression.expand(fits.theta, scaling))
    if not plan.gram:
        return _iterated(regression, lams, guide)
    ridge = np.asarray(regression.scaled_penalty.curvature(1.0))
    closed = closed_form(regression.gram, ridge, lams / scaling.weight, regression.eps)
    if closed is None:
        return _iterated(regression, lams, None, from_rows=True)
    fits = closed._replace(theta=np.asarray(scaling.to_original(closed.theta)))
    doubtful = np.asarray(~(fits.residual <= _enough(regression, lams)).all(1))
    listener.get()(fits.residual[~doubtful].size)
    if doubtful.any():
        start = fits.theta[doubtful] if fits.residual.max() < 1e-3 else None
        fits.mend(doubtful, _iterated(regression, lams[doubtful], start, from_rows=True))
    return fits


def _enough(regression: Regression, lams: np.ndarray) -> np.ndarray | float:
    """The residual at which an answer from X'X is not worth mending from the rows.

    With no penalty, users compare with exact least squares, so nearly all digits count. They
    never count enough to read a stream again.
    """
    inner_tol = regression.tolerances.inner_tol
    if regression.plan.streamed:
        return inner_tol
    wanted = np.where(lams > 0, max(1e-3 * inner_tol, 300 * regression.eps), 20 * regression.eps)
    return np.minimum(wanted, inner_tol)


def _iterated(
    regression: Regression, lams: np.ndarray, guide: np.ndarray | None, from_rows: bool = False
) -> Fits:
    """Each target's path, by the driver."""
    joined, n = regression.joined, regression.penalty.size
    classes, targets = regression.family.n_outputs * joined, regression.targets // joined
    lams = np.broadcast_to(lams / regression.moments.weight, (len(lams), targets))
    scaled_guide = None if guide is None else np.asarray(regression.scaling.to_scaled(guide))
    paths = []
    for target in range(targets):
        negated, first, back = np.unique(-lams[:, target], return_index=True, return_inverse=True)
        falling = np.array_equal(back, np.arange(len(lams)))
        own = slice(target * classes, (target + 1) * classes)
        start = None if scaled_guide is None else scaled_guide[first, own].reshape(len(negated), -1)
        fits = _path(regression, target, 0.0 - negated, start, from_rows)
        paths.append(fits if falling else fits.select(back))
    theta = paths[0].theta[:, None] if targets == 1 else np.stack([p.theta for p in paths], axis=1)
    return Fits(
        theta=restored(regression, theta.reshape(len(lams), -1, n + 1)),
        residual=np.stack([path.residual for path in paths], axis=1).repeat(joined, 1),
        code=np.stack([path.code for path in paths], axis=1).repeat(joined, 1),
    )


def _path(
    regression: Regression, target: int, lams: np.ndarray, guide: np.ndarray | None, from_rows: bool
) -> Fits:
    problem = regression.scaled(target, from_rows)
    if regression.penalty.selects and lams.all():
        problem.inv_scale.reshape(-1, regression.penalty.size + 1)[:, regression.mirrors] = 0
    if problem.plan.gram and problem.plan.outline.lasso and lams.all():
        fits = _by_homotopy(regression, problem, target, lams)
    elif guide is None and not problem.penalty.convex:
        fits = _from_lam_max(problem, lams)
    else:
        fits = PathDriver(problem, lams, guide).run()
    if problem.plan.gram and (fits.code.any() or regression.eps > np.finfo(float).eps):
        # X'X has lost digits that the rows still hold.
        return _path(regression, target, lams, fits.theta, from_rows=True)
    factored = regression.penalty.smooth and problem.size <= SQUARE_LIMIT
    if not factored and not (lams.all() and regression.penalty.penalized().all()):
        ties.mark_collinear(regression.squares, problem, lams, fits)
    if regression.penalty.selects and regression.eps > np.finfo(float).eps:
        _mark_lost_in_rounding(problem, lams, fits)
    return fits


def _mark_lost_in_rounding(problem: ScaledProblem, lams: np.ndarray, fits: Fits) -> None:
    """float32 can lose the L1 slope in the gradient's rounding, which no step would show."""
    rounding = problem.eps * (problem.unit + abs(fits.theta).sum(1))
    error = rounding / problem.penalty.leeway(fits.theta, lams[:, None], problem.rows)[:, 0]
    lost = (fits.code == Status.CONVERGED) & (error > problem.tolerances.tol)
    fits.code[lost], fits.residual[lost] = Status.MAX_STEPS, error[lost]


def _from_lam_max(problem: ScaledProblem, lams: np.ndarray) -> Fits:
    """The stationary points that small steps in lam lead to, with lams added in any wide gap."""
    edges = np.append(max(problem.lam_max(problem.null), lams[0]), lams)
    counts = np.ceil(np.log(edges[1:] / edges[:-1]) / np.log(LAM_STEP)).clip(1).astype(int)
    rungs = [np.geomspace(edges[at], lam, counts[at] + 1)[1:] for at, lam in enumerate(lams)]
    return PathDriver(problem, np.concatenate(rungs), None).run().select(counts.cumsum() - 1)


def _by_homotopy(
    regression: Regression, problem: ScaledProblem, target: int, lams: np.ndarray
) -> Fits:
    """The lasso from X'X. Newton's method mends the lams at which rounding has built up."""
    zz, zy, _ = map(np.asarray, regression.gram)
    fits = homotopy.lasso_path(problem, zz, zy[target], lams)
    doubtful = ~(fits.residual <= problem.goal)
    listener.get()(len(lams) - int(doubtful.sum()))
    if doubtful.any():
        start = fits.theta[doubtful] if fits.residual.max() < np.inf else None
        fits.mend(doubtful, PathDriver(problem, lams[doubtful], start).run())
    return fits


def restored(regression: Regression, theta: np.ndarray) -> np.ndarray:
    """Standardized coefficients in the units of X and y. Only the columns in use are touched."""
    scaling, penalty = regression.scaling, regression.penalty
    in_use = theta[..., 1:].any((0, 1)) | (penalty.clip(np.zeros(penalty.size)) != 0)
    used = np.flatnonzero(in_use)
    kept = np.append(0, used + 1)
    part, own = theta[..., kept] * scaling.inv_scale[kept] + 0.0, penalty.take(used)
    part[..., 1:] = own.clip(part[..., 1:])
    if regression.family.n_outputs > 1:
        ties.centre_classes(part[..., 1:], own)
    part[..., 0] += scaling.y_centre - np.einsum("...j,j", part[..., 1:], scaling.centre[used])
    if regression.family.n_outputs > 1:
        part[..., 0] -= part[..., 0].mean(1, keepdims=True)
    part[..., 0] *= regression.intercept
    theta[..., kept] = part
    return theta
