"""The objective's Hessian at a fit, factored on the host.

`newton/at_fit.py` defines that Hessian, and the active coefficients on which it is taken. This
module drops the other coefficients, and finds a matrix B such that B B' is the inverse. Collinear
columns make the Hessian singular. B then has a column of zeros for each flat direction, and B B' is
a generalized inverse. Degrees of freedom, covariances and leverages all start from B.

theta is a flat vector in standardized coordinates, one class after another, and lam is divided by
the total weight of the rows. An *entry* is a coefficient's index in that vector.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from jaxreg.linalg.arrays import ratio
from jaxreg.linalg.dense import eigh
from jaxreg.linalg.products import matmul
from jaxreg.newton.at_fit import HessianAtFit, active_mask
from jaxreg.newton.hessians.whitened import whiten
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Point
from jaxreg.objective.penalties import PenaltyTerm


class CurvatureAtFit(NamedTuple):
    """The objective's Hessian, `hessian + added`, with a row and a column for each active entry.

    basis' (hessian + added) basis is the identity, except for a 0 in each flat direction.
    """

    entries: np.ndarray  # the active entries, in rising order
    hessian: np.ndarray  # the Hessian of the loss
    added: np.ndarray  # the penalty's Hessian, plus the curvature that pins a shift of all classes
    basis: np.ndarray

    @classmethod
    def of(cls, problem: ScaledProblem, theta: np.ndarray, lam: float) -> Self:
        """Build and factor the Hessian at the fit theta."""
        entries = active_entries(problem, theta, lam)
        if not len(entries):
            empty = np.zeros((0, 0))
            return cls(entries=entries, hessian=empty, added=empty, basis=empty)

        hessian = _loss_hessian(problem, theta, entries)
        active_theta = theta[None, entries]
        active_problem = problem.restricted(entries).at(np.array(lam))

        # On its active set an elastic net curves as a ridge does. So the ridge's factorization
        # serves, which goes back to the rows where Cholesky would lose small eigenvalues.
        curves_as_ridge = problem.penalty.traits.elastic
        if curves_as_ridge:
            active_problem = replace(active_problem, penalty=PenaltyTerm(active_problem.penalty.l2))

        added = np.asarray(HessianAtFit.of(active_problem, active_theta, hessian).added_to_loss())
        if curves_as_ridge:
            point = Point.with_hessian(active_theta, hessian)
            basis = np.asarray(whiten(active_problem, point).basis)
        else:
            basis = inverse_root(hessian + added, problem.eps)
        return cls(entries=entries, hessian=hessian, added=added, basis=basis)

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(self.basis.any(0)))

    def degrees_of_freedom(self) -> np.ndarray:
        """Return each active entry's share of the effective degrees of freedom.

        The shares are the diagonal of (hessian + added)^-1 hessian, which is the identity less
        (hessian + added)^-1 added. Each flat direction lowers the total by 1, and that loss is
        spread evenly over the entries.
        """
        diagonal = self.added.diagonal()
        # A diagonal `added`, such as a ridge's, needs no matrix product.
        if np.count_nonzero(self.added) > np.count_nonzero(diagonal):
            added_times_basis = matmul(self.added, self.basis)
        else:
            added_times_basis = diagonal[:, None] * self.basis

        share_without_penalty = self.rank / max(len(self.entries), 1)
        return share_without_penalty - (self.basis * added_times_basis).sum(1)

    def flat_directions(self) -> np.ndarray:
        """Return a square matrix whose rows span the directions with no curvature."""
        size = len(self.entries)
        if self.rank == size:
            return np.zeros((size, size))
        onto_curved = matmul(matmul(self.hessian + self.added, self.basis), self.basis.T)
        return np.eye(size) - onto_curved


def active_entries(problem: ScaledProblem, theta: np.ndarray, lam: float) -> np.ndarray:
    """Return the indices of the active coefficients."""
    return np.flatnonzero(active_mask(problem.at(np.array(lam)), theta[None]))


def _loss_hessian(problem: ScaledProblem, theta: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Return the loss's Hessian at theta, among these entries."""
    # A coefficient at a bound is not active, but it is part of eta, on which the Hessian depends.
    used = np.union1d(entries, np.flatnonzero(theta))
    hessian = np.asarray(problem.restricted(used).loss.hessian(theta[used]))
    positions = used.searchsorted(entries)
    return hessian.take(positions, 0).take(positions, 1)


def inverse_root(matrix: np.ndarray, eps: float) -> np.ndarray:
    """Return B such that B B' is a generalized inverse of a positive semidefinite matrix.

    B has a column of zeros for each eigenvalue that is no larger than its rounding error.
    """
    # With a diagonal of 1, which eigenvalues count does not depend on the columns' units.
    scale = np.asarray(ratio(1.0, np.sqrt(matrix.diagonal().clip(0))))
    eigenvalues, eigenvectors = eigh(matrix * scale * scale[:, None])

    above_rounding = eigenvalues > len(matrix) * eps * eigenvalues[-1]
    inverse_roots = ratio(1.0, np.sqrt(np.abs(eigenvalues)) * above_rounding)
    return np.asarray(scale[:, None] * eigenvectors * inverse_roots)
