"""From standardized answers to the user's: which of many optima, and whether to say so."""

import numpy as np

from jaxreg.design.standardization import Standardization
from jaxreg.linalg.arrays import Array, namespace
from jaxreg.linalg.products import matmul
from jaxreg.objective.penalties import PenaltyTerm
from jaxreg.objective.status import SEPARABLE, Status


def restored(theta: Array, scaling: Standardization, penalty: PenaltyTerm, classes: int) -> Array:
    """Coefficients of shape (lams, targets or classes, n + 1) in the units of X and y.

    Bounds may hold those of a constant column away from 0. Classes are shifted to least norm.
    """
    xp, traits, half = namespace(theta), penalty.traits, classes // 2
    slopes = penalty.clip(theta[..., 1:] * scaling.inv_scale[1:] + 0.0)  # no negative zeros
    if traits.elastic and traits.selects and not traits.bounded and classes % 2 == 0:
        # Under L1, any shift that keeps 0 between the two middle classes costs the same.
        ranked = xp.sort(slopes, axis=1)
        shift = xp.clip(ranked.mean(1), ranked[:, half - 1], ranked[:, half])
        slopes -= (shift * ((penalty.l2 == 0) & (penalty.kink > 0)))[:, None]
    first = theta[..., 0] + scaling.y_centre - matmul(slopes, scaling.centre)
    first = first - first.mean(1, keepdims=True) if classes > 1 else first
    return xp.concatenate([(first * scaling.inv_scale[0] + 0.0)[..., None], slopes], axis=-1)


def has_too_few_rows(penalty: PenaltyTerm, live: Array, lam: Array, rows: Array | int) -> Array:
    """More unpenalized coefficients than rows, which no Hessian need have shown."""
    every, unpenalized = live[1:].sum(), (live[1:] & ~penalty.penalized).sum()
    free = namespace(lam, live).where(lam > 0, unpenalized, every)
    return (free > 0) & (free + live[0] > rows) & (not penalty.traits.bounded)


def with_separation_shared(code: Array, lam: Array, penalty: PenaltyTerm) -> Array:
    """For fits along the first axis. Under a convex penalty, an optimum exists at all lams or none.

    Far out on a ray, one fit may have lost to rounding what another has seen.
    """
    seen = ((code == SEPARABLE) & (lam > 0)).any(0) & penalty.traits.convex
    return namespace(seen).where(seen, SEPARABLE, code)


def final_code(code: Array, one_of_many: Array) -> Array:
    ill_posed = (code == Status.CONVERGED) & one_of_many
    return namespace(ill_posed).where(ill_posed, int(Status.ILL_POSED), code).astype(np.int32)
