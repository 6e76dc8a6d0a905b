"""The derivative of a wide ridge fit, through one multiplier for each row.

At the optimum, theta = -D^-1 Z' alpha with lam alpha_i = w_i loss'(eta_i). The system in alpha is
as well conditioned as Z Z'. The one in theta also has the eigenvalue lam, and loses float32's
digits.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from jaxreg.design.block import Block
from jaxreg.linalg import lapack
from jaxreg.linalg.arrays import Array, Operator, epsilon, ratio
from jaxreg.linalg.products import matmul
from jaxreg.newton.row_span import priors, weakest_columns
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.families.guarded import Guarded


def linear_solver(linear: Operator, like: Array) -> Callable[[Operator, Array], Array]:
    """What finds x with times(x) = b, for any `times` that has the value of `linear`."""
    matrix = jax.lax.stop_gradient(jax.jacfwd(linear)(like).reshape(like.size, like.size))
    inverse = lapack.solve(matrix, jnp.eye(like.size, dtype=like.dtype))

    def by(inverse: Array, times: Operator, b: Array) -> Array:
        """A product with an inverse is as accurate as a solve once it has been refined."""
        first = matmul(inverse, b.ravel()).reshape(b.shape)
        return first + matmul(inverse, (b - times(first)).ravel()).reshape(b.shape)

    return partial(
        jax.lax.custom_linear_solve,
        solve=partial(by, inverse),
        transpose_solve=partial(by, inverse.T),
    )


def moving_optimum(
    block: Block, family: BaseFamily, ridge: Array, inv_scale: Array, lam: Array, theta: Array
) -> Array:
    """theta of shape (classes, n + 1), as a function of the standardized rows, ridge and lam."""
    z, eps, (m, _) = block.X.explicit(), epsilon(theta), block.X.shape
    fixed = jax.lax.stop_gradient(ridge[1:])
    kept = jnp.append(0, 1 + weakest_columns(fixed, inv_scale[1:] > 0, m))
    prior, direct = priors(ridge, inv_scale, kept, eps), z[:, kept]
    kernel, offset = matmul(z * prior, z.T), 0 if block.offset is None else block.offset
    # What keeps the system regular where rows repeat at lam 0, or unpenalized columns do.
    level = jax.lax.stop_gradient(kernel.trace() / m**2 + lam)
    lam, hold = (
        lam + (lam == 0) * eps**0.75 * level,
        (ridge[kept] == 0)[:, None] * ratio(1.0, m * level),
    )
    at = jax.lax.stop_gradient(theta.T[kept])

    def slope(eta: Array) -> Array:
        # Unguarded, the curvature of least squares is seen to be the same for all targets.
        own = family if family.quadratic else Guarded(family, block.weights)
        return block.weights[:, None] * own.gradient(eta, block.y)

    def conditions(slope: Callable[[Array], Array], unknowns: Array) -> Array:
        own, alpha = jnp.split(unknowns, [m + 1])
        shift = (own - at).mean(1, keepdims=True) * (family.n_outputs > 1)
        balance = (
            matmul(direct.T, alpha)
            + ridge[kept, None] * own
            + hold * (eps**0.75 * (own - at) + shift)
        )
        eta = matmul(direct, own) - matmul(kernel, alpha) + offset
        return jnp.concatenate([balance, slope(eta) - lam * alpha])

    # alpha comes from the conditions made linear at the known eta, and not from the tiny residuals.
    eta = matmul(z, theta.T) + offset
    (there, bend), origin = jax.linearize(slope, eta), jnp.zeros((2 * m + 1, len(theta)), z.dtype)
    first, linear = jax.linearize(partial(conditions, lambda e: there + bend(e - eta)), origin)
    solve = linear_solver(linear, origin)
    root = jax.lax.stop_gradient(solve(linear, -first))
    root = jax.lax.custom_root(partial(conditions, slope), root, lambda _, x: x, solve)
    own, alpha = jnp.split(root, [m + 1])
    return (-matmul(alpha.T, z) * prior).at[:, kept].set(own.T)
