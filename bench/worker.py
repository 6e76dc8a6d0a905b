"""One contender in a process of its own: for each tolerance that it reads, one timed run."""

import importlib
import os
import sys
import time
import warnings
from dataclasses import replace

import numpy as np
from scipy import sparse

from bench import contenders, draws
from bench.processes import peak_bytes
from bench.workloads import STANDARD, STRESSED


def main(name: str, workload: str, folder: str) -> None:
    warnings.simplefilter("ignore")
    replies, sys.stdout = sys.stdout, sys.stderr
    os.chdir(folder)
    work = next(work for work in STANDARD + STRESSED if work.name == workload)
    y, lams = np.fromfile("y").reshape(work.m, -1).squeeze(), np.fromfile("lams")
    by_column = name in ("adelie", "skglm", "glum") or (work.penalty != "l2" and name != "jaxreg")
    order = "F" if by_column else "C"
    if work.stored:
        parts = np.fromfile("X"), np.fromfile("indices", np.int32), np.fromfile("indptr", np.int32)
        X = sparse.csc_matrix(parts, (work.m, work.n))
    else:
        X = np.asarray(np.fromfile("X").reshape(work.m, work.n), order=order)
    contender = getattr(draws if work.task == "bootstrap" else contenders, name.replace("-", "_"))
    if name == "jaxreg":  # imports are not counted, and touching a call makes the package's
        importlib.import_module("jax")
        _ = importlib.import_module("jaxreg").fit_cv
    else:  # nor is a peer's compiling
        toy = replace(work, m=60, n=20, stored=min(work.stored, 5), targets=min(work.targets, 2))
        toy_X, toy_y, toy_lams = toy.data()
        toy_X = toy_X.tocsc() if work.stored else np.asarray(toy_X, order=order)
        contender(toy, toy_X, toy_y, toy_lams[:2], 1e-2)
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        started = time.perf_counter()
        rows = contender(work, X, y, lams, float(line))
        seconds = time.perf_counter() - started
        rows.tofile("result")
        print(seconds, peak_bytes(), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
