"""The group lasso, quadratic, concave and user-written penalties."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.linear_model import MultiTaskLasso

import jaxreg
from jaxreg import MCP, SCAD, GroupLasso, Penalty, Quadratic, fit, fit_cv, fit_path
from tests.reference import FAMILIES, _loss, extras, optimum, problem

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.filterwarnings("ignore:.*edge of the")]
GROUPS = np.array([0, 1, 1, 2, 2, 2])
ROUGHNESS = np.diff(np.eye(6), 2, axis=0).T @ np.diff(np.eye(6), 2, axis=0)
OWN_LASSO = Penalty(lambda b: abs(b).sum(), lambda b, step: b - b.clip(-step, step))
OWN_RIDGE = Penalty(lambda b: b @ b / 2)


def loss_gradient(name, X, y, theta, weights=None, offset=0):
    """That of the summed loss, with a column for each class."""
    X1, theta = np.c_[np.ones(len(y)), X], np.asarray(theta).reshape(X.shape[1] + 1, -1)
    y = np.eye(3)[y.astype(int)] if name == "multinomial" else y.reshape(len(y), -1)
    eta = X1 @ theta + np.reshape(offset, (len(offset) if np.ndim(offset) else 1, -1))
    return X1.T @ (_loss(name, eta, y)[1] * (1 if weights is None else weights[:, None]))


def group_breach(gradient, b, lam, groups, ratio, joint):
    """How far the optimality conditions are from holding, as a share of lam."""
    worst, b = abs(gradient[0]).max(), np.reshape(b, gradient[1:].shape)
    for label in np.unique(groups):
        rows = groups == label
        cut, parts = lam * (1 - ratio) * rows.sum() ** 0.5, 1 if joint else b.shape[1]
        for g, x in zip(*(np.hsplit(a[rows], parts) for a in (gradient[1:], b)), strict=True):
            g = g + (cut * x / np.linalg.norm(x) if x.any() else 0) + lam * ratio * np.sign(x)
            left = np.maximum(abs(g) - lam * ratio * (x == 0), 0)
            worst = max(worst, np.linalg.norm(left) - cut * (not x.any()))
    return worst / lam


@pytest.mark.parametrize(("ratio", "joint"), [(0, False), (0.3, False), (0, True), (0.3, True)])
@pytest.mark.parametrize("name", ["gaussian", "binomial", "poisson", "huber", "multinomial"])
def test_group_lasso_paths_are_optimal(name, ratio, joint):
    (X, y), given = problem(name), extras(family=name)
    X, penalty = X * np.geomspace(0.1, 10, 6) + 3, GroupLasso(GROUPS, l1_ratio=ratio, joint=joint)
    path = fit_path(X, y, family=FAMILIES[name], penalty=penalty, **given)
    assert not path.coef[0].any() and path.coef[1].any()
    for i in (1, 20, 60):
        gradient = loss_gradient(name, X, y, path.theta[i], **given)
        assert group_breach(gradient, path.coef[i], path.lams[i], GROUPS, ratio, joint) < 1e-4


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("seed", range(2))
def test_a_wide_group_lasso(seed, kind):
    (X, y), groups = (
        problem("binomial", 60, 400, seed),
        np.random.default_rng(seed).integers(90, size=400),
    )
    path = fit_path(kind(X), y, family="binomial", penalty=GroupLasso(groups), standardize=True)
    for i in (10, 50, 99):
        gradient = loss_gradient("binomial", X, y, path.theta[i]) / np.r_[1, X.std(0)][:, None]
        assert (
            group_breach(gradient, path.coef[i] * X.std(0), path.lams[i], groups, 0, False) < 1e-4
        )


@pytest.mark.parametrize("n", [6, pytest.param(200, marks=pytest.mark.slow)])
def test_joined_targets_equal_the_multitask_lasso(n):
    X, y = problem(m=150, n=n)
    y, penalty = np.c_[y, X[:, 1] - y[::-1], 3 * X[:, 0]], GroupLasso(joint=True)
    peer = MultiTaskLasso(30 / 150, tol=1e-14, max_iter=10**5).fit(X, y)
    for theta in (
        fit(X, y, 30, penalty=penalty).theta,
        jaxreg.solve(X, y, 30, penalty=penalty).theta,
    ):
        assert_allclose(theta, np.r_[[peer.intercept_], peer.coef_.T], atol=1e-6)


def test_a_frames_column_is_a_group():
    (X, y), level = problem(), np.arange(500) % 3
    frame = pd.DataFrame({"z": X[:, 0], "kind": np.array([*"abc"])[level], "a": X[:, 1]})
    plain, y = np.c_[X[:, 0], np.eye(3)[level], X[:, 1]], y + level
    for penalty, same in (
        (GroupLasso(factor={"z": 0}), GroupLasso([0, 1, 1, 1, 2], factor=[0, 1, 1])),
        (GroupLasso(factor=[3, 1, 2]), GroupLasso([0, 1, 1, 1, 2], factor=[3, 1, 2])),
        (GroupLasso([7, 5, 7]), GroupLasso([7, 5, 5, 5, 7])),
        (GroupLasso({"z": "g", "a": "g"}), GroupLasso([7, 5, 5, 5, 7])),
    ):
        assert_allclose(
            fit(frame, y, 40, penalty=penalty, standardize=False).theta,
            fit(plain, y, 40, penalty=same).theta,
        )


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_a_quadratic_penalty_has_its_closed_form(kind):
    (X, y), w = problem(), extras()["weights"]
    X[:, 3] = 2  # the penalty alone decides this column's coefficient
    X1, P = np.c_[np.ones(500), X], np.pad(ROUGHNESS, (1, 0))
    penalty = Quadratic(kind(ROUGHNESS))
    path = fit_path(kind(X), y, penalty=penalty, weights=w)
    for i in (0, 50, 99):
        exact = np.linalg.solve(X1.T * w @ X1 + path.lams[i] * P, X1.T * w @ y)
        assert_allclose(path.theta[i], exact, atol=1e-6)
    assert_allclose(
        jaxreg.solve(X, y, path.lams[99], penalty=penalty, weights=w).theta, exact, atol=1e-6
    )
    leverage = np.diag(X1 @ np.linalg.solve(X1.T @ X1 + 9 * P, X1.T))
    model = fit_cv(X, y, [9], penalty=penalty, cv="loo")
    assert_allclose(model.cv.mean, np.mean(((y - model.predict(X)) / (1 - leverage)) ** 2))


def test_a_direction_that_nothing_decides_is_reported():
    X, y = problem()
    with pytest.warns(jaxreg.ConvergenceWarning, match="not unique"):
        fit(X[:, [0, 0]], y, penalty=Quadratic(np.ones((2, 2))))


def concave_slope(penalty, size, alpha):
    if isinstance(penalty, MCP):
        return np.maximum(alpha - size / penalty.gamma, 0)
    return np.clip((penalty.gamma * alpha - size) / (penalty.gamma - 1), 0, alpha)


@pytest.mark.parametrize("penalty", [MCP(), SCAD()], ids=repr)
@pytest.mark.parametrize(("name", "n"), [("gaussian", 6), ("gaussian", 600), ("binomial", 20)])
def test_concave_paths_are_stationary(name, n, penalty):
    X, y = problem(name, 300, n)
    w = extras(300)["weights"]
    path = fit_path(X, y, family=name, penalty=penalty, weights=w)
    assert not path.coef[0].any() and path.coef[1].any()
    for i in (5, 30, 60, 99):
        b, alpha = path.coef[i], path.lams[i] / w.sum()
        gradient = loss_gradient(name, X, y, path.theta[i], w)[1:, 0] / w.sum()
        slope = concave_slope(penalty, abs(b), alpha)
        assert (abs(gradient + slope * np.sign(b)) <= alpha * (1e-4 + (b == 0))).all()
    assert_allclose(
        fit(X, y, path.lams[30], family=name, penalty=penalty, weights=w).theta,
        path.theta[30],
        atol=1e-5,
    )


def test_mcp_thresholds_firmly_on_orthogonal_columns():
    X = np.linalg.qr(np.c_[np.ones(500), problem()[0]])[0][:, 1:] * 500**0.5
    coef = fit(X, X @ [4, 2, -1.5, 0.9, 0, 0], 500, penalty=MCP(3)).coef
    assert_allclose(coef, [4, 1.5, -0.75, 0, 0, 0], atol=1e-9)


@pytest.mark.parametrize(
    ("penalty", "ratio"), [(OWN_RIDGE, 0), (OWN_LASSO, 1)], ids=["ridge", "lasso"]
)
@pytest.mark.parametrize("name", ["gaussian", "binomial"])
def test_your_own_penalty_equals_the_built_in(name, penalty, ratio):
    X, y = problem(name)
    X = X * np.geomspace(0.1, 10, 6)
    path = fit_path(X, y, family=name, penalty=penalty)
    for i in (10, 50):
        assert_allclose(path.theta[i], optimum(X, y, path.lams[i], name, ratio), atol=1e-5)
    if ratio:
        assert_allclose(path.lams, fit_path(X, y, family=name, penalty="l1").lams, rtol=1e-6)


CASES = {
    "group": (lambda a: GroupLasso(GROUPS, l1_ratio=a), "binomial"),
    "joint": (lambda a: GroupLasso(GROUPS, factor=1 + a, joint=True), "multinomial"),
    "quadratic": (lambda a: Quadratic(a * ROUGHNESS), "poisson"),
    "mcp": (lambda a: MCP(40 * a), "gaussian"),
    "own": (lambda a: Penalty(lambda b: jnp.sqrt(a + b**2).sum()), "gaussian"),
    "prox": (
        lambda a: Penalty(lambda b: a * abs(b).sum(), lambda b, t: b - b.clip(-a * t, a * t)),
        "binomial",
    ),
}
CASE_NAMES = [
    pytest.param(name, marks=pytest.mark.slow) if name == "joint" else name for name in CASES
]


@pytest.mark.parametrize(
    "case",
    [name if name == "group" else pytest.param(name, marks=pytest.mark.slow) for name in CASES],
)
def test_the_pure_functions_agree_with_the_fit(case):
    make, name = CASES[case]
    (X, y), w = problem(name), extras()["weights"]
    options = {"family": FAMILIES[name], "penalty": make(0.3), "weights": w}
    theta = fit(X, y, 25, **options).theta
    run = jaxreg.gradient_descent(X, y, 25, **options)
    assert run.status == jaxreg.Status.CONVERGED
    assert_allclose(run.theta, theta, atol=1e-6)
    assert_allclose(run.history[-1], jaxreg.cost(theta, X, y, 25, **options))
    at = theta + 0.1, X, y, 25
    assert_allclose(
        jaxreg.hand_gradient(*at, **options), jaxreg.gradient(*at, **options), atol=1e-12
    )


@pytest.mark.parametrize("case", CASE_NAMES)
def test_solve_and_its_derivative(case):
    make, name = CASES[case]
    (X, y), w = problem(name), extras()["weights"]

    def solved(t, call):
        options = {"family": FAMILIES[name], "penalty": make(0.3 + t), "weights": w + t * w[::-1]}
        return call(X + t * X[::-1], y, 25 + 30 * t, tol=1e-10, **options).theta

    theta, slope = jax.jvp(lambda t: solved(t, jaxreg.solve), (0.0,), (1.0,))
    assert_allclose(theta, solved(0.0, fit), atol=1e-8)
    assert_allclose(slope, (solved(1e-5, fit) - solved(-1e-5, fit)) / 2e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("penalty", "message"),
    [
        (Quadratic(np.diag([1, 1, 1, 1, 1, -1])), "not positive semidefinite"),
        (Quadratic(sparse.csr_array(np.ones((6, 6)) - np.eye(6) / 2)), "not positive semidefinite"),
        (Quadratic(np.triu(ROUGHNESS)), "symmetric"),
        (Quadratic(np.eye(7)), "none for the intercept"),
        (GroupLasso([0, 1]), "one label for each"),
        (GroupLasso([[0, 1], [2, 3, 4, 5]]), "one label for each"),
        (GroupLasso(GROUPS, factor=np.ones(6)), "each of its 3 groups"),
        (GroupLasso(l1_ratio=2), "from 0 to 1"),
        (SCAD(2), "above 2"),
        (Penalty(abs), "must return shape"),
    ],
)
def test_bad_penalties_are_named(penalty, message):
    with pytest.raises(ValueError, match=message):
        fit(*problem(), penalty=penalty)
