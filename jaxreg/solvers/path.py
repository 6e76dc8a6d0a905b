"""Many lams in batches of bounded width: a few knots first, then all that lie between them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.programs import on_cpu
from jaxreg.objective.penalties.concave import LAM_STEP
from jaxreg.objective.status import SEPARABLE, Tolerances
from jaxreg.solvers.curvature import Hessian, blank_hessian
from jaxreg.solvers.newton import newton
from jaxreg.solvers.results import Fits
from jaxreg.solvers.scaled import ScaledProblem

# Interpolation weights above this, in sum, come from repeated, zero or wildly uneven lams.
_WILD = 20
# So many lams share each product with X. It takes more of them to fill an accelerator.
_CPU_LANES, _CARD_LANES = 16, 128
_RUNGS = 88  # so many steps lead from lam_max to a ten-thousandth of it


class _Reached(NamedTuple):
    theta: Array
    ended: Array  # whether the path has, so that smaller lams only price this theta


def _schedule(count: int, width: int, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Batches of lams by their rank, and for each lam the `order` knots that it starts from.

    The first batch spans the path. The second lies between its lams, and both are knots for the
    rest, whose starts are then so near that one pass often certifies them.
    """
    knots = np.linspace(0, count - 1, min(2 * width - 1, count)).round().astype(int)
    first = knots[np.linspace(0, len(knots) - 1, width).round().astype(int)]
    second, rest = np.setdiff1d(knots, first), np.setdiff1d(np.arange(count), knots)
    near = np.empty((count, order), int)
    for lanes, known in ((first, first), (second, first), (rest, knots)):
        start = np.clip(known.searchsorted(lanes) - order // 2, 0, len(known) - order)
        near[lanes] = known[start[:, None] + np.arange(order)]
    levels = (np.pad(a, (0, -len(a) % width), "edge") for a in (first, second, rest) if len(a))
    return np.concatenate(list(levels)).reshape(-1, width), near


def _interpolated(logs: Array, nodes: Array, values: Array) -> Array:
    """Lagrange's polynomial in log lam, for each lane through its own nodes."""
    order = nodes.shape[1]
    ratios = (logs[:, None] - nodes)[:, None, :] / (nodes[:, :, None] - nodes[:, None, :])
    weights = jnp.where(np.eye(order, dtype=bool), 1, ratios).prod(-1)
    tame = jnp.abs(weights).sum(-1, keepdims=True) < _WILD
    weights = jnp.where(tame, weights, np.arange(order) == (order - 1) // 2)
    return (weights[..., None] * values).sum(1)


def better_start(problem: ScaledProblem, lam: Array, guess: Array) -> Array:
    """The guess, unless the null model costs less, or the guess may lie far out on a ray.

    There the curvature is lost to rounding, and separable classes could no longer be told.
    """
    penalty = problem.penalty
    null, guess = problem.null_model(), penalty.clip(guess * problem.live)
    starts = jnp.stack([null, guess])
    null_cost, cost = problem.loss(starts).value[:, 0] + penalty.value(starts, lam)
    better = cost < null_cost
    if not problem.family.shift_invariant:
        unpenalized = problem.is_slope & problem.live & ~(penalty.penalized() & (lam > 0))
        better &= ~(unpenalized.any() & problem.saturates(guess))
    return jnp.where(better, guess, null)


def _one_batch(
    problem: ScaledProblem, lams: Array, limits: Tolerances, guess: Array | None
) -> Fits:
    start = problem.null_model() if guess is None else better_start(problem, lams[0], guess)
    start = jnp.tile(start, (len(lams), 1))
    return newton(problem, lams[:, None], start, limits, blank_hessian(problem), True)[0]


def _in_batches(problem: ScaledProblem, lams: Array, limits: Tolerances, width: int) -> Fits:
    # A path with kinks is no better known from more neighbours.
    batches, near = _schedule(len(lams), width, order=8 if problem.penalty.smooth else 2)
    falling, logs = jnp.argsort(-lams), jnp.log(lams)

    def solve_batch(
        carry: tuple[Fits, Hessian], batch: tuple[Array, Array, Array]
    ) -> tuple[tuple[Fits, Hessian], None]:
        (fits, hessian), (is_first, lanes, knots) = carry, batch
        start = problem.penalty.clip(_interpolated(logs[lanes], logs[knots], fits.theta[knots]))
        new, hessian = newton(problem, lams[lanes, None], start, limits, hessian, is_first)
        return (jax.tree.map(lambda a, b: a.at[lanes].set(b), fits, new), hessian), None

    start = Fits.running(jnp.tile(problem.null_model(), (len(lams), 1))), blank_hessian(problem)
    plan = np.arange(len(batches)) == 0, falling[batches], falling[near[batches]]
    return jax.lax.scan(solve_batch, start, plan)[0][0]


def _rungs(problem: ScaledProblem, lams: Array) -> Array:
    """Lams that fall from lam_max in steps of a fixed ratio, as far as the least of `lams`."""
    start = problem.null_model()
    pulls = problem.penalty.critical_lams(start, problem.loss(start[None]).gradient[0])
    top = jnp.where(problem.penalty.l1_weights() > 0, pulls, 0).max()
    return jnp.maximum(top * LAM_STEP ** jnp.arange(_RUNGS, dtype=lams.dtype), lams.min())


def _in_sequence(
    problem: ScaledProblem, lams: Array, limits: Tolerances, guess: Array | None
) -> Fits:
    """Each lam starts from the last, as they fall. A penalty that is not convex must come so
    from lam_max, which defines its answer, and so takes no guess."""
    count, start = len(lams), problem.null_model()
    if not problem.penalty.convex:
        lams = jnp.append(lams, _rungs(problem, lams))
    elif guess is not None:
        start = better_start(problem, lams[0], guess)

    def solve(last: _Reached, lam: Array) -> tuple[_Reached, Fits]:
        theta, ended = last
        own = limits._replace(max_steps=jnp.where(ended, 1, limits.max_steps))  # type: ignore[arg-type]
        fits = newton(problem, lam[None, None], theta[None], own, blank_hessian(problem), True)[0]
        fits = jax.tree.map(lambda a: a[0], fits)
        fits = fits._replace(code=jnp.where(ended, SEPARABLE, fits.code))
        # A penalty that has let go of separating columns will not catch them at a smaller lam.
        ended = (fits.code[0] == SEPARABLE) & (not problem.penalty.convex)
        return _Reached(theta=fits.theta, ended=ended), fits

    falling = jnp.argsort(-lams)
    fits = jax.lax.scan(solve, _Reached(theta=start, ended=jnp.array(False)), lams[falling])[1]
    return jax.tree.map(lambda a: a[jnp.argsort(falling)[:count]], fits)


def solve_path(problem: ScaledProblem, lam: Array, limits: Tolerances, guess: Array | None) -> Fits:
    """Newton's method for each lam and target, along those two axes.

    `guess` has a row for each target.
    """
    lams, width = (
        jnp.broadcast_to(lam[..., 0], (len(lam), problem.n_targets)).T,
        _CPU_LANES if on_cpu() else _CARD_LANES,
    )

    def one_target(k: Array | int) -> Fits:
        own = problem.target(jnp.asarray(k)) if problem.n_targets > 1 else problem
        if not problem.penalty.separable:
            return _in_sequence(own, lams[k], limits, None if guess is None else guess[k])
        if len(lam) > width:
            return _in_batches(own, lams[k], limits, width)
        return _one_batch(own, lams[k], limits, None if guess is None else guess[k])

    if problem.n_targets == 1:
        return jax.tree.map(lambda a: a[:, None], one_target(0))
    fits = jax.lax.map(one_target, jnp.arange(problem.n_targets))
    return jax.tree.map(lambda a: a.swapaxes(0, 1), fits)
