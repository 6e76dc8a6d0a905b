"""Leave-one-out scores from leverages: exact for ridge, and one Newton step for the rest."""

from dataclasses import replace

import jax
import numpy as np

from jaxreg.objective.numerics import SQUARE_LIMIT
from jaxreg.objective.penalties import Terms
from jaxreg.solvers import held_out, wide
from jaxreg.solvers.control import listener
from jaxreg.solvers.losses import Point, RowLoss, make_quadratic
from jaxreg.solvers.pencil import factorize, typical_lam
from jaxreg.workflows import placement
from jaxreg.workflows.job import Job
from jaxreg.workflows.scores import Score, Scorer
from jaxreg.workflows.sources import Source


def is_exact(job: Job) -> bool:
    return job.family.quadratic and job.terms.smooth


def _with_columns(job: Job, source: Source, terms: Terms) -> Job:
    size = (len(terms.l2) + 1) * job.family.width
    if size > SQUARE_LIMIT:
        raise ValueError(
            f"cv='loo' would need the leverages of {size:,} coefficients, and the limit is "
            f"{SQUARE_LIMIT:,}. Use a number of folds."
        )
    encoding = replace(job.encoding, features=len(terms.l2), schema=None)
    # `unpenalized` has a sparse matrix read as dense blocks, which a Hessian needs.
    return replace(
        job, source=source, encoding=encoding, terms=terms, standardize=False, unpenalized=True
    )


def _compressed(job: Job) -> Job:
    """For a smooth penalty: a job with the same fitted values and few enough columns."""
    posed, batch = job.posed(), job.source.resident
    if wide.is_wide(posed.data) and 2 * posed.data.shape[0] * job.family.width < SQUARE_LIMIT:
        rows, terms, _ = jax.device_get(
            wide.compress(posed.data, posed.task().coordinates, posed.terms)
        )
        return _with_columns(job, Source.of(batch._replace(X=rows.X.x)), terms)  # type: ignore[union-attr]
    narrow = _with_columns(job, job.source, posed.terms)
    if narrow.products == job.products:
        narrow.moments = job.moments
    return narrow


def _ridge(job: Job, lams: np.ndarray, metric: object) -> Score:
    posed, lams = job.posed(), lams.astype(job.encoding.dtype)
    task, (m, n), weight = posed.task(), posed.data.shape, posed.moments.weight
    if posed.moments.xx is None:
        raise ValueError("cv='loo' with mesh= needs more rows than columns. Use a number of folds.")
    zz, loss = make_quadratic(posed.moments, task).zz, RowLoss(posed.data)
    lam, one = np.asarray(typical_lam(task.terms.l2)), np.ones((), lams.dtype)
    if m > n + 1:  # a smaller lam resolves small eigenvalues better
        lam = np.maximum(np.minimum(lam, lams.max() / weight), 1e-6 * lam)
    point = Point(np.zeros((1, n + 1), lams.dtype), np.zeros(1, np.int32), one)
    pencil = factorize(
        lambda b: zz if b is None else loss.hessian(task, point, b), task, lam, one, True
    )
    smoother = held_out.ridge_smoother(pencil, task, posed.moments, lams)
    scorer = Scorer(metric, job, placement.block_size(m, max(2 * n, len(lams) * job.targets)))
    for batch in placement.blocks(job.source, scorer.size):
        eta = held_out.ridge_left_out(placement.dense_block(batch, scorer.size), task, smoother)
        scorer.add(eta, batch.y, batch.weights)
    return scorer.result()  # type: ignore[return-value]


def _one_step(
    job: Job, lams: np.ndarray, theta: np.ndarray, metric: object
) -> tuple[Score, np.ndarray]:
    posed, dtype = job.posed(), job.encoding.dtype
    task, (m, n) = posed.task(), posed.data.shape
    loss = posed.loss(task)
    scaled = np.asarray(task.coordinates.express(theta)).reshape(len(lams), job.targets, 1, -1)
    size = placement.block_size(m, 2 * n * job.family.width**2)
    scores, leverage = np.empty((2, len(lams), job.targets)), np.zeros(len(lams))
    for at, target in np.ndindex(len(lams), job.targets):
        point = Point(scaled[at, target], np.full(1, target, np.int32), np.zeros((), dtype))
        lam = dtype.type(lams[at] / posed.moments.weight)
        whitening = held_out.active_whitening(loss.hessian(task, point), task, point.theta[0], lam)
        scorer, columns = Scorer(metric, job, size), slice(target, target + job.family.width)
        for batch in placement.blocks(job.source, size):
            block, whitening = placement.dense_block(batch, size), np.asarray(whitening)
            eta, top = held_out.newton_left_out(block, task, point, whitening)
            scorer.add(eta, batch.y[:, columns], batch.weights)
            leverage[at] = max(leverage[at], np.nan_to_num(top, nan=1))
        scores[:, at, target] = np.reshape(scorer.result()[1:], 2)  # type: ignore[index]
        listener.get()(1)
    return Score(1.0, *scores), leverage


def left_out_scores(
    job: Job, lams: np.ndarray, theta: np.ndarray | None, metric: object
) -> tuple[Score, np.ndarray]:
    """The score, and each lam's largest leverage where the score is approximate.

    `theta` holds the fits to all the rows, if they are at hand.
    """
    if job.moments.count < 2:
        raise ValueError("cv='loo' needs 2 rows or more; there is 1 sample.")
    if job.terms.smooth:
        narrow = _compressed(job)
        if is_exact(job):
            return _ridge(narrow, lams, metric), np.zeros(len(lams))
        if theta is None or narrow.encoding.features != job.encoding.features:
            theta = narrow.solve(lams[:, None], False).theta
        return _one_step(narrow, lams, theta, metric)
    theta = job.solve(lams[:, None], False).theta if theta is None else theta
    used = np.flatnonzero(theta[..., 1:].any((0, 1)))
    source = job.source.map(lambda batch: batch._replace(X=batch.X[:, used], gaps=None))
    narrow = _with_columns(job, source, job.posed().terms.each(lambda part: part[used]))
    return _one_step(narrow, lams, theta[..., np.append(0, used + 1)], metric)
