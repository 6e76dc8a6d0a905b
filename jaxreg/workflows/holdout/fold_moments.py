"""The moments of each fold's held-out rows, which give least squares all its folds in one pass.

A least squares fit needs only X'X and X'y of its rows, and so does its squared error on other rows.
If the folds partition the rows, a fold's training moments are the sum of all the other folds'
held-out moments, and the moments of the whole dataset are the sum of them all.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.data import placement
from jaxreg.data.dataset import Dataset
from jaxreg.design.moments import ColumnSums, merge
from jaxreg.design.on_device import DeviceDesign
from jaxreg.workflows.holdout.fold_rows import folds_share_x
from jaxreg.workflows.holdout.splits import Partition, Splits

# This many of a fold's rows are copied out of X at once: enough for BLAS, yet a small copy.
_ROWS_AT_ONCE = 8192
# The Gram matrices of all the folds may hold at most this many numbers (1 GB).
_MAX_NUMBERS = 2**27


class FoldMoments(NamedTuple):
    """The moments of each fold's held-out rows, from which those of its training rows follow."""

    held_out: dict[int, ColumnSums]  # By fold. A fold that holds out no weight is absent.

    def training(self, fold: int) -> ColumnSums:
        return merge([moments for other, moments in self.held_out.items() if other != fold])

    def has_both_sides(self, fold: int) -> bool:
        """Whether the fold has held-out rows and training rows."""
        return fold in self.held_out and len(self.held_out) > 1


def with_fold_moments(data: Dataset, splits: Splits) -> tuple[Dataset, FoldMoments | None]:
    """Return the dataset with its moments filled in, and the folds' moments.

    If the folds cannot be fitted from moments, return the dataset as it is, and None.
    """
    has_room = splits.folds * data.features**2 <= _MAX_NUMBERS
    if not (isinstance(splits, Partition) and data.plan.gram and has_room and folds_share_x(data)):
        return data, None

    if data.plan.place == "host" or data.plan.streamed:
        held_out = _by_blocks(data, splits)
    else:
        held_out = _on_device(data, splits)
    whole = merge(list(held_out.values()))
    return data.with_moments(whole), FoldMoments(held_out)


def _by_blocks(data: Dataset, splits: Partition) -> dict[int, ColumnSums]:
    """Sort each batch by fold, and add each fold's rows to its running moments."""
    by_fold: dict[int, ColumnSums] = {}
    for batch, folds in splits.labelled(data.batches()):
        order = folds.argsort(kind="stable")
        ends = np.bincount(folds).cumsum()
        for fold, rows in enumerate(np.split(order, ends[:-1])):
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                block = batch.pick(rows[start : start + _ROWS_AT_ONCE])
                new = placement.gram_moments(block, data.family, data.plan, _ROWS_AT_ONCE)
                by_fold[fold] = merge([by_fold[fold], new]) if fold in by_fold else new
    return by_fold


def _on_device(data: Dataset, splits: Partition) -> dict[int, ColumnSums]:
    """X stays where it is, and each fold gives the weight 0 to the rows of the others."""
    [(batch, folds)] = splits.labelled(data.batches())
    by_fold = {}
    for fold in range(splits.folds):
        is_held_out = folds == fold
        if not data.sum_over_processes(np.count_nonzero(is_held_out)):
            continue
        design = placement.reweighted(data.design, batch.weights * is_held_out, data.mesh)
        if isinstance(design, DeviceDesign):
            by_fold[fold] = design.moments(with_gram=True, few=True)
        else:  # A sparse X is read whole.
            by_fold[fold] = design.moments(with_gram=True)
    return by_fold
