"""The mean loss and its derivatives for many lanes at once: from rows, or from moments.

A lane is one fit: a lam, a target, and a row of `theta`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.objective.matrix import Sparse
from jaxreg.objective.moments import Moments
from jaxreg.objective.numerics import Array, is_traced, kernel, matmul
from jaxreg.objective.rows import Rows, weighted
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

    def couplings(self) -> Array:
        """For a single lane: each row's weighted curvature, for each pair of classes."""
        bent = self.bend(jnp.eye(self.family.width, dtype=self.w.dtype))
        return weighted(self.w, bent.reshape(len(bent), -1)).T

    def mean(self, values: Array) -> Array:
        return matmul(self.w, jnp.where(self.w[:, None] > 0, values.sum(-1), 0))


def block_values(block: Rows, task: Task, point: Point) -> Values:
    at = Local(block, task, point)
    loss, slope = task.family.loss(at.eta, at.y), task.family.slope(at.eta, at.y)
    return Values(at.mean(loss), at.back(slope), at.mean(at.curvature()) / task.family.width)


def block_hessian(
    block: Rows, task: Task, point: Point, basis: Array | None, dtype: Any = None
) -> Array:
    """H for a single lane, or basis' H basis without forming H, which keeps small eigenvalues."""
    at, width = Local(block, task, point), task.family.width
    if basis is not None:
        u = at.times(basis.T)
        bent = weighted(at.w, at.bend(u)).swapaxes(0, 1).reshape(len(basis), -1)
        return matmul(bent, u.swapaxes(1, 2).reshape(-1, len(basis)))
    X, couplings = jax.tree.map(lambda a: jnp.asarray(a, dtype), (at.X, at.couplings()))
    grams = X.gram(couplings[0])[None] if width == 1 else jax.lax.map(X.gram, couplings)
    return _tiled(grams, width).astype(at.w.dtype)


def _tiled(grams: Array, width: int) -> Array:
    p = grams.shape[-1]
    return grams.reshape(width, width, p, p).swapaxes(1, 2).reshape(width * p, width * p)


@kernel()
def _couplings(rows: Rows, task: Task, point: Point) -> Array:
    return Local(rows, task, point).couplings()


def _rough_hessian(block: Rows, task: Task, point: Point) -> Array:
    return block_hessian(block, task, point, None, np.float32)


def block_product(block: Rows, task: Task, point: Point, v: Array) -> Array:
    """Each lane's Hessian times its row of v."""
    at = Local(block, task, point)
    return at.back(at.bend(at.times(v)))


def block_diagonal(block: Rows, task: Task, point: Point) -> Array:
    at = Local(block, task, point)
    return at.back(at.curvature(), at.X.squares)


class RowLoss:
    """Each evaluation is one pass over the rows."""

    def __init__(self, data: Any) -> None:
        self.data, self.streamed = data, not isinstance(data, Rows)
        self.sparse = isinstance(data, Rows) and isinstance(data.X, Sparse)
        self._ahead: tuple[Point, Array] | None = None

    def price(self, task: Task, lanes: int) -> float:
        """What a Hessian costs, in iterations."""
        products = len(task.terms.l2) * task.family.width
        return 4.0 if self.sparse else min(products / (2 * max(lanes, 8)), 20.0)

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
        if self.sparse:
            X = jax.device_get(self.data.X.scaled(*jax.device_get(task.coordinates[:2])))
            couplings = np.asarray(_couplings(self.data, task, point))
            return jax.device_put(_tiled(np.stack([*map(X.gram, couplings)]), task.family.width))
        return self.data.sums((block_hessian, task, point, basis))[0]

    def rough_hessian(self, task: Task, point: Point) -> Array | None:
        """H to float32's digits, where that saves enough time to be worth a program of its own."""
        large = self.data.shape[0] * point.theta.size**2 > 2**29
        if self.streamed or is_traced(point) or point.theta.dtype == np.float32 or not large:
            return None
        return self.data.sums((_rough_hessian, task, point))[0]


class Quadratic(NamedTuple):
    """Least squares sees the rows only through Z'Z, Z'y and y'y."""

    zz: Array
    zy: Array  # (targets, n + 1)
    yy: Array

    @property
    def streamed(self) -> bool:
        return False

    def price(self, task: Task, lanes: int) -> float:
        return 20.0

    def values(self, task: Task, point: Point, likely: Point | None = None) -> Values:
        return _quadratic_values(self, point)

    def hessian(self, task: Task, point: Point, basis: Array | None = None) -> Array:
        return self.zz

    def rough_hessian(self, task: Task, point: Point) -> None:
        return None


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
