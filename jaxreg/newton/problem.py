"""What Newton's method is given: a batch of fits to one X, in standardized coordinates.

A driver gathers the data, the family and the penalty in a `ScaledData`, from which it gets a
`ScaledProblem` for each target. It sets a batch of lams with `at`, and then iterates to

    minimize  loss(theta) + penalty(theta, lam)    for each fit's row of theta.

Beside that objective, a `ScaledProblem` knows two things that the whole iteration needs.

How to measure an error
    Errors are relative to the largest slope, so a slope near 0 is not held to an impossible
    accuracy. See `error_scale`. A heavy-tailed column needs more care (`outliers.py`).
The common shift of the classes
    A multinomial loss does not change if a column's coefficient rises equally in every class. So
    its Hessian is singular along these shifts, although the data are not collinear. `centring`
    takes the shifts out of a vector, and `with_shift_curvature` gives them curvature in a matrix.

The package's docstring defines the other terms and the shapes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jax.tree_util import Partial

from jaxreg.design.protocol import Rows
from jaxreg.design.standardization import Gram, Standardization
from jaxreg.linalg.arrays import Array, absolute, largest, namespace, ratio, totals
from jaxreg.linalg.dense import diagonal_of
from jaxreg.newton.derivatives import Response, loss_and_gradient
from jaxreg.newton.losses import GramLoss, Loss, RowLoss
from jaxreg.objective.families import BaseFamily, Gaussian
from jaxreg.objective.penalties import PenaltyTerm
from jaxreg.objective.penalties.elastic import least_norm, unbounded
from jaxreg.objective.status import Tolerances, error_scale

# A coefficient's *effect* is how far it moves eta (`ScaledProblem.effects`). Heavy-tailed columns
# have larger effects than this only if they cancel one another in the rows of their outliers. Such
# effects must not loosen the tolerance of the other coefficients.
_MAX_HEAVY_TAILED_EFFECT = 100


class _CachedScale(NamedTuple):
    """An `error_scale`, and the array for which it was computed."""

    theta: Array
    error_scale: Array


@dataclass(frozen=True, kw_only=True)
class ScaledProblem:
    """A batch of fits, each of which minimizes loss(theta) + penalty(theta, lam)."""

    loss: Loss  # the weighted mean over the rows
    family: BaseFamily
    penalty: PenaltyTerm
    tolerances: Tolerances

    # These have a row for each fit, or one row for all.
    lam: Array  # the user's lam over the total weight
    live: Array  # marks the entries that are not held at 0
    slack: Array  # multiplies the tolerances; above 1 for a fit that is only scored, as a fold is

    # These have shape (entries,).
    null: Array  # theta of the null model
    entries: Array  # each entry's index among all classes * width coefficients
    is_slope: Array
    inv_scale: Array  # turns an entry into the units of X
    bulk: Array | None  # see `outliers.py`; None if no column is heavy-tailed

    width: int  # the number of columns of X, plus one for the intercept
    unit: Array  # a change in eta that counts as large
    rows: Array | int  # the number of rows that have weight
    eps: float  # the relative rounding error of a product with X

    # An iteration sets these for its own use.
    spread: Array | None = None  # see `with_spread`
    cached_scale: _CachedScale | None = None  # see `with_error_scale_cached`

    @property
    def size(self) -> int:
        """The number of entries in each fit."""
        return len(self.entries)

    @property
    def goal(self) -> Array:
        """The residual at which each fit stops, unless its progress slows first."""
        return self.tolerances.inner_tol * self.slack

    @property
    def is_returned(self) -> Array:
        """A mask of the fits whose coefficients the user will see."""
        return self.slack <= 1

    @property
    def unpenalized(self) -> Array:
        """For each fit, a mask of the live slopes on which the penalty has no effect."""
        penalized = self.penalty.penalized & (self.lam > 0)
        return self.live & self.is_slope & ~penalized

    # Related problems.

    def at(self, lam: Array) -> Self:
        """Return the problem with one fit for each of these lams."""
        return replace(self, lam=lam.reshape(-1, 1))

    def select(self, fits: Array) -> Self:
        """Return the problem for the fits with these indices."""

        def rows_of(array: Array) -> Array:
            return array if len(array) == 1 else array[fits]

        return replace(
            self,
            loss=self.loss.select(fits),
            lam=rows_of(self.lam),
            live=rows_of(self.live),
            slack=rows_of(self.slack),
            spread=None if self.spread is None else rows_of(self.spread),
        )

    def restricted(self, chosen: Array) -> Self:
        """Return the problem on a working set, with the other entries held at 0.

        `chosen` holds indices of this problem's entries, in rising order.
        """
        if len(chosen) == self.size:
            return self
        xp = namespace(chosen)
        return replace(
            self,
            loss=self.loss.restricted(chosen),
            penalty=self.penalty.take(chosen),
            live=self.live[:, chosen],
            null=self.null[chosen],
            entries=xp.asarray(self.entries)[chosen],
            is_slope=xp.asarray(self.is_slope)[chosen],
            inv_scale=self.inv_scale[chosen],
            bulk=None if self.bulk is None else self.bulk[chosen],
        )

    # Measuring errors.

    def relative_size(self, step: Array, theta: Array) -> Array:
        """Return the size of each fit's step from theta, as the stopping rule measures it."""
        return largest(step / self.error_scale(theta))

    def error_scale(self, theta: Array) -> Array:
        """Return what each coefficient's error is measured against.

        For most slopes it is the fit's largest effect: see `status.error_scale`. The slope of a
        heavy-tailed column may be many powers of ten larger than its effect. It is then measured
        against itself, though never so loosely that the error in its effect passes the usual one.
        """
        if self.cached_scale is not None and theta is self.cached_scale.theta:
            return self.cached_scale.error_scale
        if self.bulk is None:
            return error_scale(theta, self.is_slope, self.unit, self.eps)

        xp = namespace(theta, self.bulk)
        magnitude = absolute(theta)
        effects = self.effects(magnitude)
        heavy_tailed = self.bulk < 1
        effects = xp.where(heavy_tailed, xp.minimum(effects, _MAX_HEAVY_TAILED_EFFECT), effects)

        usual_scale = error_scale(effects, self.is_slope, self.unit, self.eps)
        loosest_scale = usual_scale if self.spread is None else usual_scale / self.spread
        return xp.clip(magnitude, usual_scale, loosest_scale)

    def with_error_scale_cached(self, theta: Array) -> Self:
        """Return the problem with `error_scale(theta)` stored, since an iteration often needs it.

        The cache answers only for this same array object, as traced values cannot be compared.
        """
        return replace(self, cached_scale=_CachedScale(theta, self.error_scale(theta)))

    def with_spread(self, diagonal: Array) -> Self:
        """Return the problem with `spread` estimated from the diagonal of a Hessian.

        A column's spread is its standard deviation among the rows that still have curvature. That
        of a heavy-tailed column falls from 1 to `bulk` as its outliers drop out of the Hessian.
        """
        if self.bulk is None:
            return self
        relative_sd = ratio(diagonal, diagonal.mean(-1, keepdims=True)) ** 0.5
        xp = namespace(relative_sd, self.bulk)
        heavy_tailed = self.bulk < 1
        spread = xp.where(heavy_tailed, xp.clip(relative_sd, self.bulk, 1), 1)
        return replace(self, spread=spread, cached_scale=None)

    def effects(self, theta: Array) -> Array:
        """Return how far each coefficient moves eta, in a typical row that has curvature.

        Since Z is standardized, that is theta itself unless some column is heavy-tailed.
        """
        return theta if self.spread is None else theta * self.spread

    def gradient_in_effects(self, gradient: Array) -> Array:
        """Turn a gradient with respect to theta into one with respect to its `effects`."""
        return gradient if self.spread is None else gradient / self.spread

    # The common shift of the classes.

    def shiftable(self) -> Array:
        """Mark the entries of the columns whose coefficients can be made to sum to 0 over classes.

        That needs the column to be live in every class, with no kink or bound, and with either no
        penalty or one that is least when the sum is 0.
        """
        penalty = self.penalty
        smooth = (penalty.kink == 0) & unbounded(penalty)
        allows_zero_sum = smooth & (penalty.traits.even | ~penalty.penalized)
        qualifies = (self.live & allows_zero_sum).astype(self.null.dtype)
        qualifying_classes = totals(qualifies, self.entries % self.width, self.width)
        return qualifying_classes == self.family.n_outputs

    def centring(self) -> Callable[[Array], Array]:
        """Return a function that subtracts from each `shiftable` entry its mean over classes."""
        classes = self.family.n_outputs
        if classes == 1:
            return lambda v: v
        shiftable = self.shiftable()
        column = self.entries % self.width

        def remove_common_shift(v: Array) -> Array:
            return v - shiftable * totals(v, column, self.width) / classes

        return remove_common_shift

    def with_shift_curvature(self, hessians: Array) -> Array:
        """Return the Hessians with curvature added along the common shifts.

        The shifts then do not pass for collinearity. The gradient has no part along them, so the
        Newton step is otherwise unchanged.
        """
        classes = self.family.n_outputs
        if classes == 1:
            return hessians
        column = self.entries % self.width
        same_column = column[:, None] == column
        shift_together = same_column & self.shiftable().all(0)
        curvature = self.shift_curvature(diagonal_of(hessians))
        return hessians + shift_together * curvature[..., None] / classes

    def shift_curvature(self, diagonal: Array) -> Array:
        """Return the curvature to give each column's common shift, from a Hessian's diagonal.

        Any positive value would do in exact arithmetic. The mean of the diagonal leaves the
        condition number alone, but it would swamp the tiny curvature of a heavy-tailed column. So
        such a column gets about as much as it has itself.
        """
        overall_mean = diagonal.mean(-1, keepdims=True)
        if self.bulk is None:
            return overall_mean
        column = self.entries % self.width
        column_mean = totals(diagonal, column, self.width) / self.family.n_outputs
        xp = namespace(column_mean, self.bulk)
        return xp.where(self.bulk < 1, column_mean + self.bulk**2 * overall_mean, overall_mean)


@dataclass(frozen=True, kw_only=True)
class ScaledData:
    """The standardized data, family and penalty, from which each target's problem is made."""

    read: Callable[[], Rows]  # gives the rows, and is called only if they are needed
    gram: Gram | None  # Z'Z, Z'y and y'y, for least squares where they are cheaper than the rows
    scaling: Standardization
    family: BaseFamily
    penalty: PenaltyTerm  # on the n slopes, in the units of X
    null_intercept: Array  # the null model's intercept, for each target or class
    rows: Array | int  # the number of rows that have weight
    eps: float  # the relative rounding error of a product with X
    tolerances: Tolerances
    formula: Partial | None = None  # used in place of `derivatives.loss_and_gradient`, for autodiff

    @property
    def classes(self) -> int:
        """The number of classes in one problem. Targets that the penalty ties count as classes."""
        return len(self.null_intercept) if self.penalty.traits.joint else self.family.n_outputs

    @property
    def problems(self) -> int:
        """The number of independent problems: one for each target, or one in all."""
        return len(self.null_intercept) // self.classes

    def problem(self, target: int | Array = 0) -> ScaledProblem:
        """Return the problem of one target, as a single fit at lam = 0. Use `at` for other lams."""
        xp = namespace(self.null_intercept)
        scaling = self.scaling
        classes = self.classes
        width = len(scaling.live)
        takes_all_of_y = self.problems == 1
        y_columns = slice(None) if takes_all_of_y else target

        penalty = self.penalty.for_solving(scaling.inv_scale, classes)
        is_intercept = np.arange(width) == 0
        null = self.null_intercept[y_columns].reshape(-1, 1) * is_intercept
        inv_scale = xp.concatenate([scaling.inv_scale] * classes)
        entries = np.arange(null.size)
        return ScaledProblem(
            loss=self.loss(None if takes_all_of_y else target),
            family=self.family,
            penalty=penalty,
            tolerances=self.tolerances,
            lam=np.zeros((1, 1), null.dtype),
            live=inv_scale[None] > 0,
            slack=np.ones((1, 1), null.dtype),
            null=penalty.clip(null.ravel()),
            entries=entries,
            is_slope=entries % width > 0,
            inv_scale=inv_scale,
            bulk=None if scaling.bulk is None else xp.tile(scaling.bulk, classes),
            width=width,
            unit=self.family.unit(scaling.y_spread[y_columns].max()),
            rows=self.rows,
            eps=self.eps,
        )

    def squares(self) -> ScaledProblem:
        """Return least squares on the same columns, whose Hessian shows any collinearity."""
        least_squares = replace(self, family=Gaussian(), penalty=least_norm(self.penalty))
        return least_squares.problem()

    def loss(self, target: int | Array | None) -> Loss:
        """Return the loss of one column of y, or for None that of all its columns, as classes."""
        classes = len(self.null_intercept) if target is None else 1
        y_columns = slice(None) if target is None else target
        width = len(self.scaling.inv_scale)

        def from_rows() -> RowLoss:
            y_spread = self.scaling.y_spread[y_columns].max()
            return RowLoss(
                rows=self.read(),
                response=Response(self.family, target, spread=y_spread, bulk=self.scaling.bulk),
                formula=self.formula or Partial(loss_and_gradient),
                classes=classes,
                width=width,
            )

        if self.gram is None:
            return from_rows()

        gram = Gram(
            zz=self.gram.zz,
            zy=self.gram.zy[y_columns].reshape(classes, -1),
            yy=self.gram.yy[y_columns],
        )
        # In float32, Z'Z is good enough for a Hessian, but the gradient must come from the rows.
        # So must a gradient that has its own `formula`.
        gradient_needs_rows = self.formula or self.eps > np.finfo(float).eps
        return GramLoss(
            gram=gram,
            from_rows=from_rows,
            gradient_source=from_rows() if gradient_needs_rows else None,
            classes=classes,
            width=width,
        )
