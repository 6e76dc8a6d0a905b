"""Many lambdas in batches of bounded width: a few knots first, then all that lie between."""

from typing import Any

import jax
import numpy as np

from jaxreg.objective.numerics import Array, is_traced, on_cpu
from jaxreg.solvers.control import arrays, listener, scan
from jaxreg.solvers.metrics import Metric
from jaxreg.solvers.newton import Lanes, newton
from jaxreg.solvers.results import Fits
from jaxreg.solvers.task import Task

_KNOTS = 16


def batch_width(lanes: int, streamed: bool = False) -> int:
    """A power of two, so that few programs are compiled. A stream is too slow to read often."""
    return min(1 << (lanes - 1).bit_length(), 16 if on_cpu() and not streamed else 128)


def _in_batches(
    loss: Any, task: Task, metric: Metric, lams: Array, start: Array, width: int
) -> tuple[Metric, Fits]:
    """Solve lams of shape (count, targets) from `start`, of shape (count, targets, size)."""
    xp, lams, start = arrays(lams, start)
    index = np.arange(lams.size).reshape(lams.shape)
    # Lanes of a batch share a Hessian. Only least squares has the same one for all targets.
    index = index.reshape(1, -1) if task.family.quadratic else index.T
    index = np.pad(index, ((0, 0), (0, -index.shape[1] % width)), "edge").reshape(-1, width)
    target = (index % lams.shape[1]).astype(np.int32)
    lanes = Lanes(lams.ravel()[index], target, start.reshape(lams.size, -1)[index])

    def batch(metric: Metric, lanes: Lanes) -> tuple[Metric, Fits]:
        result = newton(loss, task, metric, lanes)
        if not is_traced(lanes):
            listener.get()(len(set(zip(lanes.lam, lanes.target, strict=True))))
        return result

    metric, fits = scan(batch, metric, lanes)
    place = np.unique(index, return_index=True)[1].reshape(lams.shape)
    return metric, jax.tree.map(lambda a: xp.reshape(a, (index.size, *a.shape[2:]))[place], fits)


def _interpolate(
    lams: Array, knots: np.ndarray, rest: np.ndarray, theta: Array, order: int
) -> Array:
    """Lagrange interpolation in log lam through the `order` nearest knots."""
    xp, lams, theta = arrays(lams, theta)
    above = np.searchsorted(knots, rest) - 1
    near = np.clip(above - (order - 2) // 2, 0, len(knots) - order)[:, None] + np.arange(order)
    with np.errstate(all="ignore"):
        logs = xp.log(lams)
        nodes, guess, size = logs[knots[near]], 0, 0
        for i in range(order):
            others = nodes[:, np.arange(order) != i]
            weight = ((logs[rest, None] - others) / (nodes[:, i, None] - others)).prod(1)[..., None]
            guess, size = guess + weight * theta[near[:, i]], size + abs(weight)
        # Repeated, zero or wildly uneven lams have no useful interpolant.
        return xp.where(size < 20, guess, theta[above])


def _levels(count: int, twice: bool) -> list[np.ndarray]:
    """The positions of the knots, of as many again between them if `twice`, and of the rest."""
    spread = np.linspace(0, count - 1, 2 * _KNOTS - 1).round().astype(int)
    levels = [spread[::2], np.append(1, spread[1::2])][: 1 + twice]
    return [*levels, np.setdiff1d(np.arange(count), np.concatenate(levels))]


def follow(loss: Any, task: Task, metric: Metric, lams: Array, start: Array | None) -> Fits:
    """Fits for lams of shape (count, targets), which fall along the first axis."""
    xp, lams = arrays(lams)
    count, size = len(lams), len(task.terms.l2)
    width = batch_width(lams.size if task.family.quadratic else count, loss.streamed)
    if start is not None or count <= _KNOTS or loss.streamed:
        start = xp.full((*lams.shape, size), np.nan, lams.dtype) if start is None else start
        return _in_batches(loss, task, metric, lams, start, width)[1]
    # A smooth path with twice the knots is known so well between them that one pass certifies it.
    twice = task.terms.smooth and count > 4 * max(width, _KNOTS) and not is_traced(lams)
    knots, *levels = _levels(count, twice)
    start = xp.full((_KNOTS, lams.shape[1], size), np.nan, lams.dtype)
    metric, fits = _in_batches(loss, task, metric, lams[knots], start, min(width, _KNOTS))
    for rest in levels:
        start = _interpolate(lams, knots, rest, fits.theta, 8 if task.terms.smooth else 2)
        metric, found = _in_batches(loss, task, metric, lams[rest], start, width)
        knots, place = np.unique(np.concatenate([knots, rest]), return_index=True)
        fits = jax.tree.map(lambda a, b, place=place: xp.concatenate([a, b])[place], fits, found)
    return fits
