"""Armijo backtracking along the Newton step, and Levenberg-Marquardt damping of the Hessian.

A step d of length t is accepted if it meets Armijo's condition,

    J(theta + t d) <= J(theta) - c t predicted_decrease,

where predicted_decrease = -g'd - (penalty(theta + d) - penalty(theta)).

The search has no loop of its own. `iteration.iterate` calls `search` once, which tries one length
for each fit in a single pass over the rows. A fit that rejects its step stays where it is, and
tries a shorter one in the next iteration. So no fit of a batch waits for another to backtrack.

A rejection also shows that the Hessian was too flat, as it is when rows are predicted so well or
so badly that their loss has almost no curvature. The fit's `damping`, a number from 0 to 1, then
rises. Levenberg and Marquardt would add that multiple of the identity to the Hessian. Here it adds
curvature to each row's loss instead: see `BaseFamily.damped_curvature`.
"""

from jaxreg.linalg.arrays import Array, absolute, dot, largest, namespace, ratio
from jaxreg.linalg.loops import choose, choose_lazily
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point, TrialStep

# Armijo's c: the fraction of the predicted decrease that a step must achieve. This is the usual
# textbook value.
_ARMIJO_FRACTION = 1e-4

# A rejection multiplies the length by the first factor, and an acceptance by the second. Each try
# costs a pass over the rows, so lengths shrink faster than by the usual half.
_BACKTRACK_FACTOR = 0.25
_REGROWTH_FACTOR = 2

# A step is capped at this many times the size of theta, which is its largest entry plus one unit.
# Where the curvature has nearly vanished, Newton's step is so long that backtracking from it would
# take many passes.
_MAX_STEP_RATIO = 10

# Two costs that differ by this many rounding errors or fewer cannot be told apart.
_COST_ROUNDING_ERRORS = 10

# A step below this relative size is short enough for the loss to be nearly quadratic along it.
_SHORT_STEP = 1e-2

# A short step may overshoot the minimum until J rises at this fraction of the rate at which it
# first fell. On a quadratic, any fraction below 1 means that J has fallen.
_MAX_END_SLOPE = 0.8

# The schedule of the damping. It rises faster than it falls, so that a fit whose steps fail every
# other time becomes more cautious. The exact values are tuning choices.
DAMPING_AFTER_REJECTION = 0.02  # the least damping that follows a rejection
_DAMPING_RISE = 8  # the factor for each further rejection
_DAMPING_FALL = 4  # the divisor for each acceptance
_NEGLIGIBLE_DAMPING = 1e-4  # below this it is switched off

# A family that always needs damping keeps at least this power of eps, which is small but still
# above the rounding of its Hessian.
_MIN_DAMPING_POWER = 0.75


def search(
    problem: ScaledProblem, point: Point, trial: TrialStep
) -> tuple[Point, TrialStep, Array]:
    """Try each fit's trial step, in one pass over the data.

    Return the fits' points afterwards, the trial with the length and damping to use next, and a
    mask of the fits that accepted their step.
    """
    xp = namespace(point.theta)
    with_hessians = point.hessians is not None
    uncapped_length = trial.length

    # A loss of eta - y alone has no cap, since its steps scale with eta - y, however large that is.
    if not problem.family.shift_invariant:
        trial = _with_length_capped(problem, point, trial)

    candidate = _evaluate_trial(problem, point, trial, with_hessians)
    accepted = _is_acceptable(problem, point, candidate, trial)

    # The cap belonged to this step alone, so it does not hold back the next.
    longer = xp.minimum(_REGROWTH_FACTOR * uncapped_length, 1)
    shorter = _BACKTRACK_FACTOR * trial.length
    trial = trial._replace(
        length=xp.where(accepted, longer, shorter),
        damping=_next_damping(problem, trial, accepted),
    )

    point = choose(accepted, candidate, point)
    if not with_hessians:
        # The Hessian at this point has yet to be built, so the new damping can apply at once.
        point = point._replace(damping=trial.damping)
    return point, trial, accepted


def step_bound(problem: ScaledProblem, theta: Array) -> Array:
    """Return the furthest that any coefficient of each fit may move in one step."""
    return _MAX_STEP_RATIO * (largest(theta) + problem.unit)


def _with_length_capped(problem: ScaledProblem, point: Point, trial: TrialStep) -> TrialStep:
    """Return the trial, shortened where it would pass the `step_bound`."""
    xp = namespace(point.theta)
    times_too_long = ratio(largest(trial.step), step_bound(problem, point.theta))
    max_length = 1 / times_too_long.clip(1)
    return trial._replace(length=xp.minimum(trial.length, max_length))


def _evaluate_trial(
    problem: ScaledProblem, point: Point, trial: TrialStep, with_hessians: bool
) -> Point:
    """Return the point to which the trial leads, with its cost and derivatives."""
    xp = namespace(point.theta)
    theta = problem.penalty.clip(point.theta + trial.length * trial.step)

    damping = trial.damping if with_hessians else None
    loss, gradient, hessians = problem.loss.evaluate(theta, damping)
    cost = loss + problem.penalty.value(theta, problem.lam)[:, None]
    if hessians is not None:
        # The loss may give one matrix for all the fits, but a point has a row for each.
        hessians = xp.broadcast_to(hessians, (len(theta), *hessians.shape[1:]))
    return Point(theta, cost=cost, gradient=gradient, damping=trial.damping, hessians=hessians)


def _is_acceptable(problem: ScaledProblem, old: Point, new: Point, trial: TrialStep) -> Array:
    """Mark the fits whose new point is finite and better than the old one."""
    xp = namespace(new.cost)
    required_decrease = _ARMIJO_FRACTION * trial.length * trial.predicted_decrease
    meets_armijo = new.cost <= old.cost - required_decrease
    better = choose_lazily(
        ~meets_armijo, lambda: _is_better_within_rounding(problem, old, new, trial), meets_armijo
    )

    finite = xp.isfinite(new.cost + new.gradient.sum(1, keepdims=True))
    return finite & better


def _is_better_within_rounding(
    problem: ScaledProblem, old: Point, new: Point, trial: TrialStep
) -> Array:
    """Mark the steps that are good, although the computed costs are too coarse to show it.

    Near the optimum J changes with the square of the step, so rounding hides the change long
    before theta is accurate. The gradient changes in proportion to the step, and still shows it.
    So the step is judged by the slope of J at its end, as in the approximate Wolfe conditions of
    Hager and Zhang (2005).
    """
    penalty_change = problem.penalty.change(old.theta, trial.step, problem.lam)[:, None]
    end_slope = dot(new.gradient, trial.step) + penalty_change

    # A step of any size passes if J has not visibly risen, and either no visible decrease was
    # predicted or J is still falling at the end.
    rounding = _COST_ROUNDING_ERRORS * problem.eps * absolute(old.cost)
    no_worse = new.cost <= old.cost + rounding
    gain_is_invisible = trial.predicted_decrease <= rounding
    harmless = no_worse & (gain_is_invisible | (end_slope < 0))

    # A short step passes on its end slope alone.
    short = trial.length * trial.relative_size < _SHORT_STEP
    if not problem.penalty.traits.convex:
        # Part of the step may then cost more than the same part of `penalty_change`.
        short &= trial.length == 1
    overshoots_little = end_slope <= _MAX_END_SLOPE * trial.predicted_decrease
    return harmless | (short & overshoots_little)


def _next_damping(problem: ScaledProblem, trial: TrialStep, accepted: Array) -> Array:
    """Return the damping, raised after a rejected step and lowered after an accepted one."""
    raised = (_DAMPING_RISE * trial.damping).clip(DAMPING_AFTER_REJECTION, 1)

    lowered = trial.damping / _DAMPING_FALL
    if problem.family.needs_damping:
        # Such a loss, like Huber's, has no curvature at all in some rows that have a gradient.
        lowered = lowered.clip(problem.eps**_MIN_DAMPING_POWER)
    else:
        # Newton's quadratic convergence needs the true Hessian, so damping ends near the optimum.
        still_useful = (trial.damping >= _NEGLIGIBLE_DAMPING) & (trial.relative_size > _SHORT_STEP)
        lowered *= still_useful

    return namespace(accepted).where(accepted, lowered, raised)
