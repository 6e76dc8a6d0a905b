"""Least squares in which each target has its own lam for each group of columns.

In standardized coordinates (`jaxreg/newton/`), target t has the normal equations

    (Z'Z + diag(lams[t, group] * ridge)) theta_t = Z'y_t,

where `group` and `ridge` hold each coefficient's group and L2 factor. The matrix differs between
targets, so no one factorization serves them. But a product with Z'Z serves them all at once, so
they are solved together by conjugate gradients.

Each large group is first rotated to its principal axes. That leaves its penalty a ridge, and makes
its block of Z'Z diagonal, so that the diagonal is a good preconditioner. On wide data it also cuts
the group down to as many coordinates as there are rows.

`spec.py` calls `fits` for the final fit. `slopes.py` calls `solve` during the search for the lams.
Every array of coefficients has a row for each target.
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

# A group with fewer columns is not rotated, since it adds few steps to conjugate gradients.
_MIN_ROTATED_COLUMNS = 8

# This many targets are enough for BLAS to be efficient, and few enough to stay in the cache.
_TARGETS_AT_ONCE = 256

# One solve takes at most this many products. A final fit that needs more is then solved alone.
_MAX_PRODUCTS = 500

# A final fit aims for a relative residual of eps to this power. That leaves room above rounding,
# and is far enough below the tolerance for a loose bound on the error to pass.
_FINAL_ACCURACY_POWER = 0.75


class _RotatedGroup(NamedTuple):
    """A group whose coefficients are coordinates @ axes."""

    entries: np.ndarray  # its indices in theta
    axes: np.ndarray  # (axes, entries)


class Axes(NamedTuple):
    """The change from theta to the rotated coordinates, in which conjugate gradients run.

    Those are the entries that are not rotated, followed by each rotated group's axes in turn.
    """

    unrotated: np.ndarray  # indices in theta
    rotated: list[_RotatedGroup]
    group: np.ndarray  # the group of each new coordinate
    ridge: np.ndarray  # the L2 factor of each new coordinate
    size: int  # the length of theta

    @classmethod
    def identity(cls, group: np.ndarray, ridge: np.ndarray) -> "Axes":
        """Return coordinates that are those of theta itself."""
        size = len(group)
        return cls(unrotated=np.arange(size), rotated=[], group=group, ridge=ridge, size=size)

    @classmethod
    def principal(
        cls, group: np.ndarray, ridge: np.ndarray, find_axes: Callable[[np.ndarray], np.ndarray]
    ) -> "Axes":
        """Return coordinates along the principal axes of each large group's penalized columns.

        A rotation preserves a ridge only if the factors are equal. So `find_axes(entries)` must
        return, as rows, the principal axes of those columns after division by sqrt(ridge).
        """
        penalized = ridge > 0
        group_sizes = np.bincount(group, penalized)
        large_groups = np.flatnonzero(group_sizes >= _MIN_ROTATED_COLUMNS)
        unrotated = np.flatnonzero(~(penalized & np.isin(group, large_groups)))

        rotated = []
        new_group = [group[unrotated]]
        new_ridge = [ridge[unrotated]]
        for number in large_groups:
            entries = np.flatnonzero(penalized & (group == number))
            axes = find_axes(entries) / ridge[entries] ** 0.5
            rotated.append(_RotatedGroup(entries, axes))
            new_group.append(np.full(len(axes), number, group.dtype))
            new_ridge.append(np.ones(len(axes)))

        return cls(
            unrotated=unrotated,
            rotated=rotated,
            group=np.concatenate(new_group),
            ridge=np.concatenate(new_ridge),
            size=len(group),
        )

    def to_rotated(self, v: Array) -> np.ndarray:
        """Return rows of Z, or gradients with respect to theta, in the rotated coordinates."""
        parts = [v[:, self.unrotated]]
        for entries, axes in self.rotated:
            parts.append(matmul(v[:, entries], axes.T))
        return np.concatenate(parts, axis=1)

    def theta(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the theta that has these rotated coordinates."""
        theta = np.zeros((len(coordinates), self.size))
        start = len(self.unrotated)
        theta[:, self.unrotated] = coordinates[:, :start]

        for entries, axes in self.rotated:
            end = start + len(axes)
            theta[:, entries] = matmul(coordinates[:, start:end], axes)
            start = end
        return theta


def _gram_product(block: Block, v: Array) -> tuple[Array]:
    """Return a block's share of Z'Z v, for each row of v."""
    return (block.X.rmatvec(block.weights[:, None] * block.X.matvec(v)),)


def _zy_and_diagonal(block: Block) -> tuple[Array, Array]:
    """Return a block's share of Z'y and of the diagonal of Z'Z."""
    weights = block.weights[:, None]
    return block.X.rmatvec(weights * block.y), block.X.gram_diagonal(weights)[0]


class BandedSquares:
    """Solves the normal equations of all the targets together.

    The regression's ridge gives the columns' factors, before any group's lam. `index` holds the
    group of each column of X. The methods take lams of shape (1 or targets, groups).
    """

    zy: Array  # Z'y, in the coordinates of theta
    axes: Axes
    times: Operator  # multiplies by Z'Z, in the rotated coordinates
    diagonal: Array  # of Z'Z, in the rotated coordinates

    def __init__(self, regression: Regression, index: np.ndarray) -> None:
        self.regression = regression
        self.group = np.append(0, index)  # The intercept has no penalty, so any group will do.
        self.ridge = np.asarray(regression.scaled_penalty.l2 / regression.moments.weight)

        if regression.plan.gram:
            self.zy = np.asarray(regression.gram.zy)
            self._rotate_gram()
            return

        rows = regression.scaled_design
        self.zy, diagonal = rows.sum(_zy_and_diagonal, outputs=regression.targets)
        if regression.plan.compress:
            self._rotate_rows()
        else:
            # With neither Z'Z nor a dense Z, the axes are not known. Each product reads the rows.
            self.axes = Axes.identity(self.group, self.ridge)
            self.times = self._unrotated_times
            self.diagonal = diagonal

    def _rotate_gram(self) -> None:
        """Set the axes, products and diagonal from the eigenvectors of each group's Z'Z."""
        zz = np.asarray(self.regression.gram.zz)

        def eigenvectors(entries: np.ndarray) -> np.ndarray:
            root = self.ridge[entries] ** 0.5
            _, vectors = dense.eigh(zz[np.ix_(entries, entries)] / root / root[:, None])
            return np.asarray(vectors.T)

        self.axes = Axes.principal(self.group, self.ridge, eigenvectors)
        rotated_zz = self.axes.to_rotated(self.axes.to_rotated(zz).T)
        self.times = partial(matmul, b=rotated_zz)
        self.diagonal = rotated_zz.diagonal()

    def _rotate_rows(self) -> None:
        """Set the axes, products and diagonal from the thin SVD of each group of a wide Z."""
        scaling = self.regression.scaling
        z, _, weights, _ = self.regression.explicit(scaling)

        # With the roots of the weights in its rows, z'z is the weighted Z'Z.
        intercept_column = np.full(len(z), scaling.inv_scale[0])
        root_weights = (weights / scaling.weight)[:, None] ** 0.5
        z = np.c_[intercept_column, z] * root_weights

        def singular_vectors(entries: np.ndarray) -> np.ndarray:
            columns = z[:, entries] / self.ridge[entries] ** 0.5
            vectors, _, _ = scipy.linalg.svd(columns.T, full_matrices=False, check_finite=False)
            return vectors.T

        self.axes = Axes.principal(self.group, self.ridge, singular_vectors)
        rotated_z = self.axes.to_rotated(z)
        self.times = lambda v: matmul(matmul(v, rotated_z.T), rotated_z)
        self.diagonal = (rotated_z**2).sum(0)

    def _unrotated_times(self, v: Array) -> Array:
        """Return Z'Z v for each row of v, in the coordinates of theta."""
        if self.regression.plan.gram:
            return matmul(v, self.regression.gram.zz)
        [product] = self.regression.scaled_design.sum(_gram_product, v, outputs=len(v))
        return product

    def penalty_diagonal(self, lams: np.ndarray) -> np.ndarray:
        """Return what the penalty adds to the diagonal of Z'Z, in the rotated coordinates."""
        return lams[:, self.axes.group] * self.axes.ridge

    def solve(
        self, lams: np.ndarray, rhs: np.ndarray, accuracy: float, start: np.ndarray | None = None
    ) -> np.ndarray:
        """Return (Z'Z + penalty)^-1 rhs for each target, all in the rotated coordinates.

        `accuracy` is the residual to aim for, relative to rhs. `start` is a guess at the result.
        """
        solution = np.zeros(rhs.shape) if start is None else start.copy()
        for first in range(0, len(rhs), _TARGETS_AT_ONCE):
            targets = slice(first, first + _TARGETS_AT_ONCE)
            added = self.penalty_diagonal(lams if len(lams) == 1 else lams[targets])
            solution[targets] += self._correction(added, rhs[targets], solution[targets], accuracy)
        return solution

    def _correction(
        self, added: np.ndarray, rhs: np.ndarray, start: np.ndarray, accuracy: float
    ) -> Array:
        """Return what to add to `start`, by conjugate gradients with Jacobi's preconditioner."""
        inverse_diagonal = ratio(1.0, self.diagonal + added)
        goal = accuracy**2 * dot(rhs, inverse_diagonal * rhs)

        def times(v: Array) -> Array:
            return self.times(v) + added * v

        def precondition(residual: Array) -> Array:
            return inverse_diagonal * residual

        search = conjugate_gradients(
            times, rhs - times(start), precondition, lambda cg: cg.size <= goal, _MAX_PRODUCTS
        )
        return search.x

    def fits(self, lams: np.ndarray) -> Fits:
        """Return the fit of each target, in the units of X, as a path of length 1.

        A fit is CONVERGED only if a bound on its error proves it. The caller solves the rest alone.
        """
        regression = self.regression
        accuracy = regression.eps**_FINAL_ACCURACY_POWER
        theta = self.axes.theta(self.solve(lams, self.axes.to_rotated(self.zy), accuracy))

        residual = self._relative_error_bound(lams, theta)
        converged = residual <= regression.tolerances.tol * regression.slack
        listener.get()(int(converged.sum()))

        code = np.where(converged, Status.CONVERGED, Status.MAX_STEPS).astype(np.int32)
        theta = np.asarray(regression.scaling.to_original(theta))
        return Fits(theta=theta[None], residual=np.asarray(residual), code=code)

    def _relative_error_bound(self, lams: np.ndarray, theta: np.ndarray) -> Array:
        """Return a bound on the relative error of each target's theta, with shape (1, targets).

        If the Hessian is at least a diagonal D, then for the gradient g, the error of coefficient j
        is at most sqrt(g' D^-1 g / D_j). The penalty gives such a D.
        """
        scaling = self.regression.scaling
        eps = self.regression.eps
        is_slope = np.arange(theta.shape[1]) > 0

        penalty_curvature = lams[:, self.group] * self.ridge
        gradient = abs(self._unrotated_times(theta) + penalty_curvature * theta - self.zy)
        gradient = gradient + eps * largest(theta)  # Rounding may hide this much more.

        # The intercept has no penalty, but the loss gives it a curvature of 1.
        min_curvature = np.where(is_slope & scaling.live, penalty_curvature, 1)
        error = np.sqrt(dot(gradient, gradient / min_curvature) / min_curvature)

        scale = error_scale(theta, is_slope, scaling.y_spread[:, None], eps)
        return largest(error / scale).T
