"""jaxreg's `fit_cv` on one real table, as a worker. It leaves its first call's path in a file."""

import os
import pathlib
import pickle
import sys
import time
import warnings

import numpy as np

import jaxreg
from bench.processes import peak_bytes


def main(folder: str, family: str, penalty: str) -> None:
    warnings.simplefilter("ignore")
    replies, sys.stdout = sys.stdout, sys.stderr
    os.chdir(folder)
    X, y = pickle.loads(pathlib.Path("table").read_bytes())
    fit_cv = jaxreg.fit_cv  # imports the package, off the clock
    print("ready", file=replies, flush=True)
    for call, _ in enumerate(sys.stdin):
        started = time.perf_counter()
        model = fit_cv(X, y, family=family, penalty=penalty, standardize=True)
        seconds, peak = time.perf_counter() - started, peak_bytes()
        if call == 0:
            path = model.cv.path
            converged = path.status == jaxreg.Status.CONVERGED
            np.savez("path", lams=path.lams, theta=path.theta, converged=converged)
        print(seconds, peak, file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
