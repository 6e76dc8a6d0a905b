import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.reference import extras, optimum, problem

pytest.importorskip("sklearn")

from sklearn.datasets import load_diabetes
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model import ElasticNet, Lasso, LogisticRegression, Ridge
from sklearn.metrics import make_scorer, median_absolute_error
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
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


@pytest.mark.parametrize("penalty", ["lasso", jaxreg.L1(), jaxreg.ElasticNet(1.0)])
def test_a_lasso_selects_all_its_non_zeros(penalty):
    X, y = load_diabetes(return_X_y=True, as_frame=True)
    selector = SelectFromModel(GLMRegressor(40, penalty=penalty)).fit(X, y)
    assert (selector.get_support() == (Lasso(40 / len(y)).fit(X, y).coef_ != 0)).all()
    X.insert(0, "kind", np.where(y > 200, "high", np.where(y > 100, "mid", "low")))
    selector = SelectFromModel(GLMRegressor(1000, penalty=penalty)).fit(X, y)
    assert selector.get_feature_names_out().tolist() == ["kind"]
    assert selector.transform(X).shape == (442, 1) and selector.estimator_.coef_.shape == (13,)


@pytest.mark.parametrize("class_weight", ["balanced", {0: 3}])
@pytest.mark.parametrize("name", ["binomial", "multinomial"])
def test_class_weights_and_log_probabilities(name, class_weight):
    X, y = problem(name)
    ours = GLMClassifier(4, class_weight=class_weight, tol=1e-9).fit(X, y)
    peer = LogisticRegression(C=1 / 4, class_weight=class_weight, tol=1e-12, solver="newton-cg")
    assert_allclose(ours.predict_log_proba(X), peer.fit(X, y).predict_log_proba(X), atol=1e-6)
    with pytest.warns(jaxreg.ConvergenceWarning):
        GLMClassifier(max_steps=1).fit(X, y)


def test_an_offset_by_value_or_by_name():
    (X, y), offset = problem("poisson"), extras()["offset"]
    theta = optimum(X, y, 1, "poisson", offset=offset)
    expected, frame = np.exp(theta[0] + X @ theta[1:] + offset), pd.DataFrame(X).add_prefix("x")
    given = GLMRegressor(family="poisson").fit(X, y, offset=offset)
    assert_allclose(given.predict(X, offset=offset), expected, rtol=1e-6)
    named = GLMRegressor(family="poisson", offset="o").fit(frame.assign(o=offset), y)
    assert_allclose(named.predict(frame.assign(o=offset)), expected, rtol=1e-6)


@pytest.mark.parametrize("penalty", ["elasticnet", jaxreg.ElasticNet()])
def test_a_grid_search_over_the_ratio(penalty):
    X, y = problem()
    ours = GridSearchCV(GLMRegressor(40, penalty=penalty), {"penalty__l1_ratio": [0.1, 0.9]})
    peer = GridSearchCV(ElasticNet(40 / 400, tol=1e-12), {"l1_ratio": [0.1, 0.9]})
    assert_allclose(*(search.fit(X, y).cv_results_["mean_test_score"] for search in (ours, peer)))


@pytest.mark.filterwarnings("ignore:.*edge of the grid")
@pytest.mark.parametrize(
    ("name", "scoring"),
    [
        ("gaussian", "r2"),
        ("gaussian", make_scorer(median_absolute_error, greater_is_better=False)),
        ("binomial", "roc_auc"),
        ("binomial", lambda estimator, X, y: estimator.score(X, y)),
        ("multinomial", "neg_log_loss"),
    ],
)
def test_scorers_as_metrics(name, scoring):
    (X, y), lams, linear = problem(name), [1e3, 1], name == "gaussian"
    y = y if linear else np.array(["x", "y", "z"])[y.astype(int)]
    model = jaxreg.fit_cv(X, y, lams, family=name, cv=KFold(4), metric=scoring)
    peers = (Ridge(lam) if linear else LogisticRegression(C=1 / lam, tol=1e-10) for lam in lams)
    expected = [cross_val_score(p, X, y, cv=KFold(4), scoring=scoring).mean() for p in peers]
    assert_allclose(model.cv.mean, expected, rtol=1e-5)
    assert model.lam == lams[np.argmax(expected)]


def test_a_splitter_sees_the_columns():
    class BySign:
        def split(self, X, y, groups):
            yield np.flatnonzero(X[:, 0] > 0), np.flatnonzero(X[:, 0] <= 0)

    X, y = problem()
    peer = Ridge(1).fit(X[X[:, 0] > 0], y[X[:, 0] > 0])
    expected = ((peer.predict(X) - y)[X[:, 0] <= 0] ** 2).mean()
    assert_allclose(jaxreg.fit_cv(X, y, [1], cv=BySign()).cv.mean, expected)
    assert jaxreg.fit_cv(X, y, [1], cv=None).cv.method == "5-fold"
