"""From the solver's answers to the user's: the coefficients' units, and the final status.

Both drivers call these functions after their fits have ended, so that they agree on which of many
optima to return, and on when to report ILL_POSED.
"""

import numpy as np

from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.products import matmul
from jaxreg.objective.penalties import PenaltyTerm
from jaxreg.objective.status import SEPARABLE, Status


def to_user_units(
    theta: Array, scaling: Standardization, penalty: PenaltyTerm, classes: int
) -> Array:
    """Return standardized coefficients in the units of X and y.

    theta has shape (lams, targets or classes, n + 1), and `penalty` is in the units of X. Where a
    common shift of the classes would not change J, the shift of least norm is taken.
    """
    xp = namespace(theta)
    traits = penalty.traits

    # Adding 0.0 turns -0.0 into 0.0. The clip moves the slope of a constant column, which was held
    # at 0, into its bounds.
    slopes = penalty.clip(theta[..., 1:] * scaling.inv_scale[1:] + 0.0)
    if traits.elastic and traits.selects and not traits.bounded and classes % 2 == 0:
        slopes -= _least_norm_shift(slopes, penalty, classes)[:, None]

    intercepts = theta[..., 0] + scaling.y_centre - matmul(slopes, scaling.centre)
    if classes > 1:
        intercepts = intercepts - intercepts.mean(1, keepdims=True)
    intercepts = intercepts * scaling.inv_scale[0] + 0.0  # 0 if the model has no intercept
    return xp.concatenate([intercepts[..., None], slopes], axis=-1)


def _least_norm_shift(slopes: Array, penalty: PenaltyTerm, classes: int) -> Array:
    """Return what to subtract from each column's slopes in all of an even number of classes.

    A pure L1 penalty is least when 0 is a median of those slopes. Any value between the two middle
    slopes is a median, so all those shifts tie. The one nearest to the mean gives the least norm.
    """
    xp = namespace(slopes)
    half = classes // 2
    ordered = xp.sort(slopes, axis=1)
    shift = xp.clip(ordered.mean(1), ordered[:, half - 1], ordered[:, half])
    pure_l1 = (penalty.l2 == 0) & (penalty.kink > 0)
    return shift * pure_l1


def has_too_few_rows(penalty: PenaltyTerm, live: Array, lam: Array, rows: Array | int) -> Array:
    """Mark the lams at which there are more unpenalized coefficients than rows.

    The optimum is then one of many, whether or not a Hessian has shown it. `live` marks the n + 1
    coefficients that are not held at 0. Bounds may make the optimum unique, so they are exempt.
    """
    xp = namespace(lam, live)
    live_slopes = live[1:].sum()
    slopes_without_factor = (live[1:] & ~penalty.penalized).sum()
    unpenalized_slopes = xp.where(lam > 0, slopes_without_factor, live_slopes)

    has_intercept = live[0]
    too_many = unpenalized_slopes + has_intercept > rows
    return (unpenalized_slopes > 0) & too_many & (not penalty.traits.bounded)


def with_separation_shared(code: Array, lam: Array, penalty: PenaltyTerm) -> Array:
    """Return the codes with every fit SEPARABLE if one with lam > 0 is. Lams are the first axis.

    Under a convex penalty, a ray that escapes the penalty at one positive lam escapes it at all.
    But far out on the ray, one fit may have lost to rounding what another has seen.
    """
    separable = ((code == SEPARABLE) & (lam > 0)).any(0) & penalty.traits.convex
    return namespace(separable).where(separable, SEPARABLE, code)


def final_code(code: Array, one_of_many: Array) -> Array:
    """Return the codes with ILL_POSED for each fit that converged to one of many optima."""
    ill_posed = (code == Status.CONVERGED) & one_of_many
    code = namespace(ill_posed).where(ill_posed, int(Status.ILL_POSED), code)
    return code.astype(np.int32)
