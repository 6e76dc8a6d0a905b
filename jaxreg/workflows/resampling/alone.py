"""One draw, fitted as a fold is. This serves every model."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from jaxreg.objective.status import Status
from jaxreg.paths.fits import Fits
from jaxreg.workflows import dispersion
from jaxreg.workflows.prepared import NoFiniteFit, PreparedFit


@dataclass(kw_only=True)
class Alone:
    job: PreparedFit
    lam: float
    full: Fits
    causes: list[str] = field(default_factory=list)  # of the draws that have no fit

    def failed(self, count: int) -> Fits:
        """So many draws with no answer."""
        theta, residual, code = (part.repeat(count, 0) for part in self.full)
        return Fits(theta * np.nan, residual * np.nan, np.full_like(code, Status.INVALID_INPUT))

    def fit(self, make: Callable[[], PreparedFit], warm: bool = True, share: float = 1) -> Fits:
        """At that share of lam. A penalty that is not convex defines its answer by a cold start."""
        lam = share * self.lam
        warm = warm and self.job.penalty.traits.convex and not self.full.code.any()
        try:
            draw = make()
            draw.scored_only = False
            if dispersion.was_estimated(self.job):
                return dispersion.by_turns(draw, lam, (draw, self.full) if warm else None)[1]
            return draw.optima(np.array([[lam]]), warm_start=self.full.theta if warm else None)
        except NoFiniteFit as error:
            self.causes.append(str(error).partition(". ")[0])
            return self.failed(1)
