"""All that is known of a model beyond its coefficients, found while its data are at hand."""

import numpy as np

from jaxreg.inference.freedom import degrees_of_freedom
from jaxreg.objective.status import Status
from jaxreg.paths.fits import Fits
from jaxreg.paths.regression import Regression
from jaxreg.workflows import dispersion
from jaxreg.workflows.assessment import likelihood
from jaxreg.workflows.assessment.errors import Errors
from jaxreg.workflows.prepared import PreparedFit
from jaxreg.workflows.results.assessment import Assessment
from jaxreg.workflows.results.model import Model


def assess(
    job: PreparedFit,
    model: Model,
    fits: Fits,
    errors: Errors | None,
    regression: Regression | None = None,
) -> Assessment:
    """`fits` holds the model's one fit, with how each target's ended."""
    theta, lams = model.theta.reshape(len(model.theta), -1).T.astype(float), model.lam
    lams = np.broadcast_to(lams, job.targets)
    regression = regression or job.regression(unpenalized=not lams.any())
    misfit = likelihood.misfit(job, theta)
    df = _freedom(regression, theta, lams, model, insist=errors is not None)
    found = Assessment() if errors is None else errors.of_fit(job, fits, lams)
    found = found.replace(deviance=misfit.deviance, df=df)
    if df is not None and job.family.has_likelihood and job.weighting is not None:
        unknowns, fit = df + dispersion.was_estimated(job), likelihood.maximum(job, misfit, df)
        price = np.log(likelihood.observations(job))
        found = found.replace(aic=2 * unknowns - 2 * fit, bic=price * unknowns - 2 * fit)
    return for_the_model(job, found)


def for_the_model(job: PreparedFit, found: Assessment) -> Assessment:
    """With no axis of targets if y has none."""
    one = not job.encoding.columns or job.family.n_outputs > 1
    return found.replace(**{name: a[0] for name, a in found.arrays().items()}) if one else found


def _freedom(
    regression: Regression, theta: np.ndarray, lams: np.ndarray, model: Model, insist: bool
) -> np.ndarray | None:
    if model.cv is not None and model.cv.blend < 1:  # a blend is no optimum of one objective
        return None
    if not np.isfinite(theta).all():
        return np.full(len(lams), np.nan)
    unique = model.status == Status.CONVERGED
    return degrees_of_freedom(regression, theta, lams, unique=unique, insist=insist)
