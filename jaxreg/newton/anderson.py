"""Anderson acceleration (Walker and Ni, 2011), for fits that step by an inexact Hessian.

With a shared Hessian (`sharing.py`), Newton's method is a fixed-point iteration
theta <- theta + step(theta) that converges only linearly. Anderson's method speeds it up with
what the last few iterations have shown.

Call theta + step the *end* of a step. From one iteration to the next the step changes by some
vector, and so does its end. Let S and E hold the last few such changes as their columns. If the
step is linear in theta, as it nearly is close to the optimum, then moving the end by -E c goes with
changing the step by -S c. The step is 0 at the optimum, so the method takes

    c = argmin |step - S c|,    and the accelerated step is    step - E c.

Gram-Schmidt keeps the columns of S orthonormal, and E undergoes the same operations. The least
squares problem is then solved by c = S' step.

`iteration.py` keeps one `AndersonHistory` for the batch, and `sharing.py` empties it whenever the
Hessian is rebuilt.
"""

from typing import NamedTuple

from jaxreg.linalg.arrays import Array, any_in_row, dot, namespace, ratio

# The number of changes that are remembered. More of them span more directions, but old ones
# describe a curvature that the fit has left behind. The exact value is a tuning choice.
_DEPTH = 4

# A correction is at most this many times as long as the plain step, since it extrapolates from a
# linear model that holds only nearby. The exact value is a tuning choice.
_MAX_CORRECTION_RATIO = 4

# A change is dropped if less than this fraction of its squared length lies outside the span of the
# earlier ones. To normalize so small a remainder would magnify its noise a thousand times.
_MIN_INDEPENDENT_FRACTION = 1e-6


class AndersonHistory(NamedTuple):
    """Each fit's last plain step, and the recent changes in that step and in its end.

    The changes have shape (fits, depth, entries), oldest first. An unused place holds zeros.
    """

    last_step: Array  # 0 if there has been none
    last_end: Array
    step_changes: Array  # S, orthonormal within each fit
    end_changes: Array  # E

    @classmethod
    def empty(cls, theta: Array) -> "AndersonHistory":
        """Return a history with nothing in it, for fits of theta's shape."""
        xp = namespace(theta)
        fits, size = theta.shape
        zeros = xp.zeros_like(theta)
        no_changes = xp.zeros((fits, _DEPTH, size), theta.dtype)
        return cls(last_step=zeros, last_end=zeros, step_changes=no_changes, end_changes=no_changes)

    @property
    def has_changes(self) -> Array:
        """Mark the fits that have recorded a change, and so have a correction."""
        fits = len(self.last_step)
        return any_in_row(self.step_changes.reshape(fits, -1) != 0)

    def updated(self, theta: Array, step: Array) -> "AndersonHistory":
        """Return the history with the plain step from theta added, and the oldest change gone."""
        xp = namespace(theta)
        kept_step_changes = self.step_changes[:, 1:]
        kept_end_changes = self.end_changes[:, 1:]

        has_last_step = self.last_step.any(1, keepdims=True)
        step_change = (step - self.last_step) * has_last_step
        end_change = theta + step - self.last_end

        # Gram-Schmidt removes the part of the new change that the kept ones already span.
        square_before = dot(step_change, step_change)
        overlaps = dot(kept_step_changes, step_change[:, None])
        step_change = step_change - (overlaps * kept_step_changes).sum(1)
        end_change = end_change - (overlaps * kept_end_changes).sum(1)

        # The remainder is scaled to length 1, or to 0 if it is too small to trust.
        square_after = dot(step_change, step_change)
        independent = square_after > _MIN_INDEPENDENT_FRACTION * square_before
        scale = ratio(1.0, square_after * independent) ** 0.5
        step_change = scale * step_change
        end_change = scale * end_change

        return AndersonHistory(
            last_step=step,
            last_end=theta + step,
            step_changes=xp.concatenate([kept_step_changes, step_change[:, None]], 1),
            end_changes=xp.concatenate([kept_end_changes, end_change[:, None]], 1),
        )

    def correction(self) -> Array:
        """Return -E c, which is to be added to the last step, shortened if it is too long."""
        coefficients = dot(self.step_changes, self.last_step[:, None])
        correction = -(coefficients * self.end_changes).sum(1)

        max_square = _MAX_CORRECTION_RATIO**2 * dot(self.last_step, self.last_step)
        squared_excess = ratio(dot(correction, correction), max_square)
        return correction * squared_excess.clip(1) ** -0.5
