"""Fit and score each fold. Least squares shares one pass over the rows between all of them."""

from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
from scipy import sparse

from jaxreg.design.host_matrix import Stored
from jaxreg.design.moments import Moments, merge
from jaxreg.design.on_device import DeviceDesign
from jaxreg.design.predictor import predictor
from jaxreg.inference import held_out
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.products import matmul
from jaxreg.objective.metrics import CORRELATION, DEVIANCE, Metric, predicts_a_quantity
from jaxreg.paths import relaxed
from jaxreg.paths.fits import Fits
from jaxreg.paths.progress import listener
from jaxreg.paths.reweighted import Reweighted
from jaxreg.workflows.data import cluster, placement
from jaxreg.workflows.data.inputs import Batch, is_sparse
from jaxreg.workflows.data.sources import Source
from jaxreg.workflows.prepared import NoFiniteFit, PreparedFit
from jaxreg.workflows.selection import quiet_targets, relearning
from jaxreg.workflows.selection.scores import Score, Scorer, is_unsettled, joined
from jaxreg.workflows.selection.splits import Pairs, Partition, has_rows, side

# The most coefficients that are held at once while scoring.
COEFFICIENTS_AT_ONCE = 2**23
_KEPT_COEFFICIENTS = 2**23  # of all the folds (64 MB)
_ROWS_AT_ONCE = 8192
_RISKS_AT_ONCE = 2**18
_FOLDS_TOGETHER = 11
ALL_ROWS = -1


def shares_x(job: PreparedFit) -> bool:
    """Whether every fold has the X of the fit to all the rows."""
    return not (job.has_gaps or relearning.learns_from_rows(job))


def _moments_by_blocks(job: PreparedFit, splits: Partition) -> dict[int, Moments]:
    parts: dict[int, Moments] = {}
    for batch, folds in splits.labelled(job.source.batches()):
        order, ends = folds.argsort(kind="stable"), np.bincount(folds).cumsum()
        for fold, rows in enumerate(np.split(order, ends[:-1])):
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                piece = batch.pick(rows[start : start + _ROWS_AT_ONCE])
                new = placement.gram_moments(piece, job.family, job.plan, _ROWS_AT_ONCE)
                parts[fold] = merge([parts[fold], new]) if fold in parts else new
    return parts


def _moments_on_device(job: PreparedFit, splits: Partition) -> dict[int, Moments]:
    [(batch, folds)], parts = splits.labelled(job.source.batches()), {}
    for fold in range(splits.folds):
        if cluster.total(job.mesh, np.count_nonzero(folds == fold)):
            held = placement.reweighted(job.design, batch.weights * (folds == fold), job.mesh)
            if isinstance(held, DeviceDesign):
                parts[fold] = held.moments(with_gram=True, few=True)
            else:  # A sparse X is read whole.
                parts[fold] = held.moments(with_gram=True)
    return parts


def fold_moments(job: PreparedFit, splits: Partition | Pairs) -> dict[int, Moments] | None:
    """Each fold's held-out moments where they can serve. Their sum becomes the job's."""
    room = splits.folds * job.encoding.features**2 <= 2**27
    if not (isinstance(splits, Partition) and job.plan.gram and room) or not shares_x(job):
        return None
    in_blocks = job.plan.place == "host" or job.plan.streamed
    parts = (_moments_by_blocks if in_blocks else _moments_on_device)(job, splits)
    job.moments = job.checked(merge(list(parts.values())))
    return parts


def moments_without(parts: dict[int, Moments], fold: int) -> Moments:
    return merge([part for at, part in parts.items() if at != fold])


def _filled(X: Stored | jax.Array, gaps: sparse.csr_array, fills: np.ndarray) -> Stored | jax.Array:
    if isinstance(X, jax.Array):
        rows, columns = gaps.nonzero()
        return X.at[rows, columns].set(fills[columns].astype(X.dtype))
    filled = X - gaps.multiply(X) + gaps.multiply(fills)
    return (filled.tocsr() if is_sparse(filled) else np.asarray(filled)).astype(X.dtype)


def refilled(job: PreparedFit, train: Source, test: Source) -> tuple[Source, Source]:
    """Both with missing numbers set to the mean of the training rows alone."""
    sums = np.zeros((2, job.encoding.features))
    for X, _, weights, _, _, gaps in train.batches():
        known = _filled(X, gaps, np.zeros(job.encoding.features))
        total = matmul(weights, known) if isinstance(known, Array) else weights @ known
        sums += total, weights.sum() - weights @ gaps
    total, weight = cluster.total(job.mesh, sums)
    fills = total / np.where(weight > 1e-12 * weight.max(), weight, np.inf)

    def refill(batch: Batch) -> Batch:
        return batch._replace(X=_filled(batch.X, batch.gaps, fills))

    return train.map(refill), test.map(refill)


def _with_own_features(
    job: PreparedFit, fold: int, train: Source, test: Source
) -> tuple[Source, Source]:
    """Both with all that is learned from rows, such as knots, learned from the training rows."""
    if job.has_gaps:
        return refilled(job, train, test)
    if not relearning.learns_from_rows(job):
        return train, test
    try:
        return relearning.relearned(job, train, test)
    except ValueError as error:
        raise ValueError(
            f"Each fold learns the formula from its own training rows, and fold {fold} cannot. "
            f"Use other folds, or a transform that suits those rows. {error}"
        ) from error


def sides(job: PreparedFit, splits: Partition | Pairs, fold: int) -> tuple[Source, Source]:
    """The fold's training and held-out rows, as `fit` on the former would read them."""
    train = side(job.source, splits, fold, train=True)
    test = side(job.source, splits, fold, train=False)
    train, test = _with_own_features(job, fold, train, test)
    return quiet_targets.near_their_limits(job, train), test


def _on_rows(job: PreparedFit, theta: np.ndarray, test: Source, metric: Metric) -> Score:
    """The host reads only the columns that some lam uses. A device would compile for each set."""
    used = np.flatnonzero(theta[..., 1:].any((0, 1)))
    few = 2 * len(used) < job.encoding.features and job.plan.place == "host"
    theta = theta[..., np.append(0, used + 1)] if few else theta
    theta = theta.astype(job.encoding.dtype) if job.plan.place == "device" else theta
    size = placement.block_rows(max(8 * theta[..., 0].size, job.encoding.features // 16), test)
    scorer = Scorer(metric, job.family, job.mesh)
    if scorer.is_a_sum and test.resident is not None and isinstance(test.resident.X, jax.Array):
        scorer.add_on_device(theta, test.resident, size)
        return scorer.result()
    for X, y, weights, offset, *_ in placement.blocks(test, size):
        eta = predictor(X[:, used] if few else X, theta)
        if offset is not None:
            eta += offset[:, None]
        scorer.add(eta, y, weights)
    return scorer.result()


def _partial_deviance(job: PreparedFit, theta: np.ndarray, train: Source, test: Source) -> Score:
    """What the held-out rows add to that of the training rows, as in glmnet.

    Each is then compared with all who were at risk, however small the fold (Verweij and van
    Houwelingen, 1993).
    """
    trained, held = train.resident, test.resident
    assert trained is not None and held is not None
    weights = held.weights.astype(float)
    weights[held.position.searchsorted(trained.position)] += trained.weights

    def deviances(batch: Batch) -> np.ndarray:
        sets, found = job.family_on(batch), []
        size = max(_RISKS_AT_ONCE // len(batch.y), 1)
        for part in np.split(theta, range(size, len(theta), size)):
            eta = np.asarray(predictor(batch.X, part)).swapaxes(0, 1)
            eta = eta if batch.offset is None else eta + batch.offset
            found.append(2 * sets.loss(eta, batch.y)[..., 0] @ batch.weights)
        return np.concatenate(found)[:, None]

    weight = float(held.weights.sum())
    added = deviances(held._replace(weights=weights)) - deviances(trained)
    return Score(weight=weight, mean=added / weight, se=0 * added)


@dataclass(frozen=True, kw_only=True)
class Folds:
    """The fits of one X that cross-validation needs, each with its own row weights."""

    job: PreparedFit
    splits: Partition | Pairs
    parts: dict[int, Moments] | None  # from `fold_moments`
    lams: np.ndarray
    metric: Metric
    relax: bool  # each lam is scored at every blend
    scale_lam: bool  # a fold keeps lam over the total weight, and not lam

    @cached_property
    def together(self) -> dict[int, Fits]:
        """On a small table: the fits that succeed side by side, by fold or as ALL_ROWS."""
        job, (negated, back) = self.job, np.unique(-self.lams, return_inverse=True)
        batch = Reweighted(job.regression(path=True), job.standardized, -negated)
        plain = shares_x(job) and not (self.relax or job.plan.gram or job.plan.compress)
        plain &= not (job.has_own_bands or job.has_quiet_targets)
        # Unpenalized columns need the checks of a single fit.
        if not (plain and job.penalty.penalized.all() and negated.all() and batch.can_serve):
            return {}
        if not batch.setting.has_own_hessians(batch.problem):
            return {}
        found: dict[int, Fits] = {}
        for first in range(ALL_ROWS, self.splits.folds, _FOLDS_TOGETHER):
            folds = range(first, min(first + _FOLDS_TOGETHER, self.splits.folds))
            factors = {fold: own for fold in folds if (own := self._factors(fold)).any()}
            slack = np.array([job.slack(scored_only=fold != ALL_ROWS) for fold in factors])
            solved = batch.fits(np.array(list(factors.values())), slack) if factors else []
            pairs = zip(factors, solved, strict=True)
            found |= {fold: fits.select(back) for fold, fits in pairs if not fits.code.any()}
        return found

    def _factors(self, fold: int) -> np.ndarray:
        """What multiplies each row's weight. To multiply them all is to divide lam."""
        weights = self.job.source.weights.astype(float)
        own = weights if fold == ALL_ROWS else sides(self.job, self.splits, fold)[0].weights
        return own / weights * (weights.sum() / own.sum() if self.scale_lam and own.any() else 1)

    def scores(self) -> list[Score]:
        scores = []
        for fold in range(self.splits.folds):
            try:
                scores.append(self._score(fold))
            except NoFiniteFit as error:
                raise NoFiniteFit(f"In the training rows of fold {fold}: {error}") from None
        found = [own._replace(fold=at) for at, own in enumerate(scores) if own and own.weight]
        if not found:
            raise ValueError(
                "No fold has both training and held-out rows. Use more rows or other folds."
            )
        return found

    def _score(self, fold: int) -> Score | None:
        job, parts = self.job, self.parts
        if parts is not None and (fold not in parts or len(parts) < 2):
            return None
        train, test = sides(job, self.splits, fold)
        if parts is None and not has_rows(job, test):
            return None
        if fold in self.together:
            theta = self.together[fold].theta
            return self._keeping(theta, _on_rows(job, theta, test, self.metric))
        if parts is None:
            return self._fitted(job.reweighted(train), test, None)
        trained = job.reweighted(train, moments_without(parts, fold))
        # Moments hold y less its offset, which gives the same errors, but not the same spread.
        by_moments = self.metric.by_moments is not None and not job.encoding.offset
        held = parts[fold] if self.metric is DEVIANCE or by_moments else None
        if held is not None and job.penalty.traits.ridge and not job.has_own_bands:
            found = held_out.of_ridge(trained.regression(), held, self._lams(trained))
            if found is not None and self._is_accurate(found):
                listener.get()(len(self.lams) * job.targets)
                return Score.of(self.metric, found.moments)._replace(ridge=found.ridge)
        return self._fitted(trained, test, held)

    def _keeping(self, theta: np.ndarray, score: Score) -> Score:
        """Fits that take little room are kept, so that their residuals need no second fit."""
        if not predicts_a_quantity(self.job.family):
            return score
        size = (
            self.splits.folds
            * len(self.lams)
            * theta[0].size
            * (len(relaxed.BLENDS) if self.relax else 1)
        )
        return score._replace(theta=theta) if size <= _KEPT_COEFFICIENTS else score

    def _lams(self, trained: PreparedFit) -> np.ndarray:
        share = trained.moments.weight / self.job.moments.weight if self.scale_lam else 1
        return self.lams * float(share)

    def _is_accurate(self, found: held_out.Estimate) -> bool:
        """For a score from moments. Rows in memory are cheap to read again, and a stream is not."""
        tol = self.job.tolerances(path=True).tol
        if self.metric is CORRELATION and not found.variance_rounding <= tol:
            return False
        return found.rounding <= tol * (1 if self.job.plan.streamed else 0.01)

    def _fitted(self, trained: PreparedFit, test: Source, held: Moments | None) -> Score:
        job, scores = self.job, []
        size = max(COEFFICIENTS_AT_ONCE // (job.targets * job.plan.shape.coefficients), 1)
        for start in range(0, len(self.lams), size):
            lams = self._lams(trained)[start : start + size, None]
            fits = trained.solve(lams, path=True, where=" in a cross-validation fold")
            theta = fits.theta
            unsettled = is_unsettled(job, fits)
            if self.relax:
                theta = relaxed.blended(theta, relaxed.refits(trained.regression(), theta))
                unsettled = unsettled.repeat(len(relaxed.BLENDS), 0)
            scores.append(self._of_fits(theta, trained, test, held).without(unsettled))
        return joined(scores, 0)

    def _of_fits(
        self, theta: np.ndarray, trained: PreparedFit, test: Source, held: Moments | None
    ) -> Score:
        job = self.job
        if held is not None:
            found = held_out.of_fits(theta, held, trained.eps)
            if self._is_accurate(found):
                return self._keeping(theta, Score.of(self.metric, found.moments))
        if job.family.couples_rows and self.metric is DEVIANCE:
            return _partial_deviance(job, theta, trained.source, test)
        return self._keeping(theta, _on_rows(job, theta, test, self.metric))
