"""Time jaxreg and the peers on one workload, and accept only accurate runs."""

import os
import pathlib
import select
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import numpy as np

import jaxreg
from bench.workloads import Workload

ACCURACY = 1e-7
_TOLERANCES = [10.0**-digits for digits in range(1, 11)]


class Judge:
    """Evaluates J in NumPy, and keeps the best that anyone has reached at each lam."""

    def __init__(self, work: Workload, X: Any, y: np.ndarray, lams: np.ndarray) -> None:
        self.work, self.X, self.y, self.lams = work, X, y.reshape(len(y), -1), lams
        tight = jaxreg.fit_path(X, y, lams, family=work.family, penalty=work.penalty, tol=1e-9)
        self.tight = tight.theta.reshape(len(lams), work.n + 1, -1)
        self.best: dict[bytes, np.ndarray] = {}

    def _costs(self, lams: np.ndarray, theta: np.ndarray) -> np.ndarray:
        eta, slopes = self.X @ theta[:, 1:].T + theta[:, 0], theta[:, 1:]
        linear = self.work.family == "gaussian"
        loss = (eta - self.y) ** 2 / 2 if linear else np.logaddexp(0, eta) - self.y * eta
        penalty = abs(slopes) if self.work.penalty == "l1" else slopes**2 / 2
        return (loss.sum(0) + lams * penalty.sum(1)) / len(eta)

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


def _command(name: str, work: Workload, folder: str) -> list[str]:
    """Empty if the contender is not installed."""
    if name == "glmnet":
        rscript = os.environ.get("BENCH_RSCRIPT") or shutil.which("Rscript")
        script = str(pathlib.Path(__file__).with_name("glmnet.R"))
        arguments = [script, folder, work.task, work.family, work.penalty, str(work.n)]
        return [rscript, *arguments] if rscript else []
    python = os.environ.get("BENCH_ADELIE") if name == "adelie" else None
    if python is None and not find_spec(name.replace("scikit-learn", "sklearn")):
        return []
    return [python or sys.executable, "-m", "bench.worker", name, work.name, folder]


@contextmanager
def _started(name: str, work: Workload, folder: str) -> Iterator[Any]:
    """Gives run(tol, limit) -> (seconds, peak bytes, rows)."""
    pipe, command = subprocess.PIPE, _command(name, work, folder)
    env = os.environ | {"PYTHONPATH": str(pathlib.Path(__file__).parents[1])}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env) as process:
        assert process.stdin and process.stdout
        requests, replies = process.stdin, process.stdout

        def reply(limit: float) -> str:
            if not select.select([replies], [], [], limit)[0]:
                raise TimeoutError
            if not (line := replies.readline()):
                raise ChildProcessError
            return line

        def run(tol: float, limit: float) -> tuple[float, float, np.ndarray]:
            print(tol, file=requests, flush=True)
            seconds, peak = map(float, reply(limit).split())
            return seconds, peak, np.fromfile(f"{folder}/result").reshape(-1, work.n + 2)

        try:
            reply(300)
            yield run
        finally:
            process.kill()


def _fastest(run: Any, tol: float, first: float) -> float:
    """The best of as many runs as start within 3 seconds."""
    times, stop = [first], time.monotonic() + 3 - first
    with suppress(TimeoutError):
        while len(times) < 200 and time.monotonic() < stop:
            times.append(run(tol, 10 * first + 10)[0])
    return min(times)


def _peer(name: str, work: Workload, folder: str, judge: Judge, limit: float) -> float | str:
    """Its time at the loosest tolerance that passes, or why there is none."""
    if not _command(name, work, folder):
        return "absent"
    try:
        with _started(name, work, folder) as run:
            for tol in _TOLERANCES:
                seconds, _, rows = run(tol, limit)
                if judge.gap(rows) <= ACCURACY:
                    return _fastest(run, tol, seconds)
    except TimeoutError:
        return f"over {limit:.2g} s"
    except ChildProcessError:
        return "failed"
    return "inaccurate"


def race(work: Workload, peers: bool, limit: float) -> dict[str, Any]:
    X, y, lams = work.data()
    judge, arrays = Judge(work, X, y, lams), {"X": X, "y": y, "lams": lams}
    if work.stored:
        columns = X.tocsc()
        arrays |= {"X": columns.data, "indices": columns.indices, "indptr": columns.indptr}
    with tempfile.TemporaryDirectory() as folder:
        for name, array in arrays.items():
            array.tofile(f"{folder}/{name}")
        with _started("jaxreg", work, folder) as run:
            cold = run(0, 600)[0]
            warm, peak, rows = run(0, 600)
            warm = _fastest(run, 0, warm)
        times: dict[str, float | str] = {}
        for name in work.peers if peers else ():
            times[name] = seconds = _peer(name, work, folder, judge, limit)
            limit = limit if isinstance(seconds, str) else min(limit, 1.2 * seconds + 0.3)
    return {"warm": warm, "cold": cold, "peak": peak, "gap": judge.gap(rows), "peers": times}
