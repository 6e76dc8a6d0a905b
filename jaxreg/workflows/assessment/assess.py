"""All that is known of a model beyond its coefficients, found while its data are at hand."""

import numpy as np

from jaxreg.design.predictor import predictor
from jaxreg.inference.baseline import Baseline
from jaxreg.inference.freedom import degrees_of_freedom, with_own_bands
from jaxreg.objective.families.cox import RiskSets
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
    theta = model.theta.reshape(len(model.theta), -1).T.astype(float)
    lams = np.broadcast_to(model.lam if job.band_lams is None else job.band_scale, job.targets)
    regression = regression or job.regression(unpenalized=not lams.any())
    misfit = likelihood.misfit(job, theta)
    shares = _freedom(job, regression, theta, lams, model, insist=errors is not None)
    df = None if shares is None else shares.sum(1)
    found = Assessment() if errors is None else errors.of_fit(job, fits, lams)
    found = found.replace(deviance=misfit.deviance, df=df)
    if shares is not None and job.band_lams is not None:
        found = found.replace(group_df=shares[:, 1:])
    if df is not None and job.family.has_likelihood and job.weighting is not None:
        unknowns, fit = df + dispersion.was_estimated(job), likelihood.maximum(job, misfit, df)
        price = np.log(likelihood.observations(job))
        found = found.replace(aic=2 * unknowns - 2 * fit, bic=price * unknowns - 2 * fit)
    if job.family.quadratic:
        found = found.replace(r_squared=likelihood.r_squared(job, misfit))
    if job.family.quadratic and df is not None and job.weighting is not None:
        found = found.replace(residual_sd=np.sqrt(likelihood.scale(job, misfit, df)))
    if job.family.couples_rows:
        found = found.replace(baseline=np.array([_baseline(job, model._context.centred(theta))]))
    return for_the_model(job, found)


def _baseline(job: PreparedFit, theta: np.ndarray) -> Baseline:
    """That of a row whose eta under this theta is 0."""
    batch, sets = job.source.resident, job.family_on_rows
    assert batch is not None and isinstance(sets, RiskSets)
    eta = np.asarray(predictor(batch.X, theta), float)
    eta = eta if batch.offset is None else eta + batch.offset
    return Baseline.of(batch.y, sets.log_hazards(eta))


def for_the_model(job: PreparedFit, found: Assessment) -> Assessment:
    """With no axis of targets if y has none."""
    one = not job.encoding.columns or job.family.n_outputs > 1
    return found.replace(**{name: a[0] for name, a in found.arrays().items()}) if one else found


def _freedom(
    job: PreparedFit,
    regression: Regression,
    theta: np.ndarray,
    lams: np.ndarray,
    model: Model,
    insist: bool,
) -> np.ndarray | None:
    if model.cv is not None and model.cv.blend < 1:  # a blend is no optimum of one objective
        return None
    if not np.isfinite(theta).all():
        return np.full((len(lams), 1 + (len(job.bands.names) if job.bands else 0)), np.nan)
    unique = model.status == Status.CONVERGED
    if job.has_own_bands and job.bands is not None:
        return with_own_bands(regression, theta, np.asarray(job.band_lams), job.bands)
    bands = None if job.band_lams is None else job.bands
    return degrees_of_freedom(regression, theta, lams, bands, unique=unique, insist=insist)
