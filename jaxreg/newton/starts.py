"""The order in which the lams of a path are solved, and the warm start of each.

The usual path algorithm solves one lam at a time, from the largest down, and starts each at the
last answer. Here lams are solved in batches, so a lam cannot wait for its neighbour. Instead each
starts from a polynomial through the answers at the nearest lams that are known.

`schedule` puts a coarse grid first, and then ever finer ones, so that most lams have known answers
on both sides. The host uses it only for small problems. On others it goes down the path in runs of
consecutive lams, whose starts are extrapolated.

A lam's *rank* is its position on the path, with 0 for the largest. `schedule` and `neighbours` need
only ranks, so a compiled driver can plan the whole path before it knows the lams.
"""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from jaxreg.linalg.arrays import Array, any_in_row, namespace
from jaxreg.newton.problem import ScaledProblem

# Under a concave penalty the answer depends on the start. It is defined as the end of a path down
# from `lam_max`, on which each lam is at least this fraction of the last.
LAM_STEP = 0.9

# Each level of a schedule has its lams this many times closer together than the level before.
_REFINEMENT = 4

# A smooth path is interpolated through this many answers. More would be more accurate, but would
# magnify the answers' own errors. The exact value is a tuning choice.
_SMOOTH_POINTS = 8

# A straight line is all that is trusted across kinks in the path, or beyond the last known lam.
_LINE_POINTS = 2

# Interpolation weights whose magnitudes add up to more than this would magnify the errors of the
# answers too much. Repeated, zero or very uneven lams give such weights.
_MAX_WEIGHT_SUM = 100


class Neighbours(NamedTuple):
    """The known lams from which each lam of a batch starts. Each array is (fits, points)."""

    ranks: Array
    used: Array  # marks the true neighbours; the rest are padding
    nearest: Array  # marks the one to use alone if interpolation cannot be trusted


def lam_max(problem: ScaledProblem, at_rest: Array) -> Array:
    """Return the least lam at which no coefficient with a kink would move from `at_rest`.

    `at_rest` has shape (entries,). It is usually the null model.
    """
    gradient = problem.loss.evaluate(at_rest[None]).gradient[0]
    critical = problem.penalty.critical_lams(at_rest, gradient)
    has_kink = problem.penalty.kink > 0
    return namespace(critical).where(has_kink, critical, 0).max()


def schedule(segments: list[np.ndarray], width: int, stride: int) -> list[np.ndarray]:
    """Return batches of at most `width` ranks, in the order in which to solve them.

    Each segment is a run of ranks, and is finished before the next. Its first level has every
    `stride`-th rank, counted back from its last, and rank 0. Later levels fill in the gaps.
    """
    batches: list[np.ndarray] = []
    for segment in segments:
        distance_to_end = segment[-1] - segment
        remaining = np.ones(len(segment), bool)
        spacing = stride

        while remaining.any():
            on_grid = (distance_to_end % spacing == 0) | (segment == 0)
            level = segment[remaining & on_grid]
            if len(level):
                batch_count = (len(level) + width - 1) // width
                batches += np.array_split(level, batch_count)
            remaining &= ~on_grid
            spacing = max(spacing // _REFINEMENT, 1)
    return batches


def neighbours(problem: ScaledProblem, known: np.ndarray, batch: np.ndarray) -> Neighbours:
    """Choose the neighbours of each rank in `batch` among the `known` ranks, which are sorted."""
    points = _interpolation_points(problem)
    known_before = known.searchsorted(batch)[:, None]

    extrapolating = known_before == len(known)
    count = np.where(extrapolating, min(points, _LINE_POINTS), points)
    count = np.minimum(count, len(known))

    # The neighbours are a window of the known ranks, centred on the lam as far as the ends allow.
    window_start = np.clip(known_before - (count + 1) // 2, 0, len(known) - count)
    window = window_start + np.arange(points)

    last_before = (known_before - 1).clip(0)
    never_empty = np.append(known, 0)
    return Neighbours(
        ranks=never_empty.take(window, mode="clip"),
        used=np.arange(points) < count,
        nearest=(window == last_before) & (count > 0),
    )


def _interpolation_points(problem: ScaledProblem) -> int:
    """Return how many known answers a warm start should pass through."""
    traits = problem.penalty.traits
    if traits.known_by_prox or not traits.convex:
        # The start must be an answer itself: it may decide which local minimum is found, and
        # interpolation would not keep to kinks that only a prox knows.
        return 1
    if traits.kinked:
        return _LINE_POINTS
    return _SMOOTH_POINTS


def warm_start(
    problem: ScaledProblem, near: Neighbours, lams: Array, theta: Array, usable: Array
) -> Array:
    """Return each fit's start: Lagrange's polynomial through its neighbours, at `problem.lam`.

    The neighbours' `lams` have shape (fits, points), and their answers `theta` have shape
    (fits, points, entries). `usable` marks the answers that can be trusted. A fit starts at the
    null model if it has no neighbour, or has one that is not usable.
    """
    xp = namespace(theta)
    weights = _lagrange_weights(problem, near, lams, xp)

    theta = xp.where(near.used[..., None], theta, 0)  # The padding may hold anything.
    start = (weights[..., None] * theta).sum(1)
    if problem.penalty.traits.selects:
        # A coefficient stops at its kink, rather than take a sign that no neighbour has.
        sign_is_known = (start[:, None] * theta > 0).any(1)
        start *= sign_is_known | (problem.penalty.kink == 0)

    can_interpolate = any_in_row(near.used) & ~any_in_row(near.used & ~usable)
    return xp.where(can_interpolate, start, problem.null)


def _lagrange_weights(
    problem: ScaledProblem, near: Neighbours, lams: Array, xp: ModuleType
) -> Array:
    """Return the weight of each neighbour j, prod over k != j of (x - x_k) / (x_j - x_k)."""
    # The lasso's path for least squares is piecewise linear in lam. Others are smoother in log lam.
    nodes = lams
    x = problem.lam
    if not (problem.family.quadratic and problem.penalty.traits.selects):
        nodes = xp.log(nodes)
        x = xp.log(x)

    # These have the axes (fit, j, k).
    is_other = near.used[:, None] & ~np.eye(nodes.shape[1], dtype=bool)
    factors = (x - nodes)[:, None] / (nodes[..., None] - nodes[:, None])
    weights = xp.where(is_other, factors, 1).prod(-1)
    weights = xp.where(near.used, weights, 0)

    stable = abs(weights).sum(1, keepdims=True) <= _MAX_WEIGHT_SUM  # False for NaN too
    return xp.where(stable, weights, near.nearest)
