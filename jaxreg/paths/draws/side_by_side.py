"""Draws from tall data as the lanes of one Newton's method, which reads X once for them all.

A draw's Hessian is near the full fit's, which serves every lane; on a small table each has its own.
Each answer counts only if the draw has kept its curvature.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxreg.objective.status import Status, Tolerances
from jaxreg.paths.curvature import Anchor
from jaxreg.paths.draws.curvature_check import CurvatureCheck, Sample
from jaxreg.paths.draws.shared import TIED, FullFit
from jaxreg.paths.losses import Request, RowLoss
from jaxreg.paths.newton import Newton, run_together
from jaxreg.paths.problem import Fits, ScaledProblem
from jaxreg.paths.reweighted import ReweightedLoss
from jaxreg.paths.upkeep import Upkeep, has_own_hessians

# A draw must keep this share of the curvature in every direction. A step from a borrowed Hessian
# is then at least that share of the error. Its own Hessian need only be far from singular.
_KEPT, _KEPT_WITH_OWN = 0.05, 1e-4
_FLAT = 1e-10  # as a share of the mean curvature
_MOST_STEPS = 30  # a draw that needs more is quicker on its own
_LEAST_ROWS = 4  # for each coefficient, or a draw's Hessian is too unlike the full fit's
_MOST_COEFFICIENTS, _MOST_UNSCREENED, _MOST_SPARSE = 2048, 1024, 256


def suits(full: FullFit) -> bool:
    problem = full.problem
    most = _MOST_UNSCREENED if problem.penalty.selects and full.lam else _MOST_COEFFICIENTS
    tall = problem.rows * problem.family.n_outputs >= _LEAST_ROWS * problem.size
    stored = problem.plan.outline.stored is not None
    small = problem.size <= (_MOST_SPARSE if stored else most)
    return small and (tall or has_own_hessians(problem, np.array([full.lam])))


class SideBySide:
    def __init__(self, full: FullFit, sample: Callable[[int], Sample]) -> None:
        self.full, self.entries = full, np.flatnonzero(full.problem.inv_scale)
        problem, self.start = full.problem.restricted(self.entries), full.start[self.entries]
        self.own = has_own_hessians(problem, np.array([full.lam]))
        tol, _, most = problem.tolerances
        tol = tol * _KEPT
        self.problem = replace(problem, tolerances=Tolerances(tol, tol, min(most, _MOST_STEPS)))
        hessian = problem.loss.evaluate([Request(self.start[None], anchor=0)])[0].hessian
        assert hessian is not None
        self.anchor = Anchor(lam=full.scaled_lam, theta=self.start, damping=0.0, hessian=hessian)
        self.check = CurvatureCheck(full, sample, all_rows=self.own)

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
        floor, in_play = self._least_hessian(lam), _in_play(problem, run.fits.theta, lam)
        for draw in np.flatnonzero((fits.code == Status.CONVERGED) & in_play.any(1)):
            at = np.flatnonzero(problem.penalty.with_companions(in_play[draw]))
            least = floor.take(at, 0).take(at, 1)
            if not self.check.passes(factors[draw], fits.theta[draw], self.entries[at], least):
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


def _in_play(problem: ScaledProblem, theta: np.ndarray, lam: float) -> np.ndarray:
    """The coefficients in use, or nearly so. A kink holds the rest at 0 at any curvature."""
    if not (problem.penalty.selects and lam):
        return np.ones(theta.shape, bool)
    gradient = problem.loss.evaluate([Request(theta, place=np.arange(len(theta)))])[0].gradient
    pull = np.asarray(problem.penalty.critical_lams(theta, gradient))
    return np.asarray(problem.penalty.active(theta, lam)) | (pull > lam * (1 - TIED))
