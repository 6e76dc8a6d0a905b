"""`fit` and `fit_path`."""

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike, DTypeLike

from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import BasePenalty
from jaxreg.objective.status import status_of
from jaxreg.parameters import documented
from jaxreg.paths.fits import Fits
from jaxreg.paths.regression import Regression
from jaxreg.workflows import dispersion, robust_scale
from jaxreg.workflows.assessment.assess import assess
from jaxreg.workflows.assessment.errors import Errors
from jaxreg.workflows.data.devices import DeviceChoice
from jaxreg.workflows.data.inputs import Features, PerRow, Targets
from jaxreg.workflows.preparation import prepared
from jaxreg.workflows.prepared import Options, PreparedFit
from jaxreg.workflows.results.context import Context
from jaxreg.workflows.results.model import Model, Path
from jaxreg.workflows.results.notes import Notes
from jaxreg.workflows.results.summary import penalty_in_words
from jaxreg.workflows.selection.grid import automatic_lams


def as_path(fit: PreparedFit, fits: Fits, lams: np.ndarray) -> Path:
    encoding = fit.encoding
    bands = None if fit.band_lams is None else fit.bands
    notes = Notes(
        plan=str(fit.plan),
        band_names=None if bands is None else list(map(str, bands.names)),
        weights_are_ambiguous=fit.family.has_likelihood and fit.weighting is None,
        delta_was_estimated=robust_scale.was_estimated(fit),
    )
    context = Context(
        family=fit.family,
        penalty="banded " * (fit.band_lams is not None) + penalty_in_words(fit.penalty),
        standardize=fit.options.standardize,
        rows=int(fit.moments.n_rows),
        sd=fit.sd,
        mean=np.asarray(fit.moments.mean[: encoding.features]),
        classes=encoding.classes,
        schema=encoding.schema,
        roles=fit.roles,
        notes=notes,
    )
    known = getattr(fit.family, "dispersion", None)
    theta = fits.theta.swapaxes(1, 2) if encoding.columns else fits.theta[:, 0]
    return Path(
        theta=np.ascontiguousarray(theta, encoding.dtype),
        lams=lams.copy(),
        status=np.asarray(status_of(fits.code).max(1)),
        residual=fits.residual.max(1),
        _context=context,
        dispersion=None if known is None else np.full(len(lams), known),
    )


def as_model(fit: PreparedFit, fits: Fits, lam: np.ndarray, by_target: bool = False) -> Model:
    """For a lam of shape (1,) or (1, targets). `by_target` gives each target the groups' lams."""
    model = as_path(fit, fits, lam.ravel()[:1])[0]
    if (lams := fit.band_lams) is not None:
        model.lam = np.resize(lams, (fit.targets, lams.shape[1])).T if by_target else lams[0]
    elif lam.ndim > 1:
        model.lam = lam[0].copy()
    return model


def fitted_path(fit: PreparedFit, lams: np.ndarray) -> Path:
    if not dispersion.is_unknown(fit):
        return as_path(fit, fit.solve(lams[:, None]), lams)
    falling, found, last = np.argsort(-lams), {}, None
    for at in falling.tolist():
        last = dispersion.estimated(fit, lams[at], last if fit.penalty.traits.convex else None)
        found[at] = last[0].family, last[1]
    families, each = zip(*(found[at] for at in range(len(lams))), strict=True)
    fits = Fits._make(np.concatenate(parts) for parts in zip(*each, strict=True))
    path = as_path(fit, fits, lams)
    path.dispersion = np.array([family.dispersion for family in families])
    return path


def at_one_lam(job: PreparedFit, lam: np.ndarray) -> tuple[PreparedFit, Regression, Fits]:
    """The job with any dispersion that it lacked, and its fit. `lam` is (1,) or (1, targets)."""
    if dispersion.is_unknown(job):
        job, fits = dispersion.estimated(job, lam.flat[0])
        return job, job.regression(unpenalized=not lam.any()), fits
    regression = job.regression(unpenalized=not lam.any())
    lams = lam.reshape(1, -1)
    return job, regression, job.reported(job.optima(lams, regression=regression), lams)


@documented(
    lam="The strength of the penalty, 0 or more, against the sum of the rows' losses. None is 1, "
    "or 0 if a covariance is asked for. It may have a value for each target, or under `Banded` for "
    "each group, with a column for each target if they differ.",
    groups="A label for each row, or a column's name, by which a sandwich is clustered.",
)
def fit(
    X: Features,
    y: Targets = None,
    lam: ArrayLike | None = None,
    *,
    formula: str | None = None,
    covariance: str | None = None,
    groups: PerRow = None,
    standardize: bool | None = None,
    family: str | BaseFamily = "gaussian",
    penalty: str | BasePenalty = "l2",
    weights: PerRow = None,
    weight_kind: str | None = None,
    offset: PerRow = None,
    exposure: PerRow = None,
    strata: PerRow = None,
    entry: PerRow = None,
    intercept: bool = True,
    dtype: DTypeLike | None = None,
    device: DeviceChoice = None,
    mesh: Mesh | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> Model:
    """Minimize the objective at one lam, in float64 unless `dtype` says float32.

    >>> fit([[0], [2]], [0, 4], lam=2).theta.round(6).tolist()
    [1.0, 1.0]
    """
    options = Options(
        family=family, penalty=penalty, weights=weights, offset=offset, intercept=intercept,
        standardize=standardize, dtype=dtype, mesh=mesh, tol=tol, max_steps=max_steps,
        device=device, formula=formula, groups=groups, weight_kind=weight_kind,
        exposure=exposure, strata=strata, entry=entry,
    )  # fmt: skip
    if groups is not None and covariance is None:
        raise ValueError("groups only clusters the errors of a fit. Pass covariance='sandwich'.")
    lam = float(covariance is None) if lam is None else lam
    with prepared(X, y, lam, options, many=False) as (job, grid, _):
        assert grid is not None
        errors = None if covariance is None else Errors(covariance, job.groups)
        if errors is not None:
            errors.check(job)
        job, regression, fits = at_one_lam(job, grid)
        model = as_model(job, fits, grid, by_target=np.ndim(lam) > 1)
        model._assessment = assess(job, model, fits, errors, regression)
        return model


@documented()
def fit_path(
    X: Features,
    y: Targets = None,
    lams: ArrayLike | None = None,
    *,
    formula: str | None = None,
    standardize: bool | None = None,
    family: str | BaseFamily = "gaussian",
    penalty: str | BasePenalty = "l2",
    weights: PerRow = None,
    weight_kind: str | None = None,
    offset: PerRow = None,
    exposure: PerRow = None,
    strata: PerRow = None,
    entry: PerRow = None,
    intercept: bool = True,
    dtype: DTypeLike | None = None,
    device: DeviceChoice = None,
    mesh: Mesh | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> Path:
    """`fit` for each of `lams`, in their order. None gives 100, falling from the null model.

    >>> fit_path([[0], [2]], [0, 4], [2, 6]).coef.round(6).tolist()
    [[1.0], [0.5]]
    """
    options = Options(
        family=family, penalty=penalty, weights=weights, offset=offset, intercept=intercept,
        standardize=standardize, dtype=dtype, mesh=mesh, tol=tol, max_steps=max_steps,
        device=device, formula=formula, weight_kind=weight_kind,
        exposure=exposure, strata=strata, entry=entry,
    )  # fmt: skip
    with prepared(X, y, lams, options, many=True) as (problem, grid, bar):
        if grid is None:
            known = dispersion.at_rest(problem) if dispersion.is_unknown(problem) else problem
            grid = automatic_lams(known.regression(), problem.encoding.offset)
        bar.total = len(grid) * problem.targets
        return fitted_path(problem, grid)
