"""What the stopping rule must know of outliers in X, such as 9999999999 for a missing value.

At the start, the row of such an outlier has nearly all of its column's curvature. If that row can
be predicted perfectly, each Newton step moves its eta by about 1, and so takes most of its
curvature away. These steps barely move the other rows and gain next to nothing. They look like
convergence, or like the ray of separation, and are neither. Only after some tens of them do the
column's typical values set the step, which then leads to the optimum.

Two numbers for each entry of `ScaledProblem` follow this process. Both are fractions of the
column's standard deviation, and both are 1 for a column that is not heavy-tailed.

- `bulk` is the spread of the column's typical values.
- `spread` is its spread among the rows that still have curvature. It falls from 1 to `bulk` as
  the outliers drop out of the Hessian.

`without_outlier_moves` prevents a false report of separation, and `residual_floor` a false report
of convergence.
"""

from jaxreg.linalg.arrays import Array, absolute, largest
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point

# A step along a true ray moves the eta of some column's typical rows by more than this many units.
_MIN_TYPICAL_MOVE = 1e-3

# A spread is steady if it changes by less than this fraction. A step that drives out an outlier
# divides its curvature by e, which lowers the spread by 1 - exp(-1/2), or about 0.4.
_STEADY_SPREAD_CHANGE = 0.1

# An effect of more than this many units would leave a row with no curvature. If the row still has
# some, the effect of another column must be cancelling this one.
_CANCELLED_EFFECT = 10

# Outliers still dominate a column's curvature while bulk / spread is below this power of eps. Only
# so great a ratio lets the rounding of a slope matter. The exact value is a tuning choice.
_DOMINANT_OUTLIER_POWER = 1 / 3

# A fit may stop once no outlier's eta is in doubt by more than this power of `tol`, in units. The
# steps of a stale Hessian shrink even far from the optimum, so the limit must be well under 1.
_TRUSTED_MOVE_POWER = 0.5


def without_outlier_moves(problem: ScaledProblem, step: Array) -> Array:
    """Return the step with 0 in each entry that, so far, only drives out outliers."""
    if problem.bulk is None or problem.spread is None:
        return step

    moves_typical_rows = absolute(step) * problem.bulk > _MIN_TYPICAL_MOVE * problem.unit
    outliers_are_gone = problem.spread <= problem.bulk
    return step * (moves_typical_rows | outliers_are_gone)


def residual_floor(
    problem: ScaledProblem, point: Point, step: Array, previous_spread: Array | None, fresh: Array
) -> Array | float:
    """Return a floor on the residual, which keeps a fit going while an outlier's eta is in doubt.

    `previous_spread` is from the last iteration. `fresh` marks the fits whose step comes from
    their own Hessian at a new point.
    """
    if problem.bulk is None or problem.spread is None or previous_spread is None:
        return 0.0
    theta = point.theta

    # A step is believed only if the fit's own Hessian shows that the outliers have settled.
    spread_change = absolute(problem.spread - previous_spread)
    settled = fresh & (spread_change < _STEADY_SPREAD_CHANGE * problem.spread)
    doubt_from_step = absolute(step) * ~settled

    # Where large slopes cancel in an outlier's row, their rounding alone may move its eta.
    outliers_dominate = problem.spread * problem.eps**_DOMINANT_OUTLIER_POWER > problem.bulk
    large_effect = absolute(problem.effects(theta)) > _CANCELLED_EFFECT * problem.unit
    cancelled = outliers_dominate & large_effect
    doubt_from_rounding = problem.eps * absolute(theta) * cancelled

    doubt = doubt_from_step + doubt_from_rounding
    if not problem.family.needs_damping:
        # Damping gives an outlier a curvature that it lacks, so a damped fit is wholly in doubt.
        doubt += point.damping > 0

    # With equal row weights, no value in a standardized column is larger than sqrt(rows).
    heavy_tailed = problem.bulk < 1
    eta_move = largest(doubt * heavy_tailed) * problem.rows**0.5 / problem.unit

    # The floor equals the fit's tolerance just when the move equals the trusted one.
    trusted_move = problem.tolerances.tol**_TRUSTED_MOVE_POWER
    return problem.tolerances.tol * problem.slack * eta_move / trusted_move
