"""Draws of wide ridge regression, each from its own rows and columns of the one kernel X X'."""

import numpy as np
from scipy.linalg import lapack

from jaxreg.design.host import HostDesign
from jaxreg.linalg.products import crossproduct, matmul
from jaxreg.objective.status import Status
from jaxreg.paths.draws.shared import FullFit
from jaxreg.paths.problem import Fits


class Dual:
    """It works on the narrow columns, scaled so that the penalty is half the slopes' squares."""

    def __init__(self, full: FullFit) -> None:
        self.full, (narrow, self.compression) = full, full.regression.compressed
        design = narrow.design()
        assert isinstance(design, HostDesign)
        self.scale = (full.lam * self.compression.ridge) ** -0.5
        self.x, self.weights = self.compression.x * self.scale, design.weights
        self.y = (design.y if design.offset is None else design.y - design.offset)[:, 0]
        self.kernel = crossproduct(self.x.T)

    def fits(self, counts: np.ndarray) -> Fits:
        regression, weights = self.full.regression, counts * self.weights
        slopes = matmul(np.array([self._multipliers(own) for own in weights]), self.x)
        errors = matmul(slopes, self.x.T) - self.y
        first = -np.average(errors, 1, weights)[:, None] * regression.intercept
        gradient = matmul(weights * (errors + first), self.x) + slopes
        theta = self.compression.expand(np.hstack([first, slopes * self.scale]), regression.scaling)
        residual = self._residual(theta, gradient)[:, None]
        met = residual <= regression.tolerances.inner_tol
        code = np.where(met, Status.CONVERGED, Status.MAX_STEPS)
        return Fits(theta=theta[:, None], residual=residual, code=code)

    def _multipliers(self, weights: np.ndarray) -> np.ndarray:
        """The slopes as a sum of the rows. With an intercept, the multipliers sum to 0."""
        rows, multipliers = np.flatnonzero(weights), np.zeros(len(weights))
        system = self.kernel.take(rows, 0).take(rows, 1)
        system.flat[:: len(rows) + 1] += 1 / weights[rows]
        sides = np.array([self.y[rows], np.ones(len(rows))]).T
        for_y, for_ones = lapack.dposv(system.T, sides, overwrite_a=True)[1].T
        first = for_y.sum() / for_ones.sum() if self.full.regression.intercept else 0
        multipliers[rows] = for_y - first * for_ones
        return multipliers

    def _residual(self, theta: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The penalty alone curves by 1, so the gradient's length bounds the slopes' error."""
        scaling = self.full.regression.scaling
        metric = self.compression.metric[scaling.inv_scale[1:] > 0]
        least = self.full.lam * metric.min(initial=np.inf)  # in standardized units
        error = np.linalg.norm(gradient, axis=1) / np.sqrt(least)
        return error / np.abs(scaling.to_scaled(theta)[:, 1:]).max(1)
