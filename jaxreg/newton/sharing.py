"""One Hessian for many fits and iterations: how far to trust it, and when to rebuild it.

To build and factor a Hessian costs about rows * entries^2 operations, and a gradient only
rows * entries. So in a problem of middling size the whole batch steps by one Hessian, which was
built at one fit's theta and is kept for as long as it serves. This is the chord method. The
gradients are exact, so each fit still converges to its own optimum, but only linearly.

That raises three questions for `iteration.py`:

- When is a new Hessian worth its price? `is_too_slow` answers for each fit.
- Where is it built? `refresh` picks one of the fits that have asked.
- Does a short step still mean a small error? Not if the Hessian is too steep for the fit.
  `Shared.staleness` estimates by how much.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from jaxreg.linalg.arrays import Array, absolute, largest, namespace, ratio
from jaxreg.linalg.batching import closure_chunked_under_vmap
from jaxreg.linalg.loops import choose, when
from jaxreg.newton.anderson import AndersonHistory
from jaxreg.newton.hessians.protocol import Hessian
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point

# A function that makes one of the forms in `hessians/` at a point.
Build = Callable[[ScaledProblem, Point], Hessian]

# Coefficients that have moved by less than this, in units of `problem.unit`, leave the Hessian
# much as it was.
_SMALL_DRIFT = 0.01

# A coefficient that no penalty restrains may be separating some rows. Their curvature decays
# exponentially, and is taken to fall by a factor of e each time that it moves this far.
_DECAY_DRIFT = 0.1

# About how many iterations a fit still needs after it gets a new Hessian.
_ITERATIONS_AFTER_REFRESH = 3


class Shared(NamedTuple):
    """A shared Hessian, with the theta, lam and damping of the fit at which it was built."""

    hessian: Hessian
    theta: Array
    lam: Array
    damping: Array

    @classmethod
    def of(cls, problem: ScaledProblem, point: Point, build: Build) -> "Shared":
        """Build the Hessian at the point of a single fit, in one pass over the rows."""
        hessians = problem.loss.evaluate(point.theta, point.damping).hessians
        hessian = build(problem, point._replace(hessians=hessians))
        return cls(hessian=hessian, theta=point.theta, lam=problem.lam, damping=point.damping)

    def staleness(self, problem: ScaledProblem, theta: Array) -> Array:
        """Estimate how many times too steep this Hessian may be at each fit's theta.

        The estimate is cautious and at least 1. The fit's steps may be too short by this factor,
        so the stopping rule multiplies their size by it.
        """
        xp = namespace(theta)
        drift = absolute(theta - self.theta) / problem.unit

        # Curvature falls fastest where rows are nearly separated. If the penalty is what holds
        # them back, it falls in proportion to lam. But it cannot fall far unless theta has moved.
        by_lam = ratio(self.lam, problem.lam).clip(1)
        by_drift = 1 + (largest(drift) / _SMALL_DRIFT) ** 2
        return xp.minimum(by_lam, by_drift) * self._unrestrained_decay(problem, theta, drift)

    def _unrestrained_decay(self, problem: ScaledProblem, theta: Array, drift: Array) -> Array:
        """Estimate the factor by which curvature has fallen where no penalty limits its fall."""
        xp = namespace(theta)
        nonzero_slope = problem.is_slope & (theta != 0)
        unrestrained = nonzero_slope & (problem.penalty.gradient(theta, problem.lam) == 0)

        max_exponent = -math.log(problem.eps)  # so that the factor is at most 1 / eps
        decay = xp.exp((drift / _DECAY_DRIFT).clip(max=max_exponent))
        if problem.bulk is None:
            return largest(xp.where(unrestrained, decay, 1))

        # The outliers of a heavy-tailed column can lose their curvature under any penalty. But the
        # column keeps the curvature of its typical values, which limits the fall.
        with_spread = problem.with_spread(self.hessian.diagonal)
        spread = with_spread.effects(xp.ones_like(theta))
        outlier_decay = xp.minimum(decay, (spread / problem.bulk) ** 2)
        return largest(xp.where(unrestrained, decay, outlier_decay))


class SharingState(NamedTuple):
    """How each fit of a batch stands with the shared Hessian."""

    wants_refresh: Array  # whether the fit asks for a new Hessian
    built_here: Array  # whether the present one was built at this fit's current theta
    anderson: AndersonHistory  # of the steps taken with the present one


def refresh(
    problem: ScaledProblem,
    point: Point,
    state: SharingState,
    shared: Shared | None,
    build: Build,
    at_once: int | None,
) -> tuple[SharingState, Shared]:
    """Rebuild the shared Hessian if a fit asks for that, or if there is none yet.

    It is built at the middle one of the fits that ask. A batch is usually in order of lam, so that
    fit is the nearest to the others. Under `vmap`, at most `at_once` Hessians are built at a time,
    to bound the memory, and a turn in which no fit asks is skipped.
    """
    # A fit keeps the Hessian that was built for it until it has moved. Otherwise two fits could
    # take it from each other for ever, with neither moving. A family that needs damping is exempt.
    may_replace = problem.family.needs_damping | ~state.built_here.any()
    asking = state.wants_refresh & may_replace
    any_asking = namespace(asking).any(asking)

    rank = asking.cumsum()[:, None]
    middle_rank = (rank[-1] + 1) // 2
    is_middle = asking & (rank == middle_rank)

    def rebuilt() -> Shared:
        fit = is_middle.argmax(0)
        at_fit = Point(
            theta=point.theta[fit],
            cost=point.cost[fit],
            gradient=point.gradient[fit],
            damping=point.damping[fit],
        )
        return Shared.of(problem.select(fit), at_fit, build)

    def rebuilt_if_needed() -> Shared:
        if shared is None:
            return rebuilt()
        return when(any_asking, rebuilt, shared)

    # What Anderson's method has learned is true only of the old Hessian.
    restarted = state._replace(built_here=is_middle, anderson=AndersonHistory.empty(point.theta))
    state = choose(any_asking, restarted, state)
    return state, closure_chunked_under_vmap(rebuilt_if_needed, at_once)


def is_too_slow(residual: Array, previous_residual: Array, goal: Array, price: float) -> Array:
    """Mark the fits that would reach their goal sooner with a new Hessian.

    At its present linear rate, a fit needs log(goal / residual) / log(rate) more iterations. A new
    Hessian costs as much as `price` iterations, and a few more are needed after it.
    """
    xp = namespace(residual)
    log_rate = xp.log(xp.minimum(residual / previous_residual, 1))
    iterations_with_refresh = price + _ITERATIONS_AFTER_REFRESH

    # Both sides are multiplied by log_rate, which may be 0. It is never positive, hence the "<".
    return xp.log(goal / residual) < iterations_with_refresh * log_rate
