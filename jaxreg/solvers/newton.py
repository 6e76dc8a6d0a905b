"""Proximal Newton for a batch of lanes, with one pass over the data for each iteration."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.objective.numerics import Array, epsilon, kernel
from jaxreg.solvers.control import loop, when
from jaxreg.solvers.losses import Point, Values
from jaxreg.solvers.metrics import Ask, Factored, Metric, Origin, Unstored
from jaxreg.solvers.results import RUNNING, SEPARABLE, Fits, Status
from jaxreg.solvers.secants import Secants
from jaxreg.solvers.task import Task


class Lanes(NamedTuple):
    lam: Array  # over the total weight
    target: Array
    theta: Array  # where to start; NaN asks for the null model


class _Record(NamedTuple):
    """How a lane fared the last times that it had a Hessian of its own."""

    step: Array
    cost: Array
    stalls: Array  # times in a row that it gained nothing
    escapes: Array  # times in a row that it went on along a ray for next to no gain


class _State(NamedTuple):
    fits: Fits  # the accepted points
    lam: Array
    gradient: Array
    kappa: Array
    first_cost: Array
    step: Array
    gain: Array  # the fall in cost that the step promises, to first order
    length: Array  # the share of the step that is on trial
    trial: Point
    moved: Array
    fresh: Array  # whether the metric was built at the lane's point
    record: _Record
    secants: Secants
    leader: Array  # the lane to build the next Hessian at
    stale: Array  # whether to build it
    likely: Point
    going: Array


def _choose(where: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(
        lambda a, b: jnp.where(where.reshape(-1, *(1,) * (b.ndim - 1)), a, b), new, old
    )


def _lane(point: Point, index: Array) -> Point:
    return Point(point.theta[index][None], point.target[index][None], point.damping)


def _median(chosen: Array) -> Array:
    return (2 * chosen.cumsum() >= chosen.sum()).argmax().astype(jnp.int32)


@kernel()
def _start(task: Task, lanes: Lanes, built_for: Array) -> _State:
    theta = jnp.where(jnp.isfinite(lanes.theta), lanes.theta, task.null(lanes.target))
    point = Point(task.terms.clip(theta), lanes.target, jnp.ones((), theta.dtype))
    zero, count, no = jnp.zeros_like(lanes.lam), jnp.zeros_like(lanes.target), lanes.lam < 0
    fits = Fits(point.theta, zero + jnp.inf, zero + jnp.inf, count, count + RUNNING)
    record, leader = _Record(0 * theta, fits.cost, count, count), _median(~no)
    stale = built_for < 0 if task.family.quadratic else built_for != lanes.target[0]
    return _State(
        fits, lanes.lam, 0 * theta, zero + 1, zero, 0 * theta, zero, zero + 1, point, no, no,
        record, Secants.empty(theta), leader, stale, _lane(point, leader), jnp.array(True),
    )  # fmt: skip


def _l1_change(task: Task, lam: Array, theta: Array, step: Array) -> Array:
    if task.terms.l1 is None:
        return jnp.zeros_like(lam)
    crossed = jnp.sign(theta + step) != jnp.sign(theta)
    change = jnp.where(crossed, abs(theta + step) - abs(theta), jnp.sign(theta) * step)
    return lam * (task.terms.l1 * change).sum(-1)


@kernel()
def _judge(task: Task, s: _State, values: Values) -> tuple[_State, Point, Origin]:
    """Accept or shorten each trial step. Also says where the next Hessian belongs."""
    fits, trial, eps = s.fits, s.trial.theta, epsilon(s.lam)
    cost = values.loss + s.lam * task.terms.value(trial)
    gradient = values.gradient + s.lam[:, None] * task.terms.l2 * trial
    finite = jnp.isfinite(cost) & jnp.isfinite(gradient).all(-1)
    # Near the optimum the cost is all rounding, but the slope along the step still shows a gain.
    slope = (gradient * s.step).sum(-1) + _l1_change(task, s.lam, fits.theta, s.step)
    short, rounding = s.length * fits.residual < 1e-2, 10 * eps * abs(fits.cost)
    good = (cost <= fits.cost - 1e-4 * s.length * s.gain) | (short & (slope <= 0.8 * s.gain))
    good |= (s.gain <= rounding) & (cost <= fits.cost + rounding)
    running, first = fits.code == RUNNING, fits.steps == 0
    moved = running & finite & (good | first)
    kappa = jnp.where(values.kappa > 0, values.kappa, 1)
    theta, cost, gradient, kappa = _choose(
        moved, (trial, cost, gradient, kappa), (fits.theta, fits.cost, s.gradient, s.kappa)
    )
    code = jnp.where(running & first & ~finite, int(Status.DIVERGED), fits.code)
    fresh = s.fresh & ~(moved & (s.step != 0).any(-1))
    # A lane keeps its own Hessian until it has moved: two that took turns might never do so.
    stale = s.stale & (task.family.flat | ~(fresh & running).any())
    rebuilt = stale & (jnp.arange(len(fresh)) == s.leader)
    length = jnp.where(moved, jnp.minimum(2 * s.length, 1), s.length / 4)
    s = s._replace(
        fits=Fits(theta, cost, fits.residual, fits.steps + running, code),
        gradient=gradient,
        kappa=kappa,
        first_cost=jnp.where(first, cost, s.first_cost),
        length=jnp.where(rebuilt & ~fresh, 1, length),
        moved=moved,
        fresh=jnp.where(stale, rebuilt, fresh),
        stale=stale,
    )
    origin = Origin(s.lam[s.leader], kappa[s.leader], s.trial.target[s.leader])
    return s, _lane(s.trial._replace(theta=theta), s.leader), origin


def _updated(record: _Record, s: _State, step: Array, idle: Array) -> _Record:
    size, before = (jnp.linalg.norm(a, axis=-1) for a in (step, record.step))
    onward = ((step * record.step).sum(-1) > 0.9 * size * before) & (size > 0.6 * before)
    fell = record.cost - s.fits.cost > 100 * epsilon(step) * abs(s.fits.cost)
    gained = fell | (size < 0.6 * before) | (onward & idle)
    stalls, escapes = (record.stalls + 1) * ~gained, (record.escapes + 1) * (onward & idle)
    return _Record(step, s.fits.cost, stalls, escapes)


def _finished(task: Task, s: _State, step: Array, gain: Array) -> tuple[Array, Array]:
    """theta and the cost after a last step, which is too small to need a trial."""
    theta = task.terms.clip(s.fits.theta + step)
    if task.terms.l1 is not None:
        # At a lam where a coefficient is about to enter, rounding must not let it in.
        error = abs(step) + 16 * epsilon(step) * (abs(theta) + task.unit(s.trial.target)[:, None])
        unclear = abs(theta) <= error.max(-1, keepdims=True)
        theta = task.terms.clip(jnp.where(unclear & (s.lam[:, None] * task.terms.l1 > 0), 0, theta))
    return theta, s.fits.cost - gain / 2


def _gain(task: Task, s: _State, step: Array) -> Array:
    return -(s.gradient * step).sum(-1) - _l1_change(task, s.lam, s.fits.theta, step)


def _accelerated(task: Task, s: _State, step: Array, usable: Array) -> tuple[Array, Secants]:
    """The step, corrected from earlier ones with the same Hessian if it still goes downhill."""
    theta = s.fits.theta
    secants = s.secants.extended(theta, step, usable & s.moved & ~s.stale & (s.fits.steps > 1))
    extra, end = secants.correction(), theta + step
    if task.terms.l1 is not None:
        extra = jnp.where((task.terms.l1 > 0) & (end * (end + extra) <= 0), 0, extra)
    if task.terms.lower is not None:
        inside = (end > task.terms.lower) & (end < task.terms.upper)
        extra = jnp.where(inside & (task.terms.clip(end + extra) == end + extra), extra, 0)
    downhill = _gain(task, s, step + extra) > 0.1 * _gain(task, s, step)
    return jnp.where(downhill[:, None], step + extra, step), secants


@kernel()
def _propose(task: Task, s: _State, metric: Metric, price: float) -> _State:
    """Find each lane's next step, and with it which lanes are done."""
    fits, target, (tol, aim, max_steps) = s.fits, s.trial.target, task.limits
    running, eps = fits.code == RUNNING, epsilon(s.lam)
    ask = Ask(s.trial._replace(theta=fits.theta), s.lam, s.gradient, s.kappa, running, s.length)
    step, trusted, doubt, singular = metric.answer(task, ask)
    step = jnp.where(running[:, None], step - task.shift(fits.theta + step), 0)
    size, secants = task.residual(step, fits.theta, target), s.secants
    if not (task.family.quadratic or task.family.flat or isinstance(metric, Unstored)):
        step, secants = _accelerated(task, s, step, trusted)
        size = jnp.maximum(size, task.residual(step, fits.theta, target))
    residual = jnp.where(trusted, jnp.maximum(size, doubt), jnp.maximum(size, 1))
    gain = _gain(task, s, step)
    exact = s.fresh | (trusted & (task.family.quadratic or isinstance(metric, Unstored)))

    # Separable classes: full-size steps in one direction, which no penalty resists, gain nothing.
    resisted = s.lam * task.terms.value(step) > 0.5e-4 * abs(gain)
    idle = gain < eps ** (0.75 if isinstance(metric, Factored) else 0.5) * abs(s.first_cost)
    idle &= ~resisted & (size > tol) & (not task.family.location)
    record = _choose(exact & s.moved, _updated(s.record, s, step, idle), s.record)
    stuck = (record.stalls >= 4) | (exact & (s.length < 1e-14)) | ~jnp.isfinite(size)
    last = stuck | (fits.steps >= max_steps)
    met = (residual <= aim) | ((residual <= tol) & (last | (record.stalls > 0)))
    code = jnp.select(
        [~running, met & singular, met, record.escapes >= 3, last],
        [fits.code, *map(int, (Status.ILL_POSED, Status.CONVERGED, SEPARABLE, Status.MAX_STEPS))],
        RUNNING,
    )
    theta, cost = _choose(running & met, _finished(task, s, step, gain), fits[:2])

    # A new Hessian is worth it if the iterations that remain at this rate would cost more.
    rate = jnp.log(jnp.minimum(residual / fits.residual, 1))
    slow = (jnp.log(aim / residual) < (price + 2) * rate) | ~s.moved | (idle & (size > 1e-4))
    slow = (code == RUNNING) & ((slow & ~exact) | ~trusted | (task.family.flat & ~s.moved))
    slow |= (code == RUNNING) & (price < 2) & (not task.family.quadratic)
    leader = _median(slow)
    damping = s.trial.damping * jnp.where(s.moved[leader], 1 / 4, 8) ** slow.any()
    point = task.terms.clip(theta + (s.length * (code == RUNNING))[:, None] * step)
    trial = Point(point, target, jnp.clip(damping, eps**0.75, 1).astype(step.dtype))
    return s._replace(
        fits=Fits(theta, cost, jnp.where(running, residual, fits.residual), fits.steps, code),
        step=step,
        gain=gain,
        trial=trial,
        record=record,
        secants=secants,
        leader=leader,
        stale=slow.any(),
        likely=_lane(trial, leader),
        going=(code == RUNNING).any(),
    )


def newton(loss: Any, task: Task, metric: Metric, lanes: Lanes) -> tuple[Metric, Fits]:
    """Solve every lane. The metric comes back, for neighbouring lanes to start from."""

    def iterate(carry: tuple[_State, Any]) -> tuple[_State, Metric]:
        s, metric = carry
        values = loss.values(task, s.trial, s.likely if loss.streamed and s.stale else None)
        s, at, origin = _judge(task, s, values)
        if not isinstance(metric, Unstored):
            old, shared = metric, len(s.lam) > 1
            metric = when(s.stale, lambda: old.rebuilt(loss, task, at, origin, shared), old)
        return _propose(task, s, metric, price), metric

    price = loss.price(task, len(lanes.lam))
    built_for = lanes.target[0] if isinstance(metric, Unstored) else metric.origin.target
    s, metric = loop(
        lambda carry: carry[0].going, iterate, (_start(task, lanes, built_for), metric)
    )
    return metric, s.fits
