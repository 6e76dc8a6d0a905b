"""Fit one draw by itself. This serves every model, so it is the fallback."""

from dataclasses import dataclass, field

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.data.summary_checks import NoFiniteFit
from jaxreg.objective.status import Status
from jaxreg.paths.fits import Fits
from jaxreg.workflows import family_parameter
from jaxreg.workflows.solved import Solved


@dataclass
class DrawFitter:
    """Fits draws of the rows that `full` was fitted to, and notes why any has no fit."""

    full: Solved
    causes: list[str] = field(default_factory=list)

    @property
    def lam(self) -> float:
        return self.full.lam[0]

    def failed(self, count: int) -> Fits:
        """Return `count` fits with no answer, to be filled in as they are fitted."""
        theta, residual, code = (part.repeat(count, 0) for part in self.full.fits)
        return Fits(theta * np.nan, residual * np.nan, np.full_like(code, Status.INVALID_INPUT))

    def fit(self, draw: Dataset, warm: bool = True, share_of_lam: float = 1) -> Fits:
        """Return the draw's fit at `share_of_lam` times lam, which is about half for a subsample.

        If `warm`, it starts from the fit to all the rows, where that is safe.
        """
        spec = self.full.spec
        lam = share_of_lam * self.lam
        # Under a penalty that is not convex, the answer is defined by a cold start.
        warm = warm and spec.penalty.traits.convex and not self.full.fits.code.any()
        nearby = self.full.fits if warm else None
        try:
            if spec.estimates_at_each_lam:
                return family_parameter.alternate(draw, spec, lam, nearby)[1]
            warm_start = None if nearby is None else nearby.theta
            return spec.optima(draw, np.array([[lam]]), warm_start=warm_start)
        except NoFiniteFit as error:
            first_sentence = str(error).partition(". ")[0]
            self.causes.append(first_sentence)
            return self.failed(1)
