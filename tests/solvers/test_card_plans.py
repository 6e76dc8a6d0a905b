"""Under a card's plan, work is batched as far as memory allows, and the answers stay the same."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxreg
from jaxreg.linalg import programs
from tests.reference import optimum, problem

pytestmark = pytest.mark.usefixtures("x64")
LOGISTIC = {"family": "binomial"}


@pytest.fixture
def card(monkeypatch):
    """Plan for a card of so many bytes. Programs are kept by shape, so none may cross over."""

    def of_size(size):
        monkeypatch.setattr(programs, "_platform", lambda: "gpu")
        monkeypatch.setattr(programs, "card_memory", lambda: size)

    jax.clear_caches()
    yield of_size
    jax.clear_caches()


def temporaries(function, *shapes):
    arguments = (jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def factors_a_batch(text, fits, size):
    return re.search(rf"(potrf|cholesky).*tensor<{fits}x(1x)*{size}x{size}xf64>", text)


def assert_lasso_optimum(theta, X, y, lam):
    errors = y - theta[0] - X @ theta[1:]
    pull = errors @ X / lam
    assert abs(errors.mean()) < 1e-6 and abs(pull).max() < 1 + 1e-4
    assert_allclose(pull[theta[1:] != 0], np.sign(theta[1:][theta[1:] != 0]), atol=1e-4)


def test_weights_need_no_copy_of_a_large_x(card):
    card(2**33)
    m, n = 2 * 10**6, 500

    def step(theta, X, y, w):
        return jaxreg.gradient_step(theta, X, y, 1.0, 0.1, weights=w, **LOGISTIC)

    assert temporaries(step, (n + 1, 2), (m, n), (m, 2), (m,)) < 4 * m * n / 2


def test_rows_read_in_blocks_give_the_textbook_values(card):
    card(2**18)
    X, y = problem("binomial", 503)
    w = np.random.default_rng(0).integers(3, size=len(y)).astype(float)
    theta = np.linspace(-1, 1, 7)
    design = np.c_[np.ones(len(y)), X]
    eta = design @ theta
    ridge = 2 * np.append(0, theta[1:])
    cost = (w @ (np.logaddexp(0, eta) - y * eta) + ridge @ theta / 2) / w.sum()
    gradient = (w * (expit(eta) - y) @ design + ridge) / w.sum()
    options = {"weights": w, **LOGISTIC}
    X[w == 0] = np.nan

    assert " scan[" in str(jax.make_jaxpr(partial(jaxreg.cost, **options))(theta, X, y, 2.0))
    assert_allclose(jaxreg.cost(theta, X, y, 2.0, **options), cost)
    assert_allclose(jaxreg.gradient(theta, X, y, 2.0, **options), gradient)
    assert_allclose(jaxreg.hand_gradient(theta, X, y, 2.0, **options), gradient)
    run = jaxreg.gradient_descent(X, y, 2.0, theta=theta, learning_rate=0.5, steps=1, **options)
    assert_allclose(run.theta, theta - 0.5 * gradient)
    batches = {"batch_size": 50, "key": jax.random.key(0), "steps": 20}
    run = jaxreg.gradient_descent(X, y, 2.0, theta=theta, **batches, **options)
    assert run.history[-1] < cost
    X[w.argmax(), 0] = np.nan
    assert np.isnan(jaxreg.cost(theta, X, y, 2.0, **options))


def test_lams_at_a_rate_take_turns_and_steps_are_taken_again_in_reverse(card):
    card(2**30)
    m, lams = 10**6, 200

    def theta(X, y, lam):
        return jaxreg.gradient_descent(X, y, lam, learning_rate=0.1, **LOGISTIC).theta

    one_eta = 4 * m
    assert temporaries(jax.vmap(theta, (None, None, 0)), (m, 5), (m,), (lams,)) < 50 * one_eta
    assert temporaries(jax.jacrev(theta, 2), (m, 5), (m,), ()) < 50 * one_eta


def test_the_targets_of_a_lasso_are_factored_together(card):
    card(2**33)
    X, _ = problem(m=100)
    Y = X[:, :5] + np.random.default_rng(1).normal(size=(100, 5))
    lasso = partial(jaxreg.solve, lam=20.0, penalty="l1")
    assert factors_a_batch(for_cuda(lasso, X, Y), 5, 7)
    fit = lasso(X, Y)
    assert fit.converged
    for theta, y in zip(np.asarray(fit.theta).T, Y.T, strict=True):
        assert_lasso_optimum(theta, X, y, 20.0)


def test_neighbouring_lams_of_a_wide_lasso_are_factored_together(card, monkeypatch):
    card(2**33)
    # The larger supports then outgrow their working sets, and share a batch with some that do not.
    monkeypatch.setattr("jaxreg.solvers.driver._MAX_SUPPORT_SHARE", 0.1)
    X, y = problem(m=30, n=200)
    lams = np.geomspace(20, 1, 24)
    lasso = partial(jaxreg.sweep, lams=lams, penalty="l1")
    assert factors_a_batch(for_cuda(lasso, X, y), 3, 128)
    fits = lasso(X, y)
    supports = np.count_nonzero(fits.theta, axis=1)
    assert fits.converged.all() and supports.min() < 0.1 * 128 < supports.max()
    for theta, lam in zip(np.asarray(fits.theta), lams, strict=True):
        assert_lasso_optimum(theta, X, y, lam)


def test_mapped_lams_share_their_passes_and_take_turns_at_the_hessian(card):
    card(2**28)
    X, y = problem("binomial", 6000, 70)
    lams = np.geomspace(1, 1000, 12)
    fits = jax.vmap(lambda X, lam: jaxreg.solve(X, y, lam, **LOGISTIC), (None, 0))
    lowered = jax.jit(fits).lower(X, lams)
    text = lowered.as_text()
    assert re.search(r"dot_general.*-> tensor<12x(1x)*6000xf64>", text)
    assert not re.search(r"tensor<12x(6000x71|71x6000)", text)
    found = lowered.compile()(X, lams)
    assert found.converged.all()
    for each in (0, 11):
        assert_allclose(found.theta[each], optimum(X, y, lams[each], "binomial"), atol=1e-6)


def test_a_ridge_under_vmap_reads_the_rows_in_one_basis_at_a_time(card):
    card(2**33)
    X, y = problem(m=300)
    text = for_cuda(jax.vmap(lambda lam: jaxreg.solve(X, y, lam)), np.ones(12))
    assert not re.search(r"tensor<12x(300x7|7x300)", text)
