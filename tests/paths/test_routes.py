"""Each route of the plan, held to the exact Newton step, on seeded random tables."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit, softmax

import jaxreg
from jaxreg.newton import methods, ridge, working_set
from jaxreg.newton.row_span import RowSpan
from jaxreg.paths import homotopy, solver
from jaxreg.paths.plan import ProblemShape, make_plan
from jaxreg.paths.regression import LiveColumns
from tests.conditions import newton_error
from tests.reference import FAMILIES, error, extras, optimum, problem

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of the grid")
LASSO = {"quadratic": True, "ridge": False, "lasso": True}


@pytest.mark.parametrize(
    ("rows", "columns", "facts", "text"),
    [
        (500, 10, {"quadratic": True}, "on the host CPU: dense data, closed form from X'X"),
        (500, 10, LASSO, "on the host CPU: dense data, the lasso's exact path from X'X"),
        (500, 20_000, LASSO, "on the host CPU: dense data, proximal Newton on working sets"),
        (569, 30, {"ridge": False}, "on the host CPU: dense data, proximal Newton"),
        (569, 30, {"accelerator": True}, "on the host CPU: dense data, Newton's method"),
        (10**6, 500, {"accelerator": True}, "on the host CPU: dense data, Newton's method"),
        (2 * 10**6, 500, {"accelerator": True}, "on the device: dense data, Newton's method"),
        (569, 30, {"given_on_device": True}, "on the device: dense data, Newton's method"),
        (569, 30, {"mesh": True}, "on the mesh: dense data, Newton's method"),
        (57, 6830, {"classes": 8},
         "on the host CPU: dense data, Newton's method in the span of the rows"),
        (10**5, 10**5, {"stored": 10**7}, "on the host CPU: sparse data, Newton's method"),
        (None, 100, {"ridge": False}, "on the host CPU: streamed data, proximal Newton"),
    ],
)  # fmt: skip
def test_the_plan(rows, columns, facts, text):
    assert str(make_plan(ProblemShape(rows=rows, columns=columns, **facts))) == text


def table(family, m, n, seed):
    """Correlated numbers of uneven scale, all the indicators of a factor, and rare flags."""
    rng = np.random.default_rng(seed)
    numbers = rng.normal(size=(m, n - 8)) + rng.normal(size=(m, 1))
    Z = np.c_[numbers, np.eye(4)[rng.integers(4, size=m)], rng.random((m, 4)) < 6 / m]
    effects = rng.normal(size=(n, 3)) * (rng.random((n, 1)) < 6 / n)
    eta = (Z - Z.mean(0)) @ effects / 2
    y = {
        "gaussian": eta[:, 0] + rng.normal(size=m),
        "binomial": rng.random(m) < expit(2 * eta[:, 0]),
        "poisson": rng.poisson(np.exp(eta[:, 0].clip(max=4))),
        "multinomial": (eta + rng.gumbel(size=(m, 3))).argmax(1),
    }[family]
    return Z * 10 ** rng.uniform(-1, 1, n) + 20 * (rng.random(n) < 0.2), 1.0 * y


SHAPES = {"small": (200, 12), "tall": (1500, 40), "many": (400, 140), "wide": (40, 300)}


@pytest.fixture
def routes(monkeypatch):
    """The names of those that have run."""
    ran = set()

    def spy(owner, name, route):
        original = getattr(owner, name)

        def noted(*args, **options):
            ran.add(route(*args) if callable(route) else route)
            return original(*args, **options)

        monkeypatch.setattr(owner, name, noted)

    def hessian(problem, method, *_):
        return "own" if method.matrix_per_fit else "shared" if method.price else "products"

    spy(solver, "iterate", hessian)
    spy(working_set, "check", "working set")
    spy(homotopy, "lasso_path", "homotopy")
    spy(ridge, "solve", "closed form")
    spy(RowSpan, "expand", "row span")
    spy(LiveColumns, "expand", "live columns")
    spy(methods, "principal_axes", "principal axes")
    return ran


@pytest.mark.host
@pytest.mark.parametrize(
    ("family", "shape", "penalty", "expected"),
    [
        ("gaussian", "tall", "l2", {"closed form"}),
        ("gaussian", "wide", "l2", {"closed form", "row span"}),
        ("gaussian", "small", "l1", {"homotopy"}),
        ("binomial", "small", "l1", {"own"}),
        ("binomial", "tall", "l1", {"shared"}),
        ("binomial", "many", "l2", {"shared"}),
        ("binomial", "many", "l1", {"working set"}),
        ("multinomial", "wide", "l2", {"shared", "row span"}),
    ],
)
def test_each_shape_takes_its_route(family, shape, penalty, expected, routes):
    X, y = table(family, *SHAPES[shape], seed=len(family) + len(shape))
    jaxreg.fit_path(X, y, [30, 10], family=family, penalty=penalty)
    assert expected <= routes and "products" not in routes


def embeddings(m, n, classes):
    """Rows of length 1 whose principal axes differ much in scale."""
    rng = np.random.default_rng(0)
    y = np.arange(m) % classes
    X = (0.4 * rng.normal(size=(classes, n))[y] + rng.normal(size=(m, n))) / np.arange(1, n + 1)
    X = X @ np.linalg.qr(rng.normal(size=(n, n)))[0] + 0.1 * rng.normal(size=n)
    return X / np.linalg.norm(X, axis=1, keepdims=True), y


def softmax_gradient(X, y, theta, lam):
    """Over lam times the largest slope, which bounds a relative error in the slopes."""
    errors = softmax(theta[0] + X @ theta[1:], axis=1) - np.eye(theta.shape[1])[y]
    gradient = (X - X.mean(0)).T @ errors + lam * theta[1:]
    return abs(gradient).max() / (lam * abs(theta[1:]).max())


@pytest.mark.parametrize("given", ["array", "stream"])
def test_a_linear_probe_past_the_size_of_any_matrix(given, routes):
    X, y = embeddings(900, 140, 30)
    data = (X, y) if given == "array" else (jaxreg.Stream(lambda: iter([(X, y)])), None)
    model = jaxreg.fit(*data, 0.1, family="multinomial")
    assert routes == {"products", "principal axes"} and model.theta.size > 4096
    assert softmax_gradient(X, y, model.theta, 0.1) < 1e-6


def test_a_linear_probe_inside_jit(x64):
    X, y = embeddings(900, 140, 30)
    found = jaxreg.solve(X, y, 0.1, family="multinomial")
    assert found.converged and softmax_gradient(X, y, np.asarray(found.theta), 0.1) < 1e-6


@pytest.mark.host
@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_empty_sparse_columns_are_left_out(penalty, routes):
    X, y = problem("binomial", 300, 600)
    X *= np.random.default_rng(0).random(X.shape) < 0.05
    places = np.arange(600) * 500
    spread = sparse.csr_array(X) @ sparse.csr_array((np.ones(600), (range(600), places)))
    wide, narrow = (jaxreg.fit(x, y, 1, family="binomial", penalty=penalty) for x in (spread, X))
    assert "live columns" in routes and np.count_nonzero(wide.coef) == np.count_nonzero(narrow.coef)
    assert_allclose(wide.coef[places], narrow.coef, atol=1e-6)
    assert wide.df == pytest.approx(narrow.df)


@pytest.mark.parametrize("ratio", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "multinomial"])
def test_every_fit_on_a_path_is_within_tol(family, shape, ratio):
    X, y = table(family, *SHAPES[shape], seed=len(family) + len(shape))
    w = np.random.default_rng(0).uniform(0.5, 2, len(y))
    path = jaxreg.fit_path(X, y, family=family, penalty=jaxreg.ElasticNet(ratio), weights=w)
    assert not path.status.any() and path.residual.max() <= 1e-6
    for i in (1, 30, 61, 98):
        assert newton_error(X, y, path.theta[i], path.lams[i], family, ratio, weights=w) < 1e-6


@pytest.mark.parametrize("penalty", ["l2", "l1"])
@pytest.mark.parametrize("shape", ["small", "tall", "wide"])
@pytest.mark.parametrize("family", ["binomial", "multinomial"])
def test_fold_scores_are_within_1e_5_of_exact_refits(family, shape, penalty):
    X, y = table(family, *SHAPES[shape], seed=3)
    rows, options = np.arange(len(y)), {"family": family, "penalty": penalty, "standardize": True}
    folds = [(rows[rows % 2 != k], rows[rows % 2 == k]) for k in range(2)]
    cv, total = jaxreg.fit_cv(X, y, cv=folds, **options).cv, 0
    for train, test in folds:
        theta = jaxreg.fit_path(X[train], y[train], cv.lams, tol=1e-8, **options).theta
        eta = np.einsum("ij,lj...->li...", np.c_[np.ones(len(test)), X[test]], theta)
        eta = eta if eta.ndim == 3 else np.stack([0 * eta, eta], -1)
        own = eta[:, np.arange(len(test)), y[test].astype(int)]
        total += 2 * (np.logaddexp.reduce(eta, -1) - own).sum(1)
    assert_allclose(cv.mean, total / len(y), rtol=1e-5)


@pytest.mark.parametrize(("penalty", "lam"), [("l2", 3.0), ("l1", 0.3)])
def test_a_support_too_large_to_factor(penalty, lam, monkeypatch):
    rng = np.random.default_rng(0)
    X = sparse.random_array((12_000, 9000), density=0.002, rng=rng, format="csr")
    y = X @ rng.normal(size=9000) + rng.normal(size=12_000)
    model = jaxreg.fit(X, y, lam, penalty=penalty)
    assert np.count_nonzero(model.coef) > 4096 and model.status == jaxreg.Status.CONVERGED
    pull, coef = X.T @ (y - model.predict(X)) / lam, model.coef
    wanted = coef if penalty == "l2" else np.where(coef, np.sign(coef), pull.clip(-1, 1))
    assert_allclose(pull, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "penalty", "n"),
    [("gaussian", "l2", 6), ("poisson", "l2", 6), ("multinomial", "l1", 60), ("huber", "l1", 200)],
)
def test_a_jax_array_runs_the_same_driver_on_the_device(name, penalty, n):
    X, y = problem(name, n=n)
    X, options = np.float32(X).astype(float), {"family": FAMILIES[name], "penalty": penalty}
    model = jaxreg.fit_cv(jnp.asarray(X), y, [20, 10], cv=2, **options, **extras(family=name))
    on_host = jaxreg.fit_cv(X, y, [20, 10], cv=2, device="host", **options, **extras(family=name))
    assert "fitted on the device" in model.summary() and "on the host" in on_host.summary()
    assert (
        error(
            model.theta, optimum(X, y, model.lam, name, penalty == "l1", **extras(family=name)), X
        )
        < 1e-6
    )
    assert_allclose(model.cv.mean, on_host.cv.mean, rtol=1e-5)


@pytest.mark.parametrize("ratio", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("name", FAMILIES)
def test_bounds_factors_and_offsets(name, ratio):
    (X, y), factor = problem(name), np.array([0.1, 1, 2, 1, 1, 0.5])
    same = {"factor": factor, "lower": -0.3, "upper": 0.5}
    options = {
        "family": FAMILIES[name],
        "penalty": jaxreg.ElasticNet(ratio, **same),
        **extras(family=name),
    }
    for model in jaxreg.fit_path(X, y, [40.0, 4.0], **options):
        truth = optimum(X, y, model.lam, name, ratio, **same, **extras(family=name))
        # Under L1 alone, bounds may leave the classes free to shift together.
        gap = model.theta - truth
        assert abs(gap - gap.mean(1, keepdims=True) if gap.ndim == 2 else gap).max() < 1e-6


@pytest.mark.parametrize("penalty", ["l2", "l1"])
@pytest.mark.parametrize("name", ["gaussian", "binomial", "multinomial"])
def test_float32(name, penalty):
    X, y = problem(name, n=30)
    model = jaxreg.fit_cv(X, y, [30, 10, 3], family=name, penalty=penalty, dtype=np.float32)
    assert model.theta.dtype == np.float32
    assert error(model.theta, optimum(X, y, model.lam, name, penalty == "l1"), X) < 1e-3


@pytest.mark.parametrize("name", ["gaussian", "binomial"])
def test_a_lasso_with_no_intercept(name):
    X, y = problem(name)
    with warnings.catch_warnings(action="error"):
        model = jaxreg.fit(X + 1, y, 9.0, family=name, penalty="l1", intercept=False)
    pull, coef = (X + 1).T @ (y - model.predict(X + 1)) / 9, model.coef
    assert model.intercept == 0
    assert_allclose(pull, np.where(coef, np.sign(coef), pull.clip(-1, 1)), atol=1e-6)
