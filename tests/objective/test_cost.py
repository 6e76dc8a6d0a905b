import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from sklearn import metrics

import jaxreg
from jaxreg.objective.families import Binomial
from tests.reference import FAMILIES, extras, problem

pytestmark = pytest.mark.usefixtures("x64")


def test_the_textbook_formulas():
    (X, y), theta, lam, m = problem(), np.arange(7.0) / 7, 3.0, 500
    X1, mask = np.c_[np.ones(m), X], np.r_[0, np.ones(6)]
    errors = X1 @ theta - y
    assert_allclose(jaxreg.cost(theta, X, y, lam), (errors @ errors + lam * mask @ theta**2) / 1000)
    assert_allclose(jaxreg.gradient(theta, X, y, lam), (X1.T @ errors + lam * mask * theta) / m)
    step = theta * (1 - 0.1 * lam * mask / m) - 0.1 / m * X1.T @ errors
    assert_allclose(jaxreg.gradient_step(theta, X, y, lam, 0.1), step)
    assert_allclose(jaxreg.predict(theta, X), X1 @ theta)


@pytest.mark.parametrize("name", FAMILIES)
def test_hand_gradient_equals_autodiff_and_finite_differences(name):
    X, y = problem(name)
    penalty = jaxreg.ElasticNet(0.4, factor=[0, 1, 2, 1, 1, 3])
    options = {"family": FAMILIES[name], "penalty": penalty, **extras(family=name)}
    shape, rng = (7, 3) if name == "multinomial" else (7,), np.random.default_rng(0)
    for theta in (np.zeros(shape), 0.3 * rng.normal(size=shape)):
        hand = jaxreg.hand_gradient(theta, X, y, 5.0, **options)
        assert_allclose(jaxreg.gradient(theta, X, y, 5.0, **options), hand, atol=1e-13)
        for step in 1e-6 * rng.normal(size=(3, *shape)):
            above, below = (jaxreg.cost(theta + s, X, y, 5.0, **options) for s in (step, -step))
            assert_allclose((above - below) / 2, (hand * step).sum(), atol=1e-13)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log_loss_at_extreme_logits(dtype):
    X, y = np.ones((1, 1), dtype), np.zeros(1, dtype)
    for logit, loss, slope in ((0, np.log(2), 0.5), (1e4, 1e4, 1), (-1e4, 0, 0)):
        theta = np.array([0, logit], dtype)
        assert_allclose(jaxreg.cost(theta, X, y, 0, family="binomial"), loss, rtol=1e-6)
        for function in (jaxreg.gradient, jaxreg.hand_gradient):
            gradient = function(theta, X, y, 0, family="binomial")
            assert gradient.dtype == dtype
            assert_allclose(gradient, [slope, slope])


def test_a_row_of_weight_zero_may_overflow():
    (X, y), theta, weights = problem("poisson"), np.full(7, 0.1), np.r_[0, np.ones(499)]
    X[0] = 1e5
    for function in (jaxreg.cost, jaxreg.gradient, jaxreg.hand_gradient):
        expected = function(theta, X[1:], y[1:], 1, family="poisson")
        assert_allclose(function(theta, X, y, 1, family="poisson", weights=weights), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"theta": jnp.zeros(6)}, "intercept"),
        ({"y": np.zeros((500, 1))}, "theta must have shape"),
        ({"y": np.zeros(499)}, "y must have shape"),
        ({"weights": np.ones((500, 1))}, "weights must"),
        ({"offset": np.ones(1)}, "offset must"),
        ({"lam": np.ones(7)}, "sweep"),
        ({"penalty": jaxreg.L2(factor=np.ones(7))}, "none for the intercept"),
        ({"family": "logit"}, "binomial"),
    ],
)
def test_nothing_broadcasts(change, message):
    X, y = problem()
    with pytest.raises(ValueError, match=message):
        jaxreg.cost(**{"theta": np.zeros(7), "X": X, "y": y, "lam": 1.0, **change})


def test_bad_values_give_nan():
    X, y = problem()
    costs = jax.vmap(lambda lam: jaxreg.cost(np.zeros(7), X, y, lam))(jnp.array([1.0, -1.0]))
    assert np.isnan(costs).tolist() == [False, True]
    assert np.isnan(jaxreg.cost(np.zeros(7), X, y, 1, family="binomial"))


@pytest.mark.parametrize("name", ["poisson", "gamma", "tweedie", "binomial", "huber"])
def test_each_loss_has_its_published_value(name):
    (X, y), theta = problem(name), np.linspace(-0.5, 0.5, 7)
    eta = theta[0] + X @ theta[1:]
    if name == "huber":
        expected = special.huber(1.0, eta - y).mean()
    elif name == "binomial":
        expected = metrics.log_loss(y, special.expit(eta))
    else:
        power = {"poisson": 1, "gamma": 2, "tweedie": 1.5}[name]
        expected = metrics.mean_tweedie_deviance(y, np.exp(eta), power=power) / 2
    assert_allclose(jaxreg.cost(theta, X, y, 0, family=FAMILIES[name]), expected, rtol=1e-13)


def test_junk_is_ignored_only_in_rows_of_weight_zero():
    (X, y), theta, weights = problem(), np.full(7, 0.1), np.r_[0, np.ones(499)]
    X[0], y[0] = np.nan, np.inf
    expected = jaxreg.gradient(theta, X[1:], y[1:], 1)
    assert_allclose(jaxreg.gradient(theta, X, y, 1, weights=weights), expected)
    y[0] = 0
    assert np.isnan(jaxreg.cost(theta, X, y, 1, weights=weights[::-1]))


def test_an_offset_that_all_classes_share_is_refused():
    (X, y), options = problem("multinomial"), {"family": "multinomial", "offset": np.ones(500)}
    for call in (
        lambda: jaxreg.cost(np.zeros((7, 3)), X, y, 1, **options),
        lambda: jaxreg.predict(np.zeros((7, 3)), X, **options),
        lambda: jaxreg.fit(X, y, **options),
    ):
        with pytest.raises(ValueError, match=r"does nothing.*\(rows, 3\)"):
            call()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_log_loss_keeps_its_digits_at_every_eta(dtype):
    eta = np.linspace(-80, 80, 20_001).astype(dtype)
    with jax.enable_x64(True):
        found = jax.jit(Binomial().loss)(jnp.asarray(eta), jnp.zeros((), dtype))
    assert found.dtype == dtype
    assert_allclose(found, np.logaddexp(0, eta.astype(float)), rtol=8 * np.finfo(dtype).eps)
