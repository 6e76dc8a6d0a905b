"""The same answers on a GPU."""

import jax
import numpy as np
import pytest
from scipy.sparse import csr_array

import jaxreg
from tests.reference import FAMILIES, error, extras, optimum, problem

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("penalty", ["l2", "l1"])
@pytest.mark.parametrize("name", ["gaussian", "binomial", "poisson", "multinomial"])
def test_paths(name, penalty, dtype):
    (X, y), lams = problem(name), np.geomspace(30, 0.3, 40)
    options = {"family": FAMILIES[name], "penalty": penalty, "dtype": dtype, **extras(family=name)}
    path = jaxreg.fit_path(X, y, lams, **options)
    for i in (0, 19, 39):
        truth = optimum(X, y, lams[i], name, penalty == "l1", **extras(family=name))
        assert error(path[i].theta, truth, X) < (1e-3 if dtype == np.float32 else 1e-6)


def test_pure_functions_stay_on_the_device_and_keep_float32s_digits():
    X, y = problem()
    rows, truth = jax.device_put((X, y)), optimum(X, y, 2)
    for theta in (
        jaxreg.normal_equation(*rows, 2),
        jaxreg.gradient_descent(*rows, 2).theta,
        jax.jit(jaxreg.solve)(*rows, 2).theta,
    ):
        assert theta.devices() == {jax.devices()[0]}
        assert error(theta, truth, X) < 2e-5


@pytest.mark.parametrize("kind", [np.asarray, csr_array])
def test_wide_cross_validation(kind):
    X, y = problem(m=100, n=300)
    model = jaxreg.fit_cv(kind(X), y, [2, 20, 1e9], penalty="l1")
    assert error(model.theta, optimum(X, y, model.lam, ratio=1), X) < 1e-6
