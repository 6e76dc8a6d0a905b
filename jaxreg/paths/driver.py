"""A path on the host, a batch of lams at a time: screen, fit on a working set, check the rest."""

from typing import NamedTuple

import numpy as np

from jaxreg.linalg.arrays import SQUARE_LIMIT
from jaxreg.newton import starts, working_set
from jaxreg.newton.methods import Setting, methods
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.state import Outcome
from jaxreg.objective.penalties.general import with_their_groups
from jaxreg.objective.status import RUNNING, SEPARABLE, Status
from jaxreg.paths.plan import FEW_COEFFICIENTS
from jaxreg.paths.progress import listener
from jaxreg.paths.solver import Solver, record

# A working set holds coefficients that are still 0: at least so many, or this share of the support.
_LEAST_SPARE, _SPARE_SHARE = 32, 0.25
# It also takes up to so many whose critical lam has reached this share of lam.
_MOST_ENTERING, _NEARLY_ENTERING = 256, 0.8
_OUTPUTS = 48  # lams times classes, which share a pass and a Hessian
_OWN_FITS = 128  # so many with their own Hessians share Python's time, and stay in the cache


class _Pace(NamedTuple):
    """More lams share a pass, but start further from their answers."""

    width: int  # lams in a batch
    coarse: int  # and in the coarse grid of one segment of the path
    stride: int = 1  # between those
    widest: float = np.inf  # the largest ratio between a segment's lams


def _pace(problem: ScaledProblem, setting: Setting, weightings: int, screened: bool) -> _Pace:
    if not problem.penalty.traits.convex:  # each answer is defined by the last
        return _Pace(width=1, coarse=1)
    if setting.has_own_hessians(problem) and not screened:
        return _Pace(width=max(_OWN_FITS // weightings, 8), coarse=7, stride=16)
    width = max(_OUTPUTS // max(problem.loss.classes, 3), 1)
    if problem.penalty.traits.selects:
        return _Pace(width=max(width // 2, 4), coarse=max(width // 2, 4), widest=4)
    return _Pace(width=width, coarse=max(width // 3, 1), stride=4, widest=60)


def _segments(lams: np.ndarray, pace: _Pace) -> list[np.ndarray]:
    segments, start = [], 0
    while start < len(lams):
        near = np.count_nonzero(lams[start:] >= lams[start] / pace.widest)
        segments.append(np.arange(start, start := start + min(near, pace.coarse * pace.stride)))
    return segments


class _Path:
    """Fits along the axes (lam, weighting)."""

    def __init__(
        self, problem: ScaledProblem, setting: Setting, lams: np.ndarray, guide: np.ndarray | None
    ) -> None:
        self.problem, self.setting, self.lams, self.guide = problem, setting, lams, guide
        self.found = Outcome.blank(np.zeros((*lams.shape, problem.size)))
        self.entries, self.part, self.solver = np.zeros(0, int), problem, Solver([])

    def work_on(self, entries: np.ndarray, width: int) -> None:
        self.entries, self.part = entries, self.problem.restricted(entries)
        self.solver = Solver(methods(self.part, self.setting, width))

    def fit(self, batch: np.ndarray) -> None:
        weightings, lams = self.lams.shape[1], self.lams[batch]
        problem = self.part.select(np.tile(np.arange(weightings), len(batch))).at(lams)
        found = self.solver.solve(problem, self._start(problem, batch))
        theta = np.zeros((lams.size, self.problem.size))
        theta[:, self.entries] = found.theta
        places = np.ix_(batch, np.arange(weightings))
        flat = tuple(np.broadcast_to(at, lams.shape).ravel() for at in places)
        record(self.found, flat, found._replace(theta=theta))

    def _start(self, problem: ScaledProblem, batch: np.ndarray) -> np.ndarray:
        theta, code, weightings = self.found.theta, self.found.code[..., 0], self.lams.shape[1]
        if (code[batch] == Status.CONVERGED).all():  # on a smaller working set
            return theta[batch][..., self.entries].reshape(-1, problem.size)
        if self.guide is not None:
            return self.guide[batch[:, None], self.entries].repeat(weightings, 0)
        near = starts.neighbours(
            problem, np.setdiff1d(np.flatnonzero(code[:, 0] != RUNNING), batch), batch
        )
        near = starts.Neighbours._make(part.repeat(weightings, 0) for part in near)
        at = near.ranks, np.tile(np.arange(weightings), len(batch))[:, None]
        sound = (code[at] != SEPARABLE) & (code[at] != Status.DIVERGED)
        known = theta[at[0][..., None], at[1][..., None], self.entries]
        return np.asarray(starts.warm_start(problem, near, self.lams[at], known, sound))

    def screen_and_fit(self, batch: np.ndarray, critical: np.ndarray) -> np.ndarray:
        """From each coefficient's critical lam before the batch, to the same after it."""
        problem, theta = self.problem, self.found.theta[:, 0]
        last = theta[max(batch[0] - 1, 0)][None] + (batch[0] == 0) * problem.null
        kept = working_set.needed(problem, last if self.guide is None else self.guide[batch])
        while True:
            self._screen(kept, critical, self.lams[batch[-1], 0], len(batch))
            self.fit(batch)
            inside, lams = (
                np.isin(np.arange(problem.size), self.entries, kind="table"),
                self.lams[batch],
            )
            missed, each = working_set.check(problem.at(lams), theta[batch], inside)
            missed = missed[:, 0] & (self.found.code[batch, 0, 0] != SEPARABLE)
            if not missed.any():
                return np.asarray(each[-1])
            # If nothing has passed, the set must grow, or it could be chosen again.
            kept = working_set.needed(problem, theta[batch]) | (inside & missed.all())
            critical, batch = (
                (each[missed] * (lams[missed][-1] / lams[missed])).max(0),
                batch[missed],
            )

    def _screen(self, kept: np.ndarray, critical: np.ndarray, lam: float, width: int) -> None:
        """The coefficients that must be kept, and those nearest to entering."""
        critical = np.where(kept, -1, critical)
        entering, used = critical > _NEARLY_ENTERING * lam, np.count_nonzero(kept)
        if len(self.entries) and not np.delete(kept | entering, self.entries).any():
            return
        most = max(min(_MOST_ENTERING, self.setting.rows // 4), used)
        spare = max(_LEAST_SPARE, int(used * _SPARE_SHARE), min(np.count_nonzero(entering), most))
        chosen = kept.copy()
        chosen[np.argpartition(-critical, min(spare, len(kept) - 1))[:spare]] = True
        self.work_on(np.flatnonzero(with_their_groups(self.problem.penalty, chosen)), width)


def solve_path(
    problem: ScaledProblem,
    setting: Setting,
    lams: np.ndarray,
    guide: np.ndarray | None = None,
    solver: Solver | None = None,
) -> Outcome:
    """Fits for lams of shape (count, weightings), which fall. `guide` holds rough answers."""
    traits, path = problem.penalty.traits, _Path(problem, setting, lams, guide)
    screened = traits.selects and problem.size > FEW_COEFFICIENTS and lams.all() and not solver
    screened &= not setting.streamed or setting.gram or problem.size > SQUARE_LIMIT
    pace = _pace(problem, setting, lams.shape[1], screened)
    if screened:
        first = problem.null[None] if guide is None else guide[:1]
        critical = working_set.check(problem.at(lams[0]), first, problem.live[0])[1][0]
    else:
        path.work_on(np.arange(problem.size), min(pace.width, len(lams)) * lams.shape[1])
        path.solver = solver or path.solver
    for batch in starts.schedule(_segments(lams[:, 0], pace), pace.width, pace.stride):
        if not traits.convex and batch[0] and (path.found.code[batch[0] - 1] == SEPARABLE).all():
            # A penalty that has let go of separating columns will not catch them at a smaller lam.
            record(path.found, batch, Outcome(*(part[batch - 1] for part in path.found[:-1])))
        elif screened:
            critical = path.screen_and_fit(batch, critical)
        else:
            path.fit(batch)
        listener.get()(lams[batch].size)
    return path.found
