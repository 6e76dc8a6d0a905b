"""A fit's data, family and penalty, and the standardized problems that they make."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from jaxreg.design.host import HostDesign
from jaxreg.design.moments import Moments
from jaxreg.design.protocol import Design
from jaxreg.design.standardization import Gram, Spread, Standardization
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.segments import scattered
from jaxreg.newton.methods import Setting
from jaxreg.newton.problem import ScaledData, ScaledProblem
from jaxreg.newton.row_span import RowSpan
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties.elastic import PenaltyTerm
from jaxreg.objective.status import Tolerances
from jaxreg.paths import ties
from jaxreg.paths.plan import Plan, make_plan


class ExplicitRows(NamedTuple):
    """The rows that have weight, with their standardized columns as a dense array."""

    z: Array  # (m, n), on the host or a device
    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray | None


class LiveColumns(NamedTuple):
    """Those of X's n that are fitted. Like a `RowSpan`, it maps theta to and from fewer columns."""

    columns: np.ndarray
    n: int

    def narrowed(self, theta: np.ndarray) -> np.ndarray:
        return theta[..., np.append(0, self.columns + 1)]

    def expand(self, theta: np.ndarray) -> np.ndarray:
        return np.asarray(scattered(theta, np.append(0, self.columns + 1), self.n + 1))


@dataclass(frozen=True, kw_only=True)
class Regression:
    """A problem with valid values, in the units of X and y."""

    design: Callable[[], Design]  # called only if the rows are needed
    explicit: Callable[[Standardization], ExplicitRows]  # for a plan that compresses them
    moments: Moments
    family: BaseFamily
    penalty: PenaltyTerm  # of the n slopes
    intercept: bool
    held: np.ndarray  # the columns whose coefficients stay at 0
    eps: float
    tolerances: Tolerances
    slack: float  # what multiplies them
    plan: Plan

    @property
    def targets(self) -> int:
        return (len(self.moments.pivot) - self.penalty.size) // self.family.n_outputs

    @property
    def joined(self) -> int:
        """How many targets make one problem."""
        return self.targets if self.penalty.traits.joint else 1

    @cached_property
    def scaling(self) -> Standardization:
        """A family with no intercept ignores a shift in eta, so its columns are centred too."""
        centred, centre_y = self.intercept or not self.family.has_intercept, self.family.shift_invariant
        scaling = Standardization.of(self.moments, self.penalty.size, centred, centre_y)
        if self.moments.magnitudes is not None:
            n = self.penalty.size
            x = Spread(self.moments.mean[:n], self.moments.variance[:n])
            scaling = scaling.for_heavy_tails(self.moments.magnitudes, x)
        scaling = scaling.revived() if self.penalty.traits.moves_constant_columns else scaling
        inv_scale = np.array(scaling.inv_scale)
        inv_scale[0], inv_scale[self.held + 1] = self.intercept, 0
        return scaling._replace(inv_scale=inv_scale)

    @cached_property
    def scaled_penalty(self) -> PenaltyTerm:
        """On one class."""
        return self.penalty.for_solving(self.scaling.inv_scale, 1)

    @cached_property
    def gram(self) -> Gram:
        return self.scaling.gram(self.moments)

    @cached_property
    def _read(self) -> Callable[[], Design]:
        """The cached problems hold this function, so it must not hold this object in turn."""
        design = self.design
        scaling = self.scaling
        return cache(lambda: design().standardized(scaling))

    @property
    def scaled_design(self) -> Design:
        return self._read()

    def data(self, from_rows: bool = False) -> ScaledData:
        mean, moments = self.moments.mean[self.penalty.size :], self.moments
        null = 0 * mean
        if self.intercept and not self.family.shift_invariant:
            null = self.family.null_intercept(mean, moments.offset / moments.weight)
        return ScaledData(
            read=self._read,
            gram=self.gram if self.plan.gram and not from_rows else None,
            scaling=self.scaling,
            family=self.family,
            penalty=self.penalty,
            null_intercept=null,
            rows=int(moments.n_rows),
            eps=self.eps,
            tolerances=self.tolerances,
        )

    def scaled(self, target: int = 0, from_rows: bool = False) -> ScaledProblem:
        """One target's problem, or that of all the joined ones."""
        return replace(self.data(from_rows).problem(target), slack=np.full((1, 1), self.slack))

    def setting(self, lams: np.ndarray, from_rows: bool = False) -> Setting:
        return Setting(
            rows=int(self.moments.n_rows),
            fits=lams.size,
            gram=self.plan.gram and not from_rows,
            sparse=self.plan.shape.stored is not None and self.family.n_outputs == 1,
            streamed=self.plan.streamed,
            unpenalized=not lams.all(),
        )

    @cached_property
    def squares(self) -> ScaledProblem:
        return self.data().squares()

    @cached_property
    def duplicates(self) -> np.ndarray:
        n, scaling = self.penalty.size, self.scaling
        square = self.moments.variance[:n] + (self.moments.mean[:n] - scaling.centre) ** 2
        spread = np.append(0, square**0.5) * scaling.inv_scale
        if scaling.bulk is not None:  # columns that share a wild row differ by less than rounding
            spread = spread * (scaling.bulk > self.eps**0.5)
        return ties.duplicate_columns(self.squares, self.scaled_penalty, spread)

    def free_entries(self, lams: np.ndarray) -> np.ndarray:
        """The coefficients that are fitted. Of duplicate columns, a lasso gets only the first."""
        live = np.array(self.scaling.live)
        if self.penalty.traits.selects and lams.all():
            live[self.duplicates] = False
        return np.flatnonzero(np.tile(live, self.family.n_outputs * self.joined))

    def with_factors(self, factors: np.ndarray) -> "Regression":
        """With each column's ridge multiplied by its factor."""
        return replace(self, penalty=PenaltyTerm(self.penalty.l2 * factors))

    def reweighted(self, factors: np.ndarray) -> "Regression":
        """With each row's weight multiplied by its factor, and the same penalty."""
        design = self.design().for_fits(factors)
        moments = design.moments(self.plan.gram, self.family.saturates)
        return replace(self, design=lambda: design, moments=moments)

    @property
    def reduced(self) -> tuple["Regression", RowSpan | LiveColumns | None]:
        """The same fitted values from fewer columns, where the data allow that."""
        # If the cache held this object itself, X would live on until a full garbage collection.
        return self._narrower or (self, None)

    @cached_property
    def _narrower(self) -> tuple["Regression", RowSpan | LiveColumns] | None:
        plan, traits, n = self.plan, self.penalty.traits, self.penalty.size
        if plan.compress and traits.ridge:
            return self.compressed
        sparse = plan.shape.stored is not None and plan.place == "host" and not plan.streamed
        if not (sparse and traits.elastic) or traits.bounded or plan.gram:
            return None
        live = (self.moments.second[:n] != 0) | (self.moments.pivot[:n] != 0)
        live[self.held] = False
        if not 0 < 2 * np.count_nonzero(live) < n:  # as with hashed words, most may be empty
            return None
        columns = np.flatnonzero(live)
        design = self.design
        narrow = replace(
            self,
            design=cache(lambda: design().take(columns)),
            moments=self.moments.take(columns, n),
            penalty=self.penalty.take(columns),
            held=self.held[:0],
        )
        return narrow, LiveColumns(columns=columns, n=n)

    @cached_property
    def compressed(self) -> tuple["Regression", RowSpan]:
        """In the span of the rows. Only those with weight are kept."""
        z, y, weights, offset = self.explicit(self.scaling)
        span = RowSpan.of(z.astype(float), self.penalty.l2, self.scaling, self.eps)
        x = np.ascontiguousarray(span.x, y.dtype)
        narrow = HostDesign.of(x, y, weights, offset, whole=self.family.couples_rows)
        shape = replace(self.plan.shape, rows=len(y), columns=x.shape[1], stored=None)
        plan = make_plan(replace(shape, accelerator=False, given_on_device=False))
        regression = replace(
            self,
            design=lambda: narrow,
            moments=narrow.moments(plan.gram, self.family.saturates),
            penalty=PenaltyTerm(span.ridge),
            held=self.held[:0],
            plan=plan,
        )
        return regression, span._replace(x=x)
