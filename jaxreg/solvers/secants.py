"""Anderson acceleration: each lane learns how its own curvature differs from the shared Hessian."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxreg.objective.numerics import Array

_DEPTH = 4
_REACH = 4  # the longest step, in plain steps


def _along(basis: Array, v: Array) -> Array:
    return (basis * v).sum(-1, keepdims=True)


class Secants(NamedTuple):
    """Recent moves of theta, and the change that each made in the plain step."""

    theta: Array  # (lanes, coefficients)
    step: Array
    moves: Array  # (depth, lanes, coefficients)
    changes: Array  # orthonormal in each lane

    @classmethod
    def empty(cls, theta: Array) -> "Secants":
        none = jnp.zeros((_DEPTH, *theta.shape), theta.dtype)
        return cls(theta, theta, none, none)

    def extended(self, theta: Array, step: Array, keep: Array) -> "Secants":
        """With the move to `theta` added. Lanes that do not `keep` their past start afresh."""
        moves, changes = self.moves[:-1], self.changes[:-1]
        move, change = theta - self.theta, step - self.step
        known = _along(changes, change)
        move, rest = move - (known * moves).sum(0), change - (known * changes).sum(0)
        size = _along(rest, rest)
        scale = jnp.where(size > 1e-6 * _along(change, change), size**-0.5, 0)
        return Secants(theta, step, *(
            jnp.where(keep[:, None], jnp.concatenate([(scale * new)[None], old]), 0)
            for new, old in ((move, moves), (rest, changes))
        ))  # fmt: skip

    def correction(self) -> Array:
        """What to add to the plain step, so that the next one vanishes if it changes as before."""
        extra = -(_along(self.changes, self.step) * (self.moves + self.changes)).sum(0)
        size, most = _along(extra, extra), _REACH**2 * _along(self.step, self.step)
        return jnp.where(size > most, jnp.sqrt(most / size), 1) * extra
