"""Gather the `Assessment` of one fit: deviance, degrees of freedom, AIC, BIC and any errors.

Each figure has a first axis of targets, until `for_the_model` drops it. theta has the shape
(targets or classes, n + 1).
"""

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.inference.baseline import Baseline
from jaxreg.model.assessment import Assessment
from jaxreg.objective.families.risk_sets import RiskSets
from jaxreg.workflows.assessment import likelihood
from jaxreg.workflows.assessment.errors import Errors
from jaxreg.workflows.assessment.likelihood import Misfit
from jaxreg.workflows.solved import Solved


def assess(solved: Solved, errors: Errors | None) -> Assessment:
    """Return all the figures that have a meaning for this fit."""
    data = solved.data
    # The figures are those of the coefficients that the user gets, which may be in float32.
    theta = solved.fits.theta[0].astype(data.encoding.dtype).astype(float)
    lams = np.broadcast_to(solved.lam.ravel(), data.targets)

    misfit = likelihood.misfit(data, solved.spec.family, theta)
    df_parts = _degrees_of_freedom(solved, theta, lams, insist=errors is not None)
    df = None if df_parts is None else df_parts.sum(1)

    assessment = Assessment()
    if errors is not None:
        assessment = errors.of_fit(data, solved.spec, solved.fits, lams)
    assessment = assessment.replace(
        deviance=misfit.deviance,
        df=df,
        **_information_criteria(solved, misfit, df),
        **_least_squares_figures(data, misfit, df),
    )
    if df_parts is not None and solved.spec.group_names is not None:
        assessment = assessment.replace(group_df=df_parts[:, 1:])
    if data.family.is_survival:
        assessment = assessment.replace(baseline=np.array([_baseline_hazard(solved, theta)]))
    return for_the_model(data, assessment)


def for_the_model(data: Dataset, assessment: Assessment) -> Assessment:
    """Drop the axis of targets, if y has none."""
    if data.encoding.columns and data.family.n_outputs == 1:
        return assessment
    return assessment.replace(**{name: array[0] for name, array in assessment.arrays().items()})


def _degrees_of_freedom(
    solved: Solved, theta: np.ndarray, lams: np.ndarray, insist: bool
) -> np.ndarray | None:
    """Return a row for each target, which adds up to its df, or None if the df is not found.

    Under `Banded` a row holds the intercept's part and then each group's. Otherwise it has one
    entry. With `insist`, the df is found even if that takes far longer than the fit.
    """
    if solved.is_blend:  # The formula holds only at the optimum of one objective.
        return None
    if not np.isfinite(theta).all():
        groups = len(solved.spec.group_names or [])
        return np.full((len(lams), 1 + groups), np.nan)
    converged = not solved.fits.code.any()
    return solved.spec.degrees_of_freedom(solved.regression, theta, lams, converged, insist)


def _information_criteria(
    solved: Solved, misfit: Misfit, df: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Return AIC and BIC, or nothing if the fit has no likelihood or no degrees of freedom."""
    data = solved.data
    family = solved.spec.family
    if df is None or not family.has_likelihood or data.weighting is None:
        return {}
    unknowns = df + 1 if solved.spec.estimates_at_each_lam else df
    log_likelihood = likelihood.log_likelihood(data, family, misfit, df)
    return {
        "aic": 2 * unknowns - 2 * log_likelihood,
        "bic": np.log(likelihood.bic_sample_size(data)) * unknowns - 2 * log_likelihood,
    }


def _least_squares_figures(
    data: Dataset, misfit: Misfit, df: np.ndarray | None
) -> dict[str, np.ndarray]:
    if not data.family.quadratic:
        return {}
    figures = {"r_squared": likelihood.r_squared(data, misfit)}
    if df is not None and data.weighting is not None:
        figures["residual_sd"] = np.sqrt(likelihood.scale(data, misfit, df))
    return figures


def _baseline_hazard(solved: Solved, theta: np.ndarray) -> Baseline:
    """Return the cumulative hazard of a row at the training means, with no offset."""
    data = solved.data
    family = solved.spec.family
    batch = data.source.resident
    risk_sets = data.family_on_rows(family)
    assert batch is not None and isinstance(risk_sets, RiskSets)
    eta = batch.eta(family.centred(theta, data.x_mean))
    return Baseline.of(batch.y, risk_sets.log_hazards(eta))
