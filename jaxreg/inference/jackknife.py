"""How far the estimate moves when a row or a group is left out, by one Newton step.

A unit's own influence d understates that, since the fit has leaned towards it. Without the unit the
information is I - A, so the move is (I - A)^-1 d. The sum of the squared moves is HC3 for rows
(MacKinnon and White, 1985), and the cluster jackknife for groups (Bell and McCaffrey, 2002).

Where A has the eigenvalue 1, the unit alone decides a direction. Its residual there is 0 by
construction, and nothing can be said of the error of a coefficient that the direction involves.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from jaxreg.inference import undecided
from jaxreg.linalg.arrays import dot
from jaxreg.linalg.cg import conjugate_gradients
from jaxreg.linalg.products import crossproduct, matmul, row_grams

_MOST_PASSES = 200  # groups of ordinary leverage need under ten


class Influences(NamedTuple):
    """Those of a block of rows, in a basis in which the information of all the rows is I."""

    moves: np.ndarray  # (rows, directions), each row's d
    roots: np.ndarray  # (rows, classes, directions), where its A is roots' roots
    counts: np.ndarray  # how many times it is repeated
    group: np.ndarray | None


def lost_along(directions: np.ndarray, reach: np.ndarray, eps: float) -> np.ndarray:
    """The directions as `undecided` mixtures. `reach` turns them into coefficients."""
    noise = eps**0.25 * np.linalg.norm(reach, axis=0)
    return undecided.mixed(directions, np.asarray(matmul(directions, reach)), noise)


def are_decisive(leverages: np.ndarray, eps: float) -> np.ndarray:
    """Whether each is 1, but for rounding."""
    return np.asarray(leverages > 1 - eps**0.45)


def by_rows(
    blocks: Iterable[Influences], reach: np.ndarray, jackknife: bool, eps: float
) -> tuple[np.ndarray, np.ndarray]:
    """The sum of the squared moves, and mixtures of the directions that one row decides."""
    meat = np.zeros((len(reach), len(reach)))
    lost = np.zeros((undecided.MIXTURES, reach.shape[1]))
    for moves, roots, counts, _ in blocks:
        # A has the rank of the classes at most, so Woodbury's identity inverts I - A.
        leverages, vectors = np.linalg.eigh(row_grams(roots))
        along, decides = np.einsum("ikl,ikd->ild", vectors, roots), are_decisive(leverages, eps)
        lost += lost_along(along[decides], reach, eps)
        if jackknife:
            gains = np.where(decides, 0, 1 / (1 - leverages * ~decides))
            moves = moves + np.einsum("il,ild->id", gains * np.vecdot(along, moves[:, None]), along)
        meat += crossproduct(moves * counts[:, None] ** 0.5)
    return meat, lost


def _add_by_group(totals: np.ndarray, group: np.ndarray | None, values: np.ndarray) -> None:
    assert group is not None
    found, index = np.unique(group, return_inverse=True)
    totals[found] += csr_array((np.ones(len(index)), (index, np.arange(len(index))))) @ values


def by_groups(
    blocks: Callable[[], Iterable[Influences]],
    groups: int,
    reach: np.ndarray,
    jackknife: bool,
    eps: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The same for groups, in passes over the rows."""

    def own_information(v: np.ndarray) -> np.ndarray:
        own = np.zeros(v.shape)
        for _, roots, _, group in blocks():
            change = np.vecdot(roots, v[group][:, None])
            _add_by_group(own, group, np.einsum("ik,ikd->id", change, roots))
        return own

    moves = np.zeros((groups, len(reach)))
    for block in blocks():
        _add_by_group(moves, block.group, block.moves)
    return of_group_moves(moves, own_information, reach, jackknife, eps)


def of_group_moves(
    moves: np.ndarray,
    own_information: Callable[[np.ndarray], np.ndarray],
    reach: np.ndarray,
    jackknife: bool,
    eps: float,
) -> tuple[np.ndarray, np.ndarray]:
    """From each group's d, and what gives A v for a row of v for each group.

    Conjugate gradients solve the systems of all the groups at once.
    """
    groups = len(moves)

    def without_group(v: np.ndarray) -> np.ndarray:
        return v - own_information(v)

    def solved(shift: float, rhs: np.ndarray, tol: float) -> np.ndarray:
        enough = tol**2 * (dot(rhs, rhs) + eps**0.5 * dot(rhs, rhs).mean())
        end = conjugate_gradients(
            times=lambda v: without_group(np.asarray(v)) + shift * v,
            rhs=rhs,
            precondition=np.copy,
            solved=lambda search: search.size <= enough,
            limit=_MOST_PASSES,
        )
        return np.asarray(end.x)

    # What a solve cannot recover of a random vector lies along the directions that a group decides.
    probe = np.random.default_rng(0).normal(size=moves.shape)
    lost = lost_along(probe - solved(0.0, without_group(probe), tol=eps**0.6), reach, eps)
    if not jackknife:
        return crossproduct(moves), lost
    # The shift keeps rounding along those directions from growing without bound.
    return crossproduct(solved(eps**0.5, moves, tol=eps**0.45), (groups - 1) / groups), lost
