"""Time jaxreg and the peers on one synthetic workload, and accept only accurate runs."""

import os
import sys
import tempfile
from importlib.util import find_spec
from typing import Any

import numpy as np

import jaxreg
from bench.contenders import jaxreg_options
from bench.processes import PATIENCE, fastest, r_command, started, write_arrays
from bench.results import Peers, Result, Timing
from bench.workloads import DRAWS, GAMMA, GROUP_SIZE, Workload

ACCURACY = 1e-7
_TOLERANCES = [10.0**-digits for digits in range(1, 11)]


class Judge:
    """Evaluates J in NumPy, and keeps the best that anyone has reached at each lam."""

    def __init__(self, work: Workload, X: Any, y: np.ndarray, lams: np.ndarray) -> None:
        self.work, self.X, self.y, self.lams = work, X, y.reshape(len(y), -1), lams
        tight = jaxreg.fit_path(X, y, lams, tol=1e-9, **jaxreg_options(work))
        self.tight = tight.theta.reshape(len(lams), work.n + 1, -1)
        self.best: dict[bytes, np.ndarray] = {}

    def _losses(self, eta: np.ndarray) -> np.ndarray:
        if self.work.family == "gaussian":
            return (eta - self.y) ** 2 / 2
        if self.work.family == "binomial":
            return np.logaddexp(0, eta) - self.y * eta
        latest = np.argsort(-self.y[:, 0])
        return self.y[latest, 1:] * (np.logaddexp.accumulate(eta[latest]) - eta[latest])

    def _penalties(self, b: np.ndarray, alpha: np.ndarray) -> np.ndarray:
        if self.work.penalty == "group":
            return (
                alpha * np.linalg.norm(b.reshape(len(b), -1, GROUP_SIZE), axis=2) * GROUP_SIZE**0.5
            )
        if self.work.penalty == "mcp":
            size = np.minimum(abs(b), GAMMA * alpha)
            return size * (alpha - size / (2 * GAMMA))
        return alpha * (abs(b) if self.work.penalty == "l1" else b**2 / 2)

    def _costs(self, lams: np.ndarray, theta: np.ndarray) -> np.ndarray:
        losses = self._losses(self.X @ theta[:, 1:].T + theta[:, 0])
        return losses.mean(0) + self._penalties(theta[:, 1:], lams[:, None] / len(losses)).sum(1)

    def gap(self, rows: np.ndarray) -> float:
        """The largest relative excess in J."""
        chosen = self.work.task in ("loo", "5fold")
        if len(rows) != (self.work.targets if chosen else len(self.lams)):
            return np.inf
        at = abs(np.log(rows[:, :1] / self.lams)).argmin(1)
        target = np.arange(len(rows)) % self.work.targets
        if at.tobytes() not in self.best:
            self.best[at.tobytes()] = self._costs(self.lams[at], self.tight[at, :, target])
        costs, best = self._costs(self.lams[at], rows[:, 1:]), self.best[at.tobytes()]
        np.fmin(best, costs, out=best)
        return float((costs / best - 1).max())


class DrawJudge(Judge):
    """The same for each bootstrap sample, at one lam."""

    def __init__(self, work: Workload, X: Any, y: np.ndarray, lams: np.ndarray) -> None:
        self.work, self.X, self.y, self.lams = work, X, y[:, None], lams.repeat(DRAWS)
        self.counts = work.counts().T
        tight = jaxreg.resample(X, y, lams[0], draws=DRAWS, tol=1e-9, **jaxreg_options(work))
        self.least = self._costs(self.lams, tight.theta)

    def _losses(self, eta: np.ndarray) -> np.ndarray:
        return super()._losses(eta) * self.counts

    def gap(self, rows: np.ndarray) -> float:
        if len(rows) != DRAWS:
            return np.inf
        costs = self._costs(self.lams, rows[:, 1:])
        self.least = np.fmin(self.least, costs)
        return float((costs / self.least - 1).max())


def _command(name: str, work: Workload, folder: str) -> list[str]:
    """Empty if the contender is not installed."""
    if name == "glmnet":
        return r_command("glmnet.R", folder, work.task, work.family, work.penalty, str(work.n))
    python = os.environ.get("BENCH_ADELIE") if name == "adelie" else None
    if python is None and not find_spec(name.replace("scikit-learn", "sklearn")):
        return []
    return [python or sys.executable, "-m", "bench.worker", name, work.name, folder]


def _answer(work: Workload, folder: str) -> np.ndarray:
    return np.fromfile(f"{folder}/result").reshape(-1, work.n + 2)


def _peer(name: str, work: Workload, folder: str, judge: Judge, limit: float) -> float | str:
    """Its time at the loosest tolerance that passes, or why there is none."""
    if not (command := _command(name, work, folder)):
        return "absent"
    try:
        with started(command) as run:
            for tol in _TOLERANCES:
                seconds = run(tol, limit)[0]
                if judge.gap(_answer(work, folder)) <= ACCURACY:
                    return fastest(run, tol, seconds)
    except (TimeoutError, ChildProcessError) as error:
        return str(error)
    return "inaccurate"


def race(work: Workload, peers: bool, limit: float) -> Result:
    X, y, lams = work.data()
    drawn = {"counts": work.counts()} if work.task == "bootstrap" else {}
    judge = (DrawJudge if drawn else Judge)(work, X, y, lams)
    with tempfile.TemporaryDirectory() as folder:
        write_arrays(folder, X, y=y, lams=lams, **drawn)
        try:
            with started(_command("jaxreg", work, folder)) as run:
                (first, peak), rows = run(0, PATIENCE), _answer(work, folder)
                warm = fastest(run, 0, run(0, PATIENCE)[0])
        except (TimeoutError, ChildProcessError) as error:
            return Result(str(error), {})
        times: Peers = {}
        for name in work.peers if peers else ():
            times[name] = seconds = _peer(name, work, folder, judge, limit)
            limit = limit if isinstance(seconds, str) else min(limit, 1.2 * seconds + 0.3)
    gap = judge.gap(rows)  # last, since a peer may have lowered the best known J
    fault = "" if gap <= ACCURACY else f"inaccurate by {gap:.1g}"
    return Result(Timing(first, warm, peak, gap, fault), times)
