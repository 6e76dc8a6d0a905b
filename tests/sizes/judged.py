"""A problem of any shape, and NumPy's judgement of an answer to it.

Nothing here forms a Hessian, so it serves where `tests/reference.py` would take too long.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

import jaxreg
from tests.reference import problem
from tests.sizes import thresholds
from tests.sizes.thresholds import Shape, drawn

# A larger X, or a larger X'X, takes more than about a second to fit.
_MAX_CELLS = 5_000_000
_MAX_MULTIPLICATIONS = 5e9
_SHARE_OF_LAM_MAX = 0.3  # A lasso then keeps some columns and drops others.
_BREACH = 1e-5  # as a share of the null model's largest gradient


def cheap_shapes(packages: tuple[str, ...]) -> set[Shape]:
    """Those just past a threshold that are quick to fit."""
    return {
        shape
        for shape in thresholds.above(packages)
        if shape.cells <= _MAX_CELLS and shape.cells * min(shape) <= _MAX_MULTIPLICATIONS
    }


class Judged(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    lam: float
    family: str
    penalty: str

    @classmethod
    def of(cls, shape: Shape, *seed: object, family: str = "", penalty: str = "") -> "Judged":
        """The family and the penalty are drawn, unless they are given."""
        family = family or drawn(("gaussian", "binomial"), shape, *seed, "family")
        penalty = penalty or drawn(("l2", "l1"), shape, *seed, "penalty")
        X, y = problem(family, *shape)
        if family == "binomial":
            y[:4] = [0, 0, 1, 1]  # Both the even and the odd rows then hold both classes.
        lam_max = abs((y - y.mean()) @ X).max()
        return cls(X, y, _SHARE_OF_LAM_MAX * lam_max, family, penalty)

    @property
    def model(self) -> dict[str, str]:
        return {"family": self.family, "penalty": self.penalty}

    def rows(self, chosen: np.ndarray) -> "Judged":
        return self._replace(X=self.X[chosen], y=self.y[chosen])

    def mean(self, theta: np.ndarray) -> np.ndarray:
        eta = theta[0] + self.X @ theta[1:]
        return eta if self.family == "gaussian" else expit(eta)

    def losses(self, theta: np.ndarray) -> np.ndarray:
        eta = theta[0] + self.X @ theta[1:]
        if self.family == "gaussian":
            return (eta - self.y) ** 2 / 2
        return np.logaddexp(0, eta) - self.y * eta

    def _loss_gradient(self, theta: np.ndarray) -> np.ndarray:
        errors = self.mean(theta) - self.y
        return np.r_[errors.sum(), errors @ self.X]

    def ridge_cost(self, theta: np.ndarray) -> float:
        return (self.losses(theta).sum() + self.lam * theta[1:] @ theta[1:] / 2) / len(self.y)

    def ridge_gradient(self, theta: np.ndarray) -> np.ndarray:
        return (self._loss_gradient(theta) + self.lam * np.r_[0, theta[1:]]) / len(self.y)

    def assert_optimal(self, theta: np.ndarray) -> None:
        """The least subgradient of the cost is 0."""
        theta = np.asarray(theta)
        gradient = self._loss_gradient(theta)
        slopes = theta[1:]
        if self.penalty == "l2":
            gradient[1:] += self.lam * slopes
        else:
            at_zero = np.clip(-gradient[1:], -self.lam, self.lam)
            gradient[1:] += np.where(slopes == 0, at_zero, self.lam * np.sign(slopes))
        assert abs(gradient).max() <= _BREACH * abs((self.y - self.y.mean()) @ self.X).max()

    def held_out_deviance(self, held_out: np.ndarray) -> float:
        """Over the folds of a boolean array (folds, rows). Each refit is first proved optimal."""
        total = 0.0
        for held in held_out:
            train = self.rows(~held)
            theta = jaxreg.fit(train.X, train.y, self.lam, **self.model).theta
            train.assert_optimal(theta)
            total += 2 * self.rows(held).losses(theta).sum()
        return total / held_out.sum()

    def even_and_odd_rows(self) -> np.ndarray:
        return np.arange(len(self.y)) % 2 == np.arange(2)[:, None]
