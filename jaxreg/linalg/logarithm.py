"""log(1 + u) for u from 0 to 1, which is the slow part of the log-loss."""

import math
from functools import reduce

import jax
import numpy as np

from jaxreg.linalg.arrays import Array, epsilon

_LARGEST = (math.sqrt(2) - 1) / (math.sqrt(2) + 1)  # that the argument of atanh can be


def log1p_of_fraction(u: Array) -> Array:
    return _by_series(u) if isinstance(u, jax.Array) else np.log1p(u)


@jax.custom_jvp
def _by_series(u: Array) -> Array:
    """log(x) = 2 atanh((x - 1) / (x + 1)). XLA vectorizes this on a CPU, and not its own log1p."""
    halved = u > math.sqrt(2) - 1  # x is 1 + u, or half of it, whichever is nearer to 1
    s = (u - halved) / (u + 2 + halved)
    terms = math.ceil(math.log(epsilon(u), _LARGEST**2))
    series = reduce(lambda total, k: total * (s * s) + 2 / (2 * k + 1), range(terms)[::-1], 0 * s)
    return s * series + halved.astype(u.dtype) * math.log(2)


_by_series.defjvps(lambda du, _, u: du / (1 + u))
