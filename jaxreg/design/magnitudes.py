"""The typical size of each column's values, which wild cells do not change.

One cell of 9999999999 sets its column's mean and sd. Least squares gives that row its full weight,
so they are the right centre and scale. But a log-loss may predict the row perfectly. The row then
drops out of the Hessian, and what is left of the standardized column is constant to nine digits.
Such a column is not centred, and Newton's method measures its coefficient by the curvature that
it has left.

The typical magnitude is the power mean of order -1/2 of the cells that are not 0. A wild cell adds
next to nothing to that mean, so it stays near the other values even if most cells are wild.
"""

import math

from scipy import sparse

from jaxreg.linalg.arrays import Array, namespace, ratio

# The sample has about so many cells, which costs little beside a fit. Wide data give so many rows.
_SAMPLED_CELLS = 2**15
_LEAST_SAMPLED_ROWS = 64
# A column is heavy-tailed if its sd is over so many typical magnitudes. The ratio is about 3 for
# a normal column. Below the limit, standardizing as usual costs under four digits of the Hessian.
_HEAVY_TAIL = 50


def sample_stride(rows: int, columns: int) -> int:
    """The distance between the rows that are read."""
    wanted = max(_SAMPLED_CELLS // max(columns, 1), _LEAST_SAMPLED_ROWS)
    return max(math.ceil(rows / wanted), 1)


def magnitude_sums(x: Array | sparse.csr_array) -> Array:
    """For each column: how many cells are not 0, and the sum of |x|^(-1/2) over them.

    The shape is (2, n). The results for two sets of rows add up to the result for both.
    """
    xp = namespace(x)
    if isinstance(x, sparse.csr_array):
        each_entry = magnitude_sums(x.data[None])
        return xp.array([xp.bincount(x.indices, part, x.shape[1]) for part in each_entry])
    nonzero = x != 0
    powers = nonzero / xp.sqrt(xp.abs(x) + ~nonzero)
    return xp.stack([nonzero.sum(0, dtype=powers.dtype), powers.sum(0)])


def bulk_shares(sums: Array, sd: Array) -> Array:
    """The typical magnitude over the sd for each heavy-tailed column, and 1 for the others."""
    xp = namespace(sums, sd)
    count = sums[0]
    typical = ratio(count, sums[1]) ** 2
    heavy = (count > 0) & (sd > _HEAVY_TAIL * typical)
    least = float(xp.finfo(sd.dtype).tiny) ** 0.4  # so that a share can be squared
    return xp.where(heavy, xp.maximum(ratio(typical, sd), least), 1)
