"""Compensated summation: sums that keep their rounding error, so that many terms do not drift.

Knuth's TwoSum finds the error of each addition exactly, and a second array collects those errors
(Ogita, Rump and Oishi, 2005, "Accurate sum and dot product"). The running sums behind
`jaxreg.Moments` are kept in this form (`running/sums.py`).

The order of the operations is the algorithm. Simplifying them by algebra would make the error 0.
"""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp

# `times` treats a factor above this as near 1. For a factor from 1/2 to 2, factor - 1 is exact in
# floating point (Sterbenz's lemma).
_NEAR_ONE_ABOVE = 0.5


class Compensated(NamedTuple):
    """An array of sums, each of which stands for value + error."""

    value: jax.Array
    error: jax.Array  # what rounding has left out of the value

    @classmethod
    def of(cls, value: jax.Array) -> "Compensated":
        """Return a sum that starts at this value, with no error."""
        return cls(value, jnp.zeros_like(value))

    def plus(self, term: jax.Array) -> "Compensated":
        """Return the sum with one more term."""
        # TwoSum splits the rounded sum into the parts that came from each operand. What is missing
        # from those parts is the rounding error.
        rounded = self.value + term
        part_of_term = rounded - self.value
        part_of_value = rounded - part_of_term
        rounding_error = (self.value - part_of_value) + (term - part_of_term)
        error = self.error + rounding_error

        # Move as much of the collected error into the value as it can hold.
        value = rounded + error
        return Compensated(value, error - (value - rounded))

    def with_pending(self, term: jax.Array) -> "Compensated":
        """Return the sum with a small term added to its error. `plus` moves it into the value."""
        return Compensated(self.value, self.error + term)

    def merged(self, other: "Compensated") -> "Compensated":
        """Return the total of two compensated sums."""
        return self.with_pending(other.error).plus(other.value)

    def across(self, axis: Hashable) -> "Compensated":
        """Return the total over a mapped axis. The rounding of the `psum` itself is not kept."""
        total = jax.lax.psum(self, axis)
        return Compensated.of(total.value).plus(total.error)

    def times(self, factor: jax.Array) -> "Compensated":
        """Return the sum multiplied by a factor, such as a rate of decay.

        A factor near 1 is applied as value + (factor - 1) * value. Nearly all the rounding then
        happens in the addition, where it is kept.
        """
        is_near_one = factor > _NEAR_ONE_ABOVE
        multiplier = jnp.where(is_near_one, 1, factor)
        relative_change = jnp.where(is_near_one, factor - 1, 0)
        scaled = Compensated(multiplier * self.value, factor * self.error)
        return scaled.plus(relative_change * self.value)
