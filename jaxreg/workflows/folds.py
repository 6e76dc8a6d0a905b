"""Fit and score each fold. Least squares shares one pass over the rows between all of them."""

from collections.abc import Iterator

import numpy as np

from jaxreg.objective.matrix import host_predictor
from jaxreg.objective.moments import Moments, merge
from jaxreg.solvers.control import listener
from jaxreg.solvers.held_out import ridge_fold
from jaxreg.workflows import cluster, placement
from jaxreg.workflows.inputs import Batch, is_sparse
from jaxreg.workflows.job import Job
from jaxreg.workflows.scores import Score, Scorer, joined
from jaxreg.workflows.sources import Source
from jaxreg.workflows.splits import Pairs, Partition

# The most coefficients that are held at once while scoring.
COEFFICIENTS_AT_ONCE = 2**23


def _has_gaps(job: Job) -> bool:
    return job.encoding.schema is not None and job.encoding.schema.has_gaps


def fold_moments(job: Job, splits: Partition | Pairs) -> dict[int, Moments] | None:
    """Each fold's held-out moments where they can serve. Their sum becomes the job's."""
    room = splits.folds * job.encoding.features**2 <= 2**27
    if not (isinstance(splits, Partition) and job.products and job.on_host and room):
        return None
    if _has_gaps(job):
        return None
    parts: dict[int, Moments] = {}
    for batch, folds in splits.labelled(job.source.batches()):
        order, ends = folds.argsort(kind="stable"), np.bincount(folds).cumsum()
        for fold, rows in enumerate(np.split(order, ends[:-1])):
            for start in range(0, len(rows), 8192):
                new = job.batch_moments(batch.pick(rows[start : start + 8192]))
                parts[fold] = merge([parts[fold], new]) if fold in parts else new
    with np.errstate(all="ignore"):
        job.moments = job.checked(merge(list(parts.values())))
    return parts


def _refilled(job: Job, train: Source, test: Source) -> tuple[Source, Source]:
    """Both with missing numbers set to the mean of the training rows alone."""
    sums = np.zeros((2, job.encoding.features))
    for X, _, weights, _, _, gaps in train.batches():
        sums += weights @ X - weights @ gaps.multiply(X), weights.sum() - weights @ gaps
    total, weight = cluster.total(job.mesh, sums)
    fills = total / np.where(weight > 1e-12 * weight.max(), weight, np.inf)

    def refill(batch: Batch) -> Batch:
        X = batch.X - batch.gaps.multiply(batch.X) + batch.gaps.multiply(fills)
        return batch._replace(
            X=(X.tocsr() if is_sparse(X) else np.asarray(X)).astype(batch.X.dtype)
        )

    return train.map(refill), test.map(refill)


def _sides(job: Job, splits: Partition | Pairs, fold: int) -> tuple[Source, Source]:
    """The fold's training and held-out rows, both as weights on all the rows."""

    def side(train: bool) -> Source:
        def batches() -> Iterator[Batch]:
            for batch, counts in splits.counts(job.source.batches(), fold, train):
                yield batch._replace(weights=(batch.weights * counts).astype(batch.weights.dtype))

        return Source(batches) if job.source.resident is None else Source.of(next(batches()))

    return _refilled(job, side(True), side(False)) if _has_gaps(job) else (side(True), side(False))


def _on_rows(job: Job, theta: np.ndarray, test: Source, metric: object) -> Score | None:
    size = placement.block_size(
        int(job.moments.count), max(theta[..., 0].size, job.encoding.features // 16)
    )
    scorer, theta = Scorer(metric, job, size), np.ascontiguousarray(np.moveaxis(theta, -1, 0))
    for whole in test.batches():
        rows = np.flatnonzero(whole.weights)
        for start in range(0, len(rows), size):
            X, y, weights, offset, *_ = whole.pick(rows[start : start + size])
            eta = host_predictor(X, theta)
            scorer.add(eta if offset is None else eta + offset[:, None], y, weights)
    return scorer.result()


def _on_moments(theta: np.ndarray, held: Moments, tolerance: float) -> Score | None:
    """Mean squared errors, or None if they are so small that they would be lost to rounding."""
    n, centred = theta.shape[-1] - 1, held.about(held.mean)
    slopes = theta[..., 1:]
    level = theta[..., 0] + slopes @ held.mean[:n] - held.mean[n:]
    pull = (slopes.reshape(level.size, n) @ centred.xx).reshape(slopes.shape)
    errors = (
        level**2 + (centred.second[n:] + (slopes * (pull - 2 * centred.xy.T)).sum(-1)) / held.weight
    )
    size = held.variance[n:] + slopes**2 @ held.variance[:n]
    sound = (np.finfo(theta.dtype).eps * size <= tolerance * errors).all()
    return Score(held.weight, errors, 0 * errors) if sound else None


def _fold(
    job: Job,
    splits: Partition | Pairs,
    fold: int,
    parts: dict | None,
    lams: np.ndarray,
    metric: object,
) -> Score | None:
    if parts is not None and (fold not in parts or len(parts) < 2):
        return None
    train, test = _sides(job, splits, fold)
    if test.resident is not None and train.resident is not None:
        sizes = [cluster.total(job.mesh, b.weights.sum()) for b in (train.resident, test.resident)]
        if not sizes[0]:
            raise ValueError(
                f"Fold {fold} has no training rows of positive weight. Use other folds."
            )
        if not sizes[1]:
            return None
    rest = None if parts is None else merge([part for at, part in parts.items() if at != fold])
    trained, held = job.subset(train, rest), parts[fold] if parts and metric == "deviance" else None
    tolerance = trained.posed().limits.tol * (1 if job.source.resident is None else 0.01)
    if held is not None and rest is not None and job.terms.smooth:
        given = lams.astype(job.encoding.dtype)
        errors, rounding = map(np.asarray, ridge_fold(trained.posed().task(), rest, held, given))
        if rounding <= tolerance:
            listener.get()(errors.size)
            return Score(held.weight, errors, 0 * errors)
    size, scores = max(COEFFICIENTS_AT_ONCE // (job.targets * (job.encoding.features + 1)), 1), []
    for start in range(0, len(lams), size):
        theta = trained.solve(
            lams[start : start + size, None], False, " in a cross-validation fold"
        ).theta
        score = None if held is None else _on_moments(theta, held, tolerance)
        if (score := score or _on_rows(job, theta, test, metric)) is None:
            return None
        scores.append(score)
    return joined(scores, 0)


def fold_scores(
    job: Job, splits: Partition | Pairs, parts: dict | None, lams: np.ndarray, metric: object
) -> list[Score]:
    scores = [_fold(job, splits, fold, parts, lams, metric) for fold in range(splits.folds)]
    if not any(scores):
        raise ValueError(
            "No fold has both training and held-out rows. Use more rows or other folds."
        )
    return [score for score in scores if score is not None]
