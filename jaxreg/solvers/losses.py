"""The mean loss and its derivatives for many lanes at once: from rows, or from moments.

A lane is one fit: a lam, a target, and a row of `theta`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.objective.moments import Moments
from jaxreg.objective.numerics import Array, kernel, matmul
from jaxreg.objective.rows import Data, Rows, weighted
from jaxreg.solvers.task import Task


class Point(NamedTuple):
    theta: Array  # (lanes, coefficients)
    target: Array  # (lanes,)
    damping: Array  # curvature lent to a flat family, from 0 to 1


class Values(NamedTuple):
    loss: Array
    gradient: Array
    kappa: Array  # the mean curvature of the rows


class Local:
    """One block of rows at a point. eta has shape (rows, lanes, classes)."""

    def __init__(self, block: Rows, task: Task, point: Point) -> None:
        self.family, self.point, self.task = task.family, point, task
        self.X, y, self.w, offset, _ = task.coordinates.rows(block, task.family)
        self.y, self.eta = self._by_lane(y), self.times(point.theta)
        if offset is not None:
            self.eta += self._by_lane(offset)

    def _by_lane(self, a: Array) -> Array:
        shared = a.shape[1] in (1, self.family.width)
        return a[:, None, :] if shared else a[:, self.point.target, None]

    def times(self, theta: Array) -> Array:
        product = self.X.times(theta.reshape(len(theta) * self.family.width, -1))
        return product.reshape(-1, len(theta), self.family.width)

    def back(self, s: Array, product: Callable[[Array], Array] | None = None) -> Array:
        s = weighted(self.w, s.reshape(len(s), -1))
        return (product or self.X.back)(s).reshape(s.shape[1] // self.family.width, -1)

    def curvature(self) -> Array:
        curvature = self.family.curvature(self.eta, self.y)
        if not self.family.flat:
            return curvature
        spread = self.task.coordinates.spread[self.point.target, None]
        reach = abs(self.eta - self.y) if self.family.location else spread
        lent = abs(self.family.slope(self.eta, self.y)) / jnp.where(reach > 0, reach, 1)
        return jnp.maximum(curvature, 0) + self.point.damping * lent

    def bend(self, change: Array) -> Array:
        if self.family.flat:
            return self.curvature() * change
        return self.family.bend(self.eta, self.y, change)

    def mean(self, values: Array) -> Array:
        return matmul(self.w, jnp.where(self.w[:, None] > 0, values.sum(-1), 0))


def block_values(block: Rows, task: Task, point: Point) -> Values:
    at = Local(block, task, point)
    loss, slope = task.family.loss(at.eta, at.y), task.family.slope(at.eta, at.y)
    return Values(at.mean(loss), at.back(slope), at.mean(at.curvature()) / task.family.width)


def block_hessian(block: Rows, task: Task, point: Point, basis: Array | None) -> Array:
    """H for a single lane, or basis' H basis without forming H, which keeps small eigenvalues."""
    at, width = Local(block, task, point), task.family.width
    if basis is not None:
        u = at.times(basis.T)
        bent = weighted(at.w, at.bend(u)).swapaxes(0, 1).reshape(len(basis), -1)
        return matmul(bent, u.swapaxes(1, 2).reshape(-1, len(basis)))
    if width == 1:
        return at.X.gram(weighted(at.w, at.curvature()[:, 0, 0]))
    coupling = weighted(at.w, at.bend(jnp.eye(width, dtype=at.w.dtype)))
    grams = jax.lax.map(at.X.gram, coupling.reshape(-1, width * width).T)
    p = grams.shape[-1]
    return grams.reshape(width, width, p, p).swapaxes(1, 2).reshape(width * p, width * p)


def block_product(block: Rows, task: Task, point: Point, v: Array) -> Array:
    """Each lane's Hessian times its row of v."""
    at = Local(block, task, point)
    return at.back(at.bend(at.times(v)))


def block_diagonal(block: Rows, task: Task, point: Point) -> Array:
    at = Local(block, task, point)
    return at.back(at.curvature(), at.X.squares)


class RowLoss:
    """Each evaluation is one pass over the rows."""

    def __init__(self, data: Data) -> None:
        self.data, self.streamed = data, not isinstance(data, Rows)
        self._ahead: tuple[Point, Array] | None = None

    def values(self, task: Task, point: Point, likely: Point | None = None) -> Values:
        """`likely` is where the Hessian may be asked for next: a stream shares one pass."""
        if likely is None or not self.streamed:
            return self.data.sums((block_values, task, point))[0]
        jobs = (block_values, task, point), (block_hessian, task, likely, None)
        values, hessian = self.data.sums(*jobs)
        self._ahead = likely, hessian
        return values

    def hessian(self, task: Task, point: Point, basis: Array | None = None) -> Array:
        if basis is None and self._ahead and all(map(np.array_equal, self._ahead[0], point)):
            return self._ahead[1]
        return self.data.sums((block_hessian, task, point, basis))[0]


class Quadratic(NamedTuple):
    """Least squares sees the rows only through Z'Z, Z'y and y'y."""

    zz: Array
    zy: Array  # (targets, n + 1)
    yy: Array

    @property
    def streamed(self) -> bool:
        return False

    def values(self, task: Task, point: Point, likely: Point | None = None) -> Values:
        return _quadratic_values(self, point)

    def hessian(self, task: Task, point: Point, basis: Array | None = None) -> Array:
        return self.zz


@kernel()
def make_quadratic(moments: Moments, task: Task) -> Quadratic:
    centre, inverse, shift = task.coordinates[:3]
    sums, n = moments.about(jnp.concatenate([centre, shift])), len(centre)
    edge = jnp.concatenate([sums.weight[None], sums.first[:n]])
    zz = jnp.block([[edge[None]], [edge[1:, None], sums.xx]]) * inverse * inverse[:, None]
    zy = jnp.concatenate([sums.first[None, n:], sums.xy]).T * inverse
    return Quadratic(zz / sums.weight, zy / sums.weight, sums.second[n:] / sums.weight)


@kernel()
def _quadratic_values(loss: Quadratic, point: Point) -> Values:
    zy = loss.zy[point.target]
    gradient = matmul(point.theta, loss.zz) - zy
    value = (loss.yy[point.target] + (point.theta * (gradient - zy)).sum(-1)) / 2
    return Values(jnp.maximum(value, 0), gradient, jnp.ones_like(value))
