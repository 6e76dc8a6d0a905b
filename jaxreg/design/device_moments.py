"""Means, variances and Gram matrices of device rows."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.design.block import Block
from jaxreg.design.device import DeviceRows, on_each_device
from jaxreg.design.magnitudes import Magnitudes, sample_stride
from jaxreg.design.moments import Moments, block_moments
from jaxreg.design.scaled_rows import ScaledRows, sum_blocks
from jaxreg.design.standardization import Gram, Spread, Standardization
from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.linalg.meshes import Axes
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import kernel


class Summary(NamedTuple):
    """X and y are kept apart, so that a `vmap` over y does not reach X."""

    x: Spread
    y: Spread
    offset: Array  # its mean
    weight: Array

    def finite(self) -> Array:
        return jnp.isfinite(self.x.variance).all() & jnp.isfinite(self.y.variance).all()


def _heaviest_row(rows: DeviceRows) -> tuple[Array, ...]:
    at = rows.weights.argmax()
    heaviest = rows.x[at].astype(rows.y.dtype), rows.y[at]
    return tuple(jnp.where(rows.weights[at] > 0, row, -jnp.inf) for row in heaviest)


def _powers(block: Block) -> tuple[Array, ...]:
    w = block.weights
    x = block.X.rmatvec(w[:, None])[0], block.X.gram_diagonal(w[:, None])[0]
    offset = jnp.zeros((), w.dtype) if block.offset is None else matmul(w, block.offset)
    return *x, matmul(w, jnp.hstack([block.y, block.y**2])), offset


def _spread(pivot: Array, first: Array, second: Array) -> Spread:
    # Even where rounding cancels the variance, only a constant column may have 0.
    floor = 64 * epsilon(first) * first**2
    return Spread(mean=pivot + first, variance=jnp.maximum(second - first**2, floor))


def summarize(rows: DeviceRows, few: bool = False) -> Summary:
    """One pass, about a row of the data, so that a column of Unix times keeps its digits."""
    x, y = on_each_device(_heaviest_row, rows, jax.lax.pmax)
    weight = rows.weights.sum()
    about_row = ScaledRows(rows, Standardization.centring(x, y)._replace(weight=weight))
    x_first, x_second, y_moments, offset = sum_blocks(_powers, about_row, outputs=len(y), few=few)
    return Summary(
        x=_spread(x, x_first[1:], x_second[1:]),
        y=_spread(y, *jnp.split(y_moments, 2)),
        offset=offset,
        weight=weight,
    )


def column_spread(rows: DeviceRows) -> Spread:
    """That of X, with its derivatives. A second pass, about the means, gives it all its digits."""
    x, y, *_ = summarize(jax.lax.stop_gradient(rows))
    centring = Standardization.centring(x.mean, y.mean)._replace(weight=rows.weights.sum())
    first, second, *_ = sum_blocks(_powers, ScaledRows(rows, centring), outputs=len(y.mean))
    return _spread(x.mean, first[1:], second[1:])


def _sampled_magnitudes(rows: DeviceRows) -> Magnitudes:
    every = slice(None, None, sample_stride(*rows.shape))
    sample = rows.x[every].astype(rows.y.dtype)
    return Magnitudes.of(jnp.where(rows.weights[every, None] > 0, sample, jnp.nan))


def _of_least_spread(own: Magnitudes, axis: Axes) -> Magnitudes:
    """For each column, those of the device that shows the least spread above 0."""
    spread = jax.lax.pmin(jnp.where(own.spread > 0, own.spread, jnp.inf), axis)
    centre = jax.lax.pmin(jnp.where(own.spread == spread, own.centre, jnp.inf), axis)
    return Magnitudes._make(jnp.nan_to_num(part, posinf=0) for part in (centre, spread))


def device_magnitudes(rows: DeviceRows) -> Magnitudes:
    """From a sample of the rows that have weight."""
    return on_each_device(_sampled_magnitudes, rows, _of_least_spread)


def _products(block: Block) -> Gram:
    w, y = block.weights, block.y
    return Gram(zz=block.X.gram(w), zy=block.X.rmatvec(w[:, None] * y), yy=matmul(w, y * y))


def device_gram(source: ScaledRows) -> Gram:
    return sum_blocks(_products, source, outputs=source.shape[1] + source.rows.y.shape[1])


@kernel("with_gram", "with_magnitudes", "few")
def device_moments(rows: DeviceRows, with_gram: bool, with_magnitudes: bool, few: bool) -> Moments:
    """About the means. Without `with_gram`, no product of two columns is formed."""
    x, y, *_ = summarize(rows, few)
    centred = ScaledRows(rows, Standardization.centring(x.mean, jnp.zeros_like(y.mean)))
    pivot, function = jnp.concatenate([x.mean, y.mean]), partial(block_moments, with_gram=with_gram)
    sums = sum_blocks(function, centred, pivot, outputs=len(y.mean), few=few)
    return sums._replace(
        pivot=pivot, magnitudes=device_magnitudes(rows) if with_magnitudes else None
    )
