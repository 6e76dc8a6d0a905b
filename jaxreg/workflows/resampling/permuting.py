"""Refits with y shuffled against X, for a permutation test.

A row's weight and offset go with its y. If the weights are all equal, the weighted X is the same in
every draw. Many draws of a single target can then be fitted at once, as the columns of one y.
"""

from collections.abc import Iterator

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.data.inputs import Batch
from jaxreg.data.sources import Source
from jaxreg.paths.fits import Fits
from jaxreg.workflows.holdout.fold_rows import refilled
from jaxreg.workflows.resampling.draws import DrawFitter
from jaxreg.workflows.resampling.scheme import Scheme

# The draws that are fitted at once have a y, and a theta, of at most this many numbers (16 MB).
_NUMBERS_AT_ONCE = 2**21


def refits(fitter: DrawFitter, scheme: Scheme, draws: int) -> Iterator[Fits]:
    """Yield the fits of all the draws in order, a few at a time."""
    data = fitter.full.data
    spec = fitter.full.spec
    rows = data.source.resident
    assert rows is not None

    # A joint penalty would tie the draws together, and one parameter would serve them all.
    are_separate = not (spec.penalty.traits.joint or spec.estimates_at_each_lam)
    if rows.y.shape[1] == 1 and are_separate and np.ptp(rows.weights) == 0:
        size = max(_NUMBERS_AT_ONCE // max(rows.X.shape), 1)
        for start in range(0, draws, size):
            orders = [scheme.order(draw) for draw in range(start, min(start + size, draws))]
            yield _as_targets(fitter, rows, np.array(orders))
    else:
        for draw in range(draws):
            yield fitter.fit(_shuffled(data, rows, scheme.order(draw)), warm=False)


def _shuffled(data: Dataset, rows: Batch, order: np.ndarray) -> Dataset:
    offset = None if rows.offset is None else rows.offset[order]
    source = Source.of(rows._replace(y=rows.y[order], weights=rows.weights[order], offset=offset))
    if data.has_gaps:  # The weights have moved, and so have the means that fill the gaps.
        source, _ = refilled(data, source, source)
    return data.with_rows(source)


def _as_targets(fitter: DrawFitter, rows: Batch, orders: np.ndarray) -> Fits:
    """Fit each permutation as a target, and return the fits with the draws on their first axis."""
    offset = None if rows.offset is None else rows.offset[orders.T, 0]
    source = Source.of(rows._replace(y=rows.y[orders.T, 0], offset=offset))
    data = fitter.full.data.with_rows(source, columns=(len(orders),))
    fits = fitter.full.spec.optima(data, np.array([[fitter.lam]]))
    return Fits._make(field.swapaxes(0, 1) for field in fits)
