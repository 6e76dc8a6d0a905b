"""What Newton's method is given: a batch of fits to one X, in standardized coordinates.

Each fit is a row of theta, with one class after another. Each number that belongs to a fit is a
row of a column. A column with a single row serves them all.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jax.tree_util import Partial

from jaxreg.design.protocol import Rows
from jaxreg.design.standardization import Gram, Standardization
from jaxreg.linalg.arrays import Array, absolute, largest, namespace, ratio
from jaxreg.linalg.dense import diagonal_of
from jaxreg.linalg.segments import totals
from jaxreg.newton.derivatives import Response, first_order
from jaxreg.newton.losses import GramLoss, Loss, RowLoss
from jaxreg.objective.families import BaseFamily, Gaussian
from jaxreg.objective.penalties import PenaltyTerm
from jaxreg.objective.penalties.elastic import least_norm, unbounded
from jaxreg.objective.status import Tolerances, error_scale

# Heavy-tailed columns with larger effects than this cancel one another in their wild rows. Such
# effects must not loosen the tolerance of the other coefficients.
_MOST_EFFECT = 100


class _Measured(NamedTuple):
    theta: Array
    error_scale: Array


@dataclass(frozen=True, kw_only=True)
class ScaledProblem:
    """Minimize loss(theta) + penalty(theta, lam), where lam is over the total weight."""

    loss: Loss
    family: BaseFamily
    penalty: PenaltyTerm
    lam: Array
    live: Array  # for each fit, the entries that are not held at 0
    slack: Array  # what multiplies each fit's tolerances
    tolerances: Tolerances
    null: Array  # the intercept-only start
    entries: Array  # each one's place among all the coefficients
    is_slope: Array
    inv_scale: Array
    bulk: Array | None  # each entry's, as in `Standardization`
    width: int  # the columns of X, and one for the intercept
    unit: Array  # a change in eta that counts as large
    rows: Array | int  # those with weight
    eps: float  # the rounding error of the products with X
    spread: Array | None = None  # for each fit and entry; see `under_curvature`
    measured: "_Measured | None" = None  # see `measured_at`

    @property
    def size(self) -> int:
        return len(self.entries)

    @property
    def goal(self) -> Array:
        """The residual at which each fit stops."""
        return self.tolerances.inner_tol * self.slack

    @property
    def is_returned(self) -> Array:
        """For each fit, whether the user sees it. One that is only scored has slack."""
        return self.slack <= 1

    @property
    def unpenalized(self) -> Array:
        """For each fit, the slopes that nothing holds back."""
        return self.live & self.is_slope & ~(self.penalty.penalized & (self.lam > 0))

    def at(self, lam: Array) -> Self:
        return replace(self, lam=lam.reshape(-1, 1))

    def select(self, fits: Array) -> Self:
        lam, live, slack = (
            a if len(a) == 1 else a[fits] for a in (self.lam, self.live, self.slack)
        )
        spread = self.spread if self.spread is None or len(self.spread) == 1 else self.spread[fits]
        loss = self.loss.select(fits)
        return replace(self, loss=loss, lam=lam, live=live, slack=slack, spread=spread)

    def restricted(self, chosen: Array) -> Self:
        """On a working set: some of the entries, in rising order."""
        if len(chosen) == self.size:
            return self
        return replace(
            self,
            loss=self.loss.restricted(chosen),
            penalty=self.penalty.take(chosen),
            live=self.live[:, chosen],
            null=self.null[chosen],
            entries=namespace(chosen).asarray(self.entries)[chosen],
            is_slope=namespace(chosen).asarray(self.is_slope)[chosen],
            inv_scale=self.inv_scale[chosen],
            bulk=None if self.bulk is None else self.bulk[chosen],
        )

    def under_curvature(self, diagonal: Array) -> Self:
        """With each heavy-tailed column's `spread` among the rows that still have curvature.

        It comes from the Hessian's diagonal, and falls from 1 as the wild rows drop out of that.
        """
        if self.bulk is None:
            return self
        share = ratio(diagonal, diagonal.mean(-1, keepdims=True)) ** 0.5
        xp = namespace(share, self.bulk)
        spread = xp.where(self.bulk < 1, xp.clip(share, self.bulk, 1), 1)
        return replace(self, spread=spread, measured=None)

    def effects(self, theta: Array) -> Array:
        """How far each coefficient moves eta, in a typical row that has curvature."""
        return theta if self.spread is None else theta * self.spread

    def per_effect(self, gradient: Array) -> Array:
        """A gradient in theta, as one in its `effects`."""
        return gradient if self.spread is None else gradient / self.spread

    def measured_at(self, theta: Array) -> Self:
        """With the `error_scale` of this very array kept, since an iteration asks for it often."""
        return replace(self, measured=_Measured(theta, self.error_scale(theta)))

    def error_scale(self, theta: Array) -> Array:
        """What each coefficient's error is measured against. For most it is the largest effect.

        The slope of a heavy-tailed column may be many powers of ten larger, and then is its own.
        """
        if self.measured is not None and theta is self.measured.theta:
            return self.measured.error_scale
        if self.bulk is None:
            return error_scale(theta, self.is_slope, self.unit, self.eps)
        xp = namespace(theta, self.bulk)
        size = absolute(theta)
        effects = self.effects(size)
        effects = xp.where(self.bulk < 1, xp.minimum(effects, _MOST_EFFECT), effects)
        usual = error_scale(effects, self.is_slope, self.unit, self.eps)
        return xp.clip(size, usual, self.per_effect(usual))

    def relative(self, step: Array, theta: Array) -> Array:
        """The size of each step, as the stopping rule measures it."""
        return largest(step / self.error_scale(theta))

    def shiftable(self) -> Array:
        """The entries whose column can shift in all classes alike, unseen by loss or kink.

        They sum to 0 at the optimum.
        """
        penalty = self.penalty
        even = (penalty.kink == 0) & unbounded(penalty) & (penalty.traits.even | ~penalty.penalized)
        free = (self.live & even).astype(self.null.dtype)
        return totals(free, self.entries % self.width, self.width) == self.family.n_outputs

    def centring(self) -> Callable[[Array], Array]:
        """What takes that common shift out of each row."""
        if self.family.n_outputs == 1:
            return lambda v: v
        shiftable, column = self.shiftable(), self.entries % self.width
        return lambda v: v - shiftable * totals(v, column, self.width) / self.family.n_outputs

    def pinned(self, hessians: Array) -> Array:
        """With curvature along the common shifts, so that they do not pass for collinearity."""
        if self.family.n_outputs == 1:
            return hessians
        column = self.entries % self.width
        together = (column[:, None] == column) & self.shiftable().all(0)
        level = self.shift_curvature(diagonal_of(hessians))
        return hessians + together * level[..., None] / self.family.n_outputs

    def shift_curvature(self, diagonal: Array) -> Array:
        """What to lend each column's common shift. It must not drown the column's own."""
        level = diagonal.mean(-1, keepdims=True)
        if self.bulk is None:
            return level
        own = totals(diagonal, self.entries % self.width, self.width) / self.family.n_outputs
        return namespace(own, self.bulk).where(self.bulk < 1, own + self.bulk**2 * level, level)


@dataclass(frozen=True, kw_only=True)
class ScaledData:
    """The standardized data, family and penalty, from which each target's problem is made."""

    read: Callable[[], Rows]  # called only if the rows are needed
    gram: Gram | None  # for least squares, where it is cheaper than the rows
    scaling: Standardization
    family: BaseFamily
    penalty: PenaltyTerm  # on the n slopes, in the units of X
    null_intercept: Array  # for each target or class
    rows: Array | int
    eps: float
    tolerances: Tolerances
    formula: Partial | None = None  # for the gradient, if it is not to be the one by hand

    @property
    def classes(self) -> int:
        """Those of one problem. Targets that the penalty joins count as classes."""
        return len(self.null_intercept) if self.penalty.traits.joint else self.family.n_outputs

    @property
    def problems(self) -> int:
        return len(self.null_intercept) // self.classes

    def loss(self, target: int | Array | None) -> Loss:
        """None takes all the columns of y as the classes of one loss."""
        classes = len(self.null_intercept) if target is None else 1
        width, own = len(self.scaling.inv_scale), slice(None) if target is None else target

        def from_rows() -> RowLoss:
            spread = self.scaling.y_spread[own].max()
            response = Response(self.family, target, spread=spread, bulk=self.scaling.bulk)
            formula = self.formula or Partial(first_order)
            return RowLoss(
                rows=self.read(), response=response, formula=formula, classes=classes, width=width
            )

        if self.gram is None:
            return from_rows()
        gram = self.gram._replace(zy=self.gram.zy[own].reshape(classes, -1), yy=self.gram.yy[own])
        # In float32, Z'Z is good enough for a Hessian, but the gradient must come from the rows.
        rows = from_rows() if self.formula or self.eps > np.finfo(float).eps else None
        return GramLoss(
            gram=gram, from_rows=from_rows, first_order=rows, classes=classes, width=width
        )

    def squares(self) -> ScaledProblem:
        """Least squares on the same columns, which shows how they depend on one another."""
        return replace(self, family=Gaussian(), penalty=least_norm(self.penalty)).problem()

    def problem(self, target: int | Array = 0) -> ScaledProblem:
        """At lam 0, until it is put `at` others."""
        scaling, classes, xp = self.scaling, self.classes, namespace(self.null_intercept)
        own = slice(None) if self.problems == 1 else target
        penalty, width = self.penalty.for_solving(scaling.inv_scale, classes), len(scaling.live)
        null = self.null_intercept[own].reshape(-1, 1) * (np.arange(width) == 0)
        inv_scale, entries = xp.concatenate([scaling.inv_scale] * classes), np.arange(null.size)
        return ScaledProblem(
            loss=self.loss(None if self.problems == 1 else target),
            family=self.family,
            penalty=penalty,
            lam=np.zeros((1, 1), null.dtype),
            live=inv_scale[None] > 0,
            slack=np.ones((1, 1), null.dtype),
            tolerances=self.tolerances,
            null=penalty.clip(null.ravel()),
            entries=entries,
            is_slope=entries % width > 0,
            inv_scale=inv_scale,
            bulk=None if scaling.bulk is None else xp.tile(scaling.bulk, classes),
            width=width,
            unit=self.family.unit(scaling.y_spread[own].max()),
            rows=self.rows,
            eps=self.eps,
        )
