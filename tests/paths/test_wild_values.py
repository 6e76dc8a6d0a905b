"""Cells such as 9999999999, and heavy tails.

A row that a fit predicts perfectly cannot move the optimum. So the fit without those rows, by an
independent solver where there is one, is the right answer.
"""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxreg
from jaxreg import Status
from tests.conditions import newton_error
from tests.reference import FAMILIES, error, optimum, problem, survival

WILD = 9999999999


def spoiled(family, value=WILD, rows=1, columns=(0,), m=300, n=6):
    """X and y, whose first rows hold the value, and the y that a large value predicts."""
    X, y = problem(family, m, n)
    sign = {"binomial": 1, "multinomial": 1, "poisson": -1}[family]
    X[:rows, columns] = sign * value
    y[:rows] = family == "binomial"
    return X, y


@pytest.mark.parametrize("value", [1e5, 99999999, WILD, 1e15])
@pytest.mark.parametrize("ratio", [0.0, 1.0])
@pytest.mark.parametrize("family", ["binomial", "poisson", "multinomial"])
def test_one_wild_cell(family, ratio, value):
    X, y = spoiled(family, value)
    model = jaxreg.fit(X, y, 2, family=family, penalty=jaxreg.ElasticNet(ratio))
    assert model.status == Status.CONVERGED
    assert error(model.theta, optimum(X[1:], y[1:], 2, family, ratio), X[1:]) < 1e-6


@pytest.mark.parametrize("given", [np.array, sparse.csr_array])
@pytest.mark.parametrize(("rows", "columns"), [(30, (0,)), (900, (0,)), (1, (0, 2))])
@pytest.mark.parametrize("lam", [0, 2])
def test_a_code_in_many_rows_or_columns(lam, rows, columns, given):
    X, y = spoiled("binomial", rows=rows, columns=columns, m=1200)
    path = jaxreg.fit_path(given(X), y, [100, 10, lam], family="binomial", penalty="l1")
    assert not path.status.any()
    truth = optimum(X[rows:], y[rows:], lam, "binomial", ratio=1)
    assert error(path.theta[-1], truth, X[rows:]) < 1e-6


@pytest.mark.parametrize(("n", "value"), [(80, 1e12), (520, WILD)])
def test_a_shared_hessian_and_conjugate_gradients(n, value):
    X, y = spoiled("binomial", value, m=1200, n=n)
    model = jaxreg.fit(X, y, 1, family="binomial")
    assert model.status == Status.CONVERGED
    assert newton_error(X[1:], y[1:], model.theta, 1, "binomial") < 1e-6


def test_a_wild_row_that_is_predicted_wrongly_holds_its_slope_at_0():
    X, y = spoiled("binomial", -WILD)
    model = jaxreg.fit(X, y, 2, family="binomial")
    assert model.status == Status.CONVERGED
    assert -1e-8 < model.coef[0] < 0
    others = optimum(X[1:, 1:], y[1:], 2, "binomial")
    assert_allclose(np.delete(model.theta, 1), others, atol=1e-6)


def test_a_censored_row_with_a_wild_cell():
    X, y = survival()
    X[0, 0] = -WILD
    y[0, 1] = 0
    model = jaxreg.fit(X, y, 2, family="cox", penalty="l1")
    without = jaxreg.fit(X[1:], y[1:], 2, family="cox", penalty="l1")
    assert_allclose(model.coef, without.coef, atol=1e-6)


@pytest.mark.parametrize("ratio", [0.0, 1.0])
@pytest.mark.parametrize("seed", range(4))
def test_a_heavy_tailed_column(seed, ratio):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(500, 4))
    X[:, 0] = np.exp(8 * X[:, 0])
    y = 1.0 * (X[:, 0] + X[:, 1] / 2 > rng.logistic(size=500))
    model = jaxreg.fit(X, y, 2, family="binomial", penalty=jaxreg.ElasticNet(ratio))
    unsure = X[:, 0] < 100
    assert model.status == Status.CONVERGED
    assert newton_error(X[unsure], y[unsure], model.theta, 2, "binomial", ratio) < 1e-6


@pytest.mark.parametrize(
    ("family", "penalty", "double"),
    [("binomial", "l1", False), ("binomial", "l2", False), ("multinomial", "l2", True)],
)
def test_the_compiled_driver(family, penalty, double):
    X, y = spoiled(family)
    with jax.enable_x64(double):
        found = jaxreg.solve(X, y, 2.0, family=FAMILIES[family], penalty=penalty)
    assert found.converged
    truth = optimum(X[1:], y[1:], 2, family, penalty == "l1")
    assert error(np.asarray(found.theta), truth, X[1:]) < (1e-6 if double else 1e-3)


@pytest.mark.filterwarnings("ignore:.*did not converge")
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("value", [1e8, WILD, 1e12])
@pytest.mark.parametrize("rows", [1, 30])
def test_many_classes_in_float32_are_right_or_say_that_they_are_not(rows, value, sign):
    X, y = spoiled("multinomial", sign * value, rows)
    single = jaxreg.fit(X, y, 2, family="multinomial", dtype="float32")
    if single.status != Status.MAX_STEPS:
        double = jaxreg.fit(X, y, 2, family="multinomial")
        assert single.status == Status.CONVERGED
        assert error(single.theta, double.theta, X[rows:]) < 3e-3


def test_a_column_that_separates_is_found_beside_a_wild_cell():
    X, y = spoiled("binomial")
    X[:, 3] = np.isin(np.arange(len(y)), np.flatnonzero(y)[1:6])
    with pytest.warns(jaxreg.ConvergenceWarning, match="separable.*x3"):
        model = jaxreg.fit(X, y, 0, family="binomial")
    assert model.status == Status.ILL_POSED


def test_the_errors_ignore_a_row_that_is_predicted_perfectly():
    X, y = spoiled("binomial")
    model = jaxreg.fit(X, y, family="binomial", covariance="model")
    rows = np.c_[np.ones(len(y) - 1), X[1:]]
    chance = model.predict(X[1:])
    information = (rows.T * chance * (1 - chance)) @ rows
    assert_allclose(model.table()["se"], np.linalg.inv(information).diagonal() ** 0.5, rtol=1e-6)


@pytest.mark.parametrize("standardize", [False, True])
def test_draws_that_lack_the_wild_row_do_not_take_its_column_for_constant(standardize):
    X, y = problem()
    X[0, 0] = WILD
    slopes = jaxreg.resample(X, y, 2.0, draws=40, standardize=standardize).coef[:, 0]
    without_it = abs(slopes) > 1e-6
    assert 5 < without_it.sum() < 25  # A draw lacks a given row with the chance 1 / e.
    assert_allclose(slopes[without_it], 0.8, atol=0.2)


@pytest.mark.parametrize("cells", [[1e-9], [1e-9, 1e-17], [WILD]], ids=str)
def test_a_column_far_from_0_keeps_its_digits_in_float32(cells):
    X, y = problem("binomial")
    X[:, 0] += 2000
    odd = len(cells)
    X[:odd, 0] = cells
    y[:odd] = X[:odd, 0] > 2000

    def slope(lam):
        found = jaxreg.solve(X, y, lam, family="binomial")
        return found.theta[1], found.status

    (found, status), derivative = jax.value_and_grad(slope, has_aux=True)(1.0)
    below, at, above = (optimum(X[odd:], y[odd:], lam, "binomial")[1] for lam in (0.9, 1, 1.1))
    assert status == Status.CONVERGED
    assert_allclose([found, derivative], [at, (above - below) / 0.2], rtol=5e-3)
    lasso = jaxreg.fit(X, y, 1, family="binomial", penalty="l1", dtype="float32")
    assert error(lasso.theta, optimum(X[odd:], y[odd:], 1, "binomial", 1), X[odd:]) < 1e-3


@pytest.mark.filterwarnings("ignore:.*not unique")
def test_shares_that_sum_to_1_get_the_slopes_of_least_norm():
    """Many of them are tiny, so their columns count as heavy-tailed."""
    rng = np.random.default_rng(0)
    X = rng.dirichlet(np.full(4, 0.1), 1000)
    y = rng.logistic(size=1000) < X @ [2, -1, 0, 1]
    model = jaxreg.fit(X, y, 0, family="binomial")
    assert model.status == Status.ILL_POSED
    assert abs(model.coef.sum()) < 1e-5


def test_the_grid_of_a_lasso_reaches_past_a_wild_cell():
    X, y = spoiled("binomial")
    model = jaxreg.fit_cv(X, y, family="binomial", penalty="l1")
    assert model.coef[0] > 0.5
    assert model.coef[1] < -0.2


@pytest.mark.host
@pytest.mark.parametrize("place", ["stream", "mesh"])
def test_rows_that_are_read_in_parts(place):
    X, y = spoiled("binomial")
    if place == "stream":
        batches = [(X[start : start + 100], y[start : start + 100]) for start in (200, 100, 0)]
        model = jaxreg.fit(jaxreg.Stream(lambda: iter(batches)), None, 2, family="binomial")
    else:
        mesh = jax.make_mesh((jax.device_count(),), ("rows",))
        model = jaxreg.fit(X, y, 2, family="binomial", mesh=mesh)
    assert ("streamed" if place == "stream" else "on the mesh") in model.summary()
    assert error(model.theta, optimum(X[1:], y[1:], 2, "binomial"), X[1:]) < 1e-6
