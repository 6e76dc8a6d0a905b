"""Efron's correction for tied events in Cox's model, and its derivatives, in closed form.

Say that `count` events are tied. Let R be the total risk of their risk set, and T the part of R
that is their own. Breslow's rule charges each of them log R. Efron's takes the tied rows out of the
risk set a share at a time, and charges the mean over l = 0, ..., count - 1 of log(R - l T / count).
With u = count R / T, the difference between the two rules is

    correction = mean over l of log(1 - l / u)
               = (log gamma(u + 1) - log gamma(u - count + 1)) / count - log u

The second form needs no loop over l, so the count may be large, fractional or traced. But its two
log-gammas nearly cancel. So both arguments are raised by `_SHIFT`, using gamma(x + 1) = x gamma(x),
and Stirling's series for the two are subtracted term by term. Each function below is thus a sum of
Stirling's leading terms, his remainder, and the terms of the recurrence that undo the shift.

`risk_sets.py` is the caller. Everything is elementwise.
"""

from jaxreg.linalg.arrays import Array, namespace

# The shift makes both arguments at least 9, from where the series is good to 1e-13.
_SHIFT = 8
_RECURRENCE_STEPS = range(1, _SHIFT + 1)
# The remainder of Stirling's series is the sum of coefficient / x^power, for these powers.
_STIRLING_COEFFICIENTS = {1: 1 / 12, 3: -1 / 360, 5: 1 / 1260, 7: -1 / 1680, 9: 1 / 1188}


def _shifted_arguments(u: Array, count: Array) -> tuple[Array, Array]:
    """Return the lower and the higher argument of log gamma, after the shift."""
    return u - count + 1 + _SHIFT, u + 1 + _SHIFT


def _remainder_difference(low: Array, high: Array, order: int) -> Array:
    """Return f(high) - f(low), for the remainder's derivative f of this order (0, 1 or 2)."""
    total = 0 * low
    for power, coefficient in _STIRLING_COEFFICIENTS.items():
        factor_by_order = (1, -power, power * (power + 1))
        difference = (1 / high) ** (power + order) - (1 / low) ** (power + order)
        total += factor_by_order[order] * coefficient * difference
    return total


def correction(u: Array, count: Array) -> Array:
    """Return what Efron's rule adds to the loss of each tied event. It is 0 or less."""
    log1p = namespace(u).log1p
    low, high = _shifted_arguments(u, count)

    leading = (low - 0.5) * log1p(count / low) - count + count * log1p((1 + _SHIFT) / u)
    stirling = leading + _remainder_difference(low, high, order=0)
    recurrence = sum(log1p(count / (low - i)) for i in _RECURRENCE_STEPS)
    return (stirling - recurrence) / count


def slope(u: Array, count: Array) -> Array:
    """Return the derivative of `correction` in log u."""
    low, high = _shifted_arguments(u, count)

    leading = namespace(u).log1p(count / low) + count / (2 * low * high)
    stirling = leading + _remainder_difference(low, high, order=1)
    recurrence = sum(count / ((low - i) * (high - i)) for i in _RECURRENCE_STEPS)
    return u * (stirling + recurrence) / count - 1


def curvature(u: Array, count: Array) -> Array:
    """Return the second derivative of `correction` in log u."""
    low, high = _shifted_arguments(u, count)

    # Entry i is (1 / (low - i)^2 - 1 / (high - i)^2) / count, in a form that does not cancel.
    inverse_squares = [
        (low + high - 2 * i) / ((low - i) * (high - i)) ** 2 for i in range(_SHIFT + 1)
    ]
    remainder = _remainder_difference(low, high, order=2) / count
    stirling = remainder - 1 / (low * high) - inverse_squares[0] / 2
    trigamma_difference = stirling - sum(inverse_squares[1:])
    return slope(u, count) + 1 + u * u * trigamma_difference
