"""Problems with many optima, and problems that are nearly so."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import nnls

import jaxreg
from jaxreg import L1, L2, ConvergenceWarning, Status, Stream, fit, fit_path
from tests.conditions import newton_error
from tests.reference import error, optimum, problem

KINDS = {
    "dense": lambda X, y: (X, y),
    "sparse": lambda X, y: (sparse.csr_array(X), y),
    "stream": lambda X, y: (Stream(lambda: [(X[:200], y[:200]), (X[200:], y[200:])]), None),
}


@pytest.mark.parametrize("lam", [0.03, 3.0])
@pytest.mark.parametrize("classes", [3, 4])
def test_a_flat_optimum_is_converged(classes, lam):
    for seed in range(15):
        rng = np.random.default_rng(seed)
        X = np.c_[rng.normal(size=(200, 8)), np.eye(4)[rng.integers(4, size=200)]]
        y = (X @ rng.normal(size=(12, classes)) + rng.gumbel(size=(200, classes))).argmax(1)
        model = fit(X, y, lam, family="multinomial", penalty="l1")
        assert model.status == Status.CONVERGED
        assert newton_error(X, y, model.theta, lam, "multinomial", 1.0) < 1e-6


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["gaussian", "binomial", "multinomial"])
@pytest.mark.parametrize(
    ("penalty", "lam"),
    [
        (L2(lower=-100), 0.0),
        (L1(upper=100), 0.0),
        (L1(factor=[0, 1, 1, 1, 1, 0]), 5.0),
        (L2(factor=[0, 1, 1, 1, 1, 0], lower=-100), 5.0),
    ],
    ids=["bound", "l1-bound", "unpenalized", "both"],
)
def test_duplicate_free_columns_are_ill_posed(penalty, lam, name, kind):
    X, y = problem(name)
    X[:, 5] = X[:, 0]
    with pytest.warns(ConvergenceWarning, match="collinear"):
        model = fit(*KINDS[kind](X, y), lam, family=name, penalty=penalty)
    assert model.status == Status.ILL_POSED
    assert_allclose(model.coef[0], model.coef[5], atol=1e-7)


def test_duplicates_that_a_bound_holds_are_unique():
    X, y = problem()
    X[:, 5] = X[:, 1]  # whose effect is negative
    model = fit(X, y, 0.0, penalty=L2(lower=0))
    assert model.status == Status.CONVERGED and not model.coef[[1, 5]].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n", [6, 200])
@pytest.mark.parametrize("name", ["gaussian", "binomial", "multinomial"])
def test_the_first_of_duplicate_columns_takes_the_whole_effect(name, n, kind):
    X, y = problem(name, n=n)
    X[:, 0] = X[:, 0] > 0
    X[:, 3], X[:, 4], X[:, 5] = 1 - X[:, 0], -X[:, 1], X[:, 1]
    path = fit_path(*KINDS[kind](X, y), [20, 10], family=name, penalty="l1")
    assert path.coef[:, 0].any() and path.coef[:, 1].any() and not path.coef[:, 3:6].any()
    alone = np.delete(X, [3, 4, 5], 1)
    truth = optimum(alone, y, 10, name, 1)
    assert error(np.delete(path.theta[1], [4, 5, 6], 0), truth, alone) < 1e-6


def test_a_two_level_factor_uses_its_first_level():
    frame = pytest.importorskip("pandas").DataFrame
    X, y = problem("binomial")
    table = frame({"sex": np.where(X[:, 0] > 0, "f", "m"), "age": X[:, 1]})
    model = jaxreg.fit_cv(table, y, family="binomial", penalty="l1", standardize=True)
    assert model.cv.path.coef[:, 0].any() and not model.cv.path.coef[:, 1].any()


def test_duplicates_with_other_prices_or_bounds_stay_apart():
    X, y = problem()
    X[:, 5] = X[:, 0]
    cheaper = fit(X, y, 5.0, penalty=L1(factor=[1, 1, 1, 1, 1, 0.5])).coef
    assert cheaper[0] == 0 and cheaper[5] > 0.5
    capped = fit(X, y, 5.0, penalty=L1(upper=0.5)).coef
    assert_allclose(capped[0] + capped[5], optimum(X[:, :5], y, 5.0, ratio=1)[1], atol=1e-7)
    X[:, 5] = -X[:, 1]
    assert fit(X, y, 5.0, penalty=L1(lower=0)).coef[5] > 0.3


@pytest.mark.parametrize(
    ("m", "n", "span"), [(30, 300, 1e5), (100, 300, 1e4), (200, 350, 1e5), (300, 700, 1e5)]
)
@pytest.mark.parametrize("name", ["gaussian", "binomial"])
def test_sparse_ridge_on_columns_of_every_scale(name, m, n, span):
    X, y = problem(name, m, n)
    X = X * (abs(X) > 1.2) * np.geomspace(1, span, n)
    model = fit(sparse.csr_array(X), y, 1.0, family=name)
    assert model.status == Status.CONVERGED
    assert error(model.theta, fit(X, y, 1.0, family=name).theta, X) < 1e-6
    if name == "gaussian":
        stacked = np.r_[X - X.mean(0), np.eye(n)] / X.std(0).clip(1)
        truth = np.linalg.lstsq(stacked, np.r_[y - y.mean(), np.zeros(n)])[0] / X.std(0).clip(1)
        assert error(model.theta, np.r_[0, truth], X) < 1e-6


def test_the_levels_of_a_large_factor_are_no_duplicates():
    level = np.repeat(np.arange(8000), 4)
    X = sparse.csr_array((np.ones(32_000), (np.arange(32_000), level)))
    y = 1.0 * np.random.default_rng(0).integers(0, 2, 32_000)
    model = fit(X, y, 1.0, penalty="l1")
    total = X.T @ (y - model.intercept)
    assert_allclose(model.coef, (total - total.clip(-1, 1)) / 4, atol=1e-6)


def test_duplicates_do_not_hold_up_a_rough_fit():
    X, y = problem("binomial", n=200)
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        fit(np.c_[X, X[:, :5]], y, 1.0, family="binomial", penalty="l1", max_steps=2)


def test_a_bounded_lasso_reaches_lam_zero():
    X, y = problem(n=200)
    truth = nnls(X - X.mean(0), y - y.mean())[0]
    assert_allclose(fit_path(X, y, [100, 0], penalty=L1(lower=0)).coef[1], truth, atol=1e-7)


def test_sparse_ridge_on_nearly_duplicate_columns():
    rng = np.random.default_rng(0)
    first = sparse.random_array((2000, 300), density=0.05, rng=rng, format="csr")
    second = first.copy()
    second.data *= 1 + 1e-4 * rng.normal(size=second.nnz)
    X, y = sparse.hstack([first, second]).tocsr(), first @ rng.normal(size=300)
    for model in fit_path(X, y, [1e-3, 1e-4]):
        assert newton_error(X, y, model.theta, model.lam) < 1e-6


@pytest.mark.parametrize(("family", "cv", "mean"), [("poisson", 3, 1), ("gaussian", "loo", 0)])
def test_a_model_with_nothing_to_fit(family, cv, mean):
    X, y = np.zeros((30, 3)), np.arange(30) % 3 + 1.0
    model = jaxreg.fit_cv(X, y, [1, 0.1], cv=cv, family=family, intercept=False)
    assert not model.theta.any() and (model.predict(X) == mean).all()
