"""The regularization path of one target: its fits at many lams.

The lams are sorted from the largest down, and a lam's place in that order is its "rank". They are
solved in batches, whose fits share each product with X. A coarse grid of lams goes first, and the
lams between them follow. After the first batch, each fit starts from an interpolation of the
answers at its neighbouring lams (`newton/starts.py`). A wide lasso has no coarse grid, and takes
its lams in order. So does a penalty outside the elastic net family, one lam at a time.

The schedule does not depend on the lams' values, so NumPy plans it while the program is traced. All
batches are padded to one width, so that a single `scan` runs them and the solver is compiled once.

Everything here is in standardized coordinates. `routes.py` calls `solve_path`.
"""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.loops import scan
from jaxreg.linalg.programs import on_cpu
from jaxreg.newton import starts
from jaxreg.newton.methods import Setting
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.starts import LAM_STEP, Neighbours
from jaxreg.newton.state import Outcome
from jaxreg.objective.status import SEPARABLE, Status
from jaxreg.solvers.driver import solve_batch, working_set_size
from jaxreg.solvers.memory import problems_at_once

# The number of lams in a batch. A wider batch shares more work, but starts from fewer known
# answers. It takes more lams to keep an accelerator busy. The exact values are a tuning choice.
_CPU_BATCH_WIDTH = 16
_ACCELERATOR_BATCH_WIDTH = 128

# The coarse grid takes one lam in this many. A larger stride leaves fewer fits with a poor start,
# but makes the interpolation between them rougher.
_COARSE_STRIDE = 4

# A wide lasso that starts far from its answer takes in more columns than there are rows, and then
# drops them one by one. So its lams go in order, in about this many batches or more.
_MIN_WIDE_BATCHES = 8

# At a ratio of LAM_STEP, this many lams lead from lam_max to a ten-thousandth of it.
_CONTINUATION_LAMS = 88


def solve_path(
    problem: ScaledProblem, setting: Setting, lams: Array, warm_start: Array | None
) -> Outcome:
    """Return the fits in the order of `lams`.

    Only a single lam may come with a `warm_start`, and a concave penalty ignores it.
    """
    count = len(lams)
    convex = problem.penalty.traits.convex
    width, stride = _width_and_stride(problem, setting.rows, count)
    setting = setting._replace(fits=min(count, width))

    if convex and count <= width:
        start = better_start(problem.at(lams), warm_start)
        thetas = jnp.tile(start, (count, 1))
        return solve_batch(problem.at(lams), setting, Outcome.blank(thetas))

    if not convex:
        lams = _with_continuation(problem, lams)
    by_rank = jnp.argsort(-lams)

    def solve_next_batch(fits: Outcome, plan: tuple[Array, Neighbours]) -> tuple[Outcome, None]:
        ranks, neighbours = plan
        new_fits = _solve_ranks(problem, setting, lams, by_rank, fits, ranks, neighbours)
        return jax.tree.map(lambda old, new: old.at[ranks].set(new), fits, new_fits), None

    blank = Outcome.blank(jnp.zeros((len(lams), problem.size), lams.dtype))
    fits, _ = scan(solve_next_batch, blank, _plan_batches(problem, len(lams), width, stride))

    # Undo the sort, and drop the lams of any continuation.
    return jax.tree.map(lambda field: field[jnp.argsort(by_rank)[:count]], fits)


def better_start(problem: ScaledProblem, warm_start: Array | None) -> Array:
    """Return the warm start or the intercept-only model, with the shape (1, coefficients).

    The warm start is used if it has the lower cost, and is safe to start from.
    """
    if warm_start is None:
        return problem.null[None]

    penalty = problem.penalty
    feasible_start = penalty.clip(warm_start * problem.live[0])
    candidates = jnp.stack([problem.null, feasible_start])
    losses = problem.loss.evaluate(candidates).value[:, 0]
    null_cost, warm_cost = losses + penalty.value(candidates, problem.lam)
    use_warm_start = warm_cost < null_cost

    if not problem.family.shift_invariant:
        # On separable data, unpenalized coefficients grow without end. From a start that is
        # already far out, the curvature is lost to rounding and the separation would go unseen.
        may_hide_separation = problem.unpenalized.any() & problem.loss.saturates(candidates[1:])
        use_warm_start &= ~may_hide_separation

    return jnp.where(use_warm_start, candidates[1:], candidates[:1])


def _width_and_stride(problem: ScaledProblem, m: int, count: int) -> tuple[int, int]:
    """Return how many of `count` lams are solved at once, and the stride of the coarse grid."""
    if not problem.penalty.traits.elastic:
        return 1, 1

    set_size = working_set_size(problem, m)
    if set_size == problem.size:
        width = _CPU_BATCH_WIDTH if on_cpu() else _ACCELERATOR_BATCH_WIDTH
        return width, _COARSE_STRIDE

    fits_in_memory = problems_at_once(problem, m, hessian_size=set_size)
    return min(fits_in_memory, math.ceil(count / _MIN_WIDE_BATCHES)), 1


def _with_continuation(problem: ScaledProblem, lams: Array) -> Array:
    """Return the lams, followed by more that fall in small steps from lam_max.

    A concave penalty has many local minima. Its answer is defined as the one that is reached by
    following the path down from lam_max, where every penalized coefficient is 0.
    """
    lam_max = starts.lam_max(problem, problem.null)
    continuation = lam_max * LAM_STEP ** jnp.arange(_CONTINUATION_LAMS, dtype=lams.dtype)
    return jnp.append(lams, jnp.maximum(continuation, lams.min()))


def _plan_batches(
    problem: ScaledProblem, count: int, width: int, stride: int
) -> tuple[np.ndarray, Neighbours]:
    """Return the ranks of each batch, of shape (batches, width), and the neighbours of each."""
    # A segment is a run of ranks, about as long as one batch of the coarse grid can span.
    max_segment_length = width if stride == 1 else stride * width - 1
    segments = np.array_split(np.arange(count), math.ceil(count / max_segment_length))

    solved_ranks = np.zeros(0, int)
    plans = []
    for ranks in starts.schedule(segments, width, stride):
        # A short batch repeats its last lam.
        padded_ranks = np.pad(ranks, (0, width - len(ranks)), "edge")
        neighbours = starts.neighbours(problem, solved_ranks, padded_ranks)
        plans.append((padded_ranks, neighbours))
        solved_ranks = np.union1d(solved_ranks, ranks)

    return jax.tree.map(lambda *parts: np.stack(parts), *plans)


def _solve_ranks(
    problem: ScaledProblem,
    setting: Setting,
    lams: Array,
    by_rank: Array,
    fits: Outcome,
    ranks: Array,
    neighbours: Neighbours,
) -> Outcome:
    """Return the fits at these ranks, started from their neighbours among `fits`.

    `fits` has a row for each rank, and `lams[by_rank]` are the lams in that order.
    """
    # A concave penalty levels off. Once it has failed to hold back columns that separate the
    # classes, it will fail at all smaller lams too. The rest of the path then takes one step each.
    has_separated = (fits.code == SEPARABLE).any() & (not problem.penalty.traits.convex)
    max_steps = jnp.where(has_separated, 1, problem.tolerances.max_steps)
    batch = problem.at(lams[by_rank[ranks]])
    batch = replace(batch, tolerances=problem.tolerances.with_steps(max_steps))

    # A neighbour that has run off towards infinity is a poor start, unless the fits after it must
    # run off too.
    codes = fits.code[:, 0]
    is_bounded = (codes != SEPARABLE) & (codes != Status.DIVERGED)
    is_usable = has_separated | is_bounded[neighbours.ranks]

    neighbour_lams = lams[by_rank[neighbours.ranks]]
    neighbour_thetas = fits.theta[neighbours.ranks]
    start = starts.warm_start(batch, neighbours, neighbour_lams, neighbour_thetas, is_usable)

    new_fits = solve_batch(batch, setting, Outcome.blank(start))
    return new_fits._replace(code=jnp.where(has_separated, SEPARABLE, new_fits.code))
