"""Choose the solver from the shape of the problem."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.objective.families import BaseFamily
from jaxreg.objective.matrix import Dense
from jaxreg.objective.moments import Moments, device_moments
from jaxreg.objective.numerics import SQUARE_LIMIT, Array, epsilon, is_traced, kernel
from jaxreg.objective.penalties import Terms
from jaxreg.objective.rows import Rows
from jaxreg.solvers import wide
from jaxreg.solvers.control import arrays, listener, when
from jaxreg.solvers.losses import Quadratic, RowLoss, make_quadratic
from jaxreg.solvers.metrics import blank_metric
from jaxreg.solvers.path import follow
from jaxreg.solvers.results import Fits, Status
from jaxreg.solvers.ridge import closed_form
from jaxreg.solvers.task import Limits, Task, make_task
from jaxreg.solvers.working_set import by_working_sets


class Posed(NamedTuple):
    """A problem with valid values. Least squares uses `moments.xx` if it is there."""

    data: Any  # Rows, or a stand-in
    moments: Moments
    family: BaseFamily
    terms: Terms
    intercept: Any
    limits: Limits

    def task(self) -> Task:
        return make_task(*self[1:])

    def loss(self, task: Task) -> RowLoss | Quadratic:
        return RowLoss(self.data) if self.moments.xx is None else make_quadratic(self.moments, task)


def wants_products(family: BaseFamily, smooth: bool, m: int, n: int) -> bool:
    """Whether least squares is cheaper from X'X than from the rows."""
    if smooth:
        return family.quadratic and n <= 2 * m and n < SQUARE_LIMIT
    return family.quadratic and n <= max(min(m, 1024), 128)


@kernel()
def _restored(task: Task, terms: Terms, fits: Fits, lams: Array) -> Fits:
    coordinates = task.coordinates
    theta = fits.theta.reshape(len(lams), -1, len(coordinates.inverse))
    theta, half = coordinates.restore(theta, terms), task.family.width // 2
    if terms.l1 is not None and terms.lower is None and task.family.width % 2 == 0:
        # Under L1, any shift that keeps 0 between the middle classes ties. Take the least norm.
        ranked = jnp.sort(theta[..., 1:], axis=1)
        shift = jnp.clip(ranked.mean(1), ranked[:, half - 1], ranked[:, half])
        shift = jnp.where((terms.l2 == 0) & (terms.l1 > 0), shift, 0)
        theta -= jnp.pad(shift, ((0, 0), (1, 0)))[:, None]
    if task.family.width > 1:
        theta = theta.at[..., 0].add(-theta[..., 0].mean(1, keepdims=True))
    # Bounds may hold the coefficient of a constant column away from 0, at a price.
    dead = terms.value(jnp.where(coordinates.inverse[1:] > 0, 0, theta[..., 1:]))
    return fits._replace(theta=theta, cost=fits.cost + lams * dead.reshape(*lams.shape, -1).sum(-1))


def _iterated(posed: Posed, lams: Array, start: Array | None = None) -> Fits:
    """Newton's method. With a `start`, on the rows, to mend what forming X'X has lost."""
    data, moments, family, terms = posed[:4]
    task, (m, n) = posed.task(), data.shape
    xp, lams, weight = arrays(lams, moments.weight)
    targets = (len(moments.pivot) - n) // family.width
    lams = xp.broadcast_to(lams / weight, (len(lams), targets))
    order = xp.argsort(-lams, axis=0, stable=True)

    def arranged(a: Array, order: Array) -> Array:
        if xp is np and (np.diff(order, axis=0) == 1).all():
            return a
        return xp.asarray(a)[order, np.arange(targets)]

    falling = arranged(lams, order)
    dense = not isinstance(data, Rows) or isinstance(data.X, Dense)
    metric = blank_metric(task, data, dense)
    many = n > max(min(m, 1024), 128) or not dense
    local = isinstance(data, Rows) and data.layout.mesh is None and not is_traced(lams)
    if terms.l1 is not None and many and local:
        fits = by_working_sets(data, task, falling)
    elif moments.xx is not None and start is None:
        fits = follow(make_quadratic(moments, task), task, metric, falling, None)
        if lams.dtype != np.float64:
            fits = follow(RowLoss(data), task, metric, falling, fits.theta)
    else:
        start = None if start is None else arranged(start, order)
        fits = follow(RowLoss(data), task, metric, falling, start)
    back = xp.argsort(order, axis=0)
    return _restored(task, terms, jax.tree.map(lambda a: arranged(a, back), fits), lams)


def _smooth(posed: Posed, lams: Array) -> Fits:
    data, moments, family, terms, intercept, limits = posed
    if wide.is_wide(data) and (2 * data.shape[0] + 1) * family.width <= SQUARE_LIMIT:
        rows, terms, expansion = wide.compress(data, posed.task().coordinates, terms)
        moments = device_moments(rows, family, family.quadratic)
        fits = _smooth(Posed(rows, moments, family, terms, intercept, limits), lams)
        return fits._replace(theta=wide.expand(fits.theta, expansion))
    if moments.xx is None:
        return _iterated(posed, lams)
    fits, scaled = closed_form(*posed[1:], lams)
    (xp, residual), eps = arrays(fits.residual), epsilon(lams)
    # Digits that one more pass can win are worth having, unless that means reading a stream again.
    # With no penalty, users compare with exact least squares, so nearly all digits are.
    enough = xp.where(lams.any(), xp.maximum(1e-5 * limits.aim, 300 * eps), 20 * eps)
    enough = limits.aim if getattr(data, "slow", False) else xp.minimum(enough, limits.aim)
    needed = ~(residual <= enough).all()
    if not is_traced(needed) and not needed:
        listener.get()(residual.size)
    return when(needed, lambda: _iterated(posed, lams, scaled), fits)


def _replaced(where: Array, fits: Fits, compute: Callable[[], Fits]) -> Fits:
    def mixed() -> Fits:
        xp, new, old = arrays(compute(), fits)
        return jax.tree.map(
            lambda a, b: xp.where(where.reshape(*where.shape, *(1,) * (a.ndim - 2)), a, b), new, old
        )

    return when(where.any(), mixed, fits)


def optimum(posed: Posed, lams: Array) -> Fits:
    """Fits for lams of shape (count, 1 or targets).

    theta has shape (count, targets or classes, n + 1), and the rest (count, targets).
    """
    xp, lams, terms = arrays(lams, posed.terms)
    strength = terms.l2 if terms.l1 is None else terms.l2 + terms.l1
    lams = xp.where(strength.any(), lams, 0)
    # With no penalty in force, the L2 factors only say which of many optima has the least norm.
    norm = Terms(xp.where(terms.l2.any(), terms.l2, 1))
    if terms.smooth:
        fits = _smooth(posed._replace(terms=norm), lams)
    elif terms.lower is not None:
        fits = _iterated(posed, lams)
    elif xp is np and not lams.any():
        fits = _smooth(posed._replace(terms=norm), lams)
    else:
        fits = _iterated(posed, xp.where(lams > 0, lams, lams.max() + 1))
        fits = _replaced(lams == 0, fits, lambda: _smooth(posed._replace(terms=norm), 0 * lams[:1]))
    if terms.lower is not None:
        return fits
    # Solvers that never factor the Hessian cannot see that there are more unknowns than rows.
    xp, code, moments = arrays(fits.code, posed.moments[:6])
    varies = Moments(*moments).variance[: len(strength)] > 0
    free = xp.where(lams > 0, (varies & (strength == 0)).sum(), varies.sum())
    short = (free + posed.intercept > moments[2]) & (free > 0) & (code == Status.CONVERGED)
    return fits._replace(code=xp.where(short, int(Status.ILL_POSED), code))
