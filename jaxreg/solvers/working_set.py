"""L1 with many columns: solve on the few that matter, then check all the others."""

import jax
import numpy as np

from jaxreg.objective.matrix import Dense
from jaxreg.objective.numerics import Array
from jaxreg.objective.rows import Rows
from jaxreg.solvers.control import listener
from jaxreg.solvers.losses import Point, RowLoss
from jaxreg.solvers.metrics import blank_metric
from jaxreg.solvers.newton import Lanes, newton
from jaxreg.solvers.path import batch_width
from jaxreg.solvers.results import Fits
from jaxreg.solvers.task import Task


def entry_lams(task: Task, theta: Array, gradient: Array) -> np.ndarray:
    """For each lane and column, the lam below which the loss's gradient would move it."""
    _, l1, lower, upper = task.terms
    pull = abs(gradient)
    if lower is not None:
        pull = np.where(np.where(gradient < 0, theta < upper, theta > lower), pull, 0)
    with np.errstate(all="ignore"):
        lams = np.where(pull > 0, pull / l1, 0)
    return lams.reshape(len(theta), task.family.width, -1).max(1)[:, 1:]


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
    metric = blank_metric(part, rows, isinstance(rows.X, Dense))
    _, fits = newton(RowLoss(rows), part, metric, lanes._replace(theta=lanes.theta[:, index]))
    fits, theta = jax.device_get(fits), np.zeros_like(lanes.theta)
    theta[:, index] = fits.theta
    return fits._replace(theta=theta)


def _one_target(rows: Rows, task: Task, lams: np.ndarray, target: int) -> Fits:
    n, width = rows.shape[1], min(batch_width(len(lams)), 16)
    targets, device_task, task = np.full(width, target, np.int32), task, jax.device_get(task)

    def survey(theta: np.ndarray) -> np.ndarray:
        point = Point(theta, targets, np.zeros((), theta.dtype))
        gradient = np.asarray(RowLoss(rows).values(device_task, point).gradient)
        return entry_lams(task, theta, gradient)

    def used(theta: np.ndarray) -> np.ndarray:
        return (theta.reshape(-1, n + 1)[:, 1:] != 0).any(0)

    theta = np.zeros((width, len(task.terms.l2)), lams.dtype)
    first = task.coordinates.start
    theta[:, :: n + 1] = first if task.family.width > 1 else first[target]
    if task.terms.lower is not None:
        theta = theta.clip(task.terms.lower, task.terms.upper)
    entry, size, results = survey(theta), 128, []
    for begin in range(0, len(lams), width):
        count = min(width, len(lams) - begin)
        lam = np.pad(lams[begin : begin + count], (0, width - count), "edge")
        theta, priority = np.tile(theta[-1], (width, 1)), entry[-1]
        # The columns that would enter at the smallest lam are a generous guess at its support.
        wanted = used(theta).sum() + min((priority > lam[-1]).sum(), max(used(theta).sum(), 64))
        steps = 0
        while True:
            size = max(size, 1 << int(wanted - 1).bit_length())
            ranking = np.argsort(-np.where(used(theta), np.inf, priority), kind="stable")
            columns = np.sort(ranking[:size])
            fits = _on_columns(rows, task, Lanes(lam, targets, theta), columns)
            theta, steps, entry = fits.theta, steps + fits.steps, survey(fits.theta)
            with np.errstate(all="ignore"):
                priority = np.nan_to_num(entry / lam[:, None]).max(0)
            missed = np.delete(priority, columns) > 1 + 1e-10
            if not missed.any():
                break
            # The set grows if it is crowded, or if this batch has already been tried twice.
            needed = used(theta).sum() + missed.sum()
            again = steps.max() > 3 * fits.steps.max()
            wanted = size + 1 if again else min(needed, size + 1)
        results.append(Fits(*(a[:count] for a in fits._replace(steps=steps))))
        listener.get()(count)
    return jax.tree.map(lambda *parts: np.concatenate(parts), *results)


def by_working_sets(rows: Rows, task: Task, lams: np.ndarray) -> Fits:
    """As `path.follow`. The size of the set is chosen as it goes, so this runs on the host."""
    fits = [_one_target(rows, task, lams[:, t], t) for t in range(lams.shape[1])]
    return jax.tree.map(lambda *parts: np.stack(parts, 1), *fits)
