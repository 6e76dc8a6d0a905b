"""What the fit calls choose when they are not told."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import config_context
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.metrics import r2_score
from sklearn.model_selection import cross_val_score

import jaxreg
from jaxreg import fit, fit_cv
from jaxreg.sklearn import GLMClassifierCV, GLMRegressor, GLMRegressorCV
from tests.reference import overdispersed, problem

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of the grid")


def test_a_grid_goes_on_while_the_score_falls():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 300))
    y = X[:, :7] @ [10, 10, 0.1, 0.1, 0.1, 0.1, 0.1] + 0.1 * rng.normal(size=100)
    cv = fit_cv(X, y, penalty="l1").cv
    assert cv.lams[-1] < cv.lam_min < cv.lams[99] and len(cv.path) == len(cv.lams)
    assert_allclose(cv.mean, fit_cv(X, y, cv.lams, penalty="l1").cv.mean, rtol=1e-4)


def test_hubers_delta_follows_the_scale_of_the_errors():
    X, rng = problem()[0], np.random.default_rng(1)
    y = X[:, 0] + rng.normal(size=500) / 10 + 50 * (np.arange(500) < 5)
    plain, dollars = (fit(X, unit * y, 0, family=jaxreg.Huber()) for unit in (1, 1e5))
    assert_allclose(dollars.theta, 1e5 * plain.theta, rtol=1e-4)
    assert_allclose(plain.family.delta, 0.1345, rtol=0.15)


def test_each_target_picks_its_own_penalty(tmp_path):
    X, rng = problem(m=80, n=40)[0], np.random.default_rng(1)
    y = np.c_[3 * X[:, 0], X.sum(1) / 4] + rng.normal(size=(80, 2))
    model = fit_cv(X, y, penalty=["l2", "l1"], per_target=True)
    model.save(tmp_path / "model")
    assert jaxreg.load(tmp_path / "model").cv.penalty.tolist() == [1, 0]
    for target, penalty in enumerate(["l1", "l2"]):
        alone = fit(X, y[:, target], model.lam[target], penalty=penalty)
        assert_allclose(model.theta[:, target], alone.theta, atol=1e-6)
    assert_allclose(model.cv.mean.min(0), model.cv.by_penalty.min(0))
    assert "nan" not in model.summary() and model.cv.plot() is not None


@pytest.mark.parametrize("family", ["poisson", jaxreg.NegativeBinomial(0.5)])
def test_one_outlying_cell_does_not_end_a_cross_validation(family):
    X, y = overdispersed()
    X[0, 0] = 9999
    assert np.isfinite(fit_cv(X, y, [100, 10, 1], family=family).cv.mean).all()


@pytest.mark.parametrize("kind", [jaxreg.L1, jaxreg.L2])
def test_an_infinite_factor_leaves_a_column_out(kind):
    X, y = problem("binomial")
    model = fit_cv(X, y, penalty=kind(factor={0: np.inf}), family="binomial")
    rest = fit(X[:, 1:], y, model.lam, penalty=kind(), family="binomial")
    assert_allclose(model.theta, np.insert(rest.theta, 1, 0), atol=1e-6)


def test_collinearity_is_reported_among_many_coefficients():
    rng, group = np.random.default_rng(0), np.arange(12_600) % 4200
    levels = sparse.eye_array(4200, format="csr")[group][:, 1:]
    y = rng.normal(size=len(group))
    fit(sparse.hstack([rng.normal(size=(len(y), 1)), levels]), y, 0)
    with pytest.warns(jaxreg.ConvergenceWarning, match="collinear"):
        fit(sparse.hstack([rng.normal(size=(4200, 1))[group], levels]), y, 0)


def test_an_estimator_is_scored_with_its_offset():
    (X, y), offset = problem("poisson"), np.linspace(-1, 1, 500)
    train, test = np.split(np.arange(500), [300])
    with config_context(enable_metadata_routing=True):
        model = GLMRegressor(family="poisson").set_fit_request(offset=True)
        model.set_score_request(offset=True)
        score = cross_val_score(model, X, y, params={"offset": offset}, cv=[(train, test)])
    plain = fit(X[train], y[train], family="poisson", offset=offset[train])
    assert_allclose(score, r2_score(y[test], plain.predict(X[test], offset=offset[test])))


def test_selectors_take_a_frame_with_gaps():
    X, y = problem()
    frame = pd.DataFrame(X, columns=list("abcdef")).mask(X > 2)
    for selector in (SelectFromModel(GLMRegressor()), RFE(GLMRegressor(), n_features_to_select=3)):
        assert selector.fit(frame, y).get_feature_names_out().tolist() == ["a", "b", "c"]
    from_array, from_frame = (GLMRegressor().fit(t, y).predict(t) for t in (frame.values, frame))
    assert_allclose(from_array, from_frame)


@pytest.mark.filterwarnings("ignore:A column-vector y")
@pytest.mark.parametrize(
    "family",
    ["gaussian", "poisson", "negative_binomial", jaxreg.Huber(), "binomial", "multinomial"],
)
def test_y_may_be_a_frame_of_one_column(family):
    X, counts = overdispersed()
    y = counts % {"binomial": 2, "multinomial": 3}.get(family, 999)
    X, column = pd.DataFrame(X), pd.DataFrame({"y": y})
    classes = family in ("binomial", "multinomial")
    model = GLMClassifierCV([3, 30]) if classes else GLMRegressorCV([3, 30], family=family)
    assert_allclose(model.fit(X, column).score(X, column), model.fit(X, y).score(X, y))
    theta = (fit(X, each, family=family).theta.squeeze() for each in (column, y))
    assert_allclose(*theta)


def test_leave_one_out_is_near_real_refits_where_it_matters():
    X, y = problem(m=30, n=90)
    model = fit_cv(X, y, penalty="l1", cv="loo")
    exact = fit_cv(X, y, [model.lam], penalty="l1", cv=30)
    assert_allclose(model.cv.mean.min(), exact.cv.mean, rtol=0.05)
    assert model.cv.plot() is not None


@pytest.mark.parametrize("classes", [2, 4])
def test_a_grid_ends_quietly_once_the_classes_lie_apart(classes):
    rng = np.random.default_rng(0)
    y = np.arange(64) % classes
    X = rng.normal(size=(64, 600))
    X[:, :100] += 1.5 * rng.normal(size=(classes, 100))[y]
    family = "binomial" if classes == 2 else "multinomial"
    model = fit_cv(X, y, family=family, penalty="l1", predictions=True)  # A warning would fail it.
    assert len(model.cv.lams) <= 150
    assert model.cv.mean.min() < 2 * np.log(64) / 64
