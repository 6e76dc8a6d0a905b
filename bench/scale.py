"""`python -m bench.scale`: time and peak memory on data that is wide, long or of many shapes."""

import multiprocessing
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import jaxreg
from bench.brief import usually
from bench.processes import peak_bytes
from bench.report import duration, line, markdown
from bench.workloads import STANDARD

_SPARSE_SIDE = usually(200_000, brief=5000)
_BATCH_ROWS = 20_000
_SHAPES = usually(200, brief=30)  # more than jaxreg keeps programs for


def _sparse(family: str, penalty: str) -> Callable[[], Any]:
    words = next(work for work in STANDARD if work.stored)
    X, y, lams = replace(words, m=_SPARSE_SIDE, n=_SPARSE_SIDE, family=family).data()
    lam = lams[-1] if penalty == "l1" else 100
    return partial(jaxreg.fit, X, y, lam, family=family, penalty=penalty)


def _stream(m: int, family: str) -> Callable[[], Any]:
    def batches() -> Any:
        rng = np.random.default_rng(0)
        for _ in range(usually(m // _BATCH_ROWS, brief=2)):
            X = rng.random((_BATCH_ROWS, 100))
            y = X[:, :10].sum(1) - 5 + rng.logistic(size=len(X))
            yield X, y if family == "gaussian" else y > 0

    call = jaxreg.fit_cv if family == "gaussian" else jaxreg.fit
    return partial(call, jaxreg.Stream(batches), family=family)


def _shapes() -> Callable[[], Any]:
    X = np.random.default_rng(0).normal(size=(500, 203))
    tables = [(X[: 300 + i, : 3 + i], X[: 300 + i, -1]) for i in range(_SHAPES)]
    return lambda: [jaxreg.fit(*table).lam for table in tables]


_CASES = {
    "Sparse 200,000 x 200,000, 10M entries, ridge": partial(_sparse, "gaussian", "l2"),
    "The same, L1 logistic": partial(_sparse, "binomial", "l1"),
    "Stream 2M x 100, ridge, 100 lams, 5 folds": partial(_stream, 2_000_000, "gaussian"),
    "Stream 20M x 100, the same": partial(_stream, 20_000_000, "gaussian"),
    "Stream 2M x 100, logistic, one lam": partial(_stream, 2_000_000, "binomial"),
    "200 ridge fits of different shapes": _shapes,
}


def _measured(name: str) -> tuple[str, str, str]:
    work, started = _CASES[name](), time.perf_counter()
    work()
    return name, duration(time.perf_counter() - started), f"{peak_bytes() / 1e9:.2f}"


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        print(markdown([("Work", "First call", "Peak GB")]))
        for row in pool.imap(_measured, _CASES):
            print(line(list(row)), flush=True)
