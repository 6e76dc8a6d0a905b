import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from jaxreg import check_gradient
from tests.reference import problem


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("scales", [1, [1e-3, 1, 1e5, 10, 1, 300]], ids=["scaled", "raw"])
@pytest.mark.parametrize(
    ("loss", "penalty", "first", "causes", "text"),
    [
        (1, 1, 0, [], "matches"),
        (1, 1, 1, ["intercept_penalized"], "coordinates 0."),
        (1, 0, 0, ["penalty_scale"], "is 0 times"),
        (1, -1, 0, ["penalty_scale"], "is -1 times"),
        (1, 500, 0, ["penalty_scale"], "(m)"),
        (2, 1, 0, ["loss_scale"], "is 2 times"),
        (500, 2, 1, ["loss_scale", "penalty_scale", "intercept_penalized"], "is 2 times"),
    ],
)
def test_the_bug_is_named(family, scales, loss, penalty, first, causes, text):
    X, y = problem(family)
    X1 = np.c_[np.ones(500), X * scales]

    def hand(theta):
        h = X1 @ theta if family == "gaussian" else expit(X1 @ theta)
        return (loss * X1.T @ (h - y) + penalty * 3 * np.r_[first, np.ones(6)] * theta) / 500

    report = check_gradient(hand, X1[:, 1:], y, 3, family=family)
    assert report.causes == causes and report.ok == (not causes)
    assert text in str(report)


def test_shapes_strange_bugs_and_a_cost_of_your_own():
    X, y = problem()
    assert check_gradient(lambda theta: theta[1:], X, y, 3).causes == ["shape"]

    def cost(theta):
        return jnp.sum(theta**4)

    assert check_gradient(lambda theta: 4 * theta**3, X, y, 3, cost=cost).ok
    report = check_gradient(lambda theta: (4 * theta**3).at[2].add(0.01), X, y, 3, cost=cost)
    assert report.causes == ["unknown"] and report.coordinates == [2]


@pytest.mark.parametrize("copy", [lambda t: t.copy(), np.asarray, lambda t: t])
def test_numpy_code_may_write_into_theta(copy):
    X, y = problem()
    X1 = np.c_[np.ones(500), X]

    def hand(theta):
        errors, masked = X1 @ theta - y, copy(theta)
        masked[0] = 0
        return (X1.T @ errors + 3 * masked) / 500

    assert check_gradient(hand, X, y, 3).ok
    with pytest.raises(ValueError, match="must not hold a column of ones"):
        check_gradient(hand, X1, y, 3)
    assert "column of ones" in str(check_gradient(lambda theta: theta[1:], X1, y, 3))
