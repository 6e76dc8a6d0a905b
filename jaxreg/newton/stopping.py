"""The stopping rules: when a fit has converged, when it is stuck, and when it has no optimum.

Near the optimum the Newton step is the error in theta. So a fit's *residual* is the relative size
of its next step, raised by `iteration.py` wherever that step may understate the error. After each
iteration, `status_code` gives each fit the first of these codes that applies:

CONVERGED
    The residual is within `inner_tol`. Once progress has slowed, the looser `tol` is enough. Both
    are multiplied by the fit's `slack`.
SEPARABLE
    Several steps in a row have kept their length and direction, gained next to nothing, and met no
    resistance from the penalty. The fit is following a *ray* to infinity, as logistic regression
    does when a plane separates the classes (Albert and Anderson, 1984).
MAX_STEPS
    The fit is stuck: it has stalled several times in a row, its line search has failed, its
    Hessian has failed, or it has used up its steps. A *stall* is a step that shows no progress,
    either in the cost or in its own length and direction.
RUNNING
    It takes another iteration.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.linalg.arrays import Array, absolute, any_in_row, dot, largest, namespace
from jaxreg.newton import outliers
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point, TrialStep
from jaxreg.objective.status import RUNNING, SEPARABLE, Status

# A fit ends after this many stalls, or this many steps along a ray, in a row. One alone may be
# chance, and each further one costs an iteration. The exact values are tuning choices.
_MAX_STALLS = 4
_MAX_RAY_STEPS = 3

# A step has shrunk if it is shorter than this fraction of the last. Newton's steps shrink far
# faster near an optimum, and hardly at all on a ray.
_SHRINK_FACTOR = 0.6

# Two steps have the same direction if their cosine is above this, an angle of about 25 degrees.
_MIN_COSINE = 0.9

# The cost has truly fallen if it has fallen by more than this many rounding errors.
_COST_ROUNDING_ERRORS = 100

# A line search that has come down to this length has failed. From 1, that takes 24 rejections.
_MIN_LENGTH = 1e-14

# A gain is negligible if it is below the initial cost times this power of eps. A higher power
# follows a ray further before it reports separation, and so needs a Hessian that resolves smaller
# curvature, as a ridge's whitened one does. The exact values are tuning choices.
_NEGLIGIBLE_GAIN_POWER = 0.5
_NEGLIGIBLE_GAIN_POWER_RIDGE = 0.75

# An entry of a step is part of the ray if it is above the largest entry times this power of eps.
# The other coefficients only adjust to the ray, by about as much as the step gains.
_RAY_ENTRY_POWER = 0.33

# The gain along a ray decays exponentially, and the penalty's change does not. So a penalty that
# takes back even this small fraction of the gain will end the ray.
_RESISTANCE_FRACTION = 0.5e-4

# After the last step, a coefficient is uncertain by the step over this divisor, and by this many
# rounding errors. Larger margins would zero true coefficients. The values are tuning choices.
_LAST_STEP_ERROR_DIVISOR = 4
_COEFFICIENT_ROUNDING_ERRORS = 16


class Progress(NamedTuple):
    """Each fit's record of stalls and of steps along a ray.

    Only a step from the fit's own Hessian at a new point is recorded. A shared Hessian makes steps
    shrink slowly in any case, so those would prove nothing.
    """

    step: Array  # the last that was recorded
    cost: Array  # J at the start of that step
    stalls: Array  # in a row
    ray_steps: Array  # in a row

    def updated(
        self, problem: ScaledProblem, point: Point, step: Array, on_plateau: Array
    ) -> "Progress":
        """Return the record after one more step. `on_plateau` is from `is_on_plateau`."""
        # Near an optimum Newton's steps shrink quickly. While they drive the loss of some rows
        # towards 0 they keep their length and direction, and on separable data that never ends.
        norm = dot(step, step) ** 0.5
        previous_norm = dot(self.step, self.step) ** 0.5
        shrinking = norm < _SHRINK_FACTOR * previous_norm
        same_direction = dot(step, self.step) > _MIN_COSINE * norm * previous_norm
        steady = ~shrinking & same_direction
        on_ray = steady & on_plateau

        # A stall shows no progress of any kind, as when the steps are only rounding noise.
        advancing = steady & (problem.relative_size(step, point.theta) > problem.tolerances.tol)
        rounding = _COST_ROUNDING_ERRORS * problem.eps * absolute(point.cost)
        cost_fell = self.cost - point.cost > rounding
        stalled = ~(cost_fell | shrinking | advancing)

        return Progress(
            step=step,
            cost=point.cost,
            stalls=_streak(self.stalls, stalled),
            ray_steps=_streak(self.ray_steps, on_ray),
        )


def _streak(count: Array, continues: Array) -> Array:
    """Return count + 1 where the streak continues, and 0 where it is broken."""
    return (count + 1) * continues


def status_code(
    problem: ScaledProblem, residual: Array, trial: TrialStep, progress: Progress, steps: Array
) -> Array:
    """Return each fit's code after `steps` iterations, by the rules in the module's docstring."""
    xp = namespace(residual)
    tolerances = problem.tolerances

    stuck = progress.stalls >= _MAX_STALLS
    stuck |= trial.length < _MIN_LENGTH
    stuck |= steps >= tolerances.max_steps
    stuck |= xp.isnan(residual)  # This is how a Hessian reports that it has failed.

    slowed = stuck | (progress.stalls > 0)
    required = xp.where(slowed, tolerances.tol * problem.slack, problem.goal)
    converged = residual <= required
    separable = progress.ray_steps >= _MAX_RAY_STEPS

    code = xp.where(stuck, int(Status.MAX_STEPS), RUNNING)
    code = xp.where(separable, SEPARABLE, code)
    code = xp.where(converged, int(Status.CONVERGED), code)
    return code.astype(xp.int32)


def is_on_plateau(
    problem: ScaledProblem, point: Point, trial: TrialStep, initial_cost: Array
) -> Array:
    """Mark the fits whose step is large, gains next to nothing, and is not resisted by the penalty.

    That is how one step along a ray looks.
    """
    is_ridge = problem.penalty.traits.ridge
    power = _NEGLIGIBLE_GAIN_POWER_RIDGE if is_ridge else _NEGLIGIBLE_GAIN_POWER
    negligible_gain = trial.predicted_decrease < problem.eps**power * initial_cost

    step = outliers.without_outlier_moves(problem, trial.step)
    large_step = problem.relative_size(step, point.theta) > problem.tolerances.tol

    resisted = _is_resisted(problem, point, trial)

    # A loss of eta - y alone grows as eta runs off, so it has no rays.
    can_separate = not problem.family.shift_invariant
    return negligible_gain & large_step & ~resisted & can_separate


def _is_resisted(problem: ScaledProblem, point: Point, trial: TrialStep) -> Array:
    """Mark the fits whose penalty would bring a ray along the trial step to an end."""
    penalty = problem.penalty
    traits = penalty.traits

    effects = absolute(problem.effects(trial.step))
    in_ray = effects > problem.eps**_RAY_ENTRY_POWER * largest(effects)
    ray = trial.step * in_ray

    resistance = absolute(penalty.change(point.theta, ray, problem.lam))[:, None]
    if traits.selects:
        # If one coefficient grows as another shrinks, their changes in the penalty may cancel.
        # The shrinking one will meet its kink, though, so each counts by its absolute value.
        penalty_gradient = penalty.gradient(point.theta, problem.lam)
        resistance += dot(absolute(penalty_gradient), absolute(ray))
    resisted = resistance > _RESISTANCE_FRACTION * absolute(trial.predicted_decrease)

    if traits.elastic or (traits.selects and traits.convex):
        # Such a penalty grows without bound in every slope that it penalizes, however small lam is.
        penalized = penalty.penalized & (problem.lam > 0)
        resisted |= any_in_row(penalized & (ray != 0))
    return resisted


def support_error(problem: ScaledProblem, theta: Array) -> Array | float:
    """Return a floor on the residual of a float32 fit whose support is large for its rows.

    With nearly as many nonzero coefficients as rows, the loss is almost indifferent between some
    columns, and only the penalty chooses. In float32 the penalty's gradient can be lost in the
    rounding of the loss's, and no step would show that. The floor is the ratio of that rounding to
    the smallest gradient of the penalty. It is 0 for all other fits.
    """
    xp = namespace(theta)
    penalty = problem.penalty
    is_float64 = problem.eps <= np.finfo(float).eps
    if not penalty.traits.selects or is_float64:
        return 0.0

    effects = problem.effects(theta)
    support_size = (effects != 0).sum(1, keepdims=True)
    over_half_the_rows = 2 * support_size > problem.rows
    at_risk = over_half_the_rows & (problem.lam * penalty.kink > 0)

    l1_gradient = problem.gradient_in_effects(penalty.kink)
    l2_gradient = penalty.l2 * largest(effects)
    penalty_gradient = problem.lam * (l1_gradient + l2_gradient)
    weakest = xp.where(at_risk, penalty_gradient, np.inf).min(1, keepdims=True)

    eta_size = problem.unit + absolute(effects).sum(1, keepdims=True)
    return problem.eps * eta_size / weakest


def take_last_step(problem: ScaledProblem, theta: Array, step: Array) -> Array:
    """Return theta + step for a fit that has converged, whose step is too small to need a trial."""
    xp = namespace(theta)
    penalty = problem.penalty
    end = theta + step

    if penalty.traits.selects:
        # At a lam where a coefficient is just about to enter, error alone must not let it in.
        step_error = absolute(problem.effects(step)) / _LAST_STEP_ERROR_DIVISOR
        step_error = xp.minimum(step_error, problem.tolerances.inner_tol * problem.unit)
        magnitude = absolute(problem.effects(end)) + problem.unit
        rounding = _COEFFICIENT_ROUNDING_ERRORS * problem.eps * magnitude
        within_error = absolute(end) <= largest(step_error + rounding)
        has_kink = problem.lam * penalty.kink > 0
        end = xp.where(within_error & has_kink, 0, end)

    return penalty.clip(end)
