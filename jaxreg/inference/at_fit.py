"""The curvature of the objective at a fit, on the coefficients that are free to move."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from jaxreg.linalg.dense import eigh
from jaxreg.linalg.products import matmul
from jaxreg.linalg.segments import ratio
from jaxreg.paths.curvature import Anchor, whiten
from jaxreg.paths.losses import Request
from jaxreg.paths.problem import ScaledProblem


def inverse_root(matrix: np.ndarray, eps: float) -> np.ndarray:
    """B such that B B' inverts a positive semidefinite matrix, with 0 along its flat directions."""
    scale = np.asarray(ratio(1.0, np.sqrt(matrix.diagonal().clip(0))))
    values, vectors = eigh(matrix * scale * scale[:, None])
    kept = values > len(matrix) * eps * values[-1]
    return np.asarray(scale[:, None] * vectors * ratio(1.0, np.sqrt(np.abs(values)) * kept))


def active_entries(problem: ScaledProblem, theta: np.ndarray, lam: float) -> np.ndarray:
    return np.flatnonzero(problem.penalty.active(theta, lam) & (problem.inv_scale > 0))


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
        whole = problem.restricted(used).loss.evaluate([Request(theta[None, used], anchor=0)])
        assert whole[0].hessian is not None
        inner, active = used.searchsorted(entries), problem.restricted(entries)
        hessian = whole[0].hessian.take(inner, 0).take(inner, 1)
        pin = hessian.trace() / len(entries)
        if problem.penalty.separable:
            smooth = replace(active, penalty=active.penalty.smooth_part())
            added = smooth.with_penalty(0 * hessian, lam, pin)
            basis = np.asarray(whiten(smooth, Anchor(lam, theta[entries], 0.0, hessian)).basis)
        else:
            bend = np.asarray(active.penalty.hessian(theta[entries], lam))
            added = active.with_penalty(bend, 0.0, pin)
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
