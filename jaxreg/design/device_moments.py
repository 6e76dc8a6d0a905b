"""Means, variances and Gram matrices of rows that JAX holds.

The compiled solvers call `summarize` and `device_magnitudes` to choose their coordinates, and
`device_gram` for least squares in those coordinates (`solvers/scaling.py`). A `DeviceDesign` calls
`device_moments` for both purposes.

The sums for a variance are taken about a "pivot", a point among the data. About 0, a column with a
large mean, such as Unix times, would lose its variance to cancellation.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.design.block import Block
from jaxreg.design.device import DeviceRows, on_each_device
from jaxreg.design.magnitudes import Magnitudes, sample_stride
from jaxreg.design.moments import VARIANCE_ROUNDINGS, ColumnSums, block_moments
from jaxreg.design.scaled_rows import ScaledRows, sum_blocks
from jaxreg.design.standardization import Gram, Spread, Standardization
from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.linalg.meshes import Axes
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import kernel


class Summary(NamedTuple):
    """The weighted means and variances of the data.

    X and y are kept in separate arrays, so that a `vmap` over y does not repeat the work on X.
    """

    x: Spread
    y: Spread
    offset: Array  # the mean offset
    weight: Array  # the sum of the weights

    def finite(self) -> Array:
        """Return whether every variance is finite. A NaN or an infinity in the data spoils one."""
        return jnp.isfinite(self.x.variance).all() & jnp.isfinite(self.y.variance).all()


class _PowerSums(NamedTuple):
    """Weighted sums of the first and second powers of the columns."""

    z_first: Array  # (n + 1,), starting with the column of ones
    z_second: Array  # (n + 1,)
    y_both: Array  # (2 * targets,), the sums of y and then those of its squares
    offset: Array


def summarize(rows: DeviceRows, few: bool = False) -> Summary:
    """Return the means and variances, from one pass with the heaviest row as the pivot.

    On several devices, the pivot is the elementwise maximum of their heaviest rows. Set `few` if
    few of the rows have weight. Only those are then read.
    """
    x_pivot, y_pivot = on_each_device(_heaviest_row, rows, jax.lax.pmax)
    weight = rows.weights.sum()
    about_pivot = Standardization.centring(x_pivot, y_pivot)._replace(weight=weight)
    sums = sum_blocks(_power_sums, ScaledRows(rows, about_pivot), outputs=len(y_pivot), few=few)

    y_first, y_second = jnp.split(sums.y_both, 2)
    return Summary(
        x=_spread(x_pivot, sums.z_first[1:], sums.z_second[1:]),
        y=_spread(y_pivot, y_first, y_second),
        offset=sums.offset,
        weight=weight,
    )


def column_spread(rows: DeviceRows) -> Spread:
    """Return the means and variances of X's columns, in a form that can be differentiated.

    A first pass finds the means. A second, about those, gives the variances all their digits.
    """
    first_pass = summarize(jax.lax.stop_gradient(rows))
    x_mean = first_pass.x.mean
    y_mean = first_pass.y.mean

    about_means = Standardization.centring(x_mean, y_mean)._replace(weight=rows.weights.sum())
    sums = sum_blocks(_power_sums, ScaledRows(rows, about_means), outputs=len(y_mean))
    return _spread(x_mean, sums.z_first[1:], sums.z_second[1:])


def _heaviest_row(rows: DeviceRows) -> tuple[Array, Array]:
    """Return x and y of the row with the largest weight.

    If no row here has weight they are -inf, so that a maximum over the devices ignores them.
    """
    heaviest = rows.weights.argmax()

    def if_weighted(row: Array) -> Array:
        return jnp.where(rows.weights[heaviest] > 0, row, -jnp.inf)

    x = rows.x[heaviest].astype(rows.y.dtype)
    y = rows.y[heaviest]
    return if_weighted(x), if_weighted(y)


def _power_sums(block: Block) -> _PowerSums:
    """Return one block's part of the sums."""
    weights = block.weights
    z_first = block.X.rmatvec(weights[:, None])[0]
    z_second = block.X.gram_diagonal(weights[:, None])[0]
    offset = jnp.zeros((), weights.dtype) if block.offset is None else matmul(weights, block.offset)
    y_both = matmul(weights, jnp.hstack([block.y, block.y**2]))
    return _PowerSums(z_first, z_second, y_both, offset)


def _spread(pivot: Array, first: Array, second: Array) -> Spread:
    """Return the mean and variance, from the means of (x - pivot) and of its square."""
    # A variance of 0 marks a constant column, so the floor keeps cancellation from giving 0 to any
    # other column. The floor is 0 only if the mean equals the pivot, and then nothing cancels.
    floor = VARIANCE_ROUNDINGS * epsilon(first) * first**2
    return Spread(mean=pivot + first, variance=jnp.maximum(second - first**2, floor))


def device_magnitudes(rows: DeviceRows) -> Magnitudes:
    """Return the `Magnitudes` of X's columns, from a sample of the rows that have weight."""
    return on_each_device(_sampled_magnitudes, rows, _with_least_spread)


def _sampled_magnitudes(rows: DeviceRows) -> Magnitudes:
    sampled = slice(None, None, sample_stride(*rows.shape))
    sample = rows.x[sampled].astype(rows.y.dtype)
    has_weight = rows.weights[sampled, None] > 0
    return Magnitudes.of(jnp.where(has_weight, sample, jnp.nan))


def _with_least_spread(local: Magnitudes, axes: Axes) -> Magnitudes:
    """Combine the devices' magnitudes, by taking each column's least spread that is above 0."""
    spread = jax.lax.pmin(jnp.where(local.spread > 0, local.spread, jnp.inf), axes)
    centre = jax.lax.pmin(jnp.where(local.spread == spread, local.centre, jnp.inf), axes)
    # Both are still infinite for a column that shows no spread on any device.
    return Magnitudes(jnp.nan_to_num(centre, posinf=0), jnp.nan_to_num(spread, posinf=0))


def device_gram(source: ScaledRows) -> Gram:
    """Return the weighted products Z'Z, Z'y and y'y."""
    outputs = source.shape[1] + source.rows.y.shape[1]
    return sum_blocks(_block_gram, source, outputs=outputs)


def _block_gram(block: Block) -> Gram:
    weights = block.weights
    return Gram(
        zz=block.X.gram(weights),
        zy=block.X.rmatvec(weights[:, None] * block.y),
        yy=matmul(weights, block.y * block.y),
    )


@kernel("with_gram", "with_magnitudes", "few")
def device_moments(
    rows: DeviceRows, with_gram: bool, with_magnitudes: bool, few: bool
) -> ColumnSums:
    """Return the `ColumnSums` of the rows, in two passes, with the means as the pivot.

    Without `with_gram`, no product of two columns is formed. `few` is as in `summarize`.
    """
    first_pass = summarize(rows, few)
    x_mean = first_pass.x.mean
    y_mean = first_pass.y.mean
    pivot = jnp.concatenate([x_mean, y_mean])

    # `block_moments` expects X to be centred already, and centres y itself.
    centred = ScaledRows(rows, Standardization.centring(x_mean, jnp.zeros_like(y_mean)))
    of_block = partial(block_moments, with_gram=with_gram)
    sums = sum_blocks(of_block, centred, pivot, outputs=len(y_mean), few=few)

    # Summing over the blocks has added up their pivots too, so the true one is put back.
    magnitudes = device_magnitudes(rows) if with_magnitudes else None
    return sums._replace(pivot=pivot, magnitudes=magnitudes)
