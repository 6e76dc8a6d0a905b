"""`fit` and `fit_path`: read the data, fit at the given lams, and report."""

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike, DTypeLike

from jaxreg.data.dataset import Dataset
from jaxreg.data.devices import DeviceChoice
from jaxreg.data.inputs import Features, PerRow, Targets
from jaxreg.model.model import Model, Path
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import BasePenalty
from jaxreg.parameters import documented
from jaxreg.paths.fits import Fits
from jaxreg.workflows import family_parameter
from jaxreg.workflows.assessment.errors import Errors
from jaxreg.workflows.banded.spec import at_given_lam
from jaxreg.workflows.options import Options
from jaxreg.workflows.reading import read
from jaxreg.workflows.reporting import as_model, as_path
from jaxreg.workflows.selection.grid import automatic_lams
from jaxreg.workflows.solved import at_one_lam
from jaxreg.workflows.spec import Spec


@documented(
    lam="The strength of the penalty, 0 or more. The default is 1, or 0 if you pass `covariance`. "
    "With many targets it may have a value for each. Under `Banded` it has a value for each group, "
    "or the shape (groups, targets).",
    groups="A label for each row, or a column's name. Sandwich standard errors then allow for "
    "dependence among the rows that share a label.",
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
    """Fit a penalized regression at one lam, and return it as a `Model`.

    The default is linear regression with a ridge penalty at lam 1. Pass `lam=0` for no penalty, or
    call `fit_cv` to choose lam. The work is in float64, unless `dtype` says float32.

    >>> fit([[0], [2]], [0, 4], lam=2).theta.round(6).tolist()
    [1.0, 1.0]
    """
    options = Options.of(locals())
    if groups is not None and covariance is None:
        raise ValueError(
            "groups only clusters the errors of a fit. Pass covariance='sandwich'. For groups of "
            "columns, pass penalty=GroupLasso(labels) instead."
        )
    if lam is None:
        lam = 1.0 if covariance is None else 0.0

    with read(X, y, lam, options, many=False) as (data, spec, lams, _):
        assert lams is not None
        spec, lams = at_given_lam(data, spec, lams[0])
        errors = Errors.asked(covariance, data, spec)
        return as_model(at_one_lam(data, spec, lams), errors)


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
    """Fit a penalized regression at each of `lams`, and return the fits in that order as a `Path`.

    By default there are 100 lams. They fall from one that shrinks every coefficient to 0, or
    nearly, to one that hardly shrinks any.

    >>> fit_path([[0], [2]], [0, 4], [2, 6]).coef.round(6).tolist()
    [[1.0], [0.5]]
    """
    options = Options.of(locals())
    with read(X, y, lams, options, many=True) as (data, spec, grid, bar):
        if grid is None:
            null_spec = family_parameter.of_null_model(data, spec)
            grid = automatic_lams(null_spec.regression(data), data.encoding.offset)
        bar.total = len(grid) * data.targets
        if spec.estimates_at_each_lam:
            return _path_with_parameters(data, spec, grid)
        return as_path(data, spec, spec.solve(data, grid[:, None]), grid)


def _path_with_parameters(data: Dataset, spec: Spec, lams: np.ndarray) -> Path:
    """Return the path on which each lam has its own estimate of the family's parameter."""
    parameters = np.empty(len(lams))
    fits_by_place: dict[int, Fits] = {}
    current = spec
    nearby = None
    for place in np.argsort(-lams).tolist():
        current, fits = family_parameter.estimate_at(data, current, lams[place], nearby)
        parameters[place] = current.family.parameter
        fits_by_place[place] = fits
        # Under a penalty that is not convex, the answer is defined by a cold start.
        if spec.penalty.traits.convex:
            nearby = fits

    in_order = Fits.joined(fits_by_place[place] for place in range(len(lams)))
    path = as_path(data, spec, in_order, lams)
    path.dispersion = parameters
    return path
