"""Many lams for one target, in batches of one width, each started from those before."""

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
from jaxreg.solvers.driver import capacity, solve_batch
from jaxreg.solvers.memory import side_by_side

# So many lams share each product with X. It takes more of them to fill an accelerator.
_CPU_WIDTH, _CARD_WIDTH = 16, 128
_STRIDE = 4  # between the lams of a coarse grid
# A wide lasso that starts far from its answer takes in more columns than there are rows, and
# drops them one by one. So its lams are solved in runs of neighbours, and in at least so many.
_STAGES = 8
_CONTINUATION = 88  # so many steps lead from lam_max to a ten-thousandth of it


def better_start(problem: ScaledProblem, warm_start: Array | None) -> Array:
    """The warm start, unless the null model costs less, or it may lie far out on a ray.

    There the curvature is lost to rounding, and separable classes could no longer be told.
    """
    if warm_start is None:
        return problem.null[None]
    penalty, lam = problem.penalty, problem.lam
    both = jnp.stack([problem.null, penalty.clip(warm_start * problem.live[0])])
    null_cost, cost = problem.loss.evaluate(both).value[:, 0] + penalty.value(both, lam)
    better = cost < null_cost
    if not problem.family.shift_invariant:
        better &= ~(problem.unpenalized.any() & problem.loss.saturates(both[1:]))
    return jnp.where(better, both[1:], both[:1])


def _batches(
    problem: ScaledProblem, count: int, width: int, stride: int
) -> tuple[np.ndarray, Neighbours]:
    """Ranks, padded to one width, and the neighbours that each starts from."""
    known = np.zeros(0, int)
    planned = []
    segments = np.array_split(np.arange(count), -(-count // (stride * width - (stride > 1))))
    for batch in starts.schedule(segments, width, stride):
        padded = np.pad(batch, (0, width - len(batch)), "edge")
        planned.append((padded, starts.neighbours(problem, known, padded)))
        known = np.union1d(known, batch)
    return jax.tree.map(lambda *parts: np.stack(parts), *planned)


def _continued(problem: ScaledProblem, lams: Array) -> Array:
    """With lams that fall from lam_max in small steps, which define a concave penalty's answer."""
    top = starts.lam_max(problem, problem.null)
    steps = top * LAM_STEP ** jnp.arange(_CONTINUATION, dtype=lams.dtype)
    return jnp.append(lams, jnp.maximum(steps, lams.min()))


def _width_and_stride(problem: ScaledProblem, m: int, count: int) -> tuple[int, int]:
    """How many lams are solved at once, and how far apart the first of them lie."""
    if not problem.penalty.traits.elastic:
        return 1, 1
    size = capacity(problem, m)
    if size == problem.size:
        return _CPU_WIDTH if on_cpu() else _CARD_WIDTH, _STRIDE
    return min(side_by_side(problem, m, factored=size), math.ceil(count / _STAGES)), 1


def solve_path(
    problem: ScaledProblem, setting: Setting, lams: Array, warm_start: Array | None
) -> Outcome:
    """Fits in the order of `lams`. Only a single lam has a `warm_start`."""
    traits, count = problem.penalty.traits, len(lams)
    width, stride = _width_and_stride(problem, setting.rows, count)
    setting = setting._replace(fits=min(count, width))
    if count <= width and traits.convex:
        start = jnp.tile(better_start(problem.at(lams), warm_start), (count, 1))
        return solve_batch(problem.at(lams), setting, Outcome.blank(start))

    lams = lams if traits.convex else _continued(problem, lams)
    falling = jnp.argsort(-lams)

    def solve_next(found: Outcome, planned: tuple[Array, Neighbours]) -> tuple[Outcome, None]:
        (ranks, near), limits = planned, problem.tolerances
        # A penalty that has let go of separating columns will not catch them at a smaller lam.
        ended = (found.code == SEPARABLE).any() & (not traits.convex)
        limits = limits.with_steps(jnp.where(ended, 1, limits.max_steps))
        batch, code = replace(problem.at(lams[falling[ranks]]), tolerances=limits), found.code[:, 0]
        sound = ended | ((code != SEPARABLE) & (code != Status.DIVERGED))[near.ranks]
        known = lams[falling[near.ranks]], found.theta[near.ranks], sound
        new = solve_batch(batch, setting, Outcome.blank(starts.warm_start(batch, near, *known)))
        new = new._replace(code=jnp.where(ended, SEPARABLE, new.code))
        return jax.tree.map(lambda whole, part: whole.at[ranks].set(part), found, new), None

    blank = Outcome.blank(jnp.zeros((len(lams), problem.size), lams.dtype))
    found, _ = scan(solve_next, blank, _batches(problem, len(lams), width, stride))
    return jax.tree.map(lambda a: a[jnp.argsort(falling)[:count]], found)
