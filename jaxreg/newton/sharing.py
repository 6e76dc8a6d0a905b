"""One Hessian for many fits and iterations: how far it can be trusted, and when to refresh it."""

import math
from collections.abc import Callable
from typing import NamedTuple

from jaxreg.linalg.arrays import Array, absolute, largest, namespace, ratio
from jaxreg.linalg.batching import closure_in_turns
from jaxreg.linalg.loops import choose, when
from jaxreg.newton.anderson import Memory
from jaxreg.newton.hessians.protocol import Hessian
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point

Build = Callable[[ScaledProblem, Point], Hessian]

# Standardized coefficients that have moved less than this leave the Hessian much as it was.
_SMALL_DRIFT = 0.01
# One that no penalty holds may be separating rows, whose curvature falls by 1 / e in such a move.
_FADING_DRIFT = 0.1
_FRESH_ITERATIONS = 3  # what a fit still needs after a new Hessian


class Shared(NamedTuple):
    """A Hessian, and the fit at which it was built."""

    hessian: Hessian
    theta: Array
    lam: Array
    damping: Array

    @classmethod
    def of(cls, problem: ScaledProblem, point: Point, build: Build) -> "Shared":
        """At the point of a single fit."""
        hessians = problem.loss.evaluate(point.theta, point.damping).hessians
        hessian = build(problem, point._replace(hessians=hessians))
        return cls(hessian=hessian, theta=point.theta, lam=problem.lam, damping=point.damping)

    def staleness(self, problem: ScaledProblem, theta: Array) -> Array:
        """How many times too steep the loss's Hessian may be at each fit.

        Curvature fades fastest where rows are nearly separated, and there in proportion to lam.
        """
        xp, drift = namespace(theta), absolute(theta - self.theta) / problem.unit
        by_lam = ratio(self.lam, problem.lam).clip(1)
        unheld = (
            problem.is_slope & (theta != 0) & (problem.penalty.gradient(theta, problem.lam) == 0)
        )
        fading = xp.exp((drift / _FADING_DRIFT).clip(max=-math.log(problem.eps)))
        if problem.bulk is None:
            fading = largest(xp.where(unheld, fading, 1))
        else:  # No penalty holds a column's wild rows, but its typical values keep their share.
            spread = problem.under_curvature(self.hessian.diagonal).effects(xp.ones_like(theta))
            of_wild_rows = xp.minimum(fading, (spread / problem.bulk) ** 2)
            fading = largest(xp.where(unheld, fading, of_wild_rows))
        return xp.minimum(by_lam, 1 + (largest(drift) / _SMALL_DRIFT) ** 2) * fading


class Use(NamedTuple):
    """Each fit's part in the sharing."""

    wants: Array  # a new Hessian
    owns: Array  # the present one was built at its theta
    memory: Memory


def refreshed(
    problem: ScaledProblem,
    point: Point,
    use: Use,
    shared: Shared | None,
    build: Build,
    at_once: int | None,
) -> tuple[Use, Shared]:
    """The next Hessian is built at the middle one of the fits that want it.

    A `vmap` builds so many `at_once`, and skips each turn in which no fit wants one.
    """
    # A fit keeps its own Hessian until it has moved: two that took turns might never do so.
    wants = use.wants & (problem.family.needs_damping | ~use.owns.any())
    stale, rank = namespace(wants).any(wants), wants.cumsum()[:, None]
    middle = wants & (rank == (rank[-1] + 1) // 2)

    def rebuilt() -> Shared:
        fit = middle.argmax(0)
        own = Point(point.theta[fit], point.cost[fit], point.gradient[fit], point.damping[fit])
        return Shared.of(problem.select(fit), own, build)

    def current() -> Shared:
        return rebuilt() if shared is None else when(stale, rebuilt, shared)

    forgotten = use._replace(owns=middle, memory=Memory.empty(point.theta))
    return choose(stale, forgotten, use), closure_in_turns(current, at_once)


def too_slow(residual: Array, before: Array, goal: Array, price: float) -> Array:
    """Whether the iterations that remain at this rate would cost more than a new Hessian."""
    xp = namespace(residual)
    rate = xp.log(xp.minimum(residual / before, 1))
    return xp.log(goal / residual) < (price + _FRESH_ITERATIONS) * rate
