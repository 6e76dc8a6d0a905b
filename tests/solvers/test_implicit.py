import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.reference import FAMILIES, extras, problem

pytestmark = pytest.mark.usefixtures("x64")


def stepped(point, direction, size):
    return jax.tree.map(lambda a, b: a + size * b, point, direction)


@pytest.mark.parametrize("name", ["gaussian", "binomial", "multinomial"])
def test_derivatives_in_every_input_match_finite_differences(name):
    X, y = problem(name)
    point = {"X": X, "lam": 25.0, "ratio": 0.7, "factor": np.linspace(0.5, 2, 6), "upper": 0.4}
    point |= extras() | ({} if name == "multinomial" else {"y": 0.1 + 0.8 * y})
    point = jax.tree.map(np.asarray, point)

    def outcome(p):
        penalty = jaxreg.ElasticNet(p["ratio"], factor=p["factor"], upper=p["upper"])
        solution = jaxreg.solve(
            p["X"], p.get("y", y), p["lam"], family=FAMILIES[name], penalty=penalty,
            weights=p["weights"], offset=p["offset"], tol=1e-10,
        )  # fmt: skip
        return jax.numpy.sin(1 + solution.theta).sum() + solution.cost

    gradient, rng = jax.jit(jax.grad(outcome))(point), np.random.default_rng(0)
    for key in point:
        direction = {k: rng.normal(size=v.shape) * (k == key) for k, v in point.items()}
        above, below = (outcome(stepped(point, direction, size)) for size in (1e-5, -1e-5))
        slope = (gradient[key] * direction[key]).sum()
        assert_allclose(slope, (above - below) / 2e-5, rtol=1e-5, atol=1e-9, err_msg=key)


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
