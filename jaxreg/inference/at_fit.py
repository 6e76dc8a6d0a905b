"""The curvature of the objective at a fit, on the coefficients that are free to move."""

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


def inverse_root(matrix: np.ndarray, eps: float) -> np.ndarray:
    """B such that B B' inverts a positive semidefinite matrix, with 0 along its flat directions."""
    scale = np.asarray(ratio(1.0, np.sqrt(matrix.diagonal().clip(0))))
    values, vectors = eigh(matrix * scale * scale[:, None])
    kept = values > len(matrix) * eps * values[-1]
    return np.asarray(scale[:, None] * vectors * ratio(1.0, np.sqrt(np.abs(values)) * kept))


def active_entries(problem: ScaledProblem, theta: np.ndarray, lam: float) -> np.ndarray:
    return np.flatnonzero(active_mask(problem.at(np.array(lam)), theta[None]))


class CurvatureAtFit(NamedTuple):
    """In standardized coordinates. basis' (hessian + added) basis is I, but for flat directions."""

    entries: np.ndarray
    hessian: np.ndarray  # of the loss
    added: np.ndarray  # that of the penalty, and what pins a shift of all classes
    basis: np.ndarray

    @classmethod
    def of(cls, problem: ScaledProblem, theta: np.ndarray, lam: float) -> Self:
        entries = active_entries(problem, theta, lam)
        if not len(entries):
            return cls(entries, *np.zeros((3, 0, 0)))
        # The Hessian is taken where the fit is, with coefficients at their bounds in place.
        used = np.union1d(entries, np.flatnonzero(theta))
        inner, active = used.searchsorted(entries), problem.restricted(entries).at(np.array(lam))
        hessian = np.asarray(problem.restricted(used).loss.hessian(theta[used]))
        hessian, at = hessian.take(inner, 0).take(inner, 1), theta[None, entries]
        if elastic := problem.penalty.traits.elastic:
            active = replace(active, penalty=PenaltyTerm(active.penalty.l2))
        added = np.asarray(HessianAtFit.of(active, at, hessian).added_to_loss())
        if elastic:
            basis = np.asarray(whiten(active, Point.with_hessian(at, hessian)).basis)
        else:
            basis = inverse_root(hessian + added, problem.eps)
        return cls(entries=entries, hessian=hessian, added=added, basis=basis)

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(self.basis.any(0)))

    def degrees_of_freedom(self) -> np.ndarray:
        """Each entry's share: the diagonal of (hessian + added)^-1 hessian."""
        diagonal = self.added.diagonal()
        dense = np.count_nonzero(self.added) > np.count_nonzero(diagonal)
        pulled = matmul(self.added, self.basis) if dense else diagonal[:, None] * self.basis
        return self.rank / max(len(self.entries), 1) - (self.basis * pulled).sum(1)

    def flat_directions(self) -> np.ndarray:
        """Rows that span the directions in which the objective does not curve."""
        inverted = matmul(matmul(self.hessian + self.added, self.basis), self.basis.T)
        return (np.eye(len(inverted)) - inverted) * (self.rank < len(inverted))
