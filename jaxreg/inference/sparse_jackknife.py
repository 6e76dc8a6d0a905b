"""The sums of `jackknife.py` for a sparse X and one linear predictor, such as many indicators.

Row i then has the influence s_i B z_i and the information h_i (B z_i)(B z_i)', where the rows of B
are a basis in which the whole information is I. The sums are taken over the sparse z_i, and B is
applied to the totals. That takes time in proportion to rows x columns, not rows x columns^2.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.design.host_matrix import pieces
from jaxreg.design.views import SparseMatrix
from jaxreg.inference import undecided
from jaxreg.inference.jackknife import are_decisive, lost_along, of_group_moves
from jaxreg.linalg.products import matmul


class SparseInfluences(NamedTuple):
    """Those of a block of rows."""

    Z: SparseMatrix
    scores: np.ndarray  # s
    curvatures: np.ndarray  # h
    counts: np.ndarray  # how many times each row is repeated
    group: np.ndarray | None


def by_rows(
    blocks: list[SparseInfluences],
    basis: np.ndarray,
    reach: np.ndarray,
    jackknife: bool,
    eps: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The sum of the squared moves, and mixtures of the directions that one row decides."""
    inverse = matmul(basis.T, basis)
    gram = np.zeros(inverse.shape)
    lost = np.zeros((undecided.MIXTURES, reach.shape[1]))
    for block in blocks:
        leverages = block.curvatures * block.Z.quadratic_forms(inverse)
        decisive = are_decisive(leverages, eps)
        rows = np.flatnonzero(decisive)
        for piece in pieces(len(rows), len(basis)):
            roots = block.curvatures[rows[piece], None] ** 0.5
            lost += lost_along(roots * block.Z.rows(rows[piece]).matvec(basis), reach, eps)
        # A decisive row's score is 0 but for rounding, which must not be magnified.
        moves = block.scores / (1 - leverages * ~decisive) if jackknife else block.scores
        gram += block.Z.gram(block.counts * moves**2)
    return matmul(basis, matmul(gram, basis.T)), lost


def by_groups(
    blocks: list[SparseInfluences],
    groups: int,
    basis: np.ndarray,
    reach: np.ndarray,
    jackknife: bool,
    eps: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The same for groups."""

    def totals(factors: list[np.ndarray]) -> np.ndarray:
        """The sum of factor_i B z_i within each group."""
        sums = np.zeros((groups, basis.shape[1]))
        for block, own in zip(blocks, factors, strict=True):
            found, index = np.unique(np.asarray(block.group), return_inverse=True)
            sums[found] += block.Z.rmatvec_by_group(own, index, len(found))
        return matmul(sums, basis.T)

    def own_information(v: np.ndarray) -> np.ndarray:
        theta = matmul(v, basis)
        return totals([block.curvatures * _changes(block, theta) for block in blocks])

    moves = totals([block.scores for block in blocks])
    return of_group_moves(moves, own_information, reach, jackknife, eps)


def _changes(block: SparseInfluences, theta: np.ndarray) -> np.ndarray:
    """In each row's eta, if its group's row of theta is added to the coefficients."""
    found, index = np.unique(np.asarray(block.group), return_inverse=True)
    return block.Z.matvec_by_group(theta[found], index)
