"""Targets that have no count above 0, or only one class, in the training rows of some fold.

Such a target is degenerate: that fold has no finite fit for it, so it has no held-out score. When
it is one of many, as a silent neuron is among the neurons of a recording, the others still choose
a lam. With a single target, the fold's own fit raises the error.
"""

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.data.sources import Source
from jaxreg.data.summary_checks import NoFiniteFit, check_has_fit, target_name
from jaxreg.notices import warn
from jaxreg.tables.text import listing
from jaxreg.workflows.holdout.splits import Splits, fold_side


def _can_be_degenerate(data: Dataset) -> bool:
    """Whether the targets are binary, or are counts whose intercept could run to minus infinity."""
    are_counts = data.family.has_log_mean and data.intercept
    return data.family.n_outputs == 1 and (are_counts or data.encoding.classes is not None)


def _rows_off_the_edges(data: Dataset, rows: Source) -> np.ndarray:
    """Count the rows with y above 0, and those below the top of its range, as (2, targets).

    The top is 1 for a binary target. Counts have none, so all their rows lie below it.
    """
    top = np.inf if data.encoding.classes is None else 1
    counts = np.zeros((2, data.targets), int)
    for batch in rows.batches():
        y = batch.y[batch.weights > 0]
        counts[0] += (y > 0).sum(0)
        counts[1] += (y < top).sum(0)
    return data.sum_over_processes(counts)


def moved_inside_range(data: Dataset, train: Source) -> Source:
    """Return the training rows, with each degenerate target moved just inside its range.

    Its fit is then finite, and predicts what the true fit tends to: no counts, or the one class.
    """
    above_bottom, below_top = _rows_off_the_edges(data, train)
    is_degenerate = (above_bottom == 0) | (below_top == 0)
    if not is_degenerate.any():
        return train
    # This margin is negligible in a prediction, and survives the rounding of 1 - margin.
    margin = data.eps**0.5
    inside = np.where(above_bottom == 0, margin, 1 - margin).astype(data.encoding.dtype)
    return train.map(lambda batch: batch._replace(y=np.where(is_degenerate, inside, batch.y)))


def check_held_out_classes(data: Dataset, splits: Splits) -> None:
    """Refuse folds whose held-out rows have no AUC. For one target, scoring raises that error."""
    if data.targets == 1:
        return
    for fold in range(splits.folds):
        counts = _rows_off_the_edges(data, fold_side(data.source, splits, fold, train=False))
        has_one_class = (counts == 0).sum(0) == 1
        if has_one_class.any():
            name = target_name(data.encoding, data.roles, int(has_one_class.argmax()))
            raise ValueError(
                f"{name} has only one class in the held-out rows of fold {fold}, and AUC needs "
                "both classes. Use fewer folds, or the deviance."
            )


def _where_degenerate(data: Dataset, splits: Splits | None) -> dict[int, str]:
    """Return for each degenerate target, in words, the first set of rows in which it is so."""
    if splits is None:
        rests_on_one_row = _rows_off_the_edges(data, data.source).min(0) == 1
        return dict.fromkeys(np.flatnonzero(rests_on_one_row).tolist(), "once a row is left out")
    places: dict[int, str] = {}
    for fold in range(splits.folds):
        counts = _rows_off_the_edges(data, fold_side(data.source, splits, fold, train=True))
        for target in np.flatnonzero(counts.min(0) == 0).tolist():
            places.setdefault(target, f"in the training rows of fold {fold}")
    return places


def find(data: Dataset, splits: Splits | None) -> np.ndarray:
    """Return for each target whether it is degenerate, and warn of those that are."""
    is_degenerate = np.zeros(data.targets, bool)
    if data.targets == 1 or not _can_be_degenerate(data):
        return is_degenerate
    places = _where_degenerate(data, splits)
    if not places:
        return is_degenerate

    # A target that is degenerate in all the rows has no fit to return, which is an error.
    check_has_fit(data.moments, data.encoding, data.roles, data.intercept)
    is_degenerate[list(places)] = True
    cause = _cause(data, places)
    if is_degenerate.all():
        raise NoFiniteFit(f"{cause} Use other folds, or more rows.")
    warn(
        f"{cause} Such a target is fitted, but has no say in the choice of lam. With "
        "per_target=True it gets the largest lam. Use other folds, or drop it."
    )
    return is_degenerate


def _cause(data: Dataset, places: dict[int, str]) -> str:
    first = min(places)
    name = target_name(data.encoding, data.roles, first)
    fault = "is all zero" if data.encoding.classes is None else "has only one class"
    cause = f"{name} {fault} {places[first]}, so it has no held-out score."
    if len(places) > 1:
        cause += f" That holds for {len(places):,} targets: {listing(sorted(places), 8)}."
    return cause
