"""A large model of many classes compiles a factorization only if a slope may be unpenalized."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy.special import softmax

import jaxreg

CLASSES, COLUMNS = 10, 104
FAMILY = jaxreg.Multinomial(CLASSES)
SIZE = CLASSES * (COLUMNS + 1)


def data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, COLUMNS))
    return X, (X[:, :CLASSES] + rng.gumbel(size=(300, CLASSES))).argmax(1)


@pytest.mark.parametrize(
    ("function", "lam", "factor", "factored"),
    [
        (jaxreg.solve, 1.0, 1, False),
        (jaxreg.gradient_descent, 1.0, 1, False),
        (jaxreg.solve, 0.0, 1, True),
        (jaxreg.solve, 1.0, np.arange(COLUMNS), True),
    ],
)
def test_only_a_free_slope_needs_the_square_matrix(function, lam, factor, factored):
    fit = partial(function, lam=lam, family=FAMILY, penalty=jaxreg.L2(factor=factor))
    assert (f"{SIZE},{SIZE}]" in str(jax.make_jaxpr(fit)(*data()))) == factored


def test_conjugate_gradients_alone_reach_the_optimum(x64):
    X, y = data()
    fit = jaxreg.solve(X, y, 0.01, family=FAMILY)
    theta = np.asarray(fit.theta)
    errors = softmax(theta[0] + X @ theta[1:], axis=1) - np.eye(CLASSES)[y]
    assert fit.converged
    np.testing.assert_allclose(-X.T @ errors / 0.01, theta[1:], atol=1e-5)
