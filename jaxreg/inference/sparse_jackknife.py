"""The sums of `jackknife.py` for a sparse X, such as many indicators, and one eta for each row.

Let z_i be row i of the standardized X, and g_i and h_i the first and second derivatives in eta of
its weighted loss. The rows of B are a basis in which the information of all the rows is I. Then

    influence = g_i B z_i,      information = h_i (B z_i)(B z_i)',      leverage = h_i z_i' B'B z_i.

B z_i is dense. So the sums are taken over the sparse z_i, and B is applied to the totals. The work
on the rows then grows as (stored entries) x columns, and not as rows x columns^2.

`basis` is B throughout, of shape (directions, n + 1). `jackknife.py` defines the terms meat, unit,
decisive, lost and mixture.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.design.host_matrix import pieces
from jaxreg.design.views import SparseMatrix
from jaxreg.inference.jackknife import Sandwich, from_group_influences
from jaxreg.linalg.products import matmul


class SparseInfluences(NamedTuple):
    """A block of rows, and what gives their influences. Each array has the shape (rows,)."""

    Z: SparseMatrix
    gradients: np.ndarray  # g
    curvatures: np.ndarray  # h
    counts: np.ndarray  # how many independent observations each row stands for
    group: np.ndarray | None

    def groups_present(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the groups that occur in this block, and each row's index among them."""
        return np.unique(np.asarray(self.group), return_inverse=True)


def by_rows(
    blocks: list[SparseInfluences], basis: np.ndarray, sandwich: Sandwich
) -> tuple[np.ndarray, np.ndarray]:
    """Return the meat and the mixtures of the lost directions, where each row is a unit."""
    inverse_information = matmul(basis.T, basis)
    gram = np.zeros(inverse_information.shape)
    lost = sandwich.no_mixtures()

    for block in blocks:
        leverages = block.curvatures * block.Z.quadratic_forms(inverse_information)
        decisive = sandwich.is_decisive(leverages)

        # Only the decisive rows are made dense, a few at a time.
        decisive_rows = np.flatnonzero(decisive)
        for piece in pieces(len(decisive_rows), len(basis)):
            rows = decisive_rows[piece]
            directions = block.curvatures[rows, None] ** 0.5 * block.Z.rows(rows).matvec(basis)
            lost += sandwich.mixtures(directions)

        gradients = block.gradients
        if sandwich.jackknife:
            # A decisive row's gradient is 0 but for rounding, which must not be magnified.
            gradients = gradients / (1 - np.where(decisive, 0, leverages))
        gram += block.Z.gram(block.counts * gradients**2)

    return matmul(basis, matmul(gram, basis.T)), lost


def by_groups(
    blocks: list[SparseInfluences], groups: int, basis: np.ndarray, sandwich: Sandwich
) -> tuple[np.ndarray, np.ndarray]:
    """Return the meat and the mixtures of the lost directions, where each group is a unit."""

    def group_totals(factors: list[np.ndarray]) -> np.ndarray:
        """Return the sum of factor_i B z_i within each group, from each block's factors."""
        totals = np.zeros((groups, basis.shape[1]))
        for block, block_factors in zip(blocks, factors, strict=True):
            present, index = block.groups_present()
            totals[present] += block.Z.rmatvec_by_group(block_factors, index, len(present))
        return matmul(totals, basis.T)

    def information_times(vectors: np.ndarray) -> np.ndarray:
        theta_changes = matmul(vectors, basis)
        factors = [block.curvatures * _eta_changes(block, theta_changes) for block in blocks]
        return group_totals(factors)

    influences = group_totals([block.gradients for block in blocks])
    return from_group_influences(influences, information_times, sandwich)


def _eta_changes(block: SparseInfluences, theta_changes: np.ndarray) -> np.ndarray:
    """Return the change in each row's eta under its own group's row of `theta_changes`."""
    present, index = block.groups_present()
    return block.Z.matvec_by_group(theta_changes[present], index)
