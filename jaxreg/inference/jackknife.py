"""The meat of a sandwich covariance: the sum of the squared influences of rows, or of groups.

Call a row or a group a *unit*. `covariance.py` gives each unit's influence d and information A, in
a basis in which the information of all the rows is I. The sum of d d' is the estimate HC0. In the
shapes below, "directions" is the size of that basis, and "classes" is the number of linear
predictors in a row.

That is too small, since the fit has leaned towards each unit. Without the unit the information is
I - A, so one Newton step moves the estimate by (I - A)^-1 d. The sum of the squares of these moves
is HC3 for rows (MacKinnon and White, 1985), and the cluster jackknife for groups (Bell and
McCaffrey, 2002). It is the step of `newton/leverage.py`, seen in the coefficients and not in eta.

The eigenvalues of A are the unit's leverages. A leverage of 1 is *decisive*: the unit alone
determines that direction. Its residual there is 0 by construction, so nothing can be said of the
error of any coefficient that the direction involves. Such directions are called *lost*. There may
be thousands, so only a few random linear combinations of them are returned beside the meat. These
*mixtures* are enough to tell which contrasts have no error estimate, as `undecided.py` explains.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from jaxreg.inference import undecided
from jaxreg.linalg.arrays import dot
from jaxreg.linalg.cg import conjugate_gradients
from jaxreg.linalg.products import crossproduct, matmul, row_grams

# Each step of conjugate gradients is a pass over the rows. Ordinary groups need fewer than ten.
_MAX_PASSES = 200

# The tolerances below are powers of eps, with their values in float64 in parentheses. Each must
# stay well above rounding, and the exact powers are tuning choices.

# A leverage this close to 1 is decisive (9e-8).
_DECISIVE_POWER = 0.45
# A lost direction involves a coefficient if it moves it by this share of the most that a direction
# of length 1 could (1e-4).
_INVOLVED_POWER = 0.25
# The jackknife's moves are solved to this relative residual (9e-8).
_MOVE_TOLERANCE_POWER = 0.45
# The search for lost directions is solved more exactly, since what it leaves unsolved would be
# mistaken for a lost direction (4e-10).
_PROBE_TOLERANCE_POWER = 0.6
# Adding this to I - A keeps rounding along a lost direction from growing without bound (1e-8).
_SHIFT_POWER = 0.5
# This share of the mean squared right side is added to each group's when its residual is judged,
# so that a group whose right side is all rounding can stop too (1e-8).
_RESIDUAL_FLOOR_POWER = 0.5


class Sandwich(NamedTuple):
    """What the sums need to know of the covariance that they are for."""

    to_coefficients: np.ndarray  # (directions, coefficients), each basis vector in the units of X
    jackknife: bool  # whether to correct each influence for its leverage
    eps: float  # the rounding error of products with X

    def is_decisive(self, leverages: np.ndarray) -> np.ndarray:
        """Mark the leverages that are 1, up to rounding."""
        return np.asarray(leverages > 1 - self.eps**_DECISIVE_POWER)

    def mixtures(self, directions: np.ndarray) -> np.ndarray:
        """Return the mixtures of lost directions, which are given one to a row, in the basis."""
        moves = matmul(directions, self.to_coefficients)
        noise = self.eps**_INVOLVED_POWER * np.linalg.norm(self.to_coefficients, axis=0)
        return undecided.mixed(directions, moves, noise)

    def no_mixtures(self) -> np.ndarray:
        """Return the mixtures of no directions, to which others can be added."""
        return np.zeros((undecided.MIXTURES, self.to_coefficients.shape[1]))


class Influences(NamedTuple):
    """The influence and the information of each row of a block."""

    influences: np.ndarray  # (rows, directions), each row's d
    roots: np.ndarray  # (rows, classes, directions), each row's R, where A = R'R
    counts: np.ndarray  # (rows,), how many independent observations each row stands for
    group: np.ndarray | None  # (rows,)


def by_rows(blocks: Iterable[Influences], sandwich: Sandwich) -> tuple[np.ndarray, np.ndarray]:
    """Return the meat and the mixtures of the lost directions, where each row is a unit."""
    size = len(sandwich.to_coefficients)
    meat = np.zeros((size, size))
    lost = sandwich.no_mixtures()

    for influences, roots, counts, _ in blocks:
        # R R' is only classes x classes, and has the nonzero eigenvalues of A = R'R. Its
        # eigenvectors give orthogonal axes a, such that A is the sum of a a'.
        leverages, eigenvectors = np.linalg.eigh(row_grams(roots))
        axes = np.einsum("ikl,ikd->ild", eigenvectors, roots)
        decisive = sandwich.is_decisive(leverages)
        lost += sandwich.mixtures(axes[decisive])

        moves = influences
        if sandwich.jackknife:
            # By Woodbury's identity, (I - A)^-1 d = d + the sum of a (a'd) / (1 - leverage).
            # A decisive axis would divide by 0, and is left out.
            gains = np.where(decisive, 0, 1 / (1 - np.where(decisive, 0, leverages)))
            along_axes = gains * np.vecdot(axes, influences[:, None])
            moves = influences + np.einsum("il,ild->id", along_axes, axes)

        meat += crossproduct(moves * counts[:, None] ** 0.5)
    return meat, lost


def by_groups(
    one_pass: Callable[[], Iterable[Influences]], groups: int, sandwich: Sandwich
) -> tuple[np.ndarray, np.ndarray]:
    """Return the meat and the mixtures of the lost directions, where each group is a unit.

    Each call of `one_pass` goes over the rows again. A group's d and A are the sums of its rows'.
    """

    def information_times(vectors: np.ndarray) -> np.ndarray:
        products = np.zeros(vectors.shape)
        for _, roots, _, group in one_pass():
            root_times_vector = np.vecdot(roots, vectors[group][:, None])
            _add_by_group(products, group, np.einsum("ik,ikd->id", root_times_vector, roots))
        return products

    influences = np.zeros((groups, len(sandwich.to_coefficients)))
    for block in one_pass():
        _add_by_group(influences, block.group, block.influences)
    return from_group_influences(influences, information_times, sandwich)


def _add_by_group(totals: np.ndarray, group: np.ndarray | None, values: np.ndarray) -> None:
    """Add each row of `values` to its group's row of `totals`, in place."""
    assert group is not None
    present, index = np.unique(group, return_inverse=True)
    rows = np.arange(len(index))
    membership = csr_array((np.ones(len(index)), (index, rows)))
    totals[present] += membership @ values


def from_group_influences(
    influences: np.ndarray,
    information_times: Callable[[np.ndarray], np.ndarray],
    sandwich: Sandwich,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the meat and the mixtures of the lost directions, from each group's d.

    `influences` has the shape (groups, directions). `information_times` takes a vector v for each
    group, in the same shape, and returns each A v. No A is ever built: conjugate gradients solve
    the systems of all the groups at once.
    """
    eps = sandwich.eps

    def without_group_times(vectors: np.ndarray) -> np.ndarray:
        return vectors - information_times(vectors)

    def solve(rhs: np.ndarray, shift: float, tolerance: float) -> np.ndarray:
        """Solve (I - A + shift I) x = rhs for each group."""
        squared_norms = dot(rhs, rhs)
        floor = eps**_RESIDUAL_FLOOR_POWER * squared_norms.mean()
        squared_goal = tolerance**2 * (squared_norms + floor)
        # With no preconditioner, `search.size` is the squared norm of each group's residual.
        end = conjugate_gradients(
            times=lambda v: without_group_times(np.asarray(v)) + shift * v,
            rhs=rhs,
            precondition=np.copy,
            solved=lambda search: search.size <= squared_goal,
            limit=_MAX_PASSES,
        )
        return np.asarray(end.x)

    # Multiplying by I - A wipes out a vector's part along the lost directions. So that part of a
    # random vector is what solving with I - A fails to bring back.
    probes = np.random.default_rng(0).normal(size=influences.shape)
    probe_tolerance = eps**_PROBE_TOLERANCE_POWER
    lost = sandwich.mixtures(probes - solve(without_group_times(probes), 0.0, probe_tolerance))
    if not sandwich.jackknife:
        return crossproduct(influences), lost

    groups = len(influences)
    moves = solve(influences, shift=eps**_SHIFT_POWER, tolerance=eps**_MOVE_TOLERANCE_POWER)
    # The jackknife's variance for G groups is (G - 1) / G times the sum of the squared moves.
    return crossproduct(moves, (groups - 1) / groups), lost
