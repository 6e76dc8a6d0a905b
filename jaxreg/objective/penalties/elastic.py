"""The elastic net with bounds, laid over the coefficients of one problem."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import jax
import numpy as np

from jaxreg.linalg.arrays import Array, absolute, namespace
from jaxreg.objective.penalties.traits import Curvature, Traits

# One number, or a column with one for each row of theta.
Lam = Array | float


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PenaltyTerm:
    """lam sum_j (l1_j |theta_j| + l2_j theta_j^2 / 2), with theta between two bounds.

    Coefficients lie on the last axis. An absent part is None, so that it costs nothing and its
    absence is known when a program is compiled. Other penalties are subclasses.
    """

    l2: Array
    l1: Array | None = None
    bounds: tuple[Array, Array] | None = None  # lower, upper

    @cached_property
    def traits(self) -> Traits:
        selects, bounded = self.l1 is not None, self.bounds is not None
        return Traits("elastic net", selects=selects, bounded=bounded, elastic=True)

    @property
    def size(self) -> int:
        return len(self.l2)

    @property
    def kink(self) -> Array:
        """The slope on either side of each coefficient's 0, for lam = 1."""
        return 0 * self.l2 if self.l1 is None else self.l1

    @property
    def penalized(self) -> Array:
        """The coefficients on which lam has any effect."""
        return self.l2 + self.kink > 0

    def valid(self) -> Array:
        ok = (self.l2 >= 0) & (self.l2 < np.inf) & (self.kink >= 0) & (self.kink < np.inf)
        if self.bounds is not None:
            lower, upper = self.bounds
            ok &= (lower <= upper) & (lower < np.inf) & (upper > -np.inf)
        return namespace(ok).all(ok)

    # The ten questions that Newton's method asks.

    def value(self, theta: Array, lam: Lam) -> Array:
        total = self.l2 * theta * theta / 2
        if self.l1 is not None:
            # theta * sign(theta) has derivative 0 at 0, where abs has 1.
            total += self.l1 * theta * namespace(theta).sign(theta)
        return (lam * total).sum(-1)

    def change(self, theta: Array, step: Array, lam: Lam) -> Array:
        """value(theta + step) - value(theta), with no digits lost when the step is tiny."""
        xp, total = namespace(theta, step), self.l2 * step * (theta + step / 2)
        if self.l1 is not None:
            end = theta + step
            total += self.l1 * xp.where(
                theta * end > 0, xp.sign(end) * step, absolute(end) - absolute(theta)
            )
        return (lam * total).sum(-1)

    def gradient(self, theta: Array, lam: Lam) -> Array:
        """That of `value`, with sign(0) = 0."""
        if self.l1 is None:
            return lam * self.l2 * theta
        return lam * (self.l2 * theta + self.l1 * namespace(theta).sign(theta))

    def curvature(self, theta: Array, gradient: Array, lam: Lam) -> Curvature:
        return Curvature.of_diagonal(lam * self.l2)

    def clip(self, theta: Array) -> Array:
        """The nearest point within the bounds."""
        return theta if self.bounds is None else namespace(theta, self.l2).clip(theta, *self.bounds)

    def prox(self, theta: Array, lam: Lam) -> Array:
        """The proximal step for the kinks and bounds. `lam` includes the step length."""
        if self.l1 is not None:
            theta = theta - namespace(theta, lam).clip(theta, -lam * self.l1, lam * self.l1)
        return self.clip(theta)

    def violation(self, theta: Array, gradient: Array, lam: Lam) -> Array:
        """That of the KKT conditions, given the loss's gradient: the least subgradient of J."""
        xp, slope = namespace(theta, gradient), gradient + self.gradient(theta, lam)
        if self.l1 is not None:
            slack = lam * self.l1 * (theta == 0)
            slope -= xp.minimum(xp.maximum(slope, -slack), slack)
        if self.bounds is not None:
            slope *= xp.where(slope > 0, theta > self.bounds[0], theta < self.bounds[1])
        return slope

    def active(self, theta: Array, lam: Lam) -> Array:
        """The coefficients that can move either way, being at no kink and no bound."""
        free = (theta != 0) | (self.l1 is None or lam * self.l1 == 0)
        if self.bounds is not None:
            free &= (theta > self.bounds[0]) & (theta < self.bounds[1])
        return free

    def breakpoints(self, theta: Array, step: Array, lam: Lam) -> tuple[Array, Array]:
        """The share of the step at which each coefficient meets a kink or bound, and its value."""
        xp = namespace(theta, step)
        stop = xp.where(step > 0, np.inf, -np.inf).astype(step.dtype)
        if self.l1 is not None:
            stop = xp.where((theta * step < 0) & (lam * self.l1 > 0), 0, stop)
        stop = self.clip(stop)
        return xp.where(step != 0, (stop - theta) / xp.where(step != 0, step, 1), np.inf), stop

    def critical_lams(self, theta: Array, gradient: Array) -> Array:
        """For each coefficient at rest at theta, the lam below which the loss would move it."""
        xp, size = namespace(theta, gradient), absolute(gradient)
        if self.bounds is not None:
            size *= xp.where(gradient > 0, theta > self.bounds[0], theta < self.bounds[1])
        return size / (self.kink + np.finfo(size.dtype).tiny)

    # Its parts, and the same penalty on other coefficients.

    def split(self) -> tuple["PenaltyTerm", "PenaltyTerm"]:
        """A smooth part, and the kinks and bounds that `prox` deals with."""
        return PenaltyTerm(self.l2), replace(self, l2=0 * self.l2)

    def prox_metric(self, diagonal: Array) -> Array:
        """The nearest diagonal above this one whose inverse `prox` can take as step lengths."""
        return diagonal

    def convexified(self, theta: Array, lam: Lam, wanted: Array) -> tuple[Self, Array | float]:
        """If `wanted`, a convex bound on it: a penalty, and a slope to add to the loss's."""
        return self, 0.0

    def _each(self, change: Callable[[Array], Array]) -> Self:
        return jax.tree.map(change, self)

    def take(self, index: Array) -> Self:
        return self._each(lambda part: namespace(part, index).asarray(part)[index])

    def with_intercept(self) -> Self:
        """With theta_0 in front, which has no penalty and no bound."""
        xp = namespace(self.l2)
        padded = self._each(lambda a: namespace(a).concatenate([np.zeros(1, a.dtype), a]))
        if padded.bounds is None:
            return padded
        first, (lower, upper) = np.arange(padded.size) == 0, padded.bounds
        bounds = xp.where(first, -np.inf, lower), xp.where(first, np.inf, upper)
        return replace(padded, bounds=bounds)

    def reweighted(self, scale: Array) -> Self:
        """The penalty of scale * theta, with the bounds still on theta."""
        l1 = None if self.l1 is None else self.l1 * scale
        return replace(self, l2=self.l2 * scale**2, l1=l1)

    def for_solving(self, inv_scale: Array, classes: int) -> Self:
        """For one class after another, each with an intercept, in units of `inv_scale`."""
        xp, scaled = namespace(inv_scale, self.l2), self.with_intercept().reweighted(inv_scale)
        if scaled.bounds is not None:
            live = inv_scale > 0
            ends = (xp.where(live, end / xp.where(live, inv_scale, 1), 0) for end in scaled.bounds)
            scaled = replace(scaled, bounds=(next(ends), next(ends)))
        return scaled if classes == 1 else scaled._each(lambda a: namespace(a).tile(a, classes))


def unbounded(penalty: PenaltyTerm) -> Array:
    if penalty.bounds is None:
        return np.ones(penalty.size, bool)
    return (penalty.bounds[0] == -np.inf) & (penalty.bounds[1] == np.inf)


def least_norm(penalty: PenaltyTerm) -> PenaltyTerm:
    """A ridge to stand in at lam = 0, where it only says which of many optima is meant."""
    return PenaltyTerm(namespace(penalty.l2).where(penalty.l2.any(), penalty.l2, 1))


def stopped(penalty: PenaltyTerm, theta: Array, step: Array, lam: Lam) -> Array:
    """theta + step, with each coefficient stopped at the first kink or bound that it meets."""
    reach, stop = penalty.breakpoints(theta, step, lam)
    return namespace(reach).where(reach <= 1, stop, theta + step)
