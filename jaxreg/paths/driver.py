"""The path driver: screen, fit on a working set, check all columns.

The loop is that of Tibshirani et al. (2012), "Strong rules for discarding predictors in lasso-type
problems". Here a stretch of several lams shares one working set and one check.
"""

from collections.abc import Callable, Generator, Sequence

import numpy as np

from jaxreg.objective.status import SEPARABLE, Status
from jaxreg.paths.losses import Request
from jaxreg.paths.newton import Newton, run_together
from jaxreg.paths.plan import Pace
from jaxreg.paths.problem import Fits, ScaledProblem
from jaxreg.paths.progress import listener
from jaxreg.paths.starts import interpolate
from jaxreg.paths.upkeep import Upkeep

_STRETCH = 16  # lams; after a miss, a stretch is shorter for a while
# A working set holds coefficients that are still 0: at least so many, or this share of the support.
_LEAST_SPARE, _SPARE_SHARE = 32, 0.25
# It also takes up to so many whose gradient has reached this share of lam.
_MOST_ENTERING, _NEARLY_ENTERING = 256, 0.8
_REFINEMENT = 4  # each level of a segment has lams so many times closer than the last
_TIE = 1e-10, 1e-3  # the least and the most by which a gradient may pass lam, as a share of it


class PathDriver:
    """Fits for falling lams. `guide` holds rough answers for them, if there are any."""

    def __init__(self, problem: ScaledProblem, lams: np.ndarray, guide: np.ndarray | None) -> None:
        self.problem, self.lams, self.guide = problem, lams, guide
        self.fits = Fits.blank(len(lams), problem.size)
        self.live = problem.inv_scale > 0
        self.attempted = np.zeros(len(lams), bool)  # whether it has an answer on some working set
        self.last_pull = np.zeros(0)  # the lam at which each coefficient would enter, at the end

    def run(self) -> Fits:
        def gradients(_: np.ndarray, theta: np.ndarray) -> np.ndarray:
            return self.problem.loss.evaluate([Request(theta)])[0].gradient

        run_in_step([self], gradients)
        return self.fits

    def stages(self) -> Generator[np.ndarray, np.ndarray, None]:
        """It yields each theta at which it needs the gradient on all the columns."""
        problem, count = self.problem, len(self.lams)
        # At lam 0 no gradient is too small to move a coefficient, so nothing can be screened.
        if not (problem.plan.screen and problem.penalty.selects and self.lams.all()):
            self._fit(np.flatnonzero(self.live), 0, count)
            return
        theta = problem.null if self.guide is None else self.guide[0]
        pull = np.asarray(problem.penalty.critical_lams(theta, (yield theta[None])[0]))
        kept, done, length = theta != 0, 0, _STRETCH // 2
        while done < count:
            end = min(done + length, count)
            entries = self._screen(kept, pull, self.lams[end - 1])
            self._fit(entries, done, end)
            passed, pull = self._check(entries, done, end, (yield self.fits.theta[done:end]))
            if not passed and kept[entries].all():  # the set has stopped growing
                self.fits.code[done], passed = Status.MAX_STEPS, 1
            # The next set holds the last answer's support, or those of the lams to do again.
            kept = np.asarray(self.fits.theta[min(done + passed, end - 1) : end].any(0))
            if not passed:  # the set must grow, or it could be chosen again
                kept[entries] = True
            if done + passed == end:
                length = min(2 * length, _STRETCH)
            else:
                length = max(length // 2, end - done - passed)
            done += passed
        self.last_pull = pull

    def _screen(self, kept: np.ndarray, pull: np.ndarray, lam: float) -> np.ndarray:
        """The coefficients in use or unpenalized, and those with the largest pull to enter."""
        needed = self.live & (kept | (self.problem.penalty.l1_weights() == 0))
        pull = np.where(needed | ~self.live, -1, pull)
        used, entering = _count(needed), _count(pull > _NEARLY_ENTERING * lam)
        most = max(min(_MOST_ENTERING, self.problem.rows // 4), used)
        spare = max(_LEAST_SPARE, int(used * _SPARE_SHARE), min(entering, most))
        if spare < len(pull):
            needed[np.argpartition(-pull, spare)[:spare]] = True
        needed = self.problem.penalty.with_companions(needed)
        return np.flatnonzero(self.live & (needed | (spare >= len(pull))))

    def _check(
        self, entries: np.ndarray, start: int, end: int, gradient: np.ndarray
    ) -> tuple[int, np.ndarray]:
        """How many lams in a row are optimal on all columns, and each coefficient's pull next.

        A column outside the set may be as far from its condition as those inside are. Text has
        thousands of columns that tie with the support, and differ from it by that error alone.
        """
        lams, theta = self.lams[start:end], self.fits.theta[start:end]
        penalty = self.problem.penalty
        own = penalty.take(entries)
        breach = np.abs(own.violation(theta[:, entries], gradient[:, entries], lams[:, None]))
        kinked = own.l1_weights() > 0
        slack = 2 * (breach[:, kinked] / own.l1_weights()[kinked]).max(1, initial=0) / lams
        critical = np.asarray(penalty.critical_lams(theta, gradient))
        critical[:, ~self.live] = 0  # a mirror column has a gradient, but may not enter
        last = critical[-1].copy()
        critical[:, entries] = 0
        missed = critical.max(1) > lams * (1 + slack.clip(*_TIE))
        missed &= penalty.convex | (self.fits.code[start:end] != SEPARABLE)
        if not missed.any():
            return len(lams), last
        relative = critical[missed] * (lams[-1] / lams[missed])[:, None]
        return int(missed.argmax()), np.maximum(last, relative.max(0))

    def _fit(self, entries: np.ndarray, start: int, end: int) -> None:
        if not len(entries):
            return
        problem = self.problem.restricted(entries)
        planned = batches(self.lams, start, end, problem.plan.pace(len(entries)))
        together = min(problem.plan.batches_in_a_pass(len(entries)), len(planned))
        upkeeps = [Upkeep(problem) for _ in range(together)]
        for at in range(0, len(planned), together):
            group = planned[at : at + together]
            if self._has_run_away(first := group[0][0]):
                self.fits.mend(np.arange(first, end), self.fits.select(slice(first - 1, first)))
                return
            runs = [
                Newton(self.lams[batch], self.starts(batch, entries), upkeep)
                for batch, upkeep in zip(group, upkeeps, strict=False)
            ]
            run_together(runs)
            for batch, run in zip(group, runs, strict=True):
                listener.get()(_count(~self.attempted[batch]))
                self.record(batch, entries, run.fits)

    def _has_run_away(self, at: int) -> bool:
        """A penalty that has let go of separating columns will not catch them at a smaller lam."""
        return not self.problem.penalty.convex and at > 0 and self.fits.code[at - 1] == SEPARABLE

    def record(self, batch: np.ndarray, entries: np.ndarray, fits: Fits) -> None:
        self.fits.theta[batch[self.attempted[batch]]] = 0
        self.fits.theta[batch[:, None], entries] = fits.theta
        self.fits.residual[batch], self.fits.code[batch] = fits.residual, fits.code
        self.attempted[batch] = True

    def starts(self, batch: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """A guess for each lam, from the answers at its neighbours."""
        problem, theta = self.problem, self.fits.theta
        if self.guide is not None:
            again = self.attempted[batch] & (self.fits.code[batch] == Status.CONVERGED)
            return np.where(
                again[:, None], *(a[batch[:, None], entries] for a in (theta, self.guide))
            )
        if not problem.penalty.convex:
            return theta[batch[:, None] - 1, entries] if batch[0] else problem.null[None, entries]
        order = problem.plan.pace(len(entries)).order
        known = np.flatnonzero(self.attempted & (self.fits.code == Status.CONVERGED))
        first = known.searchsorted(batch[0])
        known = known[max(first - order // 2 - 1, 0) : known.searchsorted(batch[-1]) + order // 2]
        if not len(known):
            return np.tile(problem.null[entries], (len(batch), 1))
        # A lasso path of least squares is piecewise linear in lam. Others are smoother in its log.
        linear = problem.family.quadratic and problem.penalty.selects
        place = -self.lams if linear else -np.log(self.lams)
        near = theta[known[:, None], entries]
        guess = interpolate(place[known], near, place[batch], order)
        if problem.penalty.known_by_prox:  # only an answer is sure to lie where it is finite
            return near.take(known.searchsorted(batch) - 1, axis=0, mode="clip")
        if problem.penalty.selects:  # a coefficient takes no sign that its neighbours lack
            above = known.searchsorted(batch)
            before, after = (near.take(at, axis=0, mode="clip") for at in (above - 1, above))
            unpenalized = problem.penalty.l1_weights()[entries] == 0
            guess *= (guess * before > 0) | (guess * after > 0) | unpenalized
        return guess


def run_in_step(
    drivers: Sequence[PathDriver], gradients: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> None:
    """Finish drivers that share each pass over all the columns.

    `gradients(owner, theta)` is told the place of the driver that each row of theta comes from.
    """
    stages = [driver.stages() for driver in drivers]
    asked = {at: theta for at, each in enumerate(stages) if (theta := next(each, None)) is not None}
    while asked:
        sizes = [len(theta) for theta in asked.values()]
        found = gradients(np.repeat(list(asked), sizes), np.concatenate(list(asked.values())))
        for at, gradient in zip(list(asked), np.split(found, np.cumsum(sizes)[:-1]), strict=True):
            try:
                asked[at] = stages[at].send(gradient)
            except StopIteration:
                del asked[at]


def _count(chosen: np.ndarray) -> int:
    return int(np.count_nonzero(chosen))


def batches(lams: np.ndarray, start: int, end: int, pace: Pace) -> list[np.ndarray]:
    """For each segment of the path: its knots, then ever closer lams between them."""
    planned = []
    while start < end:
        near = _count(lams[start:end] >= lams[start] / pace.widest)
        segment = np.arange(start, start + min(near, pace.knots * pace.stride))
        back, stride, left = segment[-1] - segment, pace.stride, np.ones(len(segment), bool)
        while left.any():
            level = left & ((back % stride == 0) | (segment == 0))
            planned.append(segment[level])
            left, stride = left & ~level, max(stride // _REFINEMENT, 1)
        start += len(segment)
    return [batch for batch in planned if len(batch)]
