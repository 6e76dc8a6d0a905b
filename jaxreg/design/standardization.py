"""The centred and scaled coordinates that solvers work in. They never change the objective."""

from typing import NamedTuple

from jaxreg.design.block import Block
from jaxreg.design.moments import Moments
from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.products import matmul


class Gram(NamedTuple):
    """Least squares sees the rows only through Z'Z, Z'y and y'y, with weights that sum to 1."""

    zz: Array
    zy: Array  # (targets, n + 1)
    yy: Array  # (targets,)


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

    @classmethod
    def of(
        cls, moments: Moments, n: int, intercept: Array | bool, centre_y: bool
    ) -> "Standardization":
        xp, mean = namespace(moments.pivot, intercept), moments.mean
        centre = xp.where(intercept, mean, 0)
        size = xp.sqrt(moments.variance + (mean - centre) ** 2)
        power = xp.frexp(size[:n] * 2**-0.5)[1]
        inv_scale = xp.ldexp((size[:n] > 0).astype(mean.dtype), -power)
        return cls(
            centre=centre[:n],
            inv_scale=xp.concatenate([xp.asarray(intercept, mean.dtype)[None], inv_scale]),
            y_centre=centre[n:] * centre_y,
            y_spread=size[n:],
            weight=moments.weight,
        )

    @property
    def live(self) -> Array:
        return self.inv_scale > 0

    def block(self, block: Block) -> Block:
        return Block(
            X=block.X.scaled(self.centre, self.inv_scale),
            y=block.y - self.y_centre,
            weights=block.weights / self.weight,
            offset=block.offset,
        )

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
