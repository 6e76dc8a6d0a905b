"""A path on the host, a batch of lams at a time: screen, fit on a working set, check the rest."""

from dataclasses import replace

import numpy as np

from jaxreg.linalg.arrays import SQUARE_LIMIT, Array
from jaxreg.newton import starts, working_set
from jaxreg.newton.methods import Setting, methods
from jaxreg.newton.problem import ScaledProblem
from jaxreg.objective.penalties.general import with_their_groups
from jaxreg.objective.status import RUNNING, SEPARABLE, Status
from jaxreg.paths.fits import ScaledFits
from jaxreg.paths.plan import FEW_COEFFICIENTS
from jaxreg.paths.progress import listener
from jaxreg.paths.solver import Solver, may_have_run_off

# A working set holds coefficients that are still 0: at least so many, or this share of the support.
_LEAST_SPARE, _SPARE_SHARE = 32, 0.25
# It also takes up to so many whose critical lam has reached this share of lam.
_MOST_ENTERING, _NEARLY_ENTERING = 256, 0.8
# Or as many as the support holds; in a sparse X, whose rare columns are cheap, so many times that.
_SPARSE_GROWTH = 4
# So many lams share a Hessian, and fewer if their supports differ. They span at most this ratio.
_SMOOTH_LAMS, _SELECTING_LAMS = (16, 30), (12, 4)
_OUTPUTS = 96  # lams times classes. More would share a pass, but start far from their answers.
_OWN_FITS = 256  # so many with their own Hessians share Python's time, and stay in the cache
_OWN_STRIDE = 16  # those converge from anywhere, so a coarse grid goes first
_STEPS_ON_A_RAY = 20  # with no optimum to be had, these settle the coefficients that stay finite


def _batches(
    problem: ScaledProblem, setting: Setting, lams: np.ndarray, screened: bool
) -> list[np.ndarray]:
    """The ranks of the lams that are solved together."""
    ranks, traits = np.arange(len(lams)), problem.penalty.traits
    if not traits.convex:  # each answer is defined by the last
        return list(ranks[:, None])
    if setting.has_own_hessians(problem) and not screened:
        return starts.schedule([ranks], max(_OWN_FITS // lams.shape[1], 8), _OWN_STRIDE)
    most, widest = _SELECTING_LAMS if traits.selects else _SMOOTH_LAMS
    most = min(most, max(_OUTPUTS // problem.loss.classes, 1))
    batches = []
    while len(ranks):
        near = np.count_nonzero(lams[ranks[:most], 0] >= lams[ranks[0], 0] / widest)
        batches.append(ranks[:near])
        ranks = ranks[near:]
    return batches


class _Path:
    """Fits along the axes (lam, weighting)."""

    def __init__(
        self,
        problem: ScaledProblem,
        setting: Setting,
        lams: np.ndarray,
        warm_start: np.ndarray | None,
    ) -> None:
        self.problem, self.setting, self.lams, self.warm_start = problem, setting, lams, warm_start
        self.found = ScaledFits.blank(*lams.shape, problem.size)
        self.entries, self.part, self.solver = np.zeros(0, int), problem, Solver([])

    def work_on(self, entries: np.ndarray, width: int) -> None:
        self.entries, self.part = entries, self.problem.restricted(entries)
        self.solver = Solver(methods(self.part, self.setting, width))

    def fit(self, batch: np.ndarray) -> None:
        weightings, lams = np.arange(self.lams.shape[1]), self.lams[batch]
        problem = self.part.select(np.tile(weightings, len(batch))).at(lams)
        if self._separable().all():
            steps = min(problem.tolerances.max_steps, _STEPS_ON_A_RAY)
            problem = replace(problem, tolerances=problem.tolerances.with_steps(steps))
        new = self.solver.solve(problem, self._start(problem, batch))
        theta, *rest = (part.reshape(*lams.shape, -1) for part in new)
        self.found.theta[batch[self.found.code[batch, 0, 0] != RUNNING]] = 0  # an earlier try
        self.found.theta[np.ix_(batch, weightings, self.entries)] = theta
        for whole, part in zip(self.found[1:], rest, strict=True):
            whole[batch] = part

    def _separable(self) -> np.ndarray:
        """The weightings that are known to have no optimum."""
        return np.asarray((self.found.code[..., 0] == SEPARABLE).any(0))

    def _start(self, problem: ScaledProblem, batch: np.ndarray) -> np.ndarray:
        theta, code, weightings = self.found.theta, self.found.code[..., 0], self.lams.shape[1]
        ended = code[batch] == Status.CONVERGED  # on a smaller working set
        if (ended | (code[batch] == Status.MAX_STEPS) & (not may_have_run_off(problem))).all():
            return np.reshape(theta[batch][..., self.entries], (-1, problem.size))
        if self.warm_start is not None:
            return self.warm_start[batch[:, None], self.entries].repeat(weightings, 0)
        near = starts.neighbours(
            problem, np.setdiff1d(np.flatnonzero(code[:, 0] != RUNNING), batch), batch
        )
        near = starts.Neighbours._make(part.repeat(weightings, 0) for part in near)
        at = near.ranks, np.tile(np.arange(weightings), len(batch))[:, None]
        sound = code[at] != Status.DIVERGED
        near = near._replace(used=np.where(self._separable()[at[1]], near.nearest, near.used))
        known = theta[at[0][..., None], at[1][..., None], self.entries]
        return np.asarray(starts.warm_start(problem, near, self.lams[at], known, sound))

    def screen_and_fit(self, batch: np.ndarray, critical: np.ndarray) -> np.ndarray:
        """From each coefficient's critical lam before the batch, to the same after it."""
        problem, theta = self.problem, self.found.theta[:, 0]
        last = theta[batch[0] - 1] if batch[0] else problem.null
        known, tried = (
            last[None] if self.warm_start is None else self.warm_start[batch],
            self.entries[:0],
        )
        while True:
            self._screen(known, tried, critical, batch)
            self.fit(batch)
            lams, known = self.lams[batch], theta[batch]
            missing, each = map(
                np.asarray, working_set.check(problem.at(lams), known, self.entries)
            )
            missed = missing[:, 0] & (self.found.code[batch, 0, 0] != SEPARABLE)
            if not missed.any():
                return np.asarray(each[-1])
            # If no fit has ended, the set must grow, or it could be chosen again.
            tried = self.entries if missed.all() else self.entries[:0]
            critical = (each[missed] * (lams[missed][-1] / lams[missed])).max(0)
            batch = batch[missed]

    def _screen(
        self, known: Array, tried: np.ndarray, critical: np.ndarray, batch: np.ndarray
    ) -> None:
        """Work on the coefficients that `known` uses, those `tried`, and the next to enter."""
        chosen = np.array(working_set.needed(self.problem, known))
        used, chosen[tried] = int(chosen.sum()), True
        critical = np.where(chosen, -1, critical)
        entering = critical > _NEARLY_ENTERING * self.lams[batch[-1], 0]
        if len(self.entries) and not np.delete(chosen | entering, self.entries).any():
            return
        growth = _SPARSE_GROWTH if self.setting.sparse else 1
        most = max(min(max(_MOST_ENTERING, growth * used), self.setting.rows // 4), used)
        spare = max(_LEAST_SPARE, int(used * _SPARE_SHARE), min(int(entering.sum()), most))
        chosen[np.argpartition(-critical, min(spare, len(chosen) - 1))[:spare]] = True
        self.work_on(np.flatnonzero(with_their_groups(self.problem.penalty, chosen)), len(batch))


def solve_path(
    problem: ScaledProblem,
    setting: Setting,
    lams: np.ndarray,
    warm_start: np.ndarray | None = None,
    solver: Solver | None = None,
) -> ScaledFits:
    """Fits for lams of shape (count, weightings), which fall. `warm_start` holds rough answers."""
    traits, path = problem.penalty.traits, _Path(problem, setting, lams, warm_start)
    screened = traits.selects and problem.size > FEW_COEFFICIENTS and 0 not in lams and not solver
    screened &= not setting.streamed or setting.gram or problem.size > SQUARE_LIMIT
    batches = _batches(problem, setting, lams, screened)
    if screened:
        first = problem.null[None] if warm_start is None else warm_start[:1]
        critical = np.asarray(working_set.critical_lams(problem, first)[0][0])
    else:
        path.work_on(np.arange(problem.size), max(map(len, batches)) * lams.shape[1])
        path.solver = solver or path.solver
    for batch in batches:
        if not traits.convex and batch[0] and (path.found.code[batch[0] - 1] == SEPARABLE).all():
            # A penalty that has let go of separating columns will not catch them at a smaller lam.
            path.found.put(batch, path.found.select(batch - 1))
        elif screened:
            critical = path.screen_and_fit(batch, critical)
        else:
            path.fit(batch)
        listener.get()(lams[batch].size)
    return path.found
