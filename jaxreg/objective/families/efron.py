"""Efron's correction for tied events, in closed form, so that the count may be large or fractional.

With u = count * (risk of all at risk) / (risk of the tied events), the correction is the mean over
l = 0, ..., count - 1 of log(1 - l / u). That is a difference of two log-gammas, which would cancel.
Here both are moved up by recurrence, and Stirling's series is differenced term by term.
"""

from jaxreg.linalg.arrays import Array, namespace

_SHIFT = 8  # from 9 up, the series is good to 1e-13
_STIRLING = {1: 1 / 12, 3: -1 / 360, 5: 1 / 1260, 7: -1 / 1680, 9: 1 / 1188}


def _series(x: Array, y: Array, order: int) -> Array:
    """That derivative of Stirling's remainder at y, less that at x."""
    total = 0 * x
    for power, term in _STIRLING.items():
        factor = (1, -power, power * (power + 1))[order]
        total += factor * term * ((1 / y) ** (power + order) - (1 / x) ** (power + order))
    return total


def correction(u: Array, count: Array) -> Array:
    log1p, x, y = namespace(u).log1p, u - count + 1 + _SHIFT, u + 1 + _SHIFT
    total = (
        (x - 0.5) * log1p(count / x) - count + count * log1p((1 + _SHIFT) / u) + _series(x, y, 0)
    )
    return (total - sum(log1p(count / (x - i)) for i in range(1, _SHIFT + 1))) / count


def slope(u: Array, count: Array) -> Array:
    """The derivative of `correction` in log u."""
    x, y = u - count + 1 + _SHIFT, u + 1 + _SHIFT
    total = namespace(u).log1p(count / x) + count / (2 * x * y) + _series(x, y, 1)
    return u * (total + sum(count / ((x - i) * (y - i)) for i in range(1, _SHIFT + 1))) / count - 1


def curvature(u: Array, count: Array) -> Array:
    """The second."""
    x, y = u - count + 1 + _SHIFT, u + 1 + _SHIFT
    squares = [(x + y - 2 * i) / ((x - i) * (y - i)) ** 2 for i in range(_SHIFT + 1)]
    total = _series(x, y, 2) / count - 1 / (x * y) - squares[0] / 2 - sum(squares[1:])
    return slope(u, count) + 1 + u * u * total
