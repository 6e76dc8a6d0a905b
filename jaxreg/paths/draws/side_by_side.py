"""Draws from tall data as the lanes of one Newton's method, which reads X once for them all.

A draw's Hessian is near the full fit's, which serves every lane; on a small table each has its own.
A borrowed Hessian would hide an error in a direction that a draw has lost, as when it lacks a rare
category. So each answer counts only if a sample of its rows shows that it has kept its curvature.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from jaxreg.design.host import HostDesign
from jaxreg.objective.status import Status, Tolerances
from jaxreg.paths.curvature import Anchor
from jaxreg.paths.draws.shared import FullFit
from jaxreg.paths.losses import Request, RowLoss
from jaxreg.paths.newton import Newton, run_together
from jaxreg.paths.problem import Fits, ScaledProblem
from jaxreg.paths.reweighted import ReweightedLoss
from jaxreg.paths.upkeep import Upkeep, has_own_hessians

# A draw must keep this share of the curvature in every direction. A step from a borrowed Hessian
# is then at least that share of the error. Its own Hessian need only be far from singular.
_KEPT, _KEPT_WITH_OWN = 0.05, 1e-4
_SAMPLED = 12  # rows for each coefficient
_FLAT = 1e-10  # as a share of the mean curvature
_MOST_STEPS = 60  # a draw that needs more is quicker on its own
_LEAST_ROWS = 4  # for each coefficient, or a draw's Hessian is too unlike the full fit's
_MOST_COEFFICIENTS, _MOST_UNSCREENED = 2048, 256


class Sample(NamedTuple):
    rows: np.ndarray
    design: HostDesign  # standardized, and weighted to stand for all the rows


def suits(full: FullFit) -> bool:
    problem = full.problem
    most = _MOST_UNSCREENED if problem.penalty.selects and full.lam else _MOST_COEFFICIENTS
    tall = problem.rows * problem.family.n_outputs >= _LEAST_ROWS * problem.size
    stored = problem.plan.outline.stored is not None
    small = problem.size <= (_MOST_UNSCREENED if stored else most)
    return small and (tall or has_own_hessians(problem, np.array([full.lam])))


class SideBySide:
    def __init__(self, full: FullFit, sample: Callable[[int], Sample]) -> None:
        """`sample(size)` gives about so many rows, or all if there are no more."""
        self.full, self.entries = full, np.flatnonzero(full.problem.inv_scale)
        problem, self.start = full.problem.restricted(self.entries), full.start[self.entries]
        self.own = has_own_hessians(problem, np.array([full.lam]))
        tol, _, most = problem.tolerances
        tol = tol * _KEPT
        self.problem = replace(problem, tolerances=Tolerances(tol, tol, min(most, _MOST_STEPS)))
        hessian = problem.loss.evaluate([Request(self.start[None], anchor=0)])[0].hessian
        assert hessian is not None
        self.anchor = Anchor(lam=full.scaled_lam, theta=self.start, damping=0.0, hessian=hessian)
        self.sample = sample(problem.rows if self.own else _SAMPLED * problem.size)

    def fits(self, counts: np.ndarray) -> Fits:
        full, rows, share = self.full, self.problem.loss, counts.mean()
        assert isinstance(rows, RowLoss)
        # Dividing the loss and lam alike moves no optimum, and keeps the Hessian at its size.
        factors, lam = counts / share, full.scaled_lam / share
        scale = 1 / full.spreads(full.regression.scaled_design.for_lanes(factors), len(counts))
        scale = scale[:, self.entries]
        problem = replace(
            self.problem,
            loss=ReweightedLoss.of_fits(rows, rows.design.for_lanes(factors), scale),
            shares_hessians=False,
        )
        anchor = self.anchor._replace(lam=lam)
        upkeep = Upkeep(problem) if self.own else self._borrowing(problem, anchor)
        run = Newton(np.full(len(counts), lam), self.start / scale, upkeep)
        run_together([run])
        fits = Fits.blank(len(counts), full.problem.size)._replace(residual=run.fits.residual)
        fits.theta[:, self.entries], fits.code[:] = run.fits.theta * scale, run.fits.code
        floor = self._least_hessian(lam)
        for draw in np.flatnonzero(fits.code == Status.CONVERGED):
            if lapack.dpotrf(self._hessian(factors[draw], fits.theta[draw]) - floor)[1]:
                fits.code[draw] = Status.MAX_STEPS
        return full.in_units_of_x(fits)

    def _borrowing(self, problem: ScaledProblem, anchor: Anchor) -> Upkeep:
        """The factor is made on the full fit's rows, which it may have to read again."""
        upkeep = Upkeep.borrowing(self.problem, anchor)
        upkeep.problem = problem
        return upkeep

    def _least_hessian(self, lam: float) -> np.ndarray:
        """Of the loss. A penalty that selects may cross directions that are flat in all draws."""
        problem, hessian = self.problem, self.anchor.hessian
        level, kept = hessian.trace() / problem.size, _KEPT_WITH_OWN if self.own else _KEPT
        added = problem.with_penalty(0 * hessian, lam * problem.penalty.separable, level)
        margin = -_FLAT if problem.penalty.selects and lam else _FLAT
        return kept * (hessian + added) - added + margin * level * np.eye(problem.size)

    def _hessian(self, factors: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """A draw's at its answer, from those of its rows that are in the sample."""
        whole, (rows, design) = self.full.problem.loss, self.sample
        assert isinstance(whole, RowLoss)
        loss = replace(whole, design=design.reweighted(design.weights * factors[rows]))
        return loss.hessian(theta).take(self.entries, 0).take(self.entries, 1)
