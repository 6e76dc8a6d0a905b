"""The centre and the spread of each column's typical values, which wild cells do not change.

One cell of 9999999999 sets its column's mean and sd. Least squares gives that row its full weight,
so they are the right centre and scale. But a log-loss may predict the row perfectly. The row then
drops out of the Hessian, and what is left of the standardized column is constant to nine digits.
So such a column is centred among its typical values, and Newton's method measures its coefficient
by the curvature that it has left.

The centre is the sampled value nearest to 0. The spread is the power mean of order -1/2 of the
other cells' distances from it. Wild cells add next to nothing to that mean, even if they are most
of the column. Tiny distances can make it far too small, which only makes the solver more careful.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxreg.linalg.arrays import Array, absolute, namespace, ratio

# The sample has about so many cells, which costs little beside a fit. Wide data give so many rows.
_SAMPLED_CELLS = 2**15
_LEAST_SAMPLED_ROWS = 64
# A column is heavy-tailed if its sd is over so many typical spreads. The ratio is about 3 for
# a normal column. Below the limit, standardizing as usual costs under four digits of the Hessian.
_HEAVY_TAIL = 50
# If the mean is more sds than this from the centre, under 4% of the cells lie near the centre.
# Those are then the odd ones, as where a year is missing and given as 0.
_FURTHEST_MEAN = 5


def sample_stride(rows: int, columns: int) -> int:
    """The distance between the rows that are read."""
    wanted = max(_SAMPLED_CELLS // max(columns, 1), _LEAST_SAMPLED_ROWS)
    return max(math.ceil(rows / wanted), 1)


def nearest_to_zero(sample: Array) -> Array:
    """Each column's value of least magnitude. NaN marks a cell that is to be ignored."""
    xp = namespace(sample)
    above = xp.where(sample >= 0, sample, xp.inf).min(0, initial=xp.inf)
    below = xp.where(sample < 0, sample, -xp.inf).max(0, initial=-xp.inf)
    return xp.nan_to_num(xp.where(above <= -below, above, below), posinf=0)


def _inverse_roots(distances: Array) -> Array:
    """1 / sqrt(distance), or 0 where that is 0 or NaN."""
    return ratio(1.0, namespace(distances).sqrt(distances))


class Magnitudes(NamedTuple):
    """Those of each column's typical values. The spread is 0 where a sample shows none."""

    centre: Array
    spread: Array

    @classmethod
    def of(cls, sample: Array) -> "Magnitudes":
        """From some dense rows, in which NaN marks a cell that is to be ignored."""
        centre = nearest_to_zero(sample)
        roots = _inverse_roots(absolute(sample - centre))
        count = (roots > 0).sum(0, dtype=roots.dtype)
        return cls(centre, spread=ratio(count, roots.sum(0)) ** 2)

    @classmethod
    def of_sparse(cls, x: sparse.csr_array, centre: np.ndarray) -> "Magnitudes":
        """From all of X less its centre, since a sample would miss the rare columns."""
        roots = _inverse_roots(abs(x.data))
        count = np.bincount(x.indices, roots > 0, x.shape[1])
        return cls(centre, spread=ratio(count, np.bincount(x.indices, roots, x.shape[1])) ** 2)

    def take(self, columns: np.ndarray) -> "Magnitudes":
        return Magnitudes(self.centre[columns], self.spread[columns])

    def or_else(self, other: "Magnitudes") -> "Magnitudes":
        """With those of other rows for the columns that show no spread here."""
        known = self.spread > 0
        return Magnitudes._make(np.where(known, a, b) for a, b in zip(self, other, strict=True))

    def bulk_shares(self, mean: Array, sd: Array) -> Array:
        """The typical spread over the sd for each heavy-tailed column, and 1 for the others."""
        xp = namespace(self.spread, sd)
        heavy = (self.spread > 0) & (sd > _HEAVY_TAIL * self.spread)
        heavy &= absolute(mean - self.centre) < _FURTHEST_MEAN * sd
        least = float(xp.finfo(sd.dtype).tiny) ** 0.4  # so that a share can be squared
        return xp.where(heavy, xp.maximum(ratio(self.spread, sd), least), 1)
