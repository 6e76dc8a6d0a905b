"""The path driver: screen, fit on a working set, check all columns.

The loop is that of Tibshirani et al. (2012), "Strong rules for discarding predictors in lasso-type
problems". Here a stretch of several lams shares one working set and one check.
"""

import numpy as np

from jaxreg.objective.status import Status
from jaxreg.paths.losses import Request
from jaxreg.paths.newton import STATS, Newton, run_together
from jaxreg.paths.plan import KNOB
from jaxreg.paths.problem import Fits, ScaledProblem
from jaxreg.paths.progress import listener

_LONGEST_STRETCH = 32
_LEAST_SPARE = 32  # a working set holds at least so many coefficients that are still 0
_MOST_ENTERING = 256  # and takes up to so many more, if they are all about to enter
_WIDEST_BATCH = 30.0  # the largest ratio between lams that share a Hessian
_TIE = 1e-10  # a gradient that passes lam by this share is rounding


class PathDriver:
    """Fits for falling lams. `guide` holds a similar problem's answers, as a source of starts."""

    def __init__(self, problem: ScaledProblem, lams: np.ndarray, guide: np.ndarray | None) -> None:
        self.problem, self.lams, self.guide = problem, lams, guide
        self.fits = Fits.blank(len(lams), problem.size)
        self.live = problem.inv_scale > 0
        self.attempted = 0  # so many lams have an answer on some working set

    def run(self) -> Fits:
        problem, count = self.problem, len(self.lams)
        if not (problem.plan.screen and problem.penalty.selects):
            self._fit(np.flatnonzero(self.live), 0, count)
            return self.fits
        theta = problem.null if self.guide is None else self.guide[0]
        pull = self._critical_lams(theta[None])[0]
        kept, done, length = theta != 0, 0, problem.plan.lanes(_LEAST_SPARE)
        while done < count:
            end = min(done + length, count)
            entries = self._screen(kept, pull, self.lams[end - 1])
            self._fit(entries, done, end)
            passed, pull = self._check(entries, done, end)
            kept = self.fits.theta[done + passed - (passed == end - done) : end].any(0)
            STATS["stretches"] += 1; STATS["ws"] += len(entries); STATS["redone"] += end - done - passed
            if not passed:  # the set must grow, or it could be chosen again
                kept[entries] = True
            if done + passed == end:
                length = min(2 * length, KNOB.get("stretch", 16))
            else:
                length = max(length // 2, end - done - passed)
            listener.get()(passed)
            done += passed
        return self.fits

    def _screen(self, kept: np.ndarray, pull: np.ndarray, lam: float) -> np.ndarray:
        """The coefficients in use or unpenalized, and those with the largest pull to enter."""
        needed = self.live & (kept | (self.problem.penalty.l1_weights() == 0))
        pull = np.where(needed | ~self.live, -1, pull)
        used, entering = np.count_nonzero(needed), np.count_nonzero(pull > lam)
        most = max(min(_MOST_ENTERING, self.problem.rows // 4), used)
        spare = max(_LEAST_SPARE, int(used * KNOB.get("spare", 0.25)), min(entering, most))
        if spare < len(pull):
            needed[np.argpartition(-pull, spare)[:spare]] = True
        return np.flatnonzero(self.live & (needed | (spare >= len(pull))))

    def _critical_lams(self, theta: np.ndarray) -> np.ndarray:
        gradient = self.problem.loss.evaluate([Request(theta)])[0].gradient
        return np.asarray(self.problem.penalty.critical_lams(theta, gradient))

    def _check(self, entries: np.ndarray, start: int, end: int) -> tuple[int, np.ndarray]:
        """How many lams in a row are optimal on all columns, and each coefficient's pull next."""
        lams, critical = self.lams[start:end], self._critical_lams(self.fits.theta[start:end])
        last = critical[-1].copy()
        critical[:, entries] = 0
        missed = critical.max(1) > lams * (1 + _TIE)
        if not missed.any():
            return len(lams), last
        relative = critical[missed] * (lams[-1] / lams[missed])[:, None]
        return int(missed.argmax()), np.maximum(last, relative.max(0))

    def _fit(self, entries: np.ndarray, start: int, end: int) -> None:
        if not len(entries):
            return
        problem, last = self.problem.restricted(entries), None
        batches = _batches(self.lams, start, end, problem.plan.lanes(len(entries)))
        together = problem.plan.batches_in_a_pass(len(entries))
        for at in range(0, len(batches), together):
            group, known = batches[at : at + together], batches[at].start
            runs = [
                Newton(problem, self.lams[batch], self._starts(batch, known, entries), last)
                for batch in group
            ]
            run_together(runs)
            last = runs[-1] if together == 1 else None
            for batch, run in zip(group, runs, strict=True):
                self.fits.theta[batch.start : min(batch.stop, self.attempted)] = 0
                self.fits.theta[batch, entries] = run.fits.theta
                self.fits.residual[batch], self.fits.code[batch] = run.fits.residual, run.fits.code
                if not (self.problem.plan.screen and problem.penalty.selects):
                    listener.get()(len(run.fits.code))
        self.attempted = max(self.attempted, end)

    def _starts(self, batch: slice, known: int, entries: np.ndarray) -> np.ndarray:
        """A guess for each lam, from the answers for the first `known` lams."""
        theta, lams = self.fits.theta, self.lams
        guide = np.zeros((1, len(entries)))
        good = np.flatnonzero(self.fits.code[:known] == Status.CONVERGED)[-2:]
        if self.guide is not None:
            guide = self.guide[batch].take(entries, axis=1)
        if not len(good):
            base = self.problem.null[entries] if self.guide is None else guide
            guess = base + np.zeros((batch.stop - batch.start, 1))
        else:
            last = theta[good].take(entries, axis=1)
            gap = last if self.guide is None else last - self.guide[good].take(entries, axis=1)
            guess = guide + gap[-1] + self._ahead(lams[good], lams[batch]) * (gap[-1] - gap[0])
            if self.problem.penalty.selects:
                kinked = self.problem.penalty.l1_weights()[entries] > 0
                guess[kinked & (guess * last[-1] <= 0)] = 0
        redone = max(min(self.attempted, batch.stop) - batch.start, 0)
        guess[:redone] = theta[batch.start : batch.start + redone].take(entries, axis=1)
        return guess

    def _ahead(self, known: np.ndarray, lams: np.ndarray) -> np.ndarray:
        """How far each lam lies past the last known one, in steps between the last two."""
        if self.problem.family.quadratic:
            ahead = (known[-1] - lams) / (known[0] - known[-1])
        else:
            ahead = np.log(known[-1] / lams) / np.log(known[0] / known[-1])
        return np.where(ahead <= 32, ahead, 0)[:, None]


def _batches(lams: np.ndarray, start: int, end: int, lanes: int) -> list[slice]:
    batches = []
    while start < end:
        near = np.count_nonzero(lams[start:end] * _WIDEST_BATCH >= lams[start])
        batches.append(slice(start, start + min(near, lanes)))
        start = batches[-1].stop
    return batches
