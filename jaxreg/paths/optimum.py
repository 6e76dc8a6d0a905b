"""From data, a family and a penalty to the optimum at each lam, by the route of the plan."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxreg.design.host import HostDesign
from jaxreg.design.moments import Moments
from jaxreg.design.protocol import Design
from jaxreg.design.standardization import Gram, Standardization
from jaxreg.objective.families import BaseFamily, Gaussian
from jaxreg.objective.penalties import BoundPenalty
from jaxreg.objective.status import Status, Tolerances
from jaxreg.paths import homotopy, ties
from jaxreg.paths.block_sums import Response
from jaxreg.paths.driver import PathDriver
from jaxreg.paths.losses import GramLoss, Loss, RowLoss
from jaxreg.paths.plan import Plan, make_plan
from jaxreg.paths.problem import Fits, ScaledProblem
from jaxreg.paths.progress import listener
from jaxreg.paths.ridge import closed_form
from jaxreg.paths.wide import Compression


@dataclass(frozen=True, kw_only=True)
class Regression:
    """A problem with valid values, in the units of X and y."""

    design: Callable[[], Design]  # called only if the rows are needed
    on_host: Callable[[], HostDesign]  # the same rows, for a plan that compresses them
    moments: Moments
    family: BaseFamily
    penalty: BoundPenalty  # of the n slopes
    intercept: bool
    eps: float
    tolerances: Tolerances
    certified: bool
    plan: Plan

    @property
    def targets(self) -> int:
        return (len(self.moments.pivot) - self.penalty.size) // self.family.n_outputs

    @cached_property
    def scaling(self) -> Standardization:
        n, centre_y = self.penalty.size, self.family.shift_invariant
        return Standardization.of(self.moments, n, self.intercept, centre_y)

    @cached_property
    def scaled_penalty(self) -> BoundPenalty:
        return self.penalty.with_intercept().rescaled(self.scaling.inv_scale)

    @cached_property
    def gram(self) -> Gram:
        return self.scaling.gram(self.moments)

    @cached_property
    def scaled_design(self) -> Design:
        return self.design().standardized(self.scaling)

    def scaled(self, target: int = 0, from_rows: bool = False) -> ScaledProblem:
        """One target's problem in standardized coordinates."""
        family, scaling, n = self.family, self.scaling, self.penalty.size
        classes, spread = family.n_outputs, scaling.y_spread[target]
        loss: Loss
        if self.plan.gram and not from_rows:
            zz, zy, yy = map(np.asarray, self.gram)
            loss = GramLoss(zz=zz, zy=zy[target], yy=yy[target])
        else:
            loss = RowLoss.of(self.scaled_design, Response(family, target, float(spread)), n)
        null = np.zeros((classes, n + 1))
        if self.intercept and not family.shift_invariant:
            offset = self.moments.offset / self.moments.weight
            start = family.null_intercept(self.moments.mean[n:], offset)
            null[:, 0] = start if classes > 1 else start[target]
        penalty = self.scaled_penalty.tiled(classes)
        return ScaledProblem(
            loss=loss,
            family=family,
            penalty=penalty,
            null=np.asarray(penalty.clip(null.ravel())),
            columns=np.tile(np.arange(n + 1), classes),
            inv_scale=np.tile(scaling.inv_scale, classes),
            unit=float(family.unit(spread)),
            eps=self.eps,
            rows=int(self.moments.n_rows),
            tolerances=self.tolerances,
            certified=self.certified,
            plan=replace(self.plan, gram=False) if from_rows else self.plan,
        )

    @cached_property
    def squares(self) -> ScaledProblem:
        """Least squares on the same columns, which shows how they depend on one another."""
        twin = replace(self, family=Gaussian())
        vars(twin).update(scaling=self.scaling)
        if self.plan.gram:
            vars(twin).update(gram=self.gram)
        else:
            vars(twin).update(scaled_design=self.scaled_design)
        return twin.scaled()

    @cached_property
    def mirrors(self) -> np.ndarray:
        n, scaling = self.penalty.size, self.scaling
        square = self.moments.variance[:n] + (self.moments.mean[:n] - scaling.centre) ** 2
        return ties.mirror_columns(self.squares, np.append(0, square**0.5) * scaling.inv_scale)

    def compressed(self) -> tuple["Regression", Compression]:
        """The same fitted values from few columns. Only rows with weight are kept."""
        design = self.on_host()
        used, scaling = np.flatnonzero(design.weights), self.scaling
        zt = design.X.rows(used).scaled(scaling.centre, scaling.inv_scale).explicit().T
        ridge = np.asarray(self.scaled_penalty.curvature(1.0))
        compression = Compression.of(zt[1:].astype(float), ridge[1:], np.asarray(scaling.inv_scale[1:]), self.eps)
        offset = None if design.offset is None else design.offset[used]
        x = compression.x.astype(design.y.dtype, copy=False)
        narrow = HostDesign.of(x, design.y[used], design.weights[used], offset)
        outline = replace(
            self.plan.outline, rows=len(used), columns=x.shape[1], stored=None, accelerator=False
        )
        plan = make_plan(replace(outline, given_on_device=False))
        regression = replace(
            self,
            design=lambda: narrow,
            on_host=lambda: narrow,
            moments=narrow.moments(plan.gram),
            penalty=BoundPenalty(compression.ridge),
            plan=plan,
        )
        return regression, compression


def optimum(regression: Regression, lams: np.ndarray, guide: np.ndarray | None = None) -> Fits:
    """Fits for lams of shape (count, 1 or targets), in any order.

    theta has shape (count, targets or classes, n + 1), and the rest (count, targets). `guide` is
    a rough theta to start from.
    """
    penalty = regression.penalty
    lams = lams * penalty.penalized().any()
    with np.errstate(all="ignore"):
        if penalty.bounded or (lams.all() and penalty.selects):
            fits = _iterated(regression, lams, guide)
        elif penalty.smooth or not lams.any():
            fits = _smooth(_with_least_norm(regression), lams, guide)
        else:
            fits = _iterated(regression, np.where(lams > 0, lams, lams.max()), guide)
            free = _smooth(_with_least_norm(regression), 0 * lams[:1], None)
            for whole, part in zip(fits, free, strict=True):
                np.copyto(whole.T, part.T, where=(lams == 0).T)
    return fits if penalty.bounded else _mark_too_few_rows(regression, lams, fits)


def _with_least_norm(regression: Regression) -> Regression:
    if regression.penalty.smooth and regression.penalty.penalized().any():
        return regression
    outline = replace(regression.plan.outline, smooth=True, lasso=False)
    plan = replace(regression.plan, screen=False, compress=make_plan(outline).compress)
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
        narrow, compression = regression.compressed()
        fits = _smooth(narrow, lams, None)
        return fits._replace(theta=compression.expand(fits.theta, scaling))
    if not plan.gram:
        return _iterated(regression, lams, guide)
    ridge = np.asarray(regression.scaled_penalty.curvature(1.0))
    fits = closed_form(regression.gram, ridge, lams / scaling.weight, regression.eps)
    if fits is None:
        return _iterated(regression, lams, None, from_rows=True)
    fits = fits._replace(theta=np.asarray(scaling.to_original(fits.theta)))
    doubtful = ~(fits.residual <= _enough(regression, lams)).all(1)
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
    classes, n, targets = regression.family.n_outputs, regression.penalty.size, regression.targets
    lams = np.broadcast_to(lams / regression.moments.weight, (len(lams), targets))
    scaled_guide = None if guide is None else np.asarray(regression.scaling.to_scaled(guide))
    paths = []
    for target in range(targets):
        negated, first, back = np.unique(-lams[:, target], return_index=True, return_inverse=True)
        if np.array_equal(back, np.arange(len(lams))):
            first = back = slice(None)  # already falling: copy nothing
        own = slice(target * classes, (target + 1) * classes)
        start = None if scaled_guide is None else scaled_guide[first, own].reshape(len(negated), -1)
        fits = _path(regression, target, 0.0 - negated, start, from_rows)
        paths.append(Fits._make(part[back] for part in fits))
    theta = paths[0].theta[:, None] if targets == 1 else np.stack([p.theta for p in paths], axis=1)
    return Fits(
        theta=_restored(regression, theta.reshape(len(lams), -1, n + 1)),
        residual=np.stack([path.residual for path in paths], axis=1),
        code=np.stack([path.code for path in paths], axis=1),
    )


def _path(
    regression: Regression, target: int, lams: np.ndarray, guide: np.ndarray | None, from_rows: bool
) -> Fits:
    problem = regression.scaled(target, from_rows)
    if regression.penalty.selects and lams.all():
        problem.inv_scale.reshape(-1, regression.penalty.size + 1)[:, regression.mirrors] = 0
    if problem.plan.gram and problem.plan.outline.lasso and lams.all():
        fits = _by_homotopy(regression, problem, target, lams)
    else:
        fits = PathDriver(problem, lams, guide).run()
    if problem.plan.gram and (fits.code.any() or regression.eps > np.finfo(float).eps):
        # X'X has lost digits that the rows still hold.
        return _path(regression, target, lams, fits.theta, from_rows=True)
    if not regression.penalty.smooth and not (lams.all() and regression.penalty.penalized().all()):
        ties.mark_collinear(regression.squares, problem, lams, fits)
    return fits


def _by_homotopy(
    regression: Regression, problem: ScaledProblem, target: int, lams: np.ndarray
) -> Fits:
    """The lasso from X'X. Newton's method mends the lams at which rounding has built up."""
    zz, zy, _ = map(np.asarray, regression.gram)
    fits = homotopy.lasso_path(problem, zz, zy[target], lams)
    doubtful = ~(fits.residual <= problem.goal)
    listener.get()(np.count_nonzero(~doubtful))
    if doubtful.any():
        start = fits.theta[doubtful] if fits.residual.max() < np.inf else None
        fits.mend(doubtful, PathDriver(problem, lams[doubtful], start).run())
    return fits


def _restored(regression: Regression, theta: np.ndarray) -> np.ndarray:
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
    theta[..., kept] = part
    return theta
