"""Fits whose status was hard to get right."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import ConvergenceWarning, Status
from jaxreg.newton import subproblem
from tests.reference import optimum, problem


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
