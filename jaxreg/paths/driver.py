"""Newton's method along a path of falling lams.

`solve_path` cuts the path into batches of lams. The fits of a batch iterate together (`solver.py`),
so that they share each pass over the rows. Each starts from the answers at neighbouring lams.

A large problem whose penalty sets coefficients to 0 is also *screened*. Each batch then goes
through these steps, which `newton/working_set.py` justifies:

1. Choose a working set: the support so far, and the coefficients that are nearest to entering it.
   Those have the largest *critical lams*, below which a coefficient would leave 0.
2. Fit the working set, with all the other coefficients held at 0.
3. Check the optimality (KKT) conditions of the others. Lams that fail go back to step 1.

lams has shape (count, weightings), and theta has shape (count, weightings, entries). There is one
weighting when `optimum.py` calls, and one for each fold or draw when `reweighted.py` does.

The constants here affect the speed, and not the optimum. Their exact values are tuning choices.
"""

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
from jaxreg.paths.solver import Solver, may_lack_optimum

# A batch that shares one Hessian has at most this many lams, whose largest is at most this many
# times its smallest. Beyond that, the Hessian would suit some of the fits badly.
_MAX_BATCH_LAMS = 16
_MAX_BATCH_RATIO = 30

# Under a penalty that selects, the supports differ too, so the limits are lower.
_MAX_SELECTING_BATCH_LAMS = 12
_MAX_SELECTING_BATCH_RATIO = 4

# Under any penalty, such a batch has at most this many lams times classes. More lams would share a
# pass, but would start far from their answers.
_MAX_BATCH_OUTPUTS = 96

# On a small problem each fit has its own Hessian, and a batch only shares Python's overhead. A
# batch of this many fits does that and still stays in the cache. However many weightings there are,
# a batch may have as many lams as the second constant says.
_SMALL_PROBLEM_BATCH_FITS = 256
_SMALL_PROBLEM_MIN_BATCH_LAMS = 8

# Such fits converge from anywhere, so a coarse grid goes first, with lams this many ranks apart.
_SMALL_PROBLEM_STRIDE = 16

# A working set has *candidates*, which are coefficients that are still 0. Too few cause another
# round of fitting, and too many slow each step. It has at least this many, and at least this
# fraction of the size of the support.
_MIN_CANDIDATES = 32
_MIN_CANDIDATE_FRACTION = 0.25

# A coefficient is likely to enter if its critical lam has reached this fraction of lam.
_LIKELY_FRACTION_OF_LAM = 0.8

# All of those are candidates, up to this many or the size of the support, whichever is more.
_MAX_LIKELY_CANDIDATES = 256

# In a sparse X, whose rare columns are cheap, that limit takes this multiple of the support's size.
_SPARSE_GROWTH = 4

# The likely candidates may outnumber the support only if there are this many rows for each of them.
# A lasso's support is limited by the number of rows, so with few rows most could not enter.
_ROWS_PER_CANDIDATE = 4

# Separable data have no optimum. This many steps settle the coefficients that stay finite.
_MAX_STEPS_IF_SEPARABLE = 20


def solve_path(
    problem: ScaledProblem,
    setting: Setting,
    lams: np.ndarray,
    warm_start: np.ndarray | None = None,
    solver: Solver | None = None,
) -> ScaledFits:
    """Return the fits at lams of shape (count, weightings), which fall along the first axis.

    `warm_start` holds a rough answer for each lam, with shape (count, entries). If a `solver` is
    given, it is used on all the entries, and there is no screening.
    """
    path = _Path(problem, setting, lams, warm_start)
    screened = solver is None and _is_worth_screening(problem, setting, lams)
    batches = _batches(problem, setting, lams, screened)

    if screened:
        critical = path.first_critical_lams()
    else:
        most_fits = max(len(batch) for batch in batches) * lams.shape[1]
        path.work_on(np.arange(problem.size), most_fits)
        if solver is not None:
            path.solver = solver

    for batch in batches:
        if path.stays_separable(batch):
            path.fits.put(batch, path.fits.select(batch - 1))
        elif screened:
            critical = path.screen_and_fit(batch, critical)
        else:
            path.fit(batch)
        listener.get()(lams[batch].size)
    return path.fits


def _is_worth_screening(problem: ScaledProblem, setting: Setting, lams: np.ndarray) -> bool:
    """Return whether to fit working sets, rather than all the entries at once."""
    has_zeros = problem.penalty.traits.selects and 0 not in lams
    if not has_zeros or problem.size <= FEW_COEFFICIENTS:
        return False
    if setting.streamed and not setting.gram:
        # Each check would read the whole stream again. That pays only if the Hessian of all the
        # entries is too large to factor.
        return problem.size > SQUARE_LIMIT
    return True


def _batches(
    problem: ScaledProblem, setting: Setting, lams: np.ndarray, screened: bool
) -> list[np.ndarray]:
    """Return the ranks of the lams in each batch, in the order in which to solve the batches."""
    count, weightings = lams.shape
    ranks = np.arange(count)

    if not problem.penalty.traits.convex:
        # Each answer is defined as the local minimum that is reached from the one before.
        return list(ranks[:, None])
    if setting.has_hessian_per_fit(problem) and not screened:
        max_lams = max(_SMALL_PROBLEM_BATCH_FITS // weightings, _SMALL_PROBLEM_MIN_BATCH_LAMS)
        return starts.schedule([ranks], max_lams, _SMALL_PROBLEM_STRIDE)
    return _runs_of_similar_lams(problem, lams[:, 0])


def _runs_of_similar_lams(problem: ScaledProblem, lams: np.ndarray) -> list[np.ndarray]:
    """Return runs of consecutive ranks, each of which can share one Hessian."""
    if problem.penalty.traits.selects:
        max_lams = _MAX_SELECTING_BATCH_LAMS
        max_ratio = _MAX_SELECTING_BATCH_RATIO
    else:
        max_lams = _MAX_BATCH_LAMS
        max_ratio = _MAX_BATCH_RATIO
    lams_for_outputs = max(_MAX_BATCH_OUTPUTS // problem.loss.classes, 1)
    max_lams = min(max_lams, lams_for_outputs)

    runs = []
    remaining = np.arange(len(lams))
    while len(remaining):
        next_lams = lams[remaining[:max_lams]]
        length = np.count_nonzero(next_lams >= next_lams[0] / max_ratio)
        runs.append(remaining[:length])
        remaining = remaining[length:]
    return runs


def _candidate_count(setting: Setting, support_size: int, likely_count: int) -> int:
    """Return how many coefficients that are still 0 a new working set should hold."""
    growth = _SPARSE_GROWTH if setting.sparse else 1
    limit = max(_MAX_LIKELY_CANDIDATES, growth * support_size)
    limit = min(limit, setting.rows // _ROWS_PER_CANDIDATE)
    limit = max(limit, support_size)

    at_least = max(_MIN_CANDIDATES, int(support_size * _MIN_CANDIDATE_FRACTION))
    return max(at_least, min(likely_count, limit))


class _Path:
    """A path that is being solved: its fits so far, and its current working set.

    In the methods, a `batch` is an array of ranks. Its fits run lam by lam, and within each lam
    weighting by weighting. Screening looks at only the first weighting.
    """

    def __init__(
        self,
        problem: ScaledProblem,
        setting: Setting,
        lams: np.ndarray,
        warm_start: np.ndarray | None,
    ) -> None:
        self.problem = problem
        self.setting = setting
        self.lams = lams
        self.warm_start = warm_start
        self.weightings = lams.shape[1]
        self.fits = ScaledFits.blank(*lams.shape, problem.size)

        # These are placeholders until `work_on` is called.
        self.working_set = np.zeros(0, int)
        self.working_problem = problem
        self.solver = Solver([])

    def work_on(self, entries: np.ndarray, batch_size: int) -> None:
        """Make these entries the working set, with a new solver for batches of this many fits."""
        self.working_set = entries
        self.working_problem = self.problem.restricted(entries)
        self.solver = Solver(methods(self.working_problem, self.setting, batch_size))

    def stays_separable(self, batch: np.ndarray) -> bool:
        """Return whether the batch need not be solved, since the lam before it was SEPARABLE.

        A concave penalty is flat for large coefficients. If it has failed to hold back separating
        columns at one lam, it will not do so at a smaller one.
        """
        if self.problem.penalty.traits.convex or batch[0] == 0:
            return False
        return bool((self.fits.code[batch[0] - 1] == SEPARABLE).all())

    # Fitting one batch.

    def fit(self, batch: np.ndarray) -> None:
        """Solve the batch on the working set, and store its fits."""
        weighting_of_fit = np.tile(np.arange(self.weightings), len(batch))
        problem = self.working_problem.select(weighting_of_fit).at(self.lams[batch])
        if self._separable_weightings().all():
            steps = min(problem.tolerances.max_steps, _MAX_STEPS_IF_SEPARABLE)
            problem = replace(problem, tolerances=problem.tolerances.with_steps(steps))

        start = self._start(problem, batch)
        self._store(batch, self.solver.solve(problem, start))

    def _store(self, batch: np.ndarray, solved: ScaledFits) -> None:
        """Write a batch's fits, which have only the working set's entries, into the path's."""
        fits = self.fits
        shape = (len(batch), self.weightings, -1)

        # An earlier try at these lams may have used entries outside this working set.
        tried_before = fits.code[batch, 0, 0] != RUNNING
        fits.theta[batch[tried_before]] = 0

        in_working_set = np.ix_(batch, np.arange(self.weightings), self.working_set)
        fits.theta[in_working_set] = solved.theta.reshape(shape)
        fits.residual[batch] = solved.residual.reshape(shape)
        fits.code[batch] = solved.code.reshape(shape)
        fits.singular[batch] = solved.singular.reshape(shape)

    def _separable_weightings(self) -> np.ndarray:
        """Mark the weightings that some lam has shown to have no optimum."""
        separable = self.fits.code[..., 0] == SEPARABLE
        return np.asarray(separable.any(0))

    def _start(self, problem: ScaledProblem, batch: np.ndarray) -> np.ndarray:
        """Return the theta at which each fit of the batch starts, of shape (fits, working set)."""
        # The best start is the answer at the same lam, if it was tried on another working set.
        code = self.fits.code[batch, :, 0]
        can_resume = code == Status.CONVERGED
        if not may_lack_optimum(problem):
            can_resume |= code == Status.MAX_STEPS
        if can_resume.all():
            earlier_try = self.fits.theta[batch][..., self.working_set]
            return np.reshape(earlier_try, (-1, problem.size))

        if self.warm_start is not None:
            given = self.warm_start[batch[:, None], self.working_set]
            return given.repeat(self.weightings, 0)
        return self._interpolated_start(problem, batch)

    def _interpolated_start(self, problem: ScaledProblem, batch: np.ndarray) -> np.ndarray:
        """Return starts from the answers at neighbouring lams, each under the same weighting."""
        code = self.fits.code[..., 0]
        solved_ranks = np.flatnonzero(code[:, 0] != RUNNING)
        near = starts.neighbours(problem, np.setdiff1d(solved_ranks, batch), batch)
        near = starts.Neighbours._make(field.repeat(self.weightings, 0) for field in near)

        # Together these index each fit's neighbours, in an array of shape (fits, neighbours).
        rank = near.ranks
        weighting = np.tile(np.arange(self.weightings), len(batch))[:, None]

        # Fits that stopped somewhere along a separating ray lie on no smooth path.
        separable = self._separable_weightings()[weighting]
        near = near._replace(used=np.where(separable, near.nearest, near.used))

        usable = code[rank, weighting] != Status.DIVERGED
        near_lams = self.lams[rank, weighting]
        near_theta = self.fits.theta[rank[..., None], weighting[..., None], self.working_set]
        return np.asarray(starts.warm_start(problem, near, near_lams, near_theta, usable))

    # Screening.

    def first_critical_lams(self) -> np.ndarray:
        """Return each entry's critical lam at the start of the path."""
        theta = self.problem.null[None] if self.warm_start is None else self.warm_start[:1]
        critical, _ = working_set.critical_lams(self.problem, theta)
        return np.asarray(critical[0])

    def screen_and_fit(self, batch: np.ndarray, critical: np.ndarray) -> np.ndarray:
        """Fit the batch on one working set after another, until no coefficient is missing.

        `critical` holds each entry's critical lam before the batch. Return the same after it.
        """
        theta = self._guess_before_screening(batch)
        no_entries = self.working_set[:0]
        must_keep = no_entries

        while True:
            self._choose_working_set(batch, theta, critical, must_keep)
            self.fit(batch)

            lams = self.lams[batch]
            theta = self.fits.theta[batch, 0]
            incomplete, critical_by_fit = self._check(batch, theta)
            if not incomplete.any():
                return np.asarray(critical_by_fit[-1])

            # If no fit has passed, the set must grow, or the same one could be chosen again.
            must_keep = self.working_set if incomplete.all() else no_entries

            # What counts is a critical lam's ratio to its own fit's lam. So all are rescaled to
            # the smallest lam that is left, and each entry keeps its largest.
            lams = lams[incomplete]
            critical = (critical_by_fit[incomplete] * (lams[-1] / lams)).max(0)
            batch = batch[incomplete]

    def _guess_before_screening(self, batch: np.ndarray) -> Array:
        """Return rows of theta whose supports the batch's first working set must hold."""
        if self.warm_start is not None:
            return self.warm_start[batch]
        if batch[0] == 0:
            return self.problem.null[None]
        return self.fits.theta[batch[0] - 1, :1]

    def _check(self, batch: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask of the fits that lack a coefficient, and each fit's critical lams."""
        problem = self.problem.at(self.lams[batch])
        violated, critical = working_set.check(problem, theta, self.working_set)

        # More coefficients cannot give a separable fit an optimum.
        has_optimum = self.fits.code[batch, 0, 0] != SEPARABLE
        return np.asarray(violated)[:, 0] & has_optimum, np.asarray(critical)

    def _choose_working_set(
        self, batch: np.ndarray, theta: Array, critical: np.ndarray, must_keep: np.ndarray
    ) -> None:
        """Work on the support of theta, the entries `must_keep`, and the best candidates."""
        chosen = np.array(working_set.needed(self.problem, theta))
        support_size = int(chosen.sum())
        chosen[must_keep] = True

        # Critical lams are never negative, so this ranks the chosen entries last as candidates.
        critical = np.where(chosen, -1, critical)
        smallest_lam = self.lams[batch[-1], 0]
        likely = critical > _LIKELY_FRACTION_OF_LAM * smallest_lam

        # Keeping the current set keeps its solver's factored Hessian too.
        if len(self.working_set):
            wanted_outside = np.delete(chosen | likely, self.working_set)
            if not wanted_outside.any():
                return

        count = _candidate_count(self.setting, support_size, int(likely.sum()))
        largest_first = np.argpartition(-critical, min(count, len(chosen) - 1))
        chosen[largest_first[:count]] = True

        entries = np.flatnonzero(with_their_groups(self.problem.penalty, chosen))
        self.work_on(entries, len(batch))
