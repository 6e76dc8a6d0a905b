"""Paths on wide data, where MCP and SCAD let coefficients grow without end."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

import jaxreg
from jaxreg import ConvergenceWarning, Cox, Status, fit, fit_path

ROWS = 50


def wide(family, seed, columns=300):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(ROWS, columns))
    eta = X[:, 0] + X[:, 1]
    if family == "cox":
        return X, np.c_[rng.exponential(np.exp(-eta)), rng.random(ROWS) < 0.7]
    return X, eta + rng.normal(size=ROWS) > 0


def breslow(X, y, b):
    """The mean loss and its gradient, one risk set at a time."""
    eta, events = X @ b, np.flatnonzero(y[:, 1])
    at_risk = np.where(y[:, 0] >= y[events, :1], eta, -np.inf)
    loss = (logsumexp(at_risk, axis=1) - eta[events]).sum()
    return loss / len(y), (softmax(at_risk, axis=1) @ X - X[events]).sum(0) / len(y)


def path_to_separation(X, y, **options):
    """The path, and the place at which it ends."""
    with pytest.warns(ConvergenceWarning, match=r"column\(s\) 'x.*Use larger lams") as said:
        path = fit_path(X, y, standardize=True, **options)
    end = path.status.argmax()
    assert len(said) == 1 and not path.status[:end].any()
    assert (path.status[end:] == Status.ILL_POSED).all()
    assert (path.theta[end:] == path.theta[end]).all()
    return path, end


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("penalty", ["mcp", "scad"])
def test_a_concave_path_ends_where_the_classes_separate(penalty, seed):
    X, y = wide("binomial", seed)
    path, end = path_to_separation(X, y, family="binomial", penalty=penalty)
    assert (path[end].classify(X) == y).all()


@pytest.mark.parametrize(("penalty", "seed"), [("mcp", 0), ("scad", 1)])
def test_a_concave_cox_path_is_stationary_until_it_ends(penalty, seed):
    X, y = wide("cox", seed)
    path, end = path_to_separation(X, y, family="cox", penalty=penalty)
    assert end > 20
    for b, lam in zip(path.coef[:end], path.lams[:end] / ROWS, strict=True):
        gradient, size = breslow(X, y, b)[1] / X.std(0), abs(b) * X.std(0)
        slope = lam - size / 3 if penalty == "mcp" else (3.7 * lam - size) / 2.7
        left = abs(gradient + slope.clip(0, lam) * np.sign(b)) - lam * (b == 0)
        assert left.max() < 1e-5 * lam


def test_solve_ends_its_path_there_too(x64):
    X, y = wide("binomial", 0, columns=120)
    at = X, 1.0 * y, 2.0
    solution = jaxreg.solve(*at, family="binomial", penalty="mcp")
    assert solution.status == Status.ILL_POSED
    assert ((solution.theta[0] + X @ solution.theta[1:] > 0) == y).all()
    assert_allclose(
        solution.cost, jaxreg.cost(solution.theta, *at, family="binomial", penalty="mcp")
    )


@pytest.mark.parametrize(("dtype", "spread"), [(np.float32, 200), (np.float64, 2000)])
def test_cox_keeps_risk_sets_far_below_the_largest_risk(x64, dtype, spread):
    rng = np.random.default_rng(0)
    X = rng.uniform(0, spread, (60, 1)).astype(dtype)
    y = np.c_[(10 - 9 * X[:, 0] / spread + rng.random(60)).round(), rng.random(60) < 0.8]
    loss, gradient = breslow(X.astype(float), y, np.ones(1))
    at = np.array([0, 1], dtype), X, y.astype(dtype), 0
    assert_allclose(jaxreg.cost(*at, family=Cox("breslow")), loss, rtol=1e-5)
    for call in (jaxreg.gradient, jaxreg.hand_gradient):
        assert_allclose(call(*at, family=Cox("breslow"))[1:], gradient, rtol=1e-4)


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_cox_fits_two_eras_whose_risks_lie_far_apart(ties):
    """The later rows have no share in an early risk set, so the gap beyond 40 is immaterial."""
    X, y = wide("cox", 0, columns=3)
    late = np.arange(ROWS) % 2
    y[:, 0] = y[:, 0].round(1) + 1000 * late
    near, far = (fit(X, y, 1, family=Cox(ties), offset=-gap * late) for gap in (40, 4000))
    assert_allclose(far.theta, near.theta, atol=1e-8)


def test_cox_names_a_column_that_orders_the_events():
    X, y = wide("cox", 0, columns=2)
    X[:, 0] = -np.log(y[:, 0])
    with pytest.warns(ConvergenceWarning, match="separable.*'x0'"):
        assert fit(X, y, 0, family="cox").status == Status.ILL_POSED


def test_a_concave_sweep_is_not_changed_by_its_smaller_lams(x64):
    rng = np.random.default_rng(6)
    X = rng.normal(size=(ROWS, 21))[:, :20]
    y = 1.0 * (X[:, :3] @ [1.5, -1, 0.7] + rng.logistic(size=ROWS) > 0)
    first, *others = (
        jaxreg.sweep(X, y, np.array([8, 4, last]), family="binomial", penalty="mcp").theta[:2]
        for last in (0.5, 1e-8, 0)
    )
    assert_allclose(others, [first, first], atol=1e-10)


def test_collinear_columns_are_not_blamed_for_another_column_that_separates():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 400))
    y = a + b + rng.logistic(size=400) > 0
    rare = y & (np.arange(400) < 20)
    X = np.c_[a, b, a + b, rare, rare]
    with pytest.warns(ConvergenceWarning) as seen:
        fit(X, y, lam=0, family="binomial")
    [message] = [str(each.message) for each in seen if "separable" in str(each.message)]
    assert sorted(re.findall(r"'(x\d)'", message)) == ["x3", "x4"]
