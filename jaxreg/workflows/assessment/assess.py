"""All that is known of a model beyond its coefficients, found while its data are at hand."""

import numpy as np

from jaxreg.inference.freedom import degrees_of_freedom
from jaxreg.objective.status import Status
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
    code: np.ndarray,
    errors: Errors | None,
    regression: Regression | None = None,
) -> Assessment:
    """`code` tells how each target's fit ended. One that is no optimum has no errors."""
    theta, lams = model.theta.reshape(len(model.theta), -1).T.astype(float), model.lam
    lams = np.broadcast_to(lams, job.targets)
    regression = regression or job.regression(unpenalized=not lams.any())
    found = likelihood.misfit(job, theta)
    df = _freedom(regression, theta, lams, model, insist=errors is not None)
    figures = {"deviance": found.deviance, "df": df}
    if df is not None and job.family.has_likelihood:
        unknowns, fit = (
            df + dispersion.was_estimated(job),
            likelihood.log_likelihood(job, found, df),
        )
        figures["aic"] = 2 * unknowns - 2 * fit
        figures["bic"] = np.log(likelihood.observations(job)) * unknowns - 2 * fit
    if errors is not None:
        assert df is not None
        _check_spare_rows(job, df, errors)
        factor = likelihood.scale(job, found, df) if errors.kind == "model" else np.ones(len(df))
        factor = np.where(np.isin(code, (Status.CONVERGED, Status.ILL_POSED)), factor, np.nan)
        figures["covariance"] = (
            errors.matrices(job, regression, theta, lams) * factor[:, None, None]
        )
    one = not job.encoding.columns or job.family.n_outputs > 1
    return Assessment(
        **{name: a[0] if one else a for name, a in figures.items() if a is not None},
        errors=None if errors is None else errors.description(job),
    )


def _freedom(
    regression: Regression, theta: np.ndarray, lams: np.ndarray, model: Model, insist: bool
) -> np.ndarray | None:
    if model.cv is not None and model.cv.blend < 1:  # a blend is no optimum of one objective
        return None
    if not np.isfinite(theta).all():
        return np.full(len(lams), np.nan)
    unique = model.status == Status.CONVERGED
    return degrees_of_freedom(regression, theta, lams, unique=unique, insist=insist)


def _check_spare_rows(job: PreparedFit, df: np.ndarray, errors: Errors) -> None:
    weight, rows = float(job.moments.weight), float(job.moments.n_rows) * job.family.n_outputs
    if (job.family.has_scale or errors.kind == "sandwich") and min(weight, rows) <= df.max() + 1e-9:
        raise ValueError(
            f"The fit uses {df.max():.4g} degrees of freedom, and its {job.moments.n_rows:,.0f} "
            f"rows have a total weight of {weight:.4g}, which leaves none to judge its errors by. "
            "A weight of 1 is one observation: rescale the weights, raise lam or drop columns."
        )
