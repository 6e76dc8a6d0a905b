"""Sums that carry their own rounding error, so that many small terms do not drift.

Each addition's error is found exactly by Knuth's TwoSum, and is kept in a second array (Ogita,
Rump and Oishi, 2005, "Accurate sum and dot product").
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Compensated(NamedTuple):
    value: jax.Array
    error: jax.Array  # what rounding has taken from the value

    @classmethod
    def of(cls, value: jax.Array) -> "Compensated":
        return cls(value, jnp.zeros_like(value))

    def plus(self, term: jax.Array) -> "Compensated":
        rounded = self.value + term
        taken_of_term = rounded - self.value
        taken_of_value = rounded - taken_of_term
        error = self.error + ((self.value - taken_of_value) + (term - taken_of_term))
        # Whatever of the error the value can now hold moves into it.
        value = rounded + error
        return Compensated(value, error - (value - rounded))

    def merged(self, other: "Compensated", small: jax.Array | float = 0) -> "Compensated":
        """The sum of both, and of a term whose own rounding is too small to matter."""
        return Compensated(self.value, self.error + other.error + small).plus(other.value)

    def minus(self, other: "Compensated") -> jax.Array:
        """The difference, which keeps its digits where the two are close."""
        return (self.value - other.value) + (self.error - other.error)

    def times(self, factor: jax.Array) -> "Compensated":
        """A factor near 1 is applied as a small change, whose rounding is then kept."""
        is_near_one = factor > 0.5
        kept = jnp.where(is_near_one, 1, factor)
        change = jnp.where(is_near_one, factor - 1, 0)
        return Compensated(kept * self.value, factor * self.error).plus(change * self.value)
