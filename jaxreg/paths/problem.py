"""One target's problem in standardized coordinates, on all its coefficients or a working set."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxreg.linalg.products import crossproduct
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import BoundPenalty
from jaxreg.objective.status import Tolerances, error_scale
from jaxreg.paths.losses import Loss, Request
from jaxreg.paths.plan import Plan


class Fits(NamedTuple):
    """Fits laid out along leading axes."""

    theta: np.ndarray
    residual: np.ndarray
    code: np.ndarray  # a Status, or SEPARABLE

    @classmethod
    def blank(cls, count: int, size: int) -> "Fits":
        return cls(np.zeros((count, size)), np.zeros(count), np.zeros(count, np.int32))

    def select(self, rows: np.ndarray | slice) -> "Fits":
        return Fits._make(part[rows] for part in self)

    def mend(self, rows: np.ndarray, better: "Fits") -> None:
        for whole, part in zip(self, better, strict=True):
            whole[rows] = part


@dataclass(frozen=True, kw_only=True)
class ScaledProblem:
    """Minimize loss(theta) + penalty(theta, lam), where lam is over the total weight."""

    loss: Loss
    family: BaseFamily
    penalty: BoundPenalty
    null: np.ndarray  # the intercept-only start
    columns: np.ndarray  # each entry's column, where 0 is the intercept's
    inv_scale: np.ndarray  # each entry's, which is 0 if it is held at 0
    unit: float  # a change in eta that counts as large
    eps: float  # the rounding error of the products with X
    rows: int
    tolerances: Tolerances
    # If not, a lane may stop once its last step is expected to leave a small enough error.
    certified: bool | np.ndarray  # for all lanes, or for each
    plan: Plan
    shares_hessians: bool = True  # whether one lane's Hessian can stand in for another's

    @property
    def size(self) -> int:
        return len(self.null)

    @property
    def goal(self) -> float:
        """About the residual at which a lane will stop."""
        return self.tolerances.inner_tol * (1 if np.any(self.certified) else 30)

    @property
    def first_damping(self) -> float:
        return float(self.family.needs_damping)

    def lam_max(self, at_rest: np.ndarray) -> float:
        """The least lam at which no penalized coefficient would leave this point."""
        gradient = self.loss.evaluate([Request(np.array(at_rest)[None])])[0].gradient[0]
        critical = self.penalty.critical_lams(at_rest, gradient)
        return float(critical[self.penalty.l1_weights() > 0].max(initial=0))

    def restricted(self, entries: np.ndarray) -> "ScaledProblem":
        if len(entries) == self.size:
            return self
        return replace(
            self,
            loss=self.loss.restricted(entries),
            penalty=self.penalty.take(entries),
            null=self.null[entries],
            columns=self.columns[entries],
            inv_scale=self.inv_scale[entries],
        )

    @cached_property
    def _is_slope(self) -> np.ndarray:
        return self.columns > 0

    def error_scale(self, theta: np.ndarray) -> np.ndarray:
        return np.asarray(error_scale(theta, self._is_slope, self.unit, self.eps))

    @cached_property
    def tied(self) -> np.ndarray:
        """Entries of shape (classes, columns) that can all shift alike, unseen by the loss.

        With no kink or bound to resist the shift, they sum to 0 at the optimum.
        """
        classes = self.family.n_outputs
        free = self.penalty.shiftable() & (classes > 1)
        whole = np.bincount(self.columns, free)[self.columns] == classes
        return np.flatnonzero(free & whole).reshape(classes, -1)

    def without_shift(self, v: np.ndarray) -> np.ndarray:
        """v, changed in place so that its `tied` entries sum to 0."""
        if self.tied.size:
            part = v[:, self.tied]
            v[:, self.tied] = part - part.mean(1, keepdims=True)
        return v

    def with_penalty(self, hessian: np.ndarray, lam: float | np.ndarray, pin: float) -> np.ndarray:
        """One or more Hessians plus the penalty's, with the curvature `pin` for class shifts."""
        system = hessian.copy()
        np.einsum("...ii->...i", system)[...] += self.penalty.curvature(lam)
        if self.tied.size:
            system[..., self.tied[:, None], self.tied] += pin / len(self.tied)
        return system

    def penalty_in_basis(self, basis: np.ndarray, lam: float, pin: float) -> np.ndarray:
        """basis' P basis, for the P that `with_penalty` adds.

        It is a sum of squares, since the long vectors of a null space would magnify P's rounding.
        """
        roots = [np.sqrt(self.penalty.curvature(lam))[:, None] * basis]
        if self.tied.size:
            roots.append(basis[self.tied].sum(0) * (pin / len(self.tied)) ** 0.5)
        return np.asarray(crossproduct(np.vstack(roots)))
