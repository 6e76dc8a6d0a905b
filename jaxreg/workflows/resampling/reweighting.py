"""Refits to bootstrap samples and subsamples, each of which is a set of weights on the same X.

A draw's `factors` multiply the rows' weights: a row that is drawn twice has the factor 2. Many
draws are solved as one batch, which shares each pass over X. A draw that fails there is fitted by
itself.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.objective.status import Status
from jaxreg.paths.fits import Fits
from jaxreg.paths.optimum import optimum
from jaxreg.paths.reweighted import Reweighted
from jaxreg.workflows.holdout.fold_rows import refilled
from jaxreg.workflows.resampling.draws import DrawFitter
from jaxreg.workflows.resampling.scheme import Scheme
from jaxreg.workflows.solved import Solved

# The draws of a batch hold about this many numbers (32 MB). The next two limit the count of draws.
_NUMBERS_AT_ONCE = 2**22
_LEAST_AT_ONCE = 4
_MAX_AT_ONCE = 256
# The first batch is this small, so that little is lost if most of its draws fail.
_FIRST_BATCH = 16

# A function that fits many draws at once, from their factors of shape (draws, rows).
_BatchSolver: TypeAlias = Callable[[np.ndarray], Fits]


def refits(fitter: DrawFitter, scheme: Scheme, draws: int) -> Iterator[Fits]:
    """Yield the fits of all the draws in order, a few at a time."""
    full = fitter.full
    solve_batch = _batch_solver(full)
    most = _draws_at_once(full, scheme)
    done = 0
    while done < draws:
        size = most if done else min(most, _FIRST_BATCH)
        size = 1 if solve_batch is None else min(size, draws - done)
        factors = np.array([scheme.factors(draw) for draw in range(done, done + size)])
        shares = _shares_of_lam(full.data, scheme, factors)

        if solve_batch is None:
            fits = fitter.failed(size)
        else:
            # Dividing the weights by a share is the same as multiplying lam by it.
            fits = solve_batch(factors / shares[:, None])
        failures = np.flatnonzero(fits.code.any(1))
        if 2 * len(failures) > size:  # Batches do not suit these data.
            solve_batch = None

        for place in failures:
            # Among many optima the start decides the answer, so such a draw starts as `fit` does.
            warm = fits.code[place].max() != Status.ILL_POSED
            alone = fitter.fit(_as_dataset(full.data, factors[place]), warm, shares[place])
            fits.put(np.array([place]), alone)
        done += size
        yield fits


def _draws_at_once(full: Solved, scheme: Scheme) -> int:
    """A draw holds an eta for each row and class, and a few copies of theta."""
    numbers = max(len(scheme.position) * full.spec.family.n_outputs, 4 * full.fits.theta.size)
    return int(np.clip(_NUMBERS_AT_ONCE // numbers, _LEAST_AT_ONCE, _MAX_AT_ONCE))


def _shares_of_lam(data: Dataset, scheme: Scheme, factors: np.ndarray) -> np.ndarray:
    """Return what multiplies lam in each draw.

    For a subsample it is its share of the weight, so that it is penalized as hard as all the rows.
    """
    if scheme.method != "subsample":
        return np.ones(len(factors))
    weights = data.source.weights.astype(float)
    return factors @ weights / weights.sum()


def _batch_solver(full: Solved) -> _BatchSolver | None:
    """Return what fits many draws at once, if they differ only in weights and the columns' sds."""
    regression = full.regression
    if full.data.has_gaps or full.spec.estimates_at_each_lam or full.fits.code.any():
        return None

    penalty = regression.penalty
    standardized = full.spec.standardized(full.data)
    is_full_ridge = penalty.traits.ridge and penalty.penalized.all() and full.lam[0] > 0
    # Standardizing would give each draw its own penalty, and so another span.
    if regression.plan.compress and is_full_ridge and not standardized.any():
        return None if full.spec.family.couples_rows else partial(_in_the_span, full)

    batch = Reweighted(regression, standardized, full.lam)

    def solve(factors: np.ndarray) -> Fits:
        slack = np.ones(len(factors))
        return Fits.joined(batch.fits(factors, slack=slack, full=full.fits.theta[0]))

    return solve if batch.is_applicable else None


def _in_the_span(full: Solved, factors: np.ndarray) -> Fits:
    """Fit draws of a wide ridge. Each one's rows lie in the span of all, which is found once."""
    narrow, span = full.regression.compressed
    warm_start = np.asarray(span.narrowed(full.fits.theta))
    lam = full.lam[None]
    fits = Fits.joined(optimum(narrow.reweighted(each), lam, warm_start) for each in factors)
    return fits._replace(theta=np.asarray(span.expand(fits.theta)))


def _as_dataset(data: Dataset, factors: np.ndarray) -> Dataset:
    source = data.source.map(lambda batch: batch.scaled_by(factors))
    if data.has_gaps:
        source, _ = refilled(data, source, source)
    return data.reweighted(source)


def unidentified(full: Solved, scheme: Scheme, fits: Fits) -> np.ndarray:
    """Return for each draw and feature whether the draw has no estimate of that coefficient.

    That is so if it is unpenalized, and its column is constant in the draw but not in all the rows,
    as for a rare category. The draw's fit holds it at 0.
    """
    is_unpenalized = ~(np.asarray(full.spec.penalty.penalized) & (full.lam[0] > 0))
    varies = full.regression.scaling.inv_scale[1:] > 0
    suspects = (fits.theta[..., 1:] == 0).all(1) & is_unpenalized & varies
    for draw in np.flatnonzero(suspects.any(1)).tolist():
        regression = full.spec.regression(_as_dataset(full.data, scheme.factors(draw)))
        suspects[draw] &= regression.scaling.inv_scale[1:] == 0
    return suspects
