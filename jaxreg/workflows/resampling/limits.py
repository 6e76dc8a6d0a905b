"""Where the intervals of resampled coefficients come from.

Percentiles of the draws cover the truth only if the estimate is unbiased, there are many units to
draw (see `scheme.py`), and no draw has failed. Otherwise the intervals come from the jackknife's
standard errors of the unpenalized fit. Some cases have no intervals, such as a table with missing
values, or subsamples under a penalty. The reason is then kept, to be given when they are asked for.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.model.assessment import Assessment
from jaxreg.workflows.assessment.assess import for_the_model
from jaxreg.workflows.assessment.errors import Errors, has_spare_rows, refusal_for_gaps
from jaxreg.workflows.resampling.scheme import Scheme
from jaxreg.workflows.solved import Solved

# With fewer rows or groups than this, percentile intervals are too narrow.
_FEW_UNITS = 50
# With more coefficients than this, one unpenalized fit may take longer than all the draws.
_MAX_COEFFICIENTS = 1024


class Limits(NamedTuple):
    """With neither field set, the intervals are percentiles."""

    errors: Assessment | None = None  # The jackknife's standard errors.
    refusal: str = ""  # Why there are no intervals.


PERCENTILES = Limits()


def of_draws(full: Solved, scheme: Scheme, some_failed: bool) -> Limits:
    """Return the source of the intervals, given the fit to all the rows."""
    if scheme.method == "permute":
        return PERCENTILES
    refusal = refusal_for_gaps(full.data)
    if refusal:
        return Limits(refusal=refusal)

    penalty = full.spec.penalty
    is_biased = penalty.traits.bounded or bool(full.lam.any() and penalty.penalized.any())
    if is_biased and scheme.method == "subsample":
        return Limits(
            refusal="The penalty biases the draws, so subsamples give no confidence limits. Use "
            "method='bootstrap', or fit(covariance=...)."
        )
    if is_biased:
        return _jackknife(full, "The penalty biases the draws")
    if some_failed or scheme.units < _FEW_UNITS:
        few_units = f"fewer than {_FEW_UNITS} rows or groups"
        return _jackknife(full, f"Percentiles are unreliable with failed draws or {few_units}")
    return PERCENTILES


def _jackknife(full: Solved, cause: str) -> Limits:
    """Return the jackknife's errors, or a refusal. `cause` says why percentiles will not do."""
    data = full.data
    if data.plan.shape.coefficients > _MAX_COEFFICIENTS:
        return Limits(
            refusal=f"{cause}, and resample finds other limits for up to {_MAX_COEFFICIENTS:,} "
            "coefficients. With more rows than that, use fit(covariance='sandwich')."
        )
    if not has_spare_rows(data, full.spec):
        return Limits(
            refusal=f"{cause}, and there are too few rows for the limits of an unpenalized fit. "
            "Use .selected, or a permutation test."
        )
    errors = Errors("sandwich", data.groups).of_fit(data, full.spec, full.fits, full.lam)
    if np.isnan(np.asarray(errors.covariance)).all():
        return Limits(
            refusal=f"{cause}, and an unpenalized fit has no estimate, as when the classes are "
            "separable. Use .selected, or a permutation test."
        )
    return Limits(errors=for_the_model(data, errors))
