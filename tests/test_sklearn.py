import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.reference import extras, problem

pytest.importorskip("sklearn")

from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from jaxreg.sklearn import GLMClassifier, GLMClassifierCV, GLMRegressor, GLMRegressorCV


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [GLMRegressor(), GLMClassifier(), GLMRegressorCV(), GLMClassifierCV([0.1, 10])],
    ids=lambda estimator: type(estimator).__name__,
)
def test_check_estimator(estimator):
    results = check_estimator(estimator, on_fail=None)
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


@pytest.mark.parametrize("name", ["gaussian", "binomial", "multinomial"])
def test_attributes_follow_scikit_learn(name):
    (X, y), w = problem(name), extras()["weights"]
    ours, peer = GLMClassifier(4), LogisticRegression(C=1 / 4, tol=1e-12, solver="newton-cg")
    if name == "gaussian":
        ours, peer, y = GLMRegressor(4), Ridge(4), np.c_[y, y[::-1]]
    ours, peer = pickle.loads(pickle.dumps(ours.fit(X, y, w))), peer.fit(X, y, w)
    assert_allclose(ours.coef_, peer.coef_, atol=1e-7, strict=True)
    assert_allclose(ours.intercept_, peer.intercept_, atol=1e-7, strict=True)
    method = "predict" if name == "gaussian" else "predict_proba"
    assert_allclose(getattr(ours, method)(X), getattr(peer, method)(X), atol=1e-7)


def test_a_grid_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), GLMRegressor(penalty=jaxreg.ElasticNet(0.5)))
    search = GridSearchCV(pipeline, {"glmregressor__lam": [1e4, 1]}).fit(*problem())
    assert search.best_params_ == {"glmregressor__lam": 1}
