"""Each library's fastest way to do a workload.

A contender takes (work, X, y, lams, tol) and returns rows of [lam, intercept, slopes]: one for
each lam, or for each target at the lam that it chose. Imports are local, since each runs in a
process of its own, and some in an environment of their own.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from bench.workloads import GAMMA, GROUP_SIZE


def _rows(lams: Any, intercept: Any, coef: Any) -> np.ndarray:
    return np.column_stack([np.ravel(lams), np.ravel(intercept), np.atleast_2d(coef)])


def _warm_started(model: Any, X: Any, y: Any, lams: Any, setting: Callable) -> np.ndarray:
    fits = (model.set_params(**setting(lam)).fit(X, y) for lam in lams)
    return np.c_[lams, [np.r_[fit.intercept_, fit.coef_.ravel()] for fit in fits]]


def jaxreg_options(work: Any) -> dict[str, Any]:
    from jaxreg import GroupLasso

    penalty = GroupLasso(work.groups) if work.penalty == "group" else work.penalty
    return {"family": work.family, "penalty": penalty}


def jaxreg(work: Any, X: Any, y: Any, lams: np.ndarray, tol: float) -> np.ndarray:
    import jaxreg as ours

    options = jaxreg_options(work)
    if work.task == "path":
        return np.c_[lams, ours.fit_path(X, y, lams, **options).theta]
    if work.task == "one":
        model = ours.fit(X, y, lams[0], **options)
    else:
        cv = "loo" if work.task == "loo" else 5
        model = ours.fit_cv(X, y, lams, cv=cv, per_target=work.targets > 1, **options)
    return _rows(model.lam, model.intercept, model.coef.T)


def scikit_learn(work: Any, X: Any, y: Any, lams: np.ndarray, tol: float) -> np.ndarray:
    from sklearn import linear_model as models

    m, lasso = len(y), work.penalty == "l1"
    if work.family == "binomial":
        solver = {"solver": "saga", "l1_ratio": 1} if lasso else {"solver": "newton-cholesky"}
        model = models.LogisticRegression(tol=tol, max_iter=10_000, warm_start=True, **solver)
        return _warm_started(model, X, y, lams, lambda lam: {"C": 1 / lam})
    if work.task == "path":
        mean = X.mean(0) if work.unscaled else np.zeros(work.n)
        options = {"alphas": lams / m, "tol": tol, "max_iter": 100_000, "copy_X": False}
        coef = models.lasso_path(X - mean if work.unscaled else X, y - y.mean(), **options)[1].T
        return _rows(lams, y.mean() - coef @ mean, coef)
    if lasso:
        model = models.LassoCV(alphas=lams / m, cv=5, tol=tol, max_iter=100_000).fit(X, y)
        return _rows(model.alpha_ * m, model.intercept_, model.coef_)
    if work.task == "one":
        model = models.Ridge(lams[0]).fit(X, y)
        return _rows(lams, model.intercept_, model.coef_)
    # On tall data, "svd" takes half the time of the default.
    model = models.RidgeCV(lams, cv=None if work.task == "loo" else 5, gcv_mode="svd").fit(X, y)
    return _rows(model.alpha_, model.intercept_, model.coef_)


def adelie(
    work: Any, X: Any, y: Any, lams: np.ndarray, tol: float, weights: np.ndarray | None = None
) -> np.ndarray:
    import adelie as ad

    cox, size = work.family == "cox", GROUP_SIZE if work.penalty == "group" else 1
    glm = (
        ad.glm.cox(0 * y[:, 0], *y.T.copy())
        if cox
        else getattr(ad.glm, work.family)(y, weights=weights)
    )
    state = ad.grpnet(
        X, glm, lmda_path=lams / len(y), groups=np.arange(0, work.n, size), intercept=not cox,
        alpha=float(work.penalty != "l2"), tol=tol * 1e-4, irls_tol=tol * 1e-4, early_exit=False,
        progress_bar=False, n_threads=os.cpu_count(), max_iters=10**7,
    )  # fmt: skip
    return _rows(np.array(state.lmdas) * len(y), state.intercepts, state.betas.toarray())


def glum(work: Any, X: Any, y: Any, lams: np.ndarray, tol: float) -> np.ndarray:
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(
        family=work.family, alpha=list(lams / len(y)), alpha_search=True,
        l1_ratio=float(work.penalty == "l1"), gradient_tol=tol,
    ).fit(X, y)  # fmt: skip
    return _rows(lams, model.intercept_path_, model.coef_path_)


def _skglm_solver(work: Any, X: Any, y: Any, lams: np.ndarray, tol: float) -> np.ndarray:
    """Its estimators for these take no warm start."""
    from skglm import datafits, penalties, solvers
    from skglm.utils.data import grp_converter

    cox, rows = work.family == "cox", []
    members, ends = grp_converter(GROUP_SIZE, work.n)
    weights = np.full(len(ends) - 1, GROUP_SIZE**0.5)
    if cox:
        loss, solver = datafits.Cox(), solvers.ProxNewton
    elif work.family == "binomial":
        loss, solver, y = datafits.LogisticGroup(ends, members), solvers.GroupProxNewton, 2 * y - 1
    else:
        loss, solver = datafits.QuadraticGroup(ends, members), solvers.GroupBCD
    w = np.zeros(work.n + (not cox))
    for alpha in lams / len(y):
        penalty = (
            penalties.L1(alpha) if cox else penalties.WeightedGroupL2(alpha, weights, ends, members)
        )
        eta = X @ w[: work.n] + (0 if cox else w[-1])
        w = solver(tol=tol, fit_intercept=not cox).solve(X, y, loss, penalty, w, eta)[0]
        rows.append(np.r_[0 if cox else w[-1], w[: work.n]])
    return np.c_[lams, rows]


def skglm(work: Any, X: Any, y: Any, lams: np.ndarray, tol: float) -> np.ndarray:
    import skglm as sk

    if work.penalty == "mcp":
        model = sk.MCPRegression(gamma=GAMMA, tol=tol, warm_start=True)
        return _warm_started(model, X, y, lams, lambda lam: {"alpha": lam / len(y)})
    if work.penalty == "group" or work.family == "cox":
        return _skglm_solver(work, X, y, lams, tol)
    kind = sk.SparseLogisticRegression if work.family == "binomial" else sk.ElasticNet
    model = kind(l1_ratio=float(work.penalty == "l1"), tol=tol, warm_start=True)
    return _warm_started(model, X, y, lams, lambda lam: {"alpha": lam / len(y)})


def himalaya(work: Any, X: Any, y: Any, lams: np.ndarray, tol: float) -> np.ndarray:
    from himalaya.ridge import Ridge, RidgeCV

    if work.task == "one":
        model = Ridge(lams[0], fit_intercept=True).fit(X, y)
        return _rows(lams, model.intercept_, model.coef_)
    model = RidgeCV(lams, fit_intercept=True, cv=5, solver_params={"n_alphas_batch": 5}).fit(X, y)
    return _rows(model.best_alphas_, model.intercept_, model.coef_.T)
