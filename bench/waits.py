"""`python -m bench.waits`: the fits that people wait minutes for.

jaxreg's first call runs in a fresh process, at its default precision. On a path its cost must be no
worse than the peer's at any lam.
"""

import argparse
import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit, log_softmax

import jaxreg
from bench import report
from bench.brief import usually
from bench.processes import PATIENCE, peak_bytes, r_command, started, write_arrays

HEAD = ("Row", "jaxreg", "Peer", "Ratio", "Goal", "Excess cost", "Peak GB")
PROBE_LAMS, FACTOR_LAMS, L1_RATIO = np.geomspace(10, 1e-3, 9), np.geomspace(1e3, 1, 20), 0.5
# A brief probe still has too many coefficients to factor, and a brief table is still sparse.
_PROBE = usually((20_000, 512, 100), brief=(600, 140, 30))  # rows, columns and classes
_PROBE_CHOICE = usually((10_000, 384, 50), brief=(600, 60, 20))
_POLICIES = usually(200_000, brief=2000)
_DOCUMENTS = usually((100_000, 100_000), brief=(2000, 10_000))  # documents and distinct words


def _by_rank(rng, levels: int, size: int) -> np.ndarray:
    shares = 1 / (np.arange(levels) + 10)
    return rng.choice(levels, size, p=shares / shares.sum())


def embeddings(m, n, classes):
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=m)
    X = (0.2 * rng.normal(size=(classes, n))[y] + rng.normal(size=(m, n))) / np.arange(
        1, n + 1
    ) ** 0.5
    X = X @ np.linalg.qr(rng.normal(size=(n, n)))[0] + 0.1 * rng.normal(size=n)
    return np.float32(X / np.linalg.norm(X, axis=1, keepdims=True)), y


def policies(m):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(m, 10))).add_prefix("x")
    eta = frame.to_numpy() @ rng.normal(0, 0.1, 10) - 1
    for levels in (5000, 300, 20):
        codes = _by_rank(rng, levels, m)
        frame[f"c{levels}"], eta = pd.Categorical(codes), eta + rng.normal(0, 0.3, levels)[codes]
    return frame, 1.0 * rng.poisson(np.exp(eta))


def documents(m, n, words=60):
    rng = np.random.default_rng(0)
    places = np.arange(m).repeat(words), _by_rank(rng, n, m * words)
    X = sparse.csr_array((np.ones(m * words), places), (m, n))
    X = sparse.csr_array(X / np.sqrt((X * X).sum(1))[:, None])
    signal = X @ np.r_[rng.normal(size=2000) * (rng.random(2000) < 0.1), np.zeros(n - 2000)]
    y = 1.0 * (rng.random(m) < expit(2 * (signal - signal.mean()) / signal.std()))
    return X, y, abs(X.T @ (y - y.mean())).max() * np.geomspace(1, 0.003, 30)


def _split(y):
    return np.split(np.arange(len(y)), [len(y) * 4 // 5])


def _scikit_learn_path(X, y, lams, **options):
    from sklearn.linear_model import LogisticRegression

    model, path = LogisticRegression(warm_start=True, max_iter=10_000, **options), []
    for lam in lams:
        model.set_params(C=1 / lam).fit(X, y)
        path.append(np.c_[model.intercept_, model.coef_].T)
    return np.array(path, float)


def _log_losses(X, y, path):
    chances = (log_softmax(theta[0] + X @ theta[1:], axis=1) for theta in path)
    return np.array([-each[np.arange(len(y)), y].sum() for each in chances])


def _scikit_learn_choice(X, y):
    train, test = _split(y)
    path = _scikit_learn_path(X[train], y[train], PROBE_LAMS[:8])
    return _scikit_learn_path(X, y, [PROBE_LAMS[_log_losses(X[test], y[test], path).argmin()]])


def _glum_path(frame, y):
    from glum import GeneralizedLinearRegressor

    options = {"family": "poisson", "l1_ratio": L1_RATIO, "alpha_search": True}
    model = GeneralizedLinearRegressor(alpha=list(FACTOR_LAMS / len(y)), **options).fit(frame, y)
    return np.c_[model.intercept_path_, model.coef_path_]


def _factor_costs(frame, y, path):
    b, eta, done = path[:, 1:], path[:, 0], 0
    for _, column in frame.items():
        if column.dtype == "category":
            eta = eta + b.T[done + column.cat.codes.to_numpy(int)]
            done += len(column.cat.categories)
        else:
            eta, done = eta + np.outer(column, b[:, done]), done + 1
    penalty = (L1_RATIO * abs(b) + (1 - L1_RATIO) * b**2 / 2).sum(1)
    return (np.exp(eta) - y[:, None] * eta).sum(0) + FACTOR_LAMS * penalty


def _glmnet_path(X, y, lams):
    """R times itself, so that reading the data is left out."""
    with tempfile.TemporaryDirectory() as folder:
        if not (
            command := r_command("glmnet.R", folder, "path", "binomial", "l1", str(X.shape[1]))
        ):
            raise ImportError("glmnet")
        write_arrays(folder, X, y=y, lams=lams)
        with started(command) as run:
            seconds = min(run(1e-6, PATIENCE)[0] for _ in range(2))  # thresh 1e-10
        return seconds, np.fromfile(f"{folder}/result").reshape(len(lams), -1)[:, 1:]


def _text_costs(X, y, lams, path):
    eta = path[:, 0] + X @ path[:, 1:].T
    return (np.logaddexp(0, eta) - y[:, None] * eta).sum(0) + lams * abs(path[:, 1:]).sum(1)


def _timed(function, *data):
    started = time.perf_counter()
    answer = function(*data)
    return time.perf_counter() - started, answer


class Row(NamedTuple):
    data: Callable[[], tuple]
    ours: Callable[..., np.ndarray]
    peer: str
    theirs: Callable[..., tuple[float, np.ndarray]]
    costs: Callable[..., np.ndarray] | None
    goal: float


ROWS = {
    "probe": Row(
        data=lambda: embeddings(*_PROBE),
        ours=lambda X, y: jaxreg.fit_path(X, y, PROBE_LAMS, family="multinomial").theta,
        peer="scikit-learn",
        theirs=lambda X, y: _timed(lambda: _scikit_learn_path(X, y, PROBE_LAMS, tol=1e-6)),
        costs=lambda X, y, path: (
            _log_losses(X, y, path) + PROBE_LAMS * (path[:, 1:] ** 2).sum((1, 2)) / 2
        ),
        goal=4,
    ),
    "probe-choice": Row(
        data=lambda: embeddings(*_PROBE_CHOICE),
        ours=lambda X, y: (
            jaxreg.fit_cv(X, y, PROBE_LAMS[:8], family="multinomial", cv=[_split(y)]).theta
        ),
        peer="scikit-learn",
        theirs=lambda X, y: _timed(_scikit_learn_choice, X, y),
        costs=None,
        goal=1,
    ),
    "factors": Row(
        data=lambda: policies(_POLICIES),
        ours=lambda frame, y: (
            jaxreg.fit_path(
                frame, y, FACTOR_LAMS, family="poisson", penalty="elasticnet", standardize=False
            ).theta
        ),
        peer="glum",
        theirs=lambda frame, y: _timed(_glum_path, frame, y),
        costs=_factor_costs,
        goal=3,
    ),
    "text": Row(
        data=lambda: documents(*_DOCUMENTS),
        ours=lambda X, y, lams: jaxreg.fit_path(X, y, lams, family="binomial", penalty="l1").theta,
        peer="glmnet",
        theirs=_glmnet_path,
        costs=_text_costs,
        goal=1,
    ),
}


def _contend(name: str, ours: bool) -> tuple[float, np.ndarray, int]:
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "(?!.*edge of the grid)", jaxreg.ConvergenceWarning)
    row, data = ROWS[name], ROWS[name].data()
    return *(_timed(row.ours, *data) if ours else row.theirs(*data)), peak_bytes()


def _in_a_fresh_process(name: str, ours: bool) -> tuple[float, np.ndarray, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_contend, name, ours).result()


def race(name: str, alone: bool) -> list[str]:
    row, (seconds, answer, peak) = ROWS[name], _in_a_fresh_process(name, ours=True)
    peer, ratio, excess = "", np.nan, ""
    try:
        if not alone:
            theirs, their_answer, _ = _in_a_fresh_process(name, ours=False)
            peer, ratio = f"{row.peer} {report.duration(theirs)}", theirs / seconds
        if not alone and row.costs is not None:
            own, other = (row.costs(*row.data(), path) for path in (answer, their_answer))
            excess = f"{((own - other) / abs(other)).max():.0e}"
    except ImportError:
        peer = f"{row.peer} is absent"
    cells = report.ratio_text(ratio), report.goal_text(row.goal, ratio), excess, f"{peak / 1e9:.2f}"
    return [name, report.duration(seconds), peer, *cells]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.waits", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(ROWS)}")
    parser.add_argument("--alone", action="store_true", help="skip the peers")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ROWS):
        parser.error(f"unknown names {sorted(unknown)}; there are {', '.join(ROWS)}")
    print(f"{report.machine()}\n\n{report.markdown([HEAD])}", flush=True)
    for name in options.names or ROWS:
        print(report.line(race(name, options.alone)), flush=True)


if __name__ == "__main__":
    main()
