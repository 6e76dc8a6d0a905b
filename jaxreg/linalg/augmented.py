"""Iterative refinement for (Z' h Z + P) x = g - Z' f, on the augmented system.

`solvers/tangent.py` solves such systems to differentiate a fit. Z is the design matrix, h holds the
loss's curvature at each row, and P is the Hessian of the penalty. The right side is given in two
parts: f has an entry for each row, and g has one for each coefficient.

The augmented system (Bjorck, 1967) has a second unknown s, with an entry for each row:

    s = h Z x + f
    Z' s + P x = g

Where a fit nearly interpolates, s is a tiny difference of large terms, and a solve magnifies its
rounding error by 1 / lam. So each correction is added to s as well as to x, and s is never formed
again by subtraction.
"""

from typing import NamedTuple

import jax.numpy as jnp

from jaxreg.linalg.arrays import Array, Operator, dot, epsilon, largest
from jaxreg.linalg.loops import repeat

# Refinement has stalled when a round's `_Refinement.energy` is above this share of the previous
# round's. A lower share would give up on slow convergence sooner. The value is a tuning choice.
_STALL_RATIO = 0.9
# A good inverse needs two rounds. If the jitter that was added to its diagonal (`cholesky.py`)
# rivals the least eigenvalue, it needs tens.
_MAX_ROUNDS = 100


class Unknowns(NamedTuple):
    """A solution of the augmented system."""

    s: Array  # (rows, outputs)
    x: Array  # (outputs, coefficients)


class _Refinement(NamedTuple):
    """The state of the refinement between two rounds."""

    unknowns: Unknowns
    energy: Array  # |step . residual| in the last round, which estimates the squared error
    unfinished: Array
    round_number: Array  # of the next round, counted from 1


class AugmentedSystem(NamedTuple):
    """The system, given by functions that apply its parts."""

    to_rows: Operator  # x -> h Z x
    from_rows: Operator  # s -> Z' s
    penalty: Operator  # x -> P x
    inverse: Operator  # an approximate inverse of Z' h Z + P

    def solve(self, f: Array, g: Array, beside: Array | float = 0.0) -> Unknowns:
        """Return s and x, each to about half the digits of its dtype, unless refinement stalls.

        `f` has the shape of s, and `g` the shape of x. If the caller will add x to another array,
        it can pass that array as `beside`. The accuracy of x is then relative to their sum.
        """
        accuracy = epsilon(g) ** 0.5

        def refine(last: _Refinement) -> _Refinement:
            """Solve for the residual with the approximate inverse, and correct both unknowns."""
            s, x = last.unknowns
            residual = g - self.from_rows(s) - self.penalty(x)
            x_step = self.inverse(residual)
            s_step = self.to_rows(x_step)
            new = Unknowns(s + s_step, x + x_step)

            x_changed = largest(x_step) > accuracy * largest(new.x + beside)
            s_changed = largest(s_step.T) > accuracy * largest(new.s.T)
            energy = jnp.abs(dot(x_step, residual).sum())
            improving = energy < _STALL_RATIO * last.energy
            worth_continuing = improving & (last.round_number < _MAX_ROUNDS)
            unfinished = (x_changed | s_changed).any() & worth_continuing
            return _Refinement(new, energy, unfinished, last.round_number + 1)

        # With x = 0 and s = f the first equation holds, and every correction keeps it true.
        start = _Refinement(
            unknowns=Unknowns(f, jnp.zeros_like(g)),
            energy=jnp.array(jnp.inf, g.dtype),
            unfinished=jnp.array(True),
            round_number=jnp.array(1),
        )
        return repeat(lambda last: last.unfinished, refine, start).unknowns
