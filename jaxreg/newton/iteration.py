"""One iteration of proximal Newton (Lee, Sun and Saunders, 2014), for a batch of fits.

It is a pure function. It tries the last step in one pass over the rows, refreshes a shared Hessian
that serves badly, finds the next step, and stops the fits that are done.
"""

from typing import NamedTuple

from jaxreg.linalg.arrays import Array, dot, namespace
from jaxreg.linalg.loops import choose, chosen_lazily
from jaxreg.newton import line_search, sharing, stopping, subproblem, wild_rows
from jaxreg.newton.anderson import Memory
from jaxreg.newton.hessians.protocol import Hessian
from jaxreg.newton.methods import Method
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.sharing import Shared, Use
from jaxreg.newton.state import Outcome, Point, TrialStep
from jaxreg.newton.stopping import Progress
from jaxreg.objective.penalties.elastic import stopped
from jaxreg.objective.status import RUNNING, Status

_USEFUL = 0.1  # an accelerated step must keep this share of the predicted decrease
_MOST_DAMPED = 1e4  # damping may add so many times its own curvature to a row, and more in float64
_PATIENCE = 4  # most fits have converged by this step, and need no watching before it


class State(NamedTuple):
    outcome: Outcome
    point: Point
    trial: TrialStep
    first_cost: Array
    progress: Progress
    use: Use | None  # of a shared Hessian
    spread: Array | None  # of the heavy-tailed columns, under the last Hessian


def first_state(problem: ScaledProblem, method: Method, start: Array, stale: Array | bool) -> State:
    """Fits that have yet to evaluate their start. A `stale` shared Hessian is built there."""
    xp, theta = namespace(start), problem.centring()(problem.penalty.clip(start * problem.live))
    outcome, still = Outcome.blank(theta), xp.zeros_like(theta)
    zero, never, count = xp.zeros_like(outcome.cost), outcome.singular, outcome.steps
    hessians = xp.zeros((*theta.shape, problem.size), theta.dtype) if method.own_matrices else None
    damping = zero + problem.family.needs_damping
    use = Use(wants=never | stale, owns=never, memory=Memory.empty(theta))
    return State(
        outcome=outcome,
        point=Point(theta, cost=outcome.cost, gradient=still, damping=damping, hessians=hessians),
        trial=TrialStep(step=still, size=zero, decrease=zero, length=zero + 1, damping=damping),
        first_cost=zero,
        progress=Progress(step=still, cost=outcome.cost, stalls=count, ray_steps=count),
        use=None if method.price is None else use,
        spread=None if problem.bulk is None else still + xp.inf,
    )


def _on_trial(problem: ScaledProblem, point: Point, trial: TrialStep, step: Array) -> TrialStep:
    change = problem.penalty.change(point.theta, step, problem.lam)[:, None]
    size = problem.relative(step, point.theta)
    return trial._replace(step=step, size=size, decrease=-dot(point.gradient, step) - change)


def _accelerated(
    problem: ScaledProblem, point: Point, plain: TrialStep, memory: Memory
) -> TrialStep:
    """The step with Anderson's correction, if it then still goes downhill."""
    extra, penalty = memory.correction(), problem.penalty
    step = plain.step + extra
    if penalty.traits.kinked:
        extra *= penalty.active(memory.end, problem.lam)
        step = stopped(penalty, memory.end, extra, problem.lam) - point.theta
    trial = _on_trial(problem, point, plain, step)
    trial = trial._replace(size=namespace(step).maximum(trial.size, plain.size))
    return choose(trial.decrease > _USEFUL * plain.decrease, trial, plain)


class _Curvature(NamedTuple):
    """The Hessian that an iteration steps by."""

    hessian: Hessian
    exact: Array  # for each fit, whether it is its own at this theta
    understated: Array | float  # by how many times its steps may fall short of the error


def _own_curvature(problem: ScaledProblem, method: Method, point: Point) -> _Curvature:
    return _Curvature(
        hessian=method.build(problem, point),
        exact=namespace(point.cost).ones(point.cost.shape, bool),
        understated=_damped(problem, point.damping),
    )


def _shared_curvature(
    problem: ScaledProblem, method: Method, point: Point, use: Use, shared: Shared
) -> _Curvature:
    stale = 1.0 if problem.family.quadratic else shared.staleness(problem, point.theta)
    return _Curvature(
        hessian=shared.hessian,
        exact=use.owns | method.constant,
        understated=stale * _damped(problem, shared.damping),
    )


def _damped(problem: ScaledProblem, damping: Array) -> Array | float:
    """How many times too steep damping may have made a Hessian."""
    if problem.family.needs_damping:
        return 1.0
    return 1 + max(_MOST_DAMPED, problem.eps**-0.5) * damping


def _judged(
    problem: ScaledProblem, state: State, residual: Array, fresh: Array, singular: Array
) -> tuple[Outcome, Progress, Array]:
    """Each fit's outcome at a new point and trial, its progress, and whether its step is idle.

    Progress is only read from `fresh` steps, which a fit has found with a Hessian of its own.
    """
    before, point, trial, first_cost, progress, *_ = state
    watched = (before.code == RUNNING) & (before.steps >= _PATIENCE)
    idle = chosen_lazily(
        watched, lambda: stopping.is_idle(problem, point, trial, first_cost), watched
    )
    progress = chosen_lazily(
        watched & fresh,
        lambda: state.progress.after(problem, point, trial.step, idle),
        progress,
    )
    code = stopping.verdict(problem, residual, trial, progress, before.steps + 1)
    met, xp = code == Status.CONVERGED, namespace(code)
    theta = chosen_lazily(
        met, lambda: stopping.last_step(problem, point.theta, trial.step), point.theta
    )
    # The null model has overflowed too, if the cost is still infinite after the first step.
    overflowed = (point.cost == xp.inf) & (before.steps > 0)
    outcome = Outcome(
        theta=theta,
        cost=point.cost - met * trial.decrease / 2,
        residual=residual,
        steps=before.steps + 1,
        code=xp.where(overflowed, int(Status.DIVERGED), code),
        singular=singular,
    )
    return outcome, progress, idle


def iterate(
    problem: ScaledProblem, method: Method, state: State, shared: Shared | None
) -> tuple[State, Shared | None]:
    xp, before, use = namespace(state.point.theta), state.outcome, state.use
    running = before.code == RUNNING

    # 1. Try the last step. A start that overflows gives way to the null model.
    point, trial, moved = line_search.search(problem, state.point, state.trial)
    lost = point.cost == xp.inf
    point = point._replace(theta=xp.where(lost, problem.null, point.theta))
    first_cost = xp.where(state.point.cost == xp.inf, xp.abs(point.cost), state.first_cost)

    # 2. Choose the Hessian.
    if use is None:
        curvature = _own_curvature(problem, method, point)
    else:
        kept = use.owns & ~moved & running
        use = use._replace(wants=use.wants & running, owns=kept)
        if method.refreshes or shared is None:
            use, shared = sharing.refreshed(
                problem, point, use, shared, method.build, method.at_once
            )
        curvature = _shared_curvature(problem, method, point, use, shared)
        trial = trial._replace(length=xp.where(use.owns & ~kept, 1, trial.length))
    problem = problem.under_curvature(curvature.hessian.diagonal).measured_at(point.theta)

    # 3. Find the next step.
    step = subproblem.newton_step(problem, curvature.hessian, point, running & ~lost, before.steps)
    trial = plain = _on_trial(problem, point, trial, step.direction)
    if use is not None and method.accelerated:
        use = use._replace(memory=(memory := use.memory.after(point.theta, trial.step)))
        known = moved & memory.has_learnt
        trial = chosen_lazily(known, lambda: _accelerated(problem, point, plain, memory), plain)

    # 4. Stop the fits that are done.
    floor = xp.maximum(step.floor, stopping.support_error(problem, point.theta))
    fresh = curvature.exact & moved
    doubt = wild_rows.residual_floor(problem, point, trial.step, state.spread, fresh)
    floor = xp.maximum(floor, doubt)
    residual = xp.where(lost, xp.inf, xp.maximum(trial.size * curvature.understated, floor))
    spread = None if problem.spread is None else xp.broadcast_to(problem.spread, point.theta.shape)
    state = state._replace(point=point, trial=trial, first_cost=first_cost, spread=spread)
    outcome, progress, idle = _judged(problem, state, residual, fresh, step.singular)

    # 5. Let those that fare badly ask for a new shared Hessian.
    if use is not None and method.constant:
        use = use._replace(wants=use.wants & False)
    elif use is not None and method.price is not None:
        slow = sharing.too_slow(residual, before.residual, problem.goal, method.price)
        wants = xp.where(moved, slow | idle, ~use.owns) | problem.family.needs_damping
        # A fit whose own Hessian needed damping is in a stretch where curvature changes quickly.
        wants |= use.owns & (trial.damping > 0)
        use = use._replace(wants=wants)
    outcome = choose(running, outcome, before)
    return state._replace(outcome=outcome, progress=progress, use=use), shared
