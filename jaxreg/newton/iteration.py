"""One iteration of proximal Newton (Lee, Sun and Saunders, 2014), for a batch of fits.

It is a pure function. It tries the last step in one pass over the rows, refreshes a shared Hessian
that serves badly, finds the next step, and stops the fits that are done.
"""

from typing import NamedTuple

from jaxreg.linalg.arrays import Array, dot, namespace
from jaxreg.linalg.loops import choose, chosen_lazily
from jaxreg.newton import line_search, sharing, stopping, subproblem
from jaxreg.newton.anderson import Memory
from jaxreg.newton.methods import Method
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.sharing import Shared, Use
from jaxreg.newton.state import Outcome, Point, Trial
from jaxreg.newton.stopping import Progress
from jaxreg.objective.penalties.elastic import stopped
from jaxreg.objective.status import RUNNING, Status

_USEFUL = 0.1  # an accelerated step must keep this share of the predicted decrease
_MOST_DAMPED = 1e4  # how many times its own curvature damping may add to a badly fitted row
_PATIENCE = 4  # most fits have converged by this step, and need no watching before it


class State(NamedTuple):
    outcome: Outcome
    point: Point
    trial: Trial
    first_cost: Array
    progress: Progress
    use: Use | None  # of a shared Hessian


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
        trial=Trial(step=still, size=zero, decrease=zero, length=zero + 1, damping=damping),
        first_cost=zero,
        progress=Progress(step=still, cost=outcome.cost, stalls=count, ray_steps=count),
        use=None if method.price is None else use,
    )


def _on_trial(problem: ScaledProblem, point: Point, trial: Trial, step: Array) -> Trial:
    change = problem.penalty.change(point.theta, step, problem.lam)[:, None]
    size = problem.relative(step, point.theta)
    return trial._replace(step=step, size=size, decrease=-dot(point.gradient, step) - change)


def _accelerated(problem: ScaledProblem, point: Point, plain: Trial, memory: Memory) -> Trial:
    """The step with Anderson's correction, if it then still goes downhill."""
    extra, penalty = memory.correction(), problem.penalty
    step = plain.step + extra
    if penalty.traits.kinked:
        extra *= penalty.active(memory.end, problem.lam)
        step = stopped(penalty, memory.end, extra, problem.lam) - point.theta
    trial = _on_trial(problem, point, plain, step)
    trial = trial._replace(size=namespace(step).maximum(trial.size, plain.size))
    return choose(trial.decrease > _USEFUL * plain.decrease, trial, plain)


def iterate(
    problem: ScaledProblem, method: Method, state: State, shared: Shared | None
) -> tuple[State, Shared | None]:
    xp, family, before = namespace(state.point.theta), problem.family, state.outcome
    running, use = before.code == RUNNING, state.use
    point, trial, moved = line_search.search(problem, state.point, state.trial)

    # A start that overflows gives way to the null model. If that does too, all is lost.
    lost = point.cost == xp.inf
    hopeless = lost & (before.steps > 0)
    point = point._replace(theta=xp.where(lost, problem.null, point.theta))
    first_cost = xp.where(state.point.cost == xp.inf, abs(point.cost), state.first_cost)

    # The Hessian: each fit's own, or a shared one whose steps may understate the error.
    exact, doubt, damping = running, 1.0, point.damping
    if use is None:
        hessian = method.build(problem, point)
    else:
        kept = use.owns & ~moved & running
        use = use._replace(wants=use.wants & running, owns=kept)
        use, shared = sharing.refreshed(problem, point, use, shared, method.build)  # type: ignore[arg-type]
        hessian, exact, damping = shared.hessian, use.owns | method.constant, shared.damping
        doubt = doubt if family.quadratic else shared.staleness(problem, point.theta)
        trial = trial._replace(length=xp.where(use.owns & ~kept, 1, trial.length))
    if not family.needs_damping:
        doubt *= 1 + _MOST_DAMPED * damping

    step = subproblem.newton_step(problem, hessian, point, running & ~lost, before.steps)
    trial = _on_trial(problem, point, trial, step.direction)
    if use is not None and method.accelerated:
        use = use._replace(memory=(memory := use.memory.after(point.theta, trial.step)))
        plain, known = trial, moved & memory.changes.any((1, 2))[:, None]
        trial = chosen_lazily(known, lambda: _accelerated(problem, point, plain, memory), plain)
    floor = xp.maximum(step.floor, stopping.support_error(problem, point.theta))
    residual = xp.where(lost, xp.inf, xp.maximum(trial.size * doubt, floor))

    watched, progress = running & (before.steps >= _PATIENCE), state.progress
    idle = chosen_lazily(watched, lambda: stopping.is_idle(problem, point, trial, first_cost), lost)
    progress = chosen_lazily(
        watched & exact & moved,
        lambda: progress.after(problem, point.cost, trial.step, idle),
        progress,
    )
    code = stopping.verdict(problem, residual, trial, progress, before.steps + 1)
    met = code == Status.CONVERGED
    outcome = Outcome(
        theta=chosen_lazily(
            met, lambda: stopping.last_step(problem, point.theta, trial.step), point.theta
        ),
        cost=point.cost - met * trial.decrease / 2,
        residual=residual,
        steps=before.steps + 1,
        code=xp.where(hopeless, int(Status.DIVERGED), code),
        singular=step.singular,
    )
    if use is not None and method.price is not None:
        slow = sharing.too_slow(residual, before.residual, problem.goal, method.price)
        slow |= ~moved | idle | family.needs_damping
        use = use._replace(
            wants=slow & (moved | ~use.owns | family.needs_damping) & (not method.constant)
        )
    state = State(choose(running, outcome, before), point, trial, first_cost, progress, use)
    return state, shared
