"""Sparse matrices and streams give what one dense array gives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit

import jaxreg
from jaxreg import Stream, fit, fit_cv, fit_path
from tests.reference import FAMILIES, error, extras, optimum, problem

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of the grid")
LAMS = [30.0, 3.0]


@pytest.mark.parametrize("penalty", ["l2", "l1"])
@pytest.mark.parametrize(
    ("name", "n"), [("gaussian", 6), ("gaussian", 300), ("binomial", 300), ("multinomial", 60)]
)
def test_sparse(name, n, penalty):
    X, y = problem(name, n=n)
    X[:, 1:] *= abs(X[:, 1:]) > 1.5
    X[:, 0] += 1e9
    truth = optimum(X, y, 9, name, penalty == "l1", **extras(family=name))
    for kind in (sparse.csr_matrix, sparse.csc_array, sparse.coo_array):
        model = fit(kind(X), y, 9, family=FAMILIES[name], penalty=penalty, **extras(family=name))
        assert error(model.theta, truth, X) < 1e-6
        assert_allclose(*(model.predict(a, offset=y) for a in (kind(X), X)), atol=1e-5)


def test_sparse_cross_validation():
    X, y = problem("binomial", n=300)
    X *= abs(X) > 1.5
    options = {"family": "binomial", "penalty": "l1", "standardize": True}
    assert_allclose(
        *(fit_cv(a, y, LAMS, **options).cv.mean for a in (sparse.csr_array(X), X)), 1e-5
    )


@pytest.mark.slow
def test_spam(public):
    X, y = pytest.importorskip("sklearn.datasets").load_svmlight_file(
        public / "sms_counts.svmlight"
    )
    lams = np.geomspace(100, 0.1, 8)
    model = fit_cv(X, y, lams, cv=3, family="binomial", penalty="l1", metric="error_rate")
    assert model.cv.mean.min() < 0.025
    pull = X.T @ ((y == y.max()) - model.predict(X)) / model.lam
    assert_allclose(pull, np.where(model.coef, np.sign(model.coef), pull.clip(-1, 1)), atol=1e-5)


class Batches:
    def __init__(self, *arrays):
        self.arrays, self.passes = arrays, 0

    def __call__(self):
        self.passes += 1
        return zip(*(np.split(a, [1, 1, 130, 137, 400]) for a in self.arrays), strict=True)


@pytest.mark.parametrize("penalty", ["l2", "l1"])
@pytest.mark.parametrize("name", ["gaussian", "binomial"])
def test_streams(name, penalty):
    X, y = problem(name)
    X[:, 0] = 1.7e9 + 60 * np.sort(X[:, 0])
    batches, options = Batches(X, y, *extras().values()), {"family": name, "penalty": penalty}
    model = fit_cv(Stream(batches), **options)
    assert batches.passes <= {"gaussian": 1, "binomial": 100}[name]
    assert error(model.theta, optimum(X, y, model.lam, name, penalty == "l1", **extras()), X) < 1e-6
    assert_allclose(model.cv.mean, fit_cv(X, y, **options, **extras()).cv.mean, rtol=1e-5)
    batches.passes = 0
    fit_path(Stream(batches), **options)
    assert batches.passes < 20


def test_memmap(tmp_path):
    X, y = problem("poisson")
    np.save(tmp_path / "X.npy", X)
    model = fit(np.load(tmp_path / "X.npy", mmap_mode="r"), y, 3, family="poisson")
    assert error(model.theta, optimum(X, y, 3, "poisson"), X) < 1e-6


def test_a_stream_that_changes_is_an_error():
    (X, y), rng = problem("binomial"), np.random.default_rng(0)
    once = iter([(X, y)])
    with pytest.raises(ValueError, match="empty"):
        fit(Stream(lambda: once), family="binomial")
    with pytest.raises(ValueError, match="different"):
        fit(Stream(lambda: [(X, rng.permutation(y))]), family="binomial")
    with pytest.raises(ValueError, match="row 500 has"):
        fit(Stream(lambda: [(X, y), (X[:, 1:], y)]))
    with pytest.raises(TypeError, match="function"):
        jaxreg.Stream(once)


def test_rare_words_that_nearly_separate_the_classes():
    rng = np.random.default_rng(0)
    X = 1.0 * (rng.random((300, 600)) < 2 / np.arange(4, 604))
    y = 1.0 * (X @ rng.normal(0, 3, 600) + rng.normal(size=300) > 0)
    for model in fit_path(sparse.csr_array(X), y, [3, 0.1, 0.003], family="binomial", penalty="l1"):
        pull = X.T @ (y - expit(model.intercept + X @ model.coef)) / model.lam
        assert_allclose(
            pull, np.where(model.coef, np.sign(model.coef), pull.clip(-1, 1)), atol=1e-3
        )


@pytest.mark.parametrize("independence", [1, 1e-4])
def test_a_long_path_with_shared_hessians_is_certified(independence):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(9000, 250))
    X[:, 1] = X[:, 0] + independence * X[:, 1]
    y = 1.0 * (X[:, 0] + X[:, 2] + rng.logistic(size=9000) > 0)
    path = fit_path(X, y, np.geomspace(1e3, 1e-4, 70), family="binomial")
    X1 = np.c_[np.ones(9000), X]
    for model in (path[i] for i in (0, 1, 20, 33, 68, 69)):
        p, curve = expit(X1 @ model.theta), model.lam * (np.arange(251) > 0)
        hessian = X1.T @ (X1 * (p * (1 - p))[:, None]) + np.diag(curve)
        step = np.linalg.solve(hessian, X1.T @ (p - y) + curve * model.theta)
        assert abs(step).max() < 1e-6 * abs(model.coef).max()
