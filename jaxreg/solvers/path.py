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


def _one_target(problem: ScaledProblem, lams: Array, limits: Tolerances) -> Fits:
    """For falling lams."""
    count, width, null = len(lams), 16 if on_cpu() else 128, problem.null_model()
    if count <= width:
        start = jnp.tile(null, (count, 1))
        return newton(problem, lams[:, None], start, limits, blank_hessian(problem), True)[0]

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

    carry = jnp.tile(null, (n_knots, 1)), blank_hessian(problem)
    _, fits = jax.lax.scan(solve_batch, carry, (np.arange(len(batches)), batches))
    return jax.tree.map(lambda a: a.reshape(batches.size, -1)[np.argsort(queue)], fits)


def solve_path(problem: ScaledProblem, lams: Array, limits: Tolerances) -> Fits:
    """Newton's method for each lam and target, along those two axes."""
    falling = jnp.argsort(-lams) if len(lams) > 1 else np.zeros(1, int)
    if problem.n_targets == 1:
        fits = jax.tree.map(lambda a: a[None], _one_target(problem, lams[falling], limits))
    else:
        targets = jnp.arange(problem.n_targets)
        fits = jax.lax.map(lambda k: _one_target(problem.target(k), lams[falling], limits), targets)
    return jax.tree.map(lambda a: a.swapaxes(0, 1)[falling.argsort()], fits)
