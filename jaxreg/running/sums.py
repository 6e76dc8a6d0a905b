"""Weighted sums of X and y and of their products, about a pivot that follows the mean.

No large mean is ever squared, so none costs the sums any digits. To merge two sets of rows, each is
moved to a common pivot. If the rows less their pivot grow by d, their sum s and their sum of
products S become

    s' = s + W d        S' = S + d s'^T + s d^T

This holds for any pivot. So the pivots are constants to autodiff, and even a set of rows with no
weight has its derivatives.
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

# So many rows place the pivot of a batch with no weights, which saves a pass over the rest.
_SAMPLE = 128
_GOLDEN = (5**0.5 - 1) / 2  # its multiples are spread evenly, whatever period the rows have


class Totals(NamedTuple):
    """The weighted sum of X or of y, less a pivot."""

    pivot: jax.Array
    total: jax.Array

    def mean(self, weight: jax.Array) -> jax.Array:
        return self.pivot + ratio(self.total, weight)

    def about(self, pivot: jax.Array, weight: jax.Array) -> "Totals":
        return Totals(pivot, self.total + weight * (self.pivot - pivot))


class Sums(NamedTuple):
    """For n features. Where y has several targets, its sums have a last axis of them."""

    weight: Compensated
    x: Totals  # (n,)
    y: Totals
    xx: Compensated  # (n, n)
    xy: Compensated  # (n,)
    yy: Compensated  # each target's own sum of squares

    @classmethod
    def empty(cls, n: int, targets: tuple[int, ...], dtype: DTypeLike) -> "Sums":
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
        """For X of shape (m, n). A negative weight makes the total weight NaN."""
        targets = y.shape[1:]
        w = jnp.ones(len(X), X.dtype) if weights is None else weights
        x_pivot, dx = _about_pivot(X, weights)
        y_pivot, dy = _about_pivot(y.reshape(len(y), -1), weights)
        weighted_dx = dx if weights is None else w[:, None] * dx
        # One more column gives the totals of X from the same pass as its products with y.
        products = matmul(dx.T, w[:, None] * jnp.pad(dy, ((0, 0), (0, 1)), constant_values=1))
        return cls(
            weight=Compensated.of(jnp.where((w >= 0).all(), w.sum(), jnp.nan)),
            x=Totals(x_pivot, products[:, -1]),
            y=Totals(y_pivot.reshape(targets), matmul(w, dy).reshape(targets)),
            xx=Compensated.of(matmul(weighted_dx.T, dx)),
            xy=Compensated.of(products[:, :-1].reshape(len(products), *targets)),
            yy=Compensated.of(matmul(w, dy**2).reshape(targets)),
        )

    def kept_if(self, condition: jax.Array) -> "Sums":
        """These sums, or else empty ones."""
        return jax.tree.map(lambda a: jnp.where(condition, a, 0), self)

    def decayed(self, decay: jax.Array) -> "Sums":
        """With each row's weight times `decay`. At 0 even a NaN is forgotten."""
        sums = jax.tree.map(lambda a: jnp.where((decay != 0) | jnp.isfinite(a), a, 0), self)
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
        """The same rows about other pivots. The products are fit only to be added to others."""
        x = self.x.about(x_pivot, self.weight.value)
        y = self.y.about(y_pivot, self.weight.value)
        dx = self.x.pivot - x_pivot
        dy = self.y.pivot - y_pivot
        return self._replace(
            x=x,
            y=y,
            xx=self.xx.with_pending(outer(dx, x.total) + outer(self.x.total, dx)),
            xy=self.xy.with_pending(outer(dx, y.total) + outer(self.x.total, dy)),
            yy=self.yy.with_pending(dy * (y.total + self.y.total)),
        )

    def merged(self, other: "Sums") -> "Sums":
        weights = self.weight.value, other.weight.value
        x_pivot = _common_pivot(self.x, other.x, *weights)
        y_pivot = _common_pivot(self.y, other.y, *weights)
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
        """Those of all the devices along a mapped axis, merged."""
        x_pivot = _pooled_pivot(self.x, self.weight.value, axis)
        y_pivot = _pooled_pivot(self.y, self.weight.value, axis)
        own = self._about(x_pivot, y_pivot)
        return Sums(
            weight=own.weight.across(axis),
            x=Totals(x_pivot, jax.lax.psum(own.x.total, axis)),
            y=Totals(y_pivot, jax.lax.psum(own.y.total, axis)),
            xx=own.xx.across(axis),
            xy=own.xy.across(axis),
            yy=own.yy.across(axis),
        )

    def are_copies(self, axis: Hashable) -> jax.Array:
        """Whether all the devices along a mapped axis have the very same pivots, and so rows."""
        pivots = jax.lax.stop_gradient(jnp.hstack([self.x.pivot, self.y.pivot]))
        return (jax.lax.pmax(pivots, axis) == jax.lax.pmin(pivots, axis)).all()


def outer(a: jax.Array, b: jax.Array) -> jax.Array:
    """Of a vector with a vector or a number."""
    return a.reshape(-1, *[1] * b.ndim) * b


def _mean_of_rows(rows: jax.Array, weights: jax.Array) -> jax.Array:
    """It is taken about one of the rows, so that a constant column's is exactly its value."""
    heaviest = rows[weights.argmax()]
    return jax.lax.stop_gradient(heaviest + ratio(matmul(weights, rows - heaviest), weights.sum()))


def _about_pivot(rows: jax.Array, weights: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """A point near the mean of the rows, and the rows less that point.

    Junk in a row of weight 0 becomes 0. Sane values stay, for the derivative in that weight.
    """
    if weights is None:
        places = np.unique((np.arange(_SAMPLE) * _GOLDEN % 1 * len(rows)).astype(int))
        pivot = _mean_of_rows(rows[places], jnp.ones(len(places), rows.dtype))
    else:
        sane = float(jnp.finfo(rows.dtype).max) ** (1 / 3)
        rows = jnp.where((weights != 0)[:, None] | (jnp.abs(rows) < sane), rows, 0)
        pivot = _mean_of_rows(rows, weights)
    return pivot, rows - pivot


def _common_pivot(
    first: Totals, second: Totals, first_weight: jax.Array, second_weight: jax.Array
) -> jax.Array:
    """The mean of both. It is found from the heavier one's, so an empty side changes nothing."""
    base = jnp.where(first_weight > second_weight, first.pivot, second.pivot)
    total = first.about(base, first_weight).total + second.about(base, second_weight).total
    return jax.lax.stop_gradient(Totals(base, total).mean(first_weight + second_weight))


def _pooled_pivot(own: Totals, weight: jax.Array, axis: Hashable) -> jax.Array:
    """The mean over the devices."""
    own, weight = jax.lax.stop_gradient((own, weight))
    base = jax.lax.pmax(jnp.where(weight > 0, own.pivot, -jnp.inf), axis)
    base = jnp.nan_to_num(base, neginf=0)
    total = jax.lax.psum(own.about(base, weight).total, axis)
    return Totals(base, total).mean(jax.lax.psum(weight, axis))
