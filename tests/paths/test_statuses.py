"""Fits whose status was hard to get right."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxreg
from jaxreg import ConvergenceWarning, Status
from jaxreg.newton import subproblem
from tests.conditions import newton_error
from tests.reference import FAMILIES, optimum, problem


@pytest.mark.parametrize("penalty", [jaxreg.L2, jaxreg.L1, jaxreg.GroupLasso])
@pytest.mark.parametrize("seed", range(2))
def test_columns_that_separate_do_so_at_every_lam(penalty, seed):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(30, 20)) * (rng.random((30, 20)) < 0.6), np.arange(30) % 5
    X[:, 0] = (y == 0) * rng.uniform(0.1, 1, 30)
    free = penalty(factor=1.0 * (np.arange(20) > 2))
    with pytest.warns(ConvergenceWarning, match="separa"):
        path = jaxreg.fit_path(X, y, np.geomspace(30, 0.01, 9), family="multinomial", penalty=free)
    assert (path.status == Status.ILL_POSED).all()


def test_bounds_on_a_path_that_ends_at_lam_0():
    X, y = problem(n=200)
    path = jaxreg.fit_path(X, y, [100, 10, 0], penalty=jaxreg.L1(lower=0))
    pull = X.T @ (y - path[2].predict(X))
    assert not path.status.any() and pull.max() < 1e-7
    assert_allclose(pull[path.coef[2] > 0], 0, atol=1e-7)


@pytest.mark.parametrize("seed", [44, 45, 46])
def test_the_group_lasso_at_lam_max(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, 2))
    y = rng.gamma(0.7, np.exp(1.5 * X[:, 0]))
    top = abs((X - X.mean(0)).T @ (y / y.mean() - 1)).max()
    path = jaxreg.fit_path(X, y, [top, top / 50], family="gamma", penalty="group")
    assert not path.status.any() and not path.coef[0].any() and path.coef[1].any()


@pytest.mark.parametrize("name", ["gaussian", "binomial"])
def test_a_constant_column_stands_in_for_the_intercept(name):
    """Its sd is 0, so under `standardize` it has no penalty."""
    X, y = problem(name)
    options = {"family": name, "standardize": True, "intercept": False}
    theta = jaxreg.fit(np.c_[np.full(len(X), 3.0), X], y, 20, **options).coef
    scale = np.append(3, X.std(0))
    assert_allclose(theta * scale, optimum(X / X.std(0), y, 20, name), atol=1e-6)


def test_a_sparse_group_leaves_in_one_round(monkeypatch):
    """With more coefficients than rows, its members could leave one by one, ever nearer to 0."""
    rng, rounds, one_round = np.random.default_rng(0), [], subproblem._one_round
    X = 1.0 * (
        0.1 * rng.normal(size=(40, 1000)) + rng.normal(size=(40, 3))[:, np.arange(1000) % 3] > 0
    )
    y, groups = X[:, 0] + rng.normal(size=40), rng.permutation(1000) // 5
    monkeypatch.setattr(subproblem, "_one_round", lambda *a: rounds.append(1) or one_round(*a))
    model = jaxreg.fit(X, y, 0.3, penalty=jaxreg.GroupLasso(groups, l1_ratio=0.3))
    pull = X.T @ (y - model.predict(X)) / 0.3
    norms = np.sqrt(np.bincount(groups, model.coef**2))[groups]
    used = model.coef != 0
    wanted = 0.3 * np.sign(model.coef[used]) + 0.7 * 5**0.5 * model.coef[used] / norms[used]
    assert_allclose(pull[used], wanted, atol=1e-6)
    assert np.bincount(groups, (abs(pull) - 0.3).clip(0) ** 2).max() <= 0.7**2 * 5 + 1e-6
    assert len(rounds) < 600


def with_a_year(degree, penalty):
    """Fits with its raw powers and with centred ones, all unpenalized, beside many columns."""
    rng = np.random.default_rng(0)
    X, year = rng.normal(size=(2500, 560)), rng.uniform(1990, 2020, 2500)
    y = X[:, 9] + np.sin(year / 5) + rng.logistic(size=2500) > 0
    penalty = penalty(factor=1.0 * (np.arange(560) >= degree))
    for centre in (0, 2005):
        X[:, :degree] = (year[:, None] - centre) ** np.arange(1, degree + 1)
        model = jaxreg.fit(X, y, 0.1, family="binomial", penalty=penalty)
        yield model.status, model.predict(X)


def test_a_ridge_resolves_the_powers_of_a_year():
    (status, raw), (_, centred) = with_a_year(3, jaxreg.L2)
    assert status == Status.CONVERGED
    assert_allclose(raw, centred, atol=1e-6)


def test_a_lasso_says_that_it_cannot_resolve_them():
    with pytest.warns(ConvergenceWarning, match="collinear"):
        (raw, _), (centred, _) = with_a_year(4, jaxreg.L1)
    assert (raw, centred) == (Status.MAX_STEPS, Status.CONVERGED)


@pytest.mark.parametrize(("n", "classes"), [(60, 10), (150, 30)])
def test_a_free_column_that_separates_one_of_many_classes(n, classes):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(600, n)), rng.integers(classes, size=600)
    X[:, 0] = np.isin(np.arange(600), np.flatnonzero(y == 1)[:3])
    penalty = jaxreg.L2(factor=1.0 * (np.arange(n) > 0))
    with pytest.warns(ConvergenceWarning, match="separa"):
        model = jaxreg.fit(X, y, 10, family="multinomial", penalty=penalty)
    assert model.status == Status.ILL_POSED


@pytest.mark.parametrize("penalty", ["l2", "l1", "group"])
@pytest.mark.parametrize("lam", [1e-6, 1e-12, 1e-18])
def test_a_fit_with_every_slope_penalized_is_never_called_separable(lam, penalty):
    X = problem(m=60, n=3)[0]
    y = X[:, 0] > 0
    model = jaxreg.fit(X, y, lam, family="binomial", penalty=penalty)
    assert model.status == Status.CONVERGED
    # The loss's slope is summed from the small chances, which keep their digits.
    side = 2 * y - 1
    pull = X.T @ (side * expit(-side * (model.intercept + X @ model.coef))) / lam
    used = model.coef != 0
    wanted = model.coef if penalty == "l2" else np.sign(model.coef)
    assert_allclose(pull[used], wanted[used], rtol=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_a_multinomial_lasso_with_a_full_set_of_indicators(seed):
    """Its optimum is a flat face, along which rounding must not keep it moving."""
    rng = np.random.default_rng(seed)
    levels = rng.choice(4, 200, p=[0.6, 0.3, 0.08, 0.02])
    X = np.c_[rng.normal(size=(200, 8)), np.eye(4)[levels]]
    y = (X @ rng.normal(size=(12, 4)) + rng.gumbel(size=(200, 4))).argmax(1)
    model = jaxreg.fit(X, y, 0.03, family="multinomial", penalty="l1")
    assert model.status == Status.CONVERGED
    assert newton_error(X, y, model.theta, 0.03, "multinomial", ratio=1) < 1e-6


@pytest.mark.parametrize(("classes", "n"), [(4, 40), pytest.param(10, 64, marks=pytest.mark.slow)])
def test_many_classes_on_rows_of_uneven_length(classes, n):
    """Long rows that are predicted well have no curvature, and a plain Newton step flips them."""
    rng = np.random.default_rng(0)
    shares = np.arange(1, classes + 1) ** -1.6
    y = rng.choice(classes, 800, p=shares / shares.sum())
    X = (rng.normal(size=(classes, n))[y] / 2 + rng.normal(size=(800, n))) / np.arange(1, n + 1)
    X = 5 * X @ np.linalg.qr(rng.normal(size=(n, n)))[0]
    X *= np.exp(1.5 * rng.normal(size=(800, 1)))
    model = jaxreg.fit(X, y, 1e-4, family="multinomial", max_steps=300)
    assert model.status == Status.CONVERGED
    assert newton_error(X, y, model.theta, 1e-4, "multinomial") < 1e-6


def test_a_wide_ridge_path_down_to_no_penalty():
    """At the last lams, a plain Cholesky factor's least pivots are mostly its own jitter."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(23, 3))[:, np.arange(69) % 3] + 0.01 * rng.normal(size=(23, 69))
    X *= 10 ** rng.uniform(-3, 3, 69)
    y = rng.gamma(2, 1, 23)
    path = jaxreg.fit_path(X, y, np.geomspace(1e10, 1e-12, 60), family="gamma")
    assert not path.status.any()
    assert_allclose(path[59].predict(X), y, rtol=1e-6)


FREE = np.array([0, 1, 1, 0, 0, 1])


@pytest.mark.filterwarnings("ignore:.*not unique")
@pytest.mark.parametrize(
    ("name", "penalty", "lam"),
    [
        ("gaussian", jaxreg.L1(factor=FREE), 3.0),
        ("binomial", jaxreg.ElasticNet(0.5, factor=FREE), 3.0),
        pytest.param("multinomial", jaxreg.GroupLasso(factor=FREE), 3.0, marks=pytest.mark.slow),
        ("gaussian", jaxreg.L2(lower=-5), 0.0),
    ],
)
def test_both_drivers_give_collinear_free_columns_the_least_norm(name, penalty, lam, x64):
    X, y = problem(name)
    X[:, 3] = 2 * X[:, 0]
    options = {"family": FAMILIES[name], "penalty": penalty}
    model = jaxreg.fit(X, y, lam, **options)
    solution = jaxreg.solve(X, y, lam, **options)
    assert model.status == solution.status == Status.ILL_POSED
    assert_allclose(solution.theta, model.theta, atol=1e-6)
    # Of all the slopes with a given a + 2 b, these have the least a^2 + b^2.
    assert_allclose(solution.theta[4], 2 * solution.theta[1], atol=1e-6)


def test_collinear_free_columns_are_found_when_the_factors_are_traced():
    X, y = problem()
    X[:, 3] = X[:, 0]

    def solve(factor):
        return jaxreg.solve(X, y, 3.0, penalty=jaxreg.L1(factor=factor))

    found = jax.vmap(solve)(np.array([FREE, [0, 0, 1, 1, 1, 1]], float))
    assert found.status.tolist() == [Status.ILL_POSED, Status.CONVERGED]
    assert_allclose(found.theta[0, 1], found.theta[0, 4], atol=1e-4)
