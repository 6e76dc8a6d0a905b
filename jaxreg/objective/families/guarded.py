"""Keep rows of weight 0 from spoiling a derivative.

A row of weight 0 counts as deleted, but a compiled program has fixed shapes, and still computes its
loss. The fit ignores that row, so its eta can be large enough to overflow, and 0 * inf is NaN.
Masking the loss afterwards is too late, because a `where` lets the NaN through to the gradient.
So the inputs of such rows are replaced first. The compiled solvers and `cost` use this.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxreg.linalg.arrays import Array
from jaxreg.objective.families.base import BaseFamily


def without_overflow(
    family: BaseFamily, eta: Array, y: Array, weights: Array
) -> tuple[Array, Array]:
    """Return eta and y, with eta = 0 and y = 1 in the rows of weight 0 that would overflow.

    The other rows of weight 0 are kept, since the derivative in a row's weight needs its loss.
    """
    loss, gradient = family.loss_and_gradient(*jax.lax.stop_gradient((eta, y)))
    is_finite = jnp.isfinite(loss + gradient**2)
    keep = is_finite | (weights != 0)[:, None]
    return jnp.where(keep, eta, 0), jnp.where(keep, y, 1)


@dataclass(frozen=True)
class Guarded(BaseFamily):
    """Another family's loss and gradient, after `without_overflow`. Nothing else is passed on."""

    family: BaseFamily
    weights: Array

    def traceable(self) -> tuple[str, ...]:
        return "family", "weights"

    def loss(self, eta: Array, y: Array) -> Array:
        return self.family.loss(*without_overflow(self.family, eta, y, self.weights))

    def gradient(self, eta: Array, y: Array) -> Array:
        return self.family.gradient(*without_overflow(self.family, eta, y, self.weights))
