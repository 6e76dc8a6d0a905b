"""The last step of each fit call: the solvers' fits as a `Path` or a `Model`.

The solvers give theta the shape (lams, targets or classes, n + 1). Users get it with the
coefficients before the targets, and with no axis of targets if y had none.
"""

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.model.context import Context, Notes
from jaxreg.model.model import Model, Path
from jaxreg.objective.status import status_of
from jaxreg.paths.fits import Fits
from jaxreg.workflows.assessment.assess import assess
from jaxreg.workflows.assessment.errors import Errors
from jaxreg.workflows.solved import Solved
from jaxreg.workflows.spec import Spec


def _context(data: Dataset, spec: Spec) -> Context:
    """Return what a result must remember of the call, to predict and to describe itself."""
    notes = Notes(
        plan=str(data.plan),
        band_names=spec.group_names,
        weights_are_ambiguous=spec.family.has_likelihood and data.weighting is None,
        delta_was_estimated=spec.estimates_once,
    )
    return Context(
        family=spec.family,
        penalty=spec.penalty_in_words,
        standardize=spec.standardize,
        rows=int(data.moments.n_rows),
        sd=data.sd,
        mean=data.x_mean,
        classes=data.encoding.classes,
        schema=data.encoding.schema,
        roles=data.roles,
        notes=notes,
    )


def as_path(data: Dataset, spec: Spec, fits: Fits, lams: np.ndarray) -> Path:
    """Return the fits as a path. Each lam has the worst status and residual of its targets."""
    theta = fits.theta.swapaxes(1, 2) if data.encoding.columns else fits.theta[:, 0]
    dispersion = spec.family.likelihood_parameter
    return Path(
        theta=np.ascontiguousarray(theta, data.encoding.dtype),
        lams=lams.copy(),
        status=np.asarray(status_of(fits.code).max(1)),
        residual=fits.residual.max(1),
        _context=_context(data, spec),
        dispersion=None if dispersion is None else np.full(len(lams), dispersion),
    )


def as_model(solved: Solved, errors: Errors | None = None) -> Model:
    """Return one fit as a model, with its assessment and any standard errors."""
    model = as_path(solved.data, solved.spec, solved.fits, solved.lam.ravel()[:1])[0]
    model.lam = solved.spec.lam_of_model(solved.lam)
    model._assessment = assess(solved, errors)
    return model
