"""Contenders for the bootstrap: jaxreg's one call, and each peer in a loop.

A peer gets only the rows that a draw holds, with their counts as weights, and starts from the last
draw's answer if it can. adelie takes the whole X: where it leads, a copy gains it nothing.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bench import contenders
from bench.workloads import DRAWS


def _samples(work: Any, X: Any, y: Any) -> Iterator[tuple[Any, Any, np.ndarray]]:
    """In the memory order of X."""
    for counts in work.counts():
        rows = np.flatnonzero(counts)
        yield X.T.take(rows, 1).T if X.flags.f_contiguous else X[rows], y[rows], counts[rows]


def _refitted(model: Any, samples: Iterator[tuple], lam: float) -> np.ndarray:
    fits = (model.fit(*sample) for sample in samples)
    return np.array([np.r_[lam, fit.intercept_, fit.coef_.ravel()] for fit in fits])


def jaxreg(work: Any, X: Any, y: Any, lams: np.ndarray, tol: float) -> np.ndarray:
    import jaxreg as ours

    options = contenders.jaxreg_options(work)
    return np.c_[lams.repeat(DRAWS), ours.resample(X, y, lams[0], draws=DRAWS, **options).theta]


def scikit_learn(work: Any, X: Any, y: Any, lams: np.ndarray, tol: float) -> np.ndarray:
    from sklearn import linear_model as models

    lam, lasso = lams[0], work.penalty == "l1"
    options = {"tol": tol, "max_iter": 10_000, "warm_start": True}
    if work.family == "binomial":
        solver = {"solver": "liblinear", "l1_ratio": 1, "intercept_scaling": 1e3}
        solver = solver if lasso else {"solver": "newton-cholesky"}
        model = models.LogisticRegression(C=1 / lam, **solver, **options)
    elif lasso:
        model = models.Lasso(lam / len(y), copy_X=False, **options)
    else:
        model = models.Ridge(lam, copy_X=False)
    return _refitted(model, _samples(work, X, y), lam)


def skglm(work: Any, X: Any, y: Any, lams: np.ndarray, tol: float) -> np.ndarray:
    """Its estimators take no weights, so the rows are repeated."""
    import skglm as sk

    kind = sk.SparseLogisticRegression if work.family == "binomial" else sk.Lasso
    drawn = (np.arange(len(y)).repeat(counts.astype(int)) for counts in work.counts())
    samples = ((X.T.take(rows, 1).T, y[rows]) for rows in drawn)
    return _refitted(kind(alpha=lams[0] / len(y), tol=tol, warm_start=True), samples, lams[0])


def adelie(work: Any, X: Any, y: Any, lams: np.ndarray, tol: float) -> np.ndarray:
    return np.vstack([contenders.adelie(work, X, y, lams, tol, w / w.sum()) for w in work.counts()])
