"""The centred and scaled coordinates that solvers work in. They never change the objective."""

from typing import NamedTuple

import numpy as np

from jaxreg.design.magnitudes import Magnitudes
from jaxreg.design.moments import Moments
from jaxreg.linalg.arrays import Array, namespace, ratio
from jaxreg.linalg.products import matmul


class Gram(NamedTuple):
    """Least squares sees the rows only through Z'Z, Z'y and y'y, with weights that sum to 1."""

    zz: Array
    zy: Array  # (targets, n + 1)
    yy: Array  # (targets,)


class Spread(NamedTuple):
    """Of each column, by weight."""

    mean: Array
    variance: Array

    def about(self, centred: bool) -> tuple[Array, Array]:
        """The mean or else 0, and the root mean square about it."""
        xp = namespace(self.mean)
        if centred:
            return self.mean, xp.sqrt(self.variance)
        return xp.zeros_like(self.mean), xp.sqrt(self.variance + self.mean**2)


def _nearest_power_of_two(size: Array) -> Array:
    """By dropping the bits of the mantissa, which is far quicker than a logarithm and a power."""
    mantissa = np.finfo(size.dtype).nmant
    bits = (size * 2**0.5).view(f"int{8 * size.dtype.itemsize}")
    return (bits >> mantissa << mantissa).view(size.dtype)


class Standardization(NamedTuple):
    """Z = [1, X - centre] * inv_scale, y - y_centre, and weights that sum to 1.

    `inv_scale` holds powers of two, so scaling rounds nothing. It is 0 for a dead coefficient:
    that of a constant column, or of an intercept that is switched off.
    """

    centre: Array  # (n,)
    inv_scale: Array  # (n + 1,)
    y_centre: Array  # (targets,)
    y_spread: Array  # (targets,) root mean square of y about its mean, or 0 with no intercept
    weight: Array
    bulk: Array | None = None  # (n + 1,) from `bulk_shares`; None if no column is heavy-tailed

    @classmethod
    def of(cls, moments: Moments, n: int, intercept: bool, centre_y: bool) -> "Standardization":
        mean, variance = moments.mean, moments.variance
        x, y = Spread(mean[:n], variance[:n]), Spread(mean[n:], variance[n:])
        return cls.from_spreads(x, y, moments.weight, intercept, centre_y)

    @classmethod
    def from_spreads(
        cls, x: Spread, y: Spread, weight: Array, intercept: bool, centre_y: bool
    ) -> "Standardization":
        xp, (centre, size), (y_centre, y_size) = (
            namespace(*x),
            x.about(intercept),
            y.about(intercept),
        )
        inv_scale = ratio(1.0, _nearest_power_of_two(size))
        return cls(
            centre=centre,
            inv_scale=xp.concatenate([xp.full(1, intercept, size.dtype), inv_scale]),
            y_centre=y_centre * centre_y,
            y_spread=y_size,
            weight=weight,
        )

    @classmethod
    def centring(cls, centre: Array, y_centre: Array) -> "Standardization":
        """With no change of scale, in the columns or the weights."""
        one = np.ones(len(centre) + 1, centre.dtype)
        return cls(centre=centre, inv_scale=one, y_centre=y_centre, y_spread=one[:1], weight=one[0])

    def for_heavy_tails(self, magnitudes: Magnitudes, x: Spread) -> "Standardization":
        """With the heavy-tailed columns marked, and centred among their typical values."""
        xp = namespace(*magnitudes, *x)
        shares = magnitudes.bulk_shares(x.mean, xp.sqrt(x.variance))
        if xp is np and (shares == 1).all():
            return self
        # With no intercept, the columns cannot be centred at all.
        centre = xp.where((shares < 1) & (self.inv_scale[0] > 0), magnitudes.centre, self.centre)
        return self._replace(centre=centre, bulk=xp.pad(shares, (1, 0), constant_values=1))

    def revived(self) -> "Standardization":
        """With a scale of 1 for constant columns, which a derivative in X must see."""
        is_slope = np.arange(len(self.inv_scale)) > 0
        return self._replace(inv_scale=self.inv_scale + (is_slope & ~self.live))

    @property
    def live(self) -> Array:
        return self.inv_scale > 0

    def gram(self, moments: Moments) -> Gram:
        """From moments that hold X'X, of any rows."""
        xp, n = namespace(self.centre, moments.pivot), len(self.centre)
        sums = moments.about(xp.concatenate([self.centre, self.y_centre]))
        edge = xp.concatenate([sums.weight[None], sums.first[:n]])
        zz = xp.concatenate([edge[None], xp.concatenate([edge[1:, None], sums.xx], axis=1)])
        zy = xp.concatenate([sums.first[None, n:], sums.xy]).T
        share = self.inv_scale / sums.weight
        return Gram(
            zz=zz * share * self.inv_scale[:, None], zy=zy * share, yy=sums.second[n:] / sums.weight
        )

    def to_original(self, theta: Array) -> Array:
        """Coefficients of shape (..., targets, n + 1) in the units of X and y."""
        theta = theta * self.inv_scale + 0.0  # no negative zeros
        first = theta[..., 0] - matmul(theta[..., 1:], self.centre) + self.y_centre
        return namespace(theta).concatenate([first[..., None], theta[..., 1:]], axis=-1)

    def to_scaled(self, theta: Array) -> Array:
        """The inverse of `to_original`."""
        xp = namespace(theta, self.centre)
        first = theta[..., 0] - self.y_centre + matmul(theta[..., 1:], self.centre)
        scale = self.live / xp.where(self.live, self.inv_scale, 1)
        return xp.concatenate([first[..., None], theta[..., 1:]], axis=-1) * scale
