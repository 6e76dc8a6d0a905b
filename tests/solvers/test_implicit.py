import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.reference import FAMILIES, extras, problem

pytestmark = pytest.mark.usefixtures("x64")


# The number that each family's parameter has, and the family that it makes.
TRACED = {
    "huber": (1.0, jaxreg.Huber),
    "tweedie": (1.5, jaxreg.Tweedie),
    "custom": (0.7, lambda a: jaxreg.Family(lambda eta, y: jnp.logaddexp(a * (eta - y), y - eta))),
}


def at_the_edges(name):
    """Every argument, with a constant column, a row of weight 0, a factor of 0 and counts of 0."""
    X, y = problem("gaussian" if name == "custom" else name, m=200)
    X[:, 5], given = 2.0, extras(200, name)
    given["weights"][0] = 0
    y = np.eye(3)[y.astype(int)] if name == "multinomial" else y
    factor = np.array([0.5 * (name == "multinomial"), 1, 2, 1, 1, 1e-3])
    given |= {"X": X, "y": y, "lam": 9.0, "ratio": 0.7, "factor": factor}
    given |= {"lower": np.r_[-1, -0.2, -np.ones(4)], "upper": np.r_[9, 9, 0.1, 9, 9, 9]}
    given |= {"parameter": TRACED[name][0]} if name in TRACED else {}
    return jax.tree.map(np.asarray, given)


def options_at(name, given, penalty):
    family = TRACED[name][1](given["parameter"]) if name in TRACED else FAMILIES[name]
    shared = {key: given[key] for key in ("X", "y", "lam", "weights", "offset")}
    if penalty == "l2":
        return shared | {"family": family, "penalty": jaxreg.L2(factor=given["factor"])}
    parts = {key: given[key] for key in ("factor", "lower", "upper")}
    return shared | {"family": family, "penalty": jaxreg.ElasticNet(given["ratio"], **parts)}


def inward(name, key, value, rng):
    """A direction in which the argument stays valid."""
    direction = rng.normal(size=value.shape)
    if key == "y" and name in ("binomial", "multinomial"):
        return abs(direction[..., :1] if value.ndim == 2 else direction) * (value.mean() - value)
    return np.where(value == 0, abs(direction), direction)


def assert_matches_differences(name, outcome):
    """One-sided differences of second order, since an edge has only one side."""
    given, both, rng = (
        at_the_edges(name),
        jax.jit(jax.value_and_grad(outcome)),
        np.random.default_rng(0),
    )
    value, gradient = both(given)
    for key in given:
        direction, size = inward(name, key, given[key], rng), 1e-6
        near, far = (
            both(given | {key: np.asarray(given[key] + k * size * direction)})[0] for k in (1, 2)
        )
        expected = (4 * near - far - 3 * value) / (2 * size)
        assert_allclose((gradient[key] * direction).sum(), expected, 1e-4, 1e-7, err_msg=key)


@pytest.mark.parametrize(
    ("name", "penalty"),
    [*((name, "l2") for name in [*FAMILIES, "custom"]), ("poisson", "net"), ("multinomial", "net")],
)
def test_the_optimum_in_every_argument(name, penalty):
    def outcome(given):
        options = options_at(name, given, penalty)
        solution = jaxreg.solve(**options, tol=1e-11)
        # J has an infinite slope at a count of 0.
        return jnp.sin(1 + solution.theta).sum() + solution.cost * (
            name not in ("poisson", "tweedie")
        )

    assert_matches_differences(name, outcome)


@pytest.mark.parametrize("name", ["gaussian", "poisson", "tweedie", "custom"])
def test_descent_and_the_gradients_in_every_argument(name):
    def outcome(given):
        options, theta = options_at(name, given, "l2"), jnp.linspace(-0.2, 0.3, 7)
        parts = [jaxreg.gradient(theta, **options), jaxreg.hand_gradient(theta, **options)]
        parts.append(jaxreg.gradient_descent(**options, learning_rate=0.05, steps=5).theta)
        if name == "gaussian":
            del options["family"], options["offset"]
            parts.append(jaxreg.normal_equation(**options))
        return sum(jnp.sin(1 + part).sum() for part in parts)

    assert_matches_differences(name, outcome)


def test_the_cost_falls_steeply_as_a_count_leaves_zero():
    X, y = problem("poisson")
    slope = jax.grad(jaxreg.cost, 2)(np.zeros(7), X, y, 1.0, family="poisson")
    assert (slope[y == 0] < -1e300).all()
    assert_allclose(slope[y > 0], np.log(y[y > 0]) / 500, atol=1e-15)


def test_a_traced_parameter_out_of_range_is_invalid():
    X, y = problem("tweedie")
    for family, values in ((jaxreg.Huber, [2.0, -1.0]), (jaxreg.Tweedie, [1.0, 2.5])):
        costs = jax.vmap(
            lambda a, family=family: jaxreg.cost(np.zeros(7), X, y, 1, family=family(a))
        )(np.array(values))
        assert_allclose(
            costs, [jaxreg.cost(np.zeros(7), X, y, 1, family=family(values[0])), np.nan]
        )


def test_the_second_derivative():
    X, y = problem()
    curve = jax.jit(jax.grad(jax.grad(lambda lam: jaxreg.solve(X, y, lam).theta[1])))(50.0)
    X, y = X - X.mean(0), y - y.mean()
    inverse = np.linalg.inv(X.T @ X + 50 * np.eye(6))
    assert_allclose(curve, 2 * (np.linalg.matrix_power(inverse, 3) @ X.T @ y)[0], rtol=1e-8)


def test_forward_mode_through_a_sweep_under_vmap():
    (X, y), lams = problem(), np.array([80.0, 3.0, 30.0])

    def path(scale):
        return jaxreg.sweep(X, y, scale * lams, penalty="l1").theta

    slopes = jax.vmap(jax.jacfwd(path))(np.array([1.0, 1.1]))
    assert_allclose(slopes[1], (path(1.1 + 1e-5) - path(1.1 - 1e-5)) / 2e-5, atol=1e-7)
    assert ((slopes[0] == 0) == (path(1.0) == 0)).all()


def test_the_derivative_with_many_columns():
    X, y = problem(m=20, n=600)
    slope = jax.grad(lambda lam: jaxreg.solve(X, y, lam).theta[1])(50.0)
    X, y = X - X.mean(0), y - y.mean()
    inverse = np.linalg.inv(X @ X.T + 50 * np.eye(20))
    assert_allclose(slope, -X[:, 0] @ inverse @ inverse @ y, rtol=1e-6)


@pytest.mark.parametrize("lam", [0.01, 10.0])
def test_a_wide_ridge_keeps_its_gradient_in_float32(lam):
    rng = np.random.default_rng(0)
    X, y, query = rng.normal(0.5, 1, (25, 512)).clip(0), rng.normal(size=25), rng.normal(size=512)

    def by_woodbury(X):
        Z = X - X.mean(0)
        return query @ Z.T @ jnp.linalg.solve(Z @ Z.T + lam * jnp.eye(25), y - y.mean())

    def ours(X):
        return np.float32(query) @ jaxreg.solve(X, np.float32(y), lam).theta[1:]

    found, truth = jax.grad(ours)(np.float32(X)), jax.grad(by_woodbury)(X)
    assert found.dtype == np.float32
    assert np.linalg.norm(found - truth) < 1e-4 * np.linalg.norm(truth)
