"""Targets that have no count above 0, or only one class, in the training rows of some fold.

Such a fold has no finite fit for that target, which therefore has no score. The others go on.
"""

import numpy as np

from jaxreg.tables.text import listing
from jaxreg.workflows.data import cluster
from jaxreg.workflows.data.sources import Source
from jaxreg.workflows.prepared import NoFiniteFit, PreparedFit
from jaxreg.workflows.results.outcomes import warn
from jaxreg.workflows.selection.splits import Pairs, Partition, side


def _may_be_quiet(job: PreparedFit) -> bool:
    needs_counts = job.family.has_log_mean and job.options.intercept
    return job.family.n_outputs == 1 and (needs_counts or job.encoding.classes is not None)


def _rows_off_the_edges(job: PreparedFit, source: Source) -> np.ndarray:
    """For each target, how many rows lie above 0, and how many below the top of y's range."""
    top = np.inf if job.encoding.classes is None else 1
    counts = np.zeros((2, job.targets), int)
    for batch in source.batches():
        y = batch.y[batch.weights > 0]
        counts[0] += (y > 0).sum(0)
        counts[1] += (y < top).sum(0)
    return cluster.total(job.mesh, counts)


def near_their_limits(job: PreparedFit, train: Source) -> Source:
    """The training rows, with each quiet target moved just inside the range of the mean.

    Its fit is then finite, and predicts what the true fit tends to: no counts, or the one class.
    """
    if not job.has_quiet_targets:
        return train
    above_bottom, below_top = _rows_off_the_edges(job, train)
    quiet = (above_bottom == 0) | (below_top == 0)
    if not quiet.any():
        return train
    margin = job.eps**0.5
    inside = np.where(above_bottom == 0, margin, 1 - margin).astype(job.encoding.dtype)
    return train.map(lambda batch: batch._replace(y=np.where(quiet, inside, batch.y)))


def check_held_out_classes(job: PreparedFit, splits: Partition | Pairs) -> None:
    """For a score that needs both classes in each fold. One target's score says so itself."""
    if job.targets == 1:
        return
    for fold in range(splits.folds):
        counts = _rows_off_the_edges(job, side(job.source, splits, fold, train=False))
        lacks_one = (counts == 0).sum(0) == 1
        if lacks_one.any():
            raise ValueError(
                f"{job.target_name(int(lacks_one.argmax()))} has only one class in the held-out "
                f"rows of fold {fold}, and AUC needs both classes. Use fewer folds, or the "
                "deviance."
            )


def _places(job: PreparedFit, splits: Partition | Pairs | None) -> dict[int, str]:
    """For each quiet target, the first rows in which it is so."""
    if splits is None:
        alone = _rows_off_the_edges(job, job.source).min(0) == 1
        return dict.fromkeys(np.flatnonzero(alone).tolist(), "once a row is left out")
    places: dict[int, str] = {}
    for fold in range(splits.folds):
        counts = _rows_off_the_edges(job, side(job.source, splits, fold, train=True))
        for target in np.flatnonzero(counts.min(0) == 0).tolist():
            places.setdefault(target, f"in the training rows of fold {fold}")
    return places


def marked(job: PreparedFit, splits: Partition | Pairs | None) -> np.ndarray:
    """For each target, whether it is quiet. A warning names those that are."""
    quiet = np.zeros(job.targets, bool)
    if job.targets == 1 or not _may_be_quiet(job):
        return quiet
    places = _places(job, splits)
    if not places:
        return quiet
    job.checked(job.moments)  # A target that is quiet in all the rows has no fit to return.
    quiet[list(places)] = True
    first = min(places)
    fault = "is all zero" if job.encoding.classes is None else "has only one class"
    cause = f"{job.target_name(first)} {fault} {places[first]}, so it has no held-out score."
    if len(places) > 1:
        cause += f" That holds for {len(places):,} targets: {listing(sorted(places), 8)}."
    if quiet.all():
        raise NoFiniteFit(f"{cause} Use other folds, or more rows.")
    warn(
        f"{cause} Such a target is fitted, but has no say in the choice of lam. With "
        "per_target=True it gets the largest lam. Use other folds, or drop it."
    )
    return quiet
