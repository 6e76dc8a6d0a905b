"""`Regression`: everything that the host's solvers need to know of a fit, apart from lam.

`workflows/spec.py` builds one from data that have been checked, in the units of X and y. Newton's
method works on the standardized columns Z = [1, X - centre] * inv_scale. So a regression derives
that scaling from the columns' moments, and makes a `ScaledProblem` for each target.

It can also make an equivalent regression with fewer columns (`reduced`). Whatever is costly is
computed on first use and kept, and the rows are not touched if X'X is enough.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from jaxreg.design.host import HostDesign
from jaxreg.design.moments import ColumnSums
from jaxreg.design.protocol import Design
from jaxreg.design.standardization import Gram, Spread, Standardization
from jaxreg.linalg.arrays import Array, scattered
from jaxreg.newton.methods import Setting
from jaxreg.newton.problem import ScaledData, ScaledProblem
from jaxreg.newton.row_span import RowSpan
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties.elastic import PenaltyTerm
from jaxreg.objective.status import Tolerances
from jaxreg.paths import ties
from jaxreg.paths.plan import Plan, make_plan

# A heavy-tailed column's typical values may be tiny beside its outliers. If they are below eps to
# this power, their squares are lost to rounding, and columns that share an outlier look the same.
_MIN_BULK_POWER = 0.5

# Dropping the empty columns copies X, so it is done only if less than this fraction is left.
_MAX_NONEMPTY_FRACTION = 0.5


class ExplicitRows(NamedTuple):
    """The rows that have weight, with their standardized columns as a dense array."""

    z: Array  # (m, n), with no column of ones, on the host or a device
    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray | None


class LiveColumns(NamedTuple):
    """The columns of X that are fitted. Like a `RowSpan`, it maps theta to and from those."""

    columns: np.ndarray  # their indices
    n: int  # the number of columns of X

    def narrowed(self, theta: np.ndarray) -> np.ndarray:
        """Return the intercept and these columns' slopes, from a theta for all of X."""
        return theta[..., self._entries]

    def expand(self, theta: np.ndarray) -> np.ndarray:
        """Return a theta for all of X, with 0 for the other columns."""
        return np.asarray(scattered(theta, self._entries, self.n + 1))

    @property
    def _entries(self) -> np.ndarray:
        return np.append(0, self.columns + 1)


@dataclass(frozen=True, kw_only=True)
class Regression:
    """The data, family and penalty of a fit, in the units of X and y, and the plan to solve it."""

    design: Callable[[], Design]  # gives the rows, and is called only if they are needed
    explicit: Callable[[Standardization], ExplicitRows]  # gives them densely, to find their span
    moments: ColumnSums  # the sums of the columns of X and y, and X'X if the plan uses it
    family: BaseFamily
    penalty: PenaltyTerm  # on the n slopes
    intercept: bool
    held: np.ndarray  # the indices of the columns whose coefficients stay at 0
    eps: float  # the relative rounding error of a product with X
    tolerances: Tolerances
    slack: float  # multiplies the tolerances; above 1 for a fit that is only scored
    plan: Plan

    @property
    def targets(self) -> int:
        """The number of targets. The classes of a multinomial make up one."""
        # The moments have an entry for each column of X, and then for each column of y.
        y_columns = len(self.moments.pivot) - self.penalty.size
        return y_columns // self.family.n_outputs

    @property
    def targets_per_problem(self) -> int:
        """The number of targets in each problem: all if the penalty ties them, and otherwise 1."""
        return self.targets if self.penalty.traits.joint else 1

    # Standardized coordinates.

    @cached_property
    def scaling(self) -> Standardization:
        """The map from X to Z. Its `inv_scale` is 0 for each coefficient that is held at 0."""
        moments = self.moments
        n = self.penalty.size

        # Centring shifts eta by a constant. An intercept absorbs that, and a family that has no
        # intercept, such as Cox's, ignores it.
        centre_x = self.intercept or not self.family.has_intercept
        centre_y = self.family.shift_invariant
        scaling = Standardization.of(moments, n, centre_x, centre_y)

        if moments.magnitudes is not None:
            x_spread = Spread(moments.mean[:n], moments.variance[:n])
            scaling = scaling.for_heavy_tails(moments.magnitudes, x_spread)
        if self.penalty.traits.moves_constant_columns:
            scaling = scaling.with_constant_columns()

        inv_scale = np.array(scaling.inv_scale)
        inv_scale[0] = 1 if self.intercept else 0
        inv_scale[self.held + 1] = 0
        return scaling._replace(inv_scale=inv_scale)

    @cached_property
    def scaled_penalty(self) -> PenaltyTerm:
        """The penalty on the n + 1 standardized coefficients of one class."""
        return self.penalty.for_solving(self.scaling.inv_scale, classes=1)

    @cached_property
    def gram(self) -> Gram:
        """Z'Z, Z'y and y'y, for a plan that uses them."""
        return self.scaling.gram(self.moments)

    @property
    def scaled_design(self) -> Design:
        """The rows of Z."""
        return self._read_scaled_design()

    @cached_property
    def _read_scaled_design(self) -> Callable[[], Design]:
        """A function that standardizes the rows on its first call, and keeps them."""
        # The cached problems hold this function. If it held `self` in turn, that cycle would keep
        # X alive until a full garbage collection.
        design = self.design
        scaling = self.scaling
        return cache(lambda: design().standardized(scaling))

    # What Newton's method is given. With `from_rows`, it reads the rows even if the plan has Z'Z.

    def data(self, from_rows: bool = False) -> ScaledData:
        """Return the standardized data of all the targets."""
        null_intercept = self._null_intercept()
        return ScaledData(
            read=self._read_scaled_design,
            gram=self.gram if self.plan.gram and not from_rows else None,
            scaling=self.scaling,
            family=self.family,
            penalty=self.penalty,
            null_intercept=null_intercept,
            rows=int(self.moments.n_rows),
            eps=self.eps,
            tolerances=self.tolerances,
        )

    def _null_intercept(self) -> Array:
        """Return the standardized intercept of the null model, for each target or class."""
        moments = self.moments
        y_mean = moments.mean[self.penalty.size :]
        y_is_centred = self.family.shift_invariant
        if y_is_centred or not self.intercept:
            return 0 * y_mean
        return self.family.null_intercept(y_mean, moments.offset / moments.weight)

    def scaled(self, target: int = 0, from_rows: bool = False) -> ScaledProblem:
        """Return the problem of one target, or that of all the targets if they are joined."""
        problem = self.data(from_rows).problem(target)
        return replace(problem, slack=np.full((1, 1), self.slack))

    def setting(self, lams: np.ndarray, from_rows: bool = False) -> Setting:
        """Return the facts by which Newton's method chooses its form of Hessian for these lams."""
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
        """Least squares on the same columns, whose Hessian Z'Z shows any collinearity."""
        return self.data().squares()

    def fitted_entries(self, lams: np.ndarray) -> np.ndarray:
        """Return the indices of the entries to fit at these lams. The others stay at 0.

        Of several duplicate columns, a lasso fits only the first (`ties.py`).
        """
        fitted = np.array(self.scaling.live)
        if self.penalty.traits.selects and lams.all():
            fitted[self._duplicates] = False
        classes = self.family.n_outputs * self.targets_per_problem
        return np.flatnonzero(np.tile(fitted, classes))

    @cached_property
    def _duplicates(self) -> np.ndarray:
        """The columns of Z that repeat an earlier one."""
        n = self.penalty.size
        scaling = self.scaling

        mean_off_centre = self.moments.mean[:n] - scaling.centre
        mean_square = self.moments.variance[:n] + mean_off_centre**2
        spread = np.append(0, mean_square**0.5) * scaling.inv_scale

        # A spread of 0 leaves a column out of the comparison.
        if scaling.bulk is not None:
            can_be_told_apart = scaling.bulk > self.eps**_MIN_BULK_POWER
            spread = spread * can_be_told_apart
        return ties.duplicate_columns(self.squares, self.scaled_penalty, spread)

    # Related regressions.

    def with_factors(self, factors: np.ndarray) -> "Regression":
        """Return the regression under a ridge, with each column's L2 weight times its factor."""
        return replace(self, penalty=PenaltyTerm(self.penalty.l2 * factors))

    def reweighted(self, factors: np.ndarray) -> "Regression":
        """Return the regression with each row's weight times its factor, and the same penalty."""
        design = self.design().for_fits(factors)
        moments = design.moments(self.plan.gram, self.family.saturates)
        return replace(self, design=lambda: design, moments=moments)

    @property
    def reduced(self) -> tuple["Regression", RowSpan | LiveColumns | None]:
        """A regression with the same fitted values from fewer columns, and the map of its theta.

        If X cannot be made narrower, the pair is this regression and None.
        """
        # The pair (self, None) is not cached, since a cycle through `self` would keep X alive.
        return self._narrower or (self, None)

    @cached_property
    def _narrower(self) -> tuple["Regression", RowSpan | LiveColumns] | None:
        """The value of `reduced`, or None if X cannot be made narrower."""
        plan = self.plan
        traits = self.penalty.traits
        if plan.compress and traits.ridge:
            return self.compressed

        # An elastic net with no bounds leaves an empty column at 0, whatever the others do.
        sparse_on_host = plan.shape.stored is not None and plan.place == "host"
        reads_rows_in_memory = not (plan.streamed or plan.gram)
        if sparse_on_host and reads_rows_in_memory and traits.elastic and not traits.bounded:
            return self._without_empty_columns()
        return None

    def _without_empty_columns(self) -> tuple["Regression", LiveColumns] | None:
        """Drop the columns that are all 0 or are held at 0, or return None if too few are.

        In a matrix of hashed words, for example, most columns may be empty.
        """
        n = self.penalty.size
        # A constant column has a `second` moment of 0, and its value is its `pivot`.
        nonempty = (self.moments.second[:n] != 0) | (self.moments.pivot[:n] != 0)
        nonempty[self.held] = False
        if not 0 < np.count_nonzero(nonempty) < _MAX_NONEMPTY_FRACTION * n:
            return None

        columns = np.flatnonzero(nonempty)
        design = self.design  # The function below must not hold `self`.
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
        """The equivalent ridge in the span of the rows, and the map of its theta.

        It keeps only the rows that have weight. See `newton/row_span.py`.
        """
        z, y, weights, offset = self.explicit(self.scaling)
        span = RowSpan.of(z.astype(float), self.penalty.l2, self.scaling, self.eps)
        x = np.ascontiguousarray(span.x, y.dtype)
        design = HostDesign.of(x, y, weights, offset, whole=self.family.couples_rows)

        # The new X is small and dense, so it is solved on the host.
        shape = replace(
            self.plan.shape,
            rows=len(y),
            columns=x.shape[1],
            stored=None,
            accelerator=False,
            given_on_device=False,
        )
        plan = make_plan(shape)

        regression = replace(
            self,
            design=lambda: design,
            moments=design.moments(plan.gram, self.family.saturates),
            penalty=PenaltyTerm(span.ridge),
            held=self.held[:0],
            plan=plan,
        )
        return regression, span._replace(x=x)
