"""The directions along which the data say nothing of the coefficients, or of their errors.

They come from collinear columns, from a level with no events, and from a row or group that alone
decides a coefficient. A contrast is estimable if it is orthogonal to them all (Searle, 1971).
There may be thousands, but a contrast that is orthogonal to a few random mixtures of them is
almost surely orthogonal to each. So only such mixtures are kept.
"""

import numpy as np

from jaxreg.linalg.products import matmul

# One mixture may be nearly orthogonal to a contrast by chance. Three will not all be.
MIXTURES = 3


def mixed(directions: np.ndarray, moves: np.ndarray, noise: np.ndarray | float) -> np.ndarray:
    """Mixtures of the directions, of shape (MIXTURES, coefficients).

    `moves` has a row for each direction, with what it does to each coefficient. A move within the
    `noise` counts as none. The mixtures of two sets of directions add up to those of their union.
    """
    is_real = abs(moves) > noise
    kept = is_real.any(1)
    probes = np.random.default_rng(0).normal(size=(MIXTURES, directions.shape[1]))
    shares = matmul(probes, directions[kept].T) / np.linalg.norm(directions[kept], axis=1)
    return np.asarray(matmul(shares, moves[kept] * is_real.any(0)))


def of_coefficients(marked: np.ndarray) -> np.ndarray:
    """The same for directions that each move one of the marked coefficients alone."""
    return np.random.default_rng(0).normal(size=(MIXTURES, len(marked))) * marked


def tolerance(eps: float) -> float:
    """The share of its terms that rounding may leave in the product of a contrast and a mixture."""
    return float(eps ** (1 / 3))
