"""A compact record of the directions in which the data say nothing of the coefficients.

Such *undecided* directions come from collinear columns, from a level of a category with no events,
and from a row or group that alone determines a coefficient, whose error is then unknown. A contrast
c'theta is estimable only if c is orthogonal to all of them (Searle, 1971).

There may be thousands of them. But a contrast that is orthogonal to a few random linear
combinations, or *mixtures*, is almost surely orthogonal to each direction. So a set of directions
is kept as its mixtures, of shape (MIXTURES, coefficients). Adding the mixtures of two sets gives
mixtures of their union. The random numbers have a fixed seed, so results can be repeated.
"""

import numpy as np

from jaxreg.linalg.products import matmul

# One mixture may be nearly orthogonal to a contrast by chance. That is very unlikely for all three.
MIXTURES = 3

# `tolerance` is eps to this power. That is well above rounding, and well below the product of a
# mixture with a contrast that is not estimable. The exact value is a tuning choice.
_TOLERANCE_POWER = 1 / 3


def mixed(directions: np.ndarray, moves: np.ndarray, noise: np.ndarray | float) -> np.ndarray:
    """Return mixtures of the rows of `directions`, as changes in the coefficients.

    `moves` is what gets mixed. It has a row for each direction, with the change that this makes in
    each coefficient. `directions` holds the same rows in any basis, and only sets their weights. A
    direction or a coefficient is left out if none of its changes exceeds `noise`, their rounding.
    """
    above_noise = abs(moves) > noise
    is_real_direction = above_noise.any(1)
    is_moved_coefficient = above_noise.any(0)

    # A direction's weights are its own products with fixed random vectors. So what it adds to the
    # mixtures does not depend on its sign, or on the block or the process in which it was found.
    probes = _random_rows(directions.shape[1])
    lengths = np.linalg.norm(directions[is_real_direction], axis=1)
    weights = matmul(probes, directions[is_real_direction].T) / lengths
    return np.asarray(matmul(weights, moves[is_real_direction] * is_moved_coefficient))


def of_coefficients(marked: np.ndarray) -> np.ndarray:
    """Return mixtures of the directions that each move one marked coefficient alone."""
    return _random_rows(len(marked)) * marked


def tolerance(eps: float) -> float:
    """Return how far from 0 the product of an estimable contrast and a mixture may be.

    The result is relative to the size of the product's terms.
    """
    return float(eps**_TOLERANCE_POWER)


def _random_rows(width: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(MIXTURES, width))
