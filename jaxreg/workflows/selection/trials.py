"""One penalty's held-out scores over a grid of lams."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxreg.design.moments import Moments
from jaxreg.objective import leverage
from jaxreg.objective.metrics import Metric, over_folds
from jaxreg.paths import relaxed
from jaxreg.paths.fits import Fits
from jaxreg.wording import option
from jaxreg.workflows.prepared import PreparedFit
from jaxreg.workflows.results.summary import penalty_in_words
from jaxreg.workflows.selection import choice, folds, leave_one_out, scores
from jaxreg.workflows.selection.folds import ALL_ROWS, Folds
from jaxreg.workflows.selection.grid import automatic_lams, further_lams
from jaxreg.workflows.selection.row_sample import KeptRows
from jaxreg.workflows.selection.scores import Score, Scorer, is_unsettled
from jaxreg.workflows.selection.splits import Pairs, Partition

# With many targets, `cv.path` is kept only up to this many coefficients (128 MB).
_PATH_LIMIT = 2**24
_MOST_EXTENSIONS = 4  # of an automatic grid. With no noise, the score would fall for ever.


def _target_chunks(job: PreparedFit, size: int) -> Iterator[PreparedFit]:
    """The job for `size` targets at a time. A stream is not read again for this."""
    if job.targets <= size or job.source.resident is None or job.penalty.traits.joint:
        yield job
        return
    for start in range(0, job.targets, size):
        yield job.for_targets(slice(start, start + size))


def _left_out(
    job: PreparedFit, lams: np.ndarray, theta: np.ndarray | None, metric: Metric
) -> tuple[list[Score], np.ndarray]:
    """The leave-one-out score as a single fold, and the lams that have none."""
    size = max(folds.COEFFICIENTS_AT_ONCE // ((job.encoding.features + 1) * len(lams)), 1)
    unscored, chunks = np.zeros(len(lams), bool), []
    for part in _target_chunks(job, size):
        own = theta if part is job else None
        score, lacking = leave_one_out.left_out_scores(
            part, lams, own, Scorer(metric, job.family, job.mesh)
        )
        chunks.append(score)
        unscored |= lacking
    return [scores.joined(chunks, 1)], unscored


def _by_fold(whole: Folds) -> list[Score]:
    chunks = (
        whole
        if part is whole.job
        else replace(whole, job=part, parts=folds.fold_moments(part, whole.splits))
        for part in _target_chunks(whole.job, targets_at_once(whole.job))
    )
    by_chunk = [
        # The fits of all the chunks together would take the memory that chunks are there to save.
        [score if chunk is whole else score._replace(ridge=None) for score in chunk.scores()]
        for chunk in chunks
    ]
    return [scores.joined(list(fold), 1) for fold in zip(*by_chunk, strict=True)]


def targets_at_once(job: PreparedFit) -> int:
    """In a fold. A stream is not read again for this."""
    return job.targets if job.plan.streamed else max(2**21 // (job.encoding.features + 1), 1)


class Trial(NamedTuple):
    """The scores of one penalty at one blend, and the fits to all the rows."""

    job: PreparedFit
    lams: np.ndarray
    blend: float
    fits: Fits | None  # None if they would take too much memory
    by_fold: list[Score]
    mean: np.ndarray
    se: np.ndarray
    loss: np.ndarray  # (lams, 1 or targets) the mean, with a sign that makes smaller better
    unscored: np.ndarray  # the lams that leave-one-out could not score
    parts: dict[int, Moments] | None  # the folds' moments, if some fold's fits were not kept

    def followed_by(self, more: "Trial") -> "Trial":
        """With the scores of further lams."""
        fits = None
        if self.fits is not None and more.fits is not None:
            fits = Fits._make(map(np.concatenate, zip(self.fits, more.fits, strict=True)))
        folds = zip(self.by_fold, more.by_fold, strict=True)
        return self._replace(
            fits=fits,
            by_fold=[scores.joined(list(pair), 0) for pair in folds],
            lams=np.r_[self.lams, more.lams],
            mean=np.r_[self.mean, more.mean],
            se=np.r_[self.se, more.se],
            loss=np.r_[self.loss, more.loss],
            parts=self.parts or more.parts,
            unscored=np.r_[self.unscored, more.unscored],
        )

    @property
    def least_by_target(self) -> np.ndarray:
        return np.where(np.isfinite(self.loss), self.loss, np.inf).min(0)

    @property
    def least(self) -> float:
        return float(self.least_by_target.mean())


@dataclass(frozen=True, kw_only=True)
class Validation:
    splits: Partition | Pairs | None  # None leaves out one row at a time
    kept_rows: KeptRows | None  # what the folds keep of a stream that is read only once
    metric: Metric
    per_target: bool
    relax: bool
    scale_lam: bool
    quiet: np.ndarray  # for each target, whether some fold has no finite fit for it

    @property
    def scored(self) -> np.ndarray | bool:
        """For each column of a trial's loss, whether it holds scores."""
        return ~self.quiet if self.per_target else True

    def method(self, job: PreparedFit) -> str:
        if self.splits is not None:
            return f"{self.splits.folds}-fold"
        return "approximate " * (not leverage.is_exact(job.family, job.penalty)) + "leave-one-out"

    def _over_targets(self, values: list[np.ndarray]) -> np.ndarray:
        """Each target's values or their mean, without the quiet targets. Folds come first."""
        if self.per_target:
            return np.where(self.quiet, np.nan, values)
        return np.mean(values, -1, where=~self.quiet)

    def fold_scores(self, by_fold: list[Score]) -> np.ndarray | None:
        return None if self.splits is None else self._over_targets([fold.mean for fold in by_fold])

    def pooled(self, by_fold: list[Score]) -> tuple[np.ndarray, np.ndarray]:
        """The weighted mean over folds, and its standard error from the spread between them."""
        weights = np.array([fold.weight for fold in by_fold])
        means = self._over_targets([fold.mean for fold in by_fold])
        errors = self._over_targets([fold.se for fold in by_fold])
        mean, se = over_folds(weights, means, errors)
        return np.asarray(mean), np.asarray(se)

    def as_loss(self, mean: np.ndarray) -> np.ndarray:
        """Of shape (lams, 1 or targets), where smaller is better. A quiet target's lams all tie."""
        loss = -mean if self.metric.larger_is_better else mean
        return np.where(self.quiet, 0, loss) if self.per_target else loss[:, None]

    def check(self, job: PreparedFit) -> None:
        """Refuse what has no meaning, or is not served."""
        penalty, name = job.penalty, penalty_in_words(job.penalty)
        if self.per_target and (job.family.n_outputs > 1 or not job.encoding.columns):
            raise ValueError(
                "per_target=True needs y of shape (rows, targets), and no multinomial."
            )
        if self.per_target and (penalty.traits.joint or self.relax):
            raise ValueError(
                "per_target=True does not go with joint=True or relax=True. Leave one out."
            )
        if self.relax and not penalty.traits.selects:
            raise ValueError(
                f"{option('relax', True)} refits the columns that a penalty selects, and the "
                f"{name} penalty selects none. Use the lasso or another built-in penalty that does."
            )
        not_left_out = {
            option("relax", True): self.relax,
            option("scale_lam", True): self.scale_lam,
            f"the {job.family.name} family": job.family.couples_rows,
            f"this {name} penalty": not leverage.is_served(penalty),
            "the banded penalty": job.bands is not None,
        }
        for what in (what for what, found in not_left_out.items() if found and self.splits is None):
            raise ValueError(f"{option('cv', 'loo')} does not serve {what}. Use a number of folds.")
        if self.splits is None and self.metric.ranks_rows:
            raise ValueError(
                f"{option('cv', 'loo')} gives a biased AUC or correlation, since each row's own "
                "fit moves against its y. Use a number of folds."
            )
        if self.splits is None:
            leave_one_out.check_coefficients(job)

    def _fold_moments(self, job: PreparedFit) -> dict[int, Moments] | None:
        whole = job.targets <= targets_at_once(job) or job.penalty.traits.joint
        return folds.fold_moments(job, self.splits) if self.splits is not None and whole else None

    def _folds(self, job: PreparedFit, lams: np.ndarray, parts: dict[int, Moments] | None) -> Folds:
        assert self.splits is not None
        return Folds(
            job=job, splits=self.splits, parts=parts, lams=lams, metric=self.metric,
            relax=self.relax, scale_lam=self.scale_lam,
        )  # fmt: skip

    def by_fold(self, job: PreparedFit, lams: np.ndarray) -> list[Score]:
        """The scores alone, with no fit to all the rows."""
        return _by_fold(self._folds(job, lams, self._fold_moments(job)))

    def trials(self, job: PreparedFit, lams: np.ndarray | None) -> list[Trial]:
        """One for each blend. An automatic grid goes on while the best score still falls."""
        parts = self._fold_moments(job)
        if lams is not None:
            return self._scored(job, lams, parts)
        trials = self._scored(job, automatic_lams(job.regression(), job.encoding.offset), parts)
        for _ in range(_MOST_EXTENSIONS):
            best = min(trials, key=lambda trial: trial.least)
            if not choice.still_falls(job, self.metric, best.lams, best.loss):
                break
            more = self._scored(job, further_lams(best.lams), parts)
            trials = [trial.followed_by(rest) for trial, rest in zip(trials, more, strict=True)]
        return trials

    def _scored(
        self, job: PreparedFit, lams: np.ndarray, parts: dict[int, Moments] | None
    ) -> list[Trial]:
        splits, metric = self.splits, self.metric
        size = len(lams) * job.targets * (job.encoding.features + 1)
        keep = job.targets == 1 or size <= _PATH_LIMIT or self.relax
        if splits is None:
            fits = job.solve(lams[:, None]) if keep else None
            by_fold, unscored = _left_out(job, lams, None if fits is None else fits.theta, metric)
            if fits is not None:
                by_fold = [by_fold[0].without(is_unsettled(job, fits))]
        else:
            each = self._folds(job, lams, parts)
            fits = (each.together.get(ALL_ROWS) or job.solve(lams[:, None])) if keep else None
            by_fold, unscored = _by_fold(each), np.zeros(len(lams), bool)
        blends, trials = relaxed.BLENDS if self.relax else relaxed.BLENDS[:1], []
        if self.relax and fits is not None:
            thetas = relaxed.blended(fits.theta, relaxed.refits(job.regression(), fits.theta))
        for at, blend in enumerate(blends.tolist()):
            own = slice(at, None, len(blends))
            found = [fold.at(own) for fold in by_fold]
            mean, se = self.pooled(found)
            trials.append(
                Trial(
                    job=job, lams=lams, blend=blend, by_fold=found, mean=mean, se=se,
                    fits=fits._replace(theta=thetas[own]) if self.relax and fits else fits,
                    loss=self.as_loss(mean),
                    unscored=unscored,
                    parts=parts if any(fold.theta is None for fold in found) else None,
                )
            )  # fmt: skip
        return trials
