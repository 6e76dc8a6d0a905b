"""Fit each fold at every lam, and score it on the rows that it holds out.

A fold's fit is `fit(X[train], y[train], lam)`. There are three ways to get it, and each fold takes
the first that serves:

1. On a small table, all the folds are solved as one batch, which shares each pass over X.
2. A least squares ridge is scored in closed form from the fold's moments, with no theta formed.
3. Otherwise the fold is solved by itself, as a path.

The score comes from the held-out moments where those are accurate enough, and else from the rows.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np

from jaxreg.data import placement
from jaxreg.data.dataset import Dataset
from jaxreg.data.inputs import Batch
from jaxreg.data.sources import Source
from jaxreg.data.summary_checks import NoFiniteFit
from jaxreg.design.moments import ColumnSums
from jaxreg.inference import held_out
from jaxreg.objective.metrics import CORRELATION, DEVIANCE, predicts_a_quantity
from jaxreg.paths import relaxed
from jaxreg.paths.fits import Fits
from jaxreg.paths.progress import listener
from jaxreg.paths.reweighted import Reweighted
from jaxreg.scoring.scorer import Score, Scorer
from jaxreg.workflows.holdout import target_blocks
from jaxreg.workflows.holdout.fold_moments import FoldMoments, with_fold_moments
from jaxreg.workflows.holdout.fold_rows import folds_share_x, sides
from jaxreg.workflows.holdout.fold_score import FoldScore, is_unconverged
from jaxreg.workflows.holdout.predictions import predict
from jaxreg.workflows.holdout.splits import has_rows
from jaxreg.workflows.holdout.validation import Validation
from jaxreg.workflows.spec import Spec

# The fit to all the rows goes into a batch as if it were the fold with this number.
ALL_ROWS = -1
# Ten folds and the fit to all the rows make one batch. A larger one would only take more memory.
_FOLDS_IN_A_BATCH = 11
# The fits of all the folds are kept if they have at most this many coefficients (64 MB).
_KEPT_COEFFICIENTS = 2**23
# A loss that couples its rows is evaluated for this many rows times lams at once, which bounds its
# many temporary arrays.
_COUPLED_VALUES_AT_ONCE = 2**18
# Rows in memory are cheap to read again, so a score from moments must beat the solver's tolerance
# by this factor. A stream is costly to read again, so there the tolerance itself is enough.
_MARGIN_IN_MEMORY = 0.01


@dataclass(frozen=True, kw_only=True)
class Folds:
    """The folds of one dataset, for one penalty and one grid of lams."""

    data: Dataset
    spec: Spec
    validation: Validation
    moments: FoldMoments | None
    lams: np.ndarray

    @classmethod
    def of(cls, data: Dataset, spec: Spec, validation: Validation, lams: np.ndarray) -> "Folds":
        data, moments = with_shared_moments(data, spec, validation)
        return cls(data=data, spec=spec, validation=validation, moments=moments, lams=lams)

    @property
    def _count(self) -> int:
        assert self.validation.splits is not None
        return self.validation.splits.folds

    def scores(self) -> list[FoldScore]:
        """Return the score of each fold that has both training and held-out rows."""
        size = target_blocks.in_a_fold(self.data)
        parts = target_blocks.slices(self.data, self.spec, size)
        if len(parts) == 1:
            return self._scores()
        # Each block's `ridge` is dropped, since keeping them all would undo the saving of memory.
        by_block = [
            [score._replace(ridge=None) for score in self._for_targets(part)._scores()]
            for part in parts
        ]
        return [FoldScore.joined(list(blocks), axis=1) for blocks in zip(*by_block, strict=True)]

    def _for_targets(self, part: slice) -> "Folds":
        assert self.validation.splits is not None
        data, moments = with_fold_moments(self.data.for_targets(part), self.validation.splits)
        return replace(self, data=data, spec=self.spec.for_targets(part), moments=moments)

    def _scores(self) -> list[FoldScore]:
        """Return the scores for targets that are all fitted at once."""
        scores = []
        for fold in range(self._count):
            try:
                score = self._score(fold)
            except NoFiniteFit as error:
                raise NoFiniteFit(f"In the training rows of fold {fold}: {error}") from None
            if score is not None and score.weight:
                scores.append(score._replace(fold=fold))
        if not scores:
            raise ValueError(
                "No fold has both training and held-out rows. Use more rows or other folds."
            )
        return scores

    def _score(self, fold: int) -> FoldScore | None:
        """Fit and score one fold by the first way that serves, or return None if it is empty."""
        data = self.data
        moments = self.moments
        if moments is not None and not moments.has_both_sides(fold):
            return None
        train, test = sides(data, self.validation, fold)
        if moments is None and not has_rows(data, test):
            return None

        if fold in self.batched:
            theta = self.batched[fold].theta
            return self._with_fits(self._on_rows(theta, test), theta)
        if moments is None:
            return self._by_itself(data.reweighted(train), test, None)

        training = data.reweighted(train, moments.training(fold))
        held = moments.held_out[fold] if self._metric_follows_from_moments else None
        closed_form = None if held is None else self._in_closed_form(training, held)
        return closed_form or self._by_itself(training, test, held)

    # The three ways to fit a fold.

    @cached_property
    def batched(self) -> dict[int, Fits]:
        """The fits that converged as one batch, by fold or under ALL_ROWS. It may be empty."""
        data = self.data
        negated_lams, original_order = np.unique(-self.lams, return_inverse=True)
        regression = self.spec.regression(data, path=True)
        batch = Reweighted(regression, self.spec.standardized(data), -negated_lams)
        if not (self._differ_only_in_weights and batch.is_applicable):
            return {}
        if not batch.setting.has_hessian_per_fit(batch.problem):
            return {}

        fits_by_fold: dict[int, Fits] = {}
        for first in range(ALL_ROWS, self._count, _FOLDS_IN_A_BATCH):
            folds = range(first, min(first + _FOLDS_IN_A_BATCH, self._count))
            for fold, fits in self._solve_together(batch, folds).items():
                if not fits.code.any():
                    fits_by_fold[fold] = fits.select(original_order)
        return fits_by_fold

    @property
    def _differ_only_in_weights(self) -> bool:
        """Whether the folds are plain Newton fits to one X and y, which a batch can hold."""
        plan = self.data.plan
        if plan.gram or plan.compress or self.validation.relax or self.spec.differs_by_target:
            return False
        if self.validation.degenerate.any() or not folds_share_x(self.data):
            return False
        # Unpenalized columns need the checks for collinearity that only a single fit makes.
        return bool(self.spec.penalty.penalized.all() and self.lams.all())

    def _solve_together(self, batch: Reweighted, folds: range) -> dict[int, Fits]:
        factors = {fold: self._weight_factors(fold) for fold in folds}
        trained = [fold for fold in folds if factors[fold].any()]
        if not trained:
            return {}
        specs = [self.spec if fold == ALL_ROWS else self.spec.for_scoring() for fold in trained]
        slack = np.array([spec.slack(self.data) for spec in specs])
        fits = batch.fits(np.array([factors[fold] for fold in trained]), slack)
        return dict(zip(trained, fits, strict=True))

    def _weight_factors(self, fold: int) -> np.ndarray:
        """Return what multiplies each row's weight in the fold's fit."""
        weights = self.data.source.weights.astype(float)
        if fold == ALL_ROWS:
            return np.ones_like(weights)
        train, _ = sides(self.data, self.validation, fold)
        factors = train.weights / weights
        if self.validation.scale_lam and factors.any():
            # Multiplying all the weights by a number is the same as dividing lam by it.
            return factors * (weights.sum() / train.weights.sum())
        return factors

    def _lams_for(self, training: Dataset) -> np.ndarray:
        return self.lams * self.validation.share_of_lam(training, self.data)

    def _in_closed_form(self, training: Dataset, held: ColumnSums) -> FoldScore | None:
        """Return a ridge's score from moments alone, or None if that is not accurate enough."""
        if not self.spec.penalty.traits.ridge or self.spec.differs_by_target:
            return None
        regression = self.spec.for_scoring().regression(training)
        estimate = held_out.of_ridge(regression, held, self._lams_for(training))
        if estimate is None or not self._is_accurate(estimate):
            return None
        listener.get()(len(self.lams) * self.data.targets)
        score = Score.of(self.validation.metric, estimate.moments)
        return FoldScore.of(score)._replace(ridge=estimate.ridge)

    def _by_itself(self, training: Dataset, test: Source, held: ColumnSums | None) -> FoldScore:
        """Solve and score the fold, for as many lams at a time as the memory allows."""
        spec = self.spec.for_scoring()
        coefficients = self.data.targets * self.data.plan.shape.coefficients
        size = max(target_blocks.COEFFICIENTS_AT_ONCE // coefficients, 1)
        scores = []
        for start in range(0, len(self.lams), size):
            lams = self._lams_for(training)[start : start + size, None]
            fits = spec.solve(training, lams, path=True, where=" in a cross-validation fold")
            theta = fits.theta
            unconverged = is_unconverged(self.data, fits)
            if self.validation.relax:
                theta = relaxed.blended(theta, relaxed.refits(spec.regression(training), theta))
                unconverged = unconverged.repeat(len(relaxed.BLENDS), 0)
            score = self._of_fits(theta, training, test, held).without(unconverged)
            scores.append(self._with_fits(score, theta))
        return FoldScore.joined(scores, axis=0)

    def _with_fits(self, score: Score, theta: np.ndarray) -> FoldScore:
        """Keep the fits with their score, if intervals will need them and they take little room."""
        blends = len(relaxed.BLENDS) if self.validation.relax else 1
        size = self._count * len(self.lams) * blends * theta[0].size
        is_kept = predicts_a_quantity(self.spec.family) and size <= _KEPT_COEFFICIENTS
        return FoldScore.of(score)._replace(theta=theta if is_kept else None)

    # The three ways to score fits.

    def _of_fits(
        self, theta: np.ndarray, training: Dataset, test: Source, held: ColumnSums | None
    ) -> Score:
        if held is not None:
            estimate = held_out.of_fits(theta, held, self.data.eps)
            if self._is_accurate(estimate):
                return Score.of(self.validation.metric, estimate.moments)
        if self.spec.family.couples_rows and self.validation.metric is DEVIANCE:
            return self._coupled_deviance(theta, training.source, test)
        return self._on_rows(theta, test)

    @property
    def _metric_follows_from_moments(self) -> bool:
        metric = self.validation.metric
        if metric is DEVIANCE:
            return True
        # The moments are of y less its offset, which has the same errors but another spread.
        return metric.by_moments is not None and not self.data.encoding.offset

    def _is_accurate(self, estimate: held_out.Estimate) -> bool:
        """A score from moments loses digits by cancellation when the fit is nearly exact."""
        tol = self.spec.tolerances(self.data, path=True).tol
        if self.validation.metric is CORRELATION and not estimate.variance_rounding <= tol:
            return False
        return estimate.rounding <= tol * (1 if self.data.plan.streamed else _MARGIN_IN_MEMORY)

    def _on_rows(self, theta: np.ndarray, test: Source) -> Score:
        """Predict the held-out rows at every lam, a block at a time, and score them."""
        data = self.data
        columns = None
        used = np.flatnonzero(theta[..., 1:].any((0, 1)))
        # The host skips the columns that no lam uses. A device would compile anew for each set.
        if data.plan.place == "host" and 2 * len(used) < data.features:
            columns = used
            theta = theta[..., np.append(0, used + 1)]
        if data.plan.place == "device":
            theta = theta.astype(data.encoding.dtype)

        # A metric holds several arrays as large as eta. A block's X is read, and seldom copied.
        numbers_a_row = max(8 * theta[..., 0].size, data.features // 16)
        size = placement.block_rows(numbers_a_row, test)
        scorer = Scorer(self.validation.metric, self.spec.family, data.mesh)
        if scorer.is_a_sum and test.resident is not None and isinstance(test.resident.X, jax.Array):
            scorer.add_on_device(theta, test.resident, size)
        else:
            for block in predict(theta, test, size, columns):
                scorer.add(block.eta, block.y, block.weights)
        return scorer.result()

    def _coupled_deviance(self, theta: np.ndarray, train: Source, test: Source) -> Score:
        """Return the deviance of a loss that is no sum over rows, by its `held_out_terms`."""
        training = train.resident
        every_row = test.resident
        assert training is not None and every_row is not None
        held_weights = every_row.weights.astype(float)
        training_weights = np.zeros_like(held_weights)
        training_weights[every_row.position.searchsorted(training.position)] = training.weights

        deviance = np.zeros((len(theta), 1))
        for sign, weights in self.spec.family.held_out_terms(training_weights, held_weights):
            rows = every_row._replace(weights=weights)
            if not weights.all():
                rows = rows.pick(np.flatnonzero(weights))
            deviance[:, 0] += sign * self._deviance_of_all(rows, theta)
        weight = float(held_weights.sum())
        return Score(weight=weight, mean=deviance / weight, se=0 * deviance)

    def _deviance_of_all(self, rows: Batch, theta: np.ndarray) -> np.ndarray:
        """Return the summed deviance of these rows, taken as one set, at each lam."""
        family = self.data.family_on(rows, self.spec.family)
        size = max(_COUPLED_VALUES_AT_ONCE // len(rows.y), 1)
        deviances = []
        for start in range(0, len(theta), size):
            eta = rows.eta(theta[start : start + size]).swapaxes(0, 1)
            deviances.append(2 * family.loss(eta, rows.y)[..., 0] @ rows.weights)
        return np.concatenate(deviances)


def with_shared_moments(
    data: Dataset, spec: Spec, validation: Validation
) -> tuple[Dataset, FoldMoments | None]:
    """Return `with_fold_moments`, but no moments under leave-one-out or for blocks of targets."""
    is_one_block = data.targets <= target_blocks.in_a_fold(data) or spec.penalty.traits.joint
    if validation.splits is None or not is_one_block:
        return data, None
    return with_fold_moments(data, validation.splits)
