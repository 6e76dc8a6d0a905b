"""Anderson acceleration (Walker and Ni, 2011).

From its last few steps, each lane learns how its own curvature differs from the shared Hessian.
"""

import numpy as np

from jaxreg.linalg.cg import row_dots

_DEPTH = 4
_REACH = 4  # the longest correction, in plain steps
_INDEPENDENT = 1e-6  # a change with less than this share of its square outside the others is noise


class Anderson:
    def __init__(self) -> None:
        self._last: tuple[np.ndarray, np.ndarray] | None = None  # the step, and where it ended
        # Changes in the step, orthonormal in each lane, and the change in its end with each.
        self._pairs: list[tuple[np.ndarray, np.ndarray]] = []

    def select(self, chosen: np.ndarray) -> None:
        self._last = self._last and (self._last[0][chosen], self._last[1][chosen])
        self._pairs = [(change[chosen], move[chosen]) for change, move in self._pairs]

    def correction(self, theta: np.ndarray, step: np.ndarray) -> np.ndarray | None:
        """What to add to the step, so that the next one vanishes if it changes as before."""
        last, self._last = self._last, (step, theta + step)
        if last is None:
            return None
        change, move = step - last[0], self._last[1] - last[1]
        whole, self._pairs = row_dots(change, change), self._pairs[1 - _DEPTH :]
        for known_change, known_move in self._pairs:
            share = row_dots(known_change, change)[:, None]
            change, move = change - share * known_change, move - share * known_move
        size = row_dots(change, change)
        scale = np.where(size > _INDEPENDENT * whole, size**-0.5, 0)[:, None]
        self._pairs.append((scale * change, scale * move))
        extra = np.zeros(step.shape)
        for change, move in self._pairs:
            extra -= row_dots(change, step)[:, None] * move
        excess = row_dots(extra, extra) / (_REACH**2 * row_dots(step, step))
        return extra * np.fmax(excess, 1)[:, None] ** -0.5
