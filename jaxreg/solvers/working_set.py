"""L1 with many columns: each step moves a set of fixed capacity, and is checked against all.

The set holds the support and the coefficients nearest to entering it, as in Massias, Gramfort and
Salmon, "Celer" (2018).
"""

import jax
import jax.numpy as jnp

from jaxreg.linalg.arrays import Array
from jaxreg.solvers.scaled import ScaledProblem, largest
from jaxreg.solvers.subproblem import Point

# Below the first, a matrix costs little beside a pass. Above the second, it costs too much.
_LEAST, _MOST = 128, 1024
# A support above this share of the capacity leaves too little room for others to enter.
_CROWDED = 0.8
# Until the set's own violations fall to this share of all, its support may still shrink.
_SETTLED = 0.1


def is_narrow(m: int, n: int) -> bool:
    """Whether an L1 fit can afford a matrix of all its columns."""
    return n <= max(min(m, _MOST), _LEAST)


def capacity(problem: ScaledProblem) -> int:
    """How many coefficients one step may move: twice the most that a lasso selects."""
    (m, n), size, classes = problem.shape, problem.penalty.size, problem.family.n_outputs
    if not problem.penalty.selects or (is_narrow(m, n) and size <= 4 * _MOST):
        return size
    wanted = min(max(2 * m * max(classes - 1, 1), _LEAST), _MOST)
    return size if size <= 1.5 * wanted else wanted


def _active(problem: ScaledProblem, theta: Array, lam: Array) -> Array:
    return problem.penalty.active(theta, lam) & problem.live


def _needed(problem: ScaledProblem, point: Point, lam: Array) -> Array:
    return _active(problem, point.x, lam) | (problem.penalty.violation(*point, lam) != 0)


def select(
    problem: ScaledProblem, point: Point, lam: Array, running: Array, anchor: Array, count: int
) -> Array:
    """First what the anchor needs, then what other lanes need, then what comes nearest to it."""
    nearness = 1 - 1 / (1 + jnp.nan_to_num(problem.penalty.critical_lams(*point) / lam))
    needed = _needed(problem, point, lam)
    rank = jnp.where(_active(problem, point.x, lam), 3, needed + nearness)
    priority = jnp.where(needed[anchor], 4 + rank[anchor], (rank * running).max(0))
    return jnp.sort(jax.lax.top_k(priority.astype(jnp.float32), count)[1])


def missed(problem: ScaledProblem, point: Point, lam: Array, index: Array) -> Array:
    """For each lane, whether a coefficient outside the set is free to move, or wants to."""
    return jnp.asarray(_needed(problem, point, lam)).at[:, index].set(False).any(-1, keepdims=True)


def is_crowded(problem: ScaledProblem, point: Point, lam: Array, index: Array) -> Array:
    """Whether the support has outgrown the set, or fills it with little left to gain there."""
    support = _active(problem, point.x, lam).sum(-1, keepdims=True)
    violation = problem.penalty.violation(*point, lam)
    settled = largest(violation[:, index]) < _SETTLED * largest(violation)
    return support >= jnp.where(settled, _CROWDED * len(index), len(index))
