"""Iterative refinement of (Z' h Z + P) x = b that keeps the rows' part as an unknown of its own.

With s = h Z x + f on the rows, the system is Z' s + P x = g (Bjorck, 1967). Where a fit nearly
interpolates, s is a tiny difference of large terms, and 1 / lam magnifies its rounding. Each
correction is therefore added to s as well as to x, so that s is never formed again by subtraction.
"""

from typing import NamedTuple

import jax.numpy as jnp

from jaxreg.linalg.arrays import Array, Operator, dot, epsilon, largest
from jaxreg.linalg.loops import repeat

# Refinement ends when a round leaves more than this share of the last one's energy.
_STALLED = 0.9
# A good inverse needs two rounds. One whose jitter rivals the least eigenvalue needs tens.
_MOST_ROUNDS = 100


class Unknowns(NamedTuple):
    s: Array  # (rows, outputs)
    x: Array  # (outputs, coefficients)


class _Round(NamedTuple):
    unknowns: Unknowns
    energy: Array
    going: Array
    number: Array


class AugmentedSystem(NamedTuple):
    to_rows: Operator  # h Z
    from_rows: Operator  # Z'
    penalty: Operator  # P
    inverse: Operator  # close to that of Z' h Z + P

    def solve(self, f: Array, g: Array, beside: Array | float = 0.0) -> Unknowns:
        """To half the digits of s, and of x or of what it is to be added `beside`."""
        accuracy = epsilon(g) ** 0.5

        def one_round(last: _Round) -> _Round:
            s, x = last.unknowns
            residual = g - self.from_rows(s) - self.penalty(x)
            step = self.inverse(residual)
            change = self.to_rows(step)
            new = Unknowns(s + change, x + step)
            x_moves = largest(step) > accuracy * largest(new.x + beside)
            s_moves = largest(change.T) > accuracy * largest(new.s.T)
            energy = jnp.abs(dot(step, residual).sum())
            gains = (energy < _STALLED * last.energy) & (last.number < _MOST_ROUNDS)
            return _Round(new, energy, (x_moves | s_moves).any() & gains, last.number + 1)

        first = _Round(
            unknowns=Unknowns(f, jnp.zeros_like(g)),
            energy=jnp.array(jnp.inf, g.dtype),
            going=jnp.array(True),
            number=jnp.array(1),
        )
        return repeat(lambda last: last.going, one_round, first).unknowns
