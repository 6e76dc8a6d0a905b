"""A fold's training and held-out rows, as `fit` on the training rows alone would read them.

As a rule both are the same X under different weights. But the means that fill missing numbers, and
a formula's knots and centres, are learned from rows. Each fold learns those again from its training
rows, so that nothing leaks from the rows that it holds out.
"""

import jax
import numpy as np
from scipy import sparse

from jaxreg.data.dataset import Dataset
from jaxreg.data.inputs import Batch, is_sparse
from jaxreg.data.sources import Source
from jaxreg.design.host_matrix import Stored
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.products import matmul
from jaxreg.workflows.holdout import degenerate, relearning
from jaxreg.workflows.holdout.splits import fold_side
from jaxreg.workflows.holdout.validation import Validation

# A column counts as having only gaps if the weight of its known values is below this share of the
# largest such weight. What is left is rounding.
_NO_WEIGHT = 1e-12


def folds_share_x(data: Dataset) -> bool:
    """Whether every fold has the X of the fit to all the rows."""
    return not (data.has_gaps or relearning.learns_from_rows(data))


def sides(data: Dataset, validation: Validation, fold: int) -> tuple[Source, Source]:
    """Return the fold's training rows and its held-out rows."""
    assert validation.splits is not None
    train = fold_side(data.source, validation.splits, fold, train=True)
    test = fold_side(data.source, validation.splits, fold, train=False)
    if data.has_gaps:
        train, test = refilled(data, train, test)
    elif relearning.learns_from_rows(data):
        train, test = _relearned(data, fold, train, test)
    if validation.degenerate.any():
        train = degenerate.moved_inside_range(data, train)
    return train, test


def _relearned(data: Dataset, fold: int, train: Source, test: Source) -> tuple[Source, Source]:
    try:
        return relearning.relearned(data, train, test)
    except ValueError as error:
        raise ValueError(
            f"Each fold learns the formula from its own training rows, and fold {fold} cannot. "
            f"Use other folds, or a transform that suits those rows. {error}"
        ) from error


def refilled(data: Dataset, train: Source, test: Source) -> tuple[Source, Source]:
    """Return both with each missing number set to its column's mean in the training rows."""
    fills = _means_of_known_values(data, train)

    def refill(batch: Batch) -> Batch:
        return batch._replace(X=_filled(batch.X, batch.gaps, fills))

    return train.map(refill), test.map(refill)


def _means_of_known_values(data: Dataset, rows: Source) -> np.ndarray:
    """Return each column's weighted mean without its gaps, or 0 if it has only gaps."""
    sums = np.zeros((2, data.features))
    for batch in rows.batches():
        weights = batch.weights
        known = _filled(batch.X, batch.gaps, np.zeros(data.features))
        sums[0] += matmul(weights, known) if isinstance(known, Array) else weights @ known
        sums[1] += weights.sum() - weights @ batch.gaps
    total, weight = data.sum_over_processes(sums)
    return total / np.where(weight > _NO_WEIGHT * weight.max(), weight, np.inf)


def _filled(X: Stored | jax.Array, gaps: sparse.csr_array, fills: np.ndarray) -> Stored | jax.Array:
    """Return X with its column's fill in each cell that `gaps` marks with a 1."""
    if isinstance(X, jax.Array):
        rows, columns = gaps.nonzero()
        return X.at[rows, columns].set(fills[columns].astype(X.dtype))
    filled = X - gaps.multiply(X) + gaps.multiply(fills)
    filled = filled.tocsr() if is_sparse(filled) else np.asarray(filled)
    return filled.astype(X.dtype)
