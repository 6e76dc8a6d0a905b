"""Find a lam for each group, by descending the held-out deviance in the logs of the lams.

Many lams can overfit the folds themselves. Two things guard against that. Each group's log lam is a
common part plus a departure, and departures are penalized, more firmly when there are more groups
for each row. And the result must beat the single lam by more than chance could, or the single lam
is returned.

The descent is Rprop (Igel and Huesken, 2000). It follows only the signs of the slopes, with a step
length for each coordinate, so it crosses the flat stretches at both ends of a lam's range.

Each search is a row of the arrays here. There is one for all the targets, or one for each.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxreg.data.dataset import Dataset
from jaxreg.objective.families import BaseFamily
from jaxreg.workflows.banded.evidence import effective_rows
from jaxreg.workflows.banded.slopes import BandedFold, HeldOut
from jaxreg.workflows.holdout.fold_moments import FoldMoments, with_fold_moments
from jaxreg.workflows.holdout.fold_rows import sides
from jaxreg.workflows.holdout.validation import Validation
from jaxreg.workflows.selection.grid import halving_lams
from jaxreg.workflows.spec import Spec

# Each step fits every fold once, so this bounds the work.
SEARCH_STEPS = 20

# Rprop's step lengths, in logs of lam. A length grows while its slope keeps its sign, and shrinks
# when the sign flips. The values are tuning choices, near the usual ones.
_FIRST_LENGTH = 0.5
_LONGEST_LENGTH = 2.0
_GROWTH = 1.3
_SHRINKAGE = 0.5
# A lam that is known to 3% gives the same score as the exact one.
_SETTLED_LENGTH = 0.03

# Logs are measured from the lam that halves a group's coefficients. The search starts within the
# first range, because the score is flat beyond it. The second range keeps the fits well posed.
_START_RANGE = (-7.0, 3.0)
_RANGE = (-16.0, 18.0)

# The next four were set by the simulations in bench/banded.py. Losses are in log-likelihood.
# Each unit of a group's departure from the common log costs this, times sqrt(groups / rows).
_PRICE = 3.3
# Within this distance that cost is rounded off, from an absolute value to a parabola.
_SOFTNESS = 0.5
# The gain that chance alone could give is the first of these, plus the second times sqrt(groups).
_CHANCE = 2.0
_CHANCE_A_GROUP = 1.5


class _Likelihood(NamedTuple):
    """Turns a held-out deviance into a loss of log-likelihood, relative to the single lam."""

    first: np.ndarray  # The deviance at the single lam.
    rows: np.ndarray  # How many rows' worth of evidence that deviance holds.
    # If the scale is not known, a smaller deviance also means a smaller variance, and gains more.
    known_scale: bool

    @classmethod
    def of(
        cls, family: BaseFamily, deviance: np.ndarray, weight: float, rows: float
    ) -> "_Likelihood":
        """Set up the conversion from the `deviance` at the single lam.

        `weight` is the total weight of the held-out rows, and `rows` is their effective number.
        """
        mean = deviance / weight
        if family.couples_rows:  # The size of such a deviance says nothing of overdispersion.
            return cls(first=deviance, rows=rows * mean, known_scale=True)
        if family.has_likelihood and not family.has_scale:
            # A mean deviance above 1 is taken for overdispersion, and adds no evidence.
            return cls(first=deviance, rows=rows * mean.clip(max=1), known_scale=True)
        return cls(first=deviance, rows=rows * np.ones_like(mean), known_scale=False)

    def at(self, deviance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the loss, and its derivative in the deviance."""
        # The deviance of a family of the user's own may be negative.
        size = np.maximum(abs(self.first), np.finfo(float).tiny)
        relative = (1 + (deviance - self.first) / size).clip(np.finfo(float).eps)
        if self.known_scale:
            return self.rows / 2 * (relative - 1), self.rows / 2 / size
        return self.rows / 2 * np.log(relative), self.rows / 2 / relative / size


class _SearchFolds(NamedTuple):
    """The folds that hold out some row."""

    folds: list[BandedFold]
    lam_shares: list[float]  # What multiplies the lams in each fold. It is 1 without `scale_lam`.
    held_out_weight: float  # The sum over all the folds.

    @classmethod
    def of(
        cls, data: Dataset, spec: Spec, validation: Validation, moments: FoldMoments | None
    ) -> "_SearchFolds":
        """Prepare each fold, from its `moments` if least squares has them."""
        assert validation.splits is not None
        folds = []
        total_weight = 0.0
        for fold in range(validation.splits.folds):
            train, test = sides(data, validation, fold)
            both_moments = None
            if moments is None:
                weight = data.sum_over_processes(
                    sum(batch.weights.sum() for batch in test.batches())
                )
            elif fold in moments.held_out:
                both_moments = (moments.training(fold), moments.held_out[fold])
                weight = moments.held_out[fold].weight
            else:
                weight = 0
            if weight:
                folds.append(BandedFold(data, spec, train, test, both_moments))
                total_weight += float(weight)
        shares = [validation.share_of_lam(fold.training, data) for fold in folds]
        return cls(folds, shares, total_weight)

    def held_out(self, lams: np.ndarray) -> HeldOut:
        """Return the sums over the folds, averaged over the targets if they share their lams."""
        pairs = zip(self.folds, self.lam_shares, strict=True)
        by_fold = [fold.held_out(lams * share) for fold, share in pairs]
        deviance = np.sum([each.deviance for each in by_fold], 0)
        slopes = np.sum([each.slopes for each in by_fold], 0)
        if len(lams) > 1:
            return HeldOut(deviance, slopes)
        return HeldOut(deviance.mean(keepdims=True), slopes.mean(0, keepdims=True))


@dataclass
class _Rprop:
    """The step length of each coordinate, and the sign of its last step."""

    lengths: np.ndarray
    last_signs: np.ndarray

    def step(self, slopes: np.ndarray) -> np.ndarray:
        """Return the change in each coordinate. One whose sign has just flipped rests a turn."""
        signs = np.sign(slopes)
        agreement = signs * self.last_signs
        factors = np.select([agreement > 0, agreement < 0], [_GROWTH, _SHRINKAGE], 1)
        self.lengths = (self.lengths * factors).clip(max=_LONGEST_LENGTH)
        self.last_signs = np.where(agreement < 0, 0, signs)
        return -self.last_signs * self.lengths


def search(data: Dataset, spec: Spec, validation: Validation, single: np.ndarray) -> np.ndarray:
    """Return lams of shape (searches, groups), from the best single lam of each search."""
    grouping = spec.lam_groups
    assert grouping is not None and validation.splits is not None
    groups = len(grouping.names)
    data, moments = with_fold_moments(data, validation.splits)
    folds = _SearchFolds.of(data, spec, validation, moments)
    origins = np.log(halving_lams(spec.regression(data), grouping))

    one_lam = single[:, None].repeat(groups, 1)
    least_lam = np.exp(origins.min() + _RANGE[0])
    at_one_lam = folds.held_out(np.maximum(one_lam, least_lam)).deviance
    rows = effective_rows(data)
    held_out_rows = rows * min(folds.held_out_weight / float(data.moments.weight), 1)
    likelihood = _Likelihood.of(spec.family, at_one_lam, folds.held_out_weight, held_out_rows)
    price = _PRICE * (groups / rows) ** 0.5

    # The first column is the log that the groups have in common. The others are their departures.
    first_common = (np.log(single) - origins[grouping.member_of].mean()).clip(*_START_RANGE)
    logs = np.zeros((len(single), 1 + groups))
    logs[:, 0] = first_common
    rprop = _Rprop(lengths=np.full(logs.shape, _FIRST_LENGTH), last_signs=np.zeros(logs.shape))

    best = one_lam
    least_loss = np.full(len(single), -(_CHANCE + _CHANCE_A_GROUP * groups**0.5))
    for _ in range(SEARCH_STEPS):
        departures = logs[:, 1:]
        lams = np.exp(origins + (logs[:, :1] + departures).clip(*_RANGE))
        deviance, deviance_slopes = folds.held_out(lams)
        loss, loss_per_deviance = likelihood.at(deviance)
        distance = np.hypot(departures, _SOFTNESS)
        loss += price * (distance - _SOFTNESS).sum(1)

        best = np.where((loss < least_loss)[:, None], lams, best)
        least_loss = np.fmin(loss, least_loss)

        slopes = np.nan_to_num(loss_per_deviance[:, None] * deviance_slopes)
        common_slope = slopes.sum(1)
        departure_slopes = slopes + price * departures / distance
        logs += rprop.step(np.c_[common_slope, departure_slopes])
        # The common log has no price. If it could fall, a search that had separated the classes
        # would gain without end, by overconfidence alone.
        logs[:, 0] = logs[:, 0].clip(first_common)
        if rprop.lengths.max() < _SETTLED_LENGTH:
            break
    return best
