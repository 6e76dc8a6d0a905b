"""Running sums of exponentials whose range is too wide for one common scale.

Each entry of the last axis is held in units of exp(its level), and levels never fall along it.
"""

import jax
import numpy as np

from jaxreg.linalg.arrays import Array, namespace

# The share of the exponent's range that one scale may span, which leaves room for products.
_SAFE_SPAN = 0.25


def levels(exponents: Array, counted: Array) -> Array:
    """The running maximum of the exponents that count. It is one column, where that will do."""
    xp = namespace(exponents, counted)
    least = xp.where(counted, exponents, np.inf).min(-1, keepdims=True)
    exponents = xp.where(counted, exponents, least)
    if xp is not np:
        return jax.lax.cummax(jax.lax.stop_gradient(exponents), exponents.ndim - 1)
    top = exponents.max(-1, keepdims=True)
    if (top - least < _SAFE_SPAN * np.log(np.finfo(top.dtype).max)).all():
        return top
    return np.maximum.accumulate(exponents, -1)


def running_sum(values: Array, level: Array) -> Array:
    """At each i, the sum over j <= i of values[j] * exp(level[j] - level[i])."""
    if level.shape[-1] == 1:
        return values.cumsum(-1)
    xp, size = namespace(values, level), values.shape[-1]

    def double(turn: int | Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Each sum takes in the stretch before its own, as in Hillis and Steele (1986)."""
        (sums, decay), span = state, 1 << turn
        return sums + decay * xp.roll(sums, span, -1), decay * xp.roll(decay, span, -1)

    rise = xp.diff(level, prepend=level[..., :1] - np.inf)  # nothing comes before the first entry
    state, turns = tuple(xp.broadcast_arrays(values, xp.exp(-rise))), (size - 1).bit_length()
    if xp is not np:
        return jax.lax.fori_loop(0, turns, double, state)[0]
    for turn in range(turns):
        state = double(turn, state)
    return state[0]
