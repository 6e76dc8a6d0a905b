"""Proximal Newton for a batch of lanes (Lee, Sun and Saunders, 2014).

Each iteration makes one pass over the rows. It accepts or shortens the steps on trial, rebuilds
the shared Hessian if that serves badly, finds the next steps, and stops the lanes that are done.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.linalg.arrays import Array, epsilon
from jaxreg.objective.status import RUNNING, Status, Tolerances
from jaxreg.solvers.control import choose, lazy_cond
from jaxreg.solvers.curvature import Hessian
from jaxreg.solvers.local_model import Secant, Step, StepRequest
from jaxreg.solvers.results import Fits
from jaxreg.solvers.scaled import Loss, ScaledProblem, dot, gram_loss, largest
from jaxreg.solvers.stopping import Progress, is_idle, verdict

# Armijo's share of the predicted decrease that a step must deliver.
_ARMIJO = 1e-4
# Near the optimum the cost is all rounding, so a step this short is judged by the slope at its
# end, which may overshoot by this share (Hager and Zhang, 2005).
_SHORT_STEP, _OVERSHOOT = 1e-2, 0.8
# A line search that has come down to this length has failed.
_SHORTEST = 1e-14
# A pass costs as much as so many columns of a Hessian: to read X, and for each lane.
_COLUMNS_READ, _COLUMNS_A_LANE = 10, 2
# Even a new Hessian needs a few passes. The cap keeps slow lanes from using up their steps.
_FEW_PASSES, _MOST_PASSES = 3, 20
# An idle step of this size may be a ray, which only a lane's own Hessian can confirm.
_RAY_SIZE = 1e-4

# From theta and the damping to the loss, with its gradient.
Evaluate = Callable[[Array, Array | None], Loss]


class _Trial(NamedTuple):
    direction: Array
    decrease: Array  # what the whole step promises, to first order
    length: Array  # the share of it that is on trial


class _Sharing(NamedTuple):
    """Whose Hessian the lanes use."""

    anchor: Array  # the lane to build the next one at
    stale: Array  # whether to build it
    own: Array  # for each lane, whether the present one was built at its theta
    damping: Array | None  # for a family that needs it


class State(NamedTuple):
    fits: Fits
    loss: Loss  # at fits.theta
    first_cost: Array
    trial: _Trial
    progress: Progress
    sharing: _Sharing
    hessian: Hessian


def _line_search(
    problem: ScaledProblem, lam: Array, evaluate: Evaluate, state: State
) -> tuple[State, Array, Secant]:
    """Evaluate the steps on trial, and accept or shorten each. Also says which moved, and how."""
    fits, (direction, decrease, length) = state.fits, state.trial
    running, first = fits.code == RUNNING, fits.steps == 0
    theta = problem.penalty.clip(fits.theta + length * direction)
    loss = evaluate(theta, state.sharing.damping)
    loss = loss._replace(mean_curvature=jnp.where(loss.mean_curvature > 0, loss.mean_curvature, 1))
    cost = loss.value + problem.penalty.value(theta, lam)[:, None]

    bend = loss.gradient - state.loss.gradient + problem.penalty.curvature(lam) * length * direction
    slope, rounding = dot(bend, direction) - decrease, 10 * epsilon(cost) * jnp.abs(fits.cost)
    good = cost <= fits.cost - _ARMIJO * length * decrease
    short = length * fits.residual < _SHORT_STEP
    if not problem.penalty.convex:  # a part of the step may then cost more than its share
        short &= length == 1
    good |= short & (slope <= _OVERSHOOT * decrease)
    good |= (decrease <= rounding) & (cost <= fits.cost + rounding)
    finite = jnp.isfinite(cost + dot(loss.gradient, 0 * theta))
    moved = running & finite & (good | first)

    fits = Fits(
        theta=jnp.where(moved, theta, fits.theta),
        cost=jnp.where(moved, cost, fits.cost),
        residual=fits.residual,
        steps=fits.steps + running,
        code=jnp.where(first & ~finite, int(Status.DIVERGED), fits.code),
    )
    state = state._replace(
        fits=fits,
        loss=choose(moved, loss, state.loss),
        first_cost=jnp.where(first, cost, state.first_cost),
        trial=state.trial._replace(length=jnp.where(moved, jnp.minimum(2 * length, 1), length / 4)),
        sharing=state.sharing._replace(own=state.sharing.own & ~(moved & (largest(direction) > 0))),
    )
    return state, moved, Secant(step=length * direction, change=bend)


def _hand_over(problem: ScaledProblem, state: State) -> State:
    """Give the next Hessian to the anchor, whose line search then starts afresh."""
    (anchor, stale, own, _), running = state.sharing, state.fits.code == RUNNING
    # A lane keeps its own Hessian until it has moved: two that took turns might never do so.
    stale &= problem.family.needs_damping | ~(own & running).any()
    heir = stale & (jnp.arange(len(own))[:, None] == anchor)
    return state._replace(
        trial=state.trial._replace(length=jnp.where(heir & ~own, 1, state.trial.length)),
        sharing=state.sharing._replace(stale=stale, own=jnp.where(stale, heir, own)),
    )


def _predicted_decrease(problem: ScaledProblem, lam: Array, state: State, step: Array) -> Array:
    second_order = problem.penalty.curvature(lam) * step / 2
    penalty_change = problem.penalty.change(state.fits.theta, step, lam)[:, None]
    return dot(second_order - state.loss.gradient, step) - penalty_change


def _last_step(problem: ScaledProblem, lam: Array, theta: Array, step: Array) -> Array:
    """theta after a step that is too small to need a trial."""
    theta = theta + step
    if problem.penalty.selects:
        # At a lam where a coefficient is about to enter, rounding must not let it in.
        error = largest(jnp.abs(step) + 16 * epsilon(step) * (jnp.abs(theta) + problem.unit))
        theta = jnp.where(
            (jnp.abs(theta) <= error) & (lam * problem.penalty.l1_weights() > 0), 0, theta
        )
    return problem.penalty.clip(theta)


def _hessian_price(problem: ScaledProblem, lanes: int) -> float:
    """What a new Hessian costs, in iterations, or 0 if a lone lane should always have one."""
    price = (
        problem.penalty.size * problem.family.n_outputs / (_COLUMNS_READ + _COLUMNS_A_LANE * lanes)
    )
    return 0 if lanes == 1 and price < _FEW_PASSES else min(price, _MOST_PASSES)


def _too_slow(price: float, residual: Array, before: Array, goal: float) -> Array:
    """Whether the iterations that remain at this rate would cost more than a new Hessian."""
    if not price:
        return jnp.ones(residual.shape, bool)
    rate = jnp.log(jnp.minimum(residual / before, 1))
    return jnp.log(goal / residual) < (price + _FEW_PASSES) * rate


def _next_sharing(sharing: _Sharing, wanted: Array, moved: Array) -> _Sharing:
    """Anchor at the middle lane of those that want a Hessian. Damp as Levenberg and Marquardt."""
    anchor, damping = sharing.anchor, sharing.damping
    if len(wanted) > 1:
        anchor = (2 * wanted.cumsum() >= wanted.sum()).argmax().astype(jnp.int32)
    if damping is not None:
        changed = jnp.where(moved[anchor, 0], damping / 4, damping * 8)
        damping = jnp.where(wanted.any(), changed.clip(epsilon(damping) ** 0.75, 1), damping)
    return sharing._replace(anchor=anchor, stale=jnp.any(wanted), damping=damping)


def _advance(
    problem: ScaledProblem, lam: Array, limits: Tolerances, state: State, step: Step, moved: Array
) -> State:
    """Stop the lanes that are done, and put the others' steps on trial."""
    fits, length, running = state.fits, state.trial.length, state.fits.code == RUNNING
    direction = step.direction - problem.common_class_shift(fits.theta + step.direction)
    size, exact = problem.residual(direction, fits.theta), step.exact | state.sharing.own
    residual = jnp.maximum(size, jnp.where(step.trusted, step.error_floor, 1))
    decrease = _predicted_decrease(problem, lam, state, direction)

    idle = (size > limits.tol) & is_idle(
        problem, lam, fits.theta, direction, decrease, state.first_cost
    )
    progress = choose(
        exact & moved, state.progress.after(direction, fits.cost, idle), state.progress
    )
    stuck = (exact & (length < _SHORTEST)) | ~jnp.isfinite(size) | (fits.steps >= limits.max_steps)
    code, met = verdict(residual, progress, stuck, step.singular, limits)
    code, met = jnp.where(running, code, fits.code), met & running

    slow = _too_slow(_hessian_price(problem, len(lam)), residual, fits.residual, limits.inner_tol)
    slow |= ~moved | (idle & (size > _RAY_SIZE))
    wanted = (slow & ~exact) | ~step.trusted | (problem.family.needs_damping & ~moved)
    return state._replace(
        fits=Fits(
            theta=jnp.where(met, _last_step(problem, lam, fits.theta, direction), fits.theta),
            cost=jnp.where(met, fits.cost - decrease / 2, fits.cost),
            residual=jnp.where(running, residual, fits.residual),
            steps=fits.steps,
            code=code,
        ),
        trial=_Trial(jnp.where(code == RUNNING, direction, 0), decrease=decrease, length=length),
        progress=progress,
        sharing=_next_sharing(state.sharing, wanted & (code == RUNNING), moved),
    )


def first_state(
    problem: ScaledProblem, lam: Array, theta: Array, hessian: Hessian, blank: Array | bool
) -> State:
    """Lanes that have yet to evaluate theta. A `blank` Hessian is built there."""
    zero, still = jnp.zeros_like(lam), jnp.zeros_like(theta)
    one, unknown, count = zero + 1, zero + jnp.inf, jnp.zeros(lam.shape, jnp.int32)
    return State(
        fits=Fits.running(theta),
        loss=Loss(value=zero, gradient=still, mean_curvature=one),
        first_cost=zero,
        trial=_Trial(direction=still, decrease=zero, length=one),
        progress=Progress(direction=still, cost=unknown, stalls=count, ray_steps=count),
        sharing=_Sharing(
            anchor=jnp.int32((len(lam) - 1) // 2),
            stale=jnp.asarray(blank),
            own=count > 0,
            damping=one[0, 0] if problem.family.needs_damping else None,
        ),
        hessian=hessian,
    )


def is_running(state: State) -> Array:
    return (state.fits.code == RUNNING).any()


def iterate(
    problem: ScaledProblem, lam: Array, limits: Tolerances, evaluate: Evaluate, state: State
) -> State:
    """One iteration, which calls `evaluate` once."""
    state, moved, secant = _line_search(problem, lam, evaluate, state)
    state = _hand_over(problem, state)
    secant = choose(moved & ~state.sharing.own, secant, jax.tree.map(jnp.zeros_like, secant))
    request = StepRequest(
        theta=state.fits.theta,
        loss=state.loss,
        lam=lam,
        running=state.fits.code == RUNNING,
        length=state.trial.length,
        damping=state.sharing.damping,
        secant=secant if _hessian_price(problem, len(lam)) else None,
        tol=limits.inner_tol,
    )
    old, anchor = state.hessian, state.sharing.anchor
    hessian = lazy_cond(state.sharing.stale, lambda: old.rebuilt(problem, request, anchor), old)
    step = hessian.step(problem, request)
    return _advance(problem, lam, limits, state._replace(hessian=hessian), step, moved)


def newton(
    problem: ScaledProblem,
    lam: Array,
    theta: Array,
    limits: Tolerances,
    hessian: Hessian,
    blank: Array | bool,
) -> tuple[Fits, Hessian]:
    """Solve each lane from its theta. The Hessian comes back, for the next batch to start with."""

    def evaluate(theta: Array, damping: Array | None) -> Loss:
        # In float32, X'X is good enough for a Hessian, but the gradient must come from the rows.
        if problem.gram is not None and theta.dtype == np.float64:
            return gram_loss(problem.gram, theta)
        return problem.loss(theta, damping)

    start = first_state(problem, lam, theta, hessian, blank)
    end = jax.lax.while_loop(is_running, partial(iterate, problem, lam, limits, evaluate), start)
    return end.fits, end.hessian
