"""`standardize=`, results that predict, and `refit=`, against the fit calls."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import jaxreg
from jaxreg import Status
from jaxreg.objective.families import as_family
from tests.reference import FAMILIES, problem, survival

pytestmark = [
    pytest.mark.usefixtures("x64"),
    pytest.mark.filterwarnings("ignore:.*edge of the grid"),
]
slow = pytest.mark.slow
SCALES = np.array([1, 100, 0.01, 5, 0])
WEIGHTS = np.random.default_rng(1).uniform(0, 2, 60) * (np.arange(60) > 2)
LAMS = np.array([300.0, 10, 30, 0.1])


def uneven(family="gaussian"):
    """Columns of very different scales, the last of them constant."""
    X, y = survival(60, 5) if family == "cox" else problem(family, m=60, n=5)
    return X * SCALES + [0, 300, 0, -7, 2], y


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gaussian", {"weights": WEIGHTS, "intercept": False}),
        pytest.param("binomial", {"penalty": "l1", "weights": WEIGHTS}, marks=slow),
        pytest.param("gaussian", {"penalty": "l1", "intercept": False}, marks=slow),
        pytest.param("multinomial", {"penalty": jaxreg.GroupLasso([0, 0, 1, 2, 2])}, marks=slow),
        pytest.param("poisson", {"penalty": jaxreg.L2(upper=0.2)}, marks=slow),
        pytest.param("cox", {}, marks=slow),
        pytest.param("gaussian", {"penalty": jaxreg.Banded([0, 0, 1, 1, 1])}, marks=slow),
    ],
)
def test_standardize_means_what_it_does_in_fit(family, options):
    X, y = uneven(family)
    lam = np.array([3.0, 30]) if isinstance(options.get("penalty"), jaxreg.Banded) else 3.0
    options = {"family": family, "standardize": True, **options}
    exact = jaxreg.fit(X, y, lam, **options).theta
    assert_allclose(jaxreg.solve(X, y, lam, **options).theta, exact, rtol=1e-5, atol=1e-8)
    if family != "gaussian" or "penalty" in options:
        swept = jaxreg.sweep(X, y, np.array([lam, 2 * lam]), **options)
        assert_allclose(swept.theta[0], exact, rtol=1e-4, atol=1e-6)
        assert_allclose(jaxreg.gradient_descent(X, y, lam, **options).theta, exact, 1e-5, 1e-8)


def test_the_normal_equation_has_the_derivatives_of_scaling_by_hand():
    X, y = uneven()
    X = X[:, :4]

    def by_hand(X, weights):
        mean = weights @ X / weights.sum()
        sd = (weights @ (X - mean) ** 2 / weights.sum()) ** 0.5
        X1 = jnp.c_[jnp.ones(60), X]
        system = X1.T * weights @ X1 + 9 * jnp.diag(jnp.r_[0, sd**2])
        return jnp.linalg.solve(system, X1.T * weights @ y).sum()

    def ours(X, weights):
        return jaxreg.normal_equation(X, y, 9.0, weights=weights, standardize=True).sum()

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(X, WEIGHTS) for f in (ours, by_hand))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-6, atol=1e-9), found, expected)


def test_steps_at_a_rate_are_those_of_feature_scaling():
    X, y = uneven("binomial")
    start = np.r_[1, 0.1, 1e-3, 5, 0, 0]
    mean, sd = X.mean(0), np.r_[X.std(0)[:4], 1]
    Z = np.c_[np.ones(60), (X - mean) / sd]
    theta = np.r_[start[0] + mean @ start[1:], start[1:] * sd]
    for _ in range(5):
        theta -= 0.5 * (Z.T @ (expit(Z @ theta) - y) + 3 * np.r_[0, theta[1:]]) / 60
        theta[1:] = np.minimum(theta[1:], [0.2, np.inf, 9, 9, 9] * sd)
    penalty = jaxreg.L2(upper=[0.2, np.inf, 9, 9, 9])
    options = {"family": "binomial", "penalty": penalty, "theta": start, "standardize": True}
    run = jaxreg.gradient_descent(X, y, 3.0, learning_rate=0.5, steps=5, **options)
    assert run.coef[0] == 0.2
    assert_allclose(run.coef, theta[1:] / sd)
    assert_allclose(run.predict(X), expit(Z @ theta))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gaussian", {"cv": 3, "standardize": True}),
        pytest.param("gaussian", {"cv": "loo", "standardize": True}, marks=slow),
        pytest.param("binomial", {"cv": 3, "metric": "auc", "penalty": "l1"}, marks=slow),
        pytest.param("multinomial", {"weights": WEIGHTS, "standardize": True}, marks=slow),
        pytest.param("cox", {"cv": 3}, marks=slow),
    ],
)
def test_a_refit_equals_fit_cv(family, options):
    X, y = uneven(family)
    found = jaxreg.cross_validate(X, y, LAMS, family=family, refit=True, **options)
    model = jaxreg.fit_cv(X, y, LAMS, family=family, **options)
    assert_allclose(found.mean, model.cv.mean, rtol=1e-4)
    assert found.lam == model.lam and found.best.converged
    assert_allclose(found.best.theta, model.theta, rtol=1e-4, atol=1e-6)
    if family != "cox":  # whose model is relative to the training means
        assert_allclose(found.best.predict(X), model.predict(X), rtol=1e-4)


@slow
def test_each_target_may_be_refitted_at_its_own_lam():
    X, y = uneven()
    Y, options = np.c_[y, np.sin(99 * y)], {"per_target": True, "standardize": True}
    found = jaxreg.cross_validate(X, Y, LAMS, refit=True, **options)
    assert_array_equal(found.lam, jaxreg.fit_cv(X, Y, LAMS, **options).lam)
    alone = jaxreg.solve(X, Y, found.lam, standardize=True)
    assert found.lam[0] != found.lam[1]
    assert_allclose(found.best.theta, alone.theta, atol=1e-9)
    assert_allclose(found.best.cost, alone.cost)


@slow
def test_a_refit_is_differentiable_and_says_when_it_is_invalid():
    X, y = uneven()

    def refitted(X, lams):
        return jaxreg.cross_validate(X, y, lams, refit=True, standardize=True, metric="r2")

    place = np.argmax(refitted(X, LAMS).mean)
    found = jax.grad(lambda *a: refitted(*a).best.theta.sum(), (0, 1))(X, LAMS)
    expected = jax.grad(
        lambda X, lams: jaxreg.solve(X, y, lams[place], standardize=True).theta.sum(), (0, 1)
    )(X, LAMS)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-6, atol=1e-9), found, expected)
    assert refitted(X, np.r_[-1, LAMS[1:]]).best.converged
    invalid = refitted(X * np.nan, LAMS)
    assert invalid.best.status == Status.INVALID_INPUT
    assert np.isnan(invalid.best.theta).all() and np.isnan(invalid.lam)


@pytest.mark.parametrize("name", [*FAMILIES, "cox", "own"])
def test_a_result_predicts_as_its_family_does_along_any_axes(name):
    own = jaxreg.Family(lambda eta, y: jnp.exp(eta) - y * eta, mean=lambda eta: 1 + jnp.tanh(eta))
    family = FAMILIES.get(name, own if name == "own" else jaxreg.Cox())
    columns = (3,) if name == "multinomial" else ()
    rng = np.random.default_rng(0)
    thetas, X = rng.normal(size=(2, 4, 5, *columns)), rng.normal(size=(6, 7, 4))
    offset = rng.normal(size=(6, 7, *columns))
    zeros = np.zeros((2, 4))
    found = jaxreg.Solution(thetas, zeros, zeros, zeros, zeros)._with_link_of(as_family(family))
    expected = jaxreg.predict(thetas[1, 2], X, family=family, offset=offset)
    predictions = jax.jit(lambda found: found.predict(X, offset))(copy.deepcopy(found))
    assert predictions.shape == (2, 4, 6, 7, *columns)
    assert_allclose(predictions[1, 2], expected)
    one = jax.tree.map(lambda a: a[1, 2], found)
    assert_allclose(one.linear_predictor(X), one.intercept + X @ one.coef)
    assert_array_equal(found.coef[1, 2], one.coef)


def test_a_result_is_still_a_named_tuple_that_can_be_carried_and_pickled():
    X, y = problem("poisson", m=20, n=3)

    def descended(theta, power):
        family = jaxreg.Tweedie(power)
        return jaxreg.gradient_descent(
            X, y, 1.0, learning_rate=0.1, steps=1, theta=theta, family=family
        )

    def step(run, power):
        return descended(run.theta, power), None

    start = jax.tree.map(
        lambda a: np.zeros(a.shape, a.dtype), jax.eval_shape(descended, np.zeros(4), 1.2)
    )
    run, _ = jax.lax.scan(step, start, np.array([1.3, 1.6]))
    theta, _, _ = run
    assert isinstance(run, jaxreg.Descent) and repr(run).startswith("Descent(theta=")
    rebuilt = type(run)(**run._asdict())
    for each in (run, pickle.loads(pickle.dumps(run)), run._replace(history=None), rebuilt):
        assert_allclose(each.predict(X), np.exp(theta[0] + X @ theta[1:]))


def test_a_result_that_has_lost_its_family_does_not_give_logits():
    own = jaxreg.Family(lambda eta, y: (eta - y) ** 2, mean=lambda eta: 2 * eta)
    found = jaxreg.Solution(np.ones(2), *np.zeros(4))._with_link_of(own)
    as_released = b"cjaxreg.solvers.results\nSolution\n((F1\nF2\nlF0\nF0\nI0\nI0\nt\x81."
    assert pickle.loads(as_released).converged
    for each in (pickle.loads(pickle.dumps(found)), pickle.loads(as_released)):
        with pytest.raises(ValueError, match="does not know its family"):
            each.predict(np.ones(1))
