import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Status
from tests.reference import FAMILIES, error, extras, optimum, problem

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_descent_is_repeated_steps(family):
    X, y = problem(family)
    options = {"family": family, "penalty": jaxreg.ElasticNet(0.5, upper=0.1), **extras()}
    run = jaxreg.gradient_descent(X, y, 20.0, learning_rate=0.1, steps=30, **options)
    theta, history = np.zeros(7), []
    for _ in range(30):
        theta = jaxreg.gradient_step(theta, X, y, 20.0, 0.1, **options)
        history.append(jaxreg.cost(theta, X, y, 20.0, **options))
    assert_allclose(run.theta, theta, atol=1e-13)
    assert_allclose(run.history, history, rtol=1e-12)
    assert run.status == Status.MAX_STEPS


@pytest.mark.parametrize("name", ["gaussian", "binomial", "poisson", "multinomial"])
def test_the_automatic_rate_reaches_the_optimum(name):
    X, y = problem(name)
    run = jaxreg.gradient_descent(X, y, 15.0, family=FAMILIES[name], penalty="l1")
    truth = optimum(X, y, 15.0, name, ratio=1)
    assert run.status == Status.CONVERGED
    assert error(run.theta, truth, X) < 1e-6
    assert ((run.theta == 0) == (truth == 0)).all()


@pytest.mark.parametrize("optimizer", [optax.adam(0.02), optax.lbfgs()], ids=["adam", "lbfgs"])
def test_optax_optimizers(optimizer):
    X, y = problem("binomial")
    run = jaxreg.gradient_descent(X, y, 2.0, family="binomial", optimizer=optimizer, steps=500)
    assert error(run.theta, optimum(X, y, 2.0, "binomial"), X) < 1e-6


def test_minibatches_follow_their_key():
    X, y = problem()
    first, again, other = (
        jaxreg.gradient_descent(
            X, y, 2.0, learning_rate=0.01, batch_size=50, key=jax.random.key(seed)
        ).theta
        for seed in (0, 0, 1)
    )
    assert (first == again).all() and (first != other).any()
    assert error(first, optimum(X, y, 2.0), X) < 0.02
    with pytest.raises(ValueError, match="key"):
        jaxreg.gradient_descent(X, y, 2.0, batch_size=50)


def test_each_lane_has_its_own_status():
    X, y = problem()
    run = jax.vmap(lambda lam, rate: jaxreg.gradient_descent(X, y, lam, learning_rate=rate))(
        np.array([1.0, 1.0, -1.0, 1.0]), np.array([0.1, 3.0, 0.1, 1e-6])
    )
    expected = [Status.CONVERGED, Status.DIVERGED, Status.INVALID_INPUT, Status.MAX_STEPS]
    assert run.status.tolist() == expected


def test_the_history_of_an_exact_fit_keeps_its_digits():
    X, _ = problem()
    y = 100 + X @ np.arange(6.0)
    run = jaxreg.gradient_descent(X, y, 0.0, learning_rate=0.1, steps=200)
    assert 0 < run.history[-1] < 1e-10
    assert_allclose(run.history[-1], jaxreg.cost(run.theta, X, y, 0.0), rtol=1e-4)


@pytest.mark.parametrize(("dtype", "gap"), [(np.float32, 3e-3), (np.float64, 1e-4)])
def test_a_flat_valley_is_not_convergence(dtype, gap):
    X = np.random.default_rng(0).normal(size=(200, 2))
    X = np.c_[X[:, 0], X[:, 0] + gap * X[:, 1]].astype(dtype)
    run = jaxreg.gradient_descent(X, X[:, 1], 0.0)
    assert abs(run.theta[2] - 1) > 0.4 and run.status == Status.MAX_STEPS
    assert jaxreg.gradient_descent(X[:, [0, 0]], X[:, 1], 0.0).status == Status.CONVERGED
