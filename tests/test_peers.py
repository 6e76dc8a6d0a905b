"""Each peer's model at the lam that docs/other-libraries.md converts to."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.reference import extras, problem

W = extras()["weights"]
# glmnet 5.0 with weights W, standardize = FALSE and thresh = 1e-22, at lam 20 and l1_ratio 0.5.
GLMNET = {
    "gaussian": [0.30539986, 0.78413353, -0.46558242, 0.34554606, 0.04917608, -0.07996379, 0],
    "binomial": [0.25633908, 0.61946716, -0.295215, 0.16005618, 0, 0.0305009, -0.05962903],
    "poisson": [0.2972895, 0.81726799, -0.55677556, 0.27629433, -0.0126762, -0.03228709, 0],
    "multinomial": [0.15941274, 0.58754209, -0.50611342, 0.14443448, 0, 0, 0],  # the first class
}


@pytest.mark.parametrize("name", GLMNET)
def test_glmnet(name):
    model = jaxreg.fit(*problem(name), 20, family=name, penalty=jaxreg.ElasticNet(0.5), weights=W)
    assert_allclose(model.theta.reshape(7, -1)[:, 0], GLMNET[name], atol=2e-8)


def test_scikit_learn():
    models, alpha = pytest.importorskip("sklearn.linear_model"), 20 / W.sum()
    newton = {"alpha": alpha, "tol": 1e-12, "solver": "newton-cholesky"}
    for name, options, peer in (
        (
            "gaussian",
            {"penalty": jaxreg.ElasticNet(0.3)},
            models.ElasticNet(alpha, l1_ratio=0.3, tol=1e-14),
        ),
        ("poisson", {"family": "poisson"}, models.PoissonRegressor(**newton)),
        ("gamma", {"family": "gamma"}, models.GammaRegressor(**newton)),
        ("tweedie", {"family": jaxreg.Tweedie(1.5)}, models.TweedieRegressor(power=1.5, **newton)),
    ):
        peer.fit(*problem(name), W)
        theta = jaxreg.fit(*problem(name), 20, weights=W, **options).theta
        assert_allclose(theta, np.r_[peer.intercept_, peer.coef_], atol=1e-8)
