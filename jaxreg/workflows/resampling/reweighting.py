"""Bootstrap samples and subsamples, as weights on one X."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from jaxreg.design.predictor import predictor
from jaxreg.objective.status import Status
from jaxreg.paths.draws import dual, row_span, screened, side_by_side
from jaxreg.paths.draws.curvature_check import Sample
from jaxreg.paths.draws.shared import FullFit, Route
from jaxreg.paths.problem import Fits
from jaxreg.workflows import dispersion
from jaxreg.workflows.data import placement
from jaxreg.workflows.data.inputs import Batch
from jaxreg.workflows.prepared import PreparedFit
from jaxreg.workflows.resampling.alone import Alone
from jaxreg.workflows.resampling.scheme import Scheme
from jaxreg.workflows.selection.folds import refilled

# Draws go so many at a time: as many as hold this many numbers, within these limits.
_NUMBERS_AT_ONCE, _LEAST_AT_ONCE, _MOST_AT_ONCE = 2**22, 4, 256
_TRIAL = 16  # the first draws, which show whether a route suits the data
_PROBES = 8


def _sample(job: PreparedFit, full: FullFit, size: int) -> Sample:
    """Rows are taken in proportion to their squared length, so that rare categories are seen."""
    batch, scaling, random = job.source.resident, full.regression.scaling, np.random.default_rng(0)
    assert batch is not None
    chance = np.ones(len(batch.y))
    if size < len(chance):
        probes = random.normal(size=(_PROBES, len(scaling.inv_scale)))
        probes = np.asarray(scaling._replace(y_centre=np.zeros(1)).to_original(probes))
        lengths = batch.weights * (
            np.asarray(predictor(batch.X, probes.astype(batch.y.dtype))) ** 2
        ).sum(1)
        chance = np.minimum(size * lengths / lengths.sum(), 1)
    rows = np.flatnonzero(random.random(len(chance)) < chance)
    part = placement.dense_on_host(batch, rows)
    part = part._replace(weights=part.weights / chance[rows])
    return Sample(rows, placement.on_host(part, job.family).standardized(scaling))


def _routes(job: PreparedFit, full: FullFit) -> list[Route]:
    """The quickest first. None serves a draw that differs in more than weights and columns' sds."""
    penalty, family = job.penalty, job.family
    same_rows = not (job.has_gaps or family.couples_rows or dispersion.was_estimated(job))
    plain = penalty.convex and not (
        penalty.bounded or penalty.known_by_prox or family.needs_damping
    )
    centred = full.regression.intercept or not full.standardize
    at_hand = job.mesh is None and not job.plan.streamed
    if not (same_rows and plain and centred and at_hand) or job.targets > 1:
        return []
    routes: list[Route] = []
    if row_span.suits(full):
        if family.quadratic and full.in_float64:
            routes.append(dual.Dual(full))
        return [*routes, row_span.RowSpan(full)]
    if full.problem.inv_scale.any() and side_by_side.suits(full):
        routes.append(side_by_side.SideBySide(full, partial(_sample, job, full)))
    if screened.suits(full):
        routes.append(screened.Screened(full))
    return routes


def _follow(routes: list[Route], counts: np.ndarray, fits: Fits) -> list[Route]:
    """Each route mends the fits that those before it left. Those that mostly succeed are kept."""
    kept = []
    for route in routes:
        if len(left := np.flatnonzero(fits.code.any(1))):
            fits.mend(left, route.fits(counts[left]))
        if 2 * np.count_nonzero(fits.code.any(1)) <= len(left):
            kept.append(route)
    return kept


def _on_its_rows(job: PreparedFit, counts: np.ndarray) -> PreparedFit:
    def weighted(batch: Batch) -> Batch:
        return batch._replace(weights=(batch.weights * counts).astype(batch.weights.dtype))

    source = job.source.map(weighted)
    return job.reweighted(refilled(job, source, source)[0] if job.has_gaps else source)


def unidentified(job: PreparedFit, full: FullFit, scheme: Scheme, fits: Fits) -> np.ndarray:
    """For each draw and feature: whether it is unpenalized, and its column is constant there alone.

    The draw's fit holds such a coefficient at 0, which is no estimate of it.
    """
    free = ~(np.asarray(job.penalty.penalized()) & (full.lam > 0))
    found = (fits.theta[..., 1:] == 0).all(1) & free & (full.regression.scaling.inv_scale[1:] > 0)
    for draw in np.flatnonzero(found.any(1)).tolist():
        own = _on_its_rows(job, scheme.factors(draw)).regression()
        found[draw] &= own.scaling.inv_scale[1:] == 0
    return found


def _shares_of_lam(job: PreparedFit, scheme: Scheme, counts: np.ndarray) -> np.ndarray:
    """A subsample keeps lam over the total weight, so that it is penalized as hard as all rows."""
    weights = job.source.weights.astype(float)
    return (
        counts @ weights / weights.sum() if scheme.method == "subsample" else np.ones(len(counts))
    )


def refits(
    job: PreparedFit, full: FullFit, alone: Alone, scheme: Scheme, draws: int
) -> Iterator[Fits]:
    """A few draws at a time, in order. Only a full fit that converged lends them its curvature."""
    routes = [] if alone.full.code.any() else _routes(job, full)
    numbers = max(len(scheme.position) * job.family.n_outputs, 4 * full.theta.size)
    most, done = int(np.clip(_NUMBERS_AT_ONCE // numbers, _LEAST_AT_ONCE, _MOST_AT_ONCE)), 0
    while done < draws:
        size = min(most if done else min(most, _TRIAL), draws - done) if routes else 1
        counts = np.array([scheme.factors(draw) for draw in range(done, done + size)])
        fits, shares = alone.failed(size), _shares_of_lam(job, scheme, counts)
        # Multiplying the loss is the same as dividing lam.
        routes = _follow(routes, counts if (shares == 1).all() else counts / shares[:, None], fits)
        for at in np.flatnonzero(fits.code.any(1)):
            tied = fits.code[at].max() == Status.ILL_POSED  # then the start decides the answer
            own = alone.fit(partial(_on_its_rows, job, counts[at]), not tied, shares[at])
            fits.mend(np.array([at]), own)
        done += size
        yield fits
