"""Ordinary inputs on which other libraries are silently wrong."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import ConvergenceWarning, Status, fit, fit_path
from tests.reference import FAMILIES, error, extras, optimum, problem

every_family = pytest.mark.parametrize("name", FAMILIES)
both_penalties = pytest.mark.parametrize("penalty", ["l2", "l1"])


def contrasts(theta):
    """With next to no penalty, the reference fixes classes only up to a common shift."""
    return theta - theta[:, :1] if theta.ndim == 2 else theta


@every_family
@both_penalties
class TestEveryModel:
    @pytest.fixture(autouse=True)
    def _setup(self, name, penalty):
        self.X, self.y = problem(name)
        self.options = {"family": FAMILIES[name], "penalty": penalty}
        self.same = {"family": name, "ratio": penalty == "l1"}

    def fit(self, X, y=None, lam=2.0, **options):
        return fit(X, self.y if y is None else y, lam, **self.options | options)

    def test_awkward_columns(self):
        for X in (
            self.X * [1e-6, 1e9, 1, 1e3, 1e-15, 1e-3],
            self.X * [3e7, 10, 1, 1, 1, 1] + [1.7e9, 2000, 1e9, 0, 0, 0],
        ):
            # Beside the loss, the penalty on the column of size 1e9 is below the reference's reach.
            factor = 1.0 * (X.std(0) < 1e6)
            ours, truth = self.fit(X).theta, optimum(X, self.y, 2.0, factor=factor, **self.same)
            assert error(contrasts(ours), contrasts(truth), X) < 1e-6

    def test_a_constant_column(self):
        self.X[:, 5], w = 0.1, extras()["weights"]
        for lam in (0, 2.0):
            theta = self.fit(self.X, lam=lam, weights=w).theta
            same = self.same | {"ratio": self.same["ratio"] and lam > 0}
            truth = optimum(self.X[:, :5], self.y, lam + 1e-9, weights=w, **same)
            assert not theta[6].any()
            assert error(contrasts(theta[:6]), contrasts(truth), self.X[:, :5]) < 1e-6

    def test_a_duplicate_column(self):
        self.X[:, 5] = self.X[:, 0]
        theta = self.fit(self.X).theta
        factor = [1 if self.same["ratio"] else 0.5, 1, 1, 1, 1]
        truth = optimum(self.X[:, :5], self.y, 2.0, factor=factor, **self.same)
        assert_allclose(theta[1] + theta[6], truth[1], atol=1e-7)
        with pytest.warns(ConvergenceWarning, match="collinear"):
            free = self.fit(self.X, lam=0)
        assert free.status == Status.ILL_POSED
        assert_allclose(free.coef[0], free.coef[5], atol=1e-7)

    def test_weights_are_repeated_rows(self):
        counts = np.random.default_rng(0).integers(0, 4, 500)
        truth = optimum(self.X.repeat(counts, 0), self.y.repeat(counts), 2.0, **self.same)
        X, y = np.r_[self.X, np.full((2, 6), np.nan)], np.r_[self.y, -1e300, np.nan]
        for scale in (1, 1e10):
            weights = scale * np.r_[counts + 1e-30, 0, 0]
            assert_allclose(self.fit(X, y, 2.0 * scale, weights=weights).theta, truth, atol=1e-7)

    def test_a_huge_lam_gives_the_null_model(self):
        truth = optimum(self.X, self.y, 1, self.same["family"], lower=0, upper=0)
        assert_allclose(self.fit(self.X, lam=1e12).theta, truth, atol=1e-7)

    def test_factors_of_zero(self):
        kind = jaxreg.L1 if self.same["ratio"] else jaxreg.L2
        for factor in ([0, 0, 1, 1, 1, 1], [0] * 6):
            ours = self.fit(self.X, lam=9, penalty=kind(factor=factor)).theta
            truth = optimum(self.X, self.y, 9, factor=factor, **self.same)
            assert error(contrasts(ours), contrasts(truth), self.X) < 1e-6

    @pytest.mark.parametrize("seed", [1, 2])
    def test_row_order_and_column_units_change_nothing(self, seed):
        rng = np.random.default_rng(seed)
        order, units = rng.permutation(500), 10 ** rng.uniform(-4, 4, 6)
        penalty = jaxreg.L1(factor=units) if self.same["ratio"] else jaxreg.L2(factor=units**2)
        coef = self.fit(self.X[order] * units, self.y[order], penalty=penalty).coef
        assert_allclose(coef.T * units, self.fit(self.X).coef.T, atol=1e-7)


@both_penalties
def test_awkward_targets(penalty):
    (X, y), ratio = problem(), penalty == "l1"
    truth = optimum(X, y, 2.0, ratio=ratio)
    tiny = fit(X, y * 1e-6, 2e-6 if ratio else 2, penalty=penalty)
    assert error(tiny.theta * 1e6, truth, X) < 1e-6
    assert error(fit(X, y + 1e9, 2, penalty=penalty).theta, truth, X) < 1e-6
    counts = np.random.default_rng(0).poisson(1e9 * np.exp(0.3 * X[:, 0])) * 1.0
    theta = fit(X, counts, 2e9, family="poisson", penalty=penalty).theta
    assert error(theta, optimum(X, counts, 2e9, "poisson", ratio), X) < 1e-6


@both_penalties
def test_unscaled_breast_cancer(penalty):
    X, y = pytest.importorskip("sklearn.datasets").load_breast_cancer(return_X_y=True)
    theta = fit(X, y, 1, family="binomial", penalty=penalty).theta
    assert error(theta, optimum(X, y, 1, "binomial", penalty == "l1"), X) < 1e-6


def test_a_badly_conditioned_lasso_path_has_the_right_support():
    X, y = pytest.importorskip("sklearn.datasets").load_diabetes(return_X_y=True, scaled=False)
    from sklearn.linear_model import lars_path

    X = np.c_[X, *(X[:, i] * X[:, j] for i in range(10) for j in range(i + 1) if (i, j) != (1, 1))]
    X, y = (X - X.mean(0)) / X.std(0), y - y.mean()
    lams = abs(X.T @ y).max() * np.geomspace(0.999, 1e-4, 30)
    knots, _, exact = lars_path(X, y, method="lasso", max_iter=5000)
    truth = np.array([np.interp(lams / len(y), knots[::-1], row[::-1]) for row in exact]).T
    coef = fit_path(X, y, lams, penalty="l1").coef
    assert (abs(coef - truth).max(1) < 1e-6 * abs(truth).max(1)).all()
    assert ((coef != 0) == (abs(truth) > 1e-10)).all()


@pytest.mark.parametrize("n", [30, 70])
def test_fewer_rows_than_columns(n):
    X, y = problem(m=20, n=n)
    assert error(fit(X, y, 0.5).theta, optimum(X, y, 0.5), X) < 1e-6
    with pytest.warns(ConvergenceWarning, match="fewer rows"):
        coef = fit(X, y, 0).coef
    assert_allclose(coef, np.linalg.pinv(X - X.mean(0), 1e-10) @ y, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "penalty"), [("gaussian", "l1"), ("binomial", "l1"), ("binomial", "l2")]
)
def test_wide_paths_meet_the_optimality_conditions(name, penalty):
    X, y = problem(name, 60, 20_000)
    path = fit_path(X, y, family=name, penalty=penalty)
    for i in range(1, 100, 7):
        residual, coef = y - path[i].predict(X), path.coef[i]
        pull = X.T @ residual / path.lams[i]
        wanted = coef if penalty == "l2" else np.where(coef == 0, pull.clip(-1, 1), np.sign(coef))
        assert abs(pull - wanted).max() < 1e-4 * abs(wanted).max()
        assert abs(residual.mean()) < 1e-7


@pytest.mark.parametrize("name", ["binomial", "multinomial", "poisson"])
def test_separable_data(name):
    X, y = problem(name)
    X[:, 5] = (y == 0) & (np.arange(500) < 100)
    for labels in [y] + [1.0 * (X[:, 0] > 0)] * (name == "binomial"):
        with pytest.warns(ConvergenceWarning, match="separable.*Raise lam"):
            assert fit(X, labels, 0, family=name).status == Status.ILL_POSED
        assert fit(X, labels, 1e-3, family=name).status == Status.CONVERGED


@both_penalties
@pytest.mark.parametrize("name", ["gaussian", "huber", "poisson"])
def test_a_constant_target_and_a_single_row(name, penalty):
    X, _ = problem()
    for rows in (X, X[:1]):
        model = fit(rows, np.full(len(rows), 0.3), family=FAMILIES[name], penalty=penalty)
        assert_allclose(model.coef, 0, atol=1e-12)
        assert_allclose(model.predict(X), 0.3)


@every_family
def test_the_grid_starts_at_the_true_lam_max(name):
    X, y = problem(name)
    factor = [0, 1, 2, 1, 1, 1]
    options = {"family": FAMILIES[name], "penalty": jaxreg.L1(factor=factor), **extras(family=name)}
    path = fit_path(X, y, **options)
    assert not path.coef[0, 1:].any() and path.coef[0, 0].any()
    assert fit(X, y, path.lams[0] * 0.9999, **options).coef[1:].any()


@pytest.mark.filterwarnings("ignore:.*not unique")
def test_collinear_classes_are_found_in_any_order_of_the_rows(x64):
    X, y = problem("multinomial")
    X[:, 5] = X[:, 0]
    for seed in range(10):
        rows = np.random.default_rng(seed).permutation(500)
        for call in (fit, jaxreg.solve):
            assert (
                call(X[rows], y[rows], 0, family=FAMILIES["multinomial"]).status == Status.ILL_POSED
            )
