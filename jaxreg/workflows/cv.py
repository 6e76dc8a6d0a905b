"""`fit_cv`: choose lam by its held-out score."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike, DTypeLike

from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import Penalty
from jaxreg.parameters import documented
from jaxreg.paths.optimum import optimum
from jaxreg.paths.problem import Fits
from jaxreg.workflows.data import by_name, cluster
from jaxreg.workflows.data.inputs import Batch, Features, PerRow, Targets
from jaxreg.workflows.fit import as_path
from jaxreg.workflows.prepared import Options, PreparedFit, prepared
from jaxreg.workflows.results.model import CrossValidation, Model
from jaxreg.workflows.selection import choice, folds, leave_one_out, scores
from jaxreg.workflows.selection.folds import ALL_ROWS, Folds
from jaxreg.workflows.selection.grid import automatic_lams
from jaxreg.workflows.selection.metrics import Metric, MetricRule, as_metric
from jaxreg.workflows.selection.scores import Score
from jaxreg.workflows.selection.splits import SplitRule, make_splits

# With many targets, `cv.path` is kept only up to this many coefficients (128 MB).
_PATH_LIMIT = 2**24


def _target_chunks(job: PreparedFit, size: int) -> Iterator[PreparedFit]:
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


def _check_choices(
    job: PreparedFit, loo: bool, grouped: bool, rule: str, metric: Metric, per_target: bool
) -> None:
    if rule not in ("min", "1se"):
        raise ValueError(f"rule must be 'min' or '1se'; got {rule!r}.")
    if per_target and (job.family.n_outputs > 1 or not job.encoding.columns):
        raise ValueError("per_target=True needs y of shape (rows, targets), and no multinomial.")
    if loo and grouped:
        raise ValueError("cv='loo' leaves out single rows. With groups, pass a number of folds.")
    if loo and "auc" in metric.name:
        raise ValueError(
            "cv='loo' gives a biased AUC, since each row's own fit moves against its label. "
            "Use a number of folds."
        )


def _left_out(
    job: PreparedFit, lams: np.ndarray, theta: np.ndarray | None, metric: Metric
) -> tuple[list[Score], np.ndarray]:
    """The leave-one-out score as a single fold, and each lam's largest leverage."""
    size = max(folds.COEFFICIENTS_AT_ONCE // ((job.encoding.features + 1) * len(lams)), 1)
    leverage, chunks = np.zeros(len(lams)), []
    for part in _target_chunks(job, size):
        own = theta if part is job else None
        score, top = leave_one_out.left_out_scores(part, lams, own, metric)
        chunks.append(score)
        leverage = np.max([leverage, *cluster.gather(job.mesh, top)], axis=0)
    return [scores.joined(chunks, 1)], leverage


def _by_fold(whole: Folds) -> list[Score]:
    chunks = (
        whole
        if part is whole.job
        else replace(whole, job=part, parts=folds.fold_moments(part, whole.splits))
        for part in _target_chunks(whole.job, _targets_at_once(whole.job))
    )
    by_chunk = [chunk.scores() for chunk in chunks]
    return [scores.joined(list(fold), 1) for fold in zip(*by_chunk, strict=True)]


def _targets_at_once(job: PreparedFit) -> int:
    """In a fold. A stream is not read again for this."""
    return job.targets if job.plan.streamed else max(2**21 // (job.encoding.features + 1), 1)


def _chosen_model(
    job: PreparedFit, lams: np.ndarray, chosen: np.ndarray, fits: Fits | None
) -> Model:
    """The fit at each target's chosen lam: from the path if it is there, or else afresh."""
    if fits is None or len(chosen) > 1:
        return as_path(job, job.solve(lams[chosen][None]), lams[chosen[:1]])[0]
    found = fits.select(chosen)
    # One more step gives the digits that `fit` would have, where that costs no pass of a stream.
    rough = found.residual.max() > job.tolerances(path=False).inner_tol
    if rough and not (found.code.any() or job.plan.streamed):
        polished = optimum(job.regression(), lams[chosen][None], found.theta)
        found.theta[...] = found.theta if polished.code.any() else polished.theta
        found.residual[...] = found.residual if polished.code.any() else polished.residual
        fits.theta[chosen], fits.residual[chosen] = found.theta, found.residual
    return as_path(job, found, lams[chosen])[0]


@documented()
def fit_cv(
    X: Features,
    y: Targets = None,
    lams: ArrayLike | None = None,
    *,
    cv: SplitRule | None = 5,
    groups: PerRow = None,
    rule: str = "min",
    metric: MetricRule = "deviance",
    per_target: bool = False,
    seed: int = 0,
    standardize: bool = False,
    family: str | BaseFamily = "gaussian",
    penalty: str | Penalty = "l2",
    weights: PerRow = None,
    offset: PerRow = None,
    intercept: bool = True,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> Model:
    """The model at the lam that cross-validation chooses, with the scores in its `.cv`.

    >>> X = np.random.default_rng(0).normal(size=(40, 3))
    >>> fit_cv(X, X[:, 0], [0, 1, 100]).lam
    0.0
    """
    options = Options(
        family=family, penalty=penalty, weights=weights, offset=offset, intercept=intercept,
        standardize=standardize, dtype=dtype, mesh=mesh, tol=tol, max_steps=max_steps,
    )  # fmt: skip
    check_aligned(X=X, y=y, weights=weights, offset=offset, groups=groups)
    cv, (X, [groups]) = 5 if cv is None else cv, by_name.split_off(X, groups)
    with prepared(X, y, lams, options, many=True) as (job, grid, bar):
        loo, n = isinstance(cv, str) and cv == "loo", job.encoding.features + 1
        cluster.agree(job.mesh, "cv, rule, metric or seed", lambda: (
            cv if np.isscalar(cv) else None, groups is None, rule, callable(metric) or metric,
            per_target, seed,
        ))  # fmt: skip
        measure = as_metric(metric, job.encoding)
        _check_choices(job, loo, groups is not None, rule, measure, per_target)
        splits = None if loo else make_splits(job, cv, X, y, groups, seed)
        whole = splits is not None and job.targets <= _targets_at_once(job)
        parts = folds.fold_moments(job, splits) if splits is not None and whole else None
        grid = automatic_lams(job.regression(), job.encoding.offset) if grid is None else grid
        bar.total = len(grid) * job.targets * (2 if splits is None else splits.folds + 1)
        keep = job.targets == 1 or len(grid) * job.targets * n <= _PATH_LIMIT
        if splits is None:
            method = "leave-one-out" if leave_one_out.is_exact(job) else "approximate leave-one-out"
            fits = job.solve(grid[:, None]) if keep else None
            by_fold, leverage = _left_out(job, grid, None if fits is None else fits.theta, measure)
        else:
            method, leverage = f"{splits.folds}-fold", np.zeros(len(grid))
            each = Folds(job=job, splits=splits, parts=parts, lams=grid, metric=measure)
            fits = (each.together.get(ALL_ROWS) or job.solve(grid[:, None])) if keep else None
            by_fold = _by_fold(each)
        mean, se = scores.pooled(by_fold, per_target)

        loss = (-mean if measure.larger_is_better else mean).reshape(len(grid), -1)
        best, simple = choice.choices(grid, loss, se.reshape(loss.shape))
        chosen = best if rule == "min" else simple
        model = _chosen_model(job, grid, chosen, fits)
        path = None if fits is None else as_path(job, fits, grid)
        lam_min, lam_1se = (grid[i] if per_target else float(grid[i[0]]) for i in (best, simple))
        model.lam = lam_min if rule == "min" else lam_1se
        if path is not None:
            path._chosen = model.lam
        model.cv = CrossValidation(
            lams=grid.copy(), mean=mean, se=se, lam_min=lam_min, lam_1se=lam_1se,
            metric=measure.name, method=method, path=path,
        )  # fmt: skip
        choice.warn_at_edge(
            job, grid, [grid[best], grid[chosen]], model.theta.reshape(n, -1).T, loss
        )
        choice.warn_of_leverage(grid, leverage, grid[chosen])
        return model
