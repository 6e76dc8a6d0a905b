"""Weighted sums of X, y and their products, which can be merged without losing digits.

The textbook formula sum(x^2) - W mean^2, where W is the total weight, cancels badly when the mean
is large. So the sums are those of the rows minus a *pivot*, a point that is kept near their mean.
Two sets of rows are merged by moving both to a common pivot and adding. If moving the pivot adds d
to every shifted row, their sum s and their sum of products S become

    s' = s + W d        S' = S + d s'^T + s d^T

This holds for any pivot, whether or not it is the mean. So autodiff may treat the pivots as
constants, and even a set of rows with no weight, which has no mean, has derivatives.

`Moments` (`moments.py`) holds two `Sums`. Pickles hold the fields of `Sums` and `Totals`.
"""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxreg.linalg.arrays import ratio
from jaxreg.linalg.compensated import Compensated
from jaxreg.linalg.products import matmul
from jaxreg.objective.problem import zero_junk

# A pivot need only be near the mean. For a batch with no weights it is the mean of at most this
# many rows, which saves a pass over the others. The exact number is a tuning choice.
_PIVOT_SAMPLE_SIZE = 128
# The sample is taken at multiples of the golden ratio, modulo 1. Unlike a fixed stride, those are
# spread evenly whatever period the rows have.
_GOLDEN_RATIO = (5**0.5 - 1) / 2
# In a row of weight 0, a value is set to 0 as junk (see `zero_junk`) unless its size is below the
# largest float to this power. The product of two such values is far from overflow, so multiplying
# it by the weight gives 0 and not NaN.
_JUNK_EXPONENT = 1 / 3


class Totals(NamedTuple):
    """The first moment of X or of y: total = sum_i w_i (row_i - pivot)."""

    pivot: jax.Array
    total: jax.Array

    def mean(self, weight: jax.Array) -> jax.Array:
        """Return the mean of rows with this total weight, or the pivot if the weight is 0."""
        return self.pivot + ratio(self.total, weight)

    def about(self, pivot: jax.Array, weight: jax.Array) -> "Totals":
        """Return the totals of the same rows about another pivot."""
        return Totals(pivot, self.total + weight * (self.pivot - pivot))


class Sums(NamedTuple):
    """The weighted sums of a set of rows with n features, about the pivots in `x` and `y`.

    The shapes below are for one target. With several, `y`, `xy` and `yy` gain a last axis of
    targets. A `Compensated` sum carries its rounding error, so many small batches do not drift.
    """

    weight: Compensated  # ()
    x: Totals  # (n,)
    y: Totals  # ()
    xx: Compensated  # (n, n)
    xy: Compensated  # (n,)
    yy: Compensated  # (). Products of different targets are not needed.

    @classmethod
    def empty(cls, n: int, targets: tuple[int, ...], dtype: DTypeLike) -> "Sums":
        """Return the sums of no rows. `targets` is the shape of one row of y."""
        return cls(
            weight=Compensated.of(jnp.zeros((), dtype)),
            x=Totals(jnp.zeros(n, dtype), jnp.zeros(n, dtype)),
            y=Totals(jnp.zeros(targets, dtype), jnp.zeros(targets, dtype)),
            xx=Compensated.of(jnp.zeros((n, n), dtype)),
            xy=Compensated.of(jnp.zeros((n, *targets), dtype)),
            yy=Compensated.of(jnp.zeros(targets, dtype)),
        )

    @classmethod
    def of_rows(cls, X: jax.Array, y: jax.Array, weights: jax.Array | None) -> "Sums":
        """Return the sums of X, of shape (m, n), and y, of shape (m,) or (m, targets).

        Compiled code cannot raise an error, so a negative weight makes the total weight NaN.
        """
        m, n = X.shape
        targets = y.shape[1:]
        w = jnp.ones(m, X.dtype) if weights is None else weights

        x_pivot, dx = _subtract_pivot(X, weights)
        y_pivot, dy = _subtract_pivot(y.reshape(m, -1), weights)
        weighted_dx = dx if weights is None else w[:, None] * dx

        # A column of ones beside y gives the totals of X from the same pass as X'y.
        dy_and_ones = jnp.pad(dy, ((0, 0), (0, 1)), constant_values=1)
        products = matmul(dx.T, w[:, None] * dy_and_ones)
        x_total = products[:, -1]
        xy = products[:, :-1].reshape(n, *targets)

        weight = jnp.where((w >= 0).all(), w.sum(), jnp.nan)
        y_total = matmul(w, dy).reshape(targets)
        xx = matmul(weighted_dx.T, dx)
        yy = matmul(w, dy**2).reshape(targets)
        return cls(
            weight=Compensated.of(weight),
            x=Totals(x_pivot, x_total),
            y=Totals(y_pivot.reshape(targets), y_total),
            xx=Compensated.of(xx),
            xy=Compensated.of(xy),
            yy=Compensated.of(yy),
        )

    def kept_if(self, condition: jax.Array) -> "Sums":
        """Return these sums if the condition holds, and empty sums otherwise."""
        return jax.tree.map(lambda part: jnp.where(condition, part, 0), self)

    def decayed(self, decay: jax.Array) -> "Sums":
        """Return the sums with every row's weight multiplied by `decay`.

        A decay of 0 also forgets NaN and infinity. A negative decay makes the sums NaN.
        """

        def forget_non_finite(part: jax.Array) -> jax.Array:
            # Finite values stay even at a decay of 0, since the derivative in decay needs them.
            keep = (decay != 0) | jnp.isfinite(part)
            return jnp.where(keep, part, 0)

        sums = jax.tree.map(forget_non_finite, self)
        factor = jnp.where(decay >= 0, decay, jnp.nan)
        return Sums(
            weight=sums.weight.times(factor),
            x=Totals(sums.x.pivot, factor * sums.x.total),
            y=Totals(sums.y.pivot, factor * sums.y.total),
            xx=sums.xx.times(factor),
            xy=sums.xy.times(factor),
            yy=sums.yy.times(factor),
        )

    def _about(self, x_pivot: jax.Array, y_pivot: jax.Array) -> "Sums":
        """Return the sums of the same rows about other pivots, by the module docstring's formula.

        The changes to the products are left pending in the error term of each `Compensated` sum.
        Adding the result to other sums applies them, and its values must not be read before that.
        """
        x = self.x.about(x_pivot, self.weight.value)
        y = self.y.about(y_pivot, self.weight.value)
        dx = self.x.pivot - x_pivot
        dy = self.y.pivot - y_pivot

        xx_change = outer(dx, x.total) + outer(self.x.total, dx)
        xy_change = outer(dx, y.total) + outer(self.x.total, dy)
        yy_change = dy * (y.total + self.y.total)
        return self._replace(
            x=x,
            y=y,
            xx=self.xx.with_pending(xx_change),
            xy=self.xy.with_pending(xy_change),
            yy=self.yy.with_pending(yy_change),
        )

    def merged(self, other: "Sums") -> "Sums":
        """Return the sums of both sets of rows."""
        x_pivot = _common_pivot(self.x, other.x, self.weight.value, other.weight.value)
        y_pivot = _common_pivot(self.y, other.y, self.weight.value, other.weight.value)
        first = self._about(x_pivot, y_pivot)
        second = other._about(x_pivot, y_pivot)
        return Sums(
            weight=first.weight.merged(second.weight),
            x=Totals(x_pivot, first.x.total + second.x.total),
            y=Totals(y_pivot, first.y.total + second.y.total),
            xx=first.xx.merged(second.xx),
            xy=first.xy.merged(second.xy),
            yy=first.yy.merged(second.yy),
        )

    def across(self, axis: Hashable) -> "Sums":
        """Return the merged sums of all the devices along an axis of `shard_map` or `pmap`."""
        x_pivot = _pivot_across_devices(self.x, self.weight.value, axis)
        y_pivot = _pivot_across_devices(self.y, self.weight.value, axis)
        local = self._about(x_pivot, y_pivot)
        return Sums(
            weight=local.weight.across(axis),
            x=Totals(x_pivot, jax.lax.psum(local.x.total, axis)),
            y=Totals(y_pivot, jax.lax.psum(local.y.total, axis)),
            xx=local.xx.across(axis),
            xy=local.xy.across(axis),
            yy=local.yy.across(axis),
        )

    def are_copies(self, axis: Hashable) -> jax.Array:
        """Return whether all the devices along a mapped axis hold copies of the same sums.

        Only the pivots are compared, since different rows almost never have exactly the same means.
        """
        pivots = jax.lax.stop_gradient(jnp.hstack([self.x.pivot, self.y.pivot]))
        return (jax.lax.pmax(pivots, axis) == jax.lax.pmin(pivots, axis)).all()


def outer(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return the outer product of a vector a with b, which is a vector or a number."""
    new_axes = [1] * b.ndim
    return a.reshape(-1, *new_axes) * b


def _subtract_pivot(rows: jax.Array, weights: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """Choose a pivot near the mean of the rows. Return it, and the rows minus it."""
    if weights is None:
        fractions = np.arange(_PIVOT_SAMPLE_SIZE) * _GOLDEN_RATIO % 1
        sample = np.unique((fractions * len(rows)).astype(int))
        pivot = _weighted_mean(rows[sample], jnp.ones(len(sample), rows.dtype))
    else:
        limit = float(jnp.finfo(rows.dtype).max) ** _JUNK_EXPONENT
        has_weight = (weights != 0)[:, None]
        rows = zero_junk(rows, has_weight, limit)
        pivot = _weighted_mean(rows, weights)
    return pivot, rows - pivot


def _weighted_mean(rows: jax.Array, weights: jax.Array) -> jax.Array:
    """Return the mean of the rows, as a constant to autodiff.

    It is measured from one of the rows, so that the mean of a constant column is exact.
    """
    heaviest_row = rows[weights.argmax()]
    shift = ratio(matmul(weights, rows - heaviest_row), weights.sum())
    return jax.lax.stop_gradient(heaviest_row + shift)


def _common_pivot(
    first: Totals, second: Totals, first_weight: jax.Array, second_weight: jax.Array
) -> jax.Array:
    """Return the mean of two sets of rows, as a constant to autodiff.

    It is measured from the pivot of the heavier set, so that an empty set has no effect on it.
    """
    origin = jnp.where(first_weight > second_weight, first.pivot, second.pivot)
    total = first.about(origin, first_weight).total + second.about(origin, second_weight).total
    mean = Totals(origin, total).mean(first_weight + second_weight)
    return jax.lax.stop_gradient(mean)


def _pivot_across_devices(local: Totals, weight: jax.Array, axis: Hashable) -> jax.Array:
    """Return the mean of the rows of all the devices, as a constant to autodiff."""
    local, weight = jax.lax.stop_gradient((local, weight))

    # All devices must measure from one origin near the data. The largest pivot among the devices
    # that have rows will do, or 0 if no device has any.
    candidate = jnp.where(weight > 0, local.pivot, -jnp.inf)
    origin = jnp.nan_to_num(jax.lax.pmax(candidate, axis), neginf=0)

    total = jax.lax.psum(local.about(origin, weight).total, axis)
    return Totals(origin, total).mean(jax.lax.psum(weight, axis))
