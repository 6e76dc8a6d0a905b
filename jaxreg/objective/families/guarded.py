"""A family for rows of which some have weight 0, and may overflow."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxreg.linalg.arrays import Array
from jaxreg.objective.families.base import BaseFamily


def defused(family: BaseFamily, eta: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    """eta and y, made harmless in rows of weight 0 where they would overflow.

    Masking afterwards is too late: 0 * inf is NaN in a gradient even behind a `where`. Masking all
    such rows would lose the derivative in their weights.
    """
    loss, slope = family.loss_and_gradient(*jax.lax.stop_gradient((eta, y)))
    keep = jnp.isfinite(loss + slope**2) | (weights != 0)[:, None]
    return jnp.where(keep, eta, 0), jnp.where(keep, y, 1)


@dataclass(frozen=True)
class Guarded(BaseFamily):
    family: BaseFamily
    weights: Array

    def traceable(self) -> tuple[str, ...]:
        return "family", "weights"

    def loss(self, eta: Array, y: Array) -> Array:
        return self.family.loss(*defused(self.family, eta, y, self.weights))

    def gradient(self, eta: Array, y: Array) -> Array:
        return self.family.gradient(*defused(self.family, eta, y, self.weights))
