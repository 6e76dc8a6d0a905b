"""A robust centre and spread for each column of X, which extreme outliers hardly change.

One cell of 9999999999 sets its column's mean and standard deviation (sd). Least squares gives that
row its full weight, so there they are still the right centre and scale. But a log-loss may predict
the row perfectly. The row then drops out of the Hessian, and what is left of the standardized
column is constant to nine digits. So such a "heavy-tailed" column is centred among its typical
values (`Standardization.for_heavy_tails`), and Newton's method measures its coefficient by the
curvature that it has left.

From a sample of a column x:

    centre = the value nearest to 0
    spread = mean(|x_i - centre|^(-1/2))^-2, over the cells that differ from the centre

The spread is a power mean of order -1/2. An outlier's term is next to 0, so the spread depends on
how many outliers there are, but hardly on their size, even if they are most of the column. Tiny
distances can make the spread far too small, which only makes the solver more careful.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxreg.linalg.arrays import Array, absolute, namespace, ratio

# The sample has about this many cells, which costs little beside a fit.
_SAMPLED_CELLS = 2**15
# However wide X is, the sample has about this many rows at least.
_MIN_SAMPLED_ROWS = 64

# A column is heavy-tailed if its sd is over this many robust spreads. The ratio is about 3 for a
# normal column. Below the limit, standardizing as usual costs under four digits of the Hessian.
_HEAVY_TAIL_RATIO = 50
# If the mean is more sds than this from the centre, under 4% of the cells lie near the centre
# (Chebyshev's inequality). Those are then the outliers, as where a missing year is given as 0.
_MAX_MEAN_DISTANCE = 5
# `bulk_shares` keeps spread / sd at or above this power of the smallest normal float. A power below
# 1/2 lets that ratio be squared without underflow.
_MIN_SHARE_POWER = 0.4


def sample_stride(n_rows: int, n_columns: int) -> int:
    """Return the step between sampled rows, for a matrix of this shape."""
    wanted_rows = max(_SAMPLED_CELLS // max(n_columns, 1), _MIN_SAMPLED_ROWS)
    return max(math.ceil(n_rows / wanted_rows), 1)


def nearest_to_zero(sample: Array) -> Array:
    """Return each column's value of least magnitude, ignoring NaN, or 0 if it has no value."""
    xp = namespace(sample)
    nearest_above = xp.where(sample >= 0, sample, xp.inf).min(0, initial=xp.inf)
    nearest_below = xp.where(sample < 0, sample, -xp.inf).max(0, initial=-xp.inf)
    nearest = xp.where(nearest_above <= -nearest_below, nearest_above, nearest_below)
    return xp.nan_to_num(nearest, posinf=0)


def _inverse_roots(distances: Array) -> Array:
    """Return 1 / sqrt(distance), or 0 where the distance is 0 or NaN."""
    return ratio(1.0, namespace(distances).sqrt(distances))


class Magnitudes(NamedTuple):
    """The robust centre and spread of each column."""

    centre: Array  # (n,)
    spread: Array  # (n,), and 0 for a column that is constant in the sample

    @classmethod
    def of(cls, sample: Array) -> "Magnitudes":
        """Return the magnitudes of some dense rows. Cells that hold NaN are ignored."""
        centre = nearest_to_zero(sample)
        inverse_roots = _inverse_roots(absolute(sample - centre))
        counts = (inverse_roots > 0).sum(0, dtype=inverse_roots.dtype)
        return cls(centre, spread=ratio(counts, inverse_roots.sum(0)) ** 2)

    @classmethod
    def of_sparse(cls, x: sparse.csr_array, centre: np.ndarray) -> "Magnitudes":
        """Return the magnitudes of a sparse X, given x = X - centre.

        This reads every entry, because a sample of rows would miss the columns with few entries.
        """
        n = x.shape[1]
        inverse_roots = _inverse_roots(abs(x.data))
        counts = np.bincount(x.indices, weights=inverse_roots > 0, minlength=n)
        sums = np.bincount(x.indices, weights=inverse_roots, minlength=n)
        return cls(centre, spread=ratio(counts, sums) ** 2)

    def take(self, columns: np.ndarray) -> "Magnitudes":
        return Magnitudes(self.centre[columns], self.spread[columns])

    def filled_from(self, other: "Magnitudes") -> "Magnitudes":
        """Return these magnitudes, with those of other rows for the columns that have no spread."""
        has_spread = self.spread > 0
        return Magnitudes(
            centre=np.where(has_spread, self.centre, other.centre),
            spread=np.where(has_spread, self.spread, other.spread),
        )

    def bulk_shares(self, mean: Array, sd: Array) -> Array:
        """Return spread / sd for each heavy-tailed column, and 1 for the other columns.

        That is the spread of the bulk of the column's values, once the column is standardized.
        """
        xp = namespace(self.spread, sd)
        sd_is_inflated = (self.spread > 0) & (sd > _HEAVY_TAIL_RATIO * self.spread)
        centre_is_typical = absolute(mean - self.centre) < _MAX_MEAN_DISTANCE * sd
        heavy_tailed = sd_is_inflated & centre_is_typical

        min_share = float(xp.finfo(sd.dtype).tiny) ** _MIN_SHARE_POWER
        shares = xp.maximum(ratio(self.spread, sd), min_share)
        return xp.where(heavy_tailed, shares, 1)
