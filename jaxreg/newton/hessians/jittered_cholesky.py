"""Solve a stack of Newton systems by Cholesky, although they may be singular or indefinite.

Each diagonal entry is raised by a tiny fraction of itself, the *jitter*. A column that depends on
earlier ones then has a pivot that is all jitter, in place of 0, and is called *flat*. A *pivot* is
the square of a diagonal entry of the factor, so it is the curvature that a column has left once
the earlier ones have adjusted. Its *growth* is the loss's part of the column's diagonal entry, over
its pivot. The largest growth among the columns that are not flat estimates the condition number.

The caller takes a short step as a sign that the fit is near its optimum, and a poor solve could
give that sign falsely. So each step comes with a *floor*: a relative error that the fit may have
however short the step is. The floor is eps times the largest growth, or more if the jitter has
shortened the step. A floor of NaN means that the solve has failed.

One factorization is nearly always enough. There are two reasons for another:

- It has failed. The next drops any negative curvature of the penalty, or has more jitter.
- A pivot is so small that it may be all jitter. The next has more, to see if that pivot grows too.

These are turns of one loop, so that a compiled program holds the factorization only once.
`matrices.py` is the only caller.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreg.linalg.arrays import Array, any_in_row, epsilon, largest, namespace, ratio
from jaxreg.linalg.cholesky import Factors, SharedFactors
from jaxreg.linalg.loops import repeat
from jaxreg.newton.hessians.protocol import NewtonSystem, Step
from jaxreg.newton.problem import ScaledProblem

# A function that factors, given the matrices, their diagonals, the free entries and the jitter.
Factorize = Callable[[Array, Array, Array, Array], Factors | SharedFactors]

# The first jitter must outweigh two kinds of rounding error: those in the sums that formed the
# matrix, and those of the factorization, which grow with the number of entries.
_JITTER_FOR_SUMS = 20
_JITTER_PER_ENTRY = 2

# A fit's factorization may fail this many times, and each raise multiplies its jitter by this
# much. More jitter is more sure to succeed, but spoils the step. The values are tuning choices.
_MAX_FAILURES = 4
_JITTER_RAISE = 100

# A flat direction gathers the jitter of all its columns in the pivot of the last. If that column
# has a small part in it, as a rare level of a factor does, the pivot can pass for a true one. So a
# pivot with more than this growth is tested.
_SUSPICIOUS_GROWTH = 1e8

# In that test, a pivot that is multiplied by more than this was little but jitter.
_FLAT_PIVOT_RATIO = 2

# The pivot of a flat direction seldom gathers the jitter of more columns than this.
_GATHERED_COLUMNS = 10

# Along a flat direction, a right side within this multiple of its rounding error counts as 0.
_NOISE_MULTIPLE = 10

# Where theta is near 0, a step is measured against this power of eps, much as in `error_scale`.
_LEAST_SCALE_POWER = 0.25


class _Attempt(NamedTuple):
    """The result of one factorization and solve. Each array has a row for each fit."""

    step: Step
    retry: Array  # whether the fit needs another
    failures: Array  # how many of its factorizations have failed
    testing: Array  # whether its jitter is raised in order to test suspicious pivots
    pivots: Array  # from before that raise


def solve(
    problem: ScaledProblem,
    factorize: Factorize,
    matrices: Array,
    loss_diagonal: Array,
    penalty_diagonal: Array,
    system: NewtonSystem,
) -> Step:
    """Solve each fit's system, whose diagonal is loss_diagonal + penalty_diagonal.

    `matrices` gives the entries off the diagonal. It has shape (fits or 1, entries, entries).
    """
    xp = namespace(*system)
    free = system.free
    rhs = system.rhs
    traits = problem.penalty.traits
    # `problem.eps` is the rounding of a product with X, and `epsilon(rhs)` that of Cholesky.
    first_jitter = _JITTER_FOR_SUMS * problem.eps + _JITTER_PER_ENTRY * free.shape[1] * epsilon(rhs)

    def attempt(last: _Attempt) -> _Attempt:
        """Factor and solve once, and judge the result by its pivots."""
        # After a failure, a penalty that curves downwards is taken to be linear. If the penalty is
        # not convex, that is the likely cure, so its first failure does not raise the jitter.
        penalty_part = xp.where(last.failures > 0, penalty_diagonal.clip(0), penalty_diagonal)
        diagonal = loss_diagonal + penalty_part
        excused_failures = 0 if traits.convex else 1
        raises = (last.failures - excused_failures).clip(0) + last.testing
        jitter = first_jitter * _JITTER_RAISE**raises

        factors = factorize(matrices, diagonal, free, jitter)
        grew_with_jitter = last.testing & (factors.pivots > _FLAT_PIVOT_RATIO * last.pivots)
        factors = factors._replace(flat=factors.flat | grew_with_jitter)
        direction = factors.solve(rhs, _NOISE_MULTIPLE * system.noise)

        growths = xp.where(free & ~factors.flat, loss_diagonal / factors.pivots, 0)
        growth = growths.max(1, keepdims=True)
        failed = xp.isnan(growth)
        singular = any_in_row(factors.flat & free)
        suspicious = (growth > _SUSPICIOUS_GROWTH) & ~last.testing

        # A ridge gives up on a nearly singular system, and so needs no test. Its driver then turns
        # to the whitened Hessian, which can tell a small eigenvalue from 0.
        gives_up = (singular | suspicious) & traits.ridge
        suspicious &= not traits.ridge
        floor = xp.where(gives_up, np.nan, problem.eps * growth)

        # The jitter can outweigh an elastic net's L2 term, and then a short step does not mean a
        # small error. The host can see when there is no L2 term, and skips this.
        if traits.elastic and not traits.ridge and (xp is not np or penalty_diagonal.any()):
            size = _relative_step_size(problem, system.theta, direction, jitter)
            shortfall = _shortfall(factors, jitter * diagonal, penalty_diagonal * free)
            floor = xp.maximum(floor, size * shortfall)

        has_tries_left = last.failures + 1 < _MAX_FAILURES
        return _Attempt(
            step=Step(direction=direction, floor=floor, singular=singular),
            retry=(failed & has_tries_left) | suspicious,
            failures=last.failures + failed,
            testing=last.testing | suspicious,
            pivots=xp.where(last.testing, last.pivots, factors.pivots),
        )

    zero = xp.zeros_like(rhs[:, :1])
    zero_rows = xp.zeros_like(rhs)
    first = _Attempt(
        step=Step(direction=zero_rows, floor=zero, singular=zero > 0),
        retry=zero == 0,
        failures=zero,
        testing=zero > 0,
        pivots=zero_rows,
    )
    return repeat(lambda last: last.retry, attempt, first).step


def _relative_step_size(
    problem: ScaledProblem, theta: Array, direction: Array, jitter: Array
) -> Array:
    """Return the size of each step relative to theta, but no less than rounding would make it."""
    scale = largest(theta) + problem.eps**_LEAST_SCALE_POWER * problem.unit
    size = ratio(largest(direction), scale)

    # The gradient is a mean over the rows, so its rounding is about eps / sqrt(rows). Along a flat
    # direction the curvature is the jitter, so rounding alone makes steps of their ratio.
    size_from_rounding = problem.eps / (jitter * problem.rows**0.5)
    return namespace(size, jitter).maximum(size, size_from_rounding)


def _shortfall(factors: Factors | SharedFactors, added: Array, l2_curvature: Array) -> Array:
    """Return how many times too short the jitter makes each fit's step, or 0 if it does not.

    Along a direction that the loss does not see, an elastic net's L2 term decides the optimum. If
    the jitter has `added` more curvature than that term has, the step covers only part of the way.
    """
    xp = namespace(added, l2_curvature)
    true_curvature = xp.maximum(l2_curvature, factors.pivots - _GATHERED_COLUMNS * added)
    outweighed = (l2_curvature > 0) & (true_curvature < added)
    # `ratio` gives 0 where its divisor is 0, which leaves out the entries that are not outweighed.
    return largest(ratio(added, true_curvature * outweighed))
