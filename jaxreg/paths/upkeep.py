"""Which curvature a batch of lanes uses, and when a new Hessian is worth its cost."""

from dataclasses import replace

import numpy as np

from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.paths.curvature import Anchor, Curvature, PencilCurvature, SupportCurvature
from jaxreg.paths.general import GeneralCurvature, needs_hessian
from jaxreg.paths.line_search import Iterates
from jaxreg.paths.losses import EVERY_LANE
from jaxreg.paths.matrix_free import MatrixFreeCurvature
from jaxreg.paths.own_hessians import OwnCurvature
from jaxreg.paths.problem import ScaledProblem

_FRESH_ITERATIONS = 2  # what a lane still needs after a new Hessian
# A batch that starts this far from the anchor, in standardized units, wastes about one iteration.
_COSTLY_DRIFT = 0.05


class Upkeep:
    """It lasts as long as a working set, so that one batch hands its Hessian to the next."""

    def __init__(self, problem: ScaledProblem) -> None:
        self.problem = problem
        self.anchor: Anchor | None = None
        self.curvature: Curvature | None = None
        self.wanted: int | None = None  # the lane at which the next pass builds a Hessian
        self.fresh_at = -1  # the lane that still stands where the Hessian was built
        self._wasted = 0.0  # iterations that a newer Hessian would have saved

    @classmethod
    def borrowing(cls, problem: ScaledProblem, anchor: Anchor) -> "Upkeep":
        """With one Hessian for good, from a fit with other row weights."""
        upkeep = cls(replace(problem, shares_hessians=False))
        upkeep.anchor, upkeep.curvature = anchor, _anchored(problem, anchor, rotate=False)
        upkeep.curvature.exact = False
        return upkeep

    def begin(self, lanes: Iterates) -> None:
        """Prepare for a new batch."""
        middle, self.fresh_at = len(lanes.index) // 2, -1
        if self.anchor is None:
            self.curvature = _unanchored(self.problem, lanes.lam)
            self.wanted = middle if self.curvature is None else None
        else:
            self.wanted = middle if self._worn(lanes, middle) else None

    def _worn(self, lanes: Iterates, middle: int) -> bool:
        assert self.anchor is not None and self.curvature is not None
        if self.curvature.exact or not self.problem.shares_hessians:
            return False
        drift = abs(lanes.theta[middle] - self.anchor.theta).max() / self.problem.unit
        drift *= not self.problem.family.quadratic
        waste = self._wasted + min(drift / _COSTLY_DRIFT, _FRESH_ITERATIONS)
        return waste > self._price(len(lanes.index)) or not lanes.lam.all()

    def anchor_row(self, lanes: Iterates) -> int | None:
        """What the next pass should give a Hessian for."""
        if self.wanted is not None:
            return int(lanes.index.searchsorted(self.wanted))
        return EVERY_LANE if isinstance(self.curvature, OwnCurvature) else None

    def rebuild(self, lanes: Iterates, moved: np.ndarray, hessian: np.ndarray | None) -> bool:
        """Take the pass's Hessian, if it has one and the lane has accepted that point."""
        if self.fresh_at in lanes.index[moved]:
            self.fresh_at = -1
        if hessian is not None and self.wanted is None and isinstance(self.curvature, OwnCurvature):
            self.curvature.update(lanes.index, moved, hessian)
        if hessian is None or self.wanted is None or not moved[row := lanes.index == self.wanted]:
            return False
        problem, self.fresh_at, self._wasted = self.problem, self.wanted, 0.0
        self.anchor = Anchor(
            lam=lanes.lam[row].item(),
            theta=lanes.theta[row][0],
            damping=lanes.damping[row].item(),
            hessian=hessian,
        )
        self.curvature = _anchored(problem, self.anchor, rotate=bool(lanes.lam.all()))
        lanes.length[row] = 1
        return True

    def schedule(self, lanes: Iterates, slow: np.ndarray, moved: np.ndarray) -> None:
        """Ask for a Hessian at the middle one of the slow lanes."""
        # A lane keeps its own Hessian until it has moved, or two might take turns for ever.
        waiting = self.fresh_at in lanes.index[~moved] and not self.problem.family.needs_damping
        self.wanted = None
        if slow.any() and not waiting and self.problem.shares_hessians:
            row = np.flatnonzero(slow)[slow.sum() // 2]
            self.wanted = int(lanes.index[row])
            # The Hessian is built at the trial point, so a doubtful trial waits for it.
            if self.anchor is None or not moved[row]:
                lanes.length[row] = 0

    def too_slow(self, lanes: Iterates, before: np.ndarray, iteration: int) -> np.ndarray:
        """The lanes whose remaining iterations, at this rate, cost more than a new Hessian."""
        self._wasted += iteration > _FRESH_ITERATIONS + 1
        rate = np.log(np.minimum(lanes.residual / before, 1))
        affordable = self._price(len(before)) + _FRESH_ITERATIONS + 1
        return np.log(self.problem.goal / lanes.residual) < affordable * rate

    def _price(self, lanes: int) -> float:
        return self.problem.plan.hessian_price(self.problem.size, lanes)


def _anchored(problem: ScaledProblem, anchor: Anchor, rotate: bool) -> Curvature:
    if not problem.penalty.separable:
        return GeneralCurvature(problem, anchor)
    if problem.penalty.smooth:
        return PencilCurvature(problem, anchor, rotate and problem.plan.rotates(problem.size))
    return SupportCurvature(problem, anchor)


def has_own_hessians(problem: ScaledProblem, lams: np.ndarray) -> bool:
    return isinstance(_unanchored(problem, lams), OwnCurvature)


def _unanchored(problem: ScaledProblem, lams: np.ndarray) -> Curvature | None:
    """Each lane's own curvature, where the plan prefers that to a shared factorization."""
    if not problem.penalty.separable:
        return None if needs_hessian(problem) else GeneralCurvature(problem, None)
    free = (problem.columns > 0) & ~(problem.penalty.penalized() & lams.all())
    if problem.penalty.smooth and free.any() and problem.size <= SQUARE_LIMIT:
        return None  # only a pencil shows whether unpenalized columns are collinear
    if problem.plan.own_hessians(problem.size):
        return OwnCurvature(problem)
    return None if problem.plan.factors(problem.size) else MatrixFreeCurvature(problem)
