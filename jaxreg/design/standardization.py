"""The centred and scaled coordinates that solvers work in.

Columns with large means, or with very different scales, make the Hessian ill-conditioned. So the
solvers work with

    Z = [1, X - centre] * inv_scale,

with y - y_centre, and with weights that sum to 1. The coefficients are mapped back at the end.

This is only a change of variables. The penalty is transformed to match, so the optimum is the same.
It is separate from the option `standardize=True`, which does change the penalty
(`objective/column_scales.py`).
"""

from typing import NamedTuple

import numpy as np

from jaxreg.design.magnitudes import Magnitudes
from jaxreg.design.moments import ColumnSums
from jaxreg.linalg.arrays import Array, namespace, ratio
from jaxreg.linalg.products import matmul


class Gram(NamedTuple):
    """All that least squares needs of the rows: Z'Z, Z'y and y'y, with weights that sum to 1."""

    zz: Array  # (n + 1, n + 1)
    zy: Array  # (targets, n + 1)
    yy: Array  # (targets,)


class Spread(NamedTuple):
    """The weighted mean and variance of each column."""

    mean: Array
    variance: Array

    def about(self, centred: bool) -> tuple[Array, Array]:
        """Return a centre, and each column's root mean square about it.

        The centre is the mean if `centred` is set, and 0 otherwise.
        """
        xp = namespace(self.mean)
        if centred:
            return self.mean, xp.sqrt(self.variance)
        return xp.zeros_like(self.mean), xp.sqrt(self.variance + self.mean**2)


def _nearest_power_of_two(size: Array) -> Array:
    """Return the power of two that is nearest to each size on a log scale, or 0 for a size of 0."""
    # Clearing the bits of the mantissa rounds down to a power of two, far quicker than a logarithm
    # and a power would. Multiplying by sqrt(2) first makes that round to the nearest.
    mantissa_bits = np.finfo(size.dtype).nmant
    same_width_integer = f"int{8 * size.dtype.itemsize}"
    bits = (size * 2**0.5).view(same_width_integer)
    exponent_only = (bits >> mantissa_bits) << mantissa_bits
    return exponent_only.view(size.dtype)


class Standardization(NamedTuple):
    """The map from the user's X, y and weights to standardized coordinates.

    `inv_scale` holds powers of two, so scaling adds no rounding error. It is 0 for a coefficient
    that is not "live": that of a column that equals its centre in every row, or the intercept of a
    model that has none. The column of Z is then all zeros, and the coefficient stays at 0.
    """

    centre: Array  # (n,), and all 0 with no intercept, except under Cox's loss
    inv_scale: Array  # (n + 1,), with the intercept's entry first
    y_centre: Array  # (targets,)
    y_spread: Array  # (targets,), root mean square about the mean, or about 0 with no intercept
    weight: Array  # the sum of the weights, by which they are divided
    bulk: Array | None = None  # (n + 1,), see `Magnitudes.bulk_shares`. None means all 1.

    @classmethod
    def of(cls, moments: ColumnSums, n: int, intercept: bool, centre_y: bool) -> "Standardization":
        """Return `from_spreads`, for the moments of y and of an X with n columns."""
        mean = moments.mean
        variance = moments.variance
        x = Spread(mean[:n], variance[:n])
        y = Spread(mean[n:], variance[n:])
        return cls.from_spreads(x, y, moments.weight, intercept, centre_y)

    @classmethod
    def from_spreads(
        cls, x: Spread, y: Spread, weight: Array, intercept: bool, centre_y: bool
    ) -> "Standardization":
        """Return the coordinates in which each column of Z has a root mean square near 1.

        Centring shifts eta, so nothing is centred without `intercept`, which says that the model
        can absorb a shift. Set `centre_y` only for a loss that depends on eta - y alone.
        """
        xp = namespace(*x)
        centre, x_spread = x.about(intercept)
        y_centre, y_spread = y.about(intercept)

        inv_scale_of_slopes = ratio(1.0, _nearest_power_of_two(x_spread))
        inv_scale_of_intercept = xp.full(1, intercept, x_spread.dtype)
        return cls(
            centre=centre,
            inv_scale=xp.concatenate([inv_scale_of_intercept, inv_scale_of_slopes]),
            y_centre=y_centre * centre_y,
            y_spread=y_spread,
            weight=weight,
        )

    @classmethod
    def centring(cls, centre: Array, y_centre: Array) -> "Standardization":
        """Return a map that only subtracts these centres, and scales no column or weight."""
        ones = np.ones(len(centre) + 1, centre.dtype)
        return cls(
            centre=centre, inv_scale=ones, y_centre=y_centre, y_spread=ones[:1], weight=ones[0]
        )

    def for_heavy_tails(self, magnitudes: Magnitudes, x: Spread) -> "Standardization":
        """Return the map with heavy-tailed columns marked, and centred among their typical values.

        `magnitudes.py` explains why a loss such as the log-loss needs that.
        """
        xp = namespace(*magnitudes, *x)
        shares = magnitudes.bulk_shares(x.mean, xp.sqrt(x.variance))
        if xp is np and (shares == 1).all():
            return self

        heavy_tailed = shares < 1
        has_intercept = self.inv_scale[0] > 0
        centre = xp.where(heavy_tailed & has_intercept, magnitudes.centre, self.centre)
        shares_with_intercept = xp.pad(shares, (1, 0), constant_values=1)
        return self._replace(centre=centre, bulk=shares_with_intercept)

    def with_constant_columns(self) -> "Standardization":
        """Return the map with a scale of 1, and not 0, for the constant columns.

        A derivative with respect to X needs that, since changing a cell makes such a column vary.
        So does a penalty that may give a constant column a coefficient other than 0.
        """
        is_slope = np.arange(len(self.inv_scale)) > 0
        is_constant_column = is_slope & ~self.live
        # Their `inv_scale` is 0, so adding the flag sets it to 1.
        return self._replace(inv_scale=self.inv_scale + is_constant_column)

    @property
    def live(self) -> Array:
        """Return flags of shape (n + 1,) for the coefficients that are fitted."""
        return self.inv_scale > 0

    def gram(self, moments: ColumnSums) -> Gram:
        """Return the `Gram` in these coordinates, from moments that include X'X and X'y.

        The moments may be of other rows than those that chose the coordinates, such as a fold.
        """
        xp = namespace(self.centre, moments.pivot)
        n = len(self.centre)
        sums = moments.about(xp.concatenate([self.centre, self.y_centre]))

        # Border X'X and X'y with their products with the column of ones, which are plain sums.
        border = xp.concatenate([sums.weight[None], sums.first[:n]])
        zz = xp.concatenate([border[1:, None], sums.xx], axis=1)
        zz = xp.concatenate([border[None], zz])
        zy = xp.concatenate([sums.first[None, n:], sums.xy]).T

        factor = self.inv_scale / sums.weight
        return Gram(
            zz=zz * factor * self.inv_scale[:, None],
            zy=zy * factor,
            yy=sums.second[n:] / sums.weight,
        )

    def to_original(self, theta: Array) -> Array:
        """Convert coefficients of Z, of shape (..., targets, n + 1), to the units of X and y."""
        # Adding 0 turns any -0.0 into 0.0, which prints without a sign.
        theta = theta * self.inv_scale + 0.0
        intercept = theta[..., 0] - matmul(theta[..., 1:], self.centre) + self.y_centre
        return namespace(theta).concatenate([intercept[..., None], theta[..., 1:]], axis=-1)

    def to_scaled(self, theta: Array) -> Array:
        """Invert `to_original`. Coefficients that are not live become 0."""
        xp = namespace(theta, self.centre)
        intercept = theta[..., 0] - self.y_centre + matmul(theta[..., 1:], self.centre)
        # This is 1 / inv_scale where that is finite, and 0 elsewhere.
        scale = self.live / xp.where(self.live, self.inv_scale, 1)
        return xp.concatenate([intercept[..., None], theta[..., 1:]], axis=-1) * scale
