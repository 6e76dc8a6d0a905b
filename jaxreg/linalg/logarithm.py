"""log(1 + u) for u from 0 to 1, which is the slow part of the log-loss."""

import math

import jax
import numpy as np

from jaxreg.linalg.arrays import Array, epsilon


def log1p_of_fraction(u: Array) -> Array:
    return _by_series(u) if isinstance(u, jax.Array) else np.log1p(u)


@jax.custom_jvp
def _by_series(u: Array) -> Array:
    """2 atanh(s) with s = u / (2 + u). XLA vectorizes this on a CPU, and not its own log1p."""
    s = u / (2 + u)
    terms = math.ceil(math.log(epsilon(u), 1 / 9))  # s is at most 1/3
    square, series = s * s, 2 / (2 * terms - 1)
    for k in reversed(range(terms - 1)):
        series = series * square + 2 / (2 * k + 1)  # type: ignore[assignment]
    return s * series


_by_series.defjvps(lambda du, _, u: du / (1 + u))
