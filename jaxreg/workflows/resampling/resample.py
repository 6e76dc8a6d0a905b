"""`resample`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral

import numpy as np
from jax.sharding import Mesh
from numpy.typing import DTypeLike

from jaxreg.objective.families import BaseFamily
from jaxreg.objective.families.cox import strata_and_entries
from jaxreg.objective.penalties import BasePenalty
from jaxreg.objective.penalties.general import with_their_groups
from jaxreg.objective.status import SEPARABLE, Status
from jaxreg.parameters import documented
from jaxreg.paths.fits import Fits
from jaxreg.paths.progress import uncounted
from jaxreg.tables.text import listing
from jaxreg.workflows.assessment.assess import assess
from jaxreg.workflows.data import cluster, inputs, placement
from jaxreg.workflows.data.devices import DeviceChoice
from jaxreg.workflows.data.inputs import Features, PerRow, Targets
from jaxreg.workflows.data.sources import Source, Stream
from jaxreg.workflows.data.weighting import known
from jaxreg.workflows.fit import as_model, as_path, at_one_lam
from jaxreg.workflows.preparation import prepared
from jaxreg.workflows.prepared import Options, PreparedFit
from jaxreg.workflows.resampling import limits, permuting, reweighting
from jaxreg.workflows.resampling.alone import Alone
from jaxreg.workflows.resampling.result import Resamples
from jaxreg.workflows.resampling.scheme import METHODS, Scheme
from jaxreg.workflows.results.outcomes import warn

_MOST_REPEATS = 10**9  # that NumPy can draw from without replacement
_CAUSES = {
    SEPARABLE: "separable",
    Status.ILL_POSED: "with collinear columns",
    Status.MAX_STEPS: "not converged",
    Status.DIVERGED: "not finite",
    Status.INVALID_INPUT: "with no fit",
}


def _check(X: Features, method: str, draws: int, seed: int, mesh: Mesh | None) -> None:
    if method not in METHODS:
        raise ValueError(f"method must be 'bootstrap', 'subsample' or 'permute'; got {method!r}.")
    for name, value, least in (("draws", draws, 1), ("seed", seed, 0)):
        if not isinstance(value, Integral) or value < least:
            raise ValueError(f"{name} must be a whole number, {least} or more; got {value!r}.")
    if isinstance(X, Stream) or cluster.spans_processes(placement.as_mesh(mesh, X)):
        raise ValueError(
            "resample needs all the rows in one process, so it takes no Stream and no mesh across "
            "machines. Pass an array, a frame or a sparse matrix."
        )


def _with_rows_repeated(job: PreparedFit) -> PreparedFit:
    """A permutation gives each repeat of a row another y, so each must be a row."""
    batch, repeats = job.source.resident, _repeats(job)
    assert batch is not None and repeats is not None
    shape, way_out = (int(repeats.sum()), job.encoding.features), "Use method='bootstrap'."
    inputs.check_room(shape, 8, 4, way_out)
    batch = batch.pick(np.arange(len(repeats)).repeat(repeats))
    return replace(job, source=Source.of(batch._replace(weights=np.ones_like(batch.weights))))


def _repeats(job: PreparedFit) -> np.ndarray | None:
    """Frequency weights, unless all are 1."""
    weighting = known(job.weighting)
    if not weighting.repeats_rows or (job.source.weights == 1).all():
        return None
    if weighting.sums.fractional_weights or weighting.sums.total >= _MOST_REPEATS:
        raise ValueError(
            "To be resampled, frequency weights must be whole numbers that add up to under "
            f"{_MOST_REPEATS:,}. Correct them, or pass another weight_kind."
        )
    return job.source.weights.astype(np.int64)


def _scheme(job: PreparedFit, method: str, seed: int) -> Scheme:
    batch = job.source.resident
    assert batch is not None
    if len(batch.y) < 2:
        raise ValueError("resample needs 2 rows or more; there is 1 sample.")
    group = None if job.groups is None else job.groups.of(batch)
    if method == "permute" and group is None and job.options.strata is not None:
        group = strata_and_entries(batch.y)[0].astype(int)
    if method == "permute" and group is not None and group.max() + 1 == len(batch.y):
        within = "strata" if job.groups is None else "groups"
        raise ValueError(f"y is shuffled within {within}, and each has one row. Leave them out.")
    repeats = _repeats(job) if group is None else None
    return Scheme(
        method=method, seed=int(seed), position=batch.position, group=group, repeats=repeats
    )


def _report(code: np.ndarray, causes: list[str]) -> None:
    if code.any():
        counts = ", ".join(
            f"{n:,} {_CAUSES[c]}" for c, n in Counter(code[code > 0].tolist()).items()
        )
        warn(
            f"{np.count_nonzero(code):,} of {len(code):,} draws failed ({counts}). They are left "
            "out of the summaries; .status says which. "
            + "".join(f"In one: {cause}. " for cause in causes[:1])
            + "Raise lam, or merge rare classes and categories."
        )


def _report_unidentified(where: np.ndarray, names: list[str]) -> None:
    if where.any():
        columns = listing([names[j] for j in np.flatnonzero(where.any(0))], 8)
        warn(
            f"In {np.count_nonzero(where.any(1)):,} of {len(where):,} draws, some of the "
            f"unpenalized column(s) {columns} are constant, and so have no estimate. Their "
            "summaries use the other draws. Penalize them, or merge rare categories."
        )


def _units(job: PreparedFit) -> dict[str, np.ndarray]:
    """Each feature by itself, but for the terms of a table that a penalty takes whole."""
    schema, names, units = job.encoding.schema, job.encoding.names, {}
    terms = {} if schema is None or job.penalty.traits.elastic else schema.features
    left = np.ones(len(names), bool)
    for term, features in terms.items():
        first = np.isin(np.arange(len(names)), features[:1])
        if len(features) and with_their_groups(job.penalty, first)[features].all():
            units[term], left[features] = features, False
    return units | {names[j]: np.array([j]) for j in np.flatnonzero(left)}


@documented(
    method="'bootstrap' draws as many rows with replacement, 'subsample' half of them without, at "
    "half the lam, and 'permute' shuffles y.",
    draws="How many refits.",
    groups="A label for each row, or a column's name. Groups are drawn whole, and y is shuffled "
    "within each, or else within Cox's strata.",
)
def resample(
    X: Features,
    y: Targets = None,
    lam: float = 1.0,
    *,
    method: str = "bootstrap",
    draws: int = 200,
    groups: PerRow = None,
    seed: int = 0,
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
) -> Resamples:
    """Many refits at one lam, each equal to `fit` on its rows.

    >>> X = np.random.default_rng(0).normal(size=(50, 2))
    >>> resample(X, 3 * X[:, 0], lam=10, penalty="l1").selected.tolist()
    [1.0, 0.0]
    """
    _check(X, method, draws, seed, mesh)
    options = Options(
        family=family, penalty=penalty, weights=weights, offset=offset, intercept=intercept,
        standardize=standardize, dtype=dtype, mesh=mesh, tol=tol, max_steps=max_steps,
        device=device, formula=formula, groups=groups, weight_kind=weight_kind,
        exposure=exposure, strata=strata, entry=entry,
    )  # fmt: skip
    X = np.asarray(X) if isinstance(X, np.memmap) else X
    with prepared(X, y, lam, options, many=False) as (job, grid, bar), uncounted() as count:
        assert grid is not None
        if grid.ndim > 1 or job.has_own_bands:
            raise ValueError("resample takes the same lam for all targets. Resample each in turn.")
        shape, bar.total = (job.targets * job.family.n_outputs, job.encoding.features + 1), draws
        inputs.check_room((draws, *shape), 8, 3, way_out="Use fewer draws.")
        if method == "permute" and _repeats(job) is not None:
            job = _with_rows_repeated(job)
        scheme, (job, regression, fits) = _scheme(job, method, seed), at_one_lam(job, grid)
        model, alone = as_model(job, fits, grid), Alone(job=job, lam=grid[0], full=fits)
        model._assessment = assess(job, model, fits, None, regression)
        parts: Iterator[Fits] = (
            permuting.refits(job, alone, scheme, draws)
            if method == "permute"
            else reweighting.refits(job, regression, alone, scheme, draws)
        )
        found, done = alone.failed(draws), 0
        for part in parts:
            found.mend(done + np.arange(len(part.code)), part)
            done += len(part.code)
            count(len(part.code))
        _report(found.code.max(1), alone.causes)
        unidentified = np.zeros((draws, job.encoding.features), bool)
        if method != "permute":
            unidentified = reweighting.unidentified(job, regression, grid[0], scheme, found)
        _report_unidentified(unidentified, job.encoding.names)
        path = as_path(job, found, grid.repeat(draws))
        return Resamples(
            theta=path.theta,
            status=path.status,
            model=model,
            _scheme=scheme,
            _units=_units(job),
            _unidentified=unidentified,
            _limits=limits.of_draws(job, fits, grid, scheme, failures=bool(found.code.any())),
        )
