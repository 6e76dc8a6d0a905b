"""Many lams in batches of bounded width: a few knots first, then all that lie between them."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.products import matmul
from jaxreg.linalg.programs import on_cpu
from jaxreg.objective.status import Tolerances
from jaxreg.solvers.curvature import Hessian, blank_hessian
from jaxreg.solvers.newton import newton
from jaxreg.solvers.results import Fits
from jaxreg.solvers.scaled import ScaledProblem

# Interpolation weights above this, in sum, come from repeated, zero or wildly uneven lams.
_WILD = 20
# So many lams share each product with X. It takes more of them to fill an accelerator.
_CPU_LANES, _CARD_LANES = 16, 128


def _interpolation(lams: Array, knots: np.ndarray, order: int) -> Array:
    """Weights of shape (lams, knots): Lagrange's in log lam, through the nearest `order` knots."""
    above = np.searchsorted(knots, np.arange(len(lams)), side="right") - 1
    near = np.clip(above - (order - 2) // 2, 0, len(knots) - order)[:, None] + np.arange(order)
    logs = jnp.log(lams)
    nodes = logs[knots[near]]
    ratios = (logs[:, None] - nodes)[:, None, :] / (nodes[:, :, None] - nodes[:, None, :])
    weights = jnp.where(np.eye(order, dtype=bool), 1, ratios).prod(-1)
    tame = jnp.abs(weights).sum(-1, keepdims=True) < _WILD
    weights = jnp.where(tame, weights, near == above[:, None])
    return (weights[:, :, None] * (near[:, :, None] == np.arange(len(knots)))).sum(1)


def _better_start(problem: ScaledProblem, lam: Array, guess: Array) -> Array:
    """The guess, unless the null model costs less. So a wild guess can do no harm."""
    starts = jnp.stack([problem.null_model(), problem.penalty.clip(guess * problem.live)])
    null_cost, cost = problem.loss(starts).value[:, 0] + problem.penalty.value(starts, lam)
    return jnp.where(cost < null_cost, starts[1], starts[0])


def _one_batch(
    problem: ScaledProblem, lams: Array, limits: Tolerances, guess: Array | None
) -> Fits:
    start = problem.null_model() if guess is None else _better_start(problem, lams[0], guess)
    start = jnp.tile(start, (len(lams), 1))
    return newton(problem, lams[:, None], start, limits, blank_hessian(problem), True)[0]


def _in_batches(problem: ScaledProblem, lams: Array, limits: Tolerances, width: int) -> Fits:
    falling = jnp.argsort(-lams)
    count, lams = len(lams), lams[falling]
    # On a long smooth path, twice the knots give starts that one pass can certify.
    smooth = problem.penalty.smooth
    n_knots = 2 * width if smooth and count > 8 * width else width
    knots = np.linspace(0, count - 1, n_knots).round().astype(int)
    weights = _interpolation(lams, knots, order=8 if smooth else 2)
    queue = np.concatenate([knots, np.setdiff1d(np.arange(count), knots)])
    batches = np.pad(queue, (0, -count % width), "edge").reshape(-1, width)

    def solve_batch(
        carry: tuple[jax.Array, Hessian], batch: tuple[Array, Array]
    ) -> tuple[tuple[jax.Array, Hessian], Fits]:
        (at_knots, hessian), (number, lanes) = carry, batch
        start = problem.penalty.clip(matmul(weights[lanes], at_knots))
        fits, hessian = newton(problem, lams[lanes, None], start, limits, hessian, number == 0)
        at_knots = at_knots.at[number * width + jnp.arange(width)].set(fits.theta, mode="drop")
        return (at_knots, hessian), fits

    carry = jnp.tile(problem.null_model(), (n_knots, 1)), blank_hessian(problem)
    _, fits = jax.lax.scan(solve_batch, carry, (np.arange(len(batches)), batches))
    place = jnp.zeros(count, int).at[falling].set(np.argsort(queue), unique_indices=True)
    return jax.tree.map(lambda a: a.reshape(batches.size, -1)[place], fits)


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
        if len(lam) > width:
            return _in_batches(own, lams[k], limits, width)
        return _one_batch(own, lams[k], limits, None if guess is None else guess[k])

    if problem.n_targets == 1:
        return jax.tree.map(lambda a: a[:, None], one_target(0))
    fits = jax.lax.map(one_target, jnp.arange(problem.n_targets))
    return jax.tree.map(lambda a: a.swapaxes(0, 1), fits)
