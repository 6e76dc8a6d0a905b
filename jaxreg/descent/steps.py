"""One step of gradient descent, under any penalty.

The cost is split as J = f + g. The smooth part f is the loss plus any smooth penalty, such as a
ridge. The nonsmooth part g holds the bounds and any penalty with kinks, such as a lasso or a group
lasso. A step of length a is then the proximal gradient step

    theta <- prox_{a g}(theta - a grad f(theta)),

which is the textbook's step when g is absent. `gradient_step` takes one such step, and the loop in
`first_order.py` takes many.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from jaxreg.linalg.arrays import Array
from jaxreg.linalg.modes import in_standard_modes
from jaxreg.linalg.programs import kernel
from jaxreg.objective import textbook
from jaxreg.objective.arguments import as_scalar
from jaxreg.objective.cost import evaluate, for_evaluation, nan_if_invalid
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.penalties import BasePenalty, PenaltyTerm
from jaxreg.objective.problem import Problem, make_problem
from jaxreg.parameters import documented


class SplitCost(NamedTuple):
    """J as a smooth function of theta, plus a nonsmooth penalty that a proximal step handles."""

    smooth: Callable[[Array], Array]
    nonsmooth: PenaltyTerm  # g, on all n + 1 coefficients
    lam: Array  # divided by the total weight of the rows

    @classmethod
    def of(cls, problem: Problem, lam: Array, total_weight: Array) -> "SplitCost":
        """Return the cost of the problem's rows, as their sum divided by `total_weight`."""
        smooth_penalty, _ = problem.penalty.split()
        smooth_problem = replace(problem, penalty=smooth_penalty)
        smooth = partial(evaluate, textbook.cost, problem=smooth_problem, lam=lam, m=total_weight)

        _, nonsmooth = problem.masked_penalty.split()
        return cls(smooth=smooth, nonsmooth=nonsmooth, lam=lam / total_weight)

    def nonsmooth_value(self, theta: Array) -> Array | float:
        """Return the part of J that `smooth` leaves out."""
        if not self.nonsmooth.traits.kinked:
            return 0.0
        return self.nonsmooth.value(theta, self.lam).sum()

    def value(self, theta: Array) -> Array:
        """Return J at theta."""
        return self.smooth(theta) + self.nonsmooth_value(theta)

    def step(self, theta: Array, rate: Array) -> tuple[Array, Array]:
        """Return theta after one proximal gradient step, and J before that step."""
        moved, smooth_value = textbook.step(theta, rate, self.smooth)
        new_theta = self.nonsmooth.prox(moved, rate * self.lam)
        return new_theta, smooth_value + self.nonsmooth_value(theta)


@kernel()
def _step(theta: Array, problem: Problem, lam: Array, rate: Array) -> jax.Array:
    """Return the next theta in the user's layout, or NaN if an input is invalid."""
    problem = for_evaluation(problem)
    cost = SplitCost.of(problem, lam, problem.rows.weights.sum())

    theta, _ = cost.step(theta, rate)
    theta = problem.hold_intercept(theta)
    return problem.to_user_layout(nan_if_invalid(theta, problem, lam))


@documented()
@in_standard_modes
def gradient_step(
    theta: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    learning_rate: ArrayLike,
    *,
    family: str | BaseFamily = "gaussian",
    penalty: str | BasePenalty = "l2",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    intercept: bool = True,
) -> jax.Array:
    """Take one step of gradient descent on `cost`, and return the new theta.

    For ridge, with m rows, predictions h and the learning rate a, this is the textbook's update:

        theta_j <- theta_j (1 - a lam / m) - (a / m) sum_i (h_i - y_i) x_ij

    The intercept, theta_0, is not shrunk. Under an L1 penalty or bounds the step is a proximal one:
    its result is soft-thresholded, and then clipped to the bounds. An invalid value, such as a
    negative lam, gives NaN.

    >>> X, y = jnp.array([[0.0], [2.0]]), jnp.array([0.0, 4.0])
    >>> gradient_step(jnp.zeros(2), X, y, lam=2.0, learning_rate=0.25).tolist()
    [0.5, 1.0]
    """
    problem, theta = make_problem(X, y, family, penalty, weights, offset, intercept, theta)
    rate = as_scalar("learning_rate", learning_rate, problem.dtype)
    problem, lam = problem.at(problem.as_lam(lam))
    return _step(theta, problem, lam, rate)
