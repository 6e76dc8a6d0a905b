"""L2 with m rows and many more columns: the same problem, exactly, in 2m columns.

Penalized coefficients lie in the span of the rows, which has m dimensions (Hastie and Tibshirani,
"Efficient quadratic regularization for expression arrays", 2004).
"""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp

from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.linalg.products import matmul
from jaxreg.objective.penalties import BoundPenalty
from jaxreg.objective.problem import Problem
from jaxreg.solvers.scaled import ScaledProblem


def is_wide(problem: Problem) -> bool:
    m, n = problem.rows.shape
    return n > 2 * m and problem.rows.layout.mesh is None


def compress(problem: Problem, scaled: ScaledProblem) -> tuple[Problem, Callable[[Array], Array]]:
    """The narrow problem, and the map from its coefficients to those of X.

    The m columns with the weakest penalty stay as they are. That covers unpenalized columns, and
    keeps a column of a far larger scale from drowning the others.
    """
    rows, scaling, m = problem.rows, scaled.standardization, problem.rows.shape[0]
    inv_scale = scaling.inv_scale[1:]
    z = jnp.where(rows.weights[:, None] > 0, (rows.x - scaling.centre) * inv_scale, 0)
    ridge = problem.penalty.curvature(1.0) * inv_scale**2
    order = jnp.argsort(jnp.where(inv_scale > 0, ridge, jnp.inf))
    kept, rest = order[:m], order[m:]
    # More than m free columns have no unique fit; the kept ones will be found singular.
    prior = jnp.where(ridge > 0, ridge, epsilon(z) * inv_scale**2)[rest]
    root = jnp.where(prior > 0, prior**-0.5, 0)
    q, r = jnp.linalg.qr((z[:, rest] * root).T)
    size = jnp.abs(r).max(1, keepdims=True)
    r = jnp.where(size > 10 * m * epsilon(z) * size.max(), r, 0)

    def expand(theta: Array) -> Array:
        spread = matmul(theta[..., m + 1 :], q.T) * root
        slopes = jnp.concatenate([theta[..., 1 : m + 1], spread], -1)[..., jnp.argsort(order)]
        theta = jnp.concatenate([theta[..., :1], slopes], -1)
        return scaling._replace(y_centre=0 * scaling.y_centre).to_original(theta)

    narrow = replace(
        problem,
        rows=rows._replace(x=jnp.concatenate([z[:, kept], r.T], axis=1)),
        penalty=BoundPenalty(l2=jnp.concatenate([ridge[kept], jnp.ones(m, z.dtype)])),
    )
    return narrow, expand
