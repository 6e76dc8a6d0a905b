"""Least squares in which each target has its own lam for each group of columns.

No factorization serves two such targets, but each product of conjugate gradients serves them all.
Turning a group to its principal axes leaves its penalty as it is, and makes the diagonal a good
preconditioner. On wide data it also cuts each group down to the span of the rows.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxreg.design.block import Block
from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array, Operator, dot, largest, ratio
from jaxreg.linalg.cg import conjugate_gradients
from jaxreg.linalg.products import matmul
from jaxreg.objective.status import Status, error_scale
from jaxreg.paths.fits import Fits
from jaxreg.paths.progress import listener
from jaxreg.paths.regression import Regression

_WORTH_TURNING = 8  # columns; a smaller group adds few steps to conjugate gradients
_TARGETS_AT_ONCE = 256  # enough for BLAS, and few enough for the cache
_MOST_PRODUCTS = 500  # in one solve


class Axes(NamedTuple):
    """Some coefficients as they are, then each turned group's along its axes."""

    kept: np.ndarray
    turned: list[tuple[np.ndarray, np.ndarray]]  # a group's entries, and a row for each axis
    group: np.ndarray  # that of each new coordinate
    ridge: np.ndarray  # and its factor
    size: int  # of theta

    @classmethod
    def of(
        cls, group: np.ndarray, ridge: np.ndarray, find: Callable[[np.ndarray], np.ndarray] | None
    ) -> "Axes":
        """`find(entries)` gives the axes of those columns, once each has a factor of 1."""
        live = ridge > 0
        large = np.flatnonzero(np.bincount(group, live) >= _WORTH_TURNING)
        members = [np.flatnonzero(live & (group == at)) for at in large]
        turned = [(own, find(own) / ridge[own] ** 0.5) for own in members] if find else []
        kept = np.flatnonzero(~(live & np.isin(group, large) & bool(turned)))
        return cls(
            kept=kept,
            turned=turned,
            group=np.concatenate([group[kept], *(group[own[: len(a)]] for own, a in turned)]),
            ridge=np.concatenate([ridge[kept], *(np.ones(len(a)) for _, a in turned)]),
            size=len(group),
        )

    def along(self, v: Array) -> np.ndarray:
        """Rows of Z, or gradients, in the new coordinates."""
        parts = (matmul(v[:, own], axes.T) for own, axes in self.turned)
        return np.concatenate([v[:, self.kept], *parts], axis=1)

    def theta(self, new: np.ndarray) -> np.ndarray:
        theta, start = np.zeros((len(new), self.size)), len(self.kept)
        theta[:, self.kept] = new[:, :start]
        for own, axes in self.turned:
            theta[:, own] = matmul(new[:, start : start + len(axes)], axes)
            start += len(axes)
        return theta


def _gram_product(block: Block, v: Array) -> tuple[Array]:
    return (block.X.rmatvec(block.weights[:, None] * block.X.matvec(v)),)


def _moments(block: Block) -> tuple[Array, Array]:
    weights = block.weights[:, None]
    return block.X.rmatvec(weights * block.y), block.X.gram_diagonal(weights)[0]


class BandedSquares:
    """For a regression whose penalty has the same lam in each group. `index` gives the groups."""

    def __init__(self, regression: Regression, index: np.ndarray) -> None:
        self.regression, self.group = regression, np.append(0, index)
        self.ridge = ridge = np.asarray(regression.scaled_penalty.l2 / regression.moments.weight)
        self.times: Operator  # by Z'Z, in the new coordinates
        if regression.plan.gram:
            zz, self.zy = map(np.asarray, regression.gram[:2])

            def eigenvectors(own: np.ndarray) -> np.ndarray:
                root = ridge[own] ** 0.5
                return np.asarray(dense.eigh(zz[np.ix_(own, own)] / root / root[:, None])[1].T)

            self.axes = Axes.of(self.group, ridge, eigenvectors)
            turned = self.axes.along(self.axes.along(zz).T)
            self.times, self.diagonal = partial(matmul, b=turned), turned.diagonal()
            return
        self.zy, self.diagonal = self._sum(_moments, outputs=regression.targets)  # type: ignore[assignment]
        self.axes, self.times = Axes.of(self.group, ridge, None), self._by_gram
        if regression.plan.compress:
            self._compress()

    def _compress(self) -> None:
        scaling, (z, _, weights, _) = (
            self.regression.scaling,
            self.regression.explicit(self.regression.scaling),
        )
        z = (
            np.c_[np.full(len(z), scaling.inv_scale[0]), z]
            * (weights / scaling.weight)[:, None] ** 0.5
        )

        def singular_vectors(own: np.ndarray) -> np.ndarray:
            columns = z[:, own] / self.ridge[own] ** 0.5
            return scipy.linalg.svd(columns.T, full_matrices=False, check_finite=False)[0].T

        self.axes = Axes.of(self.group, self.ridge, singular_vectors)
        narrow = self.axes.along(z)
        self.times, self.diagonal = (
            lambda v: matmul(matmul(v, narrow.T), narrow),
            (narrow**2).sum(0),
        )

    def _sum(
        self, function: Callable[..., tuple[Array, ...]], *args: Array, outputs: int
    ) -> tuple[Array, ...]:
        return self.regression.scaled_design.sum(function, *args, outputs=outputs)

    def _by_gram(self, v: Array) -> Array:
        """By Z'Z, in the regression's own coordinates."""
        if self.regression.plan.gram:
            return matmul(v, self.regression.gram.zz)
        return self._sum(_gram_product, v, outputs=len(v))[0]

    def added(self, lams: np.ndarray) -> np.ndarray:
        """The penalty's Hessian in the new coordinates, for lams of shape (targets, groups)."""
        return lams[:, self.axes.group] * self.axes.ridge

    def solve(
        self, lams: np.ndarray, rhs: np.ndarray, accuracy: float, start: np.ndarray | None = None
    ) -> np.ndarray:
        """H^-1 rhs for each target, in the new coordinates."""
        found = np.zeros(rhs.shape) if start is None else start.copy()
        for first in range(0, len(rhs), _TARGETS_AT_ONCE):
            own = slice(first, first + _TARGETS_AT_ONCE)
            added = self.added(lams if len(lams) == 1 else lams[own])
            found[own] += self._correction(added, rhs[own], found[own], accuracy)
        return found

    def _correction(
        self, added: np.ndarray, rhs: np.ndarray, start: np.ndarray, accuracy: float
    ) -> Array:
        inverse = ratio(1.0, self.diagonal + added)
        enough = accuracy**2 * dot(rhs, inverse * rhs)

        def times(v: Array) -> Array:
            return self.times(v) + added * v

        return conjugate_gradients(
            times,
            rhs - times(start),
            lambda r: inverse * r,
            lambda s: s.size <= enough,
            _MOST_PRODUCTS,
        ).x

    def fits(self, lams: np.ndarray) -> Fits:
        """A fit is CONVERGED only if its own ridge bounds its error. The caller mends the rest."""
        regression, scaling, eps = self.regression, self.regression.scaling, self.regression.eps
        theta = self.axes.theta(self.solve(lams, self.axes.along(self.zy), accuracy=eps**0.75))
        is_slope, added = np.arange(theta.shape[1]) > 0, lams[:, self.group] * self.ridge
        gradient = abs(self._by_gram(theta) + added * theta - self.zy) + eps * largest(theta)
        # The Hessian is at least the ridge. The intercept has its own curvature of 1.
        least = np.where(is_slope & scaling.live, added, 1)
        error = np.sqrt(dot(gradient, gradient / least) / least)
        residual = largest(error / error_scale(theta, is_slope, scaling.y_spread[:, None], eps)).T
        met = residual <= regression.tolerances.tol * regression.slack
        listener.get()(int(met.sum()))
        code = np.where(met, Status.CONVERGED, Status.MAX_STEPS).astype(np.int32)
        return Fits(np.asarray(scaling.to_original(theta))[None], np.asarray(residual), code)
