"""Backtracking: each iteration tries one length, and accepts it or shortens it."""

from jaxreg.linalg.arrays import Array, absolute, dot, largest, namespace, ratio
from jaxreg.linalg.loops import choose, chosen_lazily
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point, TrialStep

_ARMIJO = 1e-4  # the share of the predicted decrease that a step must achieve
# Near the optimum the cost is all rounding, so a step this short is judged by the slope at its
# end, which may overshoot by this share (Hager and Zhang, 2005).
_SHORT, _OVERSHOOT = 1e-2, 0.8
_BACKTRACK = 0.25
_ABSURD = 10  # where curvature has faded, a step is cut to this many times the size of theta
LEAST_DAMPING = 0.02  # after a rejected step
_SPENT_DAMPING = 1e-4  # good steps bring it down to this, and then to 0


def longest_step(problem: ScaledProblem, theta: Array) -> Array:
    return _ABSURD * (largest(theta) + problem.unit)


def _is_better(problem: ScaledProblem, old: Point, new: Point, trial: TrialStep) -> Array:
    def gains_unseen() -> Array:
        change = problem.penalty.change(old.theta, trial.step, problem.lam)[:, None]
        short, rounding = trial.length * trial.size < _SHORT, 10 * problem.eps * absolute(old.cost)
        if not problem.penalty.traits.convex:  # a part of the step may cost more than its share
            short &= trial.length == 1
        end_slope = dot(new.gradient, trial.step) + change
        level = new.cost <= old.cost + rounding
        harmless = level & ((trial.decrease <= rounding) | (end_slope < 0))
        return harmless | (short & (end_slope <= _OVERSHOOT * trial.decrease))

    enough = new.cost <= old.cost - _ARMIJO * trial.length * trial.decrease
    finite = namespace(new.cost).isfinite(new.cost + new.gradient.sum(1, keepdims=True))
    return finite & chosen_lazily(~enough, gains_unseen, enough)


def _next_damping(problem: ScaledProblem, trial: TrialStep, moved: Array) -> Array:
    """As Levenberg and Marquardt do: up after a rejected step, and down after a good one."""
    less, more = trial.damping / 4, (8 * trial.damping).clip(LEAST_DAMPING, 1)
    if problem.family.needs_damping:
        less = less.clip(problem.eps**0.75)
    else:
        less *= (trial.damping >= _SPENT_DAMPING) & (trial.size > _SHORT)
    return namespace(moved).where(moved, less, more)


def search(
    problem: ScaledProblem, point: Point, trial: TrialStep
) -> tuple[Point, TrialStep, Array]:
    """One pass over the data. It also says which fits have moved."""
    xp, own_hessians = namespace(point.theta), point.hessians is not None
    wanted = trial.length
    if not problem.family.shift_invariant:
        excess = ratio(largest(trial.step), longest_step(problem, point.theta))
        trial = trial._replace(length=xp.minimum(trial.length, 1 / excess.clip(1)))
    theta = problem.penalty.clip(point.theta + trial.length * trial.step)
    loss, gradient, hessians = problem.loss.evaluate(theta, trial.damping if own_hessians else None)
    cost = loss + problem.penalty.value(theta, problem.lam)[:, None]
    if hessians is not None:
        hessians = xp.broadcast_to(hessians, (len(theta), *hessians.shape[1:]))
    new = Point(theta, cost=cost, gradient=gradient, damping=trial.damping, hessians=hessians)

    moved = _is_better(problem, point, new, trial)
    length = xp.where(moved, xp.minimum(2 * wanted, 1), _BACKTRACK * trial.length)
    trial = trial._replace(length=length, damping=_next_damping(problem, trial, moved))
    point = choose(moved, new, point)
    return point if own_hessians else point._replace(damping=trial.damping), trial, moved
