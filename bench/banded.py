"""`python -m bench.banded`: a lam for each group, against himalaya and against one lam."""

import argparse
import time
import warnings
from importlib.util import find_spec

import numpy as np

import jaxreg
from bench import report
from bench.brief import usually

_GOAL = 3
_SEEDS = usually(24, brief=1)
_TARGETS = usually(600, brief=8)
# Rows, the size of each group, and the sd of each group's part of the signal. The noise has sd 1.
SIMULATIONS = {
    "2 of 30 groups matter, 60 rows": (60, [4] * 30, [1, 1] + [0] * 28),
    "2 of 30 groups matter, 300 rows": (300, [4] * 30, [1, 1] + [0] * 28),
    "3 of 40 features matter, 50 rows": (50, [1] * 40, [1] * 3 + [0] * 37),
    "30 groups matter alike, 60 rows": (60, [4] * 30, [0.26] * 30),
    "30 groups matter alike, 300 rows": (300, [4] * 30, [0.26] * 30),
    "100 groups matter alike, 1,000 rows": (1000, [3] * 100, [0.15] * 100),
    "none of 30 groups matters, 60 rows": (60, [4] * 30, [0] * 30),
}


def simulate(rows: int, sizes: list[int], scales: list[float]) -> float:
    """The mean squared error on new rows, over that of the best single lam."""
    groups, errors = np.repeat(np.arange(len(sizes)), sizes), []
    for rng in map(np.random.default_rng, range(100, 100 + _SEEDS)):
        slopes = rng.normal(size=len(groups)) * (scales / np.sqrt(sizes))[groups]
        X = rng.normal(size=(rows, len(groups)))
        y = X @ slopes + rng.normal(size=rows)
        models = (jaxreg.fit_cv(X, y, penalty=p) for p in (jaxreg.Banded(groups), "l2"))
        errors.append([1 + ((model.theta - np.r_[0, slopes]) ** 2).sum() for model in models])
    return np.divide(*np.mean(errors, 0))


def encoding_data(targets: int):
    """1,400 training rows and as many new ones, in three bands of correlated columns."""
    rng, sizes = np.random.default_rng(0), np.array([30, 100, 250])
    groups = np.repeat(np.arange(3), sizes)
    bands = (rng.normal(size=(2800, n)) @ rng.normal(size=(n, n)) / n**0.5 for n in sizes)
    X, shares = np.hstack(list(bands)), rng.dirichlet([0.3] * 3, targets)
    slopes = rng.normal(size=(380, targets)) * np.sqrt(shares / sizes).T[groups]
    Y = X @ slopes * rng.uniform(0.2, 1, targets) + rng.normal(size=(2800, targets))
    return groups, X[:1400], Y[:1400], X[1400:], Y[1400:]


def _himalaya(groups, X, Y):
    from himalaya.ridge import GroupRidgeCV

    search = {"n_iter": 50, "alphas": np.logspace(0, 5, 11), "n_alphas_batch": 5}
    search["progress_bar"] = False
    return GroupRidgeCV(groups, solver_params=search, fit_intercept=True, random_state=0).fit(X, Y)


def race() -> None:
    groups, X, Y, new_X, new_Y = encoding_data(_TARGETS)
    calls = {
        "jaxreg": lambda: jaxreg.fit_cv(X, Y, penalty=jaxreg.Banded(groups), per_target=True),
        "jaxreg, one lam": lambda: jaxreg.fit_cv(X, Y, per_target=True),
    }
    if find_spec("himalaya"):
        calls["himalaya"] = lambda: _himalaya(groups, X, Y)
    times = {}
    print(report.markdown([("Fit", "Time", "Mean R2 on new rows")]))
    for name, call in calls.items():
        started = time.perf_counter()
        model = call()
        times[name] = time.perf_counter() - started
        r2 = 1 - ((model.predict(new_X) - new_Y) ** 2).mean(0) / new_Y.var(0)
        print(report.line([name, report.duration(times[name]), f"{r2.mean():.4f}"]), flush=True)
    if "himalaya" not in times:
        print(report.line(["himalaya", "absent", ""]))
        return
    ratio = times["himalaya"] / times["jaxreg"]
    print(f"\nRatio {report.ratio_text(ratio)}; goal {report.goal_text(_GOAL, ratio)}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.banded", description=__doc__)
    parser.add_argument("part", choices=["race", "simulate"])
    part = parser.parse_args().part
    warnings.filterwarnings("ignore", ".*edge of the grid")
    print(report.machine(), end="\n\n")
    if part == "race":
        return race()
    print(report.markdown([("Simulation", "Error over one lam's")]))
    for name, design in SIMULATIONS.items():
        print(report.line([name, f"{simulate(*design):.3f}"]), flush=True)


if __name__ == "__main__":
    main()
