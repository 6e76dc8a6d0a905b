"""A fit's data, family and penalty, and the standardized problems that they make."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from jaxreg.design.host import HostDesign
from jaxreg.design.moments import Moments
from jaxreg.design.protocol import Design
from jaxreg.design.standardization import Gram, Standardization
from jaxreg.objective.families import BaseFamily, Gaussian
from jaxreg.objective.penalties import BoundPenalty
from jaxreg.objective.status import Tolerances
from jaxreg.paths import ties
from jaxreg.paths.block_sums import Response
from jaxreg.paths.losses import GramLoss, JoinedLoss, Loss, RowLoss
from jaxreg.paths.plan import Plan, make_plan
from jaxreg.paths.problem import ScaledProblem
from jaxreg.paths.wide import Compression, ExplicitRows


@dataclass(frozen=True, kw_only=True)
class Regression:
    """A problem with valid values, in the units of X and y."""

    design: Callable[[], Design]  # called only if the rows are needed
    explicit: Callable[[Standardization], ExplicitRows]  # for a plan that compresses them
    moments: Moments
    family: BaseFamily
    penalty: BoundPenalty  # of the n slopes
    intercept: bool
    held: np.ndarray  # the columns whose coefficients stay at 0
    eps: float
    tolerances: Tolerances
    certified: bool
    plan: Plan

    @property
    def targets(self) -> int:
        return (len(self.moments.pivot) - self.penalty.size) // self.family.n_outputs

    @property
    def joined(self) -> int:
        """How many targets make one problem."""
        return self.targets if self.penalty.joint else 1

    @cached_property
    def scaling(self) -> Standardization:
        """A loss that couples the rows ignores a shift in eta, so its columns are centred too."""
        centred, centre_y = self.intercept or self.family.couples_rows, self.family.shift_invariant
        scaling = Standardization.of(self.moments, self.penalty.size, centred, centre_y)
        scaling = scaling.revived() if self.penalty.moves_constant_columns else scaling
        inv_scale = np.asarray(scaling.inv_scale)
        inv_scale[0], inv_scale[self.held + 1] = self.intercept, 0
        return scaling

    @cached_property
    def scaled_penalty(self) -> BoundPenalty:
        return self.penalty.with_intercept().rescaled(self.scaling.inv_scale)

    @cached_property
    def gram(self) -> Gram:
        return self.scaling.gram(self.moments)

    @cached_property
    def scaled_design(self) -> Design:
        return self.design().standardized(self.scaling)

    def _loss(self, target: int, from_rows: bool) -> Loss:
        if self.plan.gram and not from_rows:
            zz, zy, yy = map(np.asarray, self.gram)
            rows = partial(self._loss, target, from_rows=True)
            return GramLoss(zz=zz, zy=zy[target], yy=yy[target], rows=rows)
        response = Response(self.family, target, float(self.scaling.y_spread[target]))
        return RowLoss.of(self.scaled_design, response, self.penalty.size)

    def scaled(self, target: int = 0, from_rows: bool = False) -> ScaledProblem:
        """One target's problem, or that of all the joined ones, in standardized coordinates."""
        family, scaling, n = self.family, self.scaling, self.penalty.size
        classes, spread = family.n_outputs * self.joined, scaling.y_spread[target]
        loss = self._loss(target, from_rows)
        if self.joined > 1:
            parts = [self._loss(each, from_rows) for each in range(self.joined)]
            loss, spread = (
                JoinedLoss(parts, (n + 1) * np.arange(1, classes + 1)),
                scaling.y_spread.max(),
            )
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
        twin = replace(self, family=Gaussian(), penalty=self.penalty.stand_in())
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

    @cached_property
    def compressed(self) -> tuple["Regression", Compression]:
        """The same fitted values from few columns. Only rows with weight are kept."""
        scaling, ridge = self.scaling, np.asarray(self.scaled_penalty.curvature(1.0))
        z, y, weights, offset = self.explicit(scaling)
        compression = Compression.of(
            z.T.astype(float), ridge[1:], np.asarray(scaling.inv_scale[1:]), self.eps
        )
        x = compression.x.astype(y.dtype, copy=False)
        narrow = HostDesign.of(x, y, weights, offset, whole=self.family.couples_rows)
        outline = replace(
            self.plan.outline, rows=len(y), columns=x.shape[1], stored=None, accelerator=False
        )
        plan = make_plan(replace(outline, given_on_device=False))
        regression = replace(
            self,
            design=lambda: narrow,
            moments=narrow.moments(plan.gram),
            penalty=BoundPenalty(compression.ridge),
            held=self.held[:0],
            plan=plan,
        )
        return regression, compression
