"""Draws from wide data under L2. A draw's rows lie in the span of all, which is found once."""

from dataclasses import replace

import numpy as np

from jaxreg.design.host import HostDesign
from jaxreg.paths.draws.shared import FullFit
from jaxreg.paths.optimum import optimum
from jaxreg.paths.problem import Fits


def suits(full: FullFit) -> bool:
    """Standardizing would give each draw another penalty, and so another span."""
    regression = full.regression
    ridge = regression.penalty.smooth and regression.penalty.penalized().all() and full.lam > 0
    return regression.plan.compress and bool(ridge) and not full.standardize


class RowSpan:
    def __init__(self, full: FullFit) -> None:
        self.full, (self.narrow, self.compression) = full, full.regression.compressed
        self.guide = self.compression.narrowed(full.theta[None], full.regression.scaling)

    def fits(self, counts: np.ndarray) -> Fits:
        fits = Fits._make(map(np.concatenate, zip(*map(self._fit, counts), strict=True)))
        return fits._replace(
            theta=self.compression.expand(fits.theta, self.full.regression.scaling)
        )

    def _fit(self, counts: np.ndarray) -> Fits:
        design = self.narrow.design()
        assert isinstance(design, HostDesign)
        own = design.for_lanes(counts)
        draw = replace(self.narrow, design=lambda: own, moments=own.moments(self.narrow.plan.gram))
        return optimum(draw, np.array([[self.full.lam]]), self.guide)
