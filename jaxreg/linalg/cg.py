"""Conjugate gradients on the host, for many systems at once (Hestenes and Stiefel, 1952)."""

from collections.abc import Callable

import numpy as np


def row_dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.vecdot(a, b)


def conjugate_gradients(
    times: Callable[[np.ndarray], np.ndarray],
    rhs: np.ndarray,
    precondition: Callable[[np.ndarray], np.ndarray],
    solved: Callable[[np.ndarray, np.ndarray], np.ndarray],
    limit: int,
) -> tuple[np.ndarray, np.ndarray]:
    """x with times(x) = rhs in each row, and the residual that is left.

    `precondition` is a rough inverse of `times`. A row stops once `solved(x, residual)` says so.
    """
    x, residual, direction = np.zeros(rhs.shape), rhs.copy(), precondition(rhs)
    size = row_dots(residual, direction)
    for _ in range(limit):
        going = ~solved(x, residual) & (size > 0)
        if not going.any():
            break
        product = times(direction)
        curvature = row_dots(direction, product)
        length = np.where(going & (curvature > 0), size / curvature, 0)[:, None]
        x += length * direction
        residual -= length * product
        scaled = precondition(residual)
        size, before = row_dots(residual, scaled) * (length[:, 0] > 0), size
        direction = scaled + np.where(size > 0, size / before, 0)[:, None] * direction
    return x, residual
