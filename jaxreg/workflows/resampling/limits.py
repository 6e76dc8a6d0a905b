"""Where the limits of resampled coefficients come from.

Percentiles cover the truth only if the estimate is unbiased, there are many units to draw, and no
draw is lost. Otherwise the limits are the jackknife's, of the unpenalized fit.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.paths.fits import Fits
from jaxreg.workflows.assessment.assess import for_the_model
from jaxreg.workflows.assessment.errors import Errors, has_spare_rows, refusal_for_gaps
from jaxreg.workflows.prepared import PreparedFit
from jaxreg.workflows.resampling.scheme import Scheme
from jaxreg.workflows.results.assessment import Assessment

_FEW_UNITS = 50  # rows or groups, below which percentiles are too narrow
_MOST_COEFFICIENTS = 1024  # past this, one unpenalized fit may take longer than all the draws


class Limits(NamedTuple):
    errors: Assessment | None = None  # the jackknife's
    refusal: str = ""  # why there are none


PERCENTILES = Limits()


def of_draws(
    job: PreparedFit, fits: Fits, lams: np.ndarray, scheme: Scheme, failures: bool
) -> Limits:
    """`fits` holds the fit to all the rows."""
    if scheme.method == "permute":
        return PERCENTILES
    if refusal := refusal_for_gaps(job):
        return Limits(refusal=refusal)
    biased = job.penalty.traits.bounded or bool(lams.any() and job.penalty.penalized.any())
    if not (biased or failures or scheme.units < _FEW_UNITS):
        return PERCENTILES
    cause = "The penalty biases the draws" if biased else "The draws are too few or too alike"
    if biased and scheme.method == "subsample":
        return Limits(
            refusal=f"{cause}. For limits, use method='bootstrap' or fit(covariance=...)."
        )
    if job.plan.shape.coefficients > _MOST_COEFFICIENTS:
        return Limits(
            refusal=f"{cause}, and resample finds other limits for up to {_MOST_COEFFICIENTS:,} "
            "coefficients. With more rows than that, use fit(covariance='sandwich')."
        )
    if not has_spare_rows(job):
        return Limits(
            refusal=f"{cause}, and there are too few rows for an unpenalized fit to correct them. "
            "Use .selected, or a permutation test."
        )
    found = for_the_model(job, Errors("sandwich", job.groups).of_fit(job, fits, lams))
    if np.isnan(np.asarray(found.covariance)).all():
        return Limits(
            refusal=f"{cause}, and an unpenalized fit has no estimate, as when the classes are "
            "separable. Use .selected, or a permutation test."
        )
    return Limits(errors=found)
