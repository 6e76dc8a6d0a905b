"""A stack of small positive semidefinite systems, each solved on its own support by Cholesky."""

import numpy as np
from scipy.linalg import lapack

# A squared pivot within this multiple of the jitter belongs to a dependent column.
FLAT = 100


def jitter_for(size: int, eps: float) -> float:
    """What is added to a unit diagonal, whose entries have the relative error `eps`.

    It lets Cholesky cross a flat direction, with a step so long that it meets a wall.
    """
    return 20 * eps + 2 * size * np.finfo(float).eps


def equilibrate(matrices: np.ndarray, level: float, eps: float) -> np.ndarray:
    """Scale matrices in place to a diagonal of 1 + jitter, and return the scales.

    `level` is a typical diagonal entry, beside which one that has faded is lost to rounding.
    """
    diagonal = np.einsum("...ii->...i", matrices)
    scale = np.maximum(diagonal, eps * level + np.finfo(float).tiny) ** -0.5
    matrices *= scale[..., None] @ scale[..., None, :]
    diagonal[...] = 1 + jitter_for(matrices.shape[-1], eps)
    return scale


def factor(matrix: np.ndarray, jitter: float) -> tuple[np.ndarray, np.ndarray]:
    """The upper Cholesky factor, with more jitter if rounding demands it, and its flat pivots."""
    root, failed = lapack.dpotrf(matrix.T, clean=False)
    while failed and jitter < 1:
        jitter *= 10
        root, failed = lapack.dpotrf(matrix.T + jitter * np.eye(len(matrix)), clean=False)
    return root, ~(root.diagonal() ** 2 > FLAT * jitter)


def solve_stack(
    matrices: np.ndarray, supports: np.ndarray, rhs: np.ndarray, noise: np.ndarray, jitter: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's solution, and its least squared pivot that is not flat.

    `matrices` are equilibrated: one for each row, or one for all. A right side below `noise`
    moves nothing along a flat direction.
    """

    def masked(rows: slice) -> np.ndarray:
        if matrices.ndim == 3 and supports.all():
            return matrices[rows].copy()
        kept = supports[rows].astype(float)
        stack = (matrices if matrices.ndim == 2 else matrices[rows]) * kept[:, None]
        stack *= kept[..., None]
        np.einsum("lii->li", stack)[...] += 1 - kept
        return stack

    stack, x = masked(slice(None)), np.ascontiguousarray(rhs * supports)
    solve, pairs = lapack.dposv, zip(stack.swapaxes(1, 2), x, strict=True)
    failed = [solve(matrix, row, 0, True, True)[2] for matrix, row in pairs]  # all in place
    pivots = stack.diagonal(0, 1, 2).min(1, initial=1) ** 2
    doubtful = np.flatnonzero(~(pivots > FLAT * jitter) | (np.array(failed) != 0))
    for row in doubtful.tolist():
        root, flat = factor(masked(slice(row, row + 1))[0], jitter)
        half = lapack.dtrtrs(root, rhs[row] * supports[row], trans=1)[0]
        half[flat & (abs(half) * root.diagonal() < noise[row])] = 0
        x[row], pivots[row] = (
            lapack.dtrtrs(root, half)[0],
            root.diagonal()[~flat].min(initial=1) ** 2,
        )
    return x, pivots
