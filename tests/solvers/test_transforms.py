import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
import jaxreg.newton.problem
from tests.reference import optimum, problem

THETA = np.full(7, 0.1, np.float32)
LOGISTIC = {"family": "binomial"}
PURE = {
    "cost": partial(jaxreg.cost, THETA, **LOGISTIC),
    "gradient": partial(jaxreg.gradient, THETA, **LOGISTIC),
    "hand_gradient": partial(jaxreg.hand_gradient, THETA, **LOGISTIC),
    "predict": lambda X, y, lam, weights: jaxreg.predict(lam * THETA, X, offset=y + weights),
    "gradient_step": partial(jaxreg.gradient_step, THETA, learning_rate=0.1, **LOGISTIC),
    "gradient_descent": lambda *a, **k: jaxreg.gradient_descent(*a, **k, steps=20).theta,
    "normal_equation": jaxreg.normal_equation,
    "solve": lambda *a, **k: jaxreg.solve(*a, **k, **LOGISTIC).theta,
    "sweep": lambda X, y, lam, **k: jaxreg.sweep(X, y, lam * jnp.arange(1, 20), penalty="l1", **k)[
        0
    ],
}


@pytest.mark.parametrize("name", PURE)
def test_vmap_over_y_lam_and_weights(name):
    X, y = problem("binomial")
    batch = np.array([y, 1 - y]), np.array([1.0, 4.0]), np.random.default_rng(0).random((2, 500))

    def function(y, lam, weights):
        return PURE[name](X, y, lam, weights=weights)

    together = jax.jit(jax.vmap(function))(*batch)
    assert together.dtype == np.float32 and not jax.config.jax_enable_x64
    assert_allclose(together, [function(*each) for each in zip(*batch, strict=True)], atol=2e-4)


@pytest.mark.parametrize("name", PURE)
def test_cuda_programs_have_no_callback_and_no_rounded_product(name):
    traced = jax.jit(PURE[name]).trace(*problem("binomial"), 1.0, weights=np.ones(500))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and all("HIGHEST, HIGHEST" in product for product in products)
    assert "callback" not in text


@pytest.mark.usefixtures("x64")
def test_every_order_of_jit_vmap_and_grad():
    (X, y), lams, jit, vmap, grad = problem(), np.array([1.0, 50.0]), jax.jit, jax.vmap, jax.grad

    def slope(lam):
        return jaxreg.solve(X, y, lam).theta[1]

    expected = [(optimum(X, y, a + 1e-2) - optimum(X, y, a - 1e-2))[1] / 2e-2 for a in lams]
    for function in (
        jit(vmap(grad(slope))),
        vmap(jit(grad(slope))),
        vmap(grad(jit(slope))),
        grad(lambda lams: jit(vmap(slope))(lams).sum()),
    ):
        assert_allclose(function(lams), expected, rtol=1e-5)


def test_new_lams_and_folds_compile_nothing(caplog):
    X, y = problem("binomial")

    def work(lam, seed):
        jaxreg.cost(THETA, X, y, lam)
        jaxreg.gradient_descent(X, y, lam, steps=20)
        jaxreg.solve(X, y, lam, **LOGISTIC)
        jaxreg.fit_cv(X, y, [0, lam, 1e9], seed=seed, cv=4 + seed, **LOGISTIC)

    with jax.log_compiles():
        work(1.0, 0), work(1, 0)
        assert "Compiling" in caplog.text
        caplog.clear()
        work(2.0, 1), work(3, 1), work(np.float64(4), 2)
    assert "Compiling" not in caplog.text


def test_a_captured_array_is_not_rounded_for_fit():
    X, y = problem()
    jax.jit(lambda theta: (X @ theta).sum())(jnp.ones(6))
    assert_allclose(
        jaxreg.fit(X, y, 1, family=jaxreg.Huber(1.0)).theta, optimum(X, y, 1, "huber"), atol=1e-9
    )
    with pytest.raises(TypeError, match="solve"):
        jax.jit(lambda lam: jaxreg.fit(X, y, lam))(1.0)


@pytest.mark.parametrize("penalty", ["l2", "l1", pytest.param("group", marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", [(2000, 700), (30, 400)])
def test_float32_stays_so_where_float64_is_allowed(shape, penalty, x64):
    def cost(X, y):
        lams = np.float32([3, 1])
        return jaxreg.sweep(X, y, lams, family="binomial", penalty=penalty).theta.sum()

    data = (jax.ShapeDtypeStruct(each, "float32") for each in (shape, shape[:1]))
    assert jax.eval_shape(jax.grad(cost), *data).dtype == np.float32


def test_an_iteration_measures_its_error_scale_once(monkeypatch):
    original = jaxreg.newton.problem.error_scale
    calls = []

    def counted(*arguments):
        calls.append(arguments)
        return original(*arguments)

    monkeypatch.setattr(jaxreg.newton.problem, "error_scale", counted)
    X, y = problem("binomial", m=37)  # No other test has traced this shape.
    jax.eval_shape(lambda: jaxreg.solve(X, y, 1.0, family="binomial"))
    assert len(calls) == 1
