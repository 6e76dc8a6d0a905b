"""Choosing among penalties and blends, and lam as glmnet scales it."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import ElasticNetCV, LassoCV
from sklearn.model_selection import KFold, TimeSeriesSplit

from jaxreg import ElasticNet, fit, fit_cv
from tests.reference import optimum, problem

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of the grid")
LAMS = np.geomspace(100, 1, 12)


def test_the_ratio_is_tuned_as_elastic_net_cv_does():
    (X, y), ratios = problem(m=120, n=30), [0.1, 0.9, 0.5]
    peer = ElasticNetCV(l1_ratio=ratios, alphas=LAMS / 120, cv=KFold(4), tol=1e-12).fit(X, y)
    penalties, once = [ElasticNet(r) for r in ratios], KFold(4).split(X)
    model = pickle.loads(
        pickle.dumps(fit_cv(X, y, LAMS, penalty=penalties, cv=once, scale_lam=True))
    )
    assert ratios[model.cv.penalty] == peer.l1_ratio_ and "l1_ratio=0.9" in model.summary()
    assert_allclose(model.cv.by_penalty, peer.mse_path_.mean(2).min(1), rtol=1e-5)
    assert_allclose(model.coef, peer.coef_, atol=1e-7)


def test_scaled_lams_on_growing_folds_equal_lasso_cv():
    X, y = problem(m=240, n=30)
    peer = LassoCV(alphas=LAMS / 240, cv=TimeSeriesSplit(5), tol=1e-12, max_iter=10**5).fit(X, y)
    model = fit_cv(X, y, LAMS, penalty="l1", cv=TimeSeriesSplit(5), scale_lam=True)
    assert_allclose(model.cv.mean, peer.mse_path_.mean(1), rtol=1e-5)


@pytest.mark.parametrize("penalty", ["l1", "l2"])
@pytest.mark.parametrize("name", ["gaussian", "binomial"])
def test_scaled_lams_on_equal_folds(name, penalty):
    options = {"family": name, "penalty": penalty, "cv": KFold(5)}
    scaled = fit_cv(*problem(name), LAMS, scale_lam=True, **options)
    assert_allclose(
        scaled.cv.mean, fit_cv(*problem(name), 0.8 * LAMS, **options).cv.mean, rtol=1e-5
    )


@pytest.mark.parametrize("name", ["gaussian", "binomial"])
def test_the_relaxed_lasso(name):
    (X, y), (train, test) = problem(name, n=20), np.split(np.arange(500), [350])

    def blend(rows, lam, share):
        theta = fit(X[rows], y[rows], lam, family=name, penalty="l1").theta
        used, refit = np.flatnonzero(theta), np.zeros(21)
        refit[used] = optimum(X[rows][:, used[1:] - 1], y[rows], 0, name)
        return share * theta + (1 - share) * refit

    def deviance(theta):
        eta = theta[0] + X[test] @ theta[1:]
        losses = (
            (eta - y[test]) ** 2
            if name == "gaussian"
            else 2 * (np.logaddexp(0, eta) - y[test] * eta)
        )
        return losses.mean()

    lams, shares = [40, 20], [1, 0.75, 0.5, 0.25, 0]
    scores = np.array([[deviance(blend(train, lam, share)) for lam in lams] for share in shares])
    model = fit_cv(X, y, lams, family=name, penalty="l1", cv=[(train, test)], relax=True)
    best = scores.min(1).argmin()
    assert model.cv.blend == shares[best] < 1
    assert_allclose(model.cv.mean, scores[best], rtol=1e-5)
    assert_allclose(model.theta, blend(np.arange(500), model.lam, shares[best]), atol=1e-5)
    with pytest.raises(ValueError, match="selects none"):
        fit_cv(X, y, relax=True)
