"""The README's three uses on real tables, beside the textbook's formulas in NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

import jaxreg
from bench import tables
from tests.conditions import newton_error

pytestmark = pytest.mark.usefixtures("x64")
RATE = 0.05
STEPS = 200
LAM = 10.0
LAMS = np.geomspace(1000, 1, 100)
MEANS = {"gaussian": np.positive, "binomial": expit, "multinomial": lambda eta: softmax(eta, 1)}


@pytest.fixture(params=["digits", "ames", "adult"])
def table(request, monkeypatch):
    """Standardized X, y, and the name of the family."""
    if request.param != "digits":
        monkeypatch.setenv("JAXREG_DATA", str(request.getfixturevalue("public")))
    X, y, name = tables.load(request.param)
    return (X - X.mean(0)) / X.std(0), y, name


def family_of(name):
    return jaxreg.Multinomial(10) if name == "multinomial" else name


def gradient(theta, X, y, lam, name):
    targets = np.eye(10)[y] if name == "multinomial" else y
    errors = MEANS[name](theta[0] + X @ theta[1:]) - targets
    return np.concatenate([errors.sum(0)[None], X.T @ errors + lam * theta[1:]]) / len(y)


def descended(X, y, lam, name):
    theta = np.zeros((X.shape[1] + 1, 10) if name == "multinomial" else X.shape[1] + 1)
    for _ in range(STEPS):
        theta = theta - RATE * gradient(theta, X, y, lam, name)
    return theta


def train(X, y, lam, name):
    options = {"family": family_of(name), "learning_rate": RATE, "steps": STEPS}
    return jaxreg.gradient_descent(X, y, lam, **options)


def test_descent_under_jit_gives_the_iterates_of_a_numpy_loop(table):
    X, y, name = table
    run = jax.jit(train, static_argnums=3)(X, y, LAM, name)
    assert_allclose(run.theta, descended(X, y, LAM, name), atol=1e-10)
    assert (np.diff(run.history) < 0).all()


def test_a_gradient_by_hand_is_checked(table):
    X, y, name = table
    options = {"family": family_of(name)}
    right = jaxreg.check_gradient(lambda t: gradient(t, X, y, LAM, name), X, y, LAM, **options)
    wrong = jaxreg.check_gradient(lambda t: gradient(t, X, y, 0, name), X, y, LAM, **options)
    assert right.ok
    assert not wrong.ok


@pytest.mark.slow
def test_a_hundred_lams_by_vmap_and_by_sweep(table):
    X, y, name = table
    runs = jax.vmap(lambda lam: train(X, y, lam, name))(LAMS)
    swept = jaxreg.sweep(X, y, LAMS, family=family_of(name))
    assert swept.converged.all()
    for at in (0, 99):
        assert_allclose(runs.theta[at], descended(X, y, LAMS[at], name), atol=1e-10)
        assert newton_error(X, y, np.asarray(swept.theta[at]), LAMS[at], name) < 1e-6
