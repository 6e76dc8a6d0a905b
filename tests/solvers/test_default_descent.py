"""With no learning rate, descent converges on raw tables, in both precisions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer

import jaxreg
from jaxreg import Status
from tests.conditions import newton_error
from tests.reference import FAMILIES, error, optimum, overdispersed, problem, survival

RATIOS = {"l2": 0, "l1": 1, "elasticnet": 0.5}


def raw(X):
    """Correlated columns whose scales span five decades, and whose means dwarf their spreads."""
    return (X + X[:, :1] + 10 * np.arange(X.shape[1])) * np.logspace(-2, 3, X.shape[1])


def descended(X, y, lam, double, **options):
    """theta, once the status and the history have been checked."""
    with jax.enable_x64(double):
        run = jaxreg.gradient_descent(X, y, lam, **options)
    assert run.status == Status.CONVERGED and run.history.shape == (1000,)
    assert (np.diff(run.history) <= 0).all()
    with jax.enable_x64(True):
        cost = jaxreg.cost(np.asarray(run.theta, float), X, y, lam, **options)
    assert_allclose(run.history[-1], cost, rtol=1e-10 if double else 1e-4)
    return np.asarray(run.theta, float)


def _cases(names):
    """Each compiles a program, so CI takes one penalty and precision for each family."""
    every = [(penalty, double) for double in (False, True) for penalty in ("l2", "l1")]
    return [
        pytest.param(name, *case, marks=[pytest.mark.slow] * (at != place % len(every)))
        for place, name in enumerate(names)
        for at, case in enumerate(every)
    ]


@pytest.mark.parametrize(("name", "penalty", "double"), _cases(FAMILIES))
def test_every_family(name, penalty, double):
    X, y = problem(name)
    X = raw(X)
    for each in {"l2": ["l2"], "l1": ["l1", "elasticnet"]}[penalty]:
        theta = descended(X, y, 1.0, double, family=FAMILIES[name], penalty=each)
        if name == "multinomial":  # the reference is lost along a shift of all classes
            truth = jaxreg.fit(X, y, 1.0, family=FAMILIES[name], penalty=each).theta
        else:
            truth = optimum(X, y, 1.0, name, RATIOS[each])
        assert error(theta, truth, X) < (1e-6 if double else 1e-3)
        assert ((theta == 0) == (truth == 0)).all()


@pytest.mark.slow
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("penalty", RATIOS)
@pytest.mark.parametrize("name", ["cox", "large counts", "own"])
def test_the_other_families(name, penalty, double):
    (X, y), family = {
        "cox": (survival(), "cox"),
        "large counts": (overdispersed(), jaxreg.NegativeBinomial(0.5)),
        "own": (problem("binomial"), jaxreg.Family(lambda eta, y: jnp.logaddexp(0, eta) - y * eta)),
    }[name]
    X, y = raw(X), y * (1e6 if name == "large counts" else 1)
    theta = descended(X, y, 1.0, double, family=family, penalty=penalty)
    truth = jaxreg.fit(X, y, 1.0, family=family, penalty=penalty).theta
    assert error(theta, truth, X) < (1e-6 if double else 1e-3)


def test_raw_breast_cancer_at_many_lams():
    (X, y), lams = load_breast_cancer(return_X_y=True), np.geomspace(1, 1000, 10)
    runs = jax.vmap(lambda lam: jaxreg.gradient_descent(X, y, lam, family="binomial"))(lams)
    assert (runs.status == Status.CONVERGED).all() and runs.history[0, 0] > runs.history[0, -1]
    for theta, lam in zip(np.asarray(runs.theta, float), lams, strict=True):
        assert newton_error(X, y, theta, lam, "binomial") < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_wide_data_builds_no_square_matrix(penalty):
    X, y = problem("binomial", 30, 4200)
    X, options = X * np.logspace(-1, 1, 4200) + 3, {"family": "binomial", "penalty": penalty}
    theta = descended(X, y, 1.0, True, **options)
    assert newton_error(X, y, theta, 1.0, "binomial", RATIOS[penalty]) < 1e-6
    program = jax.make_jaxpr(lambda X: jaxreg.gradient_descent(X, y, 1.0, **options))(X)
    assert "[4201,4201]" not in str(program)


def test_the_step_comes_from_autodiff_of_the_loss():
    class WrongByHand(jaxreg.Huber):
        """Its gradient by hand is still Huber's."""

        def loss(self, eta, y):
            return (eta - y) ** 2 / 2

    X, y = problem()
    run = jaxreg.gradient_descent(X, y, 1.0, family=WrongByHand(1.0))
    assert (
        error(run.theta, optimum(X, y, 1.0), X)
        < 1e-3
        < error(run.theta, optimum(X, y, 1, "huber"), X)
    )


def test_each_fit_has_its_own_status(x64):
    X, y = problem("binomial")
    labels = np.array([y, y, X[:, 0] > 0, y + 1])

    def run(y, lam, steps=100):
        return jaxreg.gradient_descent(X, y, lam, family="binomial", steps=steps)

    runs = jax.vmap(run)(labels, np.array([1.0, -1.0, 0.0, 1.0]))
    expected = [Status.CONVERGED, Status.INVALID_INPUT, Status.ILL_POSED, Status.INVALID_INPUT]
    assert runs.status.tolist() == expected and np.isnan(runs.theta[1]).all()
    assert run(y, 1.0, steps=2).status == Status.MAX_STEPS
    assert not run(y, 1.0, steps=0).theta.any()


def test_a_few_newton_steps_have_no_derivative_in_their_start():
    X, y = problem("binomial")

    def adapted(start, **options):
        run = jaxreg.gradient_descent(X, y, 1.0, family="binomial", theta=start, steps=2, **options)
        return run.theta[1]

    start = jnp.full(7, 0.1)
    for transform in (jax.grad, jax.jacfwd, lambda f: jax.grad(jax.jit(f))):
        with pytest.raises(TypeError, match="learning_rate="):
            transform(adapted)(start)

    def by_hand(theta):
        for _ in range(2):
            errors = jax.nn.sigmoid(theta[0] + X @ theta[1:]) - y
            theta -= 0.5 * jnp.append(errors.sum(), errors @ X + theta[1:]) / len(y)
        return theta[1]

    found = jax.grad(adapted)(start, learning_rate=0.5)
    assert_allclose(found, jax.grad(by_hand)(start), atol=1e-5)


def test_derivatives_are_the_optimums_only_if_it_is_reached():
    X, y = problem("binomial")

    def slope(lam, start, steps):
        run = jaxreg.gradient_descent(X, y, lam, family="binomial", theta=start, steps=steps)
        return run.theta[1]

    start = jnp.zeros(7)
    in_lam, in_start = jax.grad(slope, (0, 1))(5.0, start, steps=1000)
    above, below = (optimum(X, y, lam, "binomial")[1] for lam in (5.01, 4.99))
    assert_allclose(in_lam, (above - below) / 0.02, rtol=1e-3)
    assert not in_start.any()
    assert np.isnan(jax.grad(slope)(5.0, start, steps=1))
