"""Ordinary inputs on which other libraries are silently wrong. Most share one compiled shape."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Status
from tests.conditions import newton_error
from tests.reference import FAMILIES, error, extras, optimum, problem

pytestmark = pytest.mark.usefixtures("x64")


def contrasts(theta):
    """With next to no penalty, the reference fixes classes only up to a common shift."""
    return theta - theta[:, :1] if theta.ndim == 2 else theta


@pytest.mark.parametrize("name", ["gaussian", "binomial", "multinomial"])
@pytest.mark.parametrize("penalty", ["l2", "l1"])
class TestEveryModel:
    @pytest.fixture(autouse=True)
    def _setup(self, name, penalty):
        self.X, self.y = problem(name)
        self.options = {"family": FAMILIES[name], "penalty": penalty}
        self.same = {"family": name, "ratio": penalty == "l1"}

    def solve(self, X, lam=2.0, status=Status.CONVERGED, **options):
        solution = jaxreg.solve(X, self.y, lam, **self.options | options)
        assert solution.status == status
        return np.asarray(solution.theta)

    def test_awkward_columns(self):
        for X in (
            self.X * [1e-6, 1e9, 1, 1e3, 1e-15, 1e-3],
            self.X * [3e7, 10, 1, 1, 1, 1] + [1.7e9, 2000, 1e9, 0, 0, 0],
        ):
            # Beside the loss, the penalty on the column of size 1e9 is below the reference's reach.
            truth = optimum(X, self.y, 2.0, factor=1.0 * (X.std(0) < 1e6), **self.same)
            assert error(contrasts(self.solve(X)), contrasts(truth), X) < 1e-6

    def test_a_constant_column(self):
        self.X[:, 5], weights = 0.1, extras()["weights"]
        truth = optimum(self.X[:, :5], self.y, 2.0, weights=weights, **self.same)
        theta = self.solve(self.X, weights=weights)
        assert not theta[6].any() and error(theta[:6], truth, self.X[:, :5]) < 1e-6

    def test_a_duplicate_column(self):
        self.X[:, 5] = self.X[:, 0]
        factor = [1 if self.same["ratio"] else 0.5, 1, 1, 1, 1]
        truth = optimum(self.X[:, :5], self.y, 2.0, factor=factor, **self.same)
        assert_allclose(self.solve(self.X)[[1, 6]].sum(0), truth[1], atol=1e-7)
        least_norm = self.solve(self.X, 0.0, Status.ILL_POSED)
        assert_allclose(least_norm[1], least_norm[6], atol=1e-7)

    def test_weights_are_repeated_rows(self):
        counts = np.r_[0, 0, np.random.default_rng(0).integers(0, 4, 498)]
        truth = optimum(self.X.repeat(counts, 0), self.y.repeat(counts), 2.0, **self.same)
        self.X[:2], self.y[:2] = np.nan, (-1e300, np.nan)
        for scale in (1.0, 1e10):
            theta = self.solve(self.X, 2.0 * scale, weights=scale * counts)
            assert_allclose(theta, truth, atol=1e-7)

    def test_a_huge_lam_gives_the_null_model(self):
        truth = optimum(self.X, self.y, 1, self.same["family"], lower=0, upper=0)
        assert_allclose(self.solve(self.X, 1e12), truth, atol=1e-7)


def test_separable_classes():
    X, y = problem("binomial")
    X[:, 5] = (y == 0) & (np.arange(500) < 100)
    for labels in (y, 1.0 * (X[:, 0] > 0)):
        assert jaxreg.solve(X, labels, 0.0, family="binomial").status == Status.ILL_POSED
        assert jaxreg.solve(X, labels, 1e-3, family="binomial").converged


@pytest.mark.parametrize("n", [30, 70])
def test_fewer_rows_than_columns(n):
    X, y = problem(m=20, n=n)
    path = jaxreg.sweep(X, y, np.array([0.5, 0]))
    assert path.status.tolist() == [Status.CONVERGED, Status.ILL_POSED]
    assert error(path.theta[0], optimum(X, y, 0.5), X) < 1e-6
    assert_allclose(path.theta[1, 1:], np.linalg.pinv(X - X.mean(0), 1e-10) @ y, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "ratio"),
    [pytest.param("gaussian", 1, marks=pytest.mark.slow), ("binomial", 1), ("gaussian", 0.01)],
    ids=str,
)
def test_wide_l1_meets_the_optimality_conditions(name, ratio):
    """With so small a ratio, the support outgrows the working set."""
    X, y = problem(name, 60, 2000)
    for lam in (5.0, 0.1):
        solution = jaxreg.solve(X, y, lam, family=name, penalty=jaxreg.ElasticNet(ratio))
        assert solution.converged
        assert newton_error(X, y, np.asarray(solution.theta), lam, name, ratio) < 1e-6


def test_l1_at_a_traced_lam_of_zero_has_least_norm():
    X, y = problem()
    X[:, 5] = X[:, 0]
    solution = jax.jit(lambda lam: jaxreg.solve(X, y, lam, penalty="l1"))(0.0)
    assert solution.status == Status.ILL_POSED
    assert_allclose(solution.theta, jaxreg.normal_equation(X, y, 0.0), atol=1e-9)


@pytest.mark.filterwarnings("ignore::jaxreg.ConvergenceWarning")
@pytest.mark.parametrize(("dtype", "allowed"), [("float32", 3e-3), ("float64", 3e-6)])
@pytest.mark.parametrize("seeds", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_a_saturated_lasso_is_right_or_says_so(dtype, allowed, seeds, x64):
    lams, certified = np.array([1, 0.1, 0.01, 0.001]), 0
    for seed, shared in np.ndindex(seeds, 2):
        rng = np.random.default_rng(seed)
        X = (rng.normal(size=(25, 300)) + 30 * shared * rng.normal(size=(25, 1))).astype("float32")
        X, y = X.astype(dtype), rng.normal(size=25).astype("float32").astype(dtype)
        truth = jaxreg.fit_path(X, y, lams, penalty="l1", tol=1e-8).coef
        for fits in (
            jaxreg.sweep(X, y, lams, penalty="l1"),
            jaxreg.fit_path(X, y, lams, penalty="l1", dtype=dtype),
        ):
            error = abs(fits.theta[:, 1:] - truth).max(1) / abs(truth).max(1)
            assert (error[fits.status == 0] < allowed).all()
            certified += (fits.status == 0).sum()
    assert certified >= seeds * (16 if dtype == "float64" else 4)
