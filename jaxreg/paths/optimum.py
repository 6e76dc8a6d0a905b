"""`optimum`: from a `Regression` and some lams to the coefficients at each lam.

This is how the workflows fit a model (`workflows/spec.py`). It takes these steps:

1. Set apart the lams that are 0, whose fits depend on the penalty only for bounds and ties.
2. Reduce X to fewer columns where the data allow it (`Regression.reduced`).
3. Solve in standardized coordinates, by one of three methods:
   - a ridge for least squares from Z'Z, in closed form for all targets (`newton/ridge.py`);
   - a lasso for least squares from Z'Z, by its exact path (`homotopy.py`);
   - anything else by Newton's method (`driver.py`), one target at a time.
4. Look for separation, and for optima that are one of many (`ties.py`).
5. Return to the columns and the units of X.

`optimum` takes the user's lams. From step 3 on, they are divided by the total weight of the rows.
"""

from dataclasses import replace

import numpy as np

from jaxreg.linalg.arrays import SQUARE_LIMIT, scattered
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
    """Return the fits at lams of shape (count, 1 or targets), which may be in any order.

    `warm_start` is a rough theta for each lam, shaped like the result's. `held_at_zero` replaces
    `regression.held` where lam is 0, as a category then needs a base level.
    """
    # If no coefficient is penalized, every lam is the same as 0.
    lams = lams * regression.penalty.penalized.any()

    # Trial steps may overflow. A fit reports its troubles by its code, and not by NumPy's warnings.
    with np.errstate(all="ignore"):
        if lams.all():
            return _solve(regression, lams, warm_start)

        unpenalized = _for_lam_zero(regression, held_at_zero)
        if not lams.any():
            return _solve(unpenalized, lams, warm_start)

        # Some lams are 0. The largest lam stands in for those, and their fits are then replaced.
        fits = _solve(regression, np.where(lams > 0, lams, lams.max()), warm_start)
        at_zero = _solve(unpenalized, 0 * lams[:1], warm_start=None)
        for field, field_at_zero in zip(fits, at_zero, strict=True):
            # Transposing makes the mask broadcast against the leading axes, (lam, target).
            np.copyto(field.T, field_at_zero.T, where=(lams == 0).T)
        return fits


def _for_lam_zero(regression: Regression, held: np.ndarray | None) -> Regression:
    """Return the regression to solve at lam = 0.

    Its penalty is a ridge, which only decides which of many optima has the least norm. A penalty
    with bounds is kept, since those still apply.
    """
    if held is not None and not np.array_equal(held, regression.held):
        regression = replace(regression, held=held)

    penalty = regression.penalty
    if penalty.traits.bounded or (penalty.traits.ridge and penalty.penalized.any()):
        return regression

    # A ridge may work in the span of the rows. The rest of the plan must stay, as the data have
    # been placed and summed by it.
    tie_breaker = least_norm(penalty)
    shape = regression.plan.shape.under(tie_breaker)
    plan = replace(regression.plan, shape=shape, compress=make_plan(shape).compress)
    return replace(regression, penalty=tie_breaker, plan=plan)


def _solve(regression: Regression, lams: np.ndarray, warm_start: np.ndarray | None) -> Fits:
    """Return the fits at lams that are all positive, or all 0."""
    narrow, column_map = regression.reduced
    if column_map is not None and warm_start is not None:
        warm_start = np.asarray(column_map.narrowed(warm_start))

    scaled_lams = lams / regression.moments.weight
    if narrow.plan.gram and narrow.penalty.traits.ridge:
        fits = _ridge_in_closed_form(narrow, scaled_lams)
    else:
        fits = _solve_each_target(narrow, scaled_lams, warm_start)
    code = _final_codes(regression, narrow, lams, fits)

    theta = fits.theta.reshape(len(lams), -1, narrow.penalty.size + 1)
    theta = restored_in_place(narrow, theta)
    if column_map is not None:
        theta = np.asarray(column_map.expand(theta))

    # Targets that were solved as one problem all report its residual and its code.
    return Fits(
        theta=theta,
        residual=fits.residual[..., 0].repeat(narrow.targets_per_problem, 1),
        code=code.repeat(narrow.targets_per_problem, 1),
    )


def _final_codes(
    regression: Regression, narrow: Regression, lams: np.ndarray, fits: ScaledFits
) -> np.ndarray:
    """Return the codes of the fits to `narrow`, amended where there is no single optimum."""
    # The span of the rows hides any excess of columns, so those are counted in the original.
    counted = regression if regression.plan.compress else narrow
    too_few_rows = optima.has_too_few_rows(
        counted.penalty, counted.scaling.live, lams, regression.moments.n_rows
    )
    one_of_many = fits.singular[..., 0] | too_few_rows

    code = optima.with_separation_shared(fits.code[..., 0], lams, regression.penalty)
    return np.asarray(optima.final_code(code, one_of_many))


def restored_in_place(regression: Regression, theta: np.ndarray) -> np.ndarray:
    """Convert a standardized theta to the units of X and y, in place, and return it.

    theta has shape (lams, targets or classes, n + 1). This is `optima.to_user_units` on only the
    columns that can be nonzero, which are few on a wide lasso's path.
    """
    penalty = regression.penalty
    in_some_support = theta[..., 1:].any((0, 1))
    bounds_exclude_zero = penalty.clip(np.zeros(penalty.size)) != 0
    columns = np.flatnonzero(in_some_support | bounds_exclude_zero)
    entries = np.append(0, columns + 1)

    scaling = regression.scaling
    scaling = scaling._replace(centre=scaling.centre[columns], inv_scale=scaling.inv_scale[entries])
    theta[..., entries] = optima.to_user_units(
        theta[..., entries], scaling, penalty.take(columns), regression.family.n_outputs
    )
    return theta


def _ridge_in_closed_form(regression: Regression, lams: np.ndarray) -> ScaledFits:
    """Return the fits of all the targets at all the lams, from the normal equations."""
    data = regression.data()
    lam = lams[..., None]

    # A fit whose error is above the goal is refined by a pass over the rows. Digits beyond the
    # tolerance are never worth reading a stream again.
    streamed = regression.plan.streamed
    goal = data.tolerances.inner_tol if streamed else ridge.refinement_threshold(data, lam)

    fits = ScaledFits.of(ridge.solve(data, lam, goal))
    listener.get()(fits.code.size)
    return fits


def _solve_each_target(
    regression: Regression, lams: np.ndarray, warm_start: np.ndarray | None
) -> ScaledFits:
    """Return fits with the axes (lam, target), from a path for each target."""
    targets = regression.targets // regression.targets_per_problem
    lams = np.broadcast_to(lams, (len(lams), targets))
    if warm_start is not None:
        warm_start = np.asarray(regression.scaling.to_scaled(warm_start))
        warm_start = warm_start.reshape(len(warm_start), targets, -1)

    paths = []
    for target in range(targets):
        # A path needs distinct lams that fall, and `unique` sorts upwards.
        negated, position, rank = np.unique(
            -lams[:, target], return_index=True, return_inverse=True
        )
        falling = 0.0 - negated  # Unlike a minus sign, this never gives -0.0.
        start = None if warm_start is None else warm_start[position, target]
        fits = _solve_target(regression, target, falling, start)

        already_in_order = np.array_equal(rank, np.arange(len(rank)))
        paths.append(fits if already_in_order else fits.select(rank))

    if targets == 1:
        return paths[0]
    return ScaledFits._make(np.hstack(field) for field in zip(*paths, strict=True))


def _solve_target(
    regression: Regression, target: int, lams: np.ndarray, warm_start: np.ndarray | None
) -> ScaledFits:
    """Return one target's fits at falling lams, with theta of shape (lams, 1, entries)."""
    whole = regression.scaled(target)
    entries = regression.fitted_entries(lams)
    if not len(entries):
        return _all_zero_fits(len(lams), whole.size)

    problem = whole.restricted(entries)
    setting = regression.setting(lams)
    penalized = bool(lams.all())
    if setting.gram and regression.plan.shape.lasso and penalized:
        fits = _by_homotopy(problem, setting, lams)
    else:
        fits = _by_newton(
            problem, setting, lams, None if warm_start is None else warm_start[:, entries]
        )

    failed = fits.code[:, 0, 0] != Status.CONVERGED
    if setting.gram and failed.any():
        # Forming Z'Z squares the condition number, and so loses digits that the rows still hold.
        problem = regression.scaled(target, from_rows=True).restricted(entries)
        setting = setting._replace(gram=False)
        fits.put(failed, _by_newton(problem, setting, lams[failed], fits.theta[failed, 0]))

    # The iteration may miss separation if the Hessian is too large to factor, or a fit got stuck.
    may_have_missed = problem.size > SQUARE_LIMIT or (fits.code == Status.MAX_STEPS).any()
    if may_have_missed and penalized and _unpenalized_columns_separate(problem, setting):
        fits.code[:] = SEPARABLE

    if len(entries) < whole.size:
        fits = fits._replace(theta=np.asarray(scattered(fits.theta, entries, whole.size)))

    if setting.unpenalized and problem.penalty.traits.ridge and problem.size <= SQUARE_LIMIT:
        return fits  # A ridge's own factorization has already found the optimum of least norm.
    return ties.with_least_norm(lambda: regression.squares, whole, penalized, fits)


def _all_zero_fits(count: int, size: int) -> ScaledFits:
    """Return the fits of a problem in which every coefficient is held at 0."""
    fits = ScaledFits.blank(count, 1, size)
    fits.residual[:] = 0
    fits.code[:] = Status.CONVERGED
    return fits


def _unpenalized_columns_separate(problem: ScaledProblem, setting: Setting) -> bool:
    """Return whether a fit to the unpenalized columns alone has no optimum.

    The penalty keeps the other coefficients finite, so this small fit answers for the whole.
    """
    unpenalized = np.flatnonzero(~problem.penalty.penalized)
    if not problem.is_slope[unpenalized].any() or len(unpenalized) > SQUARE_LIMIT:
        return False
    if problem.family.shift_invariant:
        return False  # A loss of eta - y rises in both directions, so it has a minimum.

    small = problem.restricted(unpenalized)
    fit = solve_path(small, setting._replace(fits=1, unpenalized=True), np.zeros((1, 1)))
    if fit.code == SEPARABLE:
        return True

    # One long step may go so far along the ray that the rows' curvature is lost in rounding. The
    # fit then stalls without having seen the separation.
    return bool(fit.code == Status.MAX_STEPS and small.loss.saturates(fit.theta[0]))


def _by_homotopy(problem: ScaledProblem, setting: Setting, lams: np.ndarray) -> ScaledFits:
    """Return the lasso's exact path, refined by Newton's method where rounding has built up."""
    fits = homotopy.lasso_path(problem, lams)

    # The error bound is computed from Z'Z, so it cannot see the error of a Z'Z summed in float32.
    gram_is_rough = problem.eps > np.finfo(float).eps
    meets_goal = (fits.residual <= problem.goal)[:, 0, 0]
    in_doubt = ~meets_goal | gram_is_rough
    listener.get()(int(np.count_nonzero(~in_doubt)))

    if in_doubt.any():
        reached_every_lam = fits.residual.max() < np.inf
        start = fits.theta[in_doubt, 0] if reached_every_lam else None
        fits.put(in_doubt, _by_newton(problem, setting, lams[in_doubt], start))
    return fits


def _by_newton(
    problem: ScaledProblem, setting: Setting, lams: np.ndarray, warm_start: np.ndarray | None
) -> ScaledFits:
    """Return the fits at falling lams by Newton's method."""
    if warm_start is not None or problem.penalty.traits.convex:
        return solve_path(problem, setting, lams[:, None], warm_start)

    # A concave penalty has many local minima. The answer is defined as the one that is reached by
    # small steps down from lam_max, so it should not hinge on which other lams were asked for.
    fine_lams, wanted = _small_steps_from_lam_max(problem, lams)
    return solve_path(problem, setting, fine_lams[:, None]).select(wanted)


def _small_steps_from_lam_max(
    problem: ScaledProblem, lams: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a fine path from lam_max down through `lams`, and the ranks of `lams` on it."""
    top = max(float(lam_max(problem, problem.null)), lams[0])
    previous_lams = np.append(top, lams[:-1])

    steps_needed = np.log(lams / previous_lams) / np.log(LAM_STEP)
    step_counts = np.ceil(steps_needed).clip(1).astype(int)

    stretches = [
        np.geomspace(previous, lam, count + 1)[1:]
        for previous, lam, count in zip(previous_lams, lams, step_counts, strict=True)
    ]
    return np.concatenate(stretches), step_counts.cumsum() - 1
