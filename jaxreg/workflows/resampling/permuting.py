"""Refits with y shuffled against X. A row's weight and offset go with its y."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from jaxreg.paths.fits import Fits
from jaxreg.workflows import dispersion
from jaxreg.workflows.data.inputs import Batch
from jaxreg.workflows.data.sources import Source
from jaxreg.workflows.prepared import PreparedFit
from jaxreg.workflows.resampling.alone import Alone
from jaxreg.workflows.resampling.scheme import Scheme
from jaxreg.workflows.selection.folds import refilled

_NUMBERS_AT_ONCE = 2**21


def _shuffled(job: PreparedFit, batch: Batch, order: np.ndarray) -> PreparedFit:
    offset = None if batch.offset is None else batch.offset[order]
    source = Source.of(
        batch._replace(y=batch.y[order], weights=batch.weights[order], offset=offset)
    )
    return replace(job, source=refilled(job, source, source)[0] if job.has_gaps else source)


def _as_targets(job: PreparedFit, batch: Batch, orders: np.ndarray, lam: float) -> Fits:
    """The draws are the columns of one y, and share all that is known of X."""
    offset = None if batch.offset is None else batch.offset[orders.T, 0]
    source = Source.of(batch._replace(y=batch.y[orders.T, 0], offset=offset))
    many = replace(job, source=source, encoding=replace(job.encoding, columns=(len(orders),)))
    return Fits._make(part.swapaxes(0, 1) for part in many.optima(np.array([[lam]])))


def refits(job: PreparedFit, alone: Alone, scheme: Scheme, draws: int) -> Iterator[Fits]:
    """A few draws at a time, in order."""
    batch = job.source.resident
    assert batch is not None
    one_column = batch.y.shape[1] == 1 and not (
        job.penalty.traits.joint or dispersion.was_estimated(job)
    )
    if one_column and np.ptp(batch.weights) == 0:
        size = max(_NUMBERS_AT_ONCE // max(batch.X.shape), 1)
        for start in range(0, draws, size):
            orders = np.array([scheme.order(at) for at in range(start, min(start + size, draws))])
            yield _as_targets(job, batch, orders, alone.lam)
    else:
        for draw in range(draws):
            yield alone.fit(partial(_shuffled, job, batch, scheme.order(draw)), warm=False)
