"""L1 with many columns: solve on the few that matter, then check all the others."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.objective.numerics import SQUARE_LIMIT, Array, kernel
from jaxreg.objective.rows import Rows
from jaxreg.solvers.control import listener
from jaxreg.solvers.losses import Point, RowLoss
from jaxreg.solvers.metrics import blank_metric
from jaxreg.solvers.newton import Lanes, newton
from jaxreg.solvers.path import batch_width
from jaxreg.solvers.results import Fits
from jaxreg.solvers.task import Task


def entry_lams(task: Task, theta: Array, gradient: Array, xp: Any = np) -> Array:
    """For each lane and column, the lam below which the loss's gradient would move it."""
    _, l1, lower, upper = task.terms
    pull = abs(gradient)
    if lower is not None:
        pull = xp.where(xp.where(gradient < 0, theta < upper, theta > lower), pull, 0)
    with np.errstate(all="ignore"):
        lams = xp.where(pull > 0, pull / l1, 0)
    return lams.reshape(len(theta), task.family.width, -1).max(1)[:, 1:]


@kernel()
def _survey(rows: Rows, task: Task, lanes: Lanes) -> tuple[Array, Array, Array]:
    """For each column: its entry lam at the last lane, its most over any lane's lam, its use."""
    lam, target, theta = lanes
    point = Point(theta, target, jnp.zeros((), theta.dtype))
    entry = entry_lams(task, theta, RowLoss(rows).values(task, point).gradient, jnp)
    used = (theta.reshape(-1, rows.shape[1] + 1)[:, 1:] != 0).any(0)
    return entry[-1], jnp.nan_to_num(entry / lam[:, None]).max(0), used


def _on_columns(rows: Rows, task: Task, lanes: Lanes, columns: np.ndarray) -> Fits:
    kept, coordinates = np.concatenate([[0], columns + 1]), task.coordinates
    index = (len(coordinates.inverse) * np.arange(task.family.width)[:, None] + kept).ravel()
    part = task._replace(
        coordinates=coordinates._replace(
            centre=coordinates.centre[columns], inverse=coordinates.inverse[kept]
        ),
        terms=task.terms.each(lambda a: a[index]),
    )
    rows, part = rows._replace(X=rows.X.take(columns)), jax.device_put(part)
    loss = RowLoss(rows)
    metric = blank_metric(part, rows, not loss.sparse or len(index) <= SQUARE_LIMIT // 2)
    _, fits = newton(loss, part, metric, lanes._replace(theta=lanes.theta[:, index]))
    fits, theta = jax.device_get(fits), np.zeros(lanes.theta.shape, lanes.theta.dtype)
    theta[:, index] = fits.theta
    return fits._replace(theta=theta)


def _one_target(rows: Rows, task: Task, lams: np.ndarray, target: int, out: Fits) -> None:
    n, width = rows.shape[1], min(batch_width(len(lams)), 16)
    targets, device_task, task = np.full(width, target, np.int32), task, jax.device_get(task)

    def survey(lam: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, ...]:
        return jax.device_get(_survey(rows, device_task, Lanes(lam, targets, theta)))

    theta = np.zeros((width, len(task.terms.l2)), lams.dtype)
    first = task.coordinates.start
    theta[:, :: n + 1] = first if task.family.width > 1 else first[target]
    if task.terms.lower is not None:
        theta = theta.clip(task.terms.lower, task.terms.upper)
    size, entry = 256, survey(np.ones(width, lams.dtype), theta)[0]
    # The first batch is the short one, since idle lanes cost least there.
    for end in range(len(lams), 0, -width)[::-1]:
        count = min(width, end)
        lam = np.pad(lams[end - count : end], (0, width - count), "edge")
        used = theta[-1].reshape(-1, n + 1)[:, 1:].any(0)
        theta, priority, steps = np.broadcast_to(theta[-1], theta.shape), entry, 0
        # The columns that would enter at the smallest lam are a generous guess at its support.
        wanted = used.sum() + min((entry > lam[-1]).sum(), max(used.sum() // 2, 64))
        for attempt in itertools.count(1):
            while size < min(wanted, n):
                size = size * 5 // 2  # in long strides, since each size is compiled
            ranking = np.argpartition(-np.where(used, np.inf, priority), min(size, n - 1))
            columns = np.sort(ranking[:size])
            fits = _on_columns(rows, task, Lanes(lam, targets, theta), columns)
            theta, steps = fits.theta, steps + fits.steps
            entry, priority, used = survey(lam, theta)
            missed = np.delete(priority, columns) > 1 + 1e-10
            if not missed.any():
                break
            # The set grows if it is crowded, or if this batch has already been tried four times.
            wanted = size + 1 if attempt >= 4 else min(used.sum() + missed.sum(), size + 1)
        for whole, part in zip(out, fits._replace(steps=steps), strict=True):
            whole[end - count : end, target] = part[:count]
        listener.get()(count)


def by_working_sets(rows: Rows, task: Task, lams: np.ndarray) -> Fits:
    """As `path.follow`. The size of the set is chosen as it goes, so this runs on the host."""
    theta = np.empty((*lams.shape, len(task.terms.l2)), lams.dtype)
    kinds = lams.dtype, lams.dtype, np.int32, np.int32
    fits = Fits(theta, *(np.empty(lams.shape, kind) for kind in kinds))
    for target in range(lams.shape[1]):
        _one_target(rows, task, lams[:, target], target, fits)
    return fits
