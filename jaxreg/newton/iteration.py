"""One iteration of proximal Newton (Lee, Sun and Saunders, 2014), for a batch of fits.

Both drivers run this loop, in which `shared` is the batch's shared Hessian, if it has one:

    state = first_state(problem, method, start, stale=True)
    while (state.outcome.code == RUNNING).any():
        state, shared = iterate(problem, method, state, shared)

A textbook iteration finds a step and then searches along it. This one is cut at another place: it
first tries the step that the last iteration found, and then finds the next. The pass over the rows
that tests a step thus also gives the gradient for the next one. The very first trial step is 0,
so the first iteration evaluates the start.

The package's docstring defines terms and shapes.
"""

from typing import NamedTuple

from jaxreg.linalg.arrays import Array, dot, namespace
from jaxreg.linalg.loops import choose, choose_lazily
from jaxreg.newton import line_search, outliers, sharing, stopping, subproblem
from jaxreg.newton.anderson import AndersonHistory
from jaxreg.newton.hessians.protocol import Hessian, Step
from jaxreg.newton.methods import Method
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.sharing import Shared, SharingState
from jaxreg.newton.state import Outcome, Point, TrialStep
from jaxreg.newton.stopping import Progress
from jaxreg.objective.penalties.elastic import step_to_breakpoints
from jaxreg.objective.status import RUNNING, Status

# An accelerated step must keep this fraction of the plain step's predicted decrease, so that it
# goes clearly downhill. The exact value is a tuning choice.
_MIN_ACCELERATED_DECREASE = 0.1

# Full damping is taken to multiply a row's curvature by up to this much, or by 1 / sqrt(eps) if
# that is more. The estimate is cautious, so that a damped fit does not stop on a short step.
_MAX_DAMPING_STEEPNESS = 1e4

# A fit with a good start often converges within this many steps, so stalls and rays (`stopping.py`)
# are not looked for any sooner.
_STEPS_BEFORE_MONITORING = 4


class State(NamedTuple):
    """All that a batch carries from one iteration to the next. Each array has a row for each fit.

    The host driver relies on that to drop the fits that have ended.
    """

    outcome: Outcome
    point: Point
    trial: TrialStep
    initial_cost: Array  # |J| at the start, which is the scale for a negligible gain
    progress: Progress
    use: SharingState | None  # each fit's use of the shared Hessian; None if there is none
    spread: Array | None  # `problem.spread` under the last Hessian; see `outliers.py`


class _ChosenHessian(NamedTuple):
    """The Hessian that an iteration steps by, and how well it describes each fit."""

    hessian: Hessian
    exact: Array  # whether it is the fit's own Hessian at its current theta
    steepness: Array | float  # how many times too steep it may be, and so its steps too short


def first_state(problem: ScaledProblem, method: Method, start: Array, stale: Array | bool) -> State:
    """Return the state of fits that have yet to evaluate `start`, of shape (fits, entries).

    If `stale` is true, the first iteration builds a new shared Hessian at the start.
    """
    xp = namespace(start)
    centre = problem.centring()
    theta = centre(problem.penalty.clip(start * problem.live))

    # The cost starts as infinite, so the first line search accepts any finite value.
    outcome = Outcome.blank(theta)
    zero_rows = xp.zeros_like(theta)
    zero = xp.zeros_like(outcome.cost)
    zero_count = outcome.steps
    all_false = outcome.singular

    hessians = None
    if method.matrix_per_fit:
        hessians = xp.zeros((*theta.shape, problem.size), theta.dtype)
    damping = zero + problem.family.needs_damping  # 1 if the family needs it, and else 0
    point = Point(theta, cost=outcome.cost, gradient=zero_rows, damping=damping, hessians=hessians)
    trial = TrialStep(
        step=zero_rows,
        relative_size=zero,
        predicted_decrease=zero,
        length=zero + 1,
        damping=damping,
    )
    sharing_state = SharingState(
        wants_refresh=all_false | stale,
        built_here=all_false,
        anderson=AndersonHistory.empty(theta),
    )
    progress = Progress(step=zero_rows, cost=outcome.cost, stalls=zero_count, ray_steps=zero_count)
    return State(
        outcome=outcome,
        point=point,
        trial=trial,
        initial_cost=zero,
        progress=progress,
        use=None if method.price is None else sharing_state,
        spread=None if problem.bulk is None else zero_rows + xp.inf,
    )


def iterate(
    problem: ScaledProblem, method: Method, state: State, shared: Shared | None
) -> tuple[State, Shared | None]:
    """Return the state and the shared Hessian after one more iteration. Nothing is modified."""
    xp = namespace(state.point.theta)
    previous = state.outcome
    running = previous.code == RUNNING
    sharing_state = state.use

    # 1. Try the last step. A start at which J overflows is replaced by the null model.
    point, trial, moved = line_search.search(problem, state.point, state.trial)
    overflowed = point.cost == xp.inf
    point = point._replace(theta=xp.where(overflowed, problem.null, point.theta))
    at_start = state.point.cost == xp.inf
    initial_cost = xp.where(at_start, xp.abs(point.cost), state.initial_cost)

    # 2. Choose the Hessian: build each fit's own, or keep or rebuild the shared one.
    if sharing_state is None:
        chosen = _individual_hessians(problem, method, point)
    else:
        was_exact = sharing_state.built_here & ~moved & running
        sharing_state = sharing_state._replace(
            wants_refresh=sharing_state.wants_refresh & running, built_here=was_exact
        )
        if method.refreshes or shared is None:
            sharing_state, shared = sharing.refresh(
                problem, point, sharing_state, shared, method.build, method.at_once
            )
        chosen = _shared_hessian(problem, method, point, sharing_state, shared)

        # Backtracking under another fit's Hessian says nothing about a step by the fit's own.
        newly_exact = sharing_state.built_here & ~was_exact
        trial = trial._replace(length=xp.where(newly_exact, 1, trial.length))

    problem = problem.with_spread(chosen.hessian.diagonal)
    problem = problem.with_error_scale_cached(point.theta)

    # 3. Find the next step, by minimizing the penalty plus a quadratic model of the loss.
    needs_step = running & ~overflowed
    step = subproblem.newton_step(problem, chosen.hessian, point, needs_step, previous.steps)
    trial = _with_step(problem, point, trial, step.direction)
    if sharing_state is not None and method.accelerated:
        history = sharing_state.anderson.updated(point.theta, trial.step)
        sharing_state = sharing_state._replace(anderson=history)
        trial = _accelerate(problem, point, trial, history, moved)

    # 4. Estimate each fit's error from that step, and stop the fits that are done.
    fresh = chosen.exact & moved
    floor = _residual_floor(problem, point, trial, step, state.spread, fresh)
    residual = xp.maximum(trial.relative_size * chosen.steepness, floor)
    residual = xp.where(overflowed, xp.inf, residual)

    spread = None if problem.spread is None else xp.broadcast_to(problem.spread, point.theta.shape)
    state = state._replace(point=point, trial=trial, initial_cost=initial_cost, spread=spread)
    progress, on_plateau = _monitor(problem, state, fresh)
    state = state._replace(progress=progress)
    outcome = _new_outcome(problem, state, residual, step.singular)

    # 5. Let the fits that the shared Hessian serves badly ask for a new one.
    if sharing_state is not None:
        wants_refresh = _wants_refresh(
            problem, method, sharing_state, state, residual, moved, on_plateau
        )
        sharing_state = sharing_state._replace(wants_refresh=wants_refresh)

    # A compiled batch goes on until its last fit ends, so the others' answers are frozen.
    outcome = choose(running, outcome, previous)
    return state._replace(outcome=outcome, use=sharing_state), shared


def _individual_hessians(problem: ScaledProblem, method: Method, point: Point) -> _ChosenHessian:
    """Build each fit's own Hessian at its point."""
    xp = namespace(point.cost)
    return _ChosenHessian(
        hessian=method.build(problem, point),
        exact=xp.ones(point.cost.shape, bool),
        steepness=_steepness_from_damping(problem, point.damping),
    )


def _shared_hessian(
    problem: ScaledProblem,
    method: Method,
    point: Point,
    sharing_state: SharingState,
    shared: Shared,
) -> _ChosenHessian:
    """Return the shared Hessian, with how well it describes each fit."""
    # The Hessian of a quadratic loss is the same at every theta.
    staleness = 1.0 if problem.family.quadratic else shared.staleness(problem, point.theta)
    return _ChosenHessian(
        hessian=shared.hessian,
        exact=sharing_state.built_here | method.constant,
        steepness=staleness * _steepness_from_damping(problem, shared.damping),
    )


def _steepness_from_damping(problem: ScaledProblem, damping: Array) -> Array | float:
    """Estimate how many times too steep damping may have made a Hessian."""
    if problem.family.needs_damping:
        # Such a family is never free of damping, so its damped steps are taken at face value.
        return 1.0
    return 1 + max(_MAX_DAMPING_STEEPNESS, problem.eps**-0.5) * damping


def _with_step(problem: ScaledProblem, point: Point, trial: TrialStep, step: Array) -> TrialStep:
    """Return the trial with a new step, and that step's size and predicted decrease."""
    penalty_change = problem.penalty.change(point.theta, step, problem.lam)[:, None]
    return trial._replace(
        step=step,
        relative_size=problem.relative_size(step, point.theta),
        predicted_decrease=-dot(point.gradient, step) - penalty_change,
    )


def _accelerate(
    problem: ScaledProblem, point: Point, plain: TrialStep, history: AndersonHistory, moved: Array
) -> TrialStep:
    """Return the trial with Anderson's correction, for each fit whose step then still descends.

    A fit that has just rejected a step, and so has not `moved`, keeps the plain one.
    """
    xp = namespace(plain.step)
    penalty = problem.penalty

    def corrected() -> TrialStep:
        """Do the work, which the host skips if no fit can use it."""
        correction = history.correction()
        step = plain.step + correction
        if penalty.traits.kinked:
            # The history describes one smooth piece of J. So the correction may neither move a
            # coefficient off a kink nor carry one across.
            correction *= penalty.active(history.last_end, problem.lam)
            step = (
                step_to_breakpoints(penalty, history.last_end, correction, problem.lam)
                - point.theta
            )
        trial = _with_step(problem, point, plain, step)

        # A correction that happens to cancel the step must not pass for convergence.
        trial = trial._replace(relative_size=xp.maximum(trial.relative_size, plain.relative_size))
        descends = trial.predicted_decrease > _MIN_ACCELERATED_DECREASE * plain.predicted_decrease
        return choose(descends, trial, plain)

    return choose_lazily(moved & history.has_changes, corrected, plain)


def _residual_floor(
    problem: ScaledProblem,
    point: Point,
    trial: TrialStep,
    step: Step,
    previous_spread: Array | None,
    fresh: Array,
) -> Array:
    """Return the largest of the errors that the size of the step cannot show."""
    xp = namespace(point.theta)
    from_support = stopping.support_error(problem, point.theta)
    from_outliers = outliers.residual_floor(problem, point, trial.step, previous_spread, fresh)
    floor = xp.maximum(step.floor, from_support)
    return xp.maximum(floor, from_outliers)


def _monitor(problem: ScaledProblem, state: State, fresh: Array) -> tuple[Progress, Array]:
    """Look for stalls and rays. Return the new progress, and the mask of `stopping.is_on_plateau`.

    `state` has the new point and trial, but the last outcome and progress. `fresh` marks the fits
    whose step comes from their own Hessian at a new point. Only those steps count as evidence.
    """
    previous = state.outcome
    monitored = (previous.code == RUNNING) & (previous.steps >= _STEPS_BEFORE_MONITORING)

    # A fit that is not monitored gets its value of `monitored`, which is False.
    on_plateau = choose_lazily(
        monitored,
        lambda: stopping.is_on_plateau(problem, state.point, state.trial, state.initial_cost),
        monitored,
    )
    progress = choose_lazily(
        monitored & fresh,
        lambda: state.progress.updated(problem, state.point, state.trial.step, on_plateau),
        state.progress,
    )
    return progress, on_plateau


def _new_outcome(problem: ScaledProblem, state: State, residual: Array, singular: Array) -> Outcome:
    """Return each fit's outcome, from a state that is up to date in all else."""
    previous = state.outcome
    point = state.point
    trial = state.trial

    code = stopping.status_code(problem, residual, trial, state.progress, previous.steps + 1)
    xp = namespace(code)

    # A fit that has converged takes its last step without a trial. On a quadratic, a Newton step
    # gains half of what its slope predicts.
    converged = code == Status.CONVERGED
    theta = choose_lazily(
        converged, lambda: stopping.take_last_step(problem, point.theta, trial.step), point.theta
    )
    last_gain = converged * trial.predicted_decrease / 2

    # If J is still infinite after the first iteration, the null model has overflowed too.
    diverged = (point.cost == xp.inf) & (previous.steps > 0)
    return Outcome(
        theta=theta,
        cost=point.cost - last_gain,
        residual=residual,
        steps=previous.steps + 1,
        code=xp.where(diverged, int(Status.DIVERGED), code),
        singular=singular,
    )


def _wants_refresh(
    problem: ScaledProblem,
    method: Method,
    sharing_state: SharingState,
    state: State,
    residual: Array,
    moved: Array,
    on_plateau: Array,
) -> Array:
    """Mark the fits that ask for a new shared Hessian. `state` still has the last outcome."""
    if method.constant:
        return sharing_state.wants_refresh & False
    assert method.price is not None
    xp = namespace(state.point.theta)

    # A fit that has moved asks if it converges slowly, or may be on a ray, which only its own
    # Hessian can confirm. A fit whose step was rejected asks unless the Hessian was its own.
    slow = sharing.is_too_slow(residual, state.outcome.residual, problem.goal, method.price)
    wants_refresh = xp.where(moved, slow | on_plateau, ~sharing_state.built_here)

    # Where damping is needed, curvature changes quickly and a Hessian is soon out of date.
    wants_refresh = wants_refresh | problem.family.needs_damping

    # Damping is built into a Hessian, so a damped fit needs a new one as its damping changes.
    wants_refresh |= sharing_state.built_here & (state.trial.damping > 0)
    return wants_refresh
