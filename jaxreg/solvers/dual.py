"""The derivative of a wide ridge fit, through one multiplier for each row.

At the optimum, theta = -D^-1 Z' alpha with lam alpha_i = w_i loss'(eta_i). The system in alpha is
as well conditioned as Z Z'. The one in theta also has the eigenvalue lam, and loses float32's
digits.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.design.block import Block
from jaxreg.linalg import lapack
from jaxreg.linalg.arrays import Array, Operator, epsilon, ratio
from jaxreg.linalg.meshes import varying_like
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


class DualSystem(NamedTuple):
    """The conditions of one fit, in the coefficients that are kept as they are, and then alpha."""

    conditions: Operator
    root: Array  # (2 m + 1, classes)
    solve: Callable[[Operator, Array], Array]  # see `linear_solver`
    predictor: Operator  # eta, without its offset
    coefficients: Operator  # theta, of shape (classes, n + 1)

    @classmethod
    def at(
        cls,
        block: Block,
        family: BaseFamily,
        ridge: Array,
        inv_scale: Array,
        lam: Array,
        theta: Array,
    ) -> "DualSystem":
        """At a known optimum. Its root is a function of the standardized rows, ridge and lam."""
        z, eps, (m, _) = block.X.explicit(), epsilon(theta), block.X.shape
        fixed, theta = jax.lax.stop_gradient((ridge[1:], theta))
        kept = jnp.append(0, 1 + weakest_columns(fixed, inv_scale[1:] > 0, m))
        prior, direct = priors(ridge, inv_scale, kept, eps), z[:, kept]
        kernel, offset = matmul(z * prior, z.T), 0 if block.offset is None else block.offset
        # What keeps the system regular where rows repeat at lam 0, or unpenalized columns do.
        level = jax.lax.stop_gradient(kernel.trace() / m**2 + lam)
        lam = lam + (lam == 0) * eps**0.75 * level
        hold, at = (ridge[kept] == 0)[:, None] * ratio(1.0, m * level), theta.T[kept]

        def slope(eta: Array) -> Array:
            # Unguarded, the curvature of least squares is seen to be the same for all targets.
            own = family if family.quadratic else Guarded(family, block.weights)
            return block.weights[:, None] * own.gradient(eta, block.y)

        def predictor(unknowns: Array) -> Array:
            return matmul(direct, unknowns[: m + 1]) - matmul(kernel, unknowns[m + 1 :])

        def coefficients(unknowns: Array) -> Array:
            own, alpha = jnp.split(unknowns, [m + 1])
            return (-matmul(alpha.T, z) * prior).at[:, kept].set(own.T)

        def conditions(slope: Callable[[Array], Array], unknowns: Array) -> Array:
            own, alpha = jnp.split(unknowns, [m + 1])
            shift = (own - at).mean(1, keepdims=True) * (family.n_outputs > 1)
            balance = (
                matmul(direct.T, alpha)
                + ridge[kept, None] * own
                + hold * (eps**0.75 * (own - at) + shift)
            )
            return jnp.concatenate([balance, slope(predictor(unknowns) + offset) - lam * alpha])

        # alpha comes from the conditions made linear at the known eta, not from the tiny residuals.
        eta, origin = matmul(z, theta.T) + offset, jnp.zeros_like(z, shape=(2 * m + 1, len(theta)))
        there, bend = jax.linearize(slope, eta)
        first, linear = jax.linearize(partial(conditions, lambda e: there + bend(e - eta)), origin)
        solve = linear_solver(linear, origin)
        root = jax.lax.stop_gradient(solve(linear, -first))
        # The derivative in a weight needs that row's slope too, whose digits only alpha has.
        weights = block.weights[:, None]
        lost = ratio(lam * root[m + 1 :] - slope(predictor(root) + offset), weights)
        correction = weights * jax.lax.stop_gradient(lost)
        exact = partial(conditions, lambda eta: slope(eta) + correction)
        return cls(
            conditions=exact,
            root=jax.lax.custom_root(exact, root, lambda _, x: x, solve),
            solve=solve,
            predictor=predictor,
            coefficients=coefficients,
        )

    def responses(self) -> tuple[Array, Array, Array]:
        """For each row: alpha, and how it rises and eta falls as a force is added to its slope."""
        m, classes = len(self.root) // 2, self.root.shape[1]
        units = jnp.eye(self.root.size, dtype=self.root.dtype)[(m + 1) * classes :]
        units = varying_like(units, self.root)
        _, linear = jax.linearize(self.conditions, self.root)
        moves = jax.vmap(partial(self.solve, linear))(-units.reshape(-1, *self.root.shape))
        alpha, eta = (
            a.reshape(m, classes, m, classes)[jnp.arange(m), :, jnp.arange(m)].mT
            for a in (moves[:, m + 1 :], jax.vmap(self.predictor)(moves))
        )
        return self.root[m + 1 :], alpha, -eta
