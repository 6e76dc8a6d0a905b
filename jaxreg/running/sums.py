"""The weighted means of X and y, and their sums of products about those means.

Two sets of rows a and b, whose means differ by d, are merged by

    S = S_a + S_b + (W_a W_b / W) d d'

(Chan, Golub and LeVeque, 1983). No large mean is ever squared, so none costs the sums any digits.
"""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxreg.design.moments import sample_pivot
from jaxreg.linalg.arrays import ratio
from jaxreg.linalg.compensated import Compensated
from jaxreg.linalg.loops import choose
from jaxreg.linalg.products import matmul


class Sums(NamedTuple):
    """For n features. Where y has several targets, its three sums have a last axis of them."""

    weight: Compensated
    x_mean: Compensated  # (n,)
    y_mean: Compensated
    xx: Compensated  # (n, n)
    xy: Compensated  # (n,)
    yy: Compensated  # each target's own sum of squares

    @classmethod
    def empty(cls, n: int, targets: tuple[int, ...], dtype: DTypeLike) -> "Sums":
        shapes = (), (n,), targets, (n, n), (n, *targets), targets
        return cls._make(Compensated.of(jnp.zeros(shape, dtype)) for shape in shapes)

    @classmethod
    def of_rows(cls, X: jax.Array, y: jax.Array, weights: jax.Array | None) -> "Sums":
        """For X of shape (m, n). A negative weight makes the total weight NaN."""
        targets = y.shape[1:]
        y = y.reshape(len(y), -1)
        w = jnp.ones(len(X), X.dtype) if weights is None else weights
        x_pivot, dx = _about_pivot(X, weights)
        y_pivot, dy = _about_pivot(y, weights)
        weighted_dx = dx if weights is None else w[:, None] * dx
        # One more column gives the totals of X from the same pass as its products with y.
        products = matmul(dx.T, w[:, None] * jnp.pad(dy, ((0, 0), (0, 1)), constant_values=1))
        x_total = products[:, -1]
        y_total = matmul(w, dy)
        weight = w.sum()
        x_shift = ratio(x_total, weight)
        y_shift = ratio(y_total, weight)
        xy = products[:, :-1] - jnp.outer(x_total, y_shift)
        yy = matmul(w, dy**2) - y_total * y_shift
        return cls(
            weight=Compensated.of(jnp.where((w >= 0).all(), weight, jnp.nan)),
            x_mean=Compensated.of(x_pivot).plus(x_shift),
            y_mean=Compensated.of(y_pivot.reshape(targets)).plus(y_shift.reshape(targets)),
            xx=Compensated.of(matmul(weighted_dx.T, dx) - jnp.outer(x_total, x_shift)),
            xy=Compensated.of(xy.reshape(len(xy), *targets)),
            yy=Compensated.of(yy.reshape(targets)),
        )

    def kept_if(self, condition: jax.Array) -> "Sums":
        """These sums, or else empty ones."""
        return jax.tree.map(lambda a: jnp.where(condition, a, 0), self)

    def decayed(self, decay: jax.Array) -> "Sums":
        """With each row's weight times `decay`. At 0 even a NaN is forgotten."""
        factor = jnp.where(decay >= 0, decay, jnp.nan)
        scaled = self._replace(
            weight=self.weight.times(factor),
            xx=self.xx.times(factor),
            xy=self.xy.times(factor),
            yy=self.yy.times(factor),
        )
        return scaled.kept_if(decay != 0)

    def merged(self, other: "Sums") -> "Sums":
        weight = self.weight.merged(other.weight)
        own_share = ratio(self.weight.value, weight.value)
        other_share = ratio(other.weight.value, weight.value)
        dx = other.x_mean.minus(self.x_mean)
        dy = other.y_mean.minus(self.y_mean)
        between = self.weight.value * other_share

        # The heavier side's mean is the one that moves, so that an empty side changes nothing.
        other_is_heavier = other_share > own_share
        step = jnp.where(other_is_heavier, -own_share, other_share)
        return Sums(
            weight=weight,
            x_mean=choose(other_is_heavier, other.x_mean, self.x_mean).plus(step * dx),
            y_mean=choose(other_is_heavier, other.y_mean, self.y_mean).plus(step * dy),
            xx=self.xx.merged(other.xx, _outer(between * dx, dx)),
            xy=self.xy.merged(other.xy, _outer(between * dx, dy)),
            yy=self.yy.merged(other.yy, between * dy * dy),
        )

    def across(self, axis: Hashable) -> "Sums":
        """Those of all the devices along a mapped axis, merged."""
        own_weight = self.weight.value
        weight = _total(self.weight, 0, axis)
        share = ratio(own_weight, weight.value)
        x_mean, dx = _pooled_mean(self.x_mean, share, axis)
        y_mean, dy = _pooled_mean(self.y_mean, share, axis)
        return Sums(
            weight=weight,
            x_mean=x_mean,
            y_mean=y_mean,
            xx=_total(self.xx, _outer(own_weight * dx, dx), axis),
            xy=_total(self.xy, _outer(own_weight * dx, dy), axis),
            yy=_total(self.yy, own_weight * dy * dy, axis),
        )

    def are_copies(self, axis: Hashable) -> jax.Array:
        """Whether all the devices along a mapped axis have the same weight, means and y'y."""
        parts = self.weight, self.x_mean, self.y_mean, self.yy
        marks = jax.lax.stop_gradient(jnp.hstack([part.value for part in parts]))
        return (jax.lax.pmax(marks, axis) == jax.lax.pmin(marks, axis)).all()


def _outer(a: jax.Array, b: jax.Array) -> jax.Array:
    """Of a vector with a vector or a number."""
    return a.reshape(-1, *[1] * b.ndim) * b


def _about_pivot(rows: jax.Array, weights: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """A point near the mean of the rows, and the rows less that point.

    Junk in a row of weight 0 becomes 0. Sane values stay, for the derivative in that weight.
    """
    if weights is None:
        weights = jnp.ones(len(rows), rows.dtype)
    else:
        sane = float(jnp.finfo(rows.dtype).max) ** (1 / 3)
        rows = jnp.where((weights != 0)[:, None] | (jnp.abs(rows) < sane), rows, 0)
    pivot = sample_pivot(jax.lax.stop_gradient(rows), jax.lax.stop_gradient(weights))
    pivot = jnp.where(weights.any(), pivot, 0)
    return pivot, rows - pivot


def _pooled_mean(
    mean: Compensated, share: jax.Array, axis: Hashable
) -> tuple[Compensated, jax.Array]:
    """The mean over the devices, and how far this device's own lies from it."""
    candidate = jnp.where(share > 0, jax.lax.stop_gradient(mean.value), -jnp.inf)
    pivot = Compensated.of(jnp.nan_to_num(jax.lax.pmax(candidate, axis), neginf=0))
    distance = mean.minus(pivot)
    shift = jax.lax.psum(share * distance, axis)
    return pivot.plus(shift), distance - shift


def _total(own: Compensated, between: jax.Array | float, axis: Hashable) -> Compensated:
    value, rest = jax.lax.psum((own.value, own.error + between), axis)
    return Compensated.of(value).plus(rest)
