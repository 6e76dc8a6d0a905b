import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Status, cross_validate, fit_cv
from tests.reference import FAMILIES, extras, problem, survival

LAMS = np.array([30.0, 3.0])
slow = pytest.mark.slow


def assert_as_fit_cv(X, y, cv=5, lams=LAMS, status=Status.CONVERGED, **options):
    mask = isinstance(cv, np.ndarray)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxreg.workflows.selection.choice.warn_at_edge", lambda *_: None)
        host = fit_cv(X, y, lams, cv=[(~h, h) for h in cv] if mask else cv, tol=1e-9, **options).cv
    found = jax.jit(lambda X: cross_validate(X, y, lams, cv=cv, **options))(X)
    assert (found.status == status).all()
    assert_allclose([found.mean, found.se], [host.mean, host.se], rtol=1e-5)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gaussian", {"metric": "r2"}),
        ("binomial", {"metric": "auc"}),
        ("multinomial", {"cv": "loo"}),
        pytest.param("poisson", {"cv": "loo", "penalty": "l1"}, marks=slow),
        pytest.param("multinomial", {"metric": "error_rate"}, marks=slow),
        pytest.param("gamma", {"metric": "correlation", "penalty": "elasticnet"}, marks=slow),
        pytest.param("huber", {"cv": "loo", "metric": "mae", "intercept": False}, marks=slow),
        pytest.param(
            "binomial", {"cv": "loo", "penalty": jaxreg.GroupLasso([0, 0, 1] * 2)}, marks=slow
        ),
        pytest.param("gaussian", {"metric": lambda y, p: (y - p) ** 4}, marks=slow),
        pytest.param("gaussian", {"cv": (np.arange(300) > 200)[None]}, marks=slow),
    ],
)
def test_scores_are_those_of_fit_cv(name, options):
    (X, y), given = problem(name, 300), extras(300, name)
    given["weights"][::7], X[7] = 0, np.nan
    assert_as_fit_cv(X, y, family=FAMILIES[name], **given, **options)


@slow
def test_cox_and_many_targets(x64):
    assert_as_fit_cv(*survival(200), family="cox", weights=extras(200)["weights"])
    X, y = problem(m=50)
    for cv in (np.arange(50) % 4 == np.arange(3)[:, None], "loo"):
        assert_as_fit_cv(X, np.c_[y, X[:, 0] ** 2], cv, per_target=True)


def by_refits(X, y, lam, factors):
    """The mean squared error of a ridge that is fitted without each row in turn."""
    X1, errors = np.c_[np.ones(len(y)), X], []
    for row in range(len(y)):
        A = np.r_[np.delete(X1, row, 0), np.diag(np.sqrt(lam * np.r_[0, factors]))]
        theta = np.linalg.lstsq(A, np.r_[np.delete(y, row), np.zeros(X1.shape[1])])[0]
        errors.append((X1[row] @ theta - y[row]) ** 2)
    return np.mean(errors)


@pytest.mark.parametrize(("m", "n"), [(40, 8), (20, 90), pytest.param(20, 25, marks=slow)])
def test_leave_one_out_and_its_gradient_are_exact_for_ridge_in_float32(m, n):
    (X, y), rng = problem(m=m, n=n), np.random.default_rng(1)
    X[:, 1], factors, turn = (
        X[:, 0] + 0.02 * X[:, 1] + 5,
        np.r_[0, rng.uniform(1, 2, n - 1)],
        rng.normal(size=X.shape),
    )

    def loss(X, lam):
        found = cross_validate(X, y, lam[None], cv="loo", penalty=jaxreg.L2(factor=factors))
        return found.mean[0], found.status[0]

    (value, status), slope = jax.jit(jax.value_and_grad(loss, has_aux=True))(X, 0.01)
    above, below = (by_refits(X + h * turn, y, 0.01, factors) for h in (1e-6, -1e-6))
    assert status == Status.CONVERGED and value.dtype == np.float32
    assert_allclose(value, above, rtol=2e-4)
    assert_allclose((slope * turn).sum(), (above - below) / 2e-6, rtol=3e-3)


@slow
@pytest.mark.parametrize(
    ("name", "n", "cv"),
    [
        ("poisson", 4, 3),
        ("multinomial", 4, "loo"),
        ("multinomial", 70, "loo"),
        ("gaussian", 4, "loo"),
    ],
)
def test_derivatives_in_every_argument(name, n, cv, x64):
    (X, y), given, rng = problem(name, 30, n), extras(30, name), np.random.default_rng(3)
    point = X, np.array([[2.0, 5.0]]), given["weights"], given["offset"]
    turns = [rng.normal(size=a.shape) for a in point]

    @jax.jit
    def loss(t):
        X, lams, weights, offset = (a + t * turn for a, turn in zip(point, turns, strict=True))
        penalty, family = jaxreg.Banded(np.arange(n) % 2), FAMILIES[name]
        options = {"family": family, "penalty": penalty, "weights": weights, "offset": offset}
        found = cross_validate(X, y, lams, cv=cv, tol=1e-10, **options)
        return found.mean[0] + found.se[0]

    expected = (loss(1e-5) - loss(-1e-5)) / 2e-5
    assert_allclose(jax.vmap(jax.grad(loss))(jnp.zeros(2)), expected, rtol=1e-5)
    assert_allclose(jax.jacfwd(loss)(0.0), expected, rtol=1e-5)


@slow
def test_one_step_on_wide_data_and_where_it_is_not_trusted(x64):
    X, y = problem("multinomial", 40, 100)
    lams, family = np.array([3000.0, 1000]), FAMILIES["multinomial"]
    assert_as_fit_cv(X, y, "loo", lams, family=family)
    found = cross_validate(X, y, [1000.0, 0.1], cv="loo", family=family)
    assert found.status.tolist() == [Status.CONVERGED, Status.MAX_STEPS]
    X, y = problem(m=250, n=700)
    assert_as_fit_cv(X, y, "loo", np.array([80.0, 50]), penalty="l1")


def test_leave_one_out_holds_no_square_of_the_rows():
    X, y = problem(m=2000)
    slope = jax.grad(lambda X: cross_validate(X, y, LAMS, cv="loo").mean.sum())
    assert "2000,2000" not in str(jax.make_jaxpr(slope)(X))


def test_keys_shuffle_and_bad_values_have_a_status():
    X, y = problem(m=40)
    scores = jax.vmap(lambda key, lam: cross_validate(X, y, lam[None], cv=4, key=key))
    keys = jax.vmap(jax.random.key)(jnp.array([0, 0, 1, 1]))
    mean, _, status = scores(keys, jnp.array([1.0, 1, 1, -1]))
    assert mean[0] == mean[1] != mean[2] and np.isnan(mean[3])
    assert status[:, 0].tolist() == [0, 0, 0, Status.INVALID_INPUT]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cv": np.array([[False] * 19 + [True], [True] * 20])}, "Fold 1 of cv has no training"),
        ({"cv": np.zeros((2, 20), bool)}, "holds out no row"),
        ({"cv": np.arange(20) % 2}, r"boolean array of shape \(folds, 20\)"),
        ({"cv": 21}, "from 2 folds"),
        ({"cv": "loo", "key": jax.random.key(0)}, "key only shuffles"),
        ({"cv": "loo", "penalty": "mcp"}, "does not serve"),
        ({"cv": "loo", "metric": "correlation"}, "bias"),
        ({"metric": "auc"}, "does not apply"),
        ({"metric": "f1"}, "no metric 'f1'"),
        ({"penalty": jaxreg.Banded([0, 1])}, "one label for each of X's 6"),
        ({"lams": np.ones((2, 5)), "penalty": "banded"}, "each of the 6 groups"),
        ({"lams": 1.0}, "non-empty array"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        cross_validate(*problem(m=20), **{"lams": LAMS} | options)


def test_a_score_that_is_no_number_has_a_status():
    X, y = problem(m=40)
    X[0, 0] = np.nan
    assert cross_validate(X, y, [1.0], cv=(np.arange(40) < 9)[None]).status == Status.INVALID_INPUT


@pytest.mark.slow
def test_leave_one_out_of_a_group_lasso_with_more_columns_than_it_has_room_for(x64):
    X, y = problem(m=40, n=600)
    penalty = jaxreg.GroupLasso(np.arange(600) // 3)
    lams = np.array([15.0])
    theta = jaxreg.fit(X, y, lams[0], penalty=penalty).theta
    used = np.flatnonzero(theta[1:])
    narrow = jaxreg.GroupLasso(used // 3)
    assert 3 < len(used) < 30
    wide = cross_validate(X, y, lams, cv="loo", penalty=penalty)
    only_those_in_use = cross_validate(X[:, used], y, lams, cv="loo", penalty=narrow)
    assert_allclose(wide.mean, only_those_in_use.mean, rtol=1e-5)
