import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Status
from jaxreg.linalg import dense
from tests.reference import FAMILIES, error, extras, optimum, problem

pytestmark = pytest.mark.usefixtures("x64")
FACTOR = np.array([0, 1, 2, 1, 1, 0.5])


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "same", [{}, {"ratio": 0.7, "lower": -0.3, "upper": 0.5}], ids=["l2", "net"]
)
def test_every_family_reaches_the_optimum(name, same):
    (X, y), family = problem(name), FAMILIES[name]
    # Bounds on an unpenalized column would let all classes shift together.
    factor = FACTOR + 0.1 * (name == "multinomial")
    net = jaxreg.ElasticNet(0.7, factor=factor, lower=-0.3, upper=0.5)
    penalty = net if same else jaxreg.L2(factor=factor)
    options = {"family": family, "penalty": penalty, **extras(family=name)}
    solution = jaxreg.solve(X, y, 20.0, **options)
    truth = optimum(X, y, 20.0, name, factor=factor, **same, **extras(family=name))
    assert solution.converged and solution.residual < 1e-6
    assert_allclose(solution.theta, truth, atol=1e-7)
    assert ((solution.theta == 0) == (truth == 0)).all()
    assert_allclose(solution.cost, jaxreg.cost(solution.theta, X, y, 20.0, **options))


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_sweep_keeps_the_order_of_lams(family, penalty):
    X, y = problem(family)
    lams = np.random.default_rng(0).permutation(np.r_[0, 3, 3, np.geomspace(1e-2, 50, 997)])
    path = jaxreg.sweep(X, y, lams, family=family, penalty=penalty)
    assert path.converged.all()
    for i in [lams.argmin(), *range(0, 1000, 97)]:
        assert error(path.theta[i], optimum(X, y, lams[i], family, penalty == "l1"), X) < 1e-6


def test_each_target_is_its_own_fit():
    X, y = problem("binomial")
    targets = np.c_[y, 1 - y, y[::-1]]
    theta = jaxreg.solve(X, targets, 2.0, family="binomial", penalty="l1").theta
    assert_allclose(theta.T, [optimum(X, t, 2.0, "binomial", 1) for t in targets.T], atol=1e-7)


def test_a_family_of_your_own():
    X, y = problem("poisson")
    own = jaxreg.Family(lambda eta, y: jnp.exp(eta) - y * eta, mean=jnp.exp)
    theta = jaxreg.solve(X, y, 30.0, family=own, penalty="l1").theta
    assert_allclose(theta, optimum(X, y, 30.0, "poisson", 1), atol=1e-7)
    assert_allclose(jaxreg.predict(theta, X, family=own), np.exp(theta[0] + X @ theta[1:]))


def test_statuses():
    X, y = problem("binomial")
    assert jaxreg.solve(X, y, 1.0, family="binomial", max_steps=1).status == Status.MAX_STEPS
    assert jaxreg.solve(X, 1.0 * (X[:, 0] > 0), 0, family="binomial").status == Status.ILL_POSED
    assert jaxreg.solve(X, y + 1, 1.0, family="binomial").status == Status.INVALID_INPUT
    assert jaxreg.sweep(X, y, np.array([1, -1, np.nan])).status.tolist() == [0, 4, 4]
    X[3, 2] = np.nan
    assert jaxreg.solve(X, y, 1.0, family="binomial").status == Status.INVALID_INPUT


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_float32(family, penalty):
    X, y = (a.astype(np.float32) for a in problem(family))
    solution = jaxreg.solve(X, y, 5.0, family=family, penalty=penalty)
    assert solution.theta.dtype == np.float32 and solution.converged
    truth = optimum(X.astype(float), y.astype(float), 5.0, family, penalty == "l1")
    assert error(solution.theta, truth, X) < 1e-4


def test_float32_is_right_or_says_so():
    x = np.random.default_rng(0).uniform(0, 1, 500)
    X, y = np.float32(x[:, None] ** np.arange(1, 9)), np.float32(np.sin(6 * x))
    centred = X.astype(float) - X.mean(0, float)
    for lam in (1e-2, 1e-6, 1e-10):
        stacked = np.r_[centred, lam**0.5 * np.eye(8)]
        truth = np.r_[0, np.linalg.lstsq(stacked, np.r_[y - y.mean(dtype=float), np.zeros(8)])[0]]
        solution = jaxreg.solve(X, y, lam)
        assert solution.converged or lam < 1e-2
        assert not solution.converged or error(solution.theta, truth, X) < 3e-3


@pytest.mark.parametrize("shape", [(500, 6), (20, 70)])
def test_normal_equation_on_unscaled_columns(shape):
    X, y = problem("gaussian", *shape)
    X, w = X * np.geomspace(1e-2, 1e4, shape[1]) + 1e3, extras(shape[0])["weights"]
    root = np.sqrt(w)[:, None]
    data = root * (np.c_[X, y] - np.average(np.c_[X, y], 0, w))
    stacked = np.r_[data, 2**0.5 * np.eye(shape[1], shape[1] + 1)]
    truth = np.r_[0, np.linalg.lstsq(stacked[:, :-1], stacked[:, -1])[0]]
    theta = jaxreg.normal_equation(X, y, 2.0, weights=w)
    assert error(theta, truth, X) < 1e-8
    assert error(jaxreg.solve(X, y, 2.0, weights=w).theta, truth, X) < 1e-8
    shifted = jaxreg.normal_equation(X, y + 10, 2.0, weights=w)
    assert_allclose(shifted - theta, 10 * np.eye(len(theta))[0], atol=1e-8)


def test_no_intercept():
    X, y = problem()
    truth = np.r_[0, np.linalg.solve((X + 1).T @ (X + 1) + 2 * np.eye(6), (X + 1).T @ y)]
    assert_allclose(jaxreg.solve(X + 1, y, 2.0, intercept=False).theta, truth, atol=1e-12)
    assert_allclose(jaxreg.fit(X + 1, y, 2.0, intercept=False).theta, truth, atol=1e-12)
    assert_allclose(jaxreg.gradient_descent(X + 1, y, 2.0, intercept=False).theta, truth, atol=1e-9)


@pytest.mark.parametrize(("penalty", "m", "n"), [("l2", 500, 6), ("l1", 500, 6), ("l2", 20, 70)])
def test_a_warm_start_saves_steps_and_a_wild_one_does_no_harm(penalty, m, n):
    X, y = problem("binomial", m, n)
    truth = optimum(X, y, 2.0, "binomial", penalty == "l1")
    warm, *wild = (
        jaxreg.solve(X, y, 2.0, theta=theta, family="binomial", penalty=penalty)
        for theta in (truth, np.full(n + 1, 1e200), np.full(n + 1, np.nan))
    )
    assert warm.steps == 1 < wild[0].steps
    for solution in (warm, *wild):
        assert solution.converged and error(solution.theta, truth, X) < 1e-6


def test_a_warm_start_far_along_a_ray_is_still_separable():
    X, y = problem("binomial")
    X[:, 5], theta = (y == 0) & (np.arange(500) < 100), np.zeros(7)
    for _ in range(30):
        theta, *_, status = jaxreg.solve(X, y, 0.0, theta=theta, family="binomial")
        assert status == Status.ILL_POSED


@pytest.mark.parametrize(("family", "penalty"), [("gaussian", "l2"), ("binomial", "l1")])
def test_a_lam_for_each_target(family, penalty):
    (X, y), lam = problem("binomial"), np.array([0.0, 30, 3])
    Y, options = np.c_[y, 1 - y, y[::-1]], {"family": family, "penalty": penalty}
    truth = np.array(
        [optimum(X, t, a, family, penalty == "l1") for t, a in zip(Y.T, lam, strict=True)]
    ).T
    assert_allclose(jaxreg.solve(X, Y, lam, **options).theta, truth, atol=1e-7)
    assert_allclose(jaxreg.gradient_descent(X, Y, lam, **options).theta, truth, atol=1e-7)
    each = [jaxreg.cost(truth[:, k], X, Y[:, k], lam[k], **options) for k in range(3)]
    assert_allclose(jaxreg.cost(truth, X, Y, lam, **options), sum(each))
    if family == "gaussian":
        assert_allclose(jaxreg.normal_equation(X, Y, lam), truth, atol=1e-9)
        assert_allclose(jaxreg.sweep(X, Y, np.array([lam + 1, lam])).theta[1], truth, atol=1e-9)
    with pytest.raises(ValueError, match="each of the 3 targets"):
        jaxreg.solve(X, Y, lam[:2])


def test_a_lasso_factors_half_of_its_columns_while_its_support_fits(monkeypatch):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(400, 221)), rng.normal(size=400)
    lams = np.array([40.0, 25.0, 2.0])
    factored = []
    cholesky = dense.cholesky

    def counted(stack):
        if isinstance(stack, jax.Array):
            jax.debug.callback(lambda: factored.append(stack.shape[-1]))
        return cholesky(stack)

    monkeypatch.setattr(dense, "cholesky", counted)
    found = jaxreg.sweep(X, y, lams, penalty="l1")
    assert_allclose(found.theta, jaxreg.fit_path(X, y, lams, penalty="l1").theta, atol=1e-4)
    assert np.count_nonzero(found.theta[1]) < 111 < np.count_nonzero(found.theta[2])
    assert set(factored) == {111, 222}
