"""L2 with m rows and many more columns: the same problem, exactly, in 2m columns.

Penalized coefficients lie in the span of the rows, which has m dimensions (Hastie and Tibshirani,
"Efficient quadratic regularization for expression arrays", 2004).
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp

from jaxreg.design.standardization import Standardization
from jaxreg.linalg import lapack
from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.linalg.products import matmul
from jaxreg.objective.penalties import BoundPenalty
from jaxreg.objective.problem import Problem


def is_wide(problem: Problem) -> bool:
    m, n = problem.rows.shape
    return n > 2 * m and problem.rows.layout.mesh is None


class Compression(NamedTuple):
    """Between the coefficients of X and those of the narrow columns."""

    scaling: Standardization
    order: Array  # the m columns that are kept, then the rest
    q: Array  # an orthonormal basis for the rest
    root: Array  # their prior sd

    def expand(self, theta: Array) -> Array:
        m = self.q.shape[1]
        spread = matmul(theta[..., m + 1 :], self.q.T) * self.root
        slopes = jnp.concatenate([theta[..., 1 : m + 1], spread], -1)[..., jnp.argsort(self.order)]
        return self.scaling.to_original(jnp.concatenate([theta[..., :1], slopes], -1))

    def contract(self, theta: Array) -> Array:
        theta = self.scaling.to_scaled(theta)
        kept, rest = jnp.split(theta[..., 1 + self.order], [self.q.shape[1]], axis=-1)
        spanned = matmul(rest / jnp.where(self.root > 0, self.root, 1), self.q)
        return jnp.concatenate([theta[..., :1], kept, spanned], -1)


def compress(problem: Problem, scaling: Standardization) -> tuple[Problem, Compression]:
    """The m columns with the weakest penalty stay as they are.

    That covers unpenalized columns, and keeps one of a far larger scale from drowning the others.
    """
    rows, m, inv_scale = problem.rows, problem.rows.shape[0], scaling.inv_scale[1:]
    z = jnp.where(rows.weights[:, None] > 0, (rows.x - scaling.centre) * inv_scale, 0)
    ridge = problem.penalty.curvature(1.0) * inv_scale**2
    order = jnp.argsort(jnp.where(inv_scale > 0, ridge, jnp.inf))
    kept, rest = order[:m], order[m:]
    # More than m free columns have no unique fit; the kept ones will be found singular.
    prior = jnp.where(ridge > 0, ridge, epsilon(z) * inv_scale**2)[rest]
    root = jnp.where(prior > 0, prior**-0.5, 0)
    q, r = lapack.qr((z[:, rest] * root).T)
    size = jnp.abs(r).max(1, keepdims=True)
    r = jnp.where(size > 10 * m * epsilon(z) * size.max(), r, 0)

    narrow = replace(
        problem,
        rows=rows._replace(x=jnp.concatenate([z[:, kept], r.T], axis=1)),
        penalty=BoundPenalty(l2=jnp.concatenate([ridge[kept], jnp.ones(m, z.dtype)])),
    )
    scaling = scaling._replace(y_centre=jnp.zeros_like(scaling.y_centre))
    return narrow, Compression(scaling=scaling, order=order, q=q, root=root)
