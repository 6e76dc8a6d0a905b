"""Cumulative sums of exponentials whose range is too wide for one common scale.

Cox's partial likelihood needs the sum of exp(eta_j) over j <= i, for every i
(`objective/families/risk_sums.py`). The usual guard against overflow subtracts the largest eta. But
if that comes late and is far above the others, the early sums underflow to 0.

So each position i gets its own shift, called its "level", which is the running maximum of eta. The
term and the sum at position i are both held in units of exp(level[i]):

    level = levels(eta, counted)
    sums = running_sum(exp(eta - level), level)

Everything runs along the last axis, and levels never fall along it.
"""

import jax
import numpy as np

from jaxreg.linalg.arrays import Array, namespace

# One level serves all positions if the exponents span less than this share of log(largest float).
# That leaves room for products of the exponentials.
_SAFE_SPAN = 0.25


def levels(exponents: Array, counted: Array) -> Array:
    """Return the running maximum of the exponents that the flags `counted` select.

    For NumPy arrays whose range is narrow enough, return the overall maximum instead, with a last
    axis of length 1. `running_sum` is then a plain cumulative sum.
    """
    xp = namespace(exponents, counted)
    smallest = xp.where(counted, exponents, np.inf).min(-1, keepdims=True)
    exponents = xp.where(counted, exponents, smallest)
    if xp is not np:
        # The levels only choose units, so they need no derivative.
        return jax.lax.cummax(jax.lax.stop_gradient(exponents), exponents.ndim - 1)

    largest = exponents.max(-1, keepdims=True)
    safe_span = _SAFE_SPAN * np.log(np.finfo(largest.dtype).max)
    if (largest - smallest < safe_span).all():
        return largest
    return np.maximum.accumulate(exponents, -1)


def running_sum(values: Array, level: Array) -> Array:
    """Return, at each i, the sum over j <= i of values[j] * exp(level[j] - level[i]).

    This is the parallel scan of Hillis and Steele (1986), which takes log2(length) rounds.
    """
    if level.shape[-1] == 1:
        return values.cumsum(-1)
    xp = namespace(values, level)

    def double_span(round_number: int | Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Extend each sum from the last `span` terms to the last 2 * `span` terms."""
        # decay[i] converts the units of position i - span to those of position i.
        sums, decay = state
        span = 1 << round_number
        longer_sums = sums + decay * xp.roll(sums, span, -1)
        longer_decay = decay * xp.roll(decay, span, -1)
        return longer_sums, longer_decay

    # An infinite first rise gives a decay of 0, which cancels the terms that `roll` wraps around.
    rise = xp.diff(level, prepend=level[..., :1] - np.inf)
    state = tuple(xp.broadcast_arrays(values, xp.exp(-rise)))
    n_rounds = (values.shape[-1] - 1).bit_length()

    if xp is np:
        for round_number in range(n_rounds):
            state = double_span(round_number, state)
    else:
        state = jax.lax.fori_loop(0, n_rounds, double_span, state)
    sums, _ = state
    return sums
