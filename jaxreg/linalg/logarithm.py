"""A fast log(1 + u) for u from 0 to 1.

The log-loss needs this for u = exp(-|eta|), and it is the slow part of that loss
(`objective/families/classes.py`). On a CPU, XLA's `log1p` takes four times as long as its
exponential. That is a third of the time of each step of logistic descent. A series is as accurate,
and XLA runs it on whole vectors:

    log(x) = 2 (s + s^3 / 3 + s^5 / 5 + ...),  where s = (x - 1) / (x + 1).
"""

import math

import jax
import numpy as np

from jaxreg.linalg.arrays import Array, epsilon

# The series converges fastest near x = 1, so an x above sqrt(2) is halved first.
_HALVE_ABOVE = math.sqrt(2)
# x then lies between 1 / sqrt(2) and sqrt(2), which bounds |s| by about 0.17.
_MAX_S = (_HALVE_ABOVE - 1) / (_HALVE_ABOVE + 1)


def log1p_of_fraction(u: Array) -> Array:
    """Return log(1 + u), for u from 0 to 1."""
    if isinstance(u, jax.Array):
        return _log1p_by_series(u)
    return np.log1p(u)


@jax.custom_jvp
def _log1p_by_series(u: Array) -> Array:
    """Sum the series at x = 1 + u, or at half of that if it is nearer to 1."""
    # With `halved` as 0 or 1, one formula gives s for both cases: u / (u + 2), or
    # (u - 1) / (u + 3). It never forms 1 + u, which would round a small u away.
    halved = (u > _HALVE_ABOVE - 1).astype(u.dtype)
    s = (u - halved) / (u + 2 + halved)
    s_squared = s * s

    # Each term is under _MAX_S^2 times the one before, so this many reach the dtype's precision.
    n_terms = math.ceil(math.log(epsilon(u), _MAX_S**2))

    # Horner's rule, on the coefficients 2 / (2k + 1).
    series: Array | float = 2 / (2 * n_terms - 1)
    for k in reversed(range(n_terms - 1)):
        series = series * s_squared + 2 / (2 * k + 1)
    return s * series + halved * math.log(2)


# The exact derivative is cheaper than that of the series.
_log1p_by_series.defjvps(lambda tangent, _, u: tangent / (1 + u))
