from functools import partial

import jax
import numpy as np
import optax
import pytest
from jax.extend.core import jaxprs_in_params
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Status
from tests.reference import error, extras, optimum, problem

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


@pytest.mark.parametrize("optimizer", [optax.adam(0.02), optax.lbfgs()], ids=["adam", "lbfgs"])
@pytest.mark.parametrize("same", [{}, {"ratio": 0.7, "upper": 0.5}], ids=["l2", "net"])
def test_optax_optimizers(optimizer, same):
    (X, y), penalty = problem("binomial"), jaxreg.ElasticNet(0.7, upper=0.5) if same else "l2"
    run = jaxreg.gradient_descent(
        X, y, 9.0, family="binomial", penalty=penalty, optimizer=optimizer, steps=500
    )
    assert error(run.theta, optimum(X, y, 9.0, "binomial", **same), X) < 1e-6


def test_descent_under_bounds_reaches_the_optimum():
    X, y = problem()
    run = jaxreg.gradient_descent(X, y, 20.0, penalty=jaxreg.L1(lower=-0.3, upper=0.5))
    assert_allclose(run.theta, optimum(X, y, 20.0, ratio=1, lower=-0.3, upper=0.5), atol=1e-9)


def test_minibatches_with_no_rate_do_not_depend_on_the_columns_units():
    X, y = problem()
    raw = (X + np.arange(6) * 30) * np.logspace(-2, 3, 6)
    run = jaxreg.gradient_descent(raw, y, 0.01, batch_size=50, key=jax.random.key(0))
    assert run.history[-1] < 1.03 * jaxreg.cost(optimum(raw, y, 0.01), raw, y, 0.01)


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


def test_each_fit_has_its_own_status():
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
    run = jaxreg.gradient_descent(X, X[:, 1], 0.0, learning_rate=0.4)
    assert abs(run.theta[2] - 1) > 0.4 and run.status == Status.MAX_STEPS
    for rate in (0.4, None):
        run = jaxreg.gradient_descent(X[:, [0, 0]], X[:, 1], 0.0, learning_rate=rate)
        assert run.status == Status.CONVERGED


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_with_no_history_a_minibatch_step_reads_only_its_rows(family):
    X, y = problem(family)
    run = partial(
        jaxreg.gradient_descent, X, y, 2.0, family=family, batch_size=50, key=jax.random.key(0)
    )
    quiet, recorded = run(history=False), run()
    assert quiet.history.size == 0
    assert_allclose(quiet.theta, recorded.theta, atol=1e-12)
    assert error(quiet.theta, optimum(X, y, 2.0, family), X) < 0.1

    def products(jaxpr, in_loop=False):
        for equation in jaxpr.eqns:
            if in_loop and equation.primitive.name == "dot_general":
                yield from (size for operand in equation.invars for size in operand.aval.shape)
            for inner in jaxprs_in_params(equation.params):
                yield from products(inner, in_loop or equation.params.get("length") == 1000)

    assert max(products(jax.make_jaxpr(partial(run, history=False))().jaxpr)) == 50


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam,
        optax.lookahead(optax.sgd(0.1), 5, 0.5),
        optax.contrib.dpsgd(0.1, 1.0, 1.0, 0),
        optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1), opaque_mode=True),
    ],
)
def test_an_optimizer_that_cannot_be_served_is_refused(optimizer):
    with pytest.raises(TypeError, match=r"cannot serve|like optax\.adam"):
        jaxreg.gradient_descent(*problem(), 2.0, optimizer=optimizer)


def _with_adam(rate, lam=1.0, **options):
    return jaxreg.gradient_descent(*problem(), lam, steps=5, optimizer=optax.adam(rate), **options)


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(_with_adam, marks=pytest.mark.slow),
        lambda lam: _with_adam(0.1, lam, intercept=False),
        lambda lam: jaxreg.gradient_descent(*problem(), 500 * lam, steps=3),
    ],
    ids=["an optimizer's rate", "a held intercept", "no rate"],
)
def test_unfinished_descent_maps_and_differentiates(run, x64):
    def f(value):
        return run(value).theta[1]

    below, above = jax.vmap(f)(0.1 + np.array([-1e-4, 1e-4]))
    assert_allclose(jax.grad(f)(0.1), (above - below) / 2e-4, rtol=1e-4)


def test_theta_alone_compiles_no_status():
    X, y = problem("binomial")
    run = partial(jaxreg.gradient_descent, lam=1.0, learning_rate=0.1, family="binomial")
    text = jax.jit(lambda X, y: run(X, y).theta).lower(X, y).compile().as_text()
    assert text.count(" while(") == 1  # The conjugate gradients of the status would be a second.


def test_junk_is_invalid_though_no_step_reads_it():
    X, y = problem()
    for junk in (np.nan, np.inf, 1e200):
        for data in ((np.where(X[3, 2] == X, junk, X), y), (X, np.where(y == y[3], junk, y))):
            run = jaxreg.gradient_descent(*data, 1.0, learning_rate=0.1, steps=0)
            assert run.status == Status.INVALID_INPUT and np.isnan(run.theta).all()
