"""What the stopping rule must know of rows with a wild cell, such as 9999999999.

At the start such a row has nearly all of its column's curvature. If it can be predicted perfectly,
each Newton step moves its eta by about 1, and takes most of that curvature away. These steps gain
next to nothing and look small, or like the ray of separation. Only after some tens of them do the
column's typical values set the step, which then leads to the optimum.
"""

from jaxreg.linalg.arrays import Array, absolute, largest
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point

_FELT = 1e-3  # a step on a true ray moves eta by more than this in some column's typical rows
_SAME_SPREAD = 0.1  # a step that drives out a wild row changes its column's spread by 0.4
_CANCELLED = 10  # a larger effect would end a row's curvature, unless another one cancels it


def without_their_part(problem: ScaledProblem, step: Array) -> Array:
    """The step, less the entries that so far only drive out wild rows."""
    if problem.bulk is None or problem.spread is None:
        return step
    moves_typical_rows = absolute(step) * problem.bulk > _FELT * problem.unit
    return step * (moves_typical_rows | (problem.spread <= problem.bulk))


def residual_floor(
    problem: ScaledProblem, point: Point, step: Array, spread_before: Array | None, fresh: Array
) -> Array | float:
    """It keeps a fit from ending while the eta of a wild row is in doubt.

    A step that moves such an eta is believed only if it is `fresh` from the fit's own Hessian, and
    that shows the same spread as the last one did. Where large slopes cancel in a wild row,
    their rounding alone may move its eta. Damping lends such a row a curvature that it lacks.
    """
    if problem.bulk is None or problem.spread is None or spread_before is None:
        return 0.0
    theta = point.theta
    steady = fresh & (absolute(problem.spread - spread_before) < _SAME_SPREAD * problem.spread)
    still_curved = problem.spread * problem.eps ** (1 / 3) > problem.bulk
    cancelled = still_curved & (absolute(problem.effects(theta)) > _CANCELLED * problem.unit)
    doubt = absolute(step) * ~steady + problem.eps * absolute(theta) * cancelled
    if not problem.family.needs_damping:
        doubt += point.damping > 0
    # No cell of a standardized column is larger than the root of the number of rows.
    move = largest(doubt * (problem.bulk < 1)) * problem.rows**0.5 / problem.unit
    # A stale Hessian's steps shrink even far from the optimum, so the limit is well under 1.
    trusted_move = problem.tolerances.tol**0.5
    return problem.tolerances.tol * problem.slack * move / trusted_move
