"""`fit` and `fit_path`."""

from typing import Any

import numpy as np

from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import Penalty
from jaxreg.objective.problem import outward
from jaxreg.solvers.results import Fits, status_of
from jaxreg.workflows.grid import automatic_lams
from jaxreg.workflows.job import Job, opened
from jaxreg.workflows.model import Context, Model, Path


def as_path(job: Job, fits: Fits, lams: np.ndarray) -> Path:
    encoding, (l2, l1, lower, _) = job.encoding, job.terms
    penalty = "L2" if l1 is None else "elastic net" if l2.any() else "L1"
    context = Context(
        job.family, "bounded " * (lower is not None) + penalty, job.standardize, encoding.offset,
        int(job.moments.count), job.sd, encoding.classes, encoding.schema,
    )  # fmt: skip
    theta = np.array(outward(fits.theta, encoding.columns), order="C")
    return Path(theta, lams.copy(), status_of(fits.code).max(1), fits.residual.max(1), context)


def fit(
    X: Any,
    y: Any = None,
    lam: float = 1.0,
    *,
    standardize: bool = False,
    family: str | BaseFamily = "gaussian",
    penalty: str | Penalty = "l2",
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    dtype: Any = None,
    mesh: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> Model:
    """Minimize the objective at one lam, in float64 unless `dtype` says float32.

    X is an array, a data frame, a SciPy sparse matrix, a `numpy.memmap` or a `Stream`. With a
    frame, y may be the name of one of its columns. `standardize` penalizes the coefficients of
    columns scaled to unit sd, and reports them in the original units.

    >>> fit([[0], [2]], [0, 4], lam=2).theta.round(6).tolist()
    [1.0, 1.0]
    """
    with opened(
        X, y, lam, 0, family=family, penalty=penalty, weights=weights, offset=offset,
        intercept=intercept, standardize=standardize, dtype=dtype, mesh=mesh, tol=tol,
        max_steps=max_steps,
    ) as (job, lams, _):  # fmt: skip
        return as_path(job, job.solve(lams.reshape(1, 1), True), lams[None])[0]


def fit_path(
    X: Any,
    y: Any = None,
    lams: Any = None,
    *,
    standardize: bool = False,
    family: str | BaseFamily = "gaussian",
    penalty: str | Penalty = "l2",
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    dtype: Any = None,
    mesh: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> Path:
    """`fit` for each of `lams`, in their order. None gives 100, falling from the null model.

    >>> fit_path([[0], [2]], [0, 4], [2, 6]).coef.round(6).tolist()
    [[1.0], [0.5]]
    """
    with opened(
        X, y, lams, 1, family=family, penalty=penalty, weights=weights, offset=offset,
        intercept=intercept, standardize=standardize, dtype=dtype, mesh=mesh, tol=tol,
        max_steps=max_steps,
    ) as (job, lams, bar):  # fmt: skip
        lams = automatic_lams(job) if lams is None else lams
        bar.total = len(lams) * job.targets
        return as_path(job, job.solve(lams[:, None], False), lams)
