"""Bootstrap samples and subsamples, as weights on one X."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from jaxreg.objective.status import Status
from jaxreg.paths.fits import Fits
from jaxreg.paths.optimum import optimum
from jaxreg.paths.regression import Regression
from jaxreg.paths.reweighted import Reweighted
from jaxreg.workflows import dispersion
from jaxreg.workflows.data.inputs import Batch
from jaxreg.workflows.prepared import PreparedFit
from jaxreg.workflows.resampling.alone import Alone
from jaxreg.workflows.resampling.scheme import Scheme
from jaxreg.workflows.selection.folds import refilled

# Draws go so many at a time: as many as hold this many numbers, within these limits.
_NUMBERS_AT_ONCE, _LEAST_AT_ONCE, _MOST_AT_ONCE = 2**22, 4, 256
_TRIAL = 16  # the first draws, which show whether a batch suits the data


def _as_a_batch(
    job: PreparedFit, regression: Regression, alone: Alone
) -> Callable[[np.ndarray], Fits] | None:
    """What fits many draws at once, if they differ in no more than weights and columns' sds."""
    if job.has_gaps or dispersion.was_estimated(job) or alone.full.code.any():
        return None
    # Standardizing would give each draw another span.
    ridge = regression.penalty.traits.ridge and regression.penalty.penalized.all() and alone.lam > 0
    if regression.plan.compress and ridge and not job.standardized.any():
        return None if job.family.couples_rows else partial(_in_the_span, regression, alone)
    batch = Reweighted(regression, job.standardized, np.array([alone.lam]))

    def fits(factors: np.ndarray) -> Fits:
        return _joined(batch.fits(factors, slack=np.ones(len(factors)), full=alone.full.theta[0]))

    return fits if batch.can_serve else None


def _in_the_span(regression: Regression, alone: Alone, factors: np.ndarray) -> Fits:
    """A draw's rows lie in the span of all, which is found once."""
    narrow, span = regression.compressed
    lam, warm_start = np.array([[alone.lam]]), np.asarray(span.narrowed(alone.full.theta))
    found = _joined(optimum(narrow.reweighted(own), lam, warm_start) for own in factors)
    return found._replace(theta=np.asarray(span.expand(found.theta)))


def _joined(parts: Iterable[Fits]) -> Fits:
    return Fits._make(map(np.concatenate, zip(*parts, strict=True)))


def _on_its_rows(job: PreparedFit, counts: np.ndarray) -> PreparedFit:
    def weighted(batch: Batch) -> Batch:
        return batch._replace(weights=(batch.weights * counts).astype(batch.weights.dtype))

    source = job.source.map(weighted)
    return job.reweighted(refilled(job, source, source)[0] if job.has_gaps else source)


def unidentified(
    job: PreparedFit, full: Regression, lam: float, scheme: Scheme, fits: Fits
) -> np.ndarray:
    """For each draw and feature: whether it is unpenalized, and its column is constant there alone.

    The draw's fit holds such a coefficient at 0, which is no estimate of it.
    """
    free = ~(np.asarray(job.penalty.penalized) & (lam > 0))
    found = (fits.theta[..., 1:] == 0).all(1) & free & (full.scaling.inv_scale[1:] > 0)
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
    job: PreparedFit, full: Regression, alone: Alone, scheme: Scheme, draws: int
) -> Iterator[Fits]:
    """A few draws at a time, in order."""
    batch = _as_a_batch(job, full, alone)
    numbers = max(len(scheme.position) * job.family.n_outputs, 4 * alone.full.theta.size)
    most, done = int(np.clip(_NUMBERS_AT_ONCE // numbers, _LEAST_AT_ONCE, _MOST_AT_ONCE)), 0
    while done < draws:
        size = min(most if done else min(most, _TRIAL), draws - done) if batch else 1
        counts = np.array([scheme.factors(draw) for draw in range(done, done + size)])
        fits, shares = alone.failed(size), _shares_of_lam(job, scheme, counts)
        if batch is not None:
            fits = batch(counts / shares[:, None])  # which is the same as dividing lam
            batch = batch if 2 * np.count_nonzero(fits.code.any(1)) <= size else None
        for at in np.flatnonzero(fits.code.any(1)):
            tied = fits.code[at].max() == Status.ILL_POSED  # then the start decides the answer
            own = alone.fit(partial(_on_its_rows, job, counts[at]), not tied, shares[at])
            fits.mend(np.array([at]), own)
        done += size
        yield fits
