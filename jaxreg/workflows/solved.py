"""`Solved`: the fit at one lam that becomes a model, together with what it was fitted to."""

from typing import NamedTuple

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.paths.fits import Fits
from jaxreg.paths.regression import Regression
from jaxreg.workflows import family_parameter
from jaxreg.workflows.spec import Spec


class Solved(NamedTuple):
    """One fit to all the rows."""

    data: Dataset
    spec: Spec  # Its family has any parameter that was estimated.
    lam: np.ndarray  # The shape is (1,), or (1, targets) if each target has a lam of its own.
    fits: Fits  # It has a first axis of length 1.
    regression: Regression  # It keeps what the solver computed, for the assessment to use.
    is_blend: bool = False  # It is a relaxed lasso's mix of two fits, and no optimum.

    @classmethod
    def of(
        cls, data: Dataset, spec: Spec, lam: np.ndarray, fits: Fits, is_blend: bool = False
    ) -> "Solved":
        """Return the record of a fit that was made elsewhere, as on a path."""
        regression = spec.regression(data, unpenalized=not lam.any())
        return cls(data, spec, lam, fits, regression, is_blend)


def at_one_lam(data: Dataset, spec: Spec, lam: np.ndarray) -> Solved:
    """Fit all the rows at one lam, and report the fit if it did not converge."""
    if spec.estimates_at_each_lam:
        spec, fits = family_parameter.estimate_at(data, spec, lam.flat[0])
        return Solved.of(data, spec, lam, fits)

    regression = spec.regression(data, unpenalized=not lam.any())
    lams = lam.reshape(1, -1)
    fits = spec.optima(data, lams, regression=regression)
    spec.report(data, fits, lams)
    return Solved(data, spec, lam, fits, regression)
