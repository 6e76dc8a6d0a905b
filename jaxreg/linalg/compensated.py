"""Sums that carry their own rounding error, so that many small terms do not drift.

Each addition's error is found exactly by Knuth's TwoSum, and is kept in a second array (Ogita,
Rump and Oishi, 2005, "Accurate sum and dot product").
"""

from collections.abc import Hashable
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

    def with_pending(self, term: jax.Array) -> "Compensated":
        """With a term put among the errors. The next addition moves it into the value."""
        return Compensated(self.value, self.error + term)

    def merged(self, other: "Compensated") -> "Compensated":
        return self.with_pending(other.error).plus(other.value)

    def across(self, axis: Hashable) -> "Compensated":
        """The sum over the devices along a mapped axis."""
        total = jax.lax.psum(self, axis)
        return Compensated.of(total.value).plus(total.error)

    def times(self, factor: jax.Array) -> "Compensated":
        """A factor near 1 is applied as a small change, whose rounding is then kept."""
        is_near_one = factor > 0.5
        kept = jnp.where(is_near_one, 1, factor)
        change = jnp.where(is_near_one, factor - 1, 0)
        return Compensated(kept * self.value, factor * self.error).plus(change * self.value)
