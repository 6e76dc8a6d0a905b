"""A lam for each group, by descending the held-out deviance in their logs.

Many lams can fit the folds themselves. So each log is held near the common one, the more firmly the
more groups there are for each row, and a gain that chance could give is not taken.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.objective.families import BaseFamily
from jaxreg.workflows.data import cluster
from jaxreg.workflows.prepared import PreparedFit
from jaxreg.workflows.selection import folds
from jaxreg.workflows.selection.band_slopes import BandedFold
from jaxreg.workflows.selection.evidence import effective_rows
from jaxreg.workflows.selection.grid import halving_lams
from jaxreg.workflows.selection.splits import Pairs, Partition

STEPS = 20
# Rprop (Igel and Huesken, 2000) follows signs alone, so it crosses the flats at both ends of a lam.
_FIRST_STEP, _LONGEST_STEP, _GROWTH, _SETTLED = 0.5, 2.0, 1.3, 0.03
# In logs, about the lam that halves a group's coefficients. The score is flat beyond the first.
_START_RANGE, _RANGE = (-7.0, 3.0), (-16.0, 18.0)
# These are in units of log-likelihood, and were set by simulation: see bench/banded.py.
_HOLD = 3.3  # the price of a unit of log, times sqrt(groups / rows)
_SOFT = 0.5  # within so much of the common log, that price fades to 0
_CHANCE, _CHANCE_GROWTH = 2.0, 1.5  # a gain must pass the first, plus the second x sqrt(groups)


class _Likelihood(NamedTuple):
    """A held-out deviance as a loss of log-likelihood, with any dispersion estimated from it."""

    first: np.ndarray  # the deviance at the single lam
    rows: np.ndarray  # how many rows' worth of evidence it holds
    known_scale: bool  # else a smaller deviance also means a smaller variance, and counts for more

    @classmethod
    def of(
        cls, family: BaseFamily, deviance: np.ndarray, weight: float, rows: float
    ) -> "_Likelihood":
        """For held-out rows of that weight, which say as much as so many independent ones."""
        mean = deviance / weight
        if family.couples_rows:  # its deviance is no measure of dispersion
            return cls(first=deviance, rows=rows * mean, known_scale=True)
        known_scale = family.has_likelihood and not family.has_scale
        share = mean.clip(max=1) if known_scale else np.ones_like(mean)
        return cls(first=deviance, rows=rows * share, known_scale=known_scale)

    def at(self, deviance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """It, and its slope in the deviance. A loss of your own may be negative."""
        size = np.maximum(abs(self.first), np.finfo(float).tiny)
        share = (1 + (deviance - self.first) / size).clip(np.finfo(float).eps)
        if self.known_scale:
            return self.rows / 2 * (share - 1), self.rows / 2 / size
        return self.rows / 2 * np.log(share), self.rows / 2 / share / size


def _folds(job: PreparedFit, splits: Partition | Pairs) -> tuple[list[BandedFold], float]:
    """Those that hold out some row, and the weight that they hold out in all."""
    parts, found, weight = folds.fold_moments(job, splits), [], 0.0
    for fold in range(splits.folds):
        train, test = folds.sides(job, splits, fold)
        if parts is None:
            own = cluster.total(job.mesh, sum(batch.weights.sum() for batch in test.batches()))
        else:
            own = parts[fold].weight if fold in parts else 0
        if own:
            moments = parts and (folds.moments_without(parts, fold), parts[fold])
            found.append(BandedFold(job, train, test, moments or None))
            weight += float(own)
    return found, weight


def search(
    job: PreparedFit, splits: Partition | Pairs, single: np.ndarray, scale_lam: bool
) -> np.ndarray:
    """From the best single lam, one or each target's, to lams of shape (the same, groups)."""
    assert job.bands is not None
    each, held_weight = _folds(job, splits)
    groups, total = len(job.bands.names), job.moments.weight

    def held_out(lams: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shares = (fold.regression.moments.weight / total if scale_lam else 1 for fold in each)
        found = [fold.held_out(lams * share) for fold, share in zip(each, shares, strict=True)]
        deviance, slopes = (np.sum(part, 0) for part in zip(*found, strict=True))
        if len(lams) > 1:
            return deviance, slopes
        return deviance.mean(keepdims=True), slopes.mean(0, keepdims=True)

    # Each log is measured from its group's own scale. The first column is what they have in common.
    levels = np.log(halving_lams(job.regression(), job.bands))
    logs = np.zeros((len(single), 1 + groups))
    logs[:, 0] = (np.log(single) - levels[job.bands.member_of].mean()).clip(*_START_RANGE)
    first_common = logs[:, 0].copy()
    one_lam = single[:, None].repeat(groups, 1)
    at_one_lam = held_out(np.maximum(one_lam, np.exp(levels.min() + _RANGE[0])))[0]
    rows = effective_rows(job)
    held_rows = rows * min(held_weight / float(total), 1)
    likelihood = _Likelihood.of(job.family, at_one_lam, held_weight, held_rows)
    hold = _HOLD * (groups / rows) ** 0.5

    best, least = one_lam, np.full(len(single), -(_CHANCE + _CHANCE_GROWTH * groups**0.5))
    lengths, last = np.full(logs.shape, _FIRST_STEP), np.zeros(logs.shape)
    for _ in range(STEPS):
        lams = np.exp(levels + (logs[:, :1] + logs[:, 1:]).clip(*_RANGE))
        deviance, slopes = held_out(lams)
        (loss, rate), distance = likelihood.at(deviance), np.hypot(logs[:, 1:], _SOFT)
        loss += hold * (distance - _SOFT).sum(1)
        best, least = np.where((loss < least)[:, None], lams, best), np.fmin(loss, least)

        slopes = np.nan_to_num(rate[:, None] * slopes)
        signs = np.sign(np.c_[slopes.sum(1), slopes + hold * logs[:, 1:] / distance])
        onward = signs * last
        lengths = (lengths * np.select([onward > 0, onward < 0], [_GROWTH, 0.5], 1)).clip(
            max=_LONGEST_STEP
        )
        last = signs * (onward >= 0)
        logs -= last * lengths
        # Were all to fall together, for free, classes that the search has separated would earn
        # ever more by overconfidence.
        logs[:, 0] = logs[:, 0].clip(first_common)
        if lengths.max() < _SETTLED:
            break
    return best
