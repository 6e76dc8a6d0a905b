"""log(1 + u) for u from 0 to 1, which is the slow part of the log-loss.

On a CPU, XLA's own log1p takes four times as long as its exponential, and a third of a step of
logistic descent. A series is as accurate, and XLA runs it on whole vectors.
"""

import math

import jax
import numpy as np

from jaxreg.linalg.arrays import Array, epsilon

_ROOT_2 = math.sqrt(2)
_LARGEST_RATIO = (_ROOT_2 - 1) / (_ROOT_2 + 1)  # that the series is given


def log1p_of_fraction(u: Array) -> Array:
    return _by_series(u) if isinstance(u, jax.Array) else np.log1p(u)


@jax.custom_jvp
def _by_series(u: Array) -> Array:
    """log(x) = 2 (s + s^3 / 3 + s^5 / 5 + ...), where s = (x - 1) / (x + 1).

    x is 1 + u or half of it, whichever is nearer to 1.
    """
    halved = (u > _ROOT_2 - 1).astype(u.dtype)
    s = (u - halved) / (u + 2 + halved)
    square = s * s
    terms = math.ceil(math.log(epsilon(u), _LARGEST_RATIO**2))
    series: Array | float = 2 / (2 * terms - 1)
    for k in reversed(range(terms - 1)):
        series = series * square + 2 / (2 * k + 1)
    return s * series + halved * math.log(2)


_by_series.defjvps(lambda change, _, u: change / (1 + u))
