"""The order in which a path's lams are solved, and where each starts: among its neighbours."""

from typing import NamedTuple

import numpy as np

from jaxreg.linalg.arrays import Array, any_in_row, namespace
from jaxreg.newton.problem import ScaledProblem

# Weights that add up to more than this in size would magnify the errors of the answers too much.
# Repeated, zero or wildly uneven lams give such weights.
_MOST_MAGNIFIED = 100
_REFINEMENT = 4  # each level of a segment has lams so many times closer than the last
LAM_STEP = 0.9  # the least ratio of one lam to the last, on the path that defines a concave answer


class Neighbours(NamedTuple):
    """For each lam of a batch, the ranks of the lams that it starts from."""

    ranks: Array
    used: Array  # the others are padding
    nearest: Array  # marks the one to use alone if the rest cannot be trusted


def lam_max(problem: ScaledProblem, at_rest: Array) -> Array:
    """The least lam at which no penalized coefficient would leave this point."""
    gradient = problem.loss.evaluate(at_rest[None]).gradient[0]
    critical = problem.penalty.critical_lams(at_rest, gradient)
    return namespace(critical).where(problem.penalty.kink > 0, critical, 0).max()


def schedule(segments: list[np.ndarray], width: int, stride: int) -> list[np.ndarray]:
    """Batches of ranks. A segment has a coarse grid, a stride apart, and then ever finer ones."""
    batches: list[np.ndarray] = []
    for segment in segments:
        back, apart, left = segment[-1] - segment, stride, np.ones(len(segment), bool)
        while left.any():
            level = left & ((back % apart == 0) | (segment == 0))
            if level.any():
                batches += np.array_split(segment[level], -(-level.sum() // width))
            left, apart = left & ~level, max(apart // _REFINEMENT, 1)
    return batches


def neighbours(problem: ScaledProblem, known: np.ndarray, batch: np.ndarray) -> Neighbours:
    """Among the `known` ranks. Past the last of those, only a straight line is trusted."""
    traits = problem.penalty.traits
    # A path with kinks is no better known from more. Some starts must be answers themselves.
    order = 1 if traits.known_by_prox or not traits.convex else 2 if traits.kinked else 8
    above = known.searchsorted(batch)[:, None]
    count = np.minimum(np.where(above < len(known), order, min(order, 2)), len(known))
    places = np.clip(above - (count + 1) // 2, 0, len(known) - count) + np.arange(order)
    return Neighbours(
        ranks=np.append(known, 0).take(places, mode="clip"),
        used=np.arange(order) < count,
        nearest=(places == (above - 1).clip(0)) & (count > 0),
    )


def warm_start(
    problem: ScaledProblem, near: Neighbours, lams: Array, theta: Array, sound: Array
) -> Array:
    """Lagrange's polynomial through the neighbours, which have these lams and answers.

    If one is not `sound`, the start is the null model.
    """
    xp, traits = namespace(theta), problem.penalty.traits
    at, wanted = lams, problem.lam
    if not (problem.family.quadratic and traits.selects):  # a lasso is piecewise linear in lam
        at, wanted = xp.log(at), xp.log(wanted)
    others = near.used[:, None] & ~np.eye(at.shape[1], dtype=bool)
    factors = (wanted - at)[:, None] / (at[..., None] - at[:, None])
    weights = xp.where(near.used, xp.where(others, factors, 1).prod(-1), 0)
    weights = xp.where(abs(weights).sum(1, keepdims=True) <= _MOST_MAGNIFIED, weights, near.nearest)
    theta = xp.where(near.used[..., None], theta, 0)
    guess = (weights[..., None] * theta).sum(1)
    if traits.selects:  # a coefficient takes no sign that its neighbours lack
        guess *= (guess[:, None] * theta > 0).any(1) | (problem.penalty.kink == 0)
    usable = any_in_row(near.used) & ~any_in_row(near.used & ~sound)
    return xp.where(usable, guess, problem.null)
