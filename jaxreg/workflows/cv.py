"""`fit_cv`: choose lam by its held-out score."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import Penalty
from jaxreg.workflows import cluster, folds, leave_one_out, scores
from jaxreg.workflows.fit import as_path
from jaxreg.workflows.grid import automatic_lams
from jaxreg.workflows.inputs import Batch
from jaxreg.workflows.job import Job, opened
from jaxreg.workflows.model import CrossValidation, Model
from jaxreg.workflows.outcomes import warn
from jaxreg.workflows.splits import make_splits

# With many targets, `cv.path` is kept only up to this many coefficients (128 MB).
_PATH_LIMIT = 2**24


def _target_chunks(job: Job, size: int) -> Iterator[Job]:
    """The job for `size` targets at a time. A stream is not read again for this."""
    if job.targets <= size or job.source.resident is None:
        yield job
        return
    for start in range(0, job.targets, size):
        part = slice(start, start + size)

        def narrowed(batch: Batch, part: slice = part) -> Batch:
            offset = batch.offset
            if offset is not None and offset.shape[1] > 1:
                offset = offset[:, part]
            return batch._replace(y=batch.y[:, part], offset=offset)

        encoding = replace(job.encoding, columns=(min(size, job.targets - start),))
        yield replace(job, source=job.source.map(narrowed), encoding=encoding)


def _choices(lams: np.ndarray, loss: np.ndarray, se: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column, the index of the best lam, and of the largest within one se of it."""
    if not np.isfinite(loss).any(0).all():
        raise ValueError(
            "No lam has a finite held-out score. Check the metric; with cv='loo', an unpenalized "
            "column that is non-zero in only one row does this too."
        )
    order, column = np.argsort(-lams, kind="stable"), np.arange(loss.shape[1])
    loss, se = np.where(np.isfinite(loss), loss, np.inf)[order], np.nan_to_num(se)[order]
    least = loss.min(0)
    best = (loss <= least + 1e-12 * abs(least)).argmax(0)  # ties go to the simpler model
    return order[best], order[(loss <= loss[best, column] + se[best, column]).argmax(0)]


def _warn_at_edge(
    job: Job, lams: np.ndarray, chosen: list[np.ndarray], theta: np.ndarray, loss: np.ndarray
) -> None:
    """`chosen` holds each target's best lam and the lam used; `theta` is the fit at the latter."""
    grid, first = np.unique(lams, return_index=True)
    if len(grid) < 2:
        return
    terms = job.terms
    penalized = terms.l2 > 0 if terms.l1 is None else terms.l2 + terms.l1 > 0
    movable = (theta[:, 1:] - np.asarray(terms.clip(0 * terms.l2))) * job.sd * penalized
    unit = job.moments.variance[len(penalized) :] ** 0.5 if job.family.location else 1
    shrinks = (np.linalg.norm(movable, axis=1) > 2e-3 * unit).reshape(len(chosen[0]), -1).any(1)
    # The score is smooth in lam near 0, so its last slope says what going on to 0 could gain.
    low, next_ = loss[first[0]], loss[first[1]]
    gains = ((next_ - low) * grid[0] / (grid[1] - grid[0]) > 1e-4 * abs(low)) | (
        grid[1] > 10 * grid[0] > 0
    )
    for side, at_edge, cure in (
        ("largest", (chosen[1] == grid[-1]) & shrinks, "larger"),
        ("smallest", (chosen[0] == grid[0]) & gains, "smaller"),
    ):
        if at_edge.any():
            many = f" for {at_edge.sum():,} of {len(at_edge):,} targets" * (len(at_edge) > 1)
            warn(
                f"The choice of lam{many} lies at the edge of the grid: it is the {side} of lams, "
                f"{grid[-1 if side == 'largest' else 0]:.3g}. Pass {cure} lams: they may do better."
            )


def _warn_of_leverage(lams: np.ndarray, leverage: np.ndarray, chosen: np.ndarray) -> None:
    high = (leverage > 0.99) | ((leverage > 0.9) & np.isin(lams, chosen))
    if high.any():
        warn(
            f"Leverages approach 1 at {high.sum()} lam(s) up to {lams[high].max():.3g}, where the "
            "approximate leave-one-out score is unreliable. Use a number of folds, or larger lams."
        )


def fit_cv(
    X: Any,
    y: Any = None,
    lams: Any = None,
    *,
    cv: Any = 5,
    groups: Any = None,
    rule: str = "min",
    metric: Any = "deviance",
    per_target: bool = False,
    seed: int = 0,
    standardize: bool = False,
    family: str | BaseFamily = "gaussian",
    penalty: str | Penalty = "l2",
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    dtype: Any = None,
    mesh: Any = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> Model:
    """The model at the lam that cross-validation chooses, with the scores in its `.cv`.

    `cv` is a number of folds, "loo", a scikit-learn splitter, or (train, test) index pairs.
    `rule` is "min", or "1se" for the largest lam within one standard error of the best.
    `metric` is "deviance", "mae", "error_rate", "auc", or a loss `metric(y, prediction)`.
    `per_target` chooses a lam for each column of y.

    >>> X = np.random.default_rng(0).normal(size=(40, 3))
    >>> fit_cv(X, X[:, 0], [0, 1, 100]).lam
    0.0
    """
    with opened(
        X, y, lams, 1, family=family, penalty=penalty, weights=weights, offset=offset,
        intercept=intercept, standardize=standardize, dtype=dtype, mesh=mesh, tol=tol,
        max_steps=max_steps,
    ) as (job, lams, bar):  # fmt: skip
        loo, n = isinstance(cv, str) and cv == "loo", job.encoding.features + 1
        cluster.agree(job.mesh, "cv, rule, metric or seed", lambda: (
            cv if np.isscalar(cv) else None, groups is None, rule, callable(metric) or metric,
            per_target, seed,
        ))  # fmt: skip
        name = scores.check_metric(metric, job)
        if rule not in ("min", "1se"):
            raise ValueError(f"rule must be 'min' or '1se'; got {rule!r}.")
        if per_target and (job.family.width > 1 or not job.encoding.columns):
            raise ValueError(
                "per_target=True needs y of shape (rows, targets), and no multinomial."
            )
        if loo and groups is not None:
            raise ValueError(
                "cv='loo' leaves out single rows. With groups, pass a number of folds."
            )
        if loo and metric == "auc":
            raise ValueError(
                "cv='loo' gives a biased AUC, since each row's own fit moves against its label. "
                "Use a number of folds."
            )
        splits = None if loo else make_splits(job, cv, X, y, groups, seed)
        chunk = max(2**21 // n, 1)
        whole = job.targets <= chunk or job.source.resident is None
        parts = folds.fold_moments(job, splits) if splits is not None and whole else None
        lams = automatic_lams(job) if lams is None else lams
        bar.total = len(lams) * job.targets * (2 if splits is None else splits.folds + 1)
        keep = job.targets == 1 or len(lams) * job.targets * n <= _PATH_LIMIT
        fits = job.solve(lams[:, None], True) if keep else None

        leverage, by_chunk = np.zeros(len(lams)), []
        if splits is None:
            method = "leave-one-out" if leave_one_out.is_exact(job) else "approximate leave-one-out"
            for part in _target_chunks(job, max(folds.COEFFICIENTS_AT_ONCE // (n * len(lams)), 1)):
                theta = fits.theta if fits is not None and part is job else None
                score, top = leave_one_out.left_out_scores(part, lams, theta, metric)
                by_chunk.append([score])
                leverage = np.max([leverage, *cluster.gather(job.mesh, top)], axis=0)
        else:
            method = f"{splits.folds}-fold"
            for part in _target_chunks(job, chunk):
                parts = parts if part is job else folds.fold_moments(part, splits)
                by_chunk.append(folds.fold_scores(part, splits, parts, lams, metric))
        by_fold = [scores.joined(list(fold), 1) for fold in zip(*by_chunk, strict=True)]
        mean, se = scores.pooled(by_fold, per_target)

        loss = (-mean if metric == "auc" else mean).reshape(len(lams), -1)
        best, simple = _choices(lams, loss, se.reshape(loss.shape))
        chosen = best if rule == "min" else simple
        path = None if fits is None else as_path(job, fits, lams)
        if path is not None and not per_target:
            model = path[chosen[0]]
        else:
            model = as_path(job, job.solve(lams[chosen][None], True), lams[chosen[:1]])[0]
        lam_min, lam_1se = (lams[i] if per_target else float(lams[i[0]]) for i in (best, simple))
        model.lam = lam_min if rule == "min" else lam_1se
        model.cv = CrossValidation(lams.copy(), mean, se, lam_min, lam_1se, name, method, path)
        _warn_at_edge(job, lams, [lams[best], lams[chosen]], model.theta.reshape(n, -1).T, loss)
        _warn_of_leverage(lams, leverage, lams[chosen])
        return model
