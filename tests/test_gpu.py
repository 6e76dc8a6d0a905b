"""Each pure function under each transformation, and whole paths, on the device that is tested."""

from itertools import cycle, product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from bench import tables
from tests.forced_device import device
from tests.reference import FAMILIES, error, extras, optimum, problem

pytestmark = pytest.mark.gpu
LOGISTIC = {"family": "binomial"}
THETA = np.linspace(-0.3, 0.3, 7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("penalty", ["l2", "l1"])
@pytest.mark.parametrize("name", ["gaussian", "binomial", "poisson", "multinomial"])
def test_paths(name, penalty, dtype):
    (X, y), lams = problem(name), np.geomspace(30, 0.3, 40)
    options = {"family": FAMILIES[name], "penalty": penalty, "dtype": dtype, **extras(family=name)}
    path = jaxreg.fit_path(X, y, lams, device=device(), **options)
    assert "on the device" in path[0].summary()
    for i in (0, 19, 39):
        truth = optimum(X, y, lams[i], name, penalty == "l1", **extras(family=name))
        assert error(path[i].theta, truth, X) < (1e-3 if dtype == np.float32 else 1e-6)


def _slope(X, y, lam):
    errors = 1 / (1 + np.exp(-THETA[0] - X @ THETA[1:])) - y
    return np.r_[errors.sum(), errors @ X + lam * THETA[1:]] / len(y)


def _cost(X, y, lam):
    eta = THETA[0] + X @ THETA[1:]
    return ((np.logaddexp(0, eta) - y * eta).sum() + lam * THETA[1:] @ THETA[1:] / 2) / len(y)


def _logistic_optimum(X, y, lam):
    return optimum(X, y, lam, "binomial")


# Each as a function of X, y and lam, beside the same in NumPy.
PURE = {
    "cost": (lambda *a: jaxreg.cost(THETA, *a, **LOGISTIC), _cost),
    "gradient": (lambda *a: jaxreg.gradient(THETA, *a, **LOGISTIC), _slope),
    "hand_gradient": (lambda *a: jaxreg.hand_gradient(THETA, *a, **LOGISTIC), _slope),
    "predict": (
        lambda X, y, lam: jaxreg.predict(lam * THETA.copy(), X),
        lambda X, y, lam: lam * (THETA[0] + X @ THETA[1:]),
    ),
    "gradient_step": (
        lambda *a: jaxreg.gradient_step(THETA, *a, 0.5, **LOGISTIC),
        lambda *a: THETA - 0.5 * _slope(*a),
    ),
    "gradient_descent": (
        lambda *a: jaxreg.gradient_descent(*a, **LOGISTIC).theta,
        _logistic_optimum,
    ),
    "gradient_descent at a rate": (
        lambda *a: jaxreg.gradient_descent(*a, learning_rate=2.0, steps=200, **LOGISTIC).theta,
        _logistic_optimum,
    ),
    "normal_equation": (jaxreg.normal_equation, optimum),
    "solve": (lambda *a: jaxreg.solve(*a, **LOGISTIC).theta, _logistic_optimum),
    "sweep": (
        lambda X, y, lam: jaxreg.sweep(X, y, lam * jnp.arange(1, 20), penalty="l1").theta[0],
        lambda *a: optimum(*a, ratio=1),
    ),
}


def _pure_cases():
    """A short run on a card has each function once, with the transformations taking turns."""
    transforms = ["jit", "vmap", "grad"]
    always = {(name, each, "float32") for name, each in zip(PURE, cycle(transforms))}
    for case in product(PURE, transforms, ["float32", "float64"]):
        yield pytest.param(*case, marks=[pytest.mark.on_every_card] if case in always else [])


@pytest.mark.parametrize(("name", "transform", "dtype"), list(_pure_cases()))
def test_pure_functions(name, transform, dtype):
    """In float32 the tolerance is below what a card's rounded products would leave."""
    (function, truth), (X, y), lam, nudge = PURE[name], problem("binomial"), 8.0, 1e-3
    double = dtype == "float64"
    with jax.enable_x64(double):
        rows = jax.device_put((X, y), device())
        if transform == "jit":
            found, expected = jax.jit(function)(*rows, lam), truth(X, y, lam)
        elif transform == "vmap":
            found = jax.vmap(function, (None, None, 0))(*rows, np.array([lam, 2 * lam]))
            expected = [truth(X, y, lam), truth(X, y, 2 * lam)]
        else:
            placed = jax.device_put(lam, device())
            found = jax.grad(lambda lam: jnp.abs(function(*rows, lam)).sum())(placed)
            below, above = (np.abs(truth(X, y, lam + side)).sum() for side in (-nudge, nudge))
            expected = (above - below) / (2 * nudge)
    assert found.devices() == {device()}
    assert_allclose(
        found, expected, rtol=0, atol=(1e-6 if double else 1e-4) * np.abs(expected).max()
    )


def test_a_model_predicts_on_the_device():
    X, y = problem("binomial")
    model, placed = jaxreg.fit(X, y, **LOGISTIC), jax.device_put(X, device())
    traced = jax.jit(model.predict)(placed)
    assert traced.devices() == {device()}
    assert_allclose(traced, model.predict(X), atol=1e-6)
    assert_allclose(model.predict(placed), model.predict(np.asarray(placed)), atol=1e-14)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*edge of the grid")
@pytest.mark.parametrize("penalty", ["l1", "l2"])
@pytest.mark.parametrize("name", tables.MAIN | tables.OTHERS)
def test_real_tables_agree_with_the_host(name, penalty, public, monkeypatch):
    monkeypatch.setenv("JAXREG_DATA", str(public))
    X, y, family = tables.load(name)
    options = {"family": family, "penalty": penalty, "standardize": True}
    model, on_host = (jaxreg.fit_cv(X, y, device=d, **options) for d in (device(), "host"))
    assert "on the device" in model.summary() and model.lam == pytest.approx(on_host.lam)
    assert_allclose(model.cv.mean, on_host.cv.mean, rtol=1e-4)
    assert_allclose(model.predict(X), on_host.predict(X), rtol=1e-5, atol=1e-6)
