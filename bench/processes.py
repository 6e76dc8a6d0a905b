"""Contenders in processes of their own.

A worker prints "ready". Then, for each line that it reads, it makes one run and prints the seconds
and its peak bytes.
"""

import os
import pathlib
import resource
import select
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from bench.brief import usually

Run = Callable[[float, float], tuple[float, float]]  # (tol, limit) -> (seconds, peak bytes)
PATIENCE = 600  # seconds allowed for a run of jaxreg
_MAX_RUNS = usually(200, brief=1)


def peak_bytes() -> int:
    status = pathlib.Path("/proc/self/status")  # getrusage on Linux starts from the parent's peak
    if status.exists():
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def r_command(script: str, *arguments: str) -> list[str]:
    """Empty if R is not installed."""
    rscript = os.environ.get("BENCH_RSCRIPT") or shutil.which("Rscript")
    return [rscript, str(pathlib.Path(__file__).with_name(script)), *arguments] if rscript else []


def write_arrays(folder: str, X: Any, **others: Any) -> None:
    """Raw files that R can read too: X by rows, or a sparse X by columns."""
    if hasattr(X, "tocsc"):
        columns = X.tocsc()
        X = columns.data
        others |= {name: getattr(columns, name).astype("int32") for name in ("indices", "indptr")}
    for name, array in (others | {"X": X}).items():
        array.tofile(f"{folder}/{name}")


@contextmanager
def started(command: list[str]) -> Iterator[Run]:
    pipe, root = subprocess.PIPE, str(pathlib.Path(__file__).parents[1])
    env = os.environ | {"PYTHONPATH": root, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env) as process:
        assert process.stdin and process.stdout
        requests, replies = process.stdin, process.stdout

        def reply(limit: float) -> str:
            if not select.select([replies], [], [], limit)[0]:
                raise TimeoutError(f"over {limit:.3g} s")
            if not (line := replies.readline()):
                raise ChildProcessError("failed")
            return line

        def run(tol: float, limit: float) -> tuple[float, float]:
            print(tol, file=requests, flush=True)
            seconds, peak = map(float, reply(limit).split())
            return seconds, peak

        try:
            reply(300)
            yield run
        finally:
            process.kill()


def fastest(run: Run, tol: float, first: float) -> float:
    """The best of as many runs as start within 3 seconds."""
    times, stop = [first], time.monotonic() + 3 - first
    with suppress(TimeoutError):
        while len(times) < _MAX_RUNS and time.monotonic() < stop:
            times.append(run(tol, 10 * first + 10)[0])
    return min(times)
