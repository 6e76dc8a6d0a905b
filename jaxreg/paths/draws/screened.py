"""Draws under a penalty that selects: a working set each, and one pass to check them all."""

from dataclasses import replace

import numpy as np

from jaxreg.linalg import stack
from jaxreg.objective.status import Status
from jaxreg.paths.draws.shared import TIED, FullFit
from jaxreg.paths.driver import PathDriver, run_in_step
from jaxreg.paths.losses import Request, RowLoss
from jaxreg.paths.problem import Fits
from jaxreg.paths.reweighted import ReweightedLoss

_FLAT = 1e-9  # as a share of the diagonal


def suits(full: FullFit) -> bool:
    selects = full.regression.penalty.selects and full.lam > 0
    return full.regression.plan.screen and selects and full.in_float64


class Screened:
    def __init__(self, full: FullFit) -> None:
        self.full = full

    def fits(self, counts: np.ndarray) -> Fits:
        full, rows = self.full, self.full.problem.loss
        assert isinstance(rows, RowLoss)
        design = rows.design.for_lanes(counts)
        drivers = [
            self._driver(rows, own, spread)
            for own, spread in zip(counts, full.spreads(design, len(counts)), strict=True)
        ]
        together = ReweightedLoss.of_fits(rows, design, np.ones((len(counts), 1)))
        run_in_step(drivers, lambda at, theta: together.evaluate([Request(theta, place=at)])[0][1])
        for driver in drivers:
            if not (driver.fits.code.any() or _is_unique(driver)):
                driver.fits.code[:] = Status.ILL_POSED
        parts = zip(*(driver.fits for driver in drivers), strict=True)
        return full.in_units_of_x(Fits._make(map(np.concatenate, parts)))

    def _driver(self, rows: RowLoss, counts: np.ndarray, spread: np.ndarray) -> PathDriver:
        full, problem = self.full, self.full.problem
        penalty = problem.penalty.reweighted(spread) if full.standardize else problem.penalty
        loss = replace(rows, design=rows.design.for_lanes(counts))
        own = replace(problem, loss=loss, penalty=penalty, rows=int(np.count_nonzero(counts)))
        return PathDriver(own, np.array([full.scaled_lam]), full.start[None])


def _is_unique(driver: PathDriver) -> bool:
    """If not, a single fit decides between the tied columns as it always does."""
    problem, theta, lam = driver.problem, driver.fits.theta[0], driver.lams[0]
    used = driver.live & np.asarray(problem.penalty.active(theta, lam))
    if (~used & (driver.last_pull > lam * (1 - TIED))).any():
        return False
    part = problem.restricted(np.flatnonzero(used))
    assert isinstance(part.loss, RowLoss)
    loss = part.loss.hessian(theta[used])
    level = loss.trace() / part.size
    system = part.with_penalty(loss, 0.0, level) + part.penalty.hessian(theta[used], lam)
    stack.equilibrate(system, level, problem.eps)
    return not stack.factor(system, _FLAT)[1].any()
