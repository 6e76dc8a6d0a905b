"""Anderson acceleration (Walker and Ni, 2011).

From its last few steps, each fit learns how its own curvature differs from a shared Hessian's.
"""

from typing import NamedTuple

from jaxreg.linalg.arrays import Array, any_in_row, dot, namespace, ratio

_DEPTH = 4
_REACH = 4  # the longest correction, in plain steps
_INDEPENDENT = 1e-6  # a change with less than this share of its square outside the others is noise


class Memory(NamedTuple):
    step: Array  # the last, or 0 if there is none
    end: Array  # where it led
    changes: Array  # (fits, depth, entries) in the step, orthonormal in each fit
    moves: Array  # the change in its end that went with each

    @classmethod
    def empty(cls, theta: Array) -> "Memory":
        xp, (fits, size) = namespace(theta), theta.shape
        none, pairs = xp.zeros_like(theta), xp.zeros((fits, _DEPTH, size), theta.dtype)
        return cls(step=none, end=none, changes=pairs, moves=pairs)

    @property
    def has_learnt(self) -> Array:
        return any_in_row(self.changes.reshape(len(self.step), -1) != 0)

    def after(self, theta: Array, step: Array) -> "Memory":
        xp, changes, moves = namespace(theta), self.changes[:, 1:], self.moves[:, 1:]
        change = (step - self.step) * self.step.any(1, keepdims=True)
        shares, whole = dot(changes, change[:, None]), dot(change, change)
        change, move = change - (shares * changes).sum(1), theta + step - self.end
        size = dot(change, change)
        scale = ratio(1.0, size * (size > _INDEPENDENT * whole)) ** 0.5
        return Memory(
            step=step,
            end=theta + step,
            changes=xp.concatenate([changes, (scale * change)[:, None]], 1),
            moves=xp.concatenate([moves, (scale * (move - (shares * moves).sum(1)))[:, None]], 1),
        )

    def correction(self) -> Array:
        """What to add to the last step, so that the next one vanishes if it changes as before."""
        extra = -(dot(self.changes, self.step[:, None]) * self.moves).sum(1)
        excess = ratio(dot(extra, extra), _REACH**2 * dot(self.step, self.step))
        return extra * excess.clip(1) ** -0.5
