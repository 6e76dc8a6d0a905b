"""L2 with m rows and many more columns: the same problem, exactly, in 2m columns."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxreg.objective.coordinates import Coordinates
from jaxreg.objective.matrix import Dense
from jaxreg.objective.numerics import Array, epsilon, kernel, matmul
from jaxreg.objective.penalties import Terms
from jaxreg.objective.rows import Rows


class Expansion(NamedTuple):
    coordinates: Coordinates
    order: Array
    basis: Array  # (n - m, m)


def is_wide(data: Any) -> bool:
    dense = isinstance(data, Rows) and isinstance(data.X, Dense) and data.layout.mesh is None
    return dense and data.shape[1] > 2 * data.shape[0]


@kernel()
def compress(rows: Rows, coordinates: Coordinates, terms: Terms) -> tuple[Rows, Terms, Expansion]:
    """Penalized coefficients lie in the span of the rows, which has m dimensions.

    The m columns with the weakest penalty stay as they are. That covers unpenalized columns, and
    keeps a column of a far larger scale from drowning the others.
    """
    m, inverse = rows.shape[0], coordinates.inverse[1:]
    z = rows.X.scaled(coordinates.centre, coordinates.inverse).x
    z, l2 = jnp.where(rows.weights[:, None] > 0, z, 0), terms.l2 * inverse**2
    order = jnp.argsort(jnp.where(inverse > 0, l2, jnp.inf))
    kept, rest = order[:m], order[m:]
    # More than m free columns have no unique fit; the kept ones will be found singular.
    prior = jnp.where(l2 > 0, l2, epsilon(z) * inverse**2)[rest]
    root = jnp.where(prior > 0, prior**-0.5, 0)
    q, r = jnp.linalg.qr((z[:, rest] * root).T)
    size = abs(r).max(1, keepdims=True)
    r = jnp.where(size > 10 * m * epsilon(z) * size.max(), r, 0)
    narrow = rows._replace(X=Dense(jnp.concatenate([z[:, kept], r.T], axis=1)))
    expansion = Expansion(
        coordinates._replace(shift=0 * coordinates.shift), order, q * root[:, None]
    )
    return narrow, Terms(jnp.concatenate([l2[kept], jnp.ones(m, z.dtype)])), expansion


@kernel()
def expand(theta: Array, expansion: Expansion) -> Array:
    """Coefficients (..., 2m + 1) of the narrow problem as (..., n + 1) in the units of X."""
    coordinates, order, basis = expansion
    m = basis.shape[1]
    slopes = jnp.concatenate([theta[..., 1 : m + 1], matmul(theta[..., m + 1 :], basis.T)], -1)
    theta = jnp.concatenate([theta[..., :1], slopes[..., jnp.argsort(order)]], -1)
    return coordinates.restore(theta, Terms(0))
